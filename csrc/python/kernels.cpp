// The kernels' Python entry points. Everything that a kernel relies on is checked here.
#include "binding.h"

#include "../kernels/experts.h"

namespace dcp {
namespace {

constexpr Type f32 = Type::float32, i32 = Type::int32;
constexpr Index no_lower_limit = std::numeric_limits<std::int32_t>::min();

const Kernels* active = portable_kernels();

std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> tables;
  for (const auto find :
       {avx512_bf16_kernels, avx512_vnni_kernels, avx512_kernels, avx2_kernels, portable_kernels})
    if (const Kernels* table = find()) tables.push_back(table);
  return tables;
}

PyObject* instruction_sets() {
  Object names(PyList_New(0));
  for (const Kernels* table : supported())
    if (PyList_Append(names, Object(PyUnicode_FromString(table->name))) < 0) throw PythonError();
  return names.release();
}

PyObject* use_instruction_set(PyObject* name) {
  require(PyUnicode_Check(name), "An instruction set's name is a string.");
  for (const Kernels* table : supported())
    if (PyUnicode_CompareWithASCIIString(name, table->name) == 0) {
      active = table;
      return Py_NewRef(Py_None);
    }
  throw std::invalid_argument("This processor lacks that instruction set.");
}

PyObject* pair_dtype() { return torch_dtype(active->pairs); }

PyObject* panel_width() { return PyLong_FromLongLong(active->panel_width); }

void expect_indices(const char* name, const View& indices, Index count, Index low, Index end) {
  expect(name, indices, i32, {count});
  expect_within(name, indices.at<std::int32_t>(), count, low, end);
}

void expect_floats(const View& view) {
  require(view.type != Type::other && view.type != Type::int16 && view.type != i32,
          "Stored numbers must be float32, bfloat16, float16 or float8_e4m3fn.");
}

View with_heads(const View& x) { return x.dims == 2 ? x.unsqueeze(1) : x; }

// Weights and caches are checked once and kept in a capsule, beside the tensors that they borrow.
template <class T>
struct Held : T {
  Object tensors;
};

template <class T>
PyObject* hold(const T& value, PyObject* tensors) {
  return to_capsule(std::unique_ptr<Held<T>>(new Held<T>{value, Object(tensors)}));
}

using HeldWeight = const Held<Weight>*;
using HeldCached = const Held<Cached>*;

PyObject* hold_weight(PyObject* panels, PyObject* scales, PyObject* bias, Index block_size,
                      Index block_offset) {
  Weight weight = {{}, {}, {}, block_size, block_offset};
  convert(panels, weight.panels);
  convert(scales, weight.scales);
  convert(bias, weight.bias);
  const Index* shape = weight.panels.shape;
  if (weight.panels.type != i32) expect_floats(weight.panels);
  expect("panels", weight.panels, weight.panels.type, {any, any, any, any});
  if (weight.panels.type == Type::float8) {
    require(0 <= block_offset && block_offset < block_size, "An offset lies within its block.");
    const Index blocks = ceil_div(block_offset + shape[2], block_size);
    expect("scales", weight.scales, f32, {shape[0], shape[1], blocks, shape[3]});
  }
  if (weight.pairs() == Type::int16)
    expect("scales", weight.scales, f32, {shape[0], shape[1], 1, shape[3]});
  require(weight.panels.dense_from(0) && weight.scales.dense_from(0), "Panels are contiguous.");
  return hold(weight, PyTuple_Pack(3, panels, scales, bias));
}

PyObject* hold_cached(PyObject* numbers, PyObject* scales, Index in_strips) {
  Cached cached = {{}, {}, bool(in_strips)};
  convert(numbers, cached.numbers);
  convert(scales, cached.scales);
  const Index* shape = cached.numbers.shape;
  expect_floats(cached.numbers);
  expect("numbers", cached.numbers, cached.numbers.type, {any, any, any});
  if (cached.numbers.type == Type::float8)
    expect("scales", cached.scales, f32, {shape[0], shape[1], ceil_div(shape[2], kv_scale_block)});
  if (in_strips) {
    const Type type = cached.numbers.type;
    require(type == f32 || (type == Type::bfloat16 && shape[2] % 2 == 0), "Strips hold words.");
    require(cached.numbers.dense_from(0) && shape[1] % strip_tokens == 0, "Strips are whole.");
  }
  return hold(cached, PyTuple_Pack(2, numbers, scales));
}

void expect_features(const Weight& weight, Index out_features) {
  const Index* shape = weight.panels.shape;
  require(shape[3] == active->panel_width, "The weight is packed for another instruction set.");
  require(ceil_div(out_features, shape[3]) == shape[1], "The panels hold other features.");
}

void linear(View x, HeldWeight packed, Index out_features, View out) {
  const Weight& weight = *packed;
  const Index* shape = weight.panels.shape;
  x = with_heads(x), out = with_heads(out);
  expect_features(weight, out_features);
  expect("x", x, f32, {any, shape[0], weight.in_features()});
  expect("out", out, f32, {x.shape[0], shape[0], out_features});
  if (weight.bias) expect("bias", weight.bias, f32, {out_features});
  active->linear(x, weight, out);
}

void embed(View ids, Index first_id, HeldWeight packed, Index out_features, View out) {
  const Weight& weight = *packed;
  const Index* shape = weight.panels.shape;
  expect_features(weight, out_features);
  require(shape[0] == 1, "An embedding has one group.");
  expect("ids", ids, i32, {any});
  expect("out", out, f32, {ids.shape[0], weight.in_features()});
  active->embed(ids, first_id, weight, out_features, out);
}

using Experts = std::vector<Expert>;

// Takes a tuple of each expert's two weights in turn.
PyObject* hold_experts(PyObject* weights) {
  require(PyTuple_Check(weights) && PyTuple_Size(weights) % 2 == 0, "An expert has two weights.");
  const auto at = [&](Index i) { return from_capsule<Held<Weight>>(PyTuple_GetItem(weights, i)); };
  Experts experts;
  for (Index i = 0; i < PyTuple_Size(weights); i += 2) experts.push_back({at(i), at(i + 1)});
  return hold(experts, Py_NewRef(weights));
}

void expect_matrix(const Weight& weight, Index out_features, Index in_features) {
  expect_features(weight, out_features);
  require(weight.panels.shape[0] == 1 && weight.in_features() == in_features && !weight.bias,
          "An expert's weight has another shape, or a bias.");
}

void routed_experts(View x, const Held<Experts>* experts, Index first_id, View ids, View weights,
                    View room, View out) {
  expect("x", x, f32, {any, any});
  const Index rows = x.shape[0], hidden = x.shape[1];
  expect("ids", ids, i32, {rows, any});
  expect("weights", weights, f32, {rows, ids.shape[1]});
  expect("room", room, f32, {any, any});
  expect("out", out, f32, {rows, hidden});
  require(room.shape[1] >= hidden && (room.shape[0] > 0 || rows == 0), "room must hold a row.");
  const Index width = (room.shape[1] - hidden) / 3;
  for (const Expert& expert : *experts) {
    expect_matrix(*expert.gate_up, 2 * width, hidden);
    expect_matrix(*expert.down, hidden, width);
  }
  run_experts(*active, x, *experts, {ids, weights, first_id}, room, out);
}

void take_rows(View x, View rows, View out) {
  expect("x", x, f32, {any, any});
  expect("out", out, f32, {any, x.shape[1]});
  expect_indices("rows", rows, out.shape[0], 0, x.shape[0]);
  for (Index row = 0; row < out.shape[0]; row++)
    std::copy_n(x.at(*rows.at<std::int32_t>(row)), x.shape[1], out.at(row));
}

void rms_norm(View x, View residual, View weight, double eps, View out) {
  x = with_heads(x), residual = with_heads(residual), out = with_heads(out);
  expect("x", x, f32, {any, any, any});
  if (residual) expect("residual", residual, f32, {x.shape[0], x.shape[1], x.shape[2]});
  expect("weight", weight, f32, {x.shape[2]});
  expect("out", out, f32, {x.shape[0], x.shape[1], x.shape[2]});
  active->rms_norm(x, residual, weight, eps, out);
}

void silu_and_mul(View gate_up, View out) {
  expect("out", out, f32, {any, any});
  expect("gate_up", gate_up, f32, {out.shape[0], 2 * out.shape[1]});
  active->silu_and_mul(gate_up, out);
}

void sampling_weights(View logits, double temperature, View out) {
  expect("logits", logits, f32, {any});
  expect("out", out, f32, {logits.shape[0]});
  active->sampling_weights(logits, temperature, out);
}

void rotary_table(View positions, View frequencies, double magnitude, View out) {
  expect("positions", positions, i32, {any});
  expect("frequencies", frequencies, f32, {any});
  const Index half = frequencies.shape[0];
  expect("out", out, f32, {positions.shape[0], 2 * half});
  for (Index row = 0; row < out.shape[0]; row++)
    for (Index i = 0; i < half; i++) {
      const float angle = *positions.at<std::int32_t>(row) * *frequencies.at(i);
      out.at(row)[i] = std::cos(angle) * float(magnitude);
      out.at(row)[half + i] = std::sin(angle) * float(magnitude);
    }
}

void expect_rotation(const View& cos_sin, const View& x) {
  expect("cos_sin", cos_sin, f32, {x.shape[0], any});
  require(cos_sin.shape[1] % 2 == 0 && cos_sin.shape[1] <= x.shape[2],
          "The rotary dimension must be even, and at most a head's.");
}

void rope(View x, View cos_sin, Index interleaved) {
  expect("x", x, f32, {any, any, any});
  expect_rotation(cos_sin, x);
  active->rope(x, cos_sin, interleaved, x);
}

void store(View x, View slots, HeldCached cached) {
  const Cached& cache = *cached;
  expect("x", x, f32, {any, cache.numbers.shape[0], cache.numbers.shape[2]});
  expect_indices("slots", slots, x.shape[0], no_lower_limit, cache.numbers.shape[1]);
  active->store(x, slots, cache);
}

std::pair<const Cached&, const Cached&> keys_and_values(HeldCached keys, HeldCached values) {
  const Cached &first = *keys, &second = *values;
  require(std::equal(first.numbers.shape, first.numbers.shape + 2, second.numbers.shape),
          "Keys and values must have the same heads and slots.");
  require(!second.in_strips, "Only keys lie in strips.");
  return {first, second};
}

void rope_and_store(View qkv, View cos_sin, HeldCached cached_keys, HeldCached cached_values,
                    View slots, View query_norm, View key_norm, double eps, View out) {
  const auto [keys, values] = keys_and_values(cached_keys, cached_values);
  const Index kv_heads = keys.numbers.shape[0], dim = keys.numbers.shape[2];
  require(values.numbers.shape[2] == dim, "Keys and values must be equally wide.");
  expect("out", out, f32, {any, any, dim});
  const Index rows = out.shape[0], heads = out.shape[1];
  expect("qkv", qkv, f32, {rows, (heads + 2 * kv_heads) * dim});
  expect_rotation(cos_sin, out);
  expect_indices("slots", slots, rows, no_lower_limit, keys.numbers.shape[1]);
  if (query_norm) expect("query_norm", query_norm, f32, {dim});
  if (key_norm) expect("key_norm", key_norm, f32, {dim});

  View by_head = qkv.unsqueeze(1);
  by_head.stride[1] = by_head.shape[2] = dim;
  const View query = by_head.narrow(1, 0, heads), key = by_head.narrow(1, heads, kv_heads);
  if (query_norm) active->rms_norm(query, {}, query_norm, eps, query);
  if (key_norm) active->rms_norm(key, {}, key_norm, eps, key);
  active->rope(query, cos_sin, false, out);
  active->rope(key, cos_sin, false, key);
  active->store(key, slots, keys);
  active->store(by_head.narrow(1, heads + kv_heads, kv_heads), slots, values);
}

void attend(const View& query, const Cached& keys, const Cached& values, const Visible& visible,
            float scale, Index with_lse, const View& out) {
  const Index kv_heads = keys.numbers.shape[0], heads = query.shape[1];
  require(heads == 0 || (kv_heads > 0 && heads % kv_heads == 0),
          "Every KV head needs equally many query heads.");
  expect("out", out, f32, {query.shape[0], heads, values.numbers.shape[2] + bool(with_lse)});
  active->attend(query, keys, values, visible, scale, out);
}

void paged_attention(View query, HeldCached cached_keys, HeldCached cached_values, Index page_size,
                     View page_table, View sequences, View lengths, double scale, Index with_lse,
                     View out) {
  const auto [keys, values] = keys_and_values(cached_keys, cached_values);
  expect("query", query, f32, {any, any, keys.numbers.shape[2]});
  expect("page_table", page_table, i32, {any, any});
  require(page_size > 0, "A page holds at least one token.");
  require(!keys.in_strips || page_size == strip_tokens, "A strip is a page.");
  const Index rows = query.shape[0];
  expect_indices("sequences", sequences, rows, 0, page_table.shape[0]);
  expect_indices("lengths", lengths, rows, 0, page_table.shape[1] * page_size + 1);
  const std::int32_t* sequence = sequences.at<std::int32_t>();
  for (Index row = 0, checked = 0; row < rows; row++) {
    if (row > 0 && sequence[row] != sequence[row - 1]) checked = 0;
    const Index pages = ceil_div(*lengths.at<std::int32_t>(row), page_size);
    expect_within("page_table", page_table.at<std::int32_t>(sequence[row]) + checked,
                  pages - checked, 0, keys.numbers.shape[1] / page_size);
    checked = std::max(checked, pages);
  }
  const Visible visible = {page_table, sequences, lengths, page_size, {}};
  attend(query, keys, values, visible, scale, with_lse, out);
}

void sparse_attention(View query, HeldCached cached_keys, HeldCached cached_values, View slots,
                      double scale, Index with_lse, View out) {
  const auto [keys, values] = keys_and_values(cached_keys, cached_values);
  expect("query", query, f32, {any, any, keys.numbers.shape[2]});
  require(!keys.in_strips, "Tokens cannot be selected from keys that lie in strips.");
  expect("slots", slots, i32, {query.shape[0], any});
  for (Index row = 0; row < slots.shape[0]; row++)
    expect_within("slots", slots.at<std::int32_t>(row), slots.shape[1], no_lower_limit,
                  keys.numbers.shape[1]);
  attend(query, keys, values, {{}, {}, {}, 0, slots}, scale, with_lse, out);
}

void merge_attention(View partials, Index with_lse, View out) {
  expect("partials", partials, f32, {any, any, any, any});
  const Index* shape = partials.shape;
  require(shape[3] > 0, "A partial ends with its LSE.");
  expect("out", out, f32, {shape[1], shape[2], shape[3] - !with_lse});
  active->merge_attention(partials, out);
}

void expect_req_indices(const View& states, const View& req_indices, Index rows) {
  require(states.dense_from(1), "A slot's state must be contiguous.");
  expect_indices("req_indices", req_indices, rows, 0, states.shape[0]);
}

void causal_conv(View x, View weight, View states, View req_indices) {
  expect("x", x, f32, {any, any});
  expect("states", states, f32, {any, any, x.shape[1]});
  expect("weight", weight, f32, {states.shape[1] + 1, x.shape[1]});
  expect_req_indices(states, req_indices, x.shape[0]);
  active->causal_conv(x, weight, states, req_indices);
}

void gated_delta_rule(View qkv, View gates, View key_heads, View decay_rate, View step_bias,
                      View norm, double eps, View states, View req_indices, View out) {
  expect("states", states, f32, {any, any, any, any});
  const Index heads = states.shape[1], key_dim = states.shape[2], value_dim = states.shape[3];
  expect("qkv", qkv, f32, {any, any});
  const Index rows = qkv.shape[0], key_floats = qkv.shape[1] - heads * value_dim;
  require(key_dim > 0 && key_floats >= 0 && key_floats % (2 * key_dim) == 0,
          "qkv must hold whole query, key and value heads.");
  expect("gates", gates, f32, {rows, heads * (value_dim + 2)});
  expect_indices("key_heads", key_heads, heads, 0, key_floats / (2 * key_dim));
  expect("decay_rate", decay_rate, f32, {heads});
  expect("step_bias", step_bias, f32, {heads});
  expect("norm", norm, f32, {value_dim});
  expect("out", out, f32, {rows, heads * value_dim});
  expect_req_indices(states, req_indices, rows);
  const DeltaNet net = {key_heads, decay_rate, step_bias, norm, float(eps)};
  active->gated_delta_rule(qkv, gates, net, states, req_indices, out);
}

}  // namespace

PyMethodDef kernel_methods[] = {
    METHOD(instruction_sets), METHOD(use_instruction_set), METHOD(panel_width),
    METHOD(hold_weight),      METHOD(hold_cached),         KERNEL(linear),
    KERNEL(embed),            KERNEL(rms_norm),            KERNEL(silu_and_mul),
    KERNEL(rope),             KERNEL(store),               KERNEL(rope_and_store),
    KERNEL(paged_attention),  KERNEL(sparse_attention),    KERNEL(merge_attention),
    KERNEL(causal_conv),      KERNEL(gated_delta_rule),    KERNEL(take_rows),
    KERNEL(rotary_table),     KERNEL(sampling_weights),    METHOD(hold_experts),
    KERNEL(routed_experts),   METHOD(pair_dtype),          {},
};

}  // namespace dcp
