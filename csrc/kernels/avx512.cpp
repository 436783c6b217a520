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

inline Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }

inline bool any_above(Vec v, float limit) {
  return _mm512_cmp_ps_mask(v, splat(limit), _CMP_GT_OQ);
}

inline Vec load(const BFloat16* p) {
  return Vec(Bits(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)p))) << 16);
}

inline Vec load(const Float16* p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p)); }

inline Vec load(const Float8* p) {
  const __m256i wide = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)p));
  return _mm512_cvtph_ps(_mm256_slli_epi16(wide, 7) & _mm256_set1_epi16(float8_in_float16));
}

inline void transpose_within_quads(Vec* v) {
  const Vec ab_low = _mm512_unpacklo_ps(v[0], v[1]), ab_high = _mm512_unpackhi_ps(v[0], v[1]);
  const Vec cd_low = _mm512_unpacklo_ps(v[2], v[3]), cd_high = _mm512_unpackhi_ps(v[2], v[3]);
  v[0] = _mm512_shuffle_ps(ab_low, cd_low, 0x44);
  v[1] = _mm512_shuffle_ps(ab_low, cd_low, 0xee);
  v[2] = _mm512_shuffle_ps(ab_high, cd_high, 0x44);
  v[3] = _mm512_shuffle_ps(ab_high, cd_high, 0xee);
}

inline Vec join_quads(const Quad* quads) {
  const Vec two = _mm512_insertf32x4(_mm512_castps128_ps512(quads[0]), quads[1], 1);
  return _mm512_insertf32x4(_mm512_insertf32x4(two, quads[2], 2), quads[3], 3);
}

#include "table.h"

// Not the intrinsics: their targets would let the compiler use them in the table above too.
inline Vec vdpbf16ps(Vec a, Vec b, Vec c) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

inline Vec vpdpwssd(Vec a, Vec b, Vec c) {
  asm("vpdpwssd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

constexpr Kernels bf16_table = with_pairs<Type::bfloat16, vdpbf16ps>("avx512_bf16");
constexpr Kernels vnni_table = with_pairs<Type::int16, vpdpwssd>("avx512_vnni");

}  // namespace dcp::avx512

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const dcp::Kernels* dcp::avx512_kernels() {
  return __builtin_cpu_supports("avx512f") ? &avx512::table : nullptr;
}

const dcp::Kernels* dcp::avx512_vnni_kernels() {
  return __builtin_cpu_supports("avx512vnni") ? &avx512::vnni_table : nullptr;
}

const dcp::Kernels* dcp::avx512_bf16_kernels() {
  // Only AMD's cores run these products faster than two in float32.
  const bool is_faster = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
  return is_faster ? &avx512::bf16_table : nullptr;
}
#else
const dcp::Kernels* dcp::avx512_kernels() { return nullptr; }
const dcp::Kernels* dcp::avx512_vnni_kernels() { return nullptr; }
const dcp::Kernels* dcp::avx512_bf16_kernels() { return nullptr; }
#endif
