#include "reference.h"

#include <cmath>
#include <numeric>

namespace {

using Row = std::vector<double>;

Row RmsNorm(Row x, const std::vector<float>& weight) {
  const double mean_square = std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / x.size();
  for (std::size_t i = 0; i < x.size(); ++i) x[i] *= weight[i] / std::sqrt(mean_square + kEps);
  return x;
}

Row Linear(const Row& x, const std::vector<float>& weight) {
  Row y(weight.size() / x.size());
  for (std::size_t i = 0; i < y.size(); ++i) {
    y[i] = std::inner_product(x.begin(), x.end(), &weight[i * x.size()], 0.0);
  }
  return y;
}

Row Add(Row x, const Row& y) {
  for (std::size_t i = 0; i < x.size(); ++i) x[i] += y[i];
  return x;
}

// Rotates the heads of the query and of the key, which come first.
Row Rotate(Row qkv, std::size_t position) {
  for (std::size_t head = 0; head < kHeads + kKvHeads; ++head) {
    for (std::size_t i = 0; i < kHeadSize / 2; ++i) {
      const double angle = position * std::pow(kRopeTheta, -2.0 * i / kHeadSize);
      const std::size_t first = head * kHeadSize + i, second = first + kHeadSize / 2;
      const double x = qkv[first], y = qkv[second];
      qkv[first] = x * std::cos(angle) - y * std::sin(angle);
      qkv[second] = y * std::cos(angle) + x * std::sin(angle);
    }
  }
  return qkv;
}

// The last token attends to itself and to all before it.
Row Attend(const std::vector<Row>& qkv_so_far) {
  Row out(kHidden);
  for (std::size_t head = 0; head < kHeads; ++head) {
    const double* query = &qkv_so_far.back()[head * kHeadSize];
    const std::size_t key = (kHeads + head / (kHeads / kKvHeads)) * kHeadSize;
    const std::size_t value = key + kKvHeads * kHeadSize;
    double total = 0;
    for (const Row& qkv : qkv_so_far) {
      const double score = std::inner_product(query, query + kHeadSize, &qkv[key], 0.0);
      const double weight = std::exp(score / std::sqrt(kHeadSize));
      total += weight;
      for (std::size_t i = 0; i < kHeadSize; ++i) {
        out[head * kHeadSize + i] += weight * qkv[value + i];
      }
    }
    for (std::size_t i = 0; i < kHeadSize; ++i) out[head * kHeadSize + i] /= total;
  }
  return out;
}

Row SwiGlu(const Row& gate_up) {
  Row y(kIntermediate);
  for (std::size_t i = 0; i < kIntermediate; ++i) {
    y[i] = gate_up[i] / (1 + std::exp(-gate_up[i])) * gate_up[kIntermediate + i];
  }
  return y;
}

}  // namespace

std::vector<double> ReferenceBlock(const Weights& weights, const std::vector<float>& input) {
  std::vector<double> result;
  std::vector<Row> qkv;
  for (std::size_t token = 0; token < kTokens; ++token) {
    Row x(&input[token * kHidden], &input[token * kHidden] + kHidden);
    qkv.push_back(Rotate(Linear(RmsNorm(x, weights.attention_norm), weights.qkv), token));
    x = Add(x, Linear(Attend(qkv), weights.output));
    x = Add(x, Linear(SwiGlu(Linear(RmsNorm(x, weights.mlp_norm), weights.gate_up)), weights.down));
    result.insert(result.end(), x.begin(), x.end());
  }
  return result;
}
