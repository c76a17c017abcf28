// normalize, forward and backward. The schemas and the checks of the arguments are in
// fastops/_ops/norm.py.
#include <torch/csrc/stable/library.h>

#include "norm_ops.h"

namespace fastops {
namespace {

Tensor normalize(Tensor x, double p, int64_t dim, double eps) {
  const Operands operands{x, x, allocate_like(x)};
  return std::isinf(p) ? reduce_extreme<Normalize, Casts{}>(operands, p, dim, eps)
                       : reduce_powers<Normalize, Casts{}, 2>(operands, p, dim, eps);
}

Tensor normalize_backward(Tensor x, Tensor grad, Tensor norm, double p, int64_t dim, double eps) {
  STD_TORCH_CHECK(std::isfinite(p), "fastops: no kernel for p = ", p);
  const Operands operands{x, grad, allocate_like(x), norm};
  return reduce_powers<NormalizeBackward, Casts{}, 2>(operands, p, dim, eps);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fastops, CPU, m) {
  m.impl("_normalize", TORCH_BOX(&normalize));
  m.impl("_normalize_backward", TORCH_BOX(&normalize_backward));
}

}  // namespace fastops
