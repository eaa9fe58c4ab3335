// Runs a Llama block on CPU, and compares it with a reference in double precision.
#include <infini/ops.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <new>
#include <numeric>
#include <random>
#include <vector>

#include "model.h"
#include "reference.h"

using namespace infini::ops;
namespace runtime = infini::rt::runtime;

namespace {

// A `Tensor` is only a view, so this owns the memory.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  ~Arena() {
    for (void* block : blocks_) runtime::Free(block);
  }

  Tensor Empty(const Tensor::Shape& shape, DataType dtype = DataType::kFloat32) {
    Tensor tensor(nullptr, shape, dtype, Device(Device::Type::kCpu));
    const auto status = runtime::Malloc(&tensor.data(), tensor.numel() * tensor.element_size());
    if (status != runtime::kSuccess) throw std::bad_alloc();
    blocks_.push_back(tensor.data());
    return tensor;
  }

  template <typename T>
  Tensor Upload(const std::vector<T>& values, const Tensor::Shape& shape,
                DataType dtype = DataType::kFloat32) {
    Tensor tensor = Empty(shape, dtype);
    runtime::Memcpy(tensor.data(), values.data(), values.size() * sizeof(T),
                    runtime::kMemcpyHostToDevice);
    return tensor;
  }

 private:
  std::vector<void*> blocks_;
};

// Views `count` heads in each row of `matrix`, as `[tokens, count, head size]`.
Tensor Heads(Tensor matrix, std::size_t first, std::size_t count) {
  return Tensor(static_cast<float*>(matrix.data()) + first * kHeadSize, {kTokens, count, kHeadSize},
                matrix.dtype(), matrix.device(), {matrix.stride(0), kHeadSize, 1});
}

// Attention takes `[heads, tokens, head size]`, which needs other strides and no copy.
Tensor HeadsFirst(Tensor heads) {
  return Tensor(heads.data(), {heads.size(1), heads.size(0), heads.size(2)}, heads.dtype(),
                heads.device(), {heads.stride(1), heads.stride(0), heads.stride(2)});
}

// Each position has a row of cosines and then sines.
std::vector<float> RotaryTable() {
  std::vector<float> table(kTokens * kHeadSize);
  for (std::size_t position = 0; position < kTokens; ++position) {
    for (std::size_t i = 0; i < kHeadSize / 2; ++i) {
      const double angle = position * std::pow(kRopeTheta, -2.0 * i / kHeadSize);
      table[position * kHeadSize + i] = std::cos(angle);
      table[position * kHeadSize + kHeadSize / 2 + i] = std::sin(angle);
    }
  }
  return table;
}

// Adds the attention's output and then the MLP's to `x`.
void RunBlock(Arena& arena, const Weights& weights, const Tensor& x) {
  const Tensor attention_norm = arena.Upload(weights.attention_norm, {kHidden});
  const Tensor qkv_weight = arena.Upload(weights.qkv, {kQkv, kHidden});
  const Tensor output_weight = arena.Upload(weights.output, {kHidden, kHidden});
  const Tensor mlp_norm = arena.Upload(weights.mlp_norm, {kHidden});
  const Tensor gate_up_weight = arena.Upload(weights.gate_up, {2 * kIntermediate, kHidden});
  const Tensor down_weight = arena.Upload(weights.down, {kHidden, kIntermediate});
  const Tensor cos_sin = arena.Upload(RotaryTable(), {kTokens, kHeadSize});
  std::vector<std::int64_t> counted(kTokens);
  std::iota(counted.begin(), counted.end(), 0);
  const Tensor positions = arena.Upload(counted, {kTokens}, DataType::kInt64);

  const Tensor normed = arena.Empty({kTokens, kHidden});
  const Tensor qkv = arena.Empty({kTokens, kQkv});
  const Tensor query = Heads(qkv, 0, kHeads);
  const Tensor key = Heads(qkv, kHeads, kKvHeads);
  const Tensor value = Heads(qkv, kHeads + kKvHeads, kKvHeads);
  const Tensor attended = arena.Empty({kTokens, kHidden});
  const Tensor gate_up = arena.Empty({kTokens, 2 * kIntermediate});
  const Tensor activated = arena.Empty({kTokens, kIntermediate});
  const Tensor update = arena.Empty({kTokens, kHidden});

  const Handle handle;  // An accelerator's stream would go here.
  const Config config;  // This names slot 0.
  const std::optional<Tensor> none;

  RmsNorm::Call(handle, config, x, attention_norm, kEps, normed);
  Linear::Call(handle, config, normed, qkv_weight, none, qkv);
  RotaryEmbedding::Call(handle, config, positions, query, std::optional<Tensor>{key}, cos_sin,
                        std::int64_t{kHeadSize}, /*is_neox=*/true,
                        /*rope_dim_offset=*/std::int64_t{0}, /*inverse=*/false);
  ScaledDotProductAttention::Call(handle, config, HeadsFirst(query), HeadsFirst(key),
                                  HeadsFirst(value), /*attn_mask=*/none, /*dropout_p=*/0.0,
                                  /*is_causal=*/true, /*scale=*/std::optional<double>{},
                                  /*enable_gqa=*/true, HeadsFirst(Heads(attended, 0, kHeads)));
  Linear::Call(handle, config, attended, output_weight, none, update);
  Add::Call(handle, config, x, update, x);

  RmsNorm::Call(handle, config, x, mlp_norm, kEps, normed);
  Linear::Call(handle, config, normed, gate_up_weight, none, gate_up);
  SiluAndMul::Call(handle, config, gate_up, activated);
  Linear::Call(handle, config, activated, down_weight, none, update);
  Add::Call(handle, config, x, update, x);
}

std::vector<float> Gaussian(std::size_t count, float mean, float deviation) {
  static std::mt19937 generator;
  std::normal_distribution<float> normal(mean, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

}  // namespace

int main() {
  const std::vector<float> input = Gaussian(kTokens * kHidden, 0, 1);
  const Weights weights = {Gaussian(kHidden, 1, 0.1f),
                           Gaussian(kQkv * kHidden, 0, 0.1f),
                           Gaussian(kHidden * kHidden, 0, 0.1f),
                           Gaussian(kHidden, 1, 0.1f),
                           Gaussian(2 * kIntermediate * kHidden, 0, 0.1f),
                           Gaussian(kHidden * kIntermediate, 0, 0.05f)};
  Arena arena;
  const Tensor x = arena.Upload(input, {kTokens, kHidden});
  RunBlock(arena, weights, x);

  // A call that is refused throws, and has written nothing.
  try {
    RmsNorm::Call(x, arena.Empty({kHidden - 1}), kEps, x);
  } catch (const std::exception& error) {
    std::printf("caught: %s\n", error.what());
  }

  std::vector<float> actual(x.numel());
  runtime::Memcpy(actual.data(), x.data(), actual.size() * sizeof(float),
                  runtime::kMemcpyDeviceToHost);
  const std::vector<double> expected = ReferenceBlock(weights, input);
  double largest = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const double error = std::abs(actual[i] - expected[i]);
    if (error > largest || std::isnan(error)) largest = error;
  }
  const bool is_right = largest < 2e-5;
  std::printf("largest error: %.1e, which is %s\n", largest, is_right ? "right" : "WRONG");
  return is_right ? 0 : 1;
}
