#include "kernels.h"

#ifdef __x86_64__
#ifndef __clang__
// GCC 12 warns about its own header.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx2,fma,f16c")
#endif

namespace dcp::avx512 {

constexpr const char* name = "avx512";
constexpr int lanes = 16, registers = 32;
#include "vector.h"

inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

inline Vec load(const BFloat16* p) {
  return Vec(Bits(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)p))) << 16);
}

inline Vec load(const Float16* p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p)); }

inline Vec load(const Float8* p) {
  const __m256i wide = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)p));
  return _mm512_cvtph_ps(_mm256_slli_epi16(wide, 7) & _mm256_set1_epi16(float8_in_float16));
}

inline Vec sum_within_quads(Vec a, Vec b, Vec c, Vec d) {
  const Vec ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const Vec cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  return _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
}

inline Vec sum_quad_pairs(Vec a, Vec b) {
  return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xdd);
}

inline Vec sum_across_quads(const Vec* v) {
  return sum_quad_pairs(sum_quad_pairs(v[0], v[1]), sum_quad_pairs(v[2], v[3]));
}

#include "table.h"

}  // namespace dcp::avx512

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const dcp::Kernels* dcp::avx512_kernels() {
  return __builtin_cpu_supports("avx512f") ? &avx512::table : nullptr;
}
#else
const dcp::Kernels* dcp::avx512_kernels() { return nullptr; }
#endif
