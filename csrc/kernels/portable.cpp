// The compiler's own 128-bit vectors: NEON on ARM, SSE2 on an old x86.
#include "kernels.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packed bfloat16 is little-endian");

namespace dcp::portable {

constexpr const char* name = "portable";
constexpr int lanes = 4, registers = 16;
#include "vector.h"

inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

inline bool any_above(Vec v, float limit) {
  const auto above = v > limit;
  return above[0] | above[1] | above[2] | above[3];
}

inline Bits widen(const void* p) {
  std::uint16_t __attribute__((vector_size(8))) narrow;
  std::memcpy(&narrow, p, sizeof narrow);
  return __builtin_convertvector(narrow, Bits);
}

inline Vec from_float16(Bits half) {
  const Bits magnitude = (half & 0x7fff) << 13;
  const Bits not_finite = Bits(magnitude >= 0x0f800000) & 0x7f800000;
  return Vec(Bits(Vec(magnitude) * 0x1p112f) | not_finite | (half & 0x8000) << 16);
}

inline Vec load(const BFloat16* p) { return Vec(widen(p) << 16); }

inline Vec load(const Float16* p) { return from_float16(widen(p)); }

inline Vec load(const Float8* p) {
  const Bits bytes = {p[0].bits, p[1].bits, p[2].bits, p[3].bits};
  return from_float16((bytes & 0x80) << 8 | (bytes & 0x7f) << 7);
}

inline void transpose_within_quads(Vec* v) {
  const Vec a = v[0], b = v[1], c = v[2], d = v[3];
  for (int i = 0; i < 4; i++) v[i] = Vec{a[i], b[i], c[i], d[i]};
}

inline Vec join_quads(const Quad* quads) { return quads[0]; }

#include "table.h"

}  // namespace dcp::portable

const dcp::Kernels* dcp::portable_kernels() { return &portable::table; }
