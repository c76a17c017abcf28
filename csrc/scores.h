// The loss of each lane of logits, and its gradient. fastops/_ops/losses.py has the maths.
#pragma once

#include <numeric>
#include <optional>

#include "reduction.h"
#include "simd_math.h"

namespace fastops {

struct LossOptions {
  int64_t ignore_index;
  double smoothing;
  double scale;
  std::optional<double> cap;
};

template <class S, bool kCaps>
class Scores;

// Finds each lane's peak, and the sum of exp(unit * (height - peak)).
template <class S, bool kCaps>
struct Heights : PlainSum<Math<S>> {
  using T = Math<S>;
  using V = Vec<T>;
  static constexpr bool kHasPeak = true;
  static constexpr bool kReduces = true;
  static constexpr bool kScores = true;

  FASTOPS_INLINE V height(V x) const { return kCaps ? tanh(x * slope) : x; }
  FASTOPS_INLINE V term(V x, V, V peak) const { return quick_exp(height(x) - peak, unit); }
  double rescale(double peak, double top) const { return std::exp((peak - top) * unit); }

  FASTOPS_INLINE bool ignores(int64_t first, int64_t lanes) const {
    return std::all_of(target + first, target + first + lanes,
                       [&](int64_t label) { return label == ignore_index; });
  }

  void score(int64_t first, int64_t lanes, const S* x, const T* totals) const {
    scores->score(first, lanes, x, totals);
  }

  const Scores<S, kCaps>* scores;
  T unit, slope;
  const int64_t* target;
  int64_t ignore_index;
  T* peaks;
};

template <class S, bool kCaps>
class Scores {
  using T = Math<S>;
  using V = Vec<T>;

 public:
  using Op = Heights<S, kCaps>;

  // `target`, `weight` and `table` are contiguous, the targets in range, and the weights of type T.
  Scores(const Tensor& x, const Layout& layout, const Tensor& target,
         const std::optional<Tensor>& weight, const LossOptions& options, const Tensor& table)
      : x_(static_cast<const S*>(x.const_data_ptr())),
        layout_(layout),
        weight_(weight ? static_cast<const T*>(weight->const_data_ptr()) : nullptr),
        smoothing_(options.smoothing),
        scale_(options.scale),
        spread_(smoothing_ * mean_weight()),
        losses_(static_cast<T*>(table.mutable_data_ptr())),
        weights_(losses_ + target.numel()),
        factors_(losses_ + 3 * target.numel()),
        op_{{},
            this,
            T(options.cap.value_or(options.scale)),
            T(options.scale / options.cap.value_or(1)),
            static_cast<const int64_t*>(target.const_data_ptr()),
            options.ignore_index,
            losses_ + 2 * target.numel()} {}

  Scores(const Scores&) = delete;  // `op_` points to this one

  const Op& op() const { return op_; }

  // Fills the rest of the table for at most `kBlock` lanes, which `op()` has reduced to `totals`.
  FASTOPS_CALLED void score(int64_t first, int64_t lanes, const S* x, const T* totals) const {
    const Block block{first, lanes, x, 0};
    alignas(kVectorBytes) T picked[kBlock], gaps[kBlock];
    alignas(kVectorBytes) Label labels[kBlock];
    read_labels(block, labels);
    const Strides step = layout_.x;
    for (int64_t i = 0; i < lanes; ++i) {
      picked[i] = labels[i] < 0 ? 0 : T(x[i * step.inner + labels[i] * step.axis]);
    }
    T* weights = weights_ + first;
    std::transform(labels, labels + lanes, weights, [](Label label) { return T(label >= 0); });
    for (int64_t i = 0; weight_ && i < lanes; ++i) {
      weights[i] = labels[i] < 0 ? 0 : weight_[labels[i]];
    }
    if (smoothing_ > 0) {
      mean_gaps(block, labels, gaps);
    }
    for_each_vector<T>(0, lanes, [&](int64_t i, auto span) FASTOPS_LAMBDA {
      const int64_t lane = first + i;
      const auto counts = load_labels(labels + i) >= 0;
      const V peak = load(op_.peaks + lane, span), total = load(totals + i, span);
      const V log_total = log(total);
      // Halved, the difference cannot overflow before the scale has shrunk it.
      const V gap = peak * T(0.5) - op_.height(load(picked + i, span)) * T(0.5);
      V mass = (1 - smoothing_) * load(weights + i, span);
      V loss = mass * (gap * (2 * op_.unit) + log_total);
      if (smoothing_ > 0) {
        loss += smoothing_ * op_.unit * load(gaps + i, span) + spread_ * log_total;
        mass += spread_;
      }
      store(losses_ + lane, counts ? loss : V{}, span);
      store(op_.peaks + lane, counts ? peak : V{}, span);
      store(factors_ + lane, counts ? mass / total : V{}, span);
    });
  }

