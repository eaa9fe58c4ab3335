// Lets pybind11 give shapes and strides to Python, as lists. A source that includes pybind11 before
// our headers has this already; any other can include it by name.
#ifndef INFINI_RT_PYBIND11_CASTERS_H_
#define INFINI_RT_PYBIND11_CASTERS_H_

#include "infini/rt/sequence.h"

#if __has_include(<pybind11/pybind11.h>)
#include <pybind11/pybind11.h>

namespace pybind11::detail {

template <typename T>
struct type_caster<infini::rt::detail::Span<T>> {
  static constexpr auto name = const_name("list[int]");

  template <typename Sequence>
  static handle cast(const Sequence& sequence, return_value_policy, handle) {
    list items;
    for (const T value : sequence) items.append(value);
    return items.release();
  }
};

template <typename T>
struct type_caster<infini::rt::detail::SmallVector<T>> : type_caster<infini::rt::detail::Span<T>> {
};

}  // namespace pybind11::detail
#endif

#endif
