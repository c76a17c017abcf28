// The inner loops for lanes that lie across memory: a vector holds one element of several lanes.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <functional>

#include "walker.h"

namespace fastops {

template <class Op, class In, class Out>
class Columns {
 public:
  using T = Math<In>;
  static constexpr bool kCanOverlap = false;
  static constexpr bool kCanShortcut = true;
  static constexpr bool kCanSplit = true;
  static constexpr int64_t kMaxLanes = 1024;
  static constexpr int64_t kStretch = 256;

  using Summary = LaneSummary<T, kMaxLanes>;

  Columns(Op op, const Layout& layout, bool around_cache)
      : op_(op),
        layout_(layout),
        around_cache_(around_cache && layout.inner * sizeof(Out) >= kShortestRunAroundCache),
        // Zen 4 gains at any size. Zen 3, which lacks AVX-512, loses up to half on what is in L3.
        fetches_rows_(kVectorBytes == kCacheLine ||
                      layout.outer * layout.n * layout.inner * sizeof(In) > 32 << 20),
        joined_(kReadsOnce && layout.x.axis == layout.inner && layout.n >= kStretch
                    ? std::bit_floor<uint64_t>(kMaxLanes / layout.inner)
                    : 1) {}

  // As wide as the hardware prefetcher likes, while a stretch that is read twice still fits in L2.
  int64_t lanes_per_group() const {
    const int64_t fitting = 256 * 1024 / sizeof(T) / std::clamp<int64_t>(layout_.n, 1, kStretch);
    int64_t widest = kReadsOnce ? kMaxLanes : std::min(fitting / 32 * 32, kMaxLanes);
    const int64_t threads = torch::stable::get_num_threads();
    const int64_t pieces = ceil_div(layout_.inner, widest) * ceil_div(layout_.n, kStretch);
    // Narrow groups read memory more slowly, so they pay only if half the threads would idle.
    if (joined_ == 1 && 2 * layout_.outer * pieces <= threads) {
      widest = std::clamp<int64_t>(ceil_div(layout_.outer * layout_.inner, threads), 64, widest);
    }
    // Groups of equal width, so that threads get equal shares.
    return ceil_div(layout_.inner, 32 * ceil_div(layout_.inner, widest)) * 32;
  }

  int64_t stretch() const { return joined_ > 1 ? joined_ * kStretch / 4 : kStretch; }

  void summarise(const Group<In, Out>& group, int64_t begin, int64_t end, Summary& summary) const {
    if constexpr (kReadsOnce) {
      if (joined_ > 1) {
        return summarise_joined(group, begin, end, summary);
      }
    }
    clear(summary, group.lanes);
    accumulate(group, begin, end, layout_.x.axis, summary);
  }

