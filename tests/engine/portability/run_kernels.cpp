// Runs every kernel on fixed inputs and prints each result on a line.
// The macro KERNELS names the instruction set's table.
#include <cstdio>
#include <list>
#include <random>

#include "kernels/kernels.h"

using namespace dcp;

const Kernels* kernels;
std::mt19937 generator;

View zeros(Type type, std::initializer_list<Index> shape) {
  static std::list<std::vector<char>> memory;
  View view;
  view.type = type;
  view.item_bytes = type == Type::float8 ? 1 : type == Type::float32 || type == Type::int32 ? 4 : 2;
  view.dims = shape.size();
  std::copy(shape.begin(), shape.end(), view.shape);
  for (int dim = 0; dim < view.dims; dim++) view.stride[dim] = view.count(dim + 1, view.dims);
  view.data = memory.emplace_back(view.count() * view.item_bytes).data();
  return view;
}

float random_number() { return int(generator() % 2001) / 1000.0f - 1; }

// Seeded by size, since compilers evaluate a call's arguments in different orders.
View floats(std::initializer_list<Index> shape, int seed = 0) {
  const View view = zeros(Type::float32, shape);
  generator.seed(view.count() + seed);
  std::generate_n(view.at(), view.count(), random_number);
  return view;
}

// `first`, `first + step`, and so on.
View counting(std::initializer_list<Index> shape, int first, int step) {
  const View view = zeros(Type::int32, shape);
  for (Index i = 0; i < view.count(); i++) view.at<std::int32_t>()[i] = first + i * step;
  return view;
}

void print(const View& view) {
  for (Index i = 0; i < view.count(); i++) std::printf("%.9g ", view.at()[i]);
  std::puts("");
}

template <class T>
void run_linear(Type type) {
  constexpr Index width = 170, depth = 37;
  const Index panel = kernels->panel_width, panels = ceil_div(width, panel), half = panel / 2;
  const Weight weight = {zeros(type, {1, panels, depth, panel}),
                         zeros(Type::float32, {1, panels, 1, panel}), floats({width}), depth};
  for (Index feature = 0; feature < width; feature++) {
    const Index column = feature % panel;
    const Index place = type == Type::bfloat16 ? column % half * 2 + column / half : column;
    weight.scales.at(0, feature / panel)[column] = random_number();
    for (Index k = 0; k < depth; k++)
      assign(weight.panels.at<T>(0, feature / panel, k)[place], random_number());
  }
  for (Index rows : {1, 2, 5, 8, 16}) {
    const View out = floats({rows, 1, width});
    kernels->linear(floats({rows, 1, depth}), weight, out);
    print(out);
  }
  const View embedded = floats({10, depth});
  kernels->embed(counting({10}, -1, 21), 0, weight, width, embedded);
  print(embedded);
}

void assign(std::int16_t& to, float x) { to = x * 8192; }

template <class Pair>
void run_pairs() {
  constexpr Index width = 170, depth = 38;
  const Index panel = kernels->panel_width, panels = ceil_div(width, panel);
  Weight weight = {zeros(Type::int32, {1, panels, depth / 2, panel})};
  if (std::is_same_v<Pair, Int16Pair>) weight.scales = zeros(Type::float32, {1, panels, 1, panel});
  for (Index feature = 0; feature < width; feature++) {
    if (weight.scales) weight.scales.at()[feature] = random_number() / 8192;
    for (Index k = 0; k < depth; k++)
      assign(weight.panels.at<Pair>(0, feature / panel, k / 2)[feature % panel].halves[k % 2],
             random_number());
  }
  for (Index rows : {1, 2, 5, 8, 16}) {
    const View x = floats({rows, 1, depth}), out = floats({rows, 1, width});
    // Their squares add up exactly in any order, so that every width of vector rounds them alike.
    for (Index i = 0; i < x.count(); i++) x.at()[i] = std::round(x.at()[i] * 64) / 64;
    kernels->linear(x, weight, out);
    print(out);
  }
}

void run_attention(Type type, Index dim, Index rows, Index heads) {
  constexpr Index pages = 10, page_size = 16, tokens = pages * page_size;
  Cached caches[2];
  for (int seed : {0, 1}) {
    Cached& cache = caches[seed];
    cache = {zeros(type, {1, tokens, dim}), zeros(Type::float32, {1, tokens, 1})};
    cache.in_strips = seed == 0 && dim == 64 && (type == Type::float32 || type == Type::bfloat16);
    kernels->store(floats({tokens, 1, dim}, seed), counting({tokens}, 0, 1), cache);
  }
  const Visible visible = {counting({1, pages}, pages - 1, -1), counting({rows}, 0, 0),
                           counting({rows}, 150, -13), page_size, {}};
  const View partials = floats({2, rows, heads, dim + 1}), merged = floats({rows, heads, dim + 1});
  View first = merged;
  first.data = partials.data;
  kernels->attend(floats({rows, heads, dim}), caches[0], caches[1], visible, 0.7f, first);
  kernels->merge_attention(partials, merged);
  print(first);
  print(merged);
}

template <class T>
void run_format(Type type) {
  run_linear<T>(type);
  for (Index dim : {19, 64})
    for (Index rows : {1, 11}) run_attention(type, dim, rows, 3);
}

void run_rowwise() {
  const View x = floats({3, 2, 42}), activated = floats({3, 21});
  kernels->rms_norm(x, floats({3, 2, 42}), floats({42}), 1e-3f, x);
  for (bool interleaved : {false, true}) kernels->rope(x, floats({3, 38}), interleaved, x);
  kernels->silu_and_mul(floats({3, 42}), activated);
  const View weights = floats({45});
  kernels->sampling_weights(weights, 0.3f, weights);
  print(weights);
  print(x);
  print(activated);
}

void run_delta_net() {
  constexpr Index rows = 4, key_dim = 5, value_dim = 70, channels = 2 * key_dim + value_dim;
  const View qkv = floats({rows, channels}), req_indices = counting({rows}, 0, 0);
  const View out = floats({rows, value_dim});
  const DeltaNet net = {counting({1}, 0, 0), floats({1}), floats({1}), floats({value_dim}), 1e-3f};
  kernels->causal_conv(qkv, floats({4, channels}), zeros(Type::float32, {1, 3, channels}),
                       req_indices);
  kernels->gated_delta_rule(qkv, floats({rows, value_dim + 2}), net,
                            zeros(Type::float32, {1, 1, key_dim, value_dim}), req_indices, out);
  print(out);
}

int main() {
  kernels = KERNELS();
  run_format<float>(Type::float32);
  run_format<BFloat16>(Type::bfloat16);
  run_format<Float16>(Type::float16);
  run_format<Float8>(Type::float8);
  run_rowwise();
  run_pairs<BFloat16Pair>();
  run_pairs<Int16Pair>();
  run_delta_net();
}
