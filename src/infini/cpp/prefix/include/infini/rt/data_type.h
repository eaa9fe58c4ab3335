// The types of a tensor's elements: their names, sizes and C++ types.
#ifndef INFINI_RT_DATA_TYPE_H_
#define INFINI_RT_DATA_TYPE_H_

#include <stdexcept>

#include "infini/rt/device.h"
#include "infini/rt/float16.h"
#include "infini/rt/list.h"
#include "infini/rt/standard_headers.h"

namespace infini::rt {

enum class DataType : std::int8_t {
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64
};

namespace detail {

inline constexpr std::size_t kDataTypeCount = static_cast<std::size_t>(DataType::kFloat64) + 1;

[[noreturn]] inline void ThrowUnknown(DataType dtype) {
  throw std::invalid_argument("unknown data type " + std::to_string(static_cast<int>(dtype)));
}

template <typename Value>
struct DataTypeTable {
  Value values[kDataTypeCount];

  constexpr Value at(DataType dtype) const {
    const auto number = static_cast<std::size_t>(dtype);
    if (number >= kDataTypeCount) ThrowUnknown(dtype);
    return values[number];
  }
};

struct DataTypeByName {
  const std::string_view* names;

  constexpr DataType at(std::string_view name) const {
    for (std::size_t number = 0; number < kDataTypeCount; ++number) {
      if (names[number] == name) return static_cast<DataType>(number);
    }
    throw std::invalid_argument("unknown data type '" + std::string(name) + "'");
  }
};

using ElementTypes =
    std::tuple<std::int8_t, std::int16_t, std::int32_t, std::int64_t, std::uint8_t, std::uint16_t,
               std::uint32_t, std::uint64_t, Float16, BFloat16, float, double>;

}  // namespace detail

inline constexpr detail::DataTypeTable<std::size_t> kDataTypeToSize{
    {1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8}};

inline constexpr detail::DataTypeTable<std::string_view> kDataTypeToDesc{
    {"int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16",
     "bfloat16", "float32", "float64"}};

inline constexpr detail::DataTypeByName kStringToDataType{kDataTypeToDesc.values};

// The C++ type of an element. It is the same on every device.
template <Device::Type, DataType dtype>
struct TypeMap {
  using type = std::tuple_element_t<static_cast<std::size_t>(dtype), detail::ElementTypes>;
};

template <Device::Type device_type, DataType dtype>
using TypeMapType = typename TypeMap<device_type, dtype>::type;

template <Device::Type device_type, typename T>
inline constexpr bool IsFP16 = std::is_same_v<T, TypeMapType<device_type, DataType::kFloat16>>;

template <Device::Type device_type, typename T>
inline constexpr bool IsBFloat16 = std::is_same_v<T, TypeMapType<device_type, DataType::kBFloat16>>;

using FloatTypes = List<DataType::kFloat32, DataType::kFloat64>;
using ReducedFloatTypes = List<DataType::kFloat16, DataType::kBFloat16>;
using IntTypes = List<DataType::kInt8, DataType::kInt16, DataType::kInt32, DataType::kInt64>;
using UIntTypes = List<DataType::kUInt8, DataType::kUInt16, DataType::kUInt32, DataType::kUInt64>;
using AllFloatTypes = ConcatType<FloatTypes, ReducedFloatTypes>;
using AllIntTypes = ConcatType<IntTypes, UIntTypes>;
using AllTypes = ConcatType<AllFloatTypes, AllIntTypes>;

using BitTypes8 = List<DataType::kInt8, DataType::kUInt8>;
using BitTypes16 =
    List<DataType::kInt16, DataType::kUInt16, DataType::kFloat16, DataType::kBFloat16>;
using BitTypes32 = List<DataType::kInt32, DataType::kUInt32, DataType::kFloat32>;
using BitTypes64 = List<DataType::kInt64, DataType::kUInt64, DataType::kFloat64>;

}  // namespace infini::rt

#endif