  // For an axis of a few elements, whose summaries need never leave the registers: gives those of
  // each vector of lanes to `conclude(i, span, peak, total)`.
  template <class Conclude>
  FASTOPS_INLINE void summarise_briefly(const Group<In, Out>& group, Summary&,
                                        Conclude conclude) const {
    const Op op = op_;
    const Group<In, Out> g = group;
    const Layout layout = layout_;
    for_each_vector<T>(0, g.lanes, [&](int64_t i, auto span) FASTOPS_LAMBDA {
      const auto each_step = [&](auto visit) FASTOPS_LAMBDA {
#pragma GCC unroll 8
        for (int64_t k = 0; k < kBriefAxis<Op>; ++k) {
          if (k == layout.n) {
            break;
          }
          visit(load(g.x + k * layout.x.axis + i, span), load(g.y + k * layout.y.axis + i, span));
        }
      };
      Vec<T> peak = splat(Op::kNoPeak), total{};
      if constexpr (Op::kHasPeak) {
        each_step([&](Vec<T> x, Vec<T>) FASTOPS_LAMBDA { peak = max(op.height(x), peak); });
      }
      each_step([&](Vec<T> x, Vec<T> y) FASTOPS_LAMBDA { total += op.term(x, y, peak); });
      conclude(i, span, peak, total);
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
  static constexpr bool kReadsOnce = Op::kReduces && !Op::kHasPeak;

  static void clear(Summary& summary, int64_t lanes) {
    for (int64_t i = 0; i < lanes; i += kWidth<T>) {
      store(summary.peaks + i, splat(Op::kNoPeak));
      std::memset(summary.totals + i, 0, kWidth<T> * sizeof(double));
    }
  }

  void summarise_joined(const Group<In, Out>& group, int64_t begin, int64_t end,
                        Summary& summary) const {
    const int64_t width = joined_ * group.lanes;
    const int64_t steps = (end - begin) / joined_;
    const In* first = group.x + begin * group.lanes;
    const In* rest = first + steps * width;
    clear(summary, width);
    accumulate({first, first, nullptr, width}, 0, steps, width, summary);
    accumulate({rest, rest, nullptr, (end - begin) % joined_ * group.lanes}, 0, 1, width, summary);
    for (int64_t half = width / 2; half >= group.lanes; half /= 2) {
      for_each_vector<double>(0, half, [&](int64_t i, auto span) FASTOPS_LAMBDA {
        double* total = summary.totals + i;
        store(total, load(total, span) + load(total + half, span), span);
      });
    }
  }

  FASTOPS_CALLED void accumulate(Group<In, Out> g, int64_t begin, int64_t end, int64_t x_step,
                                 Summary& summary) const {
    T* peaks = summary.peaks;
    double* totals = summary.totals;
    const Op op = op_;
    const int64_t y_step = layout_.y.axis;
    const int64_t x_ahead = end < layout_.n           ? kStretch * x_step
                            : g.lanes < layout_.inner ? g.lanes - begin * x_step
                                                      : layout_.x.outer - begin * x_step;
    if constexpr (kReadsOnce) {
      for (; begin + kUnroll <= end; begin += kUnroll) {
        const In* x = g.x + begin * x_step;
        fetches_rows_ ? add_rows<true>(x, x_step, g.lanes, totals)
                      : add_rows<false>(x, x_step, g.lanes, totals);
      }
    }
    if constexpr (Op::kHasPeak) {
      sweep(g, begin, end, [&](int64_t first, int64_t last, int64_t i, auto span) FASTOPS_LAMBDA {
        Vec<T> peak = load(peaks + i);
        for (int64_t k = first; k < last; ++k) {
          peak = max(op.height(load(g.x + k * x_step + i, span)), peak);
        }
        store(peaks + i, peak);
      });
    }
    sweep(g, begin, end, [&](int64_t first, int64_t last, int64_t i, auto span) FASTOPS_LAMBDA {
      const Vec<T> peak = load(peaks + i);
      const auto term = [&](int64_t k) FASTOPS_LAMBDA {
        if constexpr (Op::kHasPeak) {
          __builtin_prefetch(g.x + k * x_step + i + x_ahead, 0, 2);
        }
        return op.term(load(g.x + k * x_step + i, span), load(g.y + k * y_step + i, span), peak);
      };
      Vec<T> sum{};
      int64_t k = first;
      for (; k + kTogether <= last; k += kTogether) {
        sum += pairwise<kTogether>([&](int j) FASTOPS_LAMBDA { return term(k + j); }, std::plus{});
      }
      for (; k < last; ++k) {
        sum += term(k);
      }
      add_to(totals + i, sum);
    });
  }

  // Terms this light would spend half their time on the loops of `sweep`.
  template <bool kFetches>
  FASTOPS_INLINE void add_rows(const In* x, int64_t step, int64_t lanes, double* totals) const {
    const Op op = op_;
    for_each_vector<T>(0, lanes, [&](int64_t i, auto span) FASTOPS_LAMBDA {
      const auto term = [&](int k) FASTOPS_LAMBDA {
        if constexpr (kFetches) {
          __builtin_prefetch(x + (k + kUnroll) * step + i, 0, 2);
        }
        return op.term(load(x + k * step + i, span), Vec<T>{}, Vec<T>{});
      };
      add_to(totals + i, pairwise<kUnroll>(term, std::plus{}));
    });
  }

  static FASTOPS_INLINE void add_to(double* totals, Vec<T> sum) {
    for (const Vec<double>& part : to_doubles(sum)) {
      store(totals, load(totals) + part);
      totals += kWidth<double>;
    }
  }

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
  bool fetches_rows_;
  // Narrow rows are taken this many at a time as one wide row, which fills the vectors.
  int64_t joined_;
};

}  // namespace fastops
