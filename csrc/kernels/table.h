// Included last inside an instruction set's namespace: the kernels, built from its primitives.

#include "vector_math.h"

#include "attention_tile.h"
#include "attention_block.h"
#include "product.h"

#include "attention.h"
#include "cache.h"
#include "delta_net.h"
#include "linear.h"
#include "rowwise.h"

constexpr Kernels table = {
    name, panel_width, Type::other, linear<>, embed, rms_norm, silu_and_mul, rope,
    sampling_weights, store_in_cache, attend, merge_attention, causal_conv, gated_delta_rule,
};

// The table of a processor that multiplies pairs of that type with an instruction, `dot`.
template <Type pairs, MultiplyAdd dot>
constexpr Kernels with_pairs(const char* own_name) {
  Kernels kernels = table;
  kernels.name = own_name;
  kernels.pairs = pairs;
  if constexpr (pairs == Type::bfloat16) kernels.linear = linear<dot, dot_int16>;
  if constexpr (pairs == Type::int16) kernels.linear = linear<dot_bfloat16, dot>;
  return kernels;
}
