// A linear layer in each format of its weight, and the weight's rows as an embedding.

// c + the dot product of each lane's pair in a and in b, without an instruction for it.
inline Vec dot_bfloat16(Vec a, Vec b, Vec c) {
  c = fma(high_halves(Bits(a)), high_halves(Bits(b)), c);
  return fma(low_halves(Bits(a)), low_halves(Bits(b)), c);
}

inline Vec dot_int16(Vec a, Vec b, Vec c) {
  const Ints high = (Ints(a) >> 16) * (Ints(b) >> 16);
  const Ints low = (Ints(low_halves(Bits(a))) >> 16) * (Ints(low_halves(Bits(b))) >> 16);
  return Vec(Bits(c) + Bits(high) + Bits(low));
}

inline void round_row(const float* x, Index count, BFloat16Pair* pairs) {
  for (Index k = 0; k < count / 2; k++)
    for (int half : {0, 1}) assign(pairs[k].halves[half], x[2 * k + half]);
}

// As whole multiples of a unit, which is written after them. Their norm is below 2^15 and a
// feature's below 2^16, so by Cauchy-Schwarz no sum outgrows 32 bits.
inline void round_row(const float* x, Index count, Int16Pair* pairs) {
  constexpr float rounder = 0x1.8p23f;  // adding it leaves the nearest whole number in the low bits
  const float underflow = count * std::numeric_limits<float>::min();
  const float max_norm = 32000 - std::sqrt(float(count));  // with room for what rounding adds
  const float unit = std::sqrt(sum_of_squares(x, count) + underflow) / max_norm, factor = 1 / unit;
  for (Index k = 0; k < count / 2; k++)
    for (int half : {0, 1})
      pairs[k].halves[half] = bit_cast<std::uint32_t>(x[2 * k + half] * factor + rounder);
  std::memcpy(pairs + count / 2, &unit, sizeof unit);
}

// A pair is as wide as a float32, and takes its place on both sides of the same product.
template <class Pair, MultiplyAdd dot>
void multiply_pairs(const View& x, const Weight& weight, const View& out) {
  constexpr Index block_rows = 32 * max_tile_rows;
  View pairs = x;
  pairs.shape[2] = x.shape[2] / 2;
  pairs.stride[1] = pairs.shape[2] + 1;  // with room for a unit
  pairs.stride[0] = pairs.shape[1] * pairs.stride[1];
  pairs.data = reinterpret_cast<char*>(scratch(block_rows * pairs.stride[0]));
  for (Index first = 0; first < x.shape[0]; first += block_rows) {
    const Index rows = std::min(block_rows, x.shape[0] - first);
    for (Index row = 0; row < rows; row++)
      for (Index group = 0; group < x.shape[1]; group++)
        round_row(x.at(first + row, group), x.shape[2], pairs.at<Pair>(row, group));
    multiply<Pair, dot>(pairs.narrow(0, 0, rows), weight, out.narrow(0, first, rows));
  }
}

template <MultiplyAdd of_bfloat16 = dot_bfloat16, MultiplyAdd of_int16 = dot_int16>
void linear(const View& x, const Weight& weight, const View& out) {
  if (weight.pairs() == Type::bfloat16)
    return multiply_pairs<BFloat16Pair, of_bfloat16>(x, weight, out);
  if (weight.pairs() == Type::int16) return multiply_pairs<Int16Pair, of_int16>(x, weight, out);
  const auto kernel = [&](auto format) { multiply<decltype(format)>(x, weight, out); };
  WITH_FORMAT(weight.panels.type, kernel)
}

template <class T>
void unpack_feature(const Weight& weight, Index feature, float* out) {
  const Index panel = feature / panel_width, column = feature % panel_width;
  const Index place = place_in_pair(weight.panels.type, column);
  const Index depth = weight.panels.shape[2];
  for (Index k = 0; k < depth; k += lanes) {
    T gathered[lanes] = {};
    for (Index i = 0; i < std::min<Index>(lanes, depth - k); i++)
      gathered[i] = weight.panels.at<T>(0, panel, k + i)[place];
    store(out + k, load(gathered), depth - k);
  }
  if constexpr (is_scaled<T>)
    for (Index k = 0; k < depth; k++) {
      const Index block = (k + weight.block_offset) / weight.block_size;
      out[k] *= weight.scales.at(0, panel, block)[column] * float8_load_factor;
    }
}

inline void unpack_pairs(const Weight& weight, Index feature, float* out) {
  const Index panel = feature / panel_width, column = feature % panel_width;
  for (Index k = 0; k < weight.in_features(); k++) {
    const std::int16_t bits = weight.panels.at<Int16Pair>(0, panel, k / 2)[column].halves[k % 2];
    out[k] = weight.pairs() == Type::int16 ? bits * weight.scales.at(0, panel)[column]
                                           : bit_cast<float>(std::uint32_t(bits) << 16);
  }
}

inline void embed(const View& ids, Index first_id, const Weight& weight, Index out_features,
                  const View& out) {
  for (Index row = 0; row < ids.shape[0]; row++) {
    const Index id = *ids.at<std::int32_t>(row) - first_id;
    const auto kernel = [&](auto format) {
      unpack_feature<decltype(format)>(weight, id, out.at(row));
    };
    if (id < 0 || id >= out_features)
      std::fill_n(out.at(row), out.shape[1], 0.0f);
    else if (weight.panels.type == Type::int32)
      unpack_pairs(weight, id, out.at(row));
    else
      WITH_FORMAT(weight.panels.type, kernel)
  }
}
