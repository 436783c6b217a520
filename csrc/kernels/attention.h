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

// A query's pages, and how many whole tiles' tokens of them the query before it has too.
struct PagedQuery {
  const std::int32_t* pages;
  Index shared;
};

constexpr Index all_tokens = std::numeric_limits<Index>::max();

// Takes a block's queries `[first, end)` from the token `from` on. They read what they all share
// together, and then go on in the parts that share more.
inline void attend_paged(AttentionBlock& block, const PagedQuery* queries, Index page_size,
                         Index first, Index end, Index from) {
  Index until = all_tokens;
  for (Index q = first + 1; q < end; q++) until = std::min(until, queries[q].shared);
  const auto tokens_of = [&](Index q, Index start) {
    return PagedTokens{queries[q].pages + start / page_size, page_size, start % page_size};
  };
  if (until == all_tokens && end < block.size())
    block.fetch_afterwards(tokens_of(end, queries[end].shared), end, queries[end].shared);
  block.attend(tokens_of(first, from), first, end, from, until);
  for (Index q = first + 1; until != all_tokens && q <= end; q++)
    if (q == end || queries[q].shared == until) {
      attend_paged(block, queries, page_size, first, q, until);
      first = q;
    }
}

inline void attend_to_pages(const View& query, AttentionBlock& block, const Visible& visible,
                            Index kv_heads, float scale, const View& out) {
  const Index group = query.shape[1] / kv_heads, page_size = visible.page_size;
  const std::vector<Run> runs =
      runs_by_prefix(visible.page_table, visible.sequences, visible.lengths, page_size);
  PagedQuery queries[max_block_queries];
  const auto flush = [&] {
    attend_paged(block, queries, page_size, 0, block.size(), 0);
    block.finish();
  };
  for (Index kv_head = 0; kv_head < kv_heads; kv_head++) {
    block.head = kv_head;
    for (const Run& run : runs)
      for (Index q = run.first_row * group; q < run.end_row * group; q++) {
        const Index row = q / group, head = kv_head * group + q % group;
        const Index shared = run.shared - run.shared % tile_tokens;
        queries[block.size()] = {run.pages, q == run.first_row * group ? shared : all_tokens};
        block.add(query.at(row, head), scale, *visible.lengths.at<std::int32_t>(row),
                  out.at(row, head));
        if (block.size() == max_block_queries) flush();
      }
    if (block.size()) flush();
  }
}

inline void attend_to_selection(const View& query, AttentionBlock& block, const View& slots,
                                Index kv_heads, float scale, const View& out) {
  const Index group = query.shape[1] / kv_heads;
  for (Index row = 0; row < query.shape[0]; row++) {
    const std::int32_t* entries = slots.at<std::int32_t>(row);
    Index length = 0;
    for (Index i = 0; i < slots.shape[1]; i++) length += entries[i] >= 0;
    for (Index head = 0; head < query.shape[1]; head++) {
      block.head = head / group;
      block.add(query.at(row, head), scale, length, out.at(row, head));
      if (block.size() == max_block_queries || (head + 1) % group == 0) {
        block.attend(SelectedTokens{entries}, 0, block.size(), 0, all_tokens);
        block.finish();
      }
    }
  }
}

inline void attend(const View& query, const Cached& keys, const Cached& values,
                   const Visible& visible, float scale, const View& out) {
  if (!out.count()) return;
  const Index kv_heads = keys.numbers.shape[0];
  AttentionBlock block(keys, values, out.shape[2] > values.numbers.shape[2]);
  if (visible.slots)
    attend_to_selection(query, block, visible.slots, kv_heads, scale, out);
  else
    attend_to_pages(query, block, visible, kv_heads, scale, out);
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
