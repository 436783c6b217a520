// The kernels, compiled once for each instruction set. Python's `kernels` package documents them.
//
// They trust their arguments: the bindings check every type, shape and index first.
// Each adds up its terms in one fixed order, so a row's result never depends on its batch.
#pragma once

// Every standard header comes before an instruction set is switched on. Otherwise the linker could
// keep an AVX-512 copy of a shared inline function.
#include <array>
#include <limits>
#include <memory>
#include <type_traits>
#include <vector>

#include "formats.h"
#include "shared_prefixes.h"

namespace dcp {

constexpr float huge_logit = 1e30f;
constexpr Index kv_scale_block = 128;  // numbers of an FP8 key or value that share a scale
constexpr Index strip_tokens = 16;

// `panels` is `[groups, panel, in, panel_width]`. In bfloat16, features that are half a panel apart
// share a 32-bit word. FP8 has `scales` of `[groups, panel, block, panel_width]`, where input `k`
// lies in block `(k + block_offset) / block_size`.
//
// Int32 panels hold *pairs*, the 16-bit numbers of two neighbouring inputs, and a product rounds
// its inputs to the same type. They are bfloat16, or with one block of `scales`, int16.
struct Weight {
  View panels, scales, bias;
  Index block_size = 0, block_offset = 0;

  Index in_features() const { return panels.shape[2] * (panels.type == Type::int32 ? 2 : 1); }

  Type pairs() const {
    if (panels.type != Type::int32) return Type::other;
    return scales ? Type::int16 : Type::bfloat16;
  }
};

// `numbers` is `[kv_heads, slots, dim]`. FP8 has `scales` of `[kv_heads, slots, block]`.
//
// Float32 and bfloat16 keys may lie `in_strips`, as attention multiplies them. The memory of each
// `strip_tokens` slots is then `[word, token]`, where a word is a float32 or two bfloat16.
struct Cached {
  View numbers, scales;
  bool in_strips = false;
};

// Which tokens each row sees: the first `lengths[r]` in its pages, or else those in `slots[r]`.
struct Visible {
  View page_table, sequences, lengths;
  Index page_size = 0;
  View slots;
};

struct DeltaNet {
  View key_heads, decay_rate, step_bias, norm;
  float eps = 0;
};

struct Kernels {
  const char* name;
  Index panel_width;  // output features that are packed side by side
  Type pairs;         // the 16-bit type that multiplies faster than float32, if any does
  void (*linear)(const View& x, const Weight&, const View& out);
  void (*embed)(const View& ids, Index first_id, const Weight&, Index out_features,
                const View& out);
  void (*rms_norm)(const View& x, const View& residual, const View& weight, float eps,
                   const View& out);
  void (*silu_and_mul)(const View& gate_up, const View& out);
  void (*rope)(const View& x, const View& cos_sin, bool interleaved, const View& out);
  void (*sampling_weights)(const View& logits, float temperature, const View& out);
  void (*store)(const View& x, const View& slots, const Cached&);
  void (*attend)(const View& query, const Cached& keys, const Cached& values, const Visible&,
                 float scale, const View& out);
  void (*merge_attention)(const View& partials, const View& out);
  void (*causal_conv)(const View& x, const View& weight, const View& states,
                      const View& req_indices);
  void (*gated_delta_rule)(const View& qkv, const View& gates, const DeltaNet&, const View& states,
                           const View& req_indices, const View& out);
};

// Null where the processor lacks the instructions.
const Kernels* avx512_bf16_kernels();
const Kernels* avx512_vnni_kernels();
const Kernels* avx512_kernels();
const Kernels* avx2_kernels();
const Kernels* portable_kernels();

// Memory that a thread's kernels reuse. It grows with a model's widths, never with the context.
inline float* scratch(Index floats) {
  constexpr Index line_floats = 16;
  thread_local std::vector<float> memory;
  if (Index(memory.size()) < floats + line_floats) memory.assign(floats + line_floats, 0.0f);
  const auto address = reinterpret_cast<std::uintptr_t>(memory.data());
  return memory.data() + -address / sizeof(float) % line_floats;
}

}  // namespace dcp
