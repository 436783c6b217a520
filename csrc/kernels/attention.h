// Attention with an online softmax in float32.
//
// A *query* is one head of one row. A *block* is the neighbouring queries that share a KV head and
// a sequence. A *tile* of tokens is widened to float32 once for a whole block. Tiles start at fixed
// positions and a hidden token adds exactly 0, so prefill and decode give the same bits.

constexpr Index tile_tokens = 64;
constexpr Index max_block_queries = 96;
constexpr int max_register_queries = registers == 32 ? 6 : 3;
constexpr Index value_step = 4 * lanes;

template <class T>
void widen_tile(const Cached& cache, Index head, const Index* slots, Index count, Index width,
                float* tile) {
  const Index dim = cache.numbers.shape[2], whole = dim / lanes * lanes;
  const T* first = cache.numbers.at<T>(head);
  const Index stride = cache.numbers.stride[1];
  for (Index t = 0; t < count; t++, tile += width) {
    const T* numbers = first + slots[t] * stride;
    const float* scales = is_scaled<T> ? cache.scales.at(head, slots[t]) : nullptr;
    for (Index i = 0; i < width; i += lanes) {
      Vec v = i < whole ? load(numbers + i) : i < dim ? load(numbers + i, dim - i) : Vec{};
      if constexpr (is_scaled<T>)
        if (i < dim) v *= scales[i / kv_scale_block] * float8_load_factor;
      store(tile + i, v);
    }
  }
}

class AttentionBlock {
 public:
  AttentionBlock(const Cached& keys, const Cached& values)
      : keys(keys),
        values(values),
        key_width(round_up(keys.numbers.shape[2], lanes)),
        value_width(round_up(values.numbers.shape[2], value_step)) {
    const Index tile_floats = tile_tokens * std::max(key_width, value_width);
    tile = scratch(tile_floats + max_block_queries * (key_width + value_width + tile_tokens));
    queries = tile + tile_floats;
    outputs = queries + max_block_queries * key_width;
    scores = outputs + max_block_queries * value_width;
  }

  void start(Index kv_head) {
    head = kv_head;
    size = longest = 0;
  }

  // Adds a query that sees the first `length` tokens.
  void add(const float* query, float scale, Index length, float* out) {
    const Index dim = keys.numbers.shape[2];
    for (Index i = 0; i < key_width; i += lanes)
      store(queries + size * key_width + i, load(query + i, dim - i) * scale);
    std::fill_n(outputs + size * value_width, value_width, 0.0f);
    states[size++] = {Vec{}, std::numeric_limits<float>::lowest(), length, out};
    longest = std::max(longest, length);
  }

  // `tokens.next(slots, count)` gives the slots of the next `count` tokens.
  template <class Tokens>
  void attend(Tokens tokens) {
    Index slots[2][tile_tokens];
    tokens.next(slots[0], std::min(tile_tokens, longest));
    for (position = 0; position < longest; position += tile_tokens) {
      const Index *current = slots[position / tile_tokens % 2], left = longest - position;
      Index* next = slots[(position / tile_tokens + 1) % 2];
      upcoming = next;
      num_upcoming = std::clamp<Index>(left - tile_tokens, 0, tile_tokens);
      tokens.next(next, num_upcoming);
      widen(keys, current, std::min(tile_tokens, left), key_width);
      for (Index q = 0; q < size; q += max_register_queries) score(q);
      for (Index q = 0; q < size; q++) weigh(q);
      widen(values, current, std::min(tile_tokens, left), value_width);
      for (Index q = 0; q < size; q += max_register_queries) accumulate(q);
    }
  }

  void finish(bool with_lse) const {
    const Index dim = values.numbers.shape[2];
    for (Index q = 0; q < size; q++) {
      const State& state = states[q];
      const float total = sum(state.weights), factor = state.length ? 1 / total : 0;
      for (Index i = 0; i < dim; i++) state.out[i] = outputs[q * value_width + i] * factor;
      if (with_lse) state.out[dim] = state.length ? state.peak + std::log(total) : -infinity;
    }
  }

 private:
  struct State {
    Vec weights;  // the sum so far of e^(score - peak), spread over the lanes
    float peak;
    Index length;
    float* out;
  };

