// The CPU kernel that stores the messages of a program. Its schema is in
// fastops/_ops/index/segment.py.
#include <torch/csrc/stable/library.h>

#include <string>

#include "segment/evaluator.h"
#include "simd/memory.h"

namespace fastops {
namespace {

template <class Out, class T>
void write(Out* out, const T* values, int64_t length, bool non_temporal) {
  if constexpr (std::is_same_v<Out, bool>) {
    std::transform(values, values + length, out, [](T value) { return value != 0; });
  } else {
    fill(out, 0, length, non_temporal && length * sizeof(Out) >= kMinNonTemporalBytes,
         [&](int64_t i, auto span) FASTOPS_LAMBDA { return load(values + i, span); });
  }
}

template <class Out, class T>
void map_edges(const Messages& messages, const Tensor& result) {
  constexpr int64_t kColumns = Evaluator<T>::kColumns;
  const int64_t count = messages.count, inner = messages.inner, tiles = ceil_div(inner, kColumns);
  Out* out = mutable_data<Out>(result);
  const bool non_temporal = exceeds_cache(result);
  parallel_for(0, messages.outer * count, ceil_div(kGrainSize, inner), [&](int64_t a, int64_t b) {
    for (int64_t outer = a / count; outer * count < b; ++outer) {
      std::vector<Evaluator<T>> of_tile = evaluators<T>(messages, outer, 0, inner);
      const int64_t stop = std::min(b - outer * count, count), step = of_tile[0].capacity();
      for (int64_t begin = std::max<int64_t>(a - outer * count, 0); begin < stop; begin += step) {
        const int64_t entries = std::min(step, stop - begin);
        for (int64_t tile = 0; tile < tiles; ++tile) {
          const T* values = of_tile[tile].evaluate(begin, begin + entries);
          const int64_t width = std::min(kColumns, inner - tile * kColumns);
          const int64_t run = tiles == 1 ? entries : 1;  // of entries that are side by side
          Out* to = out + (outer * count + begin) * inner + tile * kColumns;
          for (int64_t k = 0; k < entries; k += run) {
            write(to + k * inner, values + k * width, run * width, non_temporal);
          }
        }
      }
    }
    store_fence();
  });
}

Tensor edge_map(std::vector<Tensor> operands, std::vector<Tensor> indices, std::string program,
                int64_t dim, ScalarType math, ScalarType dtype) {
  const Messages messages(operands, indices, program, dim, std::nullopt, std::nullopt);
  STD_TORCH_CHECK(dtype == ScalarType::Bool || opmath_dtype(dtype) == math,
                  "fastops: no kernel from ", math, " to ", dtype);
  Tensor out = messages.allocate_result(messages.count, dtype);
  if (out.numel() == 0) {
    return out;
  }
  if (dtype != ScalarType::Bool) {
    dispatch(dtype, [&]<class Out>(Out) { map_edges<Out, OpMath<Out>>(messages, out); });
  } else if (math == ScalarType::Double) {
    map_edges<bool, double>(messages, out);
  } else {
    map_edges<bool, float>(messages, out);
  }
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fastops, CPU, m) {
  m.impl("_edge_map", TORCH_BOX(&edge_map));
}

}  // namespace fastops
