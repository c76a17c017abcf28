// The backward of cross entropy: a pointwise pass that writes the gradient of the logits from the
// statistics of their rows. fastops/_ops/loss/dense.py has the formula.
#pragma once

#include "ops/cross_entropy_stats.h"

namespace fastops {

template <class S>
class LossGradient {
  using T = OpMath<S>;
  using V = Vec<T>;
  using Label = typename LossRows<T>::Label;

 public:
  // `operands.out` may be `operands.x`.
  LossGradient(const LossRows<T>& rows, const LossOptions& options, const Layout& layout,
               const Operands& operands)
      : rows_(rows),
        scale_(options.scale),
        layout_(layout),
        x_(data<S>(operands.x)),
        out_(mutable_data<S>(operands.out)) {
    const int64_t run = layout.has_contiguous_rows() ? layout.n : layout.inner;
    non_temporal_ = x_ != out_ && exceeds_cache(operands.out) &&
                    run * int64_t{sizeof(S)} >= kMinNonTemporalBytes;
  }

  // `grad_output` has a value for each row, which `divisor` divides. A task is a chunk of the
  // classes for a tile of rows.
  void run(const Tensor& grad_output, double divisor) const {
    const bool is_contiguous = layout_.has_contiguous_rows();
    const int64_t chunk = std::min(layout_.n, is_contiguous ? kGrainSize : 64);
    const int64_t chunks = ceil_div(layout_.n, chunk);
    const int64_t widest = is_contiguous ? ceil_div(kGrainSize, chunk) : kMaxTileRows;
    const int64_t tile_rows = std::min({widest, kMaxTileRows, layout_.inner});
    const int64_t tiles = ceil_div(layout_.inner, tile_rows);
    const T* grads = data<T>(grad_output);
    const int64_t grad_stride = grad_output.stride(0);
    const int64_t grain = ceil_div(kGrainSize, tile_rows * chunk);
    parallel_for(0, layout_.outer * tiles * chunks, grain, [&](int64_t first, int64_t last) {
      for (int64_t task = first; task < last; ++task) {
        const int64_t outer = task / chunks / tiles, inner = task / chunks % tiles * tile_rows;
        const int64_t begin = task % chunks * chunk, end = std::min(begin + chunk, layout_.n);
        const int64_t row = outer * layout_.inner + inner;
        Coefficients c;
        set(c, row, std::min(tile_rows, layout_.inner - inner), grads + row * grad_stride,
            grad_stride, scale_ / divisor);
        const S* x = x_ + layout_.x.offset(outer, inner);
        S* out = out_ + layout_.out.offset(outer, inner);
        is_contiguous ? write_contiguous(c, x, out, begin, end)
                      : write_strided(c, x, out, begin, end);
      }
      store_fence();
    });
  }

 private:
  // Of the three terms of the gradient, for a tile of rows.
  struct Coefficients {
    int64_t rows;
    const T* max;
    Label labels[kMaxTileRows + kWidth<T>];  // with room to load a whole vector at any row
    T of_prob[kMaxTileRows], at_target[kMaxTileRows], at_every_class[kMaxTileRows];
  };

  void set(Coefficients& c, int64_t first, int64_t rows, const T* grads, int64_t grad_stride,
           double scale) const {
    c.rows = rows;
    c.max = rows_.max + first;
    rows_.read_labels(first, rows, c.labels);
    const T* prob_scale = rows_.prob_scale + first;
    const double kept = 1.0 - rows_.smoothing, spread = rows_.smoothing / layout_.n;
    for (int64_t i = 0; i < rows; ++i) {
      const double grad = scale * grads[i * grad_stride];
      c.of_prob[i] = grad * prob_scale[i];
      c.at_target[i] = kept * grad;
      c.at_every_class[i] = grad * spread;
    }
    for (int64_t i = 0; rows_.class_weight && i < rows; ++i) {
      c.at_target[i] = kept * scale * grads[i * grad_stride] * rows_.weight_of(c.labels[i]);
    }
  }

  static FASTOPS_INLINE V gradient(T scale, V x, V max, V of_prob, V subtracted) {
    return probability<sizeof(S) == 2>(x - max, scale) * of_prob - subtracted;
  }

