// The forward of cross entropy: it reduces each row of logits to the two pairs of numbers that
// fastops/_ops/loss/dense.py defines. The dense driver finds the max and the sum of exponentials,
// and the rest is made of them while the tile is still in cache.
#pragma once

#include <numeric>
#include <optional>

#include "reduce/kernel.h"

namespace fastops {

struct LossOptions {
  int64_t ignore_index;
  double smoothing;
  double scale;
};

// What the forward and the backward share. The tensors are contiguous, and `weight` holds T.
// Only the forward has `losses`.
template <class T>
struct LossRows {
  using Labels = decltype(Vec<T>{} < Vec<T>{});
  using Label = Element<Labels>;

  LossRows(const Tensor& target, const std::optional<Tensor>& weight, const LossOptions& options,
           const Tensor& stats, T* losses = nullptr)
      : target(data<int64_t>(target)),
        ignore_index(options.ignore_index),
        class_weight(weight ? data<T>(*weight) : nullptr),
        smoothing(options.smoothing),
        loss(losses),
        target_weight(losses ? losses + target.numel() : nullptr),
        max(mutable_data<T>(stats)),
        prob_scale(max + target.numel()) {}

  T weight_of(Label label) const { return label < 0 ? 0 : class_weight ? class_weight[label] : 1; }

  // As integers of the width of T. An ignored row gets -1.
  void read_labels(int64_t first, int64_t rows, Label* labels) const {
    std::transform(
        target + first, target + first + rows, labels,
        [ignored = ignore_index](int64_t label) { return label == ignored ? -1 : label; });
  }

  static FASTOPS_INLINE Labels load_labels(const Label* from) {
    Labels labels;
    std::memcpy(&labels, from, sizeof labels);
    return labels;
  }

  const int64_t* target;
  int64_t ignore_index;
  const T* class_weight;
  T smoothing;
  T *loss, *target_weight, *max, *prob_scale;
};

template <class S>
class LossStatsKernel : public OpKernel<Finalized<SumExp<OpMath<S>, true>>, S, NoOutput> {
  using T = OpMath<S>;
  using V = Vec<T>;
  using Op = Finalized<SumExp<T, true>>;
  using Base = OpKernel<Op, S, NoOutput>;
  using Label = typename LossRows<T>::Label;

 public:
  // The targets must be in range.
  LossStatsKernel(const LossRows<T>& rows, const LossOptions& options, const Layout& layout,
                  const Operands& operands)
      : Base(Op(options.scale), layout, operands), rows_(rows), smoothed_weight_(rows.smoothing) {
    if (rows.class_weight && rows.smoothing > 0) {
      smoothed_weight_ *=
          T(std::accumulate(rows.class_weight, rows.class_weight + layout.n, 0.0) / layout.n);
    }
  }

  // A tile whose rows are all ignored is not read.
  void update(const Tile<T>& tile, int64_t begin, int64_t end, RowStats<T>& stats) const override {
    const int64_t* labels = rows_.target + tile.first_row;
    if (std::all_of(labels, labels + tile.rows,
                    [&](int64_t label) { return label == rows_.ignore_index; })) {
      std::fill_n(stats.max, tile.rows, 0);
      std::fill_n(stats.sum, tile.rows, 1);
    } else {
      Base::update(tile, begin, end, stats);
    }
  }

  void finalize(const Tile<T>& tile, RowStats<T>& stats) const override {
    Base::finalize(tile, stats);
    write_stats(tile, stats.prepared[0], tile.results);
  }

  void update_and_finalize(const Tile<T>& tile, RowStats<T>& stats) const override {
    Base::update_and_finalize(tile, stats);
    write_stats(tile, stats.prepared[0], tile.results);
  }

 private:
  FASTOPS_NOINLINE void write_stats(const Tile<T> tile, const T* maxes, const T* sums) const {
    const LossRows<T> r = rows_;
    const auto reducer = this->op_.reducer;
    const Strides strides = this->plan_.layout.x;
    const S* x = static_cast<const S*>(tile.x);
    alignas(kVectorBytes) T target_logits[kMaxTileRows], gaps[kMaxTileRows];
    alignas(kVectorBytes) Label labels[kMaxTileRows];
    r.read_labels(tile.first_row, tile.rows, labels);
    for (int64_t i = 0; i < tile.rows; ++i) {
      target_logits[i] = labels[i] < 0 ? 0 : T(x[i * strides.inner + labels[i] * strides.axis]);
    }
    T* weights = r.target_weight + tile.first_row;
    std::transform(labels, labels + tile.rows, weights, [](Label label) { return T(label >= 0); });
    for (int64_t i = 0; r.class_weight && i < tile.rows; ++i) {
      weights[i] = r.weight_of(labels[i]);
    }
    if (r.smoothing > 0) {
      mean_gaps(tile, labels, maxes, gaps);
    }
    for_each_vector<T>(0, tile.rows, [&](int64_t i, auto span) FASTOPS_LAMBDA {
      const int64_t row = tile.first_row + i;
      const auto is_labelled = r.load_labels(labels + i) >= 0;
      const V max = load(maxes + i, span), sum = load(sums + i, span);
      const V log_sum = log(sum);
      // Halved, the difference cannot overflow before the scale has shrunk it.
      const V gap = max * T(0.5) - load(target_logits + i, span) * T(0.5);
      V total_weight = (1 - r.smoothing) * load(weights + i, span);
      V loss = total_weight * (gap * (2 * reducer.scale) + log_sum);
      if (r.smoothing > 0) {
        loss += r.smoothing * reducer.scale * load(gaps + i, span) + smoothed_weight_ * log_sum;
        total_weight += smoothed_weight_;
      }
      store(r.loss + row, is_labelled ? loss : V{}, span);
      store(r.max + row, is_labelled ? max : V{}, span);
      store(r.prob_scale + row, is_labelled ? total_weight / sum : V{}, span);
    });
  }

  // The mean distance of a row's logits below their max, each times the weight of its class.
  void mean_gaps(const Tile<T>& tile, const Label* labels, const T* maxes, T* gaps) const {
    const Layout& layout = this->plan_.layout;
    const T* weight = rows_.class_weight;
    alignas(kVectorBytes) double sums[kMaxTileRows] = {};
    if (layout.has_contiguous_rows()) {
      for (int64_t row = 0; row < tile.rows; ++row) {
        const S* x = row_of<S, NoOutput>(tile, layout, row).x;
        Vec<double> sum{};
        for_each_vector<T>(0, labels[row] < 0 ? 0 : layout.n, [&](int64_t i, auto span) {
          const V gap = maxes[row] - load(x + i, span);
          const auto parts = to_doubles(pad(weight ? gap * load(weight + i, span) : gap, span, 0));
          sum += std::accumulate(parts.begin() + 1, parts.end(), parts[0]);
        });
        sums[row] = reduce_add(sum);
      }
    } else {
      for (int64_t k = 0; k < layout.n; ++k) {
        const S* x = static_cast<const S*>(tile.x) + k * layout.x.axis;
        const T factor = weight ? weight[k] : 1;
        for_each_vector<T>(0, tile.rows, [&](int64_t i, auto span) {
          add_to(sums + i, (load(maxes + i, span) - load(x + i, span)) * factor);
        });
      }
    }
    std::transform(sums, sums + tile.rows, gaps, [&](double sum) { return sum / layout.n; });
  }

  LossRows<T> rows_;
  T smoothed_weight_;  // the smoothing times the mean weight of a class
};

}  // namespace fastops
