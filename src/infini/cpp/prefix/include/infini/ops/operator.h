// The ways to call an operator.
#ifndef INFINI_OPS_OPERATOR_H_
#define INFINI_OPS_OPERATOR_H_

#include "infini/ops/builtin.h"
#include "infini/ops/operator_base.h"
#include "infini/ops/specializations.h"

namespace infini::ops {
namespace detail {

template <typename Base, typename T>
using UnlessDerived = std::enable_if_t<!std::is_base_of_v<Base, std::decay_t<T>>, int>;

template <typename Void, typename Key, typename... Args>
inline constexpr bool kReturnsValue = false;

template <typename Key, typename First, typename... Rest>
inline constexpr bool kReturnsValue<
    std::void_t<decltype(Key::MakeReturnValue(std::declval<const First&>(),
                                              std::declval<const Rest&>()...))>,
    Key, First, Rest...> = !std::is_same_v<First, Tensor>;

}  // namespace detail

// The base of an operator's class, `Key`. The arguments of each function are those of one of
// `Key`'s `operator()`s. A refused call throws `OperatorError`, and has written nothing.
//
// A program may define its own `Key`, with virtual `operator()`s. It implements them in a
// specialization for a device type and a slot, which derives from `Key`.
template <typename Key, Device::Type device_type, std::size_t implementation_index>
class Operator : public OperatorBase {
 public:
  // Runs the slot that `config` names, on the handle's stream.
  template <typename... Args>
  static void Call(const Handle& handle, const Config& config, const Args&... args) {
    CallWith(handle, &config, args...);
  }

  // Runs the first slot that takes the call, on the default stream. That is the lowest, unless
  // another is preferred. If `Key::MakeReturnValue` takes the arguments and they are the caller's
  // own type of tensor, this makes the output too, and returns it.
  template <typename First, typename... Rest, detail::UnlessDerived<Handle, First> = 0>
  static auto Call(const First& first, const Rest&... rest) {
    if constexpr (detail::kReturnsValue<void, Key, First, Rest...>) {
      auto out = Key::MakeReturnValue(first, rest...);
      CallWith(Handle(), nullptr, first, rest..., out);
      return out;
    } else {
      CallWith(Handle(), nullptr, first, rest...);
    }
  }

  // Checks the arguments and binds the slot that `config` names. It computes nothing.
  template <typename... Args>
  static std::unique_ptr<Operator<Key>> Make(const Config& config, Args&&... args) {
    return MakeWith(&config, std::forward<Args>(args)...);
  }

  // The same, with the slot left to each call.
  template <typename First, typename... Rest, detail::UnlessDerived<Config, First> = 0>
  static std::unique_ptr<Operator<Key>> Make(First&& first, Rest&&... rest) {
    return MakeWith(nullptr, std::forward<First>(first), std::forward<Rest>(rest)...);
  }

  // Runs what `Make` bound. The handle stays for later calls.
  template <typename... Args>
  void operator()(const Handle& handle, Args&&... args) {
    if constexpr (!detail::kIsBuiltin<Key>) set_handle(handle);
    set_stream(handle.stream());
    set_workspace(handle.workspace());
    set_workspace_size_in_bytes(handle.workspace_size_in_bytes());
    (*this)(std::forward<Args>(args)...);
  }

  template <typename First, typename... Rest, detail::UnlessDerived<Handle, First> = 0>
  void operator()(First&& first, Rest&&... rest) const {
    const Key& op = static_cast<const Key&>(*this);
    if constexpr (detail::kIsBuiltin<Key>) {
      detail::BuiltinInstance<Key>::Invoke(op, first, rest...);
    } else {
      op(std::forward<First>(first), std::forward<Rest>(rest)...);
    }
  }

  // The slots on this type of device, in ascending order. An absent device has none.
  static std::vector<std::size_t> active_implementation_indices(Device::Type type) {
    if constexpr (detail::kIsBuiltin<Key>) {
      return detail::SlotList(detail::BuiltinInstance<Key>::Slots(type));
    } else {
      return detail::SlotList(detail::Specializations<Key>::Slots(type));
    }
  }

  // Forgets the operator's plans. A program's own operator has none.
  static void clear_cache() {
    if constexpr (detail::kIsBuiltin<Key>) detail::BuiltinInstance<Key>::ClearCache();
  }

 private:
  template <typename... Args>
  static void CallWith(const Handle& handle, const Config* config, const Args&... args) {
    if constexpr (detail::kIsBuiltin<Key>) {
      detail::BuiltinInstance<Key> op(config, 0);
      op.set_stream(handle.stream());
      op.Invoke(op, args...);
    } else {
      (*MakeWith(config, args...))(handle, args...);
    }
  }

  template <typename... Args>
  static std::unique_ptr<Operator<Key>> MakeWith(const Config* config, Args&&... args) {
    if constexpr (detail::kIsBuiltin<Key>) {
      auto op = std::make_unique<detail::BuiltinInstance<Key>>(config, INFINI_OPS_UNTRACED);
      op->Prepare(args...);
      return op;
    } else {
      return detail::Specializations<Key>::Make(config, std::forward<Args>(args)...);
    }
  }
};

}  // namespace infini::ops

#endif
