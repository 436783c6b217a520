// The stored number formats, and how a float is rounded to each: to nearest, ties to even.
#pragma once

#include <cmath>
#include <cstring>

#include "../view.h"

namespace dcp {

struct BFloat16 { std::uint16_t bits; };
struct Float16 { std::uint16_t bits; };
struct Float8 { std::uint8_t bits; };  // E4M3, without infinities

// Two neighbouring inputs' numbers in one word, as 16-bit dot products take them.
struct BFloat16Pair { BFloat16 halves[2]; };
struct Int16Pair { std::int16_t halves[2]; };

constexpr float float8_max = 448.0f;

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// The bits of a finite magnitude in a narrower format that can hold it.
template <int mantissa_bits, int exponent_bias>
std::uint32_t narrow_magnitude(float magnitude) {
  constexpr int dropped = 23 - mantissa_bits;
  constexpr std::uint32_t smallest_normal = (128 - exponent_bias) << 23;
  std::uint32_t bits = bit_cast<std::uint32_t>(magnitude);
  if (bits < smallest_normal) {
    // The sum's last place is the format's subnormal step, so the addition does the rounding.
    constexpr std::uint32_t anchor = smallest_normal + (dropped << 23);
    return bit_cast<std::uint32_t>(magnitude + bit_cast<float>(anchor)) - anchor;
  }
  bits += (1u << (dropped - 1)) - 1 + ((bits >> dropped) & 1);
  return (bits - ((127 - exponent_bias) << 23)) >> dropped;
}

inline void assign(float& to, float x) { to = x; }

inline void assign(BFloat16& to, float x) {
  const std::uint32_t bits = bit_cast<std::uint32_t>(x);
  to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

inline void assign(Float16& to, float x) {
  const std::uint32_t sign = std::signbit(x) << 15;
  to.bits = x != x ? 0x7e00 : sign | narrow_magnitude<10, 15>(std::min(std::fabs(x), 65536.0f));
}

inline void assign(Float8& to, float x) {
  const std::uint32_t sign = std::signbit(x) << 7;
  to.bits = x != x ? 0x7f : sign | narrow_magnitude<3, 7>(std::min(std::fabs(x), float8_max));
}

}  // namespace dcp
