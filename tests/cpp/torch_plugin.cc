// A PyTorch device named "infini", written in the manner of torch-infini.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/strides.h>
#include <pybind11/pybind11.h>
#include <torch/library.h>

#include <infini/ops.h>

#include <map>
#include <mutex>

namespace {

namespace ops = infini::ops;
namespace rt = infini::rt::runtime;
using infini::rt::DataType;
using infini::rt::TensorView;

constexpr auto kType = c10::DeviceType::PrivateUse1;
std::mutex mutex;

void Free(void* data) {
  const std::lock_guard lock{mutex};
  rt::Free(data);
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t size) override {
    void* data = nullptr;
    if (size != 0) TORCH_CHECK(rt::Malloc(&data, size) == rt::kSuccess);
    return {data, data, Free, {kType, 0}};
  }
  void copy_data(void* to, const void* from, std::size_t size) const override {
    rt::Memcpy(to, from, size, rt::kMemcpyDeviceToDevice);
  }
} allocator;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  c10::Device getDevice() const override { return {kType, 0}; }
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  c10::Stream getStream(c10::Device) const noexcept override {
    return c10::Stream{c10::Stream::DEFAULT, getDevice()};
  }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TensorView View(const at::Tensor& tensor) {
  static const std::map<at::ScalarType, DataType> dtypes{
      {at::kChar, DataType::kInt8},         {at::kShort, DataType::kInt16},
      {at::kInt, DataType::kInt32},         {at::kLong, DataType::kInt64},
      {at::kByte, DataType::kUInt8},        {at::kHalf, DataType::kFloat16},
      {at::kBFloat16, DataType::kBFloat16}, {at::kFloat, DataType::kFloat32},
      {at::kDouble, DataType::kFloat64},    {at::kUInt16, DataType::kUInt16},
      {at::kUInt32, DataType::kUInt32},     {at::kUInt64, DataType::kUInt64}};
  return {tensor.data_ptr(), tensor.sizes(), dtypes.at(tensor.scalar_type()),
          ops::Device{infini::rt::runtime_device_type(), 0}, tensor.strides()};
}

template <typename Op, typename... Args>
at::Tensor Run(at::Tensor out, const Args&... args) {
  const auto view = View(out);
  ops::Handle handle;
  handle.set_stream(nullptr);
  ops::Config config;
  config.set_implementation_index(0);
  const std::lock_guard lock{mutex};
  Op::Call(handle, config, args..., view);
  return out;
}

at::Tensor Empty(at::IntArrayRef shape, at::IntArrayRef strides, at::ScalarType dtype) {
  const c10::DispatchKeySet keys{c10::DispatchKey::PrivateUse1};
  return at::detail::empty_strided_generic(shape, strides, &allocator, keys, dtype);
}

at::Tensor Dense(at::IntArrayRef shape, at::ScalarType dtype) {
  return Empty(shape, c10::contiguous_strides(shape), dtype);
}

at::Tensor Like(const at::Tensor& x) {
  return Empty(x.sizes(), at::infer_dense_strides(x.sizes(), x.strides()), x.scalar_type());
}

at::Tensor Host(const at::Tensor& x) {
  return x.is_cpu() ? x : at::from_blob(x.data_ptr(), x.sizes(), x.strides(), x.scalar_type());
}

template <typename Op>
at::Tensor Unary(const at::Tensor& x) {
  return Run<Op>(Like(x), View(x));
}

template <typename Op>
at::Tensor Binary(const at::Tensor& a, const at::Tensor& b) {
  const auto [x, y] = at::expand_outplace(a, b);
  return Run<Op>(Like(*x), View(*x), View(*y));
}

at::Tensor Product(const at::Tensor& a, const at::Tensor& b) {
  auto shape = a.sizes().vec();
  shape.back() = b.size(-1);
  return Run<ops::Gemm>(Dense(shape, at::kFloat), View(a), View(b), std::optional<TensorView>{},
                        std::optional<float>{1}, std::optional<float>{0}, std::optional<int>{0},
                        std::optional<int>{0});
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  using Ints = at::IntArrayRef;
  using Tensor = const at::Tensor&;
  using Dtype = std::optional<at::ScalarType>;
  using Layout = std::optional<at::Layout>;
  using Device = std::optional<at::Device>;
  using Pin = std::optional<bool>;
  using Format = std::optional<at::MemoryFormat>;
  m.impl("empty.memory_format", +[](Ints shape, Dtype dtype, Layout, Device, Pin, Format) {
    return Dense(shape, dtype.value_or(at::kFloat));
  });
  m.impl("empty_strided", +[](Ints shape, Ints strides, Dtype dtype, Layout, Device, Pin) {
    return Empty(shape, strides, dtype.value_or(at::kFloat));
  });
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("_copy_from", +[](Tensor from, Tensor to, bool) {
    Host(to).copy_(Host(from));
    return to;
  });
  m.impl("add.Tensor", +[](Tensor a, Tensor b, const at::Scalar&) {
    return Binary<ops::Add>(a, b);
  });
  m.impl("mul.Tensor", Binary<ops::Mul>);
  m.impl("relu", Unary<ops::Relu>);
  m.impl("silu", Unary<ops::Silu>);
  m.impl("mm", Product);
  m.impl("bmm", Product);
  m.impl("rms_norm", +[](Tensor x, Ints, const std::optional<at::Tensor>& weight,
                         std::optional<double> eps) {
    return Run<ops::RmsNorm>(Like(x), View(x), View(*weight), static_cast<float>(*eps));
  });
}

}  // namespace

PYBIND11_MODULE(torch_plugin, m) {
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  m.def("synchronize", [] { const std::lock_guard lock{mutex}; });
  m.def("describe", [] {
    const TensorView view{nullptr, {2, 3}};
    pybind11::dict result;
    result["shape"] = view.shape();
    result["strides"] = view.strides();
    return result;
  });
}
