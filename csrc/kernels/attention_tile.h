// A *tile* is a few tokens' keys or values in one KV head. This is how one reaches the registers.

constexpr Index tile_tokens = 64;

// Where each token's numbers start.
template <class T>
struct Tile {
  const T* tokens[tile_tokens];

  Tile(const T* first, Index stride) {
    for (Index t = 0; t < tile_tokens; t++) tokens[t] = first + t * stride;
  }

  Tile(const T* first, Index stride, const Index* slots) {
    for (Index t = 0; t < tile_tokens; t++) tokens[t] = first + slots[t] * stride;
  }
};

// One cache's tiles, as the arithmetic reads: float32 or bfloat16, padded with zeros to `width`.
class TileReader {
 public:
  TileReader(const Cached& cache, Index width_multiple)
      : dim(cache.numbers.shape[2]),
        width(round_up(dim, width_multiple)),
        token_lines(ceil_div(dim * cache.numbers.item_bytes, line_bytes)),
        type(dim == width && cache.numbers.type == Type::bfloat16 ? Type::bfloat16 : Type::float32),
        cache(cache) {}

  // Calls `kernel(tile)` for `count` tokens, which are copied to `room` only if they must be.
  template <class Kernel>
  void read(Index head, const Index* slots, Index count, float* room, Kernel kernel) const {
    const View& numbers = cache.numbers;
    if (type == Type::bfloat16)
      return kernel(Tile(numbers.at<BFloat16>(head), numbers.stride[1], slots));
    if (type == numbers.type && dim == width)
      return kernel(Tile(numbers.at(head), numbers.stride[1], slots));
    const auto copy = [&](auto format) { widen<decltype(format)>(head, slots, count, room); };
    WITH_FORMAT(numbers.type, copy)
    kernel(Tile(room, width));
  }

  // Writes the addresses of each token's cache lines, with the tokens `spacing` entries apart.
  void list_lines(Index head, const Index* slots, std::uintptr_t* list, Index spacing) const {
    const View& numbers = cache.numbers;
    const Index stride = numbers.stride[1] * numbers.item_bytes;
    auto first = address(numbers.data + head * numbers.stride[0] * numbers.item_bytes);
    for (Index line = 0; line < token_lines; line++, first += line_bytes)
      UNROLLED for (Index t = 0; t < tile_tokens; t++)
        list[t * spacing + line] = first + slots[t] * stride;
    for (Index t = 0; cache.scales && t < tile_tokens; t++)
      prefetch(address(cache.scales.at(head, slots[t])));
  }

  const Index dim, width, token_lines;
  const Type type;  // of the tiles that `read` gives

 private:
  // A block of numbers at a time, so that a token's scale is read once.
  template <class T>
  OUT_OF_LINE void widen(Index head, const Index* slots, Index count, float* room) const {
    const Tile tile(cache.numbers.at<T>(head), cache.numbers.stride[1], slots);
    const Index stride = width;
    if (dim < width) std::fill_n(room, count * width, 0.0f);
    for (Index first = 0; first < dim; first += kv_scale_block) {
      const Index length = std::min(kv_scale_block, dim - first), whole = length / lanes * lanes;
      const float* scales = cache.scales.at(head, 0, first / kv_scale_block);
      const Index scale_stride = cache.scales.stride[1];
      for (Index t = 0; t < count; t++) {
        const T* numbers = tile.tokens[t] + first;
        float* out = room + t * stride + first;
        const float scale = is_scaled<T> ? scales[slots[t] * scale_stride] * float8_load_factor : 1;
        for (Index i = 0; i < whole; i += lanes) store(out + i, load(numbers + i) * scale);
        if (whole < length) store(out + whole, load(numbers + whole, length - whole) * scale);
      }
    }
  }

  const Cached& cache;
};

// Fetches `count` cache lines over `ticks` calls, so that memory works all through the arithmetic.
class Fetcher {
 public:
  Fetcher(const std::uintptr_t* lines, Index count, Index ticks)
      : lines(lines), step((count << fraction_bits) / std::max<Index>(ticks, 1)) {}

  INLINED void tick() {
    prefetch(lines[progress >> fraction_bits]);
    progress += step;
  }

 private:
  static constexpr int fraction_bits = 16;
  const std::uintptr_t* lines;
  Index step, progress = 0;
};

// Transposed keys are float32 `[strip, width, strip_tokens]`.
constexpr Index strip_tokens = 4 * lanes;

inline Index transposed_start(Index token, Index width) {
  return token / strip_tokens * width * strip_tokens + token % strip_tokens;
}

// How often `transpose` ticks for a whole tile: twice for each quad of a vector of tokens.
inline Index transpose_ticks(Type type, Index width) {
  return 2 * tile_tokens / lanes * width / (type == Type::bfloat16 ? 8 : 4);
}

// Writes at least `count` tokens.
template <class T>
void transpose(const Tile<T>& tile, Index count, Index width, float* transposed, Fetcher& shared) {
  Fetcher fetcher = shared;
  constexpr int per_word = sizeof(float) / sizeof(T);
  for (Index first = 0; first < count; first += lanes) {
    float* out = transposed + transposed_start(first, width);
    const T* tokens[lanes];
    std::copy_n(tile.tokens + first, lanes, tokens);
    for (Index i = 0; i < width; i += 4 * per_word) {
      fetcher.tick();
      fetcher.tick();
      Vec words[4];
      UNROLLED for (int t = 0; t < 4; t++) {
        Quad quads[lanes / 4];
        UNROLLED for (int quad = 0; quad < lanes / 4; quad++)
          __builtin_memcpy(quads + quad, tokens[4 * quad + t] + i, sizeof(Quad));
        words[t] = join_quads(quads);
      }
      transpose_within_quads(words);
      UNROLLED for (const Vec word : words) {
        Vec numbers[2] = {word};
        if constexpr (per_word == 2) split_words(Bits(word), numbers);
        UNROLLED for (int n = 0; n < per_word; n++, out += strip_tokens) store(out, numbers[n]);
      }
    }
  }
  shared = fetcher;
}
