// softmax, log_softmax and logsumexp, forward and backward. The schemas and the checks of the
// arguments are in fastops/_ops/softmax.py.
#include <torch/csrc/stable/library.h>

#include <cmath>

#include "reduction.h"
#include "simd_math.h"

namespace fastops {
namespace {

// The sum of exp((x - peak) * scale). A peak of +inf makes it NaN, and so the whole lane.
template <class T, bool Quick>
struct SumOfExp : PlainSum<T> {
  using V = Vec<T>;
  static constexpr bool kHasPeak = true;

  explicit SumOfExp(double scale = 1) : scale(scale) {}

  FASTOPS_INLINE V scaled_exp(V x) const { return Quick ? quick_exp(x, scale) : exp(x * scale); }
  FASTOPS_INLINE V term(V x, V, V peak) const { return scaled_exp(x - peak); }
  double rescale(double peak, double top) const { return std::exp((peak - top) * scale); }

  T scale;
};

template <class T, class Out>
struct Softmax : SumOfExp<T, sizeof(Out) == 2> {
  using Softmax::SumOfExp::SumOfExp;
  using V = Vec<T>;
  static constexpr bool kScalesTerms = true;

  FASTOPS_INLINE V term(V x, V, V peak) const { return probability<Out>(x - peak, this->scale); }
  FASTOPS_INLINE V factor(V, V total, V) const { return 1 / total; }
  FASTOPS_INLINE V finish(V x, V y, V peak, V reciprocal) const {
    return term(x, y, peak) * reciprocal;
  }
};

template <class T, class Out>
struct LogSoftmax : SumOfExp<T, true> {
  using LogSoftmax::SumOfExp::SumOfExp;
  using V = Vec<T>;
  FASTOPS_INLINE V factor(V, V total, V) const { return log(total); }
  FASTOPS_INLINE V finish(V x, V, V peak, V log_total) const {
    // Halved, x - peak cannot overflow before a temperature above 1 has shrunk it.
    return (x * T(0.5) - peak * T(0.5)) * (2 * this->scale) - log_total;
  }
};

template <class T, class Out>
struct LogSumExp : SumOfExp<T, sizeof(Out) == 2> {
  using V = Vec<T>;
  static constexpr bool kReduces = true;

  // Here +inf has a result of its own, and only NaN may give NaN.
  FASTOPS_INLINE V term(V x, V, V peak) const {
    return this->scaled_exp(x == peak ? V{} : x - peak);
  }
  FASTOPS_INLINE V factor(V peak, V total, V) const { return peak + log(total); }
};

// The gradient of logsumexp. The usual exp(x - result) inherits the rounding of a large result.
template <class T, class Out>
struct WeightedSoftmax : SumOfExp<T, sizeof(Out) == 2> {
  using V = Vec<T>;
  FASTOPS_INLINE V term(V x, V, V peak) const {
    return this->scaled_exp(x == peak ? V{} : x - peak);
  }
  FASTOPS_INLINE V factor(V, V total, V weight) const { return weight / total; }
  FASTOPS_INLINE V finish(V x, V, V peak, V factor) const {
    return probability<Out>(x - peak, 1) * factor;
  }
};

template <class T, class Out>
struct SoftmaxBackward : PlainSum<T> {
  using V = Vec<T>;
  static constexpr bool kCancels = true;

  explicit SoftmaxBackward(double scale) : scale(scale) {}
  FASTOPS_INLINE V term(V grad, V output, V) const { return grad * output; }
  FASTOPS_INLINE V finish(V grad, V output, V, V total) const {
    return (grad - total) * output * scale;
  }

  T scale;
};

template <class T, class Out>
struct LogSoftmaxBackward : PlainSum<T> {
  using V = Vec<T>;

  explicit LogSoftmaxBackward(double scale) : scale(scale) {}
  FASTOPS_INLINE V finish(V grad, V output, V, V total) const {
    // A log-probability is far from where this overflows.
    return (grad - probability<Out>(cap_exponent<Underflow::kGradual>(output), 1) * total) * scale;
  }

  T scale;
};

template <template <class, class> class Op>
Tensor forward(Tensor x, int64_t dim, ScalarType dtype, double temperature) {
  Tensor out = allocate(x.sizes(), dtype);
  const bool widens = dtype == ScalarType::Float && is_16_bit(x.scalar_type());
  if (x.scalar_type() != dtype && !widens) {
    x = torch::stable::copy_(out, x);
  }
  return reduce<Op, Casts{.widens = true}>({x, x, out}, dim, 1 / temperature);
}

template <template <class, class> class Op>
Tensor backward(Tensor grad, Tensor output, int64_t dim, ScalarType dtype, double temperature) {
  return reduce<Op, Casts{.narrows = true}>({grad, output, allocate(grad.sizes(), dtype)}, dim,
                                            1 / temperature);
}

Tensor logsumexp(Tensor x, int64_t dim, ScalarType dtype) {
  Tensor out = allocate_reduced(x, dim, dtype);
  if (x.numel() == 0) {
    return torch::stable::fill_(out, -INFINITY);
  }
  return reduce<LogSumExp, Casts{.widens = true, .narrows = true}>({x, x, out}, dim);
}

Tensor weighted_softmax(Tensor x, Tensor weight, int64_t dim) {
  return reduce<WeightedSoftmax, Casts{}>({x, x, allocate_like(x), weight}, dim);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fastops, CPU, m) {
  m.impl("_softmax", TORCH_BOX(&forward<Softmax>));
  m.impl("_log_softmax", TORCH_BOX(&forward<LogSoftmax>));
  m.impl("_softmax_backward", TORCH_BOX(&backward<SoftmaxBackward>));
  m.impl("_log_softmax_backward", TORCH_BOX(&backward<LogSoftmaxBackward>));
  m.impl("_logsumexp", TORCH_BOX(&logsumexp));
  m.impl("_weighted_softmax", TORCH_BOX(&weighted_softmax));
}

}  // namespace fastops
