// Runs the library's own operators through the C interface.
#ifndef INFINI_OPS_BUILTIN_H_
#define INFINI_OPS_BUILTIN_H_

#include <initializer_list>

#include "infini/ops/arguments.h"
#include "infini/ops/operator_base.h"

namespace infini::ops::detail {

// A base of each generated class, whose overloads hand their arguments to `Run`.
class Builtin {
 protected:
  ~Builtin() = default;

  template <typename T>
  static Argument<T> Pass(const T& argument) {
    return Argument<T>(argument);
  }

  virtual void Run(std::initializer_list<InfiniOpsValue> arguments) const = 0;

  // Whether `Make` is calling, so that the arguments are checked and nothing is computed.
  bool is_preparing_ = false;
};

template <typename Key>
inline constexpr bool kIsBuiltin = std::is_base_of_v<Builtin, Key>;

inline InfiniOpsOperator* Find(const char* name) {
  InfiniOpsOperator* op = nullptr;
  CheckStatus(infini_ops_find(name, &op));
  return op;
}

// Only a program that names a deprecated class is warned, whichever overloads it reaches.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

// The operator `Key` with a choice of slot. The plans are the library's, so this is cheap to make.
template <typename Key>
class BuiltinInstance final : public Key {
 public:
  // A null `config` leaves the slot to the library.
  BuiltinInstance(const Config* config, std::uint64_t flags)
      : flags_(config ? flags | INFINI_OPS_USE_SLOT : flags),
        slot_(config ? config->implementation_index() : 0) {}

  template <typename... Args>
  static void Invoke(const Key& op, const Args&... args) {
    op(detail::Normalize(args)...);
  }

  template <typename... Args>
  void Prepare(const Args&... args) {
    this->is_preparing_ = true;
    Invoke(*this, args...);
    this->is_preparing_ = false;
  }

  static std::uint32_t Slots(Device::Type type) {
    std::uint32_t slots = 0;
    CheckStatus(infini_ops_slots(CHandle(), ToC(type), &slots));
    return slots;
  }

  static void ClearCache() { CheckStatus(infini_ops_clear_cache(CHandle())); }

 private:
  static InfiniOpsOperator* CHandle() {
    static InfiniOpsOperator* const op = Find(Key::kName);
    return op;
  }

  void Run(std::initializer_list<InfiniOpsValue> arguments) const override {
    const InfiniOpsOptions options = {flags_, slot_, this->stream_};
    InfiniOpsOperator* const op = CHandle();
    CheckStatus(this->is_preparing_
                    ? infini_ops_prepare(op, arguments.begin(), arguments.size(), &options, nullptr)
                    : infini_ops_call(op, arguments.begin(), arguments.size(), &options));
  }

  std::uint64_t flags_, slot_;
};

#pragma GCC diagnostic pop

}  // namespace infini::ops::detail

#endif
