// The inner loops for lanes that lie along memory.
#pragma once

#include <algorithm>
#include <functional>

#include "walker.h"

namespace fastops {

template <class Op, class In, class Out>
class Rows {
 public:
  using T = Math<In>;
  static constexpr bool kCanOverlap = !Op::kReduces && !Op::kIsRare;
  static constexpr bool kCanShortcut = false;
  static constexpr bool kCanSplit = true;
  static constexpr int64_t kMaxLanes = kWidth<T>;
  // A stretch stays in L1 between the pass for its peak and the pass for its total.
  static constexpr int64_t kStretch = 16384 / sizeof(T);

  struct Summary : LaneSummary<T, kMaxLanes> {
    alignas(kVectorBytes) T terms[Op::kScalesTerms ? kStretch : 1];
  };

  Rows(Op op, const Layout& layout, bool around_cache)
      : op_(op),
        layout_(layout),
        lanes_(std::clamp<int64_t>(kStretch / 2 / layout.n, 1, kMaxLanes)),
        around_cache_(around_cache && layout.n * sizeof(Out) >= kShortestRunAroundCache) {}

  int64_t stretch() const { return kStretch; }

  // Rows go several at a time if they fit, to overlap their latencies and share one logarithm.
  int64_t lanes_per_group() const { return lanes_; }

  void summarise(const Group<In, Out>& group, int64_t begin, int64_t end, Summary& summary) const {
    summarise(group, begin, end, summary, [](int64_t) { return [](int64_t, int64_t) {}; });
  }

  void write(const Group<In, Out>& group, int64_t begin, int64_t end,
             const Summary& summary) const {
    for (int64_t lane = 0; lane < group.lanes; ++lane) {
      writer(group, lane, summary)(begin, end);
    }
  }

  // Stores around the cache must come in whole lines.
  bool overlaps() const {
    return layout_.n <= kStretch && (!around_cache_ || layout_.n * sizeof(Out) % kCacheLine == 0);
  }

  // One of the two is bound by arithmetic and the other by memory, so one hides behind the other.
  void summarise_and_write(const Group<In, Out>& group, Summary& summary,
                           const Group<In, Out>& earlier, const Summary& concluded) const {
    summarise(group, 0, layout_.n, summary,
              [&](int64_t lane) FASTOPS_LAMBDA { return writer(earlier, lane, concluded); });
  }

 protected:
  Group<In, Out> row(const Group<In, Out>& group, int64_t lane, int64_t begin) const {
    return {group.x + lane * layout_.x.inner + begin, group.y + lane * layout_.y.inner + begin,
            group.out + lane * layout_.out.inner + (Op::kReduces ? 0 : begin), 1};
  }

  // Each row's terms take whole vectors.
  int64_t first_term(int64_t lane) const {
    return Op::kScalesTerms ? lane * ((layout_.n + kWidth<T> - 1) / kWidth<T> * kWidth<T>) : 0;
  }

  // From an element to the one that takes its place in the next call.
  int64_t ahead(const Strides& strides) const {
    return layout_.n > kStretch ? kStretch : lanes_ * strides.inner;
  }

  Op op_;
  Layout layout_;
  int64_t lanes_;
  bool around_cache_;

 private:
  static constexpr int64_t kStep = kUnroll * kWidth<T>;

  // `sideline(lane)` gives work to do on each span of the axis, once that has been summed.
  template <class Sideline>
  FASTOPS_INLINE void summarise(const Group<In, Out>& group, int64_t begin, int64_t end,
                                Summary& summary, Sideline sideline) const {
    for (int64_t lane = 0; lane < group.lanes; ++lane) {
      summary.peaks[lane] = Op::kHasPeak ? peak(row(group, lane, begin).x, end - begin) : 0;
    }
    for (int64_t lane = 0; lane < group.lanes; ++lane) {
      summary.totals[lane] = total(row(group, lane, begin), end - begin, summary.peaks[lane],
                                   summary.terms + first_term(lane), sideline(lane));
    }
  }

  // A function that writes any span of one row.
  FASTOPS_INLINE auto writer(const Group<In, Out>& group, int64_t lane,
                             const Summary& summary) const {
    return [op = op_, r = row(group, lane, 0), peak = splat(summary.peaks[lane]),
            factor = splat(summary.factors[lane]), terms = summary.terms + first_term(lane),
            kept = Op::kScalesTerms && layout_.n <= kStretch, x_ahead = ahead(layout_.x),
            y_ahead = ahead(layout_.y), out_ahead = ahead(layout_.out),
            around_cache = around_cache_](int64_t begin, int64_t end) FASTOPS_LAMBDA {
      if (kept) {
        fill(r.out, begin, end, around_cache,
             [&](int64_t i, auto span) FASTOPS_LAMBDA { return load(terms + i, span) * factor; });
        return;
      }
      fill(r.out, begin, end, around_cache, [&](int64_t i, auto span) FASTOPS_LAMBDA {
        if constexpr (!Op::kHasPeak) {
          __builtin_prefetch(r.x + i + 2 * x_ahead, 0, 2);
          __builtin_prefetch(r.y + i + y_ahead, 0, 2);
          if (!around_cache) {
            __builtin_prefetch(r.out + i + out_ahead, 1, 2);
          }
        }
        return op.finish(load(r.x + i, span), load(r.y + i, span), peak, factor);
      });
    };
  }

