// A rank's routed experts, as grouped products. Each reads its weights once for a block of rows.
#pragma once

#include "kernels.h"

namespace dcp {

struct Expert {
  const Weight *gate_up, *down;
};

// `ids` and `weights` are `[rows, active]`. Experts `[first_id, first_id + size)` are this rank's.
struct Routes {
  View ids, weights;
  Index first_id;
};

// `room` is `[block rows, hidden + 3 × width]`. A row adds up its experts in the order of their
// ids, whatever else is in the batch.
inline void run_experts(const Kernels& kernels, const View& x, const std::vector<Expert>& experts,
                        const Routes& routes, const View& room, const View& out) {
  struct Choice {
    Index row;
    float weight;
  };
  const Index hidden = x.shape[1], width = (room.shape[1] - hidden) / 3;
  std::vector<std::vector<Choice>> by_expert(experts.size());
  for (Index row = 0; row < x.shape[0]; row++) {
    std::fill_n(out.at(row), hidden, 0.0f);
    for (Index i = 0; i < routes.ids.shape[1]; i++)
      if (const std::size_t own = *routes.ids.at<std::int32_t>(row, i) - routes.first_id;
          own < experts.size())
        by_expert[own].push_back({row, *routes.weights.at(row, i)});
  }

  const auto run_block = [&](const Expert& expert, const Choice* choices, Index count) {
    const View block = room.narrow(0, 0, count), rows = block.narrow(1, 0, hidden);
    const View both = block.narrow(1, hidden, 2 * width);
    const View activated = block.narrow(1, hidden + 2 * width, width);
    for (Index i = 0; i < count; i++) std::copy_n(x.at(choices[i].row), hidden, rows.at(i));
    kernels.linear(rows.unsqueeze(1), *expert.gate_up, both.unsqueeze(1));
    kernels.silu_and_mul(both, activated);
    kernels.linear(activated.unsqueeze(1), *expert.down, rows.unsqueeze(1));
    for (Index i = 0; i < count; i++) {
      const auto [row, weight] = choices[i];
      const float* result = rows.at(i);
      float* total = out.at(row);
      for (Index k = 0; k < hidden; k++) total[k] += weight * result[k];
    }
  };
  for (std::size_t own = 0; own < experts.size(); own++) {
    const Index count = by_expert[own].size(), blocks = count ? ceil_div(count, room.shape[0]) : 0;
    for (Index block = 0; block < blocks; block++) {
      const Index first = count * block / blocks, end = count * (block + 1) / blocks;
      run_block(experts[own], &by_expert[own][first], end - first);
    }
  }
}

}  // namespace dcp
