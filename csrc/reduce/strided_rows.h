// The inner loops for strided rows, such as the columns of a matrix. A vector holds one element
// from each of several neighbouring rows, so no horizontal reduction is needed.
#pragma once

#include <functional>

#include "reduce/plan.h"
#include "reduce/reducer.h"

namespace fastops {

template <class Reducer, class In, class Out>
class StridedRows {
  using T = OpMath<In>;

 public:
  static void update(const Reducer& reducer, const Plan& plan, const Tile<T>& tile, int64_t begin,
                     int64_t end, RowStats<T>& stats) {
    const auto [x, y, out] = row_of<In, Out>(tile, plan.layout);
    if (kReadsOnce && plan.joined > 1) {
      return update_joined(reducer, plan, x + begin * tile.rows, tile.rows, end - begin, stats);
    }
    init(stats, tile.rows);
    accumulate(reducer, plan, {x, y, tile.rows, plan.layout.x.axis}, begin, end, stats);
  }

  // For tiny rows: a function from `(i, span)` to the max and the sum of that vector of rows.
  static FASTOPS_INLINE auto in_registers(const Reducer reducer, const Plan& plan,
                                          const Tile<T>& tile) {
    return [reducer, r = row_of<In, Out>(tile, plan.layout), layout = plan.layout](
               int64_t i, auto span) FASTOPS_LAMBDA {
      const auto each_step = [&](auto visit) FASTOPS_LAMBDA {
#pragma GCC unroll 8
        for (int64_t k = 0; k < kMaxTinyRow; ++k) {
          if (k == layout.n) {
            break;
          }
          visit(load(r.x + k * layout.x.axis + i, span), load(r.y + k * layout.y.axis + i, span));
        }
      };
      Vec<T> largest = splat(Reducer::kInitialMax), sum{};
      if constexpr (Reducer::kHasMax) {
        each_step([&](Vec<T> x, Vec<T>) FASTOPS_LAMBDA { largest = max(reducer.key(x), largest); });
      }
      each_step([&](Vec<T> x, Vec<T> y) FASTOPS_LAMBDA { sum += reducer.summand(x, y, largest); });
      return std::pair{largest, sum};
    };
  }

  template <class Op>
  static FASTOPS_NOINLINE void write(const Op op, const Plan& plan, const Tile<T>& tile,
                                     int64_t begin, int64_t end, const RowStats<T>& stats) {
    const Layout layout = plan.layout;
    const Row<In, Out> r = row_of<In, Out>(tile, layout);
    const bool non_temporal = plan.non_temporal;
    const int64_t rows = tile.rows, ahead = std::max<int64_t>(1, 1024 / rows);
    for (int64_t k = begin; k < end; ++k) {
      const In* x = r.x + k * layout.x.axis;
      const In* y = r.y + k * layout.y.axis;
      Out* out = r.out + k * layout.out.axis;
      fill(out, 0, rows, non_temporal, [&](int64_t i, auto span) FASTOPS_LAMBDA {
        __builtin_prefetch(x + i + ahead * layout.x.axis);
        if constexpr (!Reducer::kHasMax) {
          __builtin_prefetch(y + i + ahead * layout.y.axis);
        }
        if (!non_temporal) {
          __builtin_prefetch(out + i + ahead * layout.out.axis, 1);
        }
        return op.apply(load(x + i, span), load(y + i, span), load(stats.prepared[0] + i, span),
                        load(stats.prepared[1] + i, span));
      });
    }
  }

 private:
  static constexpr bool kReadsOnce = !kIsPointwise<Out> && !Reducer::kHasMax;
  static constexpr int64_t kMaxTinyRow = max_tiny_row(kIsPointwise<Out>);

  // `width` neighbouring rows, whose elements are `x_stride` apart in x.
  struct Columns {
    const In *x, *y;
    int64_t width, x_stride;
  };

  static void init(RowStats<T>& stats, int64_t rows) {
    for (int64_t i = 0; i < rows; i += kWidth<T>) {
      store(stats.max + i, splat(Reducer::kInitialMax));
      std::memset(stats.sum + i, 0, kWidth<T> * sizeof(double));
    }
  }

