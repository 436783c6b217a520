// Attention with an online softmax, in float32 and in base 2.
//
// A *query* is one head of one row. A *block* is queries of one KV head. Those of them that see
// the same tokens share each tile. A *group* is as many of them as the registers hold sums for.
//
// Keys come transposed, so that scores and outputs are both plain matrix products in which no sum
// crosses lanes. Tiles start at fixed positions and a hidden token adds exactly 0, so prefill and
// decode give the same bits.

constexpr Index max_block_queries = 96, max_group_queries = 6;

// A row for each word of the keys, with the tokens from `first` on side by side.
template <Vec (*widen)(Bits)>
struct KeyRows {
  Strips strips;

  KeyRows(const Strips& all, Index first) {
    UNROLLED for (Index s = 0; s < Index(strips.size()); s++)
      strips[s] = all[(first / strip_tokens + s) % strips.size()] + first % strip_tokens;
  }

  INLINED void load_two(Index word, int v, Vec* pair) const {
    UNROLLED for (int i = 0; i < 2; i++) {
      const int token = (v + i) * lanes;
      const float* row = strips[token / strip_tokens] + word * strip_tokens;
      pair[i] = widen(Bits(load(row + token % strip_tokens)));
    }
  }
};

// A row for each token, with its value's numbers from `first` on.
template <class T>
struct ValueRows {
  const Tile<T>& tile;
  Index first;
  const T* numbers = nullptr;

  INLINED void load_two(Index token, int v, Vec* pair) {
    if (v == 0) numbers = tile.tokens[token] + first;
    load_pair(numbers + v * lanes, pair);
  }
};

// sums[q] += factors[q × stride + k × step] × row `k`, for each `k` below `depth`.
template <int step, int count, int vectors, class Rows>
INLINED void add_products(Vec (&sums)[count][vectors], const float* factors, Index stride,
                          Index depth, Rows rows, Fetcher& shared) {
  Fetcher fetcher = shared;  // a copy can live in registers
  for (Index k = 0; k < depth; k++) {
    fetcher.tick();
    UNROLLED for (int v = 0; v < vectors; v += 2) {
      Vec pair[2];
      rows.load_two(k, v, pair);
      UNROLLED for (int q = 0; q < count; q++) {
        const Vec factor = splat(factors[q * stride + k * step]);
        sums[q][v] = fma(factor, pair[0], sums[q][v]);
        sums[q][v + 1] = fma(factor, pair[1], sums[q][v + 1]);
      }
      // Makes the compiler load the factors again. Keeping them would push sums out of registers.
      if constexpr (registers == 16) asm volatile("" ::: "memory");
    }
  }
  shared = fetcher;
}

class AttentionBlock {
 public:
  AttentionBlock(const Cached& cached_keys, const Cached& cached_values, bool with_lse)
      : keys(cached_keys),
        values(cached_values, 4 * lanes),
        with_lse(with_lse),
        values_in_keys(cached_values.numbers.data == cached_keys.numbers.data),
        token_pieces(keys.token_pieces + (values_in_keys ? 0 : values.token_pieces)),
        pieces(tile_tokens * token_pieces + 1) {
    const Index tile_floats = tile_tokens * std::max(keys.width, values.width);
    const Index block_floats = max_block_queries * (keys.width + values.width);
    widened = scratch(2 * tile_floats + block_floats + max_group_queries * tile_tokens);
    transposed = widened + tile_floats;
    queries = transposed + tile_floats;
    outputs = queries + max_block_queries * keys.width;
    scores = outputs + max_block_queries * values.width;
  }

  Index head = 0;

  Index size() const { return num_queries; }

  // Adds a query that sees the first `length` tokens.
  void add(const float* query, float scale, Index length, float* out) {
    for (Index i = 0; i < keys.width; i += lanes)
      store(queries + num_queries * keys.width + i,
            i < keys.dim ? load(query + i, keys.dim - i) * (scale * log2_e) : Vec{});
    std::fill_n(outputs + num_queries * values.width, values.width, 0.0f);
    states[num_queries++] = {Vec{}, std::numeric_limits<float>::lowest(), length, out};
  }

