// The CPU kernels of softmax, log_softmax and logsumexp, forward and backward. Their schemas and
// the checks of their arguments are in fastops/_ops/softmax.py.
#include <torch/csrc/stable/library.h>

#include "reduce/kernel.h"

namespace fastops {
namespace {

// Its summands are the probabilities before they are normalized, subnormal ones included.
template <class T, bool kQuick>
struct SumProbabilities : SumExp<T, kQuick> {
  using SumExp<T, kQuick>::SumExp;
  using V = Vec<T>;
  static constexpr bool kKeepsSummands = true;

  FASTOPS_INLINE V summand(V x, V, V max) const {
    return probability<kQuick>(x - max, this->scale);
  }
};

template <class T, bool k16Bit>
struct Softmax {
  using V = Vec<T>;
  FASTOPS_INLINE std::pair<V, V> prepare(V max, V sum, V) const { return {max, 1 / sum}; }
  FASTOPS_INLINE V apply(V x, V y, V max, V reciprocal) const {
    return reducer.summand(x, y, max) * reciprocal;
  }

  SumProbabilities<T, k16Bit> reducer;
};

template <class T>
struct LogSoftmax {
  using V = Vec<T>;
  FASTOPS_INLINE std::pair<V, V> prepare(V max, V sum, V) const { return {max, log(sum)}; }
  FASTOPS_INLINE V apply(V x, V, V max, V log_sum) const {
    // Halved, x - max cannot overflow before a temperature above 1 has shrunk it.
    return (x * T(0.5) - max * T(0.5)) * (2 * reducer.scale) - log_sum;
  }

  SumExp<T, true> reducer;  // the logarithm hides the error of the quick exponential
};

template <class T, bool>
using LogSoftmaxOp = LogSoftmax<T>;

template <class T, bool k16Bit>
using LogSumExpOp = Finalized<LogSumExp<T, k16Bit>>;

// The usual exp(x - result) would inherit the rounding of a large result.
template <class T, bool k16Bit>
struct LogSumExpBackward {
  using V = Vec<T>;
  FASTOPS_INLINE std::pair<V, V> prepare(V max, V sum, V grad) const { return {max, grad / sum}; }
  FASTOPS_INLINE V apply(V x, V, V max, V factor) const {
    return probability<k16Bit>(x - max, 1) * factor;
  }

  LogSumExp<T, k16Bit> reducer;
};

template <class T>
struct Dot : Sum<T> {
  using V = Vec<T>;
  static constexpr bool kCancels = true;
  FASTOPS_INLINE V summand(V x, V y, V) const { return x * y; }
};

template <class T, bool>
struct SoftmaxBackward {
  using V = Vec<T>;
  FASTOPS_INLINE std::pair<V, V> prepare(V, V dot, V) const { return {V{}, dot}; }
  FASTOPS_INLINE V apply(V grad, V output, V, V dot) const {
    return (grad - dot) * output * T(scale);
  }

  double scale;
  Dot<T> reducer = {};
};

template <class T, bool k16Bit>
struct LogSoftmaxBackward {
  using V = Vec<T>;
  FASTOPS_INLINE std::pair<V, V> prepare(V, V sum, V) const { return {V{}, sum}; }
  FASTOPS_INLINE V apply(V grad, V output, V, V sum) const {
    // A log-probability is far from where this overflows.
    const V probs = probability<k16Bit>(cap_exponent<Underflow::kGradual>(output), 1);
    return (grad - probs * sum) * T(scale);
  }

  double scale;
  Sum<T> reducer = {};
};

template <template <class, bool> class Op>
struct Forward {
  static Tensor into(Tensor out, Tensor x, int64_t dim, double temperature) {
    if (out.scalar_type() != x.scalar_type() &&
        out.scalar_type() != opmath_dtype(x.scalar_type())) {
      x = torch::stable::copy_(out, x);
    }
    return reduce_and_map<Op, Casts{.widens = true}>({x, x, out}, dim, 1 / temperature);
  }
  static Tensor run(Tensor x, int64_t dim, ScalarType dtype, double temperature) {
    return into(allocate(x.sizes(), dtype), x, dim, temperature);
  }
  static void in_place(Tensor x, int64_t dim, ScalarType dtype, double temperature) {
    into(overwritten(x, dtype), x, dim, temperature);
  }
};

template <template <class, bool> class Op>
struct Backward {
  static Tensor into(Tensor out, Tensor grad, Tensor output, int64_t dim, double temperature) {
    return reduce_and_map<Op, Casts{.narrows = true}>({grad, output, out}, dim, 1 / temperature);
  }
  static Tensor run(Tensor grad, Tensor output, int64_t dim, ScalarType dtype, double temperature) {
    return into(allocate(grad.sizes(), dtype), grad, output, dim, temperature);
  }
  static void in_place(Tensor grad, Tensor output, int64_t dim, ScalarType dtype,
                       double temperature) {
    into(overwritten(grad, dtype), grad, as_contiguous(output), dim, temperature);
  }
};

Tensor logsumexp(Tensor x, int64_t dim, ScalarType dtype) {
  return reduce_and_map<LogSumExpOp, kAllCasts>({x, x, allocate_reduced(x, dim, dtype)}, dim);
}

Tensor logsumexp_backward(Tensor x, Tensor grad, int64_t dim) {
  return reduce_and_map<LogSumExpBackward>({x, x, allocate_like(x), grad}, dim);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fastops, CPU, m) {
  m.impl("_softmax", TORCH_BOX(&Forward<Softmax>::run));
  m.impl("_softmax_", TORCH_BOX(&Forward<Softmax>::in_place));
  m.impl("_log_softmax", TORCH_BOX(&Forward<LogSoftmaxOp>::run));
  m.impl("_log_softmax_", TORCH_BOX(&Forward<LogSoftmaxOp>::in_place));
  m.impl("_softmax_backward", TORCH_BOX(&Backward<SoftmaxBackward>::run));
  m.impl("_softmax_backward_", TORCH_BOX(&Backward<SoftmaxBackward>::in_place));
  m.impl("_log_softmax_backward", TORCH_BOX(&Backward<LogSoftmaxBackward>::run));
  m.impl("_log_softmax_backward_", TORCH_BOX(&Backward<LogSoftmaxBackward>::in_place));
  m.impl("_logsumexp", TORCH_BOX(&logsumexp));
  m.impl("_logsumexp_backward", TORCH_BOX(&logsumexp_backward));
}

}  // namespace fastops
