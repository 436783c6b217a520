// Stands in for <immintrin.h>. The two widening intrinsics are missing from SIMDe 0.7.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

template <class Result, class Widen>
Result by_halves(__m256i narrow, Widen widen) {
  const decltype(widen(__m128i{})) halves[] = {widen(_mm256_extracti128_si256(narrow, 0)),
                                        widen(_mm256_extracti128_si256(narrow, 1))};
  Result result;
  std::memcpy(&result, halves, sizeof result);
  return result;
}

#undef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(v) by_halves<__m512i>(v, simde_mm256_cvtepu16_epi32)
#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps(v) by_halves<__m512>(v, simde_mm256_cvtph_ps)

// As Intel's manual gives it: each lane adds the product of its odd numbers, then of its even ones.
template <class Vec>
Vec emulated_vdpbf16ps(Vec sums, Vec a, Vec b) {
  std::uint16_t halves[2][32];
  std::memcpy(halves[0], &a, sizeof a);
  std::memcpy(halves[1], &b, sizeof b);
  const auto at = [&](int side, int i) { return dcp::bit_cast<float>(halves[side][i] * 65536u); };
  for (int i = 31; i >= 0; i--) sums[i / 2] += at(0, i) * at(1, i);
  return sums;
}

template <class Vec>
Vec emulated_vpdpwssd(Vec sums, Vec a, Vec b) {
  return Vec(_mm512_add_epi32(__m512i(sums), simde_mm512_madd_epi16(__m512i(a), __m512i(b))));
}