  // `out` may be `x`.
  void write_gradient(const Tensor& upstream, double divisor, const Tensor& out,
                      bool around_cache) const {
    const double multiplier = scale_ / divisor, share = smoothing_ / layout_.n;
    const auto* grads = static_cast<const T*>(upstream.const_data_ptr());
    const int64_t grad_step = upstream.stride(0);
    S* result = static_cast<S*>(out.mutable_data_ptr());
    const int64_t run = layout_.is_rows() ? layout_.n : layout_.inner;
    around_cache &= run * sizeof(S) >= kShortestRunAroundCache;
    each_piece([&](const Block& block, int64_t begin, int64_t end) {
      LaneTerms terms;
      read_labels(block, terms.labels);
      const T *factors = factors_ + block.first, *weights = weights_ + block.first;
      for (int64_t i = 0, lanes = block.lanes; i < lanes; ++i) {
        const double grad = multiplier * grads[(block.first + i) * grad_step];
        terms.factors[i] = grad * factors[i];
        terms.at_target[i] = (1.0 - smoothing_) * grad * weights[i];
        terms.at_every_class[i] = grad * share;
      }
      S* to = result + block.out;
      layout_.is_rows() ? write_rows(block, terms, begin, end, to, around_cache)
                        : write_columns(block, terms, begin, end, to, around_cache);
      finish_stores_around_cache();
    });
  }

 private:
  static constexpr int64_t kBlock = Columns<Op, S, S>::kMaxLanes;  // the widest group of any walker

  using Labels = decltype(V{} < V{});
  using Label = Element<Labels>;

  // Neighbouring lanes.
  struct Block {
    int64_t first, lanes;
    const S* x;
    int64_t out;
  };

  // With room for a whole vector to be loaded at any lane.
  struct LaneTerms {
    Label labels[kBlock + kWidth<T>];
    T factors[kBlock], at_target[kBlock], at_every_class[kBlock];
  };

  // Calls `visit(block, begin, end)` on torch's threads, for each stretch of the classes.
  template <class Visit>
  void each_piece(const Visit& visit) const {
    const int64_t length = std::min(layout_.n, layout_.is_rows() ? kElementsPerThread : 64);
    const int64_t pieces = ceil_div(layout_.n, length);
    const int64_t widest = layout_.is_rows() ? ceil_div(kElementsPerThread, length) : kBlock;
    const int64_t lanes = std::min({widest, kBlock, layout_.inner});
    const int64_t per_outer = ceil_div(layout_.inner, lanes);
    const int64_t grain = ceil_div(kElementsPerThread, lanes * length);
    torch::stable::parallel_for(
        0, layout_.outer * per_outer * pieces, grain, [&](int64_t begin, int64_t end) {
          for (int64_t task = begin; task < end; ++task) {
            const int64_t outer = task / pieces / per_outer;
            const int64_t inner = task / pieces % per_outer * lanes;
            const int64_t first_class = task % pieces * length;
            const auto at = [&](const Strides& s) { return outer * s.outer + inner * s.inner; };
            visit(Block{outer * layout_.inner + inner, std::min(lanes, layout_.inner - inner),
                        x_ + at(layout_.x), at(layout_.out)},
                  first_class, std::min(first_class + length, layout_.n));
          }
        });
  }

  // An ignored lane gets -1.
  void read_labels(const Block& block, Label* labels) const {
    const int64_t *target = op_.target + block.first, ignored = op_.ignore_index;
    std::transform(target, target + block.lanes, labels,
                   [=](int64_t label) { return label == ignored ? -1 : label; });
  }

  static FASTOPS_INLINE Labels load_labels(const Label* from) {
    Labels labels;
    std::memcpy(&labels, from, sizeof labels);
    return labels;
  }

  T mean_weight() const {
    if (!weight_ || smoothing_ == 0) {
      return 1;
    }
    return std::accumulate(weight_, weight_ + layout_.n, 0.0) / layout_.n;
  }

