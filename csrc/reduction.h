// Summarises each lane along the axis, then writes from the summary, on torch's threads.
//
// A summary is a pair (peak, total): a sum kept relative to the largest element, so that it cannot
// overflow. An op is a small struct, templated on the types that it computes in and stores:
//
//   height(x)                       what the peak is the largest of
//   term(x, y, peak)                what an element adds to the total
//   rescale(peak, top)              the factor that moves a total from `peak` to `top`
//   factor(peak, total, per_lane)   what `finish` needs, once for each lane; may replace `peak`
//   finish(x, y, peak, factor)      an element of the result
//
// It derives from `PlainSum`, and redefines what differs.
//
// The axis is summed in fixed stretches, merged in order, so the number of threads changes no bit.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <limits>
#include <vector>

#include "columns.h"
#include "operands.h"
#include "rows.h"
#include "tiny_rows.h"

namespace fastops {

template <class T>
struct PlainSum {
  using V = Vec<T>;
  static constexpr bool kHasPeak = false;
  // The result is `factor`, one for each lane.
  static constexpr bool kReduces = false;
  // `finish` is `term * factor`, so terms are worth keeping.
  static constexpr bool kScalesTerms = false;
  // `finish` cancels the total, so short rows sum in double.
  static constexpr bool kCancels = false;
  // The sum is unscaled. Where `doubts(total)`, the elements are searched for one that
  // `underflows(x, y)`, which calls `give_up()`. A lane of zeros so costs only a second look.
  static constexpr bool kMayLeaveRange = false;
  // A reducing op that wants its `peaks` too, and whose lanes go unread where it `ignores` them.
  // It may `score` each group of lanes once they are reduced, and still in cache.
  static constexpr bool kScores = false;
  // Seldom run, so that the fastest walks are not worth the time that they take to build.
  static constexpr bool kIsRare = false;
  // The peak of no elements. Being finite, it can be subtracted from -inf.
  static constexpr T kNoPeak = std::numeric_limits<T>::lowest();

  FASTOPS_INLINE V height(V x) const { return x; }
  FASTOPS_INLINE V term(V x, V, V) const { return x; }
  FASTOPS_INLINE V factor(V, V total, V) const { return total; }
};

template <template <class, class, class> class WalkerOf, class Op, class In, class Out>
class Reduction {
 public:
  Reduction(Op op, const Layout& layout, const Operands& operands)
      : op_(op),
        walker_(op, layout, outgrows_cache(operands.out)),
        layout_(layout),
        x_(static_cast<const In*>(operands.x.const_data_ptr())),
        y_(static_cast<const In*>(operands.y.const_data_ptr())),
        per_lane_(operands.per_lane ? operands.per_lane->const_data_ptr() : nullptr),
        per_lane_is_wide_(operands.per_lane && operands.per_lane->element_size() > sizeof(In)),
        out_(static_cast<Out*>(operands.out.mutable_data_ptr())),
        lanes_(std::min(walker_.lanes_per_group(), layout.inner)),
        groups_per_outer_(ceil_div(layout.inner, lanes_)),
        groups_(layout.outer * groups_per_outer_),
        stretches_(std::max<int64_t>(1, ceil_div(layout.n, walker_.stretch()))) {}

  void run() const {
    if constexpr (Walker::kCanShortcut) {
      if (layout_.n <= kBriefAxis<Op>) {
        return share_brief_groups();
      }
    }
    if constexpr (Walker::kCanSplit) {
      const int64_t threads = torch::stable::get_num_threads();
      if (stretches_ > 1 && groups_ < 4 * threads && groups_ % threads != 0) {
        return share_stretches();
      }
    }
    if constexpr (Walker::kStretch > kBriefAxis<Op>) {
      share_groups();
    }
  }

 private:
  using T = Math<In>;
  // A reducing op's walker stores nothing, so one serves every type of result.
  using Written = std::conditional_t<Op::kReduces, In, Out>;
  using Walker = WalkerOf<Op, In, Written>;
  using Summary = typename Walker::Summary;

  struct Task : Group<In, Written> {
    int64_t first_lane;
  };

  Task task(int64_t group) const {
    const int64_t outer = group / groups_per_outer_;
    const int64_t inner = group % groups_per_outer_ * lanes_;
    const auto at = [&](const Strides& s) { return outer * s.outer + inner * s.inner; };
    return {
        {x_ + at(layout_.x), y_ + at(layout_.y), reinterpret_cast<Written*>(out_ + at(layout_.out)),
         std::min(lanes_, layout_.inner - inner)},
        outer * layout_.inner + inner};
  }

  int64_t begin(int64_t stretch) const { return std::min(stretch * walker_.stretch(), layout_.n); }

