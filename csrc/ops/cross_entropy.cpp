// The CPU kernels of cross entropy, and their checks of what they read. Their schemas are in
// fastops/_ops/loss/dense.py.
#include <torch/csrc/stable/library.h>

#include <limits>
#include <stdexcept>
#include <string>
#include <tuple>

#include "ops/cross_entropy_gradient.h"

namespace fastops {
namespace {

using Weight = std::optional<Tensor>;
using LossesAndStats = std::tuple<Tensor, Tensor>;

// Leaves both as `LossRows` takes them.
void prepare(const Tensor& x, int64_t dim, Tensor& target, Weight& weight) {
  const int64_t classes = x.size(dim);
  STD_TORCH_CHECK(target.scalar_type() == ScalarType::Long &&
                      target.numel() * classes == x.numel() &&
                      (!weight || weight->numel() == classes),
                  "fastops: the targets or the class weights do not match the logits");
  STD_TORCH_CHECK(classes <= std::numeric_limits<int32_t>::max(), "fastops: over 2^31 classes");
  target = as_contiguous(target);
  if (weight) {
    weight = as_contiguous(*weight, opmath_dtype(x.scalar_type()));
  }
}

void check_targets(const Tensor& target, int64_t classes, int64_t ignore_index) {
  const auto* labels = data<int64_t>(target);
  const auto* end = labels + target.numel();
  const auto is_bad = [&](int64_t label) {
    return (uint64_t(label) >= uint64_t(classes)) & (label != ignore_index);
  };
  if (std::count_if(labels, end, is_bad) > 0) {  // a count is vectorised, and a search is not
    const int64_t* bad = std::find_if(labels, end, is_bad);
    throw std::out_of_range("fastops: target " + std::to_string(*bad) + " is out of range for " +
                            std::to_string(classes) + " classes");
  }
}

void check_grad_output(const Tensor& grad_output, const Tensor& stats) {
  STD_TORCH_CHECK(grad_output.dim() == 1 && 2 * grad_output.numel() == stats.numel() &&
                      grad_output.scalar_type() == stats.scalar_type(),
                  "fastops: grad_output does not match the losses");
}

double read_number(const Tensor& number) {
  const bool is_double = number.scalar_type() == ScalarType::Double;
  STD_TORCH_CHECK(number.numel() == 1 && (is_double || number.scalar_type() == ScalarType::Float),
                  "fastops: a divisor must be one float32 or float64");
  return is_double ? *data<double>(number) : *data<float>(number);
}

LossesAndStats cross_entropy_stats(Tensor x, int64_t dim, Tensor target, Weight weight,
                                   int64_t ignore_index, double smoothing, double scale) {
  const LossOptions options{ignore_index, smoothing, scale};
  prepare(x, dim, target, weight);
  check_targets(target, x.size(dim), options.ignore_index);
  Tensor losses = allocate({2, target.numel()}, opmath_dtype(x.scalar_type()));
  Tensor stats = allocate_like(losses);
  if (x.numel() == 0) {
    return {torch::stable::zero_(losses), torch::stable::zero_(stats)};
  }
  if (x.size(dim) == 1) {
    x = as_contiguous(x);  // or `fold` might keep its copy where the sums go
  }
  Operands operands{x, x, allocate_reduced(x, dim, opmath_dtype(x.scalar_type()))};
  const Layout layout = fold(operands, dim);
  dispatch(x.scalar_type(), [&]<class S>(S) {
    const LossRows rows(target, weight, options, stats, mutable_data<OpMath<S>>(losses));
    LossStatsKernel<S>(rows, options, layout, operands).run(operands);
  });
  return {losses, stats};
}

void write_gradient(Operands operands, int64_t dim, Tensor target, Weight weight,
                    const LossOptions& options, const Tensor& stats, const Tensor& grad_output,
                    double divisor) {
  prepare(operands.x, dim, target, weight);
  check_grad_output(grad_output, stats);
  if (weight) {  // which they index
    check_targets(target, operands.x.size(dim), options.ignore_index);
  }
  if (operands.x.numel() > 0) {
    const Layout layout = fold(operands, dim);
    dispatch(operands.x.scalar_type(), [&]<class S>(S) {
      LossGradient<S>({target, weight, options, stats}, options, layout, operands)
          .run(grad_output, divisor);
    });
  }
}

template <bool kInPlace>
std::conditional_t<kInPlace, void, Tensor> cross_entropy_backward(
    Tensor x, int64_t dim, Tensor target, Weight weight, int64_t ignore_index, double smoothing,
    double scale, Tensor stats, Tensor grad_output, std::optional<Tensor> divisor) {
  STD_TORCH_CHECK(
      stats.numel() == 2 * target.numel() && stats.scalar_type() == opmath_dtype(x.scalar_type()),
      "fastops: the statistics do not match the logits");
  const Tensor out = kInPlace ? overwritten(x, x.scalar_type()) : allocate_like(x);
  write_gradient({x, x, out}, dim, target, weight, {ignore_index, smoothing, scale},
                 as_contiguous(stats), grad_output, divisor ? read_number(*divisor) : 1);
  if constexpr (!kInPlace) {
    return out;
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fastops, CPU, m) {
  m.impl("_cross_entropy_stats", TORCH_BOX(&cross_entropy_stats));
  m.impl("_cross_entropy_backward", TORCH_BOX(&cross_entropy_backward<false>));
  m.impl("_cross_entropy_backward_", TORCH_BOX(&cross_entropy_backward<true>));
}

}  // namespace fastops
