// Cross entropy. The schemas and the checks of the arguments are in fastops/_ops/losses.py.
#include <torch/csrc/stable/library.h>

#include <limits>
#include <stdexcept>
#include <string>

#include "scores.h"

namespace fastops {
namespace {

using Weight = std::optional<Tensor>;

ScalarType math_dtype(const Tensor& x) {
  return is_16_bit(x.scalar_type()) ? ScalarType::Float : x.scalar_type();
}

// Leaves both as `Scores` takes them.
void prepare(const Tensor& x, int64_t dim, Tensor& target, Weight& weight) {
  const int64_t classes = x.size(dim);
  STD_TORCH_CHECK(target.scalar_type() == ScalarType::Long &&
                      target.numel() * classes == x.numel() &&
                      (!weight || weight->numel() == classes),
                  "fastops: the targets or the class weights do not match the logits");
  STD_TORCH_CHECK(classes <= std::numeric_limits<int32_t>::max(), "fastops: over 2^31 classes");
  target = as_contiguous(target);
  if (weight) {
    Tensor wide = allocate(weight->sizes(), math_dtype(x));
    weight = torch::stable::copy_(wide, *weight);
  }
}

void check_targets(const Tensor& target, int64_t classes, int64_t ignore_index) {
  const auto* labels = static_cast<const int64_t*>(target.const_data_ptr());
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

void check_upstream(const Tensor& upstream, const Tensor& table) {
  STD_TORCH_CHECK(upstream.dim() == 1 && 4 * upstream.numel() == table.numel() &&
                      upstream.scalar_type() == table.scalar_type(),
                  "fastops: the upstream gradient does not match the losses");
}

double read_number(const Tensor& number) {
  const bool is_double = number.scalar_type() == ScalarType::Double;
  STD_TORCH_CHECK(number.numel() == 1 && (is_double || number.scalar_type() == ScalarType::Float),
                  "fastops: a divisor, scale or cap must be one float32 or float64");
  const void* data = number.const_data_ptr();
  return is_double ? *static_cast<const double*>(data) : *static_cast<const float*>(data);
}

template <class Run>
void dispatch_logits(const Tensor& x, Run run) {
  dispatch<Casts{}>(x.scalar_type(), x.scalar_type(), [&]<class S>(S, S) { run(S{}); });
}

template <bool kCaps>
Tensor make_table(Tensor x, int64_t dim, Tensor target, Weight weight, const LossOptions& options) {
  prepare(x, dim, target, weight);
  check_targets(target, x.size(dim), options.ignore_index);
  Tensor table = allocate({4, target.numel()}, math_dtype(x));
  if (x.numel() == 0) {
    return torch::stable::zero_(table);
  }
  if (x.size(dim) == 1) {
    x = as_contiguous(x);  // or `fold` might keep its copy where the totals go
  }
  Operands operands{x, x, allocate_reduced(x, dim, math_dtype(x))};
  const Layout layout = fold(operands, dim);
  dispatch_logits(x, [&]<class S>(S) {
    const Scores<S, kCaps> scores(operands.x, layout, target, weight, options, table);
    if constexpr (kCaps) {
      Reduction<Rows, Heights<S, true>, S, Math<S>>(scores.op(), layout, operands).run();
    } else {
      reduce_folded<S, Math<S>>(scores.op(), layout, operands);
    }
  });
  return table;
}

template <bool kCaps>
Tensor write_gradient(Operands operands, int64_t dim, Tensor target, Weight weight,
                      const LossOptions& options, const Tensor& table, const Tensor& upstream,
                      double divisor) {
  prepare(operands.x, dim, target, weight);
  check_upstream(upstream, table);
  if (operands.x.numel() > 0) {
    const Layout layout = fold(operands, dim);
    const bool is_in_place = operands.x.const_data_ptr() == operands.out.const_data_ptr();
    dispatch_logits(operands.x, [&]<class S>(S) {
      Scores<S, kCaps>(operands.x, layout, target, weight, options, table)
          .write_gradient(upstream, divisor, operands.out,
                          !is_in_place && outgrows_cache(operands.out));
    });
  }
  return operands.out;
}

Tensor score(Tensor x, int64_t dim, Tensor target, Weight weight, int64_t ignore_index,
             double smoothing, double scale) {
  return make_table<false>(x, dim, target, weight, {ignore_index, smoothing, scale, {}});
}

Tensor score_backward(Tensor x, int64_t dim, Tensor target, Weight weight, int64_t ignore_index,
                      double smoothing, double scale, Tensor table, Tensor upstream,
                      std::optional<Tensor> divisor) {
  STD_TORCH_CHECK(table.numel() == 4 * target.numel() && table.scalar_type() == math_dtype(x),
                  "fastops: the table does not match the logits");
  return write_gradient<false>({x, x, allocate_like(x)}, dim, target, weight,
                               {ignore_index, smoothing, scale, {}}, as_contiguous(table), upstream,
                               divisor ? read_number(*divisor) : 1);
}

Tensor score_rows_(Tensor x, Tensor target, Weight weight, int64_t ignore_index, double smoothing,
                   double scale, std::optional<double> cap, std::optional<Tensor> scale_and_cap,
                   std::optional<Tensor> upstream) {
  STD_TORCH_CHECK(x.dim() == 2 && x.stride(1) == 1, "fastops: the logits must be rows");
  if (scale_and_cap) {
    STD_TORCH_CHECK(scale_and_cap->numel() == 2, "fastops: scale_and_cap must hold two numbers");
    scale = read_number(torch::stable::select(*scale_and_cap, 0, 0));
    cap = read_number(torch::stable::select(*scale_and_cap, 0, 1));
  }
  const LossOptions options{ignore_index, smoothing, scale, cap};
  Tensor table = (cap ? make_table<true> : make_table<false>)(x, 1, target, weight, options);
  if (upstream) {
    const auto write = cap ? write_gradient<true> : write_gradient<false>;
    write({x, x, x}, 1, target, weight, options, table, *upstream, 1);
  }
  return table;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fastops, CPU, m) {
  m.impl("_score", TORCH_BOX(&score));
  m.impl("_score_backward", TORCH_BOX(&score_backward));
  m.impl("_score_rows_", TORCH_BOX(&score_rows_));
}

}  // namespace fastops
