// Adding a bias, and its gradient. The schemas and the checks of the arguments are in
// fastops/_ops/bias.py.
#include <torch/csrc/stable/library.h>

#include "broadcast.h"
#include "reduction.h"

namespace fastops {
namespace {

template <class T>
struct Total : PlainSum<T> {
  static constexpr bool kReduces = true;
  static constexpr bool kCancels = true;
};

template <class T, class>
using Sum = Total<T>;

Tensor bias_add(Tensor x, Tensor bias) {
  Tensor out = allocate(x.sizes(), bias.scalar_type());
  dispatch<Casts{.widens = true}>(
      x.scalar_type(), bias.scalar_type(),
      [&]<class In, class Out>(In, Out) { broadcast<In, Out, Out>(std::plus{}, out, x, bias); });
  return out;
}

Tensor bias_grad(Tensor grad, int64_t along, ScalarType dtype) {
  Tensor out = allocate_reduced(grad, along, dtype);
  if (grad.numel() == 0) {
    return torch::stable::fill_(out, 0);
  }
  return reduce<Sum, Casts{.widens = true, .narrows = true}>({grad, grad, out}, along);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fastops, CPU, m) {
  m.impl("_bias_add", TORCH_BOX(&bias_add));
  m.impl("_bias_grad", TORCH_BOX(&bias_grad));
}

}  // namespace fastops
