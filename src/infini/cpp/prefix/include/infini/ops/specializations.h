// Finds the implementations of an operator that a program defines.
#ifndef INFINI_OPS_SPECIALIZATIONS_H_
#define INFINI_OPS_SPECIALIZATIONS_H_

#include "infini/ops/error.h"
#include "infini/ops/operator_base.h"

namespace infini::ops::detail {

inline constexpr std::size_t kSlotCount = 32;

inline std::vector<std::size_t> SlotList(std::uint32_t mask) {
  std::vector<std::size_t> slots;
  for (std::size_t slot = 0; slot < kSlotCount; ++slot) {
    if (mask >> slot & 1) slots.push_back(slot);
  }
  return slots;
}

template <typename First, typename... Rest>
Device::Type FirstDeviceType(const First& first, [[maybe_unused]] const Rest&... rest) {
  if constexpr (std::is_convertible_v<const First&, Tensor>) {
    const Tensor& tensor = first;
    return tensor.device().type();
  } else if constexpr (std::is_same_v<First, std::vector<Tensor>>) {
    if (!first.empty()) return first.front().device().type();
  }
  if constexpr (sizeof...(Rest) > 0) {
    return detail::FirstDeviceType(rest...);
  } else {
    ThrowValueError("an operator needs a tensor to decide its device, got none");
  }
}

[[noreturn]] inline void ThrowAbsentSlot(std::uint32_t mask, Device::Type type, std::size_t slot) {
  const std::string device(Device::StringFromType(type));
  if (mask == 0) ThrowValueError("there is no implementation of this operator on " + device);
  std::string slots;
  for (const std::size_t present : SlotList(mask)) {
    slots += (slots.empty() ? "" : ", ") + std::to_string(present);
  }
  ThrowValueError("`implementation_index` needs one of [" + slots + "] for this operator on " +
                  device + ", got " + std::to_string(slot));
}

// An implementation is a specialization `Operator<Key, type, slot>` that derives from `Key`.
template <typename Key, typename Types = ActiveDevices<Key>,
          typename Indices = std::make_index_sequence<kSlotCount>>
class Specializations;

template <typename Key, auto... types, std::size_t... slots>
class Specializations<Key, List<types...>, std::index_sequence<slots...>> {
 public:
  static std::uint32_t Slots(Device::Type type) {
    return ((type == types ? SlotsOn<types>() : 0) | ...);
  }

  // A null `config` chooses the lowest slot.
  template <typename... Args>
  static std::unique_ptr<Operator<Key>> Make(const Config* config, Args&&... args) {
    const Device::Type type = detail::FirstDeviceType(args...);
    const std::uint32_t mask = Slots(type);
    Config lowest;
    if (mask != 0) lowest.set_implementation_index(SlotList(mask).front());
    if (!config) config = &lowest;

    const std::size_t slot = config->implementation_index();
    std::unique_ptr<Operator<Key>> op;
    if (!((type == types && MakeOn<types>(op, slot, std::forward<Args>(args)...)) || ...)) {
      ThrowAbsentSlot(mask, type, slot);
    }
    op->set_config(*config);
    return op;
  }

 private:
  template <Device::Type type, std::size_t slot>
  static constexpr bool kExists = std::is_base_of_v<Key, Operator<Key, type, slot>>;

  template <Device::Type type>
  static constexpr std::uint32_t SlotsOn() {
    return ((std::uint32_t{kExists<type, slots>} << slots) | ...);
  }

  template <Device::Type type, typename... Args>
  static bool MakeOn(std::unique_ptr<Operator<Key>>& op, std::size_t slot, Args&&... args) {
    return ((slot == slots && MakeIn<type, slots>(op, std::forward<Args>(args)...)) || ...);
  }

  template <Device::Type type, std::size_t slot, typename... Args>
  static bool MakeIn([[maybe_unused]] std::unique_ptr<Operator<Key>>& op,
                     [[maybe_unused]] Args&&... args) {
    if constexpr (kExists<type, slot>) {
      op = std::make_unique<Operator<Key, type, slot>>(std::forward<Args>(args)...);
    }
    return kExists<type, slot>;
  }
};

}  // namespace infini::ops::detail

#endif
