// A tensor's address and metadata.
#ifndef INFINI_RT_TENSOR_VIEW_H_
#define INFINI_RT_TENSOR_VIEW_H_

#include <stdexcept>

#include "infini/rt/data_type.h"
#include "infini/rt/device.h"
#include "infini/rt/format.h"
#include "infini/rt/hash.h"
#include "infini/rt/layout.h"
#include "infini/rt/range.h"
#include "infini/rt/sequence.h"
#include "infini/rt/standard_headers.h"

#ifdef PYBIND11_VERSION_MAJOR
#include "infini/rt/pybind11_casters.h"
#endif

namespace infini::rt {
namespace detail {

template <typename T, typename = void>
inline constexpr bool kIsTensorLike = false;

template <typename T>
inline constexpr bool kIsTensorLike<
    T, std::void_t<decltype(std::declval<const T&>().data()),
                   decltype(std::declval<const T&>().shape()),
                   decltype(std::declval<const T&>().strides()),
                   decltype(std::declval<const T&>().dtype()),
                   decltype(std::declval<const T&>().device())>> = true;

}  // namespace detail

// Borrows the elements and owns the rest. Strides count elements. The constructors check nothing,
// and allocate nothing up to rank 8.
class TensorView {
  template <typename Range>
  using IfRange = std::enable_if_t<detail::kIsRangeOf<Range, std::size_t>, int>;

 public:
  using Size = std::size_t;
  using Stride = std::ptrdiff_t;
  using Index = std::ptrdiff_t;
  using Shape = detail::SmallVector<Size>;
  using Strides = detail::SmallVector<Stride>;
  using ShapeView = detail::Span<Size>;
  using StridesView = detail::Span<Stride>;

  // A braced list deduces no type, so it takes the template's default.
  template <typename Sizes = detail::Braced<Size>, IfRange<Sizes> = 0>
  TensorView(void* data, Sizes&& shape, const DataType& dtype = DataType::kFloat32,
             const Device& device = Device())
      : data_(data), dtype_(dtype), device_(device), layout_(detail::Layout::Contiguous(shape)) {}

  template <typename Sizes = detail::Braced<Size>, IfRange<Sizes> = 0>
  TensorView(void* data, Sizes&& shape, const Device& device)
      : TensorView(data, shape, DataType::kFloat32, device) {}

  template <typename Sizes = detail::Braced<Size>, typename Steps = detail::Braced<Stride>,
            IfRange<Sizes> = 0, IfRange<Steps> = 0>
  TensorView(void* data, Sizes&& shape, const DataType& dtype, const Device& device,
             Steps&& strides)
      : data_(data),
        dtype_(dtype),
        device_(device),
        layout_(detail::Layout::Strided(std::forward<Sizes>(shape), std::forward<Steps>(strides))) {
  }

  template <typename TensorLike,
            std::enable_if_t<!std::is_same_v<TensorLike, TensorView>, int> = 0,
            std::enable_if_t<detail::kIsTensorLike<TensorLike>, int> = 0>
  TensorView(const TensorLike& tensor)
      : TensorView(const_cast<void*>(static_cast<const void*>(tensor.data())), tensor.shape(),
                   tensor.dtype(), tensor.device(), tensor.strides()) {}

  TensorView(const TensorView&) = default;
  TensorView(TensorView&&) noexcept = default;
  TensorView& operator=(const TensorView&) = delete;

  void*& data() noexcept { return data_; }
  const void* data() const noexcept { return data_; }
  const DataType& dtype() const noexcept { return dtype_; }
  const Device& device() const noexcept { return device_; }

  // A temporary gives a copy, which outlives it.
  ShapeView shape() const& noexcept { return layout_.shape(); }
  Shape shape() const&& { return Shape(layout_.shape()); }
  StridesView strides() const& noexcept { return layout_.strides(); }
  Strides strides() const&& { return Strides(layout_.strides()); }