  // Has the next `attend` end by fetching the tile at which query `q` will go on after it.
  template <class Tokens>
  void fetch_afterwards(Tokens tokens, Index q, Index from) {
    num_following = std::clamp<Index>(states[q].length - from, 0, tile_tokens);
    tokens.next(following, num_following);
  }

  // Takes the queries `[first, end)` through their tokens `[from, until)`, where a tile starts at
  // `from`. `tokens.next(slots, count)` gives the slots of the next `count` tokens.
  template <class Tokens>
  void attend(Tokens tokens, Index first, Index end, Index from, Index until) {
    first_query = first, end_query = end;
    end_token = std::min(until, longest(first, end - first));
    if (from >= end_token) return;
    // Places beyond the last token keep an earlier slot, or 0, so all of them can be read.
    Index slots[2][tile_tokens] = {}, *current = slots[0], *next = slots[1];
    tokens.next(current, tokens_from(from));
    list_pieces(current);
    for (Index i = 0; i < tokens_from(from) * token_pieces; i++) prefetch<piece_bytes>(pieces[i]);
    for (position = from; position < end_token; position += tile_tokens, std::swap(current, next)) {
      Index num_next = tokens_from(position + tile_tokens);
      tokens.next(next, num_next);
      const Index* fetched = num_next ? next : following;
      if (!num_next) num_next = num_following;
      if (num_next) list_pieces(fetched);
      if constexpr (registers == 32)
        attend_tile<max_group_queries, 4>(current, num_next);
      else if (end - first <= max_group_queries / 2)
        attend_tile<max_group_queries / 2, 4>(current, num_next);
      else
        attend_tile<max_group_queries, 2>(current, num_next);
    }
    num_following = 0;
  }

  // Writes the results, and empties the block.
  void finish() {
    for (Index q = 0; q < num_queries; q++) {
      const State& state = states[q];
      const float total = sum(state.weights), factor = state.length ? 1 / total : 0;
      const float* output = outputs + q * values.width;
      if (values.type == Type::bfloat16)
        for (Index i = 0; i < values.dim; i += 2 * lanes)
          store_pair(state.out + i, load(output + i) * factor, load(output + i + lanes) * factor);
      else
        for (Index i = 0; i < values.dim; i++) state.out[i] = output[i] * factor;
      if (with_lse)
        state.out[values.dim] = state.length ? state.peak / log2_e + std::log(total) : -infinity;
    }
    num_queries = 0;
  }

 private:
  struct State {
    Vec weights;  // the sum so far of 2^(score - peak), spread over the lanes
    float peak;
    Index length;
    float* out;
  };

  // How many tokens the tile at `first` has.
  Index tokens_from(Index first) const {
    return std::clamp<Index>(end_token - first, 0, tile_tokens);
  }

  Index longest(Index first, Index count) const {
    Index length = 0;
    for (Index q = first; q < first + count; q++) length = std::max(length, states[q].length);
    return length;
  }

  // How many of this tile's tokens any of `count` queries sees.
  Index seen(Index first, Index count) const {
    return std::clamp<Index>(longest(first, count) - position, 0, tile_tokens);
  }

  // Keys and values take turns, since two streams come from memory faster than one.
  void list_pieces(const Index* slots) {
    keys.list_pieces(head, slots, pieces.data(), token_pieces);
    if (!values_in_keys) values.list_pieces(head, slots, &pieces[keys.token_pieces], token_pieces);
  }

  // In groups of at most `most` queries, each with `vectors` of sums.
  template <int most, int vectors>
  OUT_OF_LINE void attend_tile(const Index* slots, Index num_next) {
    const Index count = tokens_from(position), groups = ceil_div(end_query - first_query, most);
    const Index depth = keys.words * (1 + keys.in_pairs) + values.width;
    Fetcher fetcher(pieces.data(), num_next * token_pieces,
                    keys.ticks + groups * depth * tile_tokens / (vectors * lanes));
    const Strips strips = keys.strips(head, slots, count, widened, transposed, fetcher);
    values.read(head, slots, count, widened, [&](const auto& tile) {
      for (Index left = groups, first = first_query, share; left > 0; left--, first += share) {
        share = end_query - first == left * most ? most : ceil_div(end_query - first, left);
        with_constant<most>(share, [&](auto size) {
          const Index end = seen(first, size);
          score<size, vectors>(first, strips, end, fetcher);
          for (Index q = 0; q < size; q++) weigh(first + q, scores + q * tile_tokens);
          accumulate<size, vectors>(first, tile, end, fetcher);
        });
      }
    });
  }

