// The small operations between matrix products, on `[rows, heads, dim]`.

inline void rms_norm(const View& x, const View& residual, const View& weight, float eps,
                     const View& out) {
  const Index dim = x.shape[2];
  for (Index row = 0; row < x.shape[0]; row++)
    for (Index head = 0; head < x.shape[1]; head++) {
      const float* source = x.at(row, head);
      if (residual) {
        float* total = residual.at(row, head);
        for (Index i = 0; i < dim; i++) total[i] += source[i];
        source = total;
      }
      normalize(source, weight.at(), dim, eps, out.at(row, head));
    }
}

inline void silu_and_mul(const View& gate_up, const View& out) {
  const Index width = out.shape[1];
  for (Index row = 0; row < out.shape[0]; row++)
    multiply_by_silu(gate_up.at(row) + width, gate_up.at(row), width, out.at(row));
}

inline void rotate_halves(float* x, const float* cos, const float* sin, Index half) {
  for (Index i = 0; i < half; i += lanes) {
    const Index left = half - i;
    const Vec a = load(x + i, left), b = load(x + half + i, left);
    const Vec c = load(cos + i, left), s = load(sin + i, left);
    store(x + i, fma(a, c, -(b * s)), left);
    store(x + half + i, fma(b, c, a * s), left);
  }
}

inline void rope(const View& x, const View& cos_sin, bool interleaved, const View& out) {
  const Index half = cos_sin.shape[1] / 2;
  float* halves = scratch(2 * half);
  for (Index row = 0; row < x.shape[0]; row++)
    for (Index head = 0; head < x.shape[1]; head++) {
      float* rotated = out.at(row, head);
      std::memmove(rotated, x.at(row, head), x.shape[2] * sizeof(float));
      if (interleaved)
        for (Index i = 0; i < 2 * half; i++) halves[i % 2 * half + i / 2] = rotated[i];
      rotate_halves(interleaved ? halves : rotated, cos_sin.at(row), cos_sin.at(row) + half, half);
      if (interleaved)
        for (Index i = 0; i < 2 * half; i++) rotated[i] = halves[i % 2 * half + i / 2];
    }
}

// `max` gives its second argument unless the first is greater, so NaN becomes the lower limit.
inline Vec bounded(Vec logits) {
  const Vec lowest = splat(-huge_logit);
  return -max(-max(logits, lowest), lowest);
}

inline void sampling_weights(const View& logits, float temperature, const View& out) {
  const Index count = logits.shape[0], whole = count / lanes * lanes;
  const float* numbers = logits.at();
  float* weights = out.at();
  Vec peaks = splat(-huge_logit);
  for (Index i = 0; i < whole; i += lanes) peaks = max(load(numbers + i), peaks);
  for (Index i = whole; i < count; i++) peaks = max(splat(numbers[i]), peaks);
  const Vec peak = bounded(splat(largest(peaks))), scale = splat(log2_e / temperature);
  for (Index i = 0; i < count; i += lanes)
    store(weights + i, exp2((bounded(load(numbers + i, count - i)) - peak) * scale), count - i);
}
