// Devices, and the types of device that the runtime serves.
#ifndef INFINI_RT_DEVICE_H_
#define INFINI_RT_DEVICE_H_

#include <iterator>
#include <stdexcept>

#include "infini/rt/hash.h"
#include "infini/rt/list.h"
#include "infini/rt/standard_headers.h"

namespace infini::rt {

class Device {
 public:
  enum class Type {
    kCpu = 0,
    kNvidia = 1,
    kCambricon = 2,
    kAscend = 3,
    kMetax = 4,
    kMoore = 5,
    kIluvatar = 6,
    kHygon = 7,
    kThead = 8,
    kMars = 9,
    // torch-infini predates the last two types and asserts this value. Use `AllDeviceTypes`.
    kCount = 8
  };

  constexpr Device() = default;
  constexpr Device(const Type& type, const int& index = 0) : type_(type), index_(index) {}

  constexpr const Type& type() const { return type_; }
  constexpr const int& index() const { return index_; }

  static constexpr std::string_view StringFromType(const Type& type) {
    const auto number = static_cast<std::size_t>(type);
    if (number < std::size(kNames)) return kNames[number];
    throw std::invalid_argument("unknown device type " + std::to_string(static_cast<int>(type)));
  }

  static Type TypeFromString(const std::string& name) {
    for (std::size_t number = 0; number < std::size(kNames); ++number) {
      if (kNames[number] == name) return static_cast<Type>(number);
    }
    throw std::invalid_argument("unknown device type '" + name + "'");
  }

  std::string ToString() const {
    return std::string(StringFromType(type_)) + ":" + std::to_string(index_);
  }

  friend constexpr bool operator==(const Device& left, const Device& right) {
    return left.type_ == right.type_ && left.index_ == right.index_;
  }
  friend constexpr bool operator!=(const Device& left, const Device& right) {
    return !(left == right);
  }

 private:
  static constexpr std::string_view kNames[] = {
      "cpu",   "nvidia",   "cambricon", "ascend", "metax",
      "moore", "iluvatar", "hygon",     "thead",  "mars"};

  Type type_ = Type::kCpu;
  int index_ = 0;
};

using AllDeviceTypes =
    List<Device::Type::kCpu, Device::Type::kNvidia, Device::Type::kCambricon, Device::Type::kAscend,
         Device::Type::kMetax, Device::Type::kMoore, Device::Type::kIluvatar, Device::Type::kHygon,
         Device::Type::kThead, Device::Type::kMars>;

// The types that have a `Runtime`. Operators also take tensors on other devices.
template <typename>
using ActiveDevices = List<Device::Type::kCpu>;

template <Device::Type device_type>
struct DeviceEnabled : std::bool_constant<ContainsValue<ActiveDevices<void>, device_type>> {};

}  // namespace infini::rt

template <>
struct std::hash<infini::rt::Device> {
  std::size_t operator()(const infini::rt::Device& device) const noexcept {
    using infini::rt::detail::HashCombine;
    return HashCombine(HashCombine(0, device.type()), device.index());
  }
};

#endif
