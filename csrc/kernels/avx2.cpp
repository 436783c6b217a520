#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

namespace dcp::avx2 {

constexpr const char* name = "avx2";
constexpr int lanes = 8, registers = 16;
#include "vector.h"

inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

inline Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }

inline bool any_above(Vec v, float limit) { return _mm256_movemask_ps(Vec(v > limit)); }

inline Vec load(const BFloat16* p) {
  return Vec(Bits(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)p))) << 16);
}

inline Vec load(const Float16* p) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p)); }

inline Vec load(const Float8* p) {
  const __m128i wide = _mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)p));
  return _mm256_cvtph_ps(_mm_slli_epi16(wide, 7) & _mm_set1_epi16(float8_in_float16));
}

inline void transpose_within_quads(Vec* v) {
  const Vec ab_low = _mm256_unpacklo_ps(v[0], v[1]), ab_high = _mm256_unpackhi_ps(v[0], v[1]);
  const Vec cd_low = _mm256_unpacklo_ps(v[2], v[3]), cd_high = _mm256_unpackhi_ps(v[2], v[3]);
  v[0] = _mm256_shuffle_ps(ab_low, cd_low, 0x44);
  v[1] = _mm256_shuffle_ps(ab_low, cd_low, 0xee);
  v[2] = _mm256_shuffle_ps(ab_high, cd_high, 0x44);
  v[3] = _mm256_shuffle_ps(ab_high, cd_high, 0xee);
}

inline Vec join_quads(const Quad* quads) { return _mm256_set_m128(quads[1], quads[0]); }

#include "table.h"

// Not the intrinsics: GCC would hold several products at once, and push sums out of registers.
inline Vec vpmaddwd(Vec a, Vec b, Vec c) {
  Vec products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(c), "=&x"(products) : "x"(a), "x"(b));
  return c;
}

constexpr Kernels int16_table = with_pairs<Type::int16, vpmaddwd>(name);

}  // namespace dcp::avx2

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const dcp::Kernels* dcp::avx2_kernels() {
  const bool is_supported = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  return is_supported ? &avx2::int16_table : nullptr;
}
#else
const dcp::Kernels* dcp::avx2_kernels() { return nullptr; }
#endif
