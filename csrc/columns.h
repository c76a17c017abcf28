// The inner loops for lanes that lie across memory: a vector holds one element of several lanes.
#pragma once

#include <algorithm>

#include "walker.h"

namespace fastops {

template <class Op, class In, class Out>
class Columns {
 public:
  using T = Math<In>;
  static constexpr bool kCanOverlap = false;
  static constexpr int64_t kMaxLanes = 1024;
  static constexpr int64_t kStretch = 256;

  using Summary = LaneSummary<T, kMaxLanes>;

  Columns(Op op, const Layout& layout, bool around_cache)
      : op_(op),
        layout_(layout),
        around_cache_(around_cache && layout.inner * sizeof(Out) >= kShortestRunAroundCache) {}

  // As wide as the hardware prefetcher likes, while a stretch of the group still fits in L2.
  int64_t lanes_per_group() const {
    const int64_t fitting = 256 * 1024 / sizeof(T) / std::clamp<int64_t>(layout_.n, 1, kStretch);
    return std::min(fitting / 32 * 32, kMaxLanes);
  }

  void summarise(const Group<In, Out>& group, int64_t begin, int64_t end, Summary& summary) const {
    T* peaks = summary.peaks;
    double* totals = summary.totals;
    const Op op = op_;
    const Group<In, Out> g = group;
    const int64_t x_step = layout_.x.axis;
    const int64_t y_step = layout_.y.axis;
    const int64_t x_ahead = end < layout_.n           ? kStretch * x_step
                            : g.lanes < layout_.inner ? g.lanes - begin * x_step
                                                      : layout_.x.outer - begin * x_step;
    for (int64_t i = 0; i < g.lanes; i += kWidth<T>) {
      store(peaks + i, splat(kNoPeak<T>));
      std::memset(totals + i, 0, kWidth<T> * sizeof(double));
    }

    if constexpr (Op::kHasPeak) {
      sweep(g, begin, end, [&](int64_t first, int64_t last, int64_t i, auto span) FASTOPS_LAMBDA {
        Vec<T> peak = load(peaks + i);
        for (int64_t k = first; k < last; ++k) {
          peak = max(load(g.x + k * x_step + i, span), peak);
        }
        store(peaks + i, peak);
      });
    }
    sweep(g, begin, end, [&](int64_t first, int64_t last, int64_t i, auto span) FASTOPS_LAMBDA {
      const Vec<T> peak = load(peaks + i);
      Vec<T> sum{};
      for (int64_t k = first; k < last; ++k) {
        if constexpr (Op::kHasPeak) {
          __builtin_prefetch(g.x + k * x_step + i + x_ahead, 0, 2);
        }
        sum += op.term(load(g.x + k * x_step + i, span), load(g.y + k * y_step + i, span), peak);
      }
      double* total = totals + i;
      for (const Vec<double>& part : to_doubles(sum)) {
        store(total, load(total) + part);
        total += kWidth<double>;
      }
    });
  }

  void write(const Group<In, Out>& group, int64_t begin, int64_t end,
             const Summary& summary) const {
    const Op op = op_;
    const Layout layout = layout_;
    const Group<In, Out> g = group;
    const bool prefetches_out = !around_cache_;
    const int64_t rows_ahead = std::max<int64_t>(1, 1024 / g.lanes);
    for (int64_t k = begin; k < end; ++k) {
      const In* x = g.x + k * layout.x.axis;
      const In* y = g.y + k * layout.y.axis;
      Out* out = g.out + k * layout.out.axis;
      fill(out, 0, g.lanes, around_cache_, [&](int64_t i, auto span) FASTOPS_LAMBDA {
        __builtin_prefetch(x + i + rows_ahead * layout.x.axis);
        if constexpr (!Op::kHasPeak) {
          __builtin_prefetch(y + i + rows_ahead * layout.y.axis);
        }
        if (prefetches_out) {
          __builtin_prefetch(out + i + rows_ahead * layout.out.axis, 1);
        }
        return op.finish(load(x + i, span), load(y + i, span), load(summary.peaks + i, span),
                         load(summary.factors + i, span));
      });
    }
  }

 private:
  // Visits each vector of lanes for a few steps of the axis at a time, so that its running
  // value stays in a register meanwhile.
  template <class Visit>
  static FASTOPS_INLINE void sweep(const Group<In, Out>& group, int64_t begin, int64_t end,
                                   Visit visit) {
    for (int64_t first = begin; first < end; first += kUnroll) {
      const int64_t last = std::min(first + kUnroll, end);
      for_each_vector<T>(0, group.lanes,
                         [&](int64_t i, auto span) FASTOPS_LAMBDA { visit(first, last, i, span); });
    }
  }

  Op op_;
  Layout layout_;
  bool around_cache_;
};

}  // namespace fastops