  static void update_joined(const Reducer& reducer, const Plan& plan, const In* x, int64_t rows,
                            int64_t n, RowStats<T>& stats) {
    const int64_t width = plan.joined * rows, steps = n / plan.joined;
    const In* rest = x + steps * width;
    init(stats, width);
    accumulate(reducer, plan, {x, x, width, width}, 0, steps, stats);
    accumulate(reducer, plan, {rest, rest, n % plan.joined * rows, width}, 0, 1, stats);
    for (int64_t half = width / 2; half >= rows; half /= 2) {
      merge(Sum<T>{}, stats.max, stats.sum, stats.max, stats.sum + half, half);
    }
  }

  static FASTOPS_NOINLINE void accumulate(const Reducer reducer, const Plan& plan, const Columns c,
                                          int64_t begin, int64_t end, RowStats<T>& stats) {
    const Layout& layout = plan.layout;
    const int64_t y_stride = layout.y.axis;
    const int64_t x_ahead = end < layout.n           ? kStridedChunk * c.x_stride
                            : c.width < layout.inner ? c.width - begin * c.x_stride
                                                     : layout.x.outer - begin * c.x_stride;
    if constexpr (kReadsOnce) {
      for (; begin + kUnroll <= end; begin += kUnroll) {
        const In* x = c.x + begin * c.x_stride;
        plan.prefetches_strided ? add_steps<true>(reducer, x, c.x_stride, c.width, stats.sum)
                                : add_steps<false>(reducer, x, c.x_stride, c.width, stats.sum);
      }
    }
    if constexpr (Reducer::kHasMax) {
      sweep(c.width, begin, end,
            [&](int64_t first, int64_t last, int64_t i, auto span) FASTOPS_LAMBDA {
              Vec<T> largest = load(stats.max + i);
              for (int64_t k = first; k < last; ++k) {
                largest = max(reducer.key(load(c.x + k * c.x_stride + i, span)), largest);
              }
              store(stats.max + i, largest);
            });
    }
    sweep(c.width, begin, end,
          [&](int64_t first, int64_t last, int64_t i, auto span) FASTOPS_LAMBDA {
            const Vec<T> largest = load(stats.max + i);
            const auto summand = [&](int64_t k) FASTOPS_LAMBDA {
              if constexpr (Reducer::kHasMax) {
                __builtin_prefetch(c.x + k * c.x_stride + i + x_ahead, 0, 2);
              }
              return reducer.summand(load(c.x + k * c.x_stride + i, span),
                                     load(c.y + k * y_stride + i, span), largest);
            };
            Vec<T> sum{};
            int64_t k = first;
            for (; k + kInterleave <= last; k += kInterleave) {
              sum += pairwise<kInterleave>([&](int j) FASTOPS_LAMBDA { return summand(k + j); },
                                           std::plus{});
            }
            for (; k < last; ++k) {
              sum += summand(k);
            }
            add_to(stats.sum + i, sum);
          });
  }

  // Adds kUnroll steps of the axis. Summands this light would spend half their time in `sweep`.
  template <bool kPrefetches>
  static FASTOPS_INLINE void add_steps(const Reducer reducer, const In* x, int64_t stride,
                                       int64_t width, double* sums) {
    for_each_vector<T>(0, width, [&](int64_t i, auto span) FASTOPS_LAMBDA {
      const auto summand = [&](int k) FASTOPS_LAMBDA {
        if constexpr (kPrefetches) {
          __builtin_prefetch(x + (k + kUnroll) * stride + i, 0, 2);
        }
        return reducer.summand(load(x + k * stride + i, span), Vec<T>{}, Vec<T>{});
      };
      add_to(sums + i, pairwise<kUnroll>(summand, std::plus{}));
    });
  }

  // Visits each vector of rows for a few steps of the axis at a time, so that its running value
  // stays in a register meanwhile.
  template <class Visit>
  static FASTOPS_INLINE void sweep(int64_t width, int64_t begin, int64_t end, Visit visit) {
    for (int64_t first = begin; first < end; first += kUnroll) {
      const int64_t last = std::min(first + kUnroll, end);
      for_each_vector<T>(0, width,
                         [&](int64_t i, auto span) FASTOPS_LAMBDA { visit(first, last, i, span); });
    }
  }
};

}  // namespace fastops
