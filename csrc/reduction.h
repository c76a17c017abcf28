// Summarises each lane along the axis, then writes from the summary, on torch's threads.
//
// A summary is a pair (peak, total): a sum kept relative to the largest element, so that it cannot
// overflow. An op is a small struct, templated on the types that it computes in and stores:
//
//   kHasPeak                        false for a plain sum
//   kReduces                        the result is `factor`, one for each lane
//   kScalesTerms                    `finish` is `term * factor`, so terms are worth keeping
//   kCancels                        `finish` cancels the total, so short rows sum in double
//   term(x, y, peak)                what an element adds to the total
//   rescale(peak, top)              the factor that moves a total from `peak` to `top`
//   factor(peak, total, per_lane)   what `finish` needs, computed once for each lane
//   finish(x, y, peak, factor)      an element of the result
//
// The axis is summed in fixed stretches, merged in order, so the number of threads changes no bit.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <vector>

#include "columns.h"
#include "operands.h"
#include "rows.h"

namespace fastops {

// Less work than this does not repay waking a thread.
inline constexpr int64_t kElementsPerThread = 16384;

inline int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

// Whether most of the output will have left the cache before anything reads it. If so, storing
// around the cache saves reading each line first: a third of the memory traffic.
inline bool outgrows_cache(const Tensor& out) {
  constexpr size_t kBytesPerThread = 6 << 20;
  return out.numel() * out.element_size() > kBytesPerThread * torch::stable::get_num_threads();
}

template <template <class, class, class> class WalkerOf, class Op, class In, class Out>
class Reduction {
 public:
  Reduction(Op op, const Layout& layout, const Operands& operands, const In* per_lane)
      : op_(op),
        walker_(op, layout, outgrows_cache(operands.out)),
        layout_(layout),
        x_(static_cast<const In*>(operands.x.const_data_ptr())),
        y_(static_cast<const In*>(operands.y.const_data_ptr())),
        per_lane_(per_lane),
        out_(static_cast<Out*>(operands.out.mutable_data_ptr())),
        lanes_(std::min(walker_.lanes_per_group(), layout.inner)),
        groups_per_outer_(ceil_div(layout.inner, lanes_)),
        groups_(layout.outer * groups_per_outer_),
        stretches_(std::max<int64_t>(1, ceil_div(layout.n, Walker::kStretch))) {}

  void run() const {
    const int64_t threads = torch::stable::get_num_threads();
    const bool unbalanced = groups_ < 4 * threads && groups_ % threads != 0;
    if (unbalanced && stretches_ > 1) {
      share_stretches();
    } else {
      share_groups();
    }
  }

 private:
  using T = Math<In>;
  using Walker = WalkerOf<Op, In, Out>;
  using Summary = typename Walker::Summary;

  struct Task : Group<In, Out> {
    int64_t first_lane;
  };

  Task task(int64_t group) const {
    const int64_t outer = group / groups_per_outer_;
    const int64_t inner = group % groups_per_outer_ * lanes_;
    const auto at = [&](const Strides& s) { return outer * s.outer + inner * s.inner; };
    return {{x_ + at(layout_.x), y_ + at(layout_.y), out_ + at(layout_.out),
             std::min(lanes_, layout_.inner - inner)},
            outer * layout_.inner + inner};
  }

  int64_t begin(int64_t stretch) const { return std::min(stretch * Walker::kStretch, layout_.n); }

  template <class Body>
  void in_parallel(int64_t count, int64_t length, const Body& body) const {
    const int64_t grain = ceil_div(kElementsPerThread, std::max<int64_t>(1, lanes_ * length));
    torch::stable::parallel_for(0, count, grain, body);
  }

  void summarise(const Task& task, int64_t stretch, Summary& summary) const {
    walker_.summarise(task, begin(stretch), begin(stretch + 1), summary);
  }

  void merge(Summary& summary, const T* peaks, const double* totals, int64_t lanes) const {
    for (int64_t i = 0; i < lanes; ++i) {
      double total = totals[i];
      if constexpr (Op::kHasPeak) {
        if (peaks[i] > summary.peaks[i]) {
          summary.totals[i] *= op_.rescale(summary.peaks[i], peaks[i]);
          summary.peaks[i] = peaks[i];
        } else if (peaks[i] < summary.peaks[i]) {
          total *= op_.rescale(peaks[i], summary.peaks[i]);
        }
      }
      summary.totals[i] += total;
    }
  }

  // Computes the factors, which for a reducing op are the result.
  void conclude(const Task& task, Summary& summary) const {
    const auto factor = [&](int64_t i, auto span) FASTOPS_LAMBDA {
      const Vec<T> total = pad(from_doubles<T>(summary.totals + i), span, 1);
      const Vec<T> per_lane = per_lane_ ? load(per_lane_ + task.first_lane + i, span) : Vec<T>{};
      return op_.factor(load(summary.peaks + i, span), total, per_lane);
    };
    if constexpr (Op::kReduces) {
      fill(out_ + task.first_lane, 0, task.lanes, false, factor);
    } else {
      fill(summary.factors, 0, task.lanes, false, factor);
    }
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
    in_parallel(pieces, Walker::kStretch, [&](int64_t first, int64_t last) {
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
        std::fill_n(summaries[group].peaks, t.lanes, kNoPeak<T>);
        for (int64_t piece = group * stretches_; piece < (group + 1) * stretches_; ++piece) {
          merge(summaries[group], &peaks[piece * lanes_], &totals[piece * lanes_], t.lanes);
        }
        conclude(t, summaries[group]);
      }
    });

    if constexpr (!Op::kReduces) {
      in_parallel(pieces, Walker::kStretch, [&](int64_t first, int64_t last) {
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
  const In* per_lane_;
  Out* out_;
  int64_t lanes_;  // in a group
  int64_t groups_per_outer_;
  int64_t groups_;
  int64_t stretches_;
};

// Fills `operands.out` with `OpOf{scale}` along `dim`. `per_lane` is contiguous, with the dtype
// of the inputs.
template <template <class, class> class OpOf, Casts kCasts>
Tensor reduce(Operands operands, int64_t dim, double scale = 1, const Tensor* per_lane = nullptr) {
  if (operands.out.numel() == 0) {
    return operands.out;
  }
  const Layout layout = fold(operands, dim);
  dispatch<kCasts>(operands.x.scalar_type(), operands.out.scalar_type(),
                   [&]<class In, class Out>(In, Out) {
                     using Op = OpOf<Math<In>, Out>;
                     const Op op{{static_cast<Math<In>>(scale)}};
                     const auto* lane_values =
                         per_lane ? static_cast<const In*>(per_lane->const_data_ptr()) : nullptr;
                     if (layout.is_rows() && layout.n <= ShortRows<Op, In, Out>::kStretch) {
                       Reduction<ShortRows, Op, In, Out>(op, layout, operands, lane_values).run();
                     } else if (layout.is_rows()) {
                       Reduction<Rows, Op, In, Out>(op, layout, operands, lane_values).run();
                     } else {
                       Reduction<Columns, Op, In, Out>(op, layout, operands, lane_values).run();
                     }
                   });
  return operands.out;
}

}  // namespace fastops
