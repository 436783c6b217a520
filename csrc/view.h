// A borrowed tensor, free of torch and of Python.
#pragma once

#include <algorithm>
#include <cstdint>

namespace dcp {

using Index = std::int64_t;

enum class Type { float32, bfloat16, float16, float8, int16, int32, other };

// Strides count elements. A view with no dimensions stands for an argument that was left out.
struct View {
  static constexpr int max_dims = 6;

  char* data = nullptr;
  Type type = Type::other;
  Index item_bytes = 0;
  int dims = 0;
  Index shape[max_dims] = {};
  Index stride[max_dims] = {};

  explicit operator bool() const { return dims > 0; }

  template <class T = float>
  T* at(Index i = 0, Index j = 0, Index k = 0) const {
    return reinterpret_cast<T*>(data) + i * stride[0] + j * stride[1] + k * stride[2];
  }

  Index count(int first_dim, int end_dim) const {
    Index product = 1;
    for (int dim = first_dim; dim < end_dim; dim++) product *= shape[dim];
    return product;
  }

  Index count() const { return count(0, dims); }

  bool dense_from(int first_dim) const {
    for (int dim = first_dim; dim < dims; dim++)
      if (shape[dim] > 1 && stride[dim] != count(dim + 1, dims)) return count() == 0;
    return true;
  }

  // Positions `[start, start + length)` of one dimension.
  View narrow(int dim, Index start, Index length) const {
    View part = *this;
    part.data += start * stride[dim] * item_bytes;
    part.shape[dim] = length;
    return part;
  }

  // The same elements with a new dimension of size 1 before `dim`.
  View unsqueeze(int dim) const {
    View wider = *this;
    std::copy(shape + dim, shape + dims, wider.shape + dim + 1);
    std::copy(stride + dim, stride + dims, wider.stride + dim + 1);
    wider.shape[dim] = 1;
    wider.dims++;
    return wider;
  }
};

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

}  // namespace dcp
