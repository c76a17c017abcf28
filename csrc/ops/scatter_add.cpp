// The CPU kernel that adds messages straight into its result, and so needs no memory beside it. Its
// schema is in fastops/_ops/index/segment.py.
//
// Threads own columns, and each walks all the entries in order. So there are no atomics, and the
// bits do not depend on the number of threads.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <string>

#include "segment/evaluator.h"
#include "simd/memory.h"

namespace fastops {
namespace {

constexpr int64_t kEntriesAhead = 16;

// Columns `begin` to `end` at one outer index, whose rows start at `out`.
template <class T>
void add_columns(const Messages& messages, int64_t outer, int64_t begin, int64_t end, T* out) {
  constexpr int64_t kColumns = Evaluator<T>::kColumns;
  std::vector<Evaluator<T>> tiles = evaluators<T>(messages, outer, begin, end);
  const int64_t n = messages.count, stride = messages.inner, *row_of = messages.row_of;
  for (int64_t start = 0; start < n; start += tiles[0].capacity()) {
    const int64_t stop = std::min(start + tiles[0].capacity(), n);
    for (int64_t first = begin; first < end; first += kColumns) {
      const int64_t width = std::min(kColumns, end - first);
      const T* values = tiles[(first - begin) / kColumns].evaluate(start, stop);
      for (int64_t k = start; k < stop; ++k, values += width) {
        T* row = out + row_of[k] * stride + first;
        const T* later = out + row_of[std::min(k + kEntriesAhead, n - 1)] * stride + first;
        for_each_vector<T>(0, width, [&](int64_t i, auto span) FASTOPS_LAMBDA {
          __builtin_prefetch(later + i, 1);
          store(row + i, load(row + i, span) + load(values + i), span);
        });
      }
    }
  }
}

template <class T>
void add_all(const Messages& messages, int64_t rows, T* out) {
  constexpr int64_t kLine = kCacheLine / sizeof(T);
  const int64_t inner = messages.inner, lines = ceil_div(inner, kLine);
  const int64_t grain = ceil_div(kGrainSize, messages.count * kLine + 1);
  parallel_for(0, messages.outer * lines, grain, [&](int64_t a, int64_t b) {
    for (int64_t outer = a / lines; outer * lines < b; ++outer) {
      add_columns(messages, outer, std::max<int64_t>(a - outer * lines, 0) * kLine,
                  std::min((b - outer * lines) * kLine, inner), out + outer * rows * inner);
    }
  });
}

Tensor scatter_add(std::vector<Tensor> operands, std::vector<Tensor> indices, std::string program,
                   int64_t dim, Tensor index, int64_t rows, bool wraps, ScalarType dtype,
                   std::optional<Tensor> base) {
  STD_TORCH_CHECK(dtype == ScalarType::Float || dtype == ScalarType::Double,
                  "fastops: no kernel to ", dtype);
  const Messages messages(operands, indices, program, dim, index, rows, wraps);
  if (base) {
    messages.check_base(*base, rows, dtype);
  }
  Tensor out = messages.allocate_result(rows, dtype);
  if (out.numel() == 0) {
    return out;
  }
  base ? torch::stable::copy_(out, *base) : torch::stable::zero_(out);
  if (dtype == ScalarType::Float) {
    add_all(messages, rows, mutable_data<float>(out));
  } else {
    add_all(messages, rows, mutable_data<double>(out));
  }
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fastops, CPU, m) {
  m.impl("_scatter_add", TORCH_BOX(&scatter_add));
}

}  // namespace fastops