  FASTOPS_INLINE T peak(const In* x, int64_t n) const {
    const Op op = op_;
    Vec<T> peak = splat(Op::kNoPeak);
    int64_t i = 0;
    for (; i + kStep <= n; i += kStep) {
      // A NaN may hide its neighbours here, but it makes the total NaN in any case.
      const auto item = [&](int k)
                            FASTOPS_LAMBDA { return op.height(load(x + i + k * kWidth<T>)); };
      peak = max(pairwise<kUnroll>(item, max<Vec<T>>), peak);
    }
    for_each_vector<T>(i, n, [&](int64_t j, auto span) FASTOPS_LAMBDA {
      peak = max(pad(op.height(load(x + j, span)), span, Op::kNoPeak), peak);
    });
    return max_across(peak);
  }

  template <class Sideline>
  FASTOPS_INLINE double total(Group<In, Out> r, int64_t n, T row_peak, T* __restrict terms,
                              Sideline sideline) const {
    const Op op = op_;
    const Vec<T> peak = splat(row_peak);
    const In* next_x = r.x + ahead(layout_.x);
    // An output that bypasses the cache must not be fetched. Naming x instead saves a branch.
    const auto* out = around_cache_ ? reinterpret_cast<const Out*>(r.x) : r.out;
    const auto term = [&](int64_t i, auto span) FASTOPS_LAMBDA {
      // This pass computes on cached data. Have memory work for the other passes meanwhile.
      if constexpr (Op::kHasPeak) {
        __builtin_prefetch(next_x + i);
        if constexpr (!Op::kReduces) {
          __builtin_prefetch(out + i, 1, 2);
        }
      }
      const Vec<T> value = op.term(load(r.x + i, span), load(r.y + i, span), peak);
      if constexpr (Op::kScalesTerms) {
        store(terms + i, value);
      }
      return pad(value, span, 0);
    };
    Vec<double> steps{};
    int64_t i = 0;
    const auto next_term = [&](int k) FASTOPS_LAMBDA { return term(i + k * kWidth<T>, Whole{}); };
    for (; i + kStep <= n; i += kStep) {
      for (const Vec<double>& part : to_doubles(pairwise<kUnroll>(next_term, std::plus{}))) {
        steps += part;
      }
      sideline(i, i + kStep);
    }
    sideline(i, n);
    Vec<T> rest{};
    if (i + kStep / 2 <= n) {
      rest = pairwise<kUnroll / 2>(next_term, std::plus{});
      i += kStep / 2;
    }
    for_each_vector<T>(i, n, [&](int64_t j, auto span) FASTOPS_LAMBDA { rest += term(j, span); });
    for (const Vec<double>& part : to_doubles(rest)) {
      steps += part;
    }
    return sum_across(steps);
  }
};

// A row of a few vectors would spend its time on horizontal reductions and on the latency of its
// terms. Here four rows advance together, and a whole group shares its horizontal reductions.
template <class Op, class In, class Out>
class ShortRows : public Rows<Op, In, Out> {
  using Base = Rows<Op, In, Out>;

 public:
  using T = Math<In>;
  static constexpr bool kCanOverlap = false;
  static constexpr bool kCanSplit = false;
  static constexpr int64_t kStretch = std::min(kUnroll * kWidth<T>, Op::kHasPeak   ? 80
                                                                    : Op::kReduces ? 128
                                                                                   : 48);

  using Base::Base;

  void summarise(const Group<In, Out>& group, int64_t, int64_t n,
                 typename Base::Summary& summary) const {
    const Op op = this->op_;
    Vec<T> peaks{};
    if constexpr (Op::kHasPeak) {
      const auto element = [&](Group<In, Out> r, int64_t, int64_t i, auto span) FASTOPS_LAMBDA {
        return pad(op.height(load(r.x + i, span)), span, Op::kNoPeak);
      };
      auto highest = each_row<false>(group, n, Op::kNoPeak, max<Vec<T>>, element);
      peaks = across_each(highest.data(), max<Vec<T>>);
    }
    store(summary.peaks, peaks);
    const auto term = [&](Group<In, Out> r, int64_t lane, int64_t i, auto span) FASTOPS_LAMBDA {
      const Vec<T> value =
          op.term(load(r.x + i, span), load(r.y + i, span), splat(summary.peaks[lane]));
      if constexpr (Op::kScalesTerms) {
        store(summary.terms + this->first_term(lane) + i, value);
      }
      return pad(value, span, 0);
    };
    constexpr bool kPrefetches = Op::kHasPeak || Op::kReduces;
    if constexpr (Op::kCancels && std::is_same_v<Out, float>) {
      auto sums = each_row<kPrefetches>(group, n, 0.0, std::plus{}, [&](auto... at) FASTOPS_LAMBDA {
        const auto [low, high] = to_doubles(term(at...));
        return low + high;
      });
      for (int lane = 0; lane < kWidth<T>; lane += kWidth<double>) {
        store(summary.totals + lane, across_each(&sums[lane], std::plus{}));
      }
    } else {
      auto sums = each_row<kPrefetches>(group, n, T{0}, std::plus{}, term);
      double* totals = summary.totals;
      for (const Vec<double>& part : to_doubles(across_each(sums.data(), std::plus{}))) {
        store(totals, part);
        totals += kWidth<double>;
      }
    }
  }

