// Operators on the real library, against sums in double.
#include <infini/ops.h>

#include <cmath>
#include <cstdio>

#include "array.h"
#include "check.h"

using namespace infini::ops;

namespace {

constexpr float kUnwritten = -77;

Array Noise(const Tensor::Shape& shape) {
  static std::uint32_t state = 1;
  Array x = Array::Empty(shape);
  for (std::size_t i = 0; i < x.numel(); ++i) {
    state = state * 1664525 + 1013904223;
    x[i] = static_cast<float>(state >> 8) / (1 << 23) - 1;
  }
  return x;
}

Array Unwritten(const Tensor::Shape& shape) {
  Array x = Array::Empty(shape);
  for (std::size_t i = 0; i < x.numel(); ++i) x[i] = kUnwritten;
  return x;
}

Tensor Strided(const Array& x, const Tensor::Shape& shape, const Tensor::Strides& strides) {
  return {&x[0], shape, DataType::kFloat32, Device::Type::kCpu, strides};
}

// `reference` takes an element's place in memory.
bool Matches(const Array& x, const std::function<double(std::size_t)>& reference) {
  for (std::size_t i = 0; i < x.numel(); ++i) {
    if (!(std::abs(x[i] - reference(i)) <= 1e-5)) return false;
  }
  return true;
}

double Total(std::size_t count, const std::function<double(std::size_t)>& term) {
  double total = 0;
  for (std::size_t i = 0; i < count; ++i) total += term(i);
  return total;
}

double SiluOf(double x) { return x / (1 + std::exp(-x)); }

}  // namespace

// As torch-infini calls: a handle, slot 0, expanded inputs, and an output in another axis order.
TEST(elementwise_with_strides) {
  const Array x = Noise({3, 5}), row = Noise({5}), y = Unwritten({5, 3});
  const Tensor input = x, other = Strided(row, {3, 5}, {0, 1}), out = Strided(y, {3, 5}, {1, 3});
  const auto at = [&](std::size_t i) { return double{x[i % 3 * 5 + i / 3]}; };
  const Handle handle;
  const Config config;
  Add::Call(handle, config, input, other, 0.5, out);
  CHECK(Matches(y, [&](std::size_t i) { return at(i) + 0.5 * row[i / 3]; }));
  Mul::Call(handle, config, input, other, out);
  CHECK(Matches(y, [&](std::size_t i) { return at(i) * row[i / 3]; }));
  Relu::Call(handle, config, input, out);
  CHECK(Matches(y, [&](std::size_t i) { return std::fmax(at(i), 0); }));
  Silu::Call(handle, config, input, out);
  CHECK(Matches(y, [&](std::size_t i) { return SiluOf(at(i)); }));
}

TEST(gemm) {
  const Array a = Noise({2, 3, 4}), b = Noise({2, 5, 4}), y = Unwritten({2, 3, 5});
  const auto product = [&](std::size_t i) {
    const std::size_t column = i / 15 * 5 + i % 5;
    return Total(4, [&](std::size_t k) { return double{a[i / 5 * 4 + k]} * b[column * 4 + k]; });
  };
  Gemm::Call(Handle{}, Config{}, Tensor(a), Strided(b, {2, 4, 5}, {20, 1, 4}),
             std::optional<Tensor>{}, std::optional<float>{1}, std::optional<float>{0},
             std::optional<int>{}, std::optional<int>{}, Tensor(y));
  CHECK(Matches(y, product));
  Gemm::Call(a, b, std::nullopt, 2, std::nullopt, false, true, y);
  CHECK(Matches(y, [&](std::size_t i) { return 2 * product(i); }));
}

TEST(an_instance_computes_only_when_called) {
  const Array x = Noise({2, 8}), weight = Noise({8}), y = Unwritten({2, 8});
  const auto op = RmsNorm::Make(Tensor(nullptr, {2, 8}), weight, 0.25f, y);
  CHECK(Matches(y, [](std::size_t) { return kUnwritten; }));
  (*op)(x, weight, y);
  CHECK(Matches(y, [&](std::size_t i) {
    const double squares = Total(8, [&](std::size_t k) { return std::pow(x[i / 8 * 8 + k], 2); });
    return x[i] / std::sqrt(squares / 8 + 0.25) * weight[i % 8];
  }));
}

