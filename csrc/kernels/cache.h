// Writing keys and values in the cache's format.

inline void quantize(const float* x, Index count, Float8* numbers, float* scale) {
  float peak = 0;
  for (Index i = 0; i < count; i++) peak = std::max(peak, std::fabs(x[i]));
  *scale = std::max(peak / float8_max, std::numeric_limits<float>::min());
  for (Index i = 0; i < count; i++) assign(numbers[i], x[i] / *scale);
}

template <class T>
void store_in_strip(const float* x, Index dim, Index token, T* strip) {
  constexpr Index per_word = sizeof(float) / sizeof(T);
  for (Index i = 0; i < dim; i += per_word)
    UNROLLED for (Index j = 0; j < per_word; j++)
      assign(strip[i * strip_tokens + token * per_word + j], x[i + j]);
}

template <class T>
void store_rows(const View& x, const View& slots, const Cached& cache) {
  const Index dim = x.shape[2];
  for (Index row = 0; row < x.shape[0]; row++) {
    const Index slot = *slots.at<std::int32_t>(row);
    for (Index head = 0; slot >= 0 && head < x.shape[1]; head++) {
      const float* source = x.at(row, head);
      T* numbers = cache.numbers.at<T>(head, slot);
      if constexpr (is_scaled<T>)
        for (Index i = 0; i < dim; i += kv_scale_block)
          quantize(source + i, std::min(kv_scale_block, dim - i), numbers + i,
                   cache.scales.at(head, slot, i / kv_scale_block));
      else if (cache.in_strips)
        store_in_strip(source, dim, slot % strip_tokens, numbers - slot % strip_tokens * dim);
      else
        for (Index i = 0; i < dim; i++) assign(numbers[i], source[i]);
    }
  }
}

inline void store_in_cache(const View& x, const View& slots, const Cached& cache) {
  const auto kernel = [&](auto format) { store_rows<decltype(format)>(x, slots, cache); };
  WITH_FORMAT(cache.numbers.type, kernel)
}
