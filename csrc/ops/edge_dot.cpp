// The CPU kernel for the gradient of edge weights. For each edge and head, it takes the dot product
// of two gathered rows.
#include <torch/csrc/stable/library.h>

#include <algorithm>

#include "simd/memory.h"
#include "tensor/indices.h"

namespace fastops {
namespace {

template <class S>
FASTOPS_INLINE double dot(const S* a, const S* b, int64_t width, int64_t a_next, int64_t b_next) {
  // Blocks are added in double, so that the error does not grow with the width.
  constexpr int64_t kBlock = 8 * kWidth<S>;
  Vec<double> total{};
  for (int64_t first = 0; first < width; first += kBlock) {
    Vec<OpMath<S>> sum{};
    const int64_t last = std::min(first + kBlock, width);
    for_each_vector<S>(first, last, [&](int64_t i, auto span) FASTOPS_LAMBDA {
      __builtin_prefetch(a + a_next + i);
      __builtin_prefetch(b + b_next + i);
      sum += load(a + i, span) * load(b + i, span);
    });
    for (const Vec<double>& part : to_doubles(sum)) {
      total += part;
    }
  }
  return reduce_add(total);
}

Tensor edge_dot(Tensor a, Tensor a_index, Tensor b, Tensor b_index) {
  STD_TORCH_CHECK(a.dim() == 3 && a.sizes().slice(1).equals(b.sizes().slice(1)) &&
                      a.scalar_type() == b.scalar_type() && a_index.numel() == b_index.numel(),
                  "fastops: the inputs differ in shape or dtype");
  const Indices a_rows(a_index, a.size(0), false), b_rows(b_index, b.size(0), false);
  a_rows.check();
  b_rows.check();
  a = as_contiguous(a);
  b = as_contiguous(b);
  const int64_t edges = a_rows.size(), heads = a.size(1), width = a.size(2), row = heads * width;
  Tensor out = allocate({edges, heads}, a.scalar_type());

  dispatch(a.scalar_type(), [&]<class S>(S) {
    const S* as = data<S>(a);
    const S* bs = data<S>(b);
    S* dots = mutable_data<S>(out);
    const int64_t grain = ceil_div(kGrainSize, row + 1);
    parallel_for(0, edges, grain, [=](int64_t first, int64_t last) {
      for (int64_t edge = first; edge < last; ++edge) {
        const int64_t later = std::min(edge + 4, last - 1);
        const int64_t a_at = a_rows[edge] * row, a_next = a_rows[later] * row - a_at;
        const int64_t b_at = b_rows[edge] * row, b_next = b_rows[later] * row - b_at;
        for (int64_t head = 0; head < heads; ++head) {
          dots[edge * heads + head] = static_cast<OpMath<S>>(
              dot(as + a_at + head * width, bs + b_at + head * width, width, a_next, b_next));
        }
      }
    });
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fastops, CPU, m) {
  m.impl("_edge_dot", TORCH_BOX(&edge_dot));
}

}  // namespace fastops