  template <class Body>
  void in_parallel(int64_t count, int64_t length, const Body& body) const {
    const int64_t grain = ceil_div(kElementsPerThread, std::max<int64_t>(1, lanes_ * length));
    torch::stable::parallel_for(0, count, grain, body);
  }

  void summarise(const Task& task, int64_t stretch, Summary& summary) const {
    if constexpr (Op::kScores) {
      if (op_.ignores(task.first_lane, task.lanes)) {
        std::fill_n(summary.peaks, task.lanes, 0);
        std::fill_n(summary.totals, task.lanes, 1);
        return;
      }
    }
    walker_.summarise(task, begin(stretch), begin(stretch + 1), summary);
  }

  void merge(Summary& summary, const T* peaks, const double* totals, int64_t lanes) const {
    if constexpr (Op::kHasPeak) {
      for (int64_t i = 0; i < lanes; ++i) {
        double total = totals[i];
        if (peaks[i] > summary.peaks[i]) {
          summary.totals[i] *= op_.rescale(summary.peaks[i], peaks[i]);
          summary.peaks[i] = peaks[i];
        } else if (peaks[i] < summary.peaks[i]) {
          total *= op_.rescale(peaks[i], summary.peaks[i]);
        }
        summary.totals[i] += total;
      }
    } else {
      for_each_vector<double>(0, lanes, [&](int64_t i, auto span) FASTOPS_LAMBDA {
        store(summary.totals + i, load(summary.totals + i, span) + load(totals + i, span), span);
      });
    }
  }

  template <class Span>
  FASTOPS_INLINE Vec<T> per_lane(int64_t lane, Span span) const {
    if (per_lane_is_wide_) {
      return load(static_cast<const T*>(per_lane_) + lane, span);
    }
    return per_lane_ ? load(static_cast<const In*>(per_lane_) + lane, span) : Vec<T>{};
  }

  // A function that computes a vector of factors, which for a reducing op are the result.
  FASTOPS_INLINE auto concluder(const Task& task, Summary& summary, bool& in_doubt) const {
    return [this, &summary, &in_doubt, op = op_, first = task.first_lane, out = out_](
               int64_t i, auto span, Vec<T> peak, Vec<T> total) FASTOPS_LAMBDA {
      total = pad(total, span, 1);
      if constexpr (Op::kMayLeaveRange) {
        in_doubt |= op.doubts(total);
      }
      if constexpr (Op::kScores) {
        store(op.peaks + first + i, peak, span);
      }
      if constexpr (Op::kReduces) {
        store(out + first + i, op.factor(peak, total, Vec<T>{}), span);
      } else {
        store(summary.factors + i, op.factor(peak, total, per_lane(first + i, span)));
        store(summary.peaks + i, peak);
      }
    };
  }

  void conclude(const Task& task, Summary& summary) const {
    bool in_doubt = false;
    const auto conclude_vector = concluder(task, summary, in_doubt);
    for_each_vector<T>(0, task.lanes, [&](int64_t i, auto span) FASTOPS_LAMBDA {
      conclude_vector(i, span, load(summary.peaks + i, span), from_doubles<T>(summary.totals + i));
    });
    settle(task, in_doubt);
  }

  FASTOPS_INLINE void settle(const Task& task, bool in_doubt) const {
    if constexpr (Op::kMayLeaveRange) {
      if (in_doubt && underflows(task)) {
        op_.give_up();
      }
    }
    if constexpr (Op::kScores) {
      op_.score(task.first_lane, task.lanes, task.x, out_ + task.first_lane);
    }
  }

  FASTOPS_CALLED bool underflows(const Task& task) const {
    const bool rows = layout_.is_rows();
    int64_t runs = rows ? task.lanes : layout_.n;
    int64_t length = rows ? layout_.n : task.lanes;
    const int64_t x_step = rows ? layout_.x.inner : layout_.x.axis;
    const int64_t y_step = rows ? layout_.y.inner : layout_.y.axis;
    if (x_step == length && y_step == length) {
      length *= std::exchange(runs, 1);
    }
    auto found = op_.underflows(Vec<T>{}, Vec<T>{});
    for (int64_t run = 0; run < runs; ++run) {
      for_each_vector<T>(0, length, [&](int64_t i, auto span) FASTOPS_LAMBDA {
        found |= op_.underflows(load(task.x + run * x_step + i, span),
                                load(task.y + run * y_step + i, span));
      });
    }
    return any(found);
  }

  void share_brief_groups() const {
    in_parallel(groups_, layout_.n, [&](int64_t first, int64_t last) {
      Summary summary;
      for (int64_t group = first; group < last; ++group) {
        const Task t = task(group);
        bool in_doubt = false;
        walker_.summarise_briefly(t, summary, concluder(t, summary, in_doubt));
        settle(t, in_doubt);
        if constexpr (!Op::kReduces) {
          walker_.write(t, 0, layout_.n, summary);
        }
      }
      finish_stores_around_cache();
    });
  }

