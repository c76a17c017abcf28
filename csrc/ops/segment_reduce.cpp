// The CPU kernel under every op that adds by index: it checks its arguments, puts the entries in
// CSR order, and picks the reducer. Its schema is in fastops/_ops/index/segment.py.
#include <torch/csrc/stable/library.h>

#include <atomic>
#include <string>

#include "segment/csr.h"
#include "segment/last_axis.h"
#include "tensor/indices.h"

namespace fastops {
namespace {

std::optional<SliceLayout> try_slice(const Tensor& x, int64_t dim) {
  const auto sizes = x.sizes(), strides = x.strides();
  SliceLayout layout{.stride = strides[dim]};
  for (int64_t axis = std::ssize(sizes) - 1; axis >= 0; --axis) {
    if (axis == dim || sizes[axis] == 1) {
      continue;
    }
    if (axis < dim && layout.outer == 1) {
      layout.outer_stride = strides[axis];
    }
    int64_t& size = axis < dim ? layout.outer : layout.inner;
    if (x.numel() && strides[axis] != size * (axis < dim ? layout.outer_stride : 1)) {
      return std::nullopt;
    }
    size *= sizes[axis];
  }
  return layout;
}

// `source[perm]`, checked.
Tensor sorted_sources(const Indices& sources, const int64_t* perm, int64_t count) {
  Tensor sorted = allocate({count}, ScalarType::Long);
  auto* slices = mutable_data<int64_t>(sorted);
  std::atomic<bool> has_bad_index = false;
  parallel_for(0, count, kGrainSize, [&, slices, perm](int64_t first, int64_t last) {
    const Indices local = sources;
    for (int64_t k = first; k < last; ++k) {
      if ((slices[k] = local[perm[k]]) < 0) {
        has_bad_index = true;
      }
    }
  });
  if (has_bad_index) {
    sources.check();
  }
  return sorted;
}

// `weight[perm]`, as T.
template <class T>
Tensor sorted_weights(const Tensor& weight, const int64_t* perm, int64_t count) {
  const int64_t heads = weight.size(1), stride = weight.stride(0), head_stride = weight.stride(1);
  Tensor sorted = allocate({count, heads}, CppTypeToScalarType<T>());
  T* to = mutable_data<T>(sorted);
  dispatch(weight.scalar_type(), [&]<class S>(S) {
    const S* from = data<S>(weight);
    parallel_for(0, count, kGrainSize, [=](int64_t first, int64_t last) {
      for (int64_t k = first; k < last; ++k) {
        for (int64_t head = 0; head < heads; ++head) {
          to[k * heads + head] =
              static_cast<OpMath<S>>(from[perm[k] * stride + head * head_stride]);
        }
      }
    });
  });
  return sorted;
}

Tensor segment_reduce(Tensor x, int64_t dim, Tensor rowptr, Tensor perm, std::string reduce,
                      ScalarType dtype, std::optional<Tensor> source, bool wraps,
                      std::optional<Tensor> weight, std::optional<Tensor> base) {
  STD_TORCH_CHECK(dim >= 0 && dim < x.dim(), "fastops: bad dim ", dim);
  const bool is_sum = reduce == "sum" || reduce == "mean";
  STD_TORCH_CHECK(is_sum || reduce == "max" || reduce == "min" || reduce == "logsumexp",
                  "fastops: unknown reduction ", reduce);
  STD_TORCH_CHECK(is_sum || (!base && dtype == x.scalar_type()),
                  "fastops: only a sum takes a base or another dtype");
  check_csr(rowptr, perm);
  const int64_t n = x.size(dim);
  STD_TORCH_CHECK(perm.numel() == (source ? source->numel() : n) &&
                      (!weight || (weight->dim() == 2 && weight->size(0) == perm.numel())),
                  "fastops: the segments do not match the input");
  const Segments segments{data<int64_t>(rowptr), rowptr.numel() - 1, reduce == "mean"};
  const int64_t count = segments.rowptr[segments.rows];
  const Tensor slices =
      source ? sorted_sources(Indices(*source, n, wraps), data<int64_t>(perm), count) : perm;

  std::vector<int64_t> sizes = x.sizes().vec();
  sizes[dim] = segments.rows;
  Tensor out = allocate(sizes, dtype);
  if (out.numel() == 0) {
    return out;
  }
  if (base) {
    STD_TORCH_CHECK(base->sizes().equals(out.sizes()) && base->scalar_type() == dtype,
                    "fastops: the base does not match the result");
    base = as_contiguous(*base);
  }
  if (!try_slice(x, dim)) {
    x = as_contiguous(x);
  }
  const SliceLayout layout = try_slice(x, dim).value();
  const int64_t heads = weight ? weight->size(1) : 1;
  STD_TORCH_CHECK(heads > 0 && layout.inner % heads == 0, "fastops: a slice of ", layout.inner,
                  " elements cannot have ", heads, " heads");

  const auto run = [&]<class In, class Out>(In, Out) {
    using T = OpMath<In>;
    const Tensor weights = weight ? sorted_weights<T>(*weight, data<int64_t>(perm), count) : perm;
    const Entries<T> entries{count, data<int64_t>(slices), weight ? data<T>(weights) : nullptr,
                             heads, layout.inner / heads};
    const Destination<Out> to{mutable_data<Out>(out), base ? data<Out>(*base) : nullptr,
                              is_sum && !base ? T(0) : -T(0), exceeds_cache(out)};
    const auto run_with = [&]<class Reducer>(Reducer reducer) {
      SegmentDriver<Reducer, In, Out>(reducer, data<In>(x), layout, segments, entries, to).run();
    };
    if (is_sum && layout.inner == 1 && layout.stride == 1 && layout.outer >= 4) {
      LastAxisSum<In, Out>(data<In>(x), layout, segments, entries, to).run(n);
    } else if (is_sum) {
      run_with(Sum<T>{});
    } else if constexpr (std::is_same_v<In, Out>) {
      reduce == "logsumexp" ? run_with(LogSumExp<T, false>{})
                            : run_with(Extremum<T>(reduce == "min"));
    }
  };
  dispatch<Casts{.widens = true, .narrows = true}>(x.scalar_type(), dtype, run);
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fastops, CPU, m) {
  m.impl("_segment_reduce", TORCH_BOX(&segment_reduce));
}

}  // namespace fastops
