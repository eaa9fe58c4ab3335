// The sizes and weights of a small Llama block.
#ifndef EXAMPLE_MODEL_H_
#define EXAMPLE_MODEL_H_

#include <cstddef>
#include <vector>

constexpr std::size_t kTokens = 19, kHidden = 128, kIntermediate = 352;
constexpr std::size_t kHeads = 4, kKvHeads = 2, kHeadSize = kHidden / kHeads;
constexpr std::size_t kQkv = (kHeads + 2 * kKvHeads) * kHeadSize;
constexpr float kEps = 1e-5f;
constexpr double kRopeTheta = 10000;

// A matrix is row-major, with a row for each of its outputs.
struct Weights {
  std::vector<float> attention_norm, qkv, output, mlp_norm, gate_up, down;
};

#endif
