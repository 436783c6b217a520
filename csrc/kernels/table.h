// Included last inside an instruction set's namespace: the kernels, built from its primitives.

#include "vector_math.h"

#include "attention_tile.h"
#include "attention_block.h"

#include "attention.h"
#include "cache.h"
#include "delta_net.h"
#include "linear.h"
#include "rowwise.h"

constexpr Kernels table = {
    name, panel_width, linear<dot_widened>, embed, rms_norm, silu_and_mul, rope, sampling_weights,
    store_in_cache, attend, merge_attention, causal_conv, gated_delta_rule,
};
