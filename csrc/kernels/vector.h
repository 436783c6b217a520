// Included inside an instruction set's namespace, which has set `lanes` and goes on to define:
//
//   fma(a, b, c)               a × b + c
//   max(a, b)                  a > b ? a : b
//   any_above(v, limit)        whether any lane is
//   load(p)                    `lanes` numbers of each narrow format, as floats
//   join_quads(quads)          the vector of `lanes / 4` runs of four numbers
//   transpose_within_quads(v)  transposes the 4 × 4 square that `v[0]` to `v[3]` have in each run

using Quad = float __attribute__((vector_size(16)));
using Vec = float __attribute__((vector_size(4 * lanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * lanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * lanes)));

// FP8 loads as the float16 with the same bits, which is 256 times too small. Its scale makes up.
constexpr short float8_in_float16 = short(0xbf80);
constexpr float float8_load_factor = 256.0f;

inline Vec splat(float x) { return x - Vec{}; }

// With `memcpy` in its place, GCC takes an array of sums through the stack.
typedef float Unaligned __attribute__((vector_size(4 * lanes), aligned(1), may_alias));

inline Vec load(const float* p) { return *reinterpret_cast<const Unaligned*>(p); }

inline void store(float* p, Vec v) { *reinterpret_cast<Unaligned*>(p) = v; }
