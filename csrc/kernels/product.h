// Matrix products over packed weights, which are widened to float32 in registers or lie in pairs.
//
// A *panel* is two vectors of output features. A *tile* is a few rows times a few panels: as many
// sums as the registers hold. Each sum runs over the inputs in order.

constexpr Index panel_width = 2 * lanes;
constexpr int max_tile_rows = 6, max_wide_rows = 3;
constexpr Index row_block_bytes = 256 << 10;  // of activations, to stay in the L2 cache
constexpr Index stream_ahead_bytes = 4096;  // over all of a tile's panels

// With few rows a tile is wider, to keep enough independent sums and memory reads under way.
constexpr int tile_panels(int rows) {
  if (rows == 1) return 4;
  return rows <= max_wide_rows || registers == 32 ? 2 : 1;
}

// What a tile asks memory for: from `first`, a few places that lie `apart`, and with each input
// `step` bytes further on.
struct Lookahead {
  std::uintptr_t first;
  Index step, apart;
};

using MultiplyAdd = Vec (*)(Vec, Vec, Vec);

// No arithmetic touches the word, which as a pair of integers may look like a NaN.
inline Vec splat_bits(const float* word) {
  std::uint32_t bits;
  __builtin_memcpy(&bits, word, sizeof bits);
  return Vec(bits + Bits{});
}

// One group's product.
template <class T, MultiplyAdd multiply_add>
struct Product {
  const float* x;
  const T* weights;
  const float *scales, *bias;
  float* out;
  Index x_stride, out_stride, depth, width, blocks, block_size, block_offset;

  static constexpr Index input_bytes = panel_width * sizeof(T);

  std::uintptr_t address_of(Index panel) const {
    return address(weights) + panel * depth * input_bytes;
  }