  // Of keys in pairs, the even numbers are added up first, and then the odd ones.
  template <int count, int vectors>
  OUT_OF_LINE void score(Index first, const Strips& strips, Index end, Fetcher& fetcher) const {
    const Index width = keys.width, words = keys.words;
    const float* query = queries + first * width;
    for (Index token = 0; token < end; token += vectors * lanes) {
      Vec sums[count][vectors] = {};
      if (keys.in_pairs) {
        const KeyRows<low_halves> even(strips, token);
        const KeyRows<high_halves> odd(strips, token);
        add_products<2>(sums, query, width, words, even, fetcher);
        add_products<2>(sums, query + 1, width, words, odd, fetcher);
      } else {
        add_products<1>(sums, query, width, words, KeyRows<whole_words>(strips, token), fetcher);
      }
      float* results = scores + token;
      UNROLLED for (int q = 0; q < count; q++)
        UNROLLED for (int v = 0; v < vectors; v++)
          store(results + q * tile_tokens + v * lanes, sums[q][v]);
    }
  }

  // Turns a query's scores into weights, and rescales its past if the peak rises.
  void weigh(Index q, float* own) {
    State& state = states[q];
    // Overwritten, not masked: the unused part of a strip may hold anything, NaN included.
    for (Index t = seen(q, 1); t < tile_tokens; t++) own[t] = -infinity;
    Vec peaks = load(own);
    for (Index t = lanes; t < tile_tokens; t += lanes) peaks = max(peaks, load(own + t));
    if (any_above(peaks, state.peak)) {
      const float peak = largest(peaks);
      const Vec shrink = exp2(splat(state.peak - peak));
      float* output = outputs + q * values.width;
      for (Index i = 0; i < values.width; i += lanes) store(output + i, load(output + i) * shrink);
      state.weights *= shrink;
      state.peak = peak;
    }
    Vec total = state.weights;
    const Vec peak = splat(state.peak);
    for (Index t = 0; t < tile_tokens; t += lanes) {
      const Vec weights = exp2(load(own + t) - peak);
      store(own + t, weights);
      total += weights;
    }
    state.weights = total;
  }

  // Outputs stay in `load_pair`'s order until they are finished.
  template <int count, int vectors, class T>
  OUT_OF_LINE void accumulate(Index first, const Tile<T>& tile, Index end, Fetcher& fetcher) const {
    const Index width = values.width;
    for (Index i = 0; i < width; i += vectors * lanes) {
      float* output = outputs + first * width + i;
      Vec sums[count][vectors];
      UNROLLED for (int q = 0; q < count; q++)
        UNROLLED for (int v = 0; v < vectors; v++)
          sums[q][v] = load(output + q * width + v * lanes);
      add_products<1>(sums, scores, tile_tokens, end, ValueRows<T>{tile, i}, fetcher);
      UNROLLED for (int q = 0; q < count; q++)
        UNROLLED for (int v = 0; v < vectors; v++)
          store(output + q * width + v * lanes, sums[q][v]);
    }
  }

  const KeyReader keys;
  const TileReader values;
  const bool with_lse, values_in_keys;
  const Index token_pieces;
  std::vector<std::uintptr_t> pieces;  // of the next tile
  float *widened, *transposed, *queries, *outputs, *scores;
  State states[max_block_queries];
  Index following[tile_tokens] = {}, num_following = 0;  // the slots to fetch after the last tile
  Index num_queries = 0, first_query = 0, end_query = 0, position = 0, end_token = 0;
};
