// The two 16-bit floats. Both round to nearest even, and keep a NaN a NaN.
#ifndef INFINI_RT_FLOAT16_H_
#define INFINI_RT_FLOAT16_H_

#include <cstdint>
#include <cstring>

namespace infini::rt {
namespace detail {

template <typename To, typename From>
To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Divides by 2 to the power `shift`, and rounds to nearest even.
constexpr std::uint32_t RoundingShift(std::uint32_t value, std::uint32_t shift) {
  return (value + (1u << (shift - 1)) - 1 + ((value >> shift) & 1)) >> shift;
}

inline constexpr std::uint32_t kFloatInfinity = 0x7f800000;

}  // namespace detail

// The conversions do not depend on the rounding mode, or on whether subnormals are flushed.
struct Float16 {
  std::uint16_t bits;

  static Float16 FromFloat(float value) {
    const auto word = detail::BitCast<std::uint32_t>(value);
    return {static_cast<std::uint16_t>((word >> 31 << 15) | Narrow(word & 0x7fffffff))};
  }

  float ToFloat() const {
    const std::uint32_t word = bits;
    return detail::BitCast<float>((word >> 15 << 31) | Widen(word & 0x7fff));
  }

 private:
  static constexpr std::uint32_t kBiasGap = 127 - 15;
  static constexpr std::uint32_t kInfinity = 0x7c00, kQuiet = 0x200, kSmallestNormal = 0x400;

  static std::uint32_t Narrow(std::uint32_t magnitude) {
    const std::uint32_t exponent = magnitude >> 23, fraction = magnitude & 0x7fffff;
    if (magnitude > detail::kFloatInfinity) return kInfinity | kQuiet | (fraction >> 13);
    if (exponent > kBiasGap + 30) return kInfinity;
    // Rounding may carry into the exponent, as far as infinity.
    if (exponent > kBiasGap) return detail::RoundingShift(magnitude - (kBiasGap << 23), 13);
    if (exponent < kBiasGap - 10) return 0;
    return detail::RoundingShift(0x800000 | fraction, 14 + kBiasGap - exponent);
  }

  static std::uint32_t Widen(std::uint32_t magnitude) {
    if (magnitude >= kInfinity) return detail::kFloatInfinity | (magnitude << 13);
    if (magnitude >= kSmallestNormal) return (magnitude << 13) + (kBiasGap << 23);
    return detail::BitCast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  }
};

struct BFloat16 {
  std::uint16_t bits;

  static BFloat16 FromFloat(float value) {
    constexpr std::uint32_t kQuiet = 0x40;
    const auto word = detail::BitCast<std::uint32_t>(value);
    const bool is_nan = (word & 0x7fffffff) > detail::kFloatInfinity;
    const std::uint32_t high = is_nan ? (word >> 16) | kQuiet : detail::RoundingShift(word, 16);
    return {static_cast<std::uint16_t>(high)};
  }

  float ToFloat() const { return detail::BitCast<float>(std::uint32_t{bits} << 16); }
};

}  // namespace infini::rt

#endif