  // The mean distance of a lane's heights below its peak, each times the weight of its class.
  void mean_gaps(const Block& block, const Label* labels, T* gaps) const {
    const T* peaks = op_.peaks + block.first;
    const Op op = op_;
    alignas(kVectorBytes) double sums[kBlock] = {};
    if (layout_.is_rows()) {
      for (int64_t lane = 0; lane < block.lanes; ++lane) {
        const S* x = block.x + lane * layout_.x.inner;
        Vec<double> sum{};
        for_each_vector<T>(0, labels[lane] < 0 ? 0 : layout_.n, [&](int64_t i, auto span) {
          const V gap = peaks[lane] - op.height(load(x + i, span));
          const auto parts =
              to_doubles(pad(weight_ ? gap * load(weight_ + i, span) : gap, span, 0));
          sum += std::accumulate(parts.begin() + 1, parts.end(), parts[0]);
        });
        sums[lane] = sum_across(sum);
      }
    } else {
      for (int64_t k = 0; k < layout_.n; ++k) {
        const S* x = block.x + k * layout_.x.axis;
        const T weight = weight_ ? weight_[k] : 1;
        for_each_vector<T>(0, block.lanes, [&](int64_t i, auto span) {
          double* sum = sums + i;
          for (const auto& part :
               to_doubles((load(peaks + i, span) - op.height(load(x + i, span))) * weight)) {
            store(sum, load(sum) + part);
            sum += kWidth<double>;
          }
        });
      }
    }
    std::transform(sums, sums + block.lanes, gaps, [&](double sum) { return sum / layout_.n; });
  }

  static FASTOPS_INLINE V gradient(const Op& op, V x, V peak, V factor, V wanted) {
    const V height = op.height(x);
    const V term = probability<S>(height - peak, op.unit);
    return kCaps ? (term * factor - wanted) * (1 - height * height) : term * factor - wanted;
  }

  void write_rows(const Block& block, const LaneTerms& terms, int64_t begin, int64_t end, S* out,
                  bool around_cache) const {
    const Op op = op_;
    const T* weight = smoothing_ > 0 ? weight_ : nullptr;
    for (int64_t lane = 0; lane < block.lanes; ++lane, out += layout_.out.inner) {
      const Label label = terms.labels[lane];
      if (label < 0) {
        std::fill(out + begin, out + end, S(0));
        continue;
      }
      const S* x = block.x + lane * layout_.x.inner;
      const V peak = splat(op.peaks[block.first + lane]), factor = splat(terms.factors[lane]);
      const V at_target = splat(terms.at_target[lane]);
      const V at_every_class = splat(smoothing_ > 0 ? terms.at_every_class[lane] : 0);
      fill(out, begin, end, around_cache, [&](int64_t i, auto span) FASTOPS_LAMBDA {
        __builtin_prefetch(x + i + 2048 / sizeof(S));
        const V share = weight ? at_every_class * load(weight + i, span) : at_every_class;
        const V wanted = positions<V>() == Label(label - i) ? share + at_target : share;
        return gradient(op, load(x + i, span), peak, factor, wanted);
      });
    }
  }

  void write_columns(const Block& block, const LaneTerms& terms, int64_t begin, int64_t end, S* out,
                     bool around_cache) const {
    const Op op = op_;
    const T* peaks = op.peaks + block.first;
    const bool smooths = smoothing_ > 0;
    const int64_t step = layout_.x.axis;
    for (int64_t k = begin; k < end; ++k) {
      const S* x = block.x + k * step;
      const T weight = weight_ ? weight_[k] : 1;
      fill(out + k * layout_.out.axis, 0, block.lanes, around_cache,
           [&](int64_t i, auto span) FASTOPS_LAMBDA {
             __builtin_prefetch(x + i + step);
             const Labels labels = load_labels(terms.labels + i);
             const V share = smooths ? load(terms.at_every_class + i, span) * weight : V{};
             const V wanted = labels == Label(k) ? share + load(terms.at_target + i, span) : share;
             const V result = gradient(op, load(x + i, span), load(peaks + i, span),
                                       load(terms.factors + i, span), wanted);
             return labels >= 0 ? result : V{};
           });
    }
  }

  const S* x_;
  Layout layout_;
  const T* weight_;
  T smoothing_, scale_, spread_;
  T *losses_, *weights_, *factors_;
  Op op_;
};

}  // namespace fastops
