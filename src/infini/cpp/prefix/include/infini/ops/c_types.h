// Converts data types, devices and tensors to those of the C interface.
#ifndef INFINI_OPS_C_TYPES_H_
#define INFINI_OPS_C_TYPES_H_

#include "infini/ops/error.h"
#include "infini/ops/types.h"
#include "infini/ops_c.h"

namespace infini::ops::detail {

// In the order of `DataType`. The last entry is no type, so the library refuses it.
inline constexpr InfiniOpsDataType kCDataTypes[] = {
    {0, 8, 1},  {0, 16, 1}, {0, 32, 1}, {0, 64, 1}, {1, 8, 1},  {1, 16, 1}, {1, 32, 1},
    {1, 64, 1}, {2, 16, 1}, {4, 16, 1}, {2, 32, 1}, {2, 64, 1}, {255, 0, 1}};

inline InfiniOpsDataType ToC(DataType dtype) {
  constexpr std::size_t kInvalid = std::extent_v<decltype(kCDataTypes)> - 1;
  const auto index = static_cast<std::size_t>(dtype);
  return kCDataTypes[index < kInvalid ? index : kInvalid];
}

inline std::int32_t ToC(Device::Type type) {
  if (type == Device::Type::kCpu) return INFINI_OPS_CPU;
  return static_cast<std::int32_t>(256 + static_cast<std::uint32_t>(type));
}

[[noreturn, gnu::cold]] inline void ThrowStrideCount(const Tensor& tensor) {
  ThrowValueError("a tensor of rank " + std::to_string(tensor.ndim()) +
                  " needs as many strides, got " + std::to_string(tensor.strides().size()));
}

// The result points to the tensor's own shape and strides.
inline InfiniOpsTensor ToC(const Tensor& tensor) {
  static_assert(sizeof(Tensor::Size) == 8 && sizeof(Tensor::Stride) == 8);
  if (tensor.strides().size() != tensor.ndim()) ThrowStrideCount(tensor);
  return {const_cast<void*>(tensor.data()),
          ToC(tensor.device().type()),
          tensor.device().index(),
          static_cast<std::int32_t>(tensor.ndim()),
          ToC(tensor.dtype()),
          reinterpret_cast<const std::int64_t*>(tensor.shape().data()),
          reinterpret_cast<const std::int64_t*>(tensor.strides().data()),
          0};
}

}  // namespace infini::ops::detail

#endif