TEST(a_list_of_tensors) {
  const Array first = Noise({1, 4}), second = Noise({2, 4}), y = Unwritten({3, 4});
  const std::vector<Tensor> tensors{first, second};
  for (int i = 0; i < 2; ++i) {
    (*Cat::Make(tensors, std::int64_t{0}, y))(tensors, std::int64_t{0}, y);
    CHECK(Matches(y, [&](std::size_t k) { return k < 4 ? first[k] : second[k - 4]; }));
    y[0] = kUnwritten;
    Cat::clear_cache();
  }
}

TEST(returned_outputs) {
  const Array a = Noise({2, 3}), b = Noise({3, 4});
  const Array c = Gemm::Call(a, b), gated = SiluAndMul::Call(c);
  CHECK(c.shape() == Tensor::Shape{2, 4} && gated.shape() == Tensor::Shape{2, 2});
  CHECK(Matches(c, [&](std::size_t i) {
    return Total(3, [&](std::size_t k) { return double{a[i / 4 * 3 + k]} * b[k * 4 + i % 4]; });
  }));
  CHECK(Matches(gated, [&](std::size_t i) {
    return SiluOf(c[i / 2 * 4 + i % 2]) * c[i / 2 * 4 + i % 2 + 2];
  }));
}

TEST(attention_with_a_mask_of_bytes) {
  const Array q = Noise({1, 4}), k = Noise({3, 4}), v = Noise({3, 2}), y = Unwritten({1, 2});
  std::uint8_t keep[] = {1, 0, 1};
  ScaledDotProductAttention::Call(q, k, v, Tensor(keep, {1, 3}, DataType::kUInt8), 0.0, false,
                                  std::nullopt, false, y);
  const auto weight = [&](std::size_t j) {
    return keep[j] * std::exp(Total(4, [&](std::size_t d) { return 0.5 * q[d] * k[j * 4 + d]; }));
  };
  CHECK(Matches(y, [&](std::size_t i) {
    return Total(3, [&](std::size_t j) { return weight(j) * v[j * 2 + i]; }) / Total(3, weight);
  }));
}

// Each block of 32 holds whole numbers, with 127 among them, so rounding to int8 changes nothing.
TEST(quantized_operators) {
  const Array x = Array::Empty({1, 32}), table = Array::Empty({20, 32});
  for (std::size_t i = 0; i < 32; ++i) x[i] = i ? static_cast<float>(i % 5) - 2 : 127;
  for (std::size_t i = 0; i < 640; ++i) table[i] = i % 32 ? static_cast<float>(i % 7) - 3 : 127;
  const PackedWeight weight = Quantize(table, "q8_0");
  CHECK(weight.rows() == 20 && weight.columns() == 32 && weight.format() == "q8_0");

  const Array y = Unwritten({1, 20}), rows = Unwritten({2, 32});
  QuantizedLinear::Call(x, weight, std::nullopt, y);
  CHECK(Matches(y, [&](std::size_t n) {
    return Total(32, [&](std::size_t k) { return double{x[k]} * table[n * 32 + k]; });
  }));
  std::int32_t ids[] = {19, 2};
  QuantizedEmbedding::Call(Tensor(ids, {2}, DataType::kInt32), weight, rows);
  CHECK(Matches(rows, [&](std::size_t i) { return table[ids[i / 32] * 32 + i % 32]; }));
}

