// A program's own type of tensor.
#ifndef TESTS_OPS_ARRAY_H_
#define TESTS_OPS_ARRAY_H_

#include <tensor.h>

// Owns its elements, and is tensor-like. `shape()` returns a `ShapeResult`.
template <typename Sizes, typename ShapeResult>
class BasicArray {
 public:
  using Shape = Sizes;
  using DataType = infini::ops::DataType;
  using Device = infini::ops::Device;

  static BasicArray Empty(const infini::ops::Tensor::Shape& shape,
                          DataType dtype = DataType::kFloat32, Device device = {}) {
    return BasicArray(Shape(shape.begin(), shape.end()), dtype, device);
  }

  template <typename T>
  static BasicArray Empty(const std::vector<T>& shape, DataType dtype, Device device) {
    return BasicArray(shape, dtype, device);
  }

  const void* data() const { return memory_.get(); }
  DataType dtype() const { return dtype_; }
  Device device() const { return device_; }
  infini::ops::Tensor::Strides strides() const { return View().strides(); }

  ShapeResult shape() const {
    if constexpr (std::is_same_v<ShapeResult, infini::ops::Tensor::ShapeView>) {
      return {shape_.data(), shape_.size()};
    } else {
      return shape_;
    }
  }

  std::size_t numel() const { return View().numel(); }
  float& operator[](std::size_t index) const { return memory_[index]; }

 private:
  BasicArray(const Shape& shape, DataType dtype, Device device)
      : shape_(shape), dtype_(dtype), device_(device), memory_(new float[2 * numel()]()) {}

  infini::ops::Tensor View() const { return {nullptr, shape_}; }

  Shape shape_;
  DataType dtype_;
  Device device_;
  std::unique_ptr<float[]> memory_;
};

using Array = BasicArray<infini::ops::Tensor::Shape, const infini::ops::Tensor::Shape&>;

#endif
