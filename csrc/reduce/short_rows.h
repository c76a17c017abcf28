// The inner loops for contiguous rows of a few vectors, which would otherwise spend their time on
// horizontal reductions and on latency. Four rows advance together, and a whole tile shares its
// horizontal reductions.
#pragma once

#include "reduce/contiguous_rows.h"

namespace fastops {

template <class Reducer, class In, class Out>
class ShortRows {
  using T = OpMath<In>;

 public:
  static FASTOPS_NOINLINE void update(const Reducer reducer, const Plan& plan, const Tile<T>& tile,
                                      int64_t, int64_t n, RowStats<T>& stats) {
    Vec<T> largest{};
    if constexpr (Reducer::kHasMax) {
      const auto key = [&](Row<In, Out> r, int64_t, int64_t i, auto span) FASTOPS_LAMBDA {
        return pad(reducer.key(load(r.x + i, span)), span, Reducer::kInitialMax);
      };
      auto keys = each_row<false>(plan, tile, Reducer::kInitialMax, max<Vec<T>>, key);
      largest = horizontal_each(keys.data(), max<Vec<T>>);
    }
    store(stats.max, largest);
    const auto summand = [&](Row<In, Out> r, int64_t row, int64_t i, auto span) FASTOPS_LAMBDA {
      const Vec<T> value =
          reducer.summand(load(r.x + i, span), load(r.y + i, span), splat(stats.max[row]));
      if constexpr (Reducer::kKeepsSummands) {
        store(stats.summands + summands_offset<Reducer>(n, row) + i, value);
      }
      return pad(value, span, 0);
    };
    constexpr bool kPrefetches = Reducer::kHasMax || !kIsPointwise<Out>;
    if constexpr (Reducer::kCancels && std::is_same_v<In, float> && sizeof(Out) != 2) {
      auto sums =
          each_row<kPrefetches>(plan, tile, 0.0, std::plus{}, [&](auto... at) FASTOPS_LAMBDA {
            const auto [low, high] = to_doubles(summand(at...));
            return low + high;
          });
      for (int row = 0; row < kWidth<T>; row += kWidth<double>) {
        store(stats.sum + row, horizontal_each(&sums[row], std::plus{}));
      }
    } else {
      auto sums = each_row<kPrefetches>(plan, tile, T{0}, std::plus{}, summand);
      double* sum = stats.sum;
      for (const Vec<double>& part : to_doubles(horizontal_each(sums.data(), std::plus{}))) {
        store(sum, part);
        sum += kWidth<double>;
      }
    }
  }

  template <class Op>
  static FASTOPS_NOINLINE void write(const Op op, const Plan& plan, const Tile<T>& tile, int64_t,
                                     int64_t n, const RowStats<T>& stats) {
    const int64_t x_ahead = prefetch_distance(plan, plan.layout.x);
    const int64_t y_ahead = prefetch_distance(plan, plan.layout.y);
    const int64_t count = tile.rows;
    for (int64_t first = 0; first < count; first += kInterleave) {
      const auto index = indices_from(first, count);
      const auto rows = rows_at(plan, tile, index);
      for_each_vector<T>(0, n, [&](int64_t i, auto span) FASTOPS_LAMBDA {
        const auto results = interleaved([&](int k) FASTOPS_LAMBDA {
          const Vec<T> second = splat(stats.prepared[1][index[k]]);
          if constexpr (Reducer::kKeepsSummands) {
            return load(stats.summands + summands_offset<Reducer>(n, index[k]) + i) * second;
          } else {
            if constexpr (!Reducer::kHasMax) {
              __builtin_prefetch(rows[k].x + i + x_ahead);
              __builtin_prefetch(rows[k].y + i + y_ahead);
              __builtin_prefetch(rows[k].out + i + count * n, 1);
            }
            return op.apply(load(rows[k].x + i, span), load(rows[k].y + i, span),
                            splat(stats.prepared[0][index[k]]), second);
          }
        });
#pragma GCC unroll 4
        for (int k = 0; k < kInterleave; ++k) {
          store(rows[k].out + i, results[k], span);
        }
      });
    }
  }

 private:
  // Rows that lie end to end are prefetched as one run. Taking turns among them would lose the
  // hardware's prefetcher, and half the bandwidth.
  struct PrefetchOrder {
    PrefetchOrder(const Strides& strides, int64_t n)
        : row_step(strides.inner == n ? kWidth<T> : strides.inner),
          pace(strides.inner == n ? kInterleave : 1) {}
    FASTOPS_INLINE int64_t offset(int k, int64_t i) const { return k * row_step + i * pace; }

    int64_t row_step, pace;
  };

  // The last row of a tile stands in for those beyond it.
  static FASTOPS_INLINE auto indices_from(int64_t first, int64_t count) {
    return interleaved([&](int k) FASTOPS_LAMBDA { return std::min(first + k, count - 1); });
  }

  static FASTOPS_INLINE auto rows_at(const Plan& plan, const Tile<T>& tile,
                                     const std::array<int64_t, kInterleave>& index) {
    return interleaved([&](int k)
                           FASTOPS_LAMBDA { return row_of<In, Out>(tile, plan.layout, index[k]); });
  }

  // For each row, a vector that combines `value(row, index, i, span)` along it.
  template <bool kPrefetches, class U, class Combine, class Value>
  static FASTOPS_INLINE auto each_row(const Plan& plan, const Tile<T>& tile, U identity,
                                      Combine combine, Value value) {
    const int64_t n = plan.layout.n, x_ahead = prefetch_distance(plan, plan.layout.x);
    const PrefetchOrder x_order(plan.layout.x, n), out_order(plan.layout.out, n);
    std::array<Vec<U>, kWidth<T>> combined;
    for (int64_t first = 0; first < kWidth<T>; first += kInterleave) {
      const auto index = indices_from(first, tile.rows);
      const auto rows = rows_at(plan, tile, index);
      auto running = interleaved([&](int) FASTOPS_LAMBDA { return splat(identity); });
      for_each_vector<T>(0, first < tile.rows ? n : 0, [&](int64_t i, auto span) FASTOPS_LAMBDA {
        running = interleaved([&](int k) FASTOPS_LAMBDA {
          if constexpr (kPrefetches) {
            __builtin_prefetch(rows[0].x + x_ahead + x_order.offset(k, i));
            if constexpr (kIsPointwise<Out>) {
              __builtin_prefetch(rows[0].out + out_order.offset(k, i), 1);
            }
          }
          return combine(value(rows[k], index[k], i, span), running[k]);
        });
      });
      constexpr int kKept = std::min(kInterleave, kWidth<T>);
#pragma GCC unroll 4
      for (int k = 0; k < kKept; ++k) {
        combined[first + k] = running[k];
      }
    }
    return combined;
  }
};

}  // namespace fastops