TEST(aten_operators) {
  const Array x = Noise({2, 3}), y = Unwritten({2, 3});
  Abs::Call(x, y);
  CHECK(Matches(y, [&](std::size_t i) { return std::abs(x[i]); }));
  special::Erf::Call(x, y);
  CHECK(Matches(y, [&](std::size_t i) { return std::erf(double{x[i]}); }));

  std::uint8_t bytes[6];
  const Tensor mask(bytes, {2, 3}, DataType::kUInt8);
  Signbit::Call(x, mask);
  MaskedFill::Call(x, mask, 9.0, y);
  CHECK(Matches(y, [&](std::size_t i) { return x[i] < 0 ? 9 : x[i]; }));

  const Array variance = Unwritten({2});
  const auto squares = [&](std::size_t row) {
    const double mean = Total(3, [&](std::size_t k) { return x[row * 3 + k]; }) / 3;
    return Total(3, [&](std::size_t k) { return std::pow(x[row * 3 + k] - mean, 2); });
  };
  const std::vector<std::int64_t> dim{1};
  Var::Call(x, dim, 2, false, variance);
  CHECK(Matches(variance, squares));
  Var::Call(x, dim, true, false, variance);
  CHECK(Matches(variance, [&](std::size_t row) { return squares(row) / 2; }));
}

TEST(slots) {
  using Slots = std::vector<std::size_t>;
  CHECK(Abs::active_implementation_indices(Device::Type::kCpu) == Slots{8});
  CHECK(Relu::active_implementation_indices(Device::Type::kCpu) == Slots{0, 8});
  CHECK(Relu::active_implementation_indices(Device::Type::kMars).empty());
}

// Each line is a label, and what was thrown.
TEST(print_refusals) {
  const Array x = Noise({2, 3}), row = Noise({4}), y = Unwritten({2, 3});
  const Array scalar = Noise({}), batch = Noise({2, 3, 3}), other_batch = Noise({4, 3, 3});
  Config absent;
  absent.set_implementation_index(5);
  std::int64_t ids[] = {0, 2};
  const auto print = [&](const char* label, const std::string& refusal) {
    std::printf("%s: %s\n", label, refusal.c_str());
    CHECK(Matches(y, [](std::size_t) { return kUnwritten; }));
  };

  print("shape", REFUSAL(Add::Call(x, row, y)));
  print("shape in Make", REFUSAL(Add::Make(x, row, y)));
  print("dtype", REFUSAL(Silu::Call(Tensor(&x[0], {2, 3}, DataType::kInt32), y)));
  print("index", REFUSAL(Embedding::Call(Tensor(ids, {2}, DataType::kInt64), x, y)));
  print("slot", REFUSAL(Relu::Call({}, absent, x, y)));
  print("slot in Make", REFUSAL(Relu::Make(absent, x, y)));
  print("slot 0 of ATen", REFUSAL(Abs::Call({}, {}, x, y)));
  print("ATen", REFUSAL(Mm::Call(x, x, y)));
  print("format", REFUSAL(Quantize(x, "q9")));
  print("null", REFUSAL(Relu::Call(Tensor(nullptr, {2, 3}), y)));
  print("no such dtype", REFUSAL(Relu::Call(Tensor(&x[0], {2, 3}, DataType{12}), y)));
  print("returned add", REFUSAL(Add::Call(x, row)));
  print("returned gemm a", REFUSAL(Gemm::Call(row, x)));
  print("returned gemm b", REFUSAL(Gemm::Call(x, row)));
  print("returned gemm batch", REFUSAL(Gemm::Call(batch, other_batch)));
  print("returned gemm depth", REFUSAL(Gemm::Call(x, x)));
  print("returned silu_and_mul", REFUSAL(SiluAndMul::Call(scalar)));
  print("returned embedding", REFUSAL(Embedding::Call(x, row)));
  print("returned query", REFUSAL(ScaledDotProductAttention::Call(row, x, x)));
  print("returned value", REFUSAL(ScaledDotProductAttention::Call(x, x, scalar)));
}

TEST(make_traced_calls) {
  const Array x = Noise({2, 3}), y = Unwritten({2, 3});
  Relu::Call(x, y);
  Relu::Call(x, y);
  (*Relu::Make(x, y))(x, y);
  Relu::Call({}, {}, x, y);
  Abs::Call(x, y);
  internal::Softmax::Call(x, std::int64_t{1}, false, y);
}