  void write(const Group<In, Out>& group, int64_t, int64_t n,
             const typename Base::Summary& summary) const {
    const Op op = this->op_;
    const int64_t x_ahead = this->ahead(this->layout_.x);
    const int64_t y_ahead = this->ahead(this->layout_.y);
    for (int64_t first = 0; first < group.lanes; first += kTogether) {
      const auto lanes = lanes_from(first, group);
      const auto rows =
          together([&](int k) FASTOPS_LAMBDA { return this->row(group, lanes[k], 0); });
      for_each_vector<T>(0, n, [&](int64_t i, auto span) FASTOPS_LAMBDA {
        const auto results = together([&](int k) FASTOPS_LAMBDA {
          const Vec<T> factor = splat(summary.factors[lanes[k]]);
          if constexpr (Op::kScalesTerms) {
            return load(summary.terms + this->first_term(lanes[k]) + i) * factor;
          }
          if constexpr (!Op::kHasPeak) {
            __builtin_prefetch(rows[k].x + i + x_ahead);
            __builtin_prefetch(rows[k].y + i + y_ahead);
            __builtin_prefetch(rows[k].out + i + group.lanes * n, 1);
          }
          return op.finish(load(rows[k].x + i, span), load(rows[k].y + i, span),
                           splat(summary.peaks[lanes[k]]), factor);
        });
#pragma GCC unroll 4
        for (int k = 0; k < kTogether; ++k) {
          store(rows[k].out + i, results[k], span);
        }
      });
    }
  }

 private:
  // Rows that lie end to end are fetched as one run. Taking turns among them would lose the
  // hardware's prefetcher, and half the bandwidth.
  struct Fetcher {
    Fetcher(const Strides& strides, int64_t n)
        : row_step(strides.inner == n ? kWidth<T> : strides.inner),
          pace(strides.inner == n ? kTogether : 1) {}
    FASTOPS_INLINE int64_t offset(int k, int64_t i) const { return k * row_step + i * pace; }

    int64_t row_step, pace;
  };

  // The last row of a group stands in for those beyond it.
  static FASTOPS_INLINE auto lanes_from(int64_t first, const Group<In, Out>& group) {
    return together([&](int k) FASTOPS_LAMBDA { return std::min(first + k, group.lanes - 1); });
  }

  // For each row, a vector that combines `value(row, lane, i, span)` along it.
  template <bool kPrefetches, class U, class Combine, class Value>
  FASTOPS_INLINE auto each_row(const Group<In, Out>& group, int64_t n, U identity, Combine combine,
                               Value value) const {
    const int64_t x_ahead = this->ahead(this->layout_.x);
    const Fetcher x_fetcher(this->layout_.x, n), out_fetcher(this->layout_.out, n);
    std::array<Vec<U>, kWidth<T>> combined;
    for (int64_t first = 0; first < kWidth<T>; first += kTogether) {
      const auto lanes = lanes_from(first, group);
      const auto rows =
          together([&](int k) FASTOPS_LAMBDA { return this->row(group, lanes[k], 0); });
      auto running = together([&](int) FASTOPS_LAMBDA { return splat(identity); });
      for_each_vector<T>(0, first < group.lanes ? n : 0, [&](int64_t i, auto span) FASTOPS_LAMBDA {
        running = together([&](int k) FASTOPS_LAMBDA {
          if constexpr (kPrefetches) {
            __builtin_prefetch(rows[0].x + x_ahead + x_fetcher.offset(k, i));
            if constexpr (!Op::kReduces) {
              __builtin_prefetch(rows[0].out + out_fetcher.offset(k, i), 1);
            }
          }
          return combine(value(rows[k], lanes[k], i, span), running[k]);
        });
      });
      constexpr int kKept = std::min(kTogether, kWidth<T>);
#pragma GCC unroll 4
      for (int k = 0; k < kKept; ++k) {
        combined[first + k] = running[k];
      }
    }
    return combined;
  }
};

}  // namespace fastops
