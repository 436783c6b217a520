// Matrix products over packed weights, which are widened to float32 in registers.
//
// A *strip* is two vectors of a panel's features, half a panel apart. A *tile* is a few rows times
// a few strips: as many sums as the registers hold. Each sum runs over the inputs in order.

constexpr Index half_panel = panel_width / 2;
constexpr int strips_per_panel = half_panel / lanes;
constexpr int max_tile_rows = 6;
constexpr Index row_block_bytes = 256 << 10;  // of activations, to stay in the L2 cache
constexpr Index stream_ahead_bytes = 1024;

// With few rows a tile is wider, to keep enough independent sums and memory reads under way.
constexpr int tile_strips(Index rows) { return (rows <= 2 ? 2 : 1) * registers / 16; }

// Where a strip starts, in an array of `[panel, depth, panel_width]`.
template <class T>
inline Index strip_offset(Index strip, Index depth) {
  constexpr Index step = std::is_same_v<T, BFloat16> ? 2 * lanes : lanes;
  return strip / strips_per_panel * depth * panel_width + strip % strips_per_panel * step;
}

template <class T>
inline void load_strip(const T* p, Vec* pair) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    Bits words;
    __builtin_memcpy(&words, p, sizeof words);
    pair[0] = Vec(words << 16);
    pair[1] = Vec(words & 0xffff0000);
  } else {
    pair[0] = load(p);
    pair[1] = load(p + half_panel);
  }
}

// One group's product.
template <class T>
struct Product {
  const float* x;
  const T* panels;
  const float *scales, *bias;
  float* out;
  Index x_stride, out_stride, depth, width, blocks, block_size, block_offset, prefetch_bytes;

  template <int rows, int strips>
  void tile(Index row, Index strip) const {
    Vec sums[rows][2 * strips] = {}, factors[2 * strips] = {};
    const float* inputs = x + row * x_stride;
    const T* first = panels + strip_offset<T>(strip, depth);
    for (Index k = 0, block = 0; k < depth; block++) {
      Index end = depth;
      if constexpr (is_scaled<T>) {
        end = std::min(depth, (block + 1) * block_size - block_offset);
        UNROLLED for (int s = 0; s < strips; s++)
          load_strip(scales + strip_offset<float>(strip + s, blocks) + block * panel_width,
                     factors + 2 * s);
        UNROLLED for (Vec& factor : factors) factor *= float8_load_factor;
      }
      for (; k < end; k++) {
        Vec weights[2 * strips];
        UNROLLED for (int s = 0; s < strips; s++) {
          const T* p = first + strip_offset<T>(s, depth) + k * panel_width;
          if (s % strips_per_panel == 0 || sizeof(T) == sizeof(float)) prefetch(p);
          load_strip(p, weights + 2 * s);
        }
        if constexpr (is_scaled<T>)
          UNROLLED for (int v = 0; v < 2 * strips; v++) weights[v] *= factors[v];
        UNROLLED for (int r = 0; r < rows; r++) {
          const Vec input = splat(inputs[r * x_stride + k]);
          UNROLLED for (int v = 0; v < 2 * strips; v++)
            sums[r][v] = fma(input, weights[v], sums[r][v]);
        }
      }
    }
    Vec results[rows][2 * strips];
    UNROLLED for (int r = 0; r < rows; r++)
      UNROLLED for (int v = 0; v < 2 * strips; v++) results[r][v] = sums[r][v];
    for (int r = 0; r < rows; r++) write(results[r], row + r, strip, strips);
  }

  PREFETCHES void prefetch(const T* p) const {
    const auto ahead = reinterpret_cast<std::uintptr_t>(p) + prefetch_bytes;
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
    if constexpr (sizeof(T) == sizeof(float))
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + 64), 0, 2);
  }

  __attribute__((noinline)) void write(const Vec* sums, Index row, Index strip, int strips) const {
    for (int v = 0; v < 2 * strips; v++) {
      const Index feature = strip_offset<float>(strip + v / 2, 1) + v % 2 * half_panel;
      const Index left = width - feature;
      if (left <= 0) continue;
      const Vec result = bias ? sums[v] + load(bias + feature, left) : sums[v];
      store(out + row * out_stride + feature, result, left);
    }
  }

  // `count` rows, at most `rows`, times the strips `[strip, end)`.
  template <int rows = max_tile_rows>
  void band(Index row, Index count, Index strip, Index end) const {
    if constexpr (rows > 1)
      if (count < rows) return band<rows - 1>(row, count, strip, end);
    constexpr int strips = tile_strips(rows);
    for (; strip + strips <= end; strip += strips) tile<rows, strips>(row, strip);
    for (; strip < end; strip++) tile<rows, 1>(row, strip);
  }

  void run(Index rows) {
    const Index strips = ceil_div(width, panel_width) * strips_per_panel;
    if (rows <= max_tile_rows) {
      prefetch_bytes = stream_ahead_bytes;
      return band(0, rows, 0, strips);
    }
    // Each run of strips is read from memory once for a block of rows, while the next is fetched.
    constexpr Index run = std::max(tile_strips(max_tile_rows), strips_per_panel);
    prefetch_bytes = strip_offset<T>(run, depth) * sizeof(T);
    const Index fitting = row_block_bytes / std::max<Index>(depth * sizeof(float), 1);
    const Index block = round_up(std::max<Index>(fitting, 32), max_tile_rows);
    for (Index first = 0; first < rows; first += block) {
      const Index count = std::min(block, rows - first), tiles = ceil_div(count, max_tile_rows);
      for (Index strip = 0; strip < strips; strip += run)
        for (Index t = 0; t < tiles; t++) {
          const Index start = count * t / tiles, stop = count * (t + 1) / tiles;
          band(first + start, stop - start, strip, std::min(strip + run, strips));
        }
    }
  }
};

// `x` is `[rows, groups, in]` and `out` is `[rows, groups, out]`.
template <class T>
void multiply(const View& x, const Weight& weight, const View& out) {
  for (Index group = 0; out.count() && group < x.shape[1]; group++) {
    Product<T> product;
    product.x = x.at(0, group);
    product.panels = weight.panels.at<T>(group);
    product.scales = weight.scales.at(group);
    product.bias = weight.bias.at();
    product.out = out.at(0, group);
    product.x_stride = x.stride[0];
    product.out_stride = out.stride[0];
    product.depth = x.shape[2];
    product.width = out.shape[2];
    product.blocks = weight.scales.shape[2];
    product.block_size = weight.block_size;
    product.block_offset = weight.block_offset;
    product.run(x.shape[0]);
  }
}

inline void linear(const View& x, const Weight& weight, const View& out) {
  const auto kernel = [&](auto format) { multiply<decltype(format)>(x, weight, out); };
  WITH_FORMAT(weight.panels.type, kernel)
}

template <class T>
void unpack_feature(const Weight& weight, Index feature, float* out) {
  const Index panel = feature / panel_width, column = feature % panel_width;
  const Index place =
      std::is_same_v<T, BFloat16> ? column % half_panel * 2 + column / half_panel : column;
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

inline void embed(const View& ids, const Weight& weight, Index out_features, const View& out) {
  for (Index row = 0; row < ids.shape[0]; row++) {
    const Index id = *ids.at<std::int32_t>(row);
    const auto kernel = [&](auto format) { unpack_feature<decltype(format)>(weight, id, out.at(row)); };
    if (id < 0 || id >= out_features)
      std::fill_n(out.at(row), out.shape[1], 0.0f);
    else
      WITH_FORMAT(weight.panels.type, kernel)
  }
}
