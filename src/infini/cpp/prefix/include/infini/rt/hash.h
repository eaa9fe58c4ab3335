// Hashes of several integers.
#ifndef INFINI_RT_HASH_H_
#define INFINI_RT_HASH_H_

#include <cstddef>
#include <cstdint>

namespace infini::rt::detail {

template <typename Integer>
constexpr std::size_t HashCombine(std::size_t seed, Integer value) noexcept {
  constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  const std::uint64_t mixed = (seed + static_cast<std::uint64_t>(value) + 1) * kGoldenRatio;
  return static_cast<std::size_t>(mixed ^ (mixed >> 32));
}

}  // namespace infini::rt::detail

#endif
