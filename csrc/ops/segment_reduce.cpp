// The CPU kernel under every op that reduces by index: it picks the reducer, and the source of the
// messages. Its schema is in fastops/_ops/index/segment.py.
#include <torch/csrc/stable/library.h>

#include <string>

#include "segment/evaluator.h"
#include "segment/last_axis.h"

namespace fastops {
namespace {

Tensor reduce_messages(const Messages& messages, int64_t dim, int64_t rows,
                       const std::string& reduce, ScalarType dtype, std::optional<Tensor> base,
                       bool in_place) {
  const bool is_sum = reduce == "sum" || reduce == "mean";
  STD_TORCH_CHECK(is_sum || reduce == "max" || reduce == "min" || reduce == "logsumexp",
                  "fastops: unknown reduction ", reduce);
  STD_TORCH_CHECK(is_sum || !base, "fastops: only a sum takes a base");
  if (base) {
    messages.check_base(*base, rows, dtype);
    base = in_place ? overwritten(*base, dtype) : as_contiguous(*base);
  }
  Tensor out = in_place ? *base : messages.allocate_result(rows, dtype);
  if (out.numel() == 0) {
    return out;
  }
  const Segments segments{messages.rowptr, rows, reduce == "mean"};
  const auto destination = [&]<class Out>(Out) {
    return Destination<Out>{mutable_data<Out>(out), base ? data<Out>(*base) : nullptr,
                            is_sum && !base ? 0.0f : -0.0f, !in_place && exceeds_cache(out)};
  };

  const Operand& x = messages.operands[0];
  const bool has_cast =
      x.dtype == dtype || x.dtype == opmath_dtype(dtype) || opmath_dtype(x.dtype) == dtype;
  if (is_sum && has_cast && messages.are_stored()) {
    dispatch<Casts{.widens = true, .narrows = true}>(
        x.dtype, dtype, [&]<class In, class Out>(In, Out) {
          if (messages.inner == 1 && x.stride == 1 && messages.outer >= 4) {
            LastAxisSum<In, Out>(messages, segments, destination(Out{})).run(x.tensor.size(dim));
          } else {
            reduce_segments<StoredSlices<In>>(Sum<OpMath<In>>{}, messages, segments,
                                              destination(Out{}));
          }
        });
    return out;
  }
  dispatch(dtype, [&]<class Out>(Out) {
    using T = OpMath<Out>;
    const auto run = [&](auto reducer) {
      reduce_segments<Evaluator<T>>(reducer, messages, segments, destination(Out{}));
    };
    const Extremum<T> extremum(reduce == "min");
    if (is_sum || reduce == "logsumexp") {
      is_sum ? run(Sum<T>{}) : run(LogSumExp<T, false>{});
    } else if (x.dtype == dtype && messages.are_stored()) {
      reduce_segments<StoredSlices<Out>>(extremum, messages, segments, destination(Out{}));
    } else {
      run(extremum);
    }
  });
  return out;
}

Tensor segment_reduce(std::vector<Tensor> operands, std::vector<Tensor> indices,
                      std::string program, int64_t dim, Tensor rowptr, std::optional<Tensor> perm,
                      std::string reduce, ScalarType dtype, std::optional<Tensor> base) {
  const Messages messages(operands, indices, program, dim, rowptr, perm);
  return reduce_messages(messages, dim, rowptr.numel() - 1, reduce, dtype, base, false);
}

void segment_reduce_(std::vector<Tensor> operands, std::vector<Tensor> indices, std::string program,
                     int64_t dim, Tensor rowptr, std::optional<Tensor> perm, std::string reduce,
                     ScalarType dtype, Tensor base) {
  const Messages messages(operands, indices, program, dim, rowptr, perm);
  reduce_messages(messages, dim, rowptr.numel() - 1, reduce, dtype, base, true);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fastops, CPU, m) {
  m.impl("_segment_reduce", TORCH_BOX(&segment_reduce));
  m.impl("_segment_reduce_", TORCH_BOX(&segment_reduce_));
}

}  // namespace fastops
