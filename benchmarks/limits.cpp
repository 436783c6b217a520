// What one core can do at most. `limits.py` compiles this for the processor that it runs on.
#include <cstdint>

#if defined(__AVX512F__)
constexpr int vector_bytes = 64;
#elif defined(__AVX2__)
constexpr int vector_bytes = 32;
#else
constexpr int vector_bytes = 16;
#endif
using Vec = float __attribute__((vector_size(vector_bytes)));

// Reads the cache lines of nearly all `bytes`, from `streams` far-apart places in turn, asking for
// each line `ahead` bytes early. Returns the bytes that it read.
extern "C" double read_lines(const volatile char* data, int bytes, int streams, int ahead) {
  // Streams that are a power of two apart fight over memory banks, and lose a quarter of the rate.
  const std::int64_t part = bytes / streams / 64 * 64 - 1237 * 64;
  for (std::int64_t at = 0; at < part; at += 64)
    for (int stream = 0; stream < streams; stream++) {
      const volatile char* line = data + stream * part + at;
      if (ahead) __builtin_prefetch(const_cast<const char*>(line) + ahead, 0, 2);
      *line;
    }
  return part * streams;
}

// With enough independent sums to fill the pipelines. Returns the products that it made.
template <class Step>
double repeat(int rounds, Step step) {
  constexpr int count = 12;
  volatile float unknown = 0.5f;
  const Vec factor = Vec{} + unknown;
  Vec sums[count];
  for (int i = 0; i < count; i++) sums[i] = Vec{} + float(i);
  for (int round = 0; round < rounds; round++)
    _Pragma("GCC unroll 12") for (Vec& sum : sums) sum = step(sum, factor);
  _Pragma("GCC unroll 12") for (const Vec sum : sums) unknown = sum[0];
  return 1.0 * rounds * count * sizeof(Vec) / sizeof(float);
}

// These three return their operations.
extern "C" double multiply_float32(int rounds) {
  return 2 * repeat(rounds, [](Vec sum, Vec factor) { return sum * factor + factor; });
}

extern "C" double multiply_bfloat16(int rounds) {
#ifdef __AVX512BF16__
  return 4 * repeat(rounds, [](Vec sum, Vec factor) {
    asm("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(factor));
    return sum;
  });
#else
  return 0;
#endif
}

extern "C" double multiply_int16(int rounds) {
#ifdef __AVX2__
  return 4 * repeat(rounds, [](Vec sum, Vec factor) {
#ifdef __AVX512VNNI__
    asm("vpdpwssd %1, %1, %0" : "+v"(sum) : "v"(factor));
#else
    Vec products;
    asm volatile("vpmaddwd %1, %1, %0" : "=x"(products) : "x"(factor));
    asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(products));
#endif
    return sum;
  });
#else
  return 0;
#endif
}