  // The tile's panels are `spacing` apart.
  template <int rows, int panels, int places_ahead = panels>
  OUT_OF_LINE void tile(Index row, Index panel, Index spacing, Lookahead ahead) const {
    Vec sums[rows][2 * panels] = {}, factors[2 * panels] = {};
    const float* inputs = x + row * x_stride;
    const T* first = weights + panel * depth * panel_width;
    const Index apart = spacing * depth * panel_width;
    for (Index k = 0, block = 0; k < depth; block++) {
      Index end = depth;
      if constexpr (is_scaled<T>) {
        end = std::min(depth, (block + 1) * block_size - block_offset);
        UNROLLED for (int p = 0; p < panels; p++)
          load_pair(scales + ((panel + p * spacing) * blocks + block) * panel_width,
                    factors + 2 * p);
        UNROLLED for (Vec& factor : factors) factor *= float8_load_factor;
      }
      for (; k < end; k++, ahead.first += ahead.step)
        UNROLLED for (int p = 0; p < panels; p++) {
          if (p < places_ahead) prefetch<input_bytes>(ahead.first + p * ahead.apart);
          Vec pair[2];
          load_pair(first + p * apart + k * panel_width, pair);
          if constexpr (is_scaled<T>) pair[0] *= factors[2 * p], pair[1] *= factors[2 * p + 1];
          UNROLLED for (int r = 0; r < rows; r++) {
            const Vec input = splat_bits(inputs + r * x_stride + k);
            sums[r][2 * p] = multiply_add(input, pair[0], sums[r][2 * p]);
            sums[r][2 * p + 1] = multiply_add(input, pair[1], sums[r][2 * p + 1]);
          }
          // Has the inputs loaded again. Keeping them would push sums out of registers.
          if constexpr (registers == 16 && rows == 3) asm volatile("" ::: "memory");
        }
    }
    // Sums of integers become floats by their feature's unit, and the one after their row's inputs.
    if constexpr (std::is_same_v<T, Int16Pair>)
      UNROLLED for (int p = 0; p < panels; p++) {
        Vec units[2];
        load_pair(scales + (panel + p * spacing) * panel_width, units);
        UNROLLED for (int r = 0; r < rows; r++)
          UNROLLED for (int v = 0; v < 2; v++) {
            Vec& sum = sums[r][2 * p + v];
            sum = __builtin_convertvector(Ints(sum), Vec) * units[v] * inputs[r * x_stride + depth];
          }
      }
    if (bias || (panel + (panels - 1) * spacing + 1) * panel_width > width) {
      UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int p = 0; p < panels; p++)
          write_with_care(sums[r][2 * p], sums[r][2 * p + 1], row + r, panel + p * spacing);
      return;
    }
    float* results = out + row * out_stride + panel * panel_width;
    const Index stride = out_stride;
    UNROLLED for (int r = 0; r < rows; r++)
      UNROLLED for (int v = 0; v < 2 * panels; v++)
        store(results + r * stride + v / 2 * spacing * panel_width + v % 2 * lanes, sums[r][v]);
  }

  // Adds the bias, and stops at the last feature.
  OUT_OF_LINE void write_with_care(Vec low, Vec high, Index row, Index panel) const {
    Index feature = panel * panel_width;
    float* results = out + row * out_stride;
    for (const Vec sum : {low, high}) {
      if (const Index left = width - feature; left > 0)
        store(results + feature, bias ? sum + load(bias + feature, left) : sum, left);
      feature += lanes;
    }
  }

  // For one tile's worth of rows, where memory is the limit. One core reads several far-apart
  // streams much faster than a single one, so each of a tile's panels walks its own part.
  template <int rows>
  void stream(Index num_panels) const {
    constexpr int panels = tile_panels(rows);
    const Index part = num_panels / panels, part_bytes = part * depth * input_bytes;
    const auto ahead = [&](Index panel) {
      return Lookahead{address_of(panel) + stream_ahead_bytes / panels, input_bytes, part_bytes};
    };
    for (Index panel = 0; panel < part; panel++) tile<rows, panels>(0, panel, part, ahead(panel));
    for (Index panel = part * panels; panel < num_panels; panel++)
      tile<rows, 1>(0, panel, 0, ahead(panel));
  }

  // For more rows, where arithmetic is the limit. Neighbouring `panels` stay in the cache for a
  // block of rows, and each of the block's tiles fetches its share of the next ones.
  template <int panels>
  void sweep(Index first_row, Index count, Index first_panel) const {
    constexpr int narrow = std::min(panels, tile_panels(max_tile_rows));
    std::uintptr_t next = address_of(first_panel + panels);
    const auto share = [&](Index rows, Index wide) {
      const Lookahead ahead = {next, ceil_div(rows * wide * input_bytes, count), input_bytes};
      next += ahead.step * depth;
      return ahead;
    };
    // A few rows beyond whole tiles go in one wide tile, which beats smaller tiles for all.
    const Index rest = count % max_tile_rows <= max_wide_rows ? count % max_tile_rows : 0;
    const Index whole = count - rest, tiles = ceil_div(whole, max_tile_rows);
    for (Index panel = first_panel; panel < first_panel + panels; panel += narrow)
      for (Index t = 0, row = 0; t < tiles; t++)
        with_constant<max_tile_rows>((whole + t) / tiles, [&](auto rows) {
          tile<rows, narrow, narrow>(first_row + row, panel, 1, share(rows, narrow));
          row += rows;
        });
    if (rest)
      with_constant<max_wide_rows>(rest, [&](auto rows) {
        tile<rows, panels, narrow>(first_row + whole, first_panel, 1, share(rows, panels));
      });
  }

  void run(Index rows) const {
    const Index num_panels = ceil_div(width, panel_width);
    if (rows <= max_tile_rows)
      return with_constant<max_tile_rows>(rows, [&](auto count) { stream<count>(num_panels); });
    const Index fitting = row_block_bytes / std::max<Index>(depth * sizeof(float), 1);
    const Index block = round_up(std::max<Index>(fitting, 32), max_tile_rows);
    for (Index first = 0; first < rows; first += block) {
      const Index count = std::min(block, rows - first);
      for (Index panel = 0; panel + 1 < num_panels; panel += 2) sweep<2>(first, count, panel);
      if (num_panels % 2) sweep<1>(first, count, num_panels - 1);
    }
  }
};

// `x` is `[rows, groups, in]` and `out` is `[rows, groups, out]`. Pairs multiply pairs.
template <class T, MultiplyAdd multiply_add = fma>
void multiply(const View& x, const Weight& weight, const View& out) {
  for (Index group = 0; out.count() && group < x.shape[1]; group++) {
    Product<T, multiply_add> product;
    product.x = x.at(0, group);
    product.weights = weight.panels.at<T>(group);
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