  void widen(const Cached& cache, const Index* slots, Index count, Index width) {
    const auto kernel = [&](auto format) {
      widen_tile<decltype(format)>(cache, head, slots, count, width, tile);
    };
    WITH_FORMAT(cache.numbers.type, kernel)
  }

  // How many of the tile's tokens any of `count` queries sees.
  Index seen(Index first, Index count) const {
    Index length = 0;
    for (Index q = first; q < first + count; q++) length = std::max(length, states[q].length);
    return std::clamp<Index>(length - position, 0, tile_tokens);
  }

  // Spread through the arithmetic, so that memory works meanwhile.
  PREFETCHES void prefetch(const Cached& cache, Index token) const {
    if (token >= num_upcoming) return;
    const View& numbers = cache.numbers;
    const Index offset = head * numbers.stride[0] + upcoming[token] * numbers.stride[1];
    for (Index byte = 0; byte < numbers.shape[2] * numbers.item_bytes; byte += 64)
      __builtin_prefetch(numbers.data + offset * numbers.item_bytes + byte, 0, 2);
    if (cache.scales) __builtin_prefetch(cache.scales.at(head, upcoming[token]), 0, 2);
  }

  template <int count = max_register_queries>
  void score(Index first) {
    if constexpr (count > 1)
      if (size - first < count) return score<count - 1>(first);
    const float* own = queries + first * key_width;
    for (Index token = 0, end = seen(first, count); token < end; token += lanes) {
      Vec quads[count][lanes / 4];
      for (int quad = 0; quad < lanes / 4; quad++) {
        const float* four_keys = tile + (token + 4 * quad) * key_width;
        if (first == 0)
          for (int t = 0; t < 4; t++) prefetch(keys, token + 4 * quad + t);
        Vec dots[count][4] = {};
        for (Index i = 0; i < key_width; i += lanes) {
          Vec query[count];
          UNROLLED for (int q = 0; q < count; q++) query[q] = load(own + q * key_width + i);
          UNROLLED for (int t = 0; t < 4; t++) {
            const Vec key = load(four_keys + t * key_width + i);
            UNROLLED for (int q = 0; q < count; q++) dots[q][t] = fma(query[q], key, dots[q][t]);
          }
        }
        UNROLLED for (int q = 0; q < count; q++)
          quads[q][quad] = sum_within_quads(dots[q][0], dots[q][1], dots[q][2], dots[q][3]);
      }
      UNROLLED for (int q = 0; q < count; q++)
        store(scores + (first + q) * tile_tokens + token, sum_across_quads(quads[q]));
    }
  }

  // Turns a query's scores into weights, and rescales its past if the peak rises.
  void weigh(Index q) {
    State& state = states[q];
    float* own = scores + q * tile_tokens;
    for (Index t = seen(q, 1); t < tile_tokens; t++) own[t] = -infinity;
    Vec peaks = load(own);
    for (Index t = lanes; t < tile_tokens; t += lanes) peaks = max(peaks, load(own + t));
    if (any_above(peaks, state.peak)) {
      const float peak = largest(peaks);
      const Vec shrink = exp(splat(state.peak - peak));
      float* output = outputs + q * value_width;
      for (Index i = 0; i < value_width; i += lanes) store(output + i, load(output + i) * shrink);
      state.weights *= shrink;
      state.peak = peak;
    }
    Vec total = state.weights;
    const Vec peak = splat(state.peak);
    for (Index t = 0; t < tile_tokens; t += lanes) {
      const Vec weights = exp(load(own + t) - peak);
      store(own + t, weights);
      total += weights;
    }
    state.weights = total;
  }

  template <int count = max_register_queries>
  void accumulate(Index first) {
    if constexpr (count > 1)
      if (size - first < count) return accumulate<count - 1>(first);
    const float* weights = scores + first * tile_tokens;
    const Index end = seen(first, count);
    for (Index i = 0; i < value_width; i += value_step) {
      float* output = outputs + first * value_width + i;
      const bool fetches = first == 0 && i == 0 && values.numbers.data != keys.numbers.data;
      Vec sums[count][4];
      UNROLLED for (int q = 0; q < count; q++)
        UNROLLED for (int v = 0; v < 4; v++) sums[q][v] = load(output + q * value_width + v * lanes);
      for (Index t = 0; t < end; t++) {
        if (fetches) prefetch(values, t);
        Vec weight[count];
        UNROLLED for (int q = 0; q < count; q++) weight[q] = splat(weights[q * tile_tokens + t]);
        UNROLLED for (int v = 0; v < 4; v++) {
          const Vec value = load(tile + t * value_width + i + v * lanes);
          UNROLLED for (int q = 0; q < count; q++) sums[q][v] = fma(weight[q], value, sums[q][v]);
        }
      }
      UNROLLED for (int q = 0; q < count; q++)
        UNROLLED for (int v = 0; v < 4; v++) store(output + q * value_width + v * lanes, sums[q][v]);
    }
  }

