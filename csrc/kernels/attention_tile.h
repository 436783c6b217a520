// A *tile* is a few tokens' keys or values in one KV head. This is how one reaches the registers.

constexpr Index tile_tokens = 64;
constexpr Index piece_bytes = 2 * line_bytes;  // what is asked of memory at a time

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

// Fetches `count` pieces over `ticks` calls, so that memory works all through the arithmetic.
class Fetcher {
 public:
  Fetcher(const std::uintptr_t* pieces, Index count, Index ticks)
      : pieces(pieces), step((count << fraction_bits) / std::max<Index>(ticks, 1)) {}

  INLINED void tick() {
    prefetch<piece_bytes>(pieces[progress >> fraction_bits]);
    progress += step;
  }

 private:
  static constexpr int fraction_bits = 16;
  const std::uintptr_t* pieces;
  Index step, progress = 0;
};

// One cache's tiles, as the arithmetic reads: float32 or bfloat16, padded with zeros to `width`.
class TileReader {
 public:
  TileReader(const Cached& cache, Index width_multiple)
      : dim(cache.numbers.shape[2]),
        width(round_up(dim, width_multiple)),
        token_pieces(ceil_div(dim * cache.numbers.item_bytes, piece_bytes)),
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

  // Writes the addresses of each token's pieces, with the tokens `spacing` entries apart.
  void list_pieces(Index head, const Index* slots, std::uintptr_t* list, Index spacing) const {
    const View& numbers = cache.numbers;
    const Index stride = numbers.stride[1] * numbers.item_bytes;
    auto first = address(numbers.data + head * numbers.stride[0] * numbers.item_bytes);
    for (Index piece = 0; piece < token_pieces; piece++, first += piece_bytes)
      UNROLLED for (Index t = 0; t < tile_tokens; t++)
        list[t * spacing + piece] = first + slots[t] * stride;
    for (Index t = 0; cache.scales && t < tile_tokens; t++)
      prefetch(address(cache.scales.at(head, slots[t])));
  }

  const Index dim, width, token_pieces;
  const Type type;  // of the tiles that `read` gives

 protected:
  const Cached& cache;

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
};

// A tile's keys, as `Cached` describes strips.
using Strips = std::array<const float*, tile_tokens / strip_tokens>;

// Keys in strips: where they lie if they are stored so, and otherwise transposed on the way.
class KeyReader : public TileReader {
 public:
  explicit KeyReader(const Cached& cache)
      : TileReader(cache, std::max(lanes, 8)),
        in_pairs((cache.in_strips ? cache.numbers.type : type) == Type::bfloat16),
        words((cache.in_strips ? dim : width) / (in_pairs ? 2 : 1)),
        ticks(cache.in_strips ? 0 : tile_tokens / lanes * words / 4) {}

  // `widened` and `transposed` are room for a tile each.
  Strips strips(Index head, const Index* slots, Index count, float* widened, float* transposed,
                Fetcher& fetcher) const {
    const auto* stored = reinterpret_cast<const float*>(cache.numbers.data);
    const Index first_slot = head * cache.numbers.shape[1];
    Strips strips;
    for (Index s = 0, t = 0; t < tile_tokens; s++, t += strip_tokens)
      strips[s] =
          cache.in_strips ? stored + (first_slot + slots[t]) * words : transposed + t * words;
    if (!cache.in_strips)
      read(head, slots, count, widened,
           [&](const auto& tile) { transpose(tile, count, transposed, fetcher); });
    return strips;
  }

  const bool in_pairs;  // whether a word holds two numbers
  const Index words;    // of a token
  const Index ticks;    // of `strips`, for a whole tile

 private:
  // Writes at least `count` tokens.
  template <class T>
  OUT_OF_LINE void transpose(const Tile<T>& tile, Index count, float* transposed,
                             Fetcher& shared) const {
    Fetcher fetcher = shared;
    const Index end = words * sizeof(float) / sizeof(T);
    for (Index first = 0; first < count; first += lanes) {
      float* out = transposed + (first - first % strip_tokens) * words + first % strip_tokens;
      const T* tokens[lanes];
      std::copy_n(tile.tokens + first, lanes, tokens);
      for (Index i = 0; i < end; i += sizeof(Quad) / sizeof(T), out += 4 * strip_tokens) {
        fetcher.tick();
        Vec square[4];
        UNROLLED for (int t = 0; t < 4; t++) {
          Quad quads[lanes / 4];
          UNROLLED for (int quad = 0; quad < lanes / 4; quad++)
            __builtin_memcpy(quads + quad, tokens[4 * quad + t] + i, sizeof(Quad));
          square[t] = join_quads(quads);
        }
        transpose_within_quads(square);
        UNROLLED for (int w = 0; w < 4; w++) store(out + w * strip_tokens, square[w]);
      }
    }
    shared = fetcher;
  }
};
