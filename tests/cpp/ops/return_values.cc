// The calls that make and return their output.
#include <base/add.h>
#include <base/embedding.h>
#include <base/scaled_dot_product_attention.h>
#include <base/silu_and_mul.h>

#include "array.h"
#include "check.h"
#include "fake_library.h"
#include "native/cpu/ops/gemm/gemm.h"

using namespace infini::ops;

namespace {

template <typename X>
bool Has(const X& x, const Tensor::Shape& shape, DataType dtype, Device device = {}) {
  return shape == x.shape() && x.dtype() == dtype && x.device() == device;
}

template <typename X>
void CheckReturnValues() {
  constexpr DataType kHalf = DataType::kFloat16;
  const Device card(Device::Type::kNvidia, 1);
  const auto first = [&](const Tensor::Shape& shape) { return X::Empty(shape, kHalf, card); };
  const auto other = [](const Tensor::Shape& shape) { return X::Empty(shape); };
  const auto is = [&](const X& x, const Tensor::Shape& shape) {
    return Has(x, shape, kHalf, card);
  };

  CHECK(is(Add::MakeReturnValue(first({2, 1, 3}), other({4, 1})), {2, 4, 3}));
  CHECK(is(Add::MakeReturnValue(first({1}), other({5, 0}), 2.0), {5, 0}));
  CHECK(is(Add::MakeReturnValue(first({}), other({})), {}));
  CHECK(is(Gemm::MakeReturnValue(first({2, 3}), other({3, 4})), {2, 4}));
  CHECK(is(Gemm::MakeReturnValue(first({2, 3}), other({5, 3, 4})), {5, 2, 4}));
  CHECK(is(SiluAndMul::MakeReturnValue(first({2, 6})), {2, 3}));
  CHECK(is(Embedding::MakeReturnValue(other({2, 3}), first({7, 4})), {2, 3, 4}));
  CHECK(is(Embedding::MakeReturnValue(other({}), first({7, 4}), std::optional<std::int64_t>{},
                                      std::optional<double>{}, 2.0, false, false),
           {4}));

  using Attention = ScaledDotProductAttention;
  const X q = first({2, 3, 8}), k = other({2, 5, 8}), v = other({2, 5, 6});
  CHECK(is(Attention::MakeReturnValue(q, k, v), {2, 3, 6}));
  CHECK(is(Attention::MakeReturnValue(q, k, v, std::optional<X>{}, 0.0, true,
                                      std::optional<double>{}, false),
           {2, 3, 6}));
  CHECK_TEXT(fake::last_call, "");
}

// It can only be made from a shape of its own type.
struct Plain {
  using Shape = std::vector<std::size_t>;
  static Plain Empty(const Shape& shape, DataType, Device) { return {shape}; }
  const Shape& shape() const { return sizes; }
  DataType dtype() const { return {}; }
  Device device() const { return {}; }

  Shape sizes;
};

std::string Shown(const Array& x) {
  return "t" + std::to_string(reinterpret_cast<std::uintptr_t>(x.data()));
}

}  // namespace

TEST(a_return_value_takes_its_shape_from_a_reference_a_value_or_a_view) {
  CheckReturnValues<Array>();
  CheckReturnValues<BasicArray<std::vector<std::int64_t>, std::vector<std::int64_t>>>();
  CheckReturnValues<BasicArray<Tensor::Shape, Tensor::ShapeView>>();
  CHECK((Gemm::MakeReturnValue(Plain{{2, 3}}, Plain{{3, 4}}).sizes == Plain::Shape{2, 4}));
}

TEST(a_call_with_no_output_returns_one) {
  const Array x = Array::Empty({2, 2});
  const std::string t = Shown(x) + ", ";
  const auto check = [](const Array& result, const std::string& start) {
    CHECK_TEXT(fake::last_call, start + Shown(result) + ")");
  };
  check(Add::Call(x, x), "call add(" + t + t);
  check(Add::Call(x, x, 2.0), "call add(" + t + t + "2f, ");
  check(Gemm::Call(x, x), "call gemm(" + t + t);
  check(SiluAndMul::Call(x), "call silu_and_mul(" + t);
  check(Embedding::Call(x, x), "call embedding(" + t + t);
  check(Embedding::Call(x, x, std::nullopt, 1.0, 2.0, false, true),
        "call embedding(" + t + t + "None, 1f, 2f, False, True, ");

  const std::string attention = "call scaled_dot_product_attention(" + t + t + t;
  const std::optional<Array> mask = Array::Empty({2, 2});
  check(ScaledDotProductAttention::Call(x, x, x), attention);
  check(ScaledDotProductAttention::Call(x, x, x, mask, 0.0, false, 0.5, true),
        attention + Shown(*mask) + ", 0f, False, 0.5f, True, ");
  check(ScaledDotProductAttention::Call(x, x, x, std::nullopt, 0.0, true, std::nullopt, false),
        attention + "None, 0f, True, None, False, ");

  static_assert(std::is_same_v<decltype(Gemm::Call(x, x)), Array>);
  static_assert(std::is_void_v<decltype(Add::Call(x, x, x))>);
  static_assert(std::is_void_v<decltype(ScaledDotProductAttention::Call(x, x, x, x))>);
}
