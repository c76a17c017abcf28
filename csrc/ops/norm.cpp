// The CPU kernels of p-norms and normalize, forward and backward. Their schemas and the checks of
// their arguments are in fastops/_ops/norm.py.
#include <torch/csrc/stable/library.h>

#include "pointwise/broadcast.h"
#include "reduce/kernel.h"
#include "reduce/powers.h"
#include "tensor/rows.h"

namespace fastops {
namespace {

// Computes the norm again. Under an infinite p, the elements that tie share the gradient.
template <class Norm>
struct NormBackward {
  using V = typename Norm::V;
  FASTOPS_INLINE std::pair<V, V> prepare(V max, V sum, V grad) const {
    constexpr bool kSumCountsTies = std::is_same_v<Norm, InfinityNorm<Element<V>, true>>;
    return {reducer.finalize(max, sum), kSumCountsTies ? grad / sum : grad};
  }
  FASTOPS_INLINE V apply(V x, V, V norm, V grad) const { return reducer.gradient(x, norm, grad); }

  Norm reducer;
};

template <class Norm>
struct Normalize {
  using V = typename Norm::V;
  using T = Element<V>;

  // A huge row is scaled down, so that its norm fits.
  FASTOPS_INLINE std::pair<V, V> prepare(V largest, V sum, V) const {
    const V scale =
        Norm::kHasMax ? (abs(largest) > T(0x1p64) ? splat(T(0x1p-64)) : V{} + 1) : V{} + 1;
    return {scale, max(T(eps) * scale, reducer.scaled_norm(largest, sum, scale))};
  }
  FASTOPS_INLINE V apply(V x, V, V scale, V divisor) const {
    return (Norm::kHasMax ? x * scale : x) / divisor;
  }

  Norm reducer;
  double eps;
};

// The sum of x * grad, with x scaled as it is in the sum of a 1-norm.
template <class Norm>
struct ScaledDot : Norm {
  using V = typename Norm::V;
  static constexpr bool kCancels = true;

  ScaledDot(const NormOptions& options) : Norm({1, options.n, options.out_of_range}) {}
  FASTOPS_INLINE V summand(V x, V grad, V max) const { return scaled(x, max) * grad; }
  FASTOPS_INLINE auto underflows(V x, V grad) const {
    return (abs(x * grad) < Norm::kMinSummand) & (x != 0) & (grad != 0);
  }
  static FASTOPS_INLINE V scaled(V x, V max) {
    return Norm::kHasMax ? x * ScaledNorm<Element<V>>::reciprocal(max) : x;
  }
};

// Takes the norm of each row.
template <class Norm>
struct NormalizeBackward {
  using V = typename Norm::V;

  NormalizeBackward(const NormOptions& options, double eps)
      : reducer(options), p_norm(options), eps(eps) {}
  FASTOPS_INLINE std::pair<V, V> prepare(V max, V dot, V norm) const {
    return {norm, norm < eps ? V{} : dot / reducer.scaled(norm, max)};
  }
  FASTOPS_INLINE V apply(V x, V grad, V norm, V projection) const {
    return (grad - projection * p_norm.gradient(x, norm, V{} + 1)) / max(splat(eps), norm);
  }

