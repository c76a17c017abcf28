// The CPU kernels that add a bias, and that sum along an axis for its gradient. Their schemas and
// the checks of their arguments are in fastops/_ops/bias.py.
#include <torch/csrc/stable/library.h>

#include "pointwise/broadcast.h"
#include "reduce/kernel.h"

namespace fastops {
namespace {

template <class T>
struct SignedSum : Sum<T> {
  static constexpr bool kCancels = true;
};

Tensor bias_add(Tensor x, Tensor bias) {
  Tensor out = allocate(x.sizes(), bias.scalar_type());
  dispatch<Casts{.widens = true}>(
      x.scalar_type(), bias.scalar_type(),
      [&]<class In, class Out>(In, Out) { broadcast<In, Out, Out>(std::plus{}, out, x, bias); });
  return out;
}

Tensor sum(Tensor x, int64_t dim, ScalarType dtype) {
  return reduce<SignedSum>(x, dim, dtype);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fastops, CPU, m) {
  m.impl("_bias_add", TORCH_BOX(&bias_add));
  m.impl("_sum", TORCH_BOX(&sum));
}

}  // namespace fastops