  const Cached &keys, &values;
  const Index key_width, value_width;
  float *tile, *queries, *outputs, *scores;
  State states[max_block_queries];
  Index head = 0, size = 0, longest = 0, position = 0, num_upcoming = 0;
  const Index* upcoming = nullptr;
};

struct PagedTokens {
  const std::int32_t* page;
  Index page_size, offset;

  void next(Index* slots, Index count) {
    for (Index t = 0; t < count; t++) {
      slots[t] = *page * page_size + offset;
      if (++offset == page_size) page++, offset = 0;
    }
  }
};

struct SelectedTokens {
  const std::int32_t* entry;

  void next(Index* slots, Index count) {
    for (Index t = 0; t < count; entry++)
      if (*entry >= 0) slots[t++] = *entry;
  }
};

inline Index visible_length(const Visible& visible, Index row) {
  if (!visible.slots) return *visible.lengths.at<std::int32_t>(row);
  const std::int32_t* entries = visible.slots.at<std::int32_t>(row);
  Index length = 0;
  for (Index i = 0; i < visible.slots.shape[1]; i++) length += entries[i] >= 0;
  return length;
}

inline void attend(const View& query, const Cached& keys, const Cached& values,
                   const Visible& visible, float scale, const View& out) {
  if (!out.count()) return;
  const Index rows = query.shape[0], kv_heads = keys.numbers.shape[0];
  const Index group = query.shape[1] / kv_heads;
  const std::int32_t* sequences = visible.sequences.at<std::int32_t>();
  AttentionBlock block(keys, values);
  for (Index first = 0, end; first < rows; first = end) {
    end = first + 1;
    while (!visible.slots && end < rows && sequences[end] == sequences[first]) end++;
    const Index num_queries = (end - first) * group;
    for (Index kv_head = 0; kv_head < kv_heads; kv_head++)
      for (Index start = 0; start < num_queries; start += max_block_queries) {
        block.start(kv_head);
        for (Index q = start; q < std::min(start + max_block_queries, num_queries); q++) {
          const Index row = first + q / group, head = kv_head * group + q % group;
          block.add(query.at(row, head), scale, visible_length(visible, row), out.at(row, head));
        }
        if (visible.slots)
          block.attend(SelectedTokens{visible.slots.at<std::int32_t>(first)});
        else
          block.attend(PagedTokens{visible.page_table.at<std::int32_t>(sequences[first]),
                                   visible.page_size, 0});
        block.finish(out.shape[2] > values.numbers.shape[2]);
      }
  }
}

inline void merge_attention(const View& partials, const View& out) {
  const Index parts = partials.shape[0], dim = partials.shape[3] - 1;
  float* merged = scratch(dim);  // `out` may be one of the parts
  for (Index row = 0; row < out.shape[0]; row++)
    for (Index head = 0; head < out.shape[1]; head++) {
      float peak = std::numeric_limits<float>::lowest(), total = 0;
      for (Index part = 0; part < parts; part++)
        peak = std::max(peak, partials.at(part, row, head)[dim]);
      std::fill_n(merged, dim, 0.0f);
      for (Index part = 0; part < parts; part++) {
        const float* partial = partials.at(part, row, head);
        const float weight = std::exp(partial[dim] - peak);
        total += weight;
        for (Index i = 0; i < dim; i += lanes)
          store(merged + i, fma(splat(weight), load(partial + i, dim - i), load(merged + i, dim - i)),
                dim - i);
      }
      float* result = out.at(row, head);
      const float factor = total == 0 ? 0 : 1 / total;
      for (Index i = 0; i < dim; i++) result[i] = merged[i] * factor;
      if (out.shape[2] > dim) result[dim] = peak + std::log(total);
    }
}
