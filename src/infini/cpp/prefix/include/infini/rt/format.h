// A tensor's elements as text.
#ifndef INFINI_RT_FORMAT_H_
#define INFINI_RT_FORMAT_H_

#include <cstddef>
#include <cstring>
#include <string>

#include "infini/rt/data_type.h"

namespace infini::rt::detail {

template <DataType dtype>
std::string FormatElement(const void* address) {
  TypeMapType<Device::Type::kCpu, dtype> value;
  std::memcpy(&value, address, sizeof value);
  if constexpr (ContainsValue<ReducedFloatTypes, dtype>) {
    return std::to_string(value.ToFloat());
  } else {
    return std::to_string(value);
  }
}

template <auto... dtypes>
std::string FormatElement(const void* address, DataType dtype, List<dtypes...>) {
  std::string text;
  ((dtype == dtypes ? void(text = FormatElement<dtypes>(address)) : void()), ...);
  return text;
}

template <typename View>
std::string FormatElements(const View& view) {
  if (view.ndim() == 0) return FormatElement(view.data(), view.dtype(), AllTypes{});
  std::string text = "[";
  for (std::size_t index = 0; index < view.size(0); ++index) {
    if (index > 0) text += ", ";
    text += FormatElements(view[static_cast<std::ptrdiff_t>(index)]);
  }
  return text + "]";
}

}  // namespace infini::rt::detail

#endif
