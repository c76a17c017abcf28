// The inner loops for contiguous rows, where a vector holds neighbouring elements of one row.
#pragma once

#include <functional>

#include "reduce/plan.h"
#include "reduce/reducer.h"

namespace fastops {

// From an element to the one that takes its place in the next chunk or tile.
FASTOPS_INLINE int64_t prefetch_distance(const Plan& plan, const Strides& strides) {
  return plan.layout.n > plan.chunk ? plan.chunk : plan.tile_rows * strides.inner;
}

// Where a row's summands are kept. Each row takes whole vectors.
template <class Reducer>
FASTOPS_INLINE int64_t summands_offset(int64_t n, int64_t row) {
  constexpr int64_t W = kWidth<Element<typename Reducer::V>>;
  return Reducer::kKeepsSummands ? row * ((n + W - 1) / W * W) : 0;
}

template <class Reducer, class In, class Out>
class ContiguousRows {
  using T = OpMath<In>;

 public:
  static FASTOPS_NOINLINE void update(const Reducer& reducer, const Plan& plan, const Tile<T>& tile,
                                      int64_t begin, int64_t end, RowStats<T>& stats) {
    update(reducer, plan, tile, begin, end, stats, [](int64_t) { return [](int64_t, int64_t) {}; });
  }

  template <class Op>
  static FASTOPS_NOINLINE void write(const Op& op, const Plan& plan, const Tile<T>& tile,
                                     int64_t begin, int64_t end, const RowStats<T>& stats) {
    for (int64_t row = 0; row < tile.rows; ++row) {
      writer(op, plan, tile, row, stats)(begin, end);
    }
  }

  // One of the two is bound by arithmetic and the other by memory, so one hides behind the other.
  template <class Op>
  static FASTOPS_INLINE void update_and_write(const Op& op, const Plan& plan, const Tile<T>& next,
                                              RowStats<T>& next_stats, const Tile<T>& tile,
                                              const RowStats<T>& stats) {
    update(op.reducer, plan, next, 0, plan.layout.n, next_stats,
           [&](int64_t row) FASTOPS_LAMBDA { return writer(op, plan, tile, row, stats); });
  }

 private:
  static constexpr int64_t kStep = kUnroll * kWidth<T>;

  // `meanwhile(row)` gives work to do on each span of the axis, once that has been summed.
  template <class Meanwhile>
  static FASTOPS_INLINE void update(const Reducer reducer, const Plan& plan, const Tile<T>& tile,
                                    int64_t begin, int64_t end, RowStats<T>& stats,
                                    Meanwhile meanwhile) {
    for (int64_t row = 0; row < tile.rows; ++row) {
      const In* x = row_of<In, Out>(tile, plan.layout, row, begin).x;
      stats.max[row] = Reducer::kHasMax ? row_max(reducer, x, end - begin) : 0;
    }
    for (int64_t row = 0; row < tile.rows; ++row) {
      T* summands = stats.summands + summands_offset<Reducer>(plan.layout.n, row);
      stats.sum[row] = row_sum(reducer, plan, row_of<In, Out>(tile, plan.layout, row, begin),
                               end - begin, splat(stats.max[row]), summands, meanwhile(row));
    }
  }

  // A function that writes any span of one row.
  template <class Op>
  static FASTOPS_INLINE auto writer(const Op& op, const Plan& plan, const Tile<T>& tile,
                                    int64_t row, const RowStats<T>& stats) {
    const Layout& layout = plan.layout;
    return
        [op, r = row_of<In, Out>(tile, layout, row), first = splat(stats.prepared[0][row]),
         second = splat(stats.prepared[1][row]),
         summands = stats.summands + summands_offset<Reducer>(layout.n, row),
         is_kept = Reducer::kKeepsSummands && layout.n <= plan.chunk,
         x_ahead = prefetch_distance(plan, layout.x), y_ahead = prefetch_distance(plan, layout.y),
         out_ahead = prefetch_distance(plan, layout.out),
         non_temporal = plan.non_temporal](int64_t begin, int64_t end) FASTOPS_LAMBDA {
          if (Reducer::kKeepsSummands && is_kept) {
            return fill(r.out, begin, end, non_temporal, [&](int64_t i, auto span) FASTOPS_LAMBDA {
              return load(summands + i, span) * second;
            });
          }
          fill(r.out, begin, end, non_temporal, [&](int64_t i, auto span) FASTOPS_LAMBDA {
            if constexpr (!Reducer::kHasMax) {
              __builtin_prefetch(r.x + i + 2 * x_ahead, 0, 2);
              __builtin_prefetch(r.y + i + y_ahead, 0, 2);
              if (!non_temporal) {
                __builtin_prefetch(r.out + i + out_ahead, 1, 2);
              }
            }
            return op.apply(load(r.x + i, span), load(r.y + i, span), first, second);
          });
        };
  }

  static FASTOPS_INLINE T row_max(const Reducer reducer, const In* x, int64_t n) {
    Vec<T> largest = splat(Reducer::kInitialMax);
    int64_t i = 0;
    for (; i + kStep <= n; i += kStep) {
      const auto key = [&](int k)
                           FASTOPS_LAMBDA { return reducer.key(load(x + i + k * kWidth<T>)); };
      largest = max(pairwise<kUnroll>(key, max<Vec<T>>), largest);
    }
    for_each_vector<T>(i, n, [&](int64_t j, auto span) FASTOPS_LAMBDA {
      largest = max(pad(reducer.key(load(x + j, span)), span, Reducer::kInitialMax), largest);
    });
    return reduce_max(largest);
  }

  template <class Meanwhile>
  static FASTOPS_INLINE double row_sum(const Reducer reducer, const Plan& plan, Row<In, Out> r,
                                       int64_t n, Vec<T> max, T* __restrict summands,
                                       Meanwhile meanwhile) {
    const In* next_x = r.x + prefetch_distance(plan, plan.layout.x);
    // An output that bypasses the cache must not be fetched. Naming x instead saves a branch.
    const auto* out = plan.non_temporal ? reinterpret_cast<const Out*>(r.x) : r.out;
    const auto summand = [&](int64_t i, auto span) FASTOPS_LAMBDA {
      // This pass computes on cached data. Have memory work for the other passes meanwhile.
      if constexpr (Reducer::kHasMax) {
        __builtin_prefetch(next_x + i);
        if constexpr (kIsPointwise<Out>) {
          __builtin_prefetch(out + i, 1, 2);
        }
      }
      const Vec<T> value = reducer.summand(load(r.x + i, span), load(r.y + i, span), max);
      if constexpr (Reducer::kKeepsSummands) {
        store(summands + i, value);
      }
      return pad(value, span, 0);
    };
    Vec<double> sum{};
    int64_t i = 0;
    const auto next = [&](int k) FASTOPS_LAMBDA { return summand(i + k * kWidth<T>, Full{}); };
    for (; i + kStep <= n; i += kStep) {
      for (const Vec<double>& part : to_doubles(pairwise<kUnroll>(next, std::plus{}))) {
        sum += part;
      }
      meanwhile(i, i + kStep);
    }
    meanwhile(i, n);
    Vec<T> rest{};
    if (i + kStep / 2 <= n) {
      rest = pairwise<kUnroll / 2>(next, std::plus{});
      i += kStep / 2;
    }
    for_each_vector<T>(i, n,
                       [&](int64_t j, auto span) FASTOPS_LAMBDA { rest += summand(j, span); });
    for (const Vec<double>& part : to_doubles(rest)) {
      sum += part;
    }
    return reduce_add(sum);
  }
};

}  // namespace fastops
