// Binds an op to the inner loops and the driver. This is the header that a dense op includes.
//
// `reduce` gives one result for each row, from a reducer alone. `reduce_and_map` gives a result in
// the shape of the input, as softmax does, from an op with three members:
//
//   reducer
//   prepare(max, sum, per_row)   a pair of values, made once for each row
//   apply(x, y, first, second)   an element of the result, from that pair
#pragma once

#include "reduce/contiguous_rows.h"
#include "reduce/driver.h"
#include "reduce/range.h"
#include "reduce/short_rows.h"
#include "reduce/strided_rows.h"

namespace fastops {

// The op whose result is its reducer's.
template <class Reducer>
struct Finalized {
  using V = typename Reducer::V;

  explicit Finalized(auto... options) : reducer(options...) {}
  FASTOPS_INLINE std::pair<V, V> prepare(V max, V sum, V) const {
    return {max, reducer.finalize(max, sum)};
  }

  Reducer reducer;
};

// The loops that only reduce depend on the reducer and not on the op, so ops share their code.
template <class Op, class In, class Out>
class OpKernel : public Kernel<OpMath<In>> {
 public:
  using T = OpMath<In>;
  using Reducer = decltype(Op::reducer);

  OpKernel(const Op& op, const Layout& layout, const Operands& operands)
      : op_(op), plan_({Reducer::kHasMax, Reducer::kIsRare, kIsPointwise<Out>}, layout, operands) {}

  void run(const Operands& operands) const { run_reduction<T>(*this, plan_, operands); }

  void update(const Tile<T>& tile, int64_t begin, int64_t end, RowStats<T>& stats) const override {
    with_loops([&](auto loops) { loops.update(op_.reducer, plan_, tile, begin, end, stats); });
    if constexpr (Reducer::kMayLeaveRange) {
      if (is_long()) {
        mark_overflows<In>(plan_.layout, tile, begin, end, stats.sum);
      }
    }
  }

  void merge(RowStats<T>& stats, const T* max, const double* sum, int64_t rows) const override {
    fastops::merge(op_.reducer, stats.max, stats.sum, max, sum, rows);
  }

  void finalize(const Tile<T>& tile, RowStats<T>& stats) const override {
    prepare(tile, stats, [&](int64_t i, auto span) FASTOPS_LAMBDA {
      return std::pair{load(stats.max + i, span), from_doubles<T>(stats.sum + i)};
    });
  }

  void write(const Tile<T>& tile, int64_t begin, int64_t end,
             const RowStats<T>& stats) const override {
    if constexpr (kIsPointwise<Out>) {
      with_loops([&](auto loops) { loops.write(op_, plan_, tile, begin, end, stats); });
    }
  }

  void update_and_finalize(const Tile<T>& tile, RowStats<T>& stats) const override {
    prepare(tile, stats, StridedRows<Reducer, In, Out>::in_registers(op_.reducer, plan_, tile));
  }

  void update_and_write(const Tile<T>& next, RowStats<T>& next_stats, const Tile<T>& tile,
                        const RowStats<T>& stats) const override {
    if constexpr (kIsPointwise<Out> && !Reducer::kIsRare) {
      ContiguousRows<Reducer, In, Out>::update_and_write(op_, plan_, next, next_stats, tile, stats);
    }
  }

 protected:
  Op op_;
  Plan plan_;

 private:
  // Whether a row takes several chunks, whose sums in double may hold what T cannot.
  bool is_long() const {
    return std::is_same_v<T, float> && !Reducer::kCancels && plan_.layout.n > plan_.chunk;
  }

  template <class Run>
  FASTOPS_INLINE void with_loops(Run run) const {
    if constexpr (!Reducer::kIsRare) {
      if (plan_.loops == Loops::kShort) {
        return run(ShortRows<Reducer, In, Out>{});
      }
    }
    plan_.loops == Loops::kStrided ? run(StridedRows<Reducer, In, Out>{})
                                   : run(ContiguousRows<Reducer, In, Out>{});
  }

  // `state(i, span)` gives the max and the sum of a vector of rows.
  template <class State>
  FASTOPS_INLINE void prepare(const Tile<T>& tile, RowStats<T>& stats, State state) const {
    // Copies stay in registers. Any store might change the originals, for all the compiler knows.
    const Op op = op_;
    const T* const given = tile.per_row;
    T* const results = tile.results;
    bool is_suspect = false;
    alignas(kVectorBytes) T sums[Reducer::kMayLeaveRange ? RowStats<T>::kPadded : 1];
    for_each_vector<T>(0, tile.rows, [&](int64_t i, auto span) FASTOPS_LAMBDA {
      auto [max, sum] = state(i, span);
      sum = pad(sum, span, 1);
      if constexpr (Reducer::kMayLeaveRange) {
        is_suspect |= any((abs(sum) < op.reducer.min_sum) | (abs(sum) == kInfinity<T>));
        store(sums + i, sum);
      }
      const Vec<T> per_row = kIsPointwise<Out> && given ? load(given + i, span) : Vec<T>{};
      const auto [first, second] = op.prepare(max, sum, per_row);
      if constexpr (kIsPointwise<Out> || Reducer::kHasMax) {
        store(stats.prepared[0] + i, first);
      }
      kIsPointwise<Out> ? store(stats.prepared[1] + i, second) : store(results + i, second, span);
    });
    if constexpr (Reducer::kMayLeaveRange) {
      if (is_suspect) {
        report_rows<In>(op.reducer, plan_.layout, tile, sums, is_long() ? stats.sum : nullptr);
      }
    }
  }
};

// Fills `operands.out` along `dim`. The op is `OpOf<T, k16Bit>{options...}`, where T is the type of
// the arithmetic, and `k16Bit` tells whether the result has 16 bits.
template <template <class, bool> class OpOf, Casts kCasts = Casts{}>
Tensor reduce_and_map(Operands operands, int64_t dim, auto... options) {
  if (operands.out.numel() == 0) {
    return operands.out;
  }
  const Layout layout = fold(operands, dim);
  const auto run = [&]<class In, class Out>(In, Out) {
    using Op = OpOf<OpMath<In>, sizeof(Out) == 2>;
    using Written = std::conditional_t<requires { &Op::apply; }, Out, NoOutput>;
    OpKernel<Op, In, Written>(Op{options...}, layout, operands).run(operands);
  };
  dispatch<kCasts>(operands.x.scalar_type(), operands.out.scalar_type(), run);
  return operands.out;
}

template <template <class> class ReducerOf>
struct Reduction {
  template <class T, bool>
  using Op = Finalized<ReducerOf<T>>;
};

inline constexpr Casts kAllCasts{.widens = true, .narrows = true};

// Reduces `dim` to size 1 with `ReducerOf<T>(options...)`.
template <template <class> class ReducerOf>
Tensor reduce(const Tensor& x, int64_t dim, ScalarType dtype, auto... options) {
  return reduce_and_map<Reduction<ReducerOf>::template Op, kAllCasts>(
      {x, x, allocate_reduced(x, dim, dtype)}, dim, options...);
}

}  // namespace fastops