  void write_contiguous(const Coefficients& c, const S* x, S* out, int64_t begin,
                        int64_t end) const {
    const T scale = scale_;
    const bool smooths = rows_.smoothing > 0, non_temporal = non_temporal_;
    const T* weight = smooths ? rows_.class_weight : nullptr;
    const int64_t x_step = layout_.x.inner, out_step = layout_.out.inner, n = layout_.n;
    // A partial vector is slow to store, so a row runs on into the next, which then overwrites it.
    const bool runs_on =
        end - begin == n && x_step == n && out_step == n && x != out && !weight && !non_temporal;
    const int64_t padded = ceil_div(n, kWidth<T>) * kWidth<T>;
    alignas(kVectorBytes) T target_logits[kMaxTileRows];
    for (int64_t row = 0; row < c.rows; ++row) {
      const S* own = x + row * x_step;
      const Label label = c.labels[row];
      target_logits[row] = label >= begin && label < end ? T(own[label]) : c.max[row];
      if (label < 0) {
        std::fill(out + row * out_step + begin, out + row * out_step + end, S(0));
        continue;
      }
      const V max = splat(c.max[row]), of_prob = splat(c.of_prob[row]);
      const V at_every_class = splat(smooths ? c.at_every_class[row] : 0);
      const int64_t stop = runs_on && padded <= (c.rows - row) * n ? padded : end;
      fill(out + row * out_step, begin, stop, non_temporal,
           [&](int64_t i, auto span) FASTOPS_LAMBDA {
             __builtin_prefetch(own + i + 2048 / sizeof(S));
             const V spread = weight ? at_every_class * load(weight + i, span) : at_every_class;
             return gradient(scale, load(own + i, span), max, of_prob, spread);
           });
    }
    write_targets(c, target_logits, out, begin, end);
  }

  // Writing them apart spares every other vector a comparison.
  void write_targets(const Coefficients& c, const T* logits, S* out, int64_t begin,
                     int64_t end) const {
    alignas(kVectorBytes) T subtracted[kMaxTileRows];
    alignas(kVectorBytes) S results[kMaxTileRows];
    std::copy_n(c.at_target, c.rows, subtracted);
    for (int64_t row = 0; rows_.smoothing > 0 && row < c.rows; ++row) {
      subtracted[row] += c.at_every_class[row] * rows_.weight_of(c.labels[row]);
    }
    for_each_vector<T>(0, c.rows, [&](int64_t i, auto span) FASTOPS_LAMBDA {
      store(results + i, gradient(scale_, load(logits + i, span), load(c.max + i, span),
                                  load(c.of_prob + i, span), load(subtracted + i, span)));
    });
    for (int64_t row = 0; row < c.rows; ++row) {
      if (const Label label = c.labels[row]; label >= begin && label < end) {
        out[row * layout_.out.inner + label] = results[row];
      }
    }
  }

  void write_strided(const Coefficients& c, const S* first, S* out, int64_t begin,
                     int64_t end) const {
    const T scale = scale_;
    const bool smooths = rows_.smoothing > 0, non_temporal = non_temporal_;
    const T* max = c.max;
    const int64_t stride = layout_.x.axis;
    for (int64_t k = begin; k < end; ++k) {
      const S* x = first + k * stride;
      const T weight = rows_.class_weight ? rows_.class_weight[k] : 1;
      fill(out + k * layout_.out.axis, 0, c.rows, non_temporal,
           [&](int64_t i, auto span) FASTOPS_LAMBDA {
             __builtin_prefetch(x + i + stride);
             const auto labels = rows_.load_labels(c.labels + i);
             const V spread = smooths ? load(c.at_every_class + i, span) * weight : V{};
             const V subtracted =
                 labels == Label(k) ? spread + load(c.at_target + i, span) : spread;
             const V result = gradient(scale, load(x + i, span), load(max + i, span),
                                       load(c.of_prob + i, span), subtracted);
             return labels >= 0 ? result : V{};
           });
    }
  }

  LossRows<T> rows_;
  T scale_;
  Layout layout_;
  const S* x_;
  S* out_;
  bool non_temporal_;
};

}  // namespace fastops