  void share_groups() const {
    in_parallel(groups_, layout_.n, [&](int64_t first, int64_t last) {
      Summary summaries[2];
      Summary* summary = &summaries[0];
      Summary* spare = &summaries[1];
      for (int64_t group = first; group < last; ++group) {
        Task t = task(group);
        summarise(t, 0, *summary);
        for (int64_t stretch = 1; stretch < stretches_; ++stretch) {
          summarise(t, stretch, *spare);
          merge(*summary, spare->peaks, spare->totals, t.lanes);
        }
        conclude(t, *summary);
        if constexpr (Walker::kCanOverlap) {
          for (; walker_.overlaps() && group + 1 < last; ++group) {
            const Task next = task(group + 1);
            if (next.lanes != t.lanes) {
              break;
            }
            walker_.summarise_and_write(next, *spare, t, *summary);
            conclude(next, *spare);
            std::swap(summary, spare);
            t = next;
          }
        }
        if constexpr (!Op::kReduces) {
          walker_.write(t, 0, layout_.n, *summary);
        }
      }
      finish_stores_around_cache();
    });
  }

  // For a few long lanes.
  void share_stretches() const {
    const int64_t pieces = groups_ * stretches_;
    std::vector<T> peaks(pieces * lanes_);
    std::vector<double> totals(pieces * lanes_);
    in_parallel(pieces, walker_.stretch(), [&](int64_t first, int64_t last) {
      Summary summary;
      for (int64_t piece = first; piece < last; ++piece) {
        const Task t = task(piece / stretches_);
        summarise(t, piece % stretches_, summary);
        std::copy_n(summary.peaks, t.lanes, &peaks[piece * lanes_]);
        std::copy_n(summary.totals, t.lanes, &totals[piece * lanes_]);
      }
    });

    std::vector<Summary> summaries(groups_);
    in_parallel(groups_, 16 * stretches_, [&](int64_t first, int64_t last) {
      for (int64_t group = first; group < last; ++group) {
        const Task t = task(group);
        std::fill_n(summaries[group].peaks, t.lanes, Op::kNoPeak);
        for (int64_t piece = group * stretches_; piece < (group + 1) * stretches_; ++piece) {
          merge(summaries[group], &peaks[piece * lanes_], &totals[piece * lanes_], t.lanes);
        }
        conclude(t, summaries[group]);
      }
    });

    if constexpr (!Op::kReduces) {
      in_parallel(pieces, walker_.stretch(), [&](int64_t first, int64_t last) {
        for (int64_t piece = first; piece < last; ++piece) {
          const Summary& summary = summaries[piece / stretches_];
          const int64_t stretch = piece % stretches_;
          walker_.write(task(piece / stretches_), begin(stretch), begin(stretch + 1), summary);
        }
        finish_stores_around_cache();
      });
    }
  }

  Op op_;
  Walker walker_;
  Layout layout_;
  const In* x_;
  const In* y_;
  const void* per_lane_;
  bool per_lane_is_wide_;
  Out* out_;
  int64_t lanes_;  // in a group
  int64_t groups_per_outer_;
  int64_t groups_;
  int64_t stretches_;
};

template <class In, class Out, class Op>
void reduce_folded(const Op& op, const Layout& layout, const Operands& operands) {
  if (!layout.is_rows()) {
    Reduction<Columns, Op, In, Out>(op, layout, operands).run();
  } else if (layout.n <= kBriefAxis<Op>) {
    Reduction<TinyRows, Op, In, Out>(op, layout, operands).run();
  } else {
    if constexpr (!Op::kIsRare) {
      if (layout.n <= ShortRows<Op, In, In>::kStretch) {
        return Reduction<ShortRows, Op, In, Out>(op, layout, operands).run();
      }
    }
    Reduction<Rows, Op, In, Out>(op, layout, operands).run();
  }
}

// Fills `operands.out` with `OpOf(options...)` along `dim`.
template <template <class, class> class OpOf, Casts kCasts, class... Options>
Tensor reduce(Operands operands, int64_t dim, Options... options) {
  if (operands.out.numel() == 0) {
    return operands.out;
  }
  const Layout layout = fold(operands, dim);
  const auto run = [&]<class In, class Out>(In, Out) {
    reduce_folded<In, Out>(OpOf<Math<In>, Out>(options...), layout, operands);
  };
  dispatch<kCasts>(operands.x.scalar_type(), operands.out.scalar_type(), run);
  return operands.out;
}

}  // namespace fastops