  // A negative axis counts from the end. Neither function checks it.
  Size size(Index axis) const noexcept { return shape()[Wrap(axis, ndim())]; }
  Stride stride(Index axis) const noexcept { return strides()[Wrap(axis, strides().size())]; }

  Size ndim() const noexcept { return shape().size(); }
  Size element_size() const { return kDataTypeToSize.at(dtype_); }

  Size numel() const noexcept {
    Size count = 1;
    for (const Size extent : shape()) count *= extent;
    return count;
  }

  TensorView operator[](Index index) const {
    RequireStrides();
    if (ndim() == 0 || Wrap(index, size(0)) >= size(0)) ThrowOutOfRange(index);
    // The address is an integer here, since a view that only describes a shape may hold null.
    const Size offset = Wrap(index, size(0)) * static_cast<Size>(stride(0)) * element_size();
    return {reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(data_) + offset),
            ShapeView(shape().data() + 1, ndim() - 1), dtype_, device_,
            StridesView(strides().data() + 1, ndim() - 1)};
  }

  TensorView T() const {
    RequireStrides();
    if (ndim() != 2) {
      throw std::invalid_argument("T() needs a tensor of rank 2, got " + std::to_string(ndim()));
    }
    return {data_, {size(1), size(0)}, dtype_, device_, {stride(1), stride(0)}};
  }

  // Whether the strides are exactly the row-major ones, even on axes of size 1.
  bool IsContiguous() const noexcept {
    if (strides().size() < ndim()) return false;
    Size expected = 1;
    for (Size axis = ndim(); axis > 0; --axis) {
      if (static_cast<Size>(strides()[axis - 1]) != expected) return false;
      expected *= shape()[axis - 1];
    }
    return true;
  }

  bool HasBroadcastDim() const noexcept {
    for (Size axis = 0; axis < ndim() && axis < strides().size(); ++axis) {
      if (shape()[axis] != 1 && strides()[axis] == 0) return true;
    }
    return false;
  }

  // This reads the elements, so the host must be able to address them.
  std::string ToString() const {
    if (!data_ && numel() > 0) throw std::invalid_argument("ToString() needs data, got null");
    return "tensor(" + detail::FormatElements(*this) +
           ", dtype=" + std::string(kDataTypeToDesc.at(dtype_)) + ", device='" +
           device_.ToString() + "')";
  }

 private:
  static Size Wrap(Index index, Size count) noexcept {
    return static_cast<Size>(index) + (index < 0 ? count : 0);
  }

  void RequireStrides() const {
    if (strides().size() == ndim()) return;
    throw std::invalid_argument("a tensor of rank " + std::to_string(ndim()) +
                                " needs as many strides, got " + std::to_string(strides().size()));
  }

  [[noreturn]] void ThrowOutOfRange(Index index) const {
    throw std::out_of_range("index " + std::to_string(index) + " is out of range for " +
                            (ndim() == 0 ? "rank 0" : "size " + std::to_string(size(0))));
  }

  void* data_;
  DataType dtype_;
  Device device_;
  detail::Layout layout_;
};

}  // namespace infini::rt

// As keys, views with the same metadata are equal, wherever their elements are.
template <>
struct std::hash<infini::rt::TensorView> {
  std::size_t operator()(const infini::rt::TensorView& view) const noexcept {
    using infini::rt::detail::HashCombine;
    std::size_t seed = HashCombine(std::hash<infini::rt::Device>{}(view.device()), view.dtype());
    for (const auto extent : view.shape()) seed = HashCombine(seed, extent);
    for (const auto step : view.strides()) seed = HashCombine(seed, step);
    return seed;
  }
};

template <>
struct std::equal_to<infini::rt::TensorView> {
  bool operator()(const infini::rt::TensorView& left,
                  const infini::rt::TensorView& right) const noexcept {
    return left.dtype() == right.dtype() && left.device() == right.device() &&
           left.shape() == right.shape() && left.strides() == right.strides();
  }
};

#endif
