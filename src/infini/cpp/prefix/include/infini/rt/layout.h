// The storage of a tensor's sizes and strides.
#ifndef INFINI_RT_LAYOUT_H_
#define INFINI_RT_LAYOUT_H_

#include <cstddef>
#include <new>
#include <type_traits>
#include <utility>

#include "infini/rt/range.h"
#include "infini/rt/sequence.h"

namespace infini::rt::detail {

// Two arrays, held inline up to `kInlineRank`. Beyond it they share one allocation, or keep the two
// of the vectors that were moved in. Their lengths differ if the caller's did.
class Layout {
 public:
  using Size = std::size_t;
  using Stride = std::ptrdiff_t;

  // The strides are row-major.
  template <typename Sizes>
  static Layout Contiguous(Sizes& shape) {
    if constexpr (kIsCountable<Sizes>) {
      const std::size_t rank = CountOf(shape);
      Layout layout(Counts{rank, rank});
      Size* const sizes = layout.size_data();
      Stride* const steps = layout.stride_data();
      Copy(shape, sizes);
      Size step = 1;
      for (std::size_t axis = rank; axis > 0; --axis) {
        steps[axis - 1] = static_cast<Stride>(step);
        step *= sizes[axis - 1];
      }
      return layout;
    } else {
      const SmallVector<Size> sizes(shape);
      return Contiguous(sizes);
    }
  }

  template <typename Sizes, typename Steps>
  static Layout Strided(Sizes&& shape, Steps&& steps) {
    if constexpr (kIsCountable<Sizes> && kIsCountable<Steps>) {
      if constexpr (std::is_same_v<Sizes, SmallVector<Size>> &&
                    std::is_same_v<Steps, SmallVector<Stride>>) {
        if (shape.size() > kInlineRank && steps.size() > kInlineRank) return Layout(shape, steps);
      }
      return Copied(shape, steps);
    } else {
      return Strided(SmallVector<Size>(shape), SmallVector<Stride>(steps));
    }
  }

  Layout(const Layout& other) : Layout(other.counts_) {
    if (is_inline()) {
      storage_ = other.storage_;
    } else {
      Copy(other.shape(), size_data());
      Copy(other.strides(), stride_data());
    }
  }

  Layout(Layout&& other) noexcept : counts_(other.counts_), storage_(other.storage_) {
    if (!is_inline()) other.counts_ = {0, 0};
  }

  Layout& operator=(const Layout&) = delete;

  ~Layout() {
    if (is_inline()) return;
    ::operator delete(storage_.heap.sizes);
    if (storage_.heap.second_allocation) ::operator delete(storage_.heap.second_allocation);
  }

  Span<Size> shape() const noexcept {
    return {is_inline() ? storage_.local.sizes : storage_.heap.sizes, counts_.sizes};
  }

  Span<Stride> strides() const noexcept {
    return {is_inline() ? storage_.local.strides : storage_.heap.strides, counts_.strides};
  }

 private:
  struct Counts {
    std::size_t sizes, strides;
  };

  struct Local {
    Size sizes[kInlineRank];
    Stride strides[kInlineRank];
  };

  struct Heap {
    Size* sizes;
    Stride* strides;
    // It equals `strides`, or is null. With a flag instead, GCC warns of a free that cannot happen.
    void* second_allocation;
  };

  union Storage {
    Heap heap;
    Local local;
  };

  // Leaves the arrays for the caller to fill.
  explicit Layout(Counts counts) : counts_(counts) {
    static_assert(std::is_same_v<std::make_signed_t<Size>, Stride>, "They share an array.");
    storage_.heap = {};  // Otherwise GCC warns that copying a scalar's layout reads nothing set.
    if (is_inline()) return;
    Size* const both = Allocate<Size>(counts.sizes + counts.strides);
    storage_.heap = {both, reinterpret_cast<Stride*>(both + counts.sizes), nullptr};
  }

  // Takes over the allocations of both vectors.
  Layout(SmallVector<Size>& shape, SmallVector<Stride>& steps) noexcept
      : counts_{shape.size(), steps.size()} {
    Stride* const second = steps.Release();
    storage_.heap = {shape.Release(), second, second};
  }

  template <typename Sizes, typename Steps>
  static Layout Copied(Sizes& shape, Steps& steps) {
    Layout layout(Counts{CountOf(shape), CountOf(steps)});
    Copy(shape, layout.size_data());
    Copy(steps, layout.stride_data());
    return layout;
  }

  template <typename Range, typename T>
  static void Copy(Range&& range, T* out) {
    for (auto&& value : range) *out++ = static_cast<T>(value);
  }

  bool is_inline() const noexcept {
    return counts_.sizes <= kInlineRank && counts_.strides <= kInlineRank;
  }

  Size* size_data() noexcept { return const_cast<Size*>(shape().data()); }
  Stride* stride_data() noexcept { return const_cast<Stride*>(strides().data()); }

  Counts counts_;
  Storage storage_;
};

}  // namespace infini::rt::detail

#endif
