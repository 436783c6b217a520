// Arithmetic that several kernels share.

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float log2_e = 1.44269504f;

// Loops over registers must unroll fully, or their arrays stay in memory.
#define UNROLLED _Pragma("GCC unroll 16")

// GCC deletes a call to a function that only prefetches, unless it is inlined first.
#define INLINED inline __attribute__((always_inline))
// A kernel gets every register only in a function of its own.
#define OUT_OF_LINE __attribute__((noinline))

constexpr Index line_bytes = 64;

inline std::uintptr_t address(const void* p) { return reinterpret_cast<std::uintptr_t>(p); }

// Asks for memory to come to the L2 cache. The address need not be valid.
template <Index bytes = line_bytes>
INLINED void prefetch(std::uintptr_t first) {
  UNROLLED for (Index byte = 0; byte < bytes; byte += line_bytes)
    __builtin_prefetch(reinterpret_cast<const void*>(first + byte), 0, 2);
}

// Calls `kernel` with `count`, from 1 to `most`, as a compile-time constant.
template <int most, class Kernel>
INLINED void with_constant(Index count, Kernel kernel) {
  if constexpr (most > 1)
    if (count < most) return with_constant<most - 1>(count, kernel);
  kernel(std::integral_constant<int, most>());
}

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

template <class T>
constexpr bool is_pair = std::is_same_v<T, BFloat16Pair> || std::is_same_v<T, Int16Pair>;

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

// A shift or a mask widens either of the bfloat16 numbers that share a word.
inline Vec low_halves(Bits words) { return Vec(words << 16); }
inline Vec high_halves(Bits words) { return Vec(words & 0xffff0000); }
inline Vec whole_words(Bits words) { return Vec(words); }

// Two vectors of numbers. In bfloat16 the first has the even ones and the second the odd ones.
template <class T>
inline void load_pair(const T* p, Vec* pair) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    Bits words;
    __builtin_memcpy(&words, p, sizeof words);
    pair[0] = low_halves(words);
    pair[1] = high_halves(words);
  } else if constexpr (is_pair<T>) {
    load_pair(reinterpret_cast<const float*>(p), pair);
  } else {
    pair[0] = load(p);
    pair[1] = load(p + lanes);
  }
}

// Puts the two vectors of a bfloat16 `load_pair` back in order.
inline void store_pair(float* p, Vec even, Vec odd) {
  for (int lane = 0; lane < lanes; lane++) p[2 * lane] = even[lane], p[2 * lane + 1] = odd[lane];
}

// Which of the stored numbers `load_pair` gives as its `i`th, counting on through further pairs.
inline Index place_in_pair(Type type, Index i) {
  return type == Type::bfloat16 ? i - i % (2 * lanes) + i % lanes * 2 + i / lanes % 2 : i;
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

// For x up to 127: 2^n × 2^r with |r| ≤ 1/2, and 2^r by a minimax fit that is within 1e-7.
// It is exactly 1 at 0, and exactly 0 from -127 down.
inline Vec exp2(Vec x) {
  // Adding this leaves the nearest whole number, plus the exponent's bias, in the low bits.
  constexpr float rounder = 0x1.8p23f + 127;
  constexpr float coefficients[] = {0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1};
  x = max(splat(-127), x);
  const Vec rounded = x + rounder, r = x - (rounded - rounder);
  Vec series = splat(0.00132647273f);
  UNROLLED for (float coefficient : coefficients) series = fma(series, r, splat(coefficient));
  return series * Vec(Bits(rounded) << 23);
}

inline Vec silu(Vec x) { return x / (1.0f + exp2(max(splat(-127 / log2_e), x) * -log2_e)); }

inline float sum_of_squares(const float* x, Index count) {
  Vec totals[4] = {};  // so that no step waits for the one before
  Index i = 0;
  while (i + 4 * lanes <= count)
    for (Vec& total : totals) total = fma(load(x + i), load(x + i), total), i += lanes;
  for (; i < count; i += lanes) {
    const Vec v = load(x + i, count - i);
    totals[0] = fma(v, v, totals[0]);
  }
  return sum((totals[0] + totals[1]) + (totals[2] + totals[3]));
}

inline void normalize(const float* x, const float* weight, Index count, float eps, float* out) {
  const float factor = 1 / std::sqrt(sum_of_squares(x, count) / count + eps);
  for (Index i = 0; i < count; i++) out[i] = x[i] * factor * weight[i];
}

inline void multiply_by_silu(const float* x, const float* gate, Index count, float* out) {
  for (Index i = 0; i < count; i += lanes)
    store(out + i, silu(load(gate + i, count - i)) * load(x + i, count - i), count - i);
}
