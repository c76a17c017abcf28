// p-norms, forward and backward. The schemas and the checks of the arguments are in
// fastops/_ops/norm.py.
#include <torch/csrc/stable/library.h>

#include "broadcast.h"
#include "norm_ops.h"

namespace fastops {
namespace {

Tensor p_norm(Tensor x, double p, int64_t dim, ScalarType dtype) {
  if (is_16_bit(dtype) && x.scalar_type() == ScalarType::Float) {
    // Only the last and smallest of several steps narrows, which is not worth a kernel.
    return torch::stable::to(p_norm(x, p, dim, ScalarType::Float), dtype);
  }
  constexpr Casts kCasts{.widens = true};
  Operands operands{x, x, allocate_reduced(x, dim, dtype)};
  if (x.numel() == 0) {
    return torch::stable::fill_(operands.out, 0);
  }
  return std::isinf(p) ? reduce_extreme<Norm, kCasts>(operands, p, dim)
                       : reduce_powers<Norm, kCasts, 1, 2, 3>(operands, p, dim);
}

Tensor p_norm_backward(Tensor x, Tensor grad, Tensor norm, double p) {
  STD_TORCH_CHECK(grad.scalar_type() == norm.scalar_type(), "fastops: grad does not match norm");
  Tensor out = allocate_like(x);
  const auto run = [&]<class In, class Side>(In, Side) {
    const auto with = [&](auto powers) {
      const auto slope = [=](auto... operands) FASTOPS_LAMBDA { return powers.slope(operands...); };
      broadcast<In, Side, In>(slope, out, x, norm, grad);
    };
    using T = Math<In>;
    p == 1          ? with(SmallPowers<T, 1>({p}))
    : p == 2        ? with(SmallPowers<T, 2>({p}))
    : p == 3        ? with(SmallPowers<T, 3>({p}))
    : std::isinf(p) ? with(ExtremePowers<T, false>({p}))
                    : with(AnyPowers<T>({p}));
  };
  dispatch<Casts{.widens = true}>(x.scalar_type(), norm.scalar_type(), run);
  return out;
}

Tensor p_norm_backward_afresh(Tensor x, Tensor grad, double p, int64_t dim) {
  const Operands operands{x, x, allocate_like(x), grad};
  return std::isinf(p) ? reduce_extreme<NormBackward, Casts{}>(operands, p, dim)
                       : reduce_powers<NormBackward, Casts{}, 2>(operands, p, dim);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fastops, CPU, m) {
  m.impl("_p_norm", TORCH_BOX(&p_norm));
  m.impl("_p_norm_backward", TORCH_BOX(&p_norm_backward));
  m.impl("_p_norm_backward_afresh", TORCH_BOX(&p_norm_backward_afresh));
}

}  // namespace fastops
