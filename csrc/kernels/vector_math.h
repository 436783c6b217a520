// Arithmetic that several kernels share.

constexpr float infinity = std::numeric_limits<float>::infinity();

// Loops over registers must unroll fully, or their arrays stay in memory.
#define UNROLLED _Pragma("GCC unroll 16")

// GCC deletes a call to a function that only prefetches, unless it is inlined first.
#define PREFETCHES __attribute__((always_inline))

// Calls `kernel(T{})`, where T is the format that `type` names.
#define WITH_FORMAT(type, kernel)                         \
  switch (type) {                                         \
    case Type::bfloat16: kernel(BFloat16{}); break;       \
    case Type::float16: kernel(Float16{}); break;         \
    case Type::float8: kernel(Float8{}); break;           \
    default: kernel(float{});                             \
  }

template <class T>
constexpr bool is_scaled = std::is_same_v<T, Float8>;

// At most `count` numbers; the other lanes are 0.
template <class T>
inline Vec load(const T* p, Index count) {
  if (count >= lanes) return load(p);
  T padded[lanes] = {};
  std::memcpy(padded, p, count * sizeof(T));
  return load(padded);
}

inline void store(float* p, Vec v, Index count) {
  if (count >= lanes) return store(p, v);
  float spilled[lanes];
  store(spilled, v);
  std::memcpy(p, spilled, count * sizeof(float));
}

inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

inline bool any_above(Vec v, float limit) {
  const auto above = v > limit;
  std::uint64_t words[lanes / 2], found = 0;
  __builtin_memcpy(words, &above, sizeof words);
  for (std::uint64_t word : words) found |= word;
  return found;
}

inline float largest(Vec v) {
  float result = v[0];
  for (int lane = 1; lane < lanes; lane++) result = std::max(result, float(v[lane]));
  return result;
}

inline float sum(Vec v) {
  float result = 0;
  for (int lane = 0; lane < lanes; lane++) result += v[lane];
  return result;
}

// e^x = 2^n × e^r with |r| ≤ ln(2) / 2, and e^r by its Taylor series: within 2 units in the last
// place. It is exactly 0 below -87, where it would be subnormal.
inline Vec exp(Vec x) {
  constexpr float ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f, log2_e = 1.44269504f;
  // Adding this leaves the nearest whole number, plus the exponent's bias, in the low bits.
  constexpr float rounder = 0x1.8p23f + 127;
  const auto vanishes = x < -87.0f;
  x = x > 88.0f ? splat(88.0f) : x;
  const Vec rounded = fma(x, splat(log2_e), splat(rounder)), n = rounded - rounder;
  const Vec r = fma(n, splat(-ln2_low), fma(n, splat(-ln2_high), x));
  constexpr float coefficients[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
  Vec series = splat(1 / 5040.f);
  UNROLLED for (float coefficient : coefficients) series = fma(series, r, splat(coefficient));
  return vanishes ? Vec{} : series * Vec(Bits(rounded) << 23);
}

inline Vec silu(Vec x) { return x / (1.0f + exp(-x)); }

inline float sum_of_squares(const float* x, Index count) {
  Vec total = {};
  for (Index i = 0; i < count; i += lanes) {
    const Vec v = load(x + i, count - i);
    total = fma(v, v, total);
  }
  return sum(total);
}

inline void normalize(const float* x, const float* weight, Index count, float eps, float* out) {
  const float factor = 1 / std::sqrt(sum_of_squares(x, count) / count + eps);
  for (Index i = 0; i < count; i += lanes)
    store(out + i, load(x + i, count - i) * factor * load(weight + i, count - i), count - i);
}

inline void multiply_by_silu(const float* x, const float* gate, Index count, float* out) {
  for (Index i = 0; i < count; i += lanes)
    store(out + i, silu(load(gate + i, count - i)) * load(x + i, count - i), count - i);
}
