// Attention over paged or selected tokens, and the merge of partial results.

struct PagedTokens {
  const std::int32_t* page;
  Index page_size, offset;

  void next(Index* slots, Index count) {
    while (count > 0) {
      const Index run = std::min(count, page_size - offset), first = *page * page_size + offset;
      for (Index t = 0; t < run; t++) *slots++ = first + t;
      count -= run;
      if ((offset += run) == page_size) page++, offset = 0;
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
        for (Index i = 0; i < dim; i += lanes) {
          const Vec term = load(partial + i, dim - i);
          store(merged + i, fma(splat(weight), term, load(merged + i, dim - i)), dim - i);
        }
      }
      float* result = out.at(row, head);
      const float factor = total == 0 ? 0 : 1 / total;
      for (Index i = 0; i < dim; i++) result[i] = merged[i] * factor;
      if (out.shape[2] > dim) result[dim] = peak + std::log(total);
    }
}