  ScaledDot<Norm> reducer;
  Norm p_norm;
  Element<V> eps;
};

// An op on each kind of norm, as `reduce_and_map` takes it.
template <template <class> class Op, int P = 0>
struct On {
  template <class T, bool>
  using Unscaled = Op<UnscaledNorm<T, P>>;
  template <class T, bool>
  using Scaled = Op<ScaledNorm<T>>;
  template <class T, bool>
  using Infinity = Op<InfinityNorm<T, false>>;
  template <class T, bool>
  using Ties = Op<InfinityNorm<T, true>>;
};

// For a finite p. If that is one of `kUnscaled`, the quicker unscaled sum has the first try.
template <template <class> class Op, Casts kCasts, int... kUnscaled>
Tensor run_finite(const Operands& operands, double p, int64_t dim, auto... rest) {
  const auto& [x, y, out, per_row] = operands;
  RowList out_of_range;
  const NormOptions options{p, x.size(dim), &out_of_range};
  const auto scaled = [&](const Operands& chosen, int64_t axis) {
    return reduce_and_map<On<Op>::template Scaled, kCasts>(chosen, axis, options, rest...);
  };
  const auto unscaled = [&]<int P>() {
    reduce_and_map<On<Op, P>::template Unscaled, kCasts>(operands, dim, options, rest...);
    return true;
  };
  if (!((is_order(p, kUnscaled) && unscaled.template operator()<kUnscaled>()) || ...)) {
    return scaled(operands, dim);
  }
  const std::vector<int64_t>& rows = out_of_range.rows;
  if (rows.empty()) {
    return out;
  }
  // Taking a strided row reads the cache lines of its neighbours too.
  if (std::ssize(rows) * (x.stride(dim) == 1 ? 2 : 8) * options.n > x.numel()) {
    return scaled(operands, dim);
  }
  const Tensor few = take_rows(x, dim, rows);
  Operands taken{few, y.get() == x.get() ? few : take_rows(y, dim, rows),
                 allocate({std::ssize(rows), out.size(dim)}, out.scalar_type())};
  if (per_row) {
    taken.per_row = take_rows(torch::stable::reshape(*per_row, {-1, 1}), 1, rows);
  }
  put_rows(out, dim, rows, scaled(taken, 1));
  return out;
}

Tensor p_norm(Tensor x, int64_t dim, ScalarType dtype, double p) {
  Operands operands{x, x, allocate_reduced(x, dim, dtype)};
  if (x.numel() == 0) {
    return torch::stable::fill_(operands.out, 0);
  }
  return std::isinf(p)
             ? reduce_and_map<On<Finalized>::Infinity, kAllCasts>(operands, dim, NormOptions{p})
             : run_finite<Finalized, kAllCasts, 1, 2, 3, kHigherP>(operands, p, dim);
}

Tensor p_norm_backward(Tensor x, Tensor grad, Tensor norm, double p) {
  STD_TORCH_CHECK(grad.scalar_type() == norm.scalar_type(), "fastops: grad does not match norm");
  Tensor out = allocate_like(x);
  const auto run = [&]<class In, class PerRow>(In, PerRow) {
    const auto with = [&](auto reducer) {
      const auto op = [=](auto... operands)
                          FASTOPS_LAMBDA { return reducer.gradient(operands...); };
      broadcast<In, PerRow, In>(op, out, x, norm, grad);
    };
    using T = OpMath<In>;
    const NormOptions options{p};
    p == 1                  ? with(UnscaledNorm<T, 1>(options))
    : p == 2                ? with(UnscaledNorm<T, 2>(options))
    : p == 3                ? with(UnscaledNorm<T, 3>(options))
    : is_order(p, kHigherP) ? with(UnscaledNorm<T, kHigherP>(options))
    : std::isinf(p)         ? with(InfinityNorm<T, false>(options))
                            : with(ScaledNorm<T>(options));
  };
  dispatch<Casts{.widens = true}>(x.scalar_type(), norm.scalar_type(), run);
  return out;
}

Tensor p_norm_backward_recompute(Tensor x, Tensor grad, double p, int64_t dim) {
  const Operands operands{x, x, allocate_like(x), grad};
  return std::isinf(p) ? reduce_and_map<On<NormBackward>::Ties>(operands, dim, NormOptions{p})
                       : run_finite<NormBackward, Casts{}, 2>(operands, p, dim);
}

Tensor normalize(Tensor x, double p, int64_t dim, double eps) {
  const Operands operands{x, x, allocate_like(x)};
  return std::isinf(p) ? reduce_and_map<On<Normalize>::Infinity>(operands, dim, NormOptions{p}, eps)
                       : run_finite<Normalize, Casts{}, 2>(operands, p, dim, eps);
}

Tensor normalize_backward(Tensor x, Tensor grad, Tensor norm, double p, int64_t dim, double eps) {
  STD_TORCH_CHECK(std::isfinite(p), "fastops: no kernel for p = ", p);
  return run_finite<NormalizeBackward, Casts{}, 2>({x, grad, allocate_like(x), norm}, p, dim, eps);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fastops, CPU, m) {
  m.impl("_p_norm", TORCH_BOX(&p_norm));
  m.impl("_p_norm_backward", TORCH_BOX(&p_norm_backward));
  m.impl("_p_norm_backward_recompute", TORCH_BOX(&p_norm_backward_recompute));
  m.impl("_normalize", TORCH_BOX(&normalize));
  m.impl("_normalize_backward", TORCH_BOX(&normalize_backward));
}

}  // namespace fastops
