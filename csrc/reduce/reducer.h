// The reducer interface, which the dense driver (reduce/) and the segment driver (segment/) share.
//
// The state of a reduction is a pair (max, sum), with the sum kept relative to the max so that it
// cannot overflow. A reducer is a small struct that derives from `Sum`, and redefines what differs:
//
//   init       kInitialMax            with a sum of 0, the state of no elements
//   update     key(x)                 a first pass over a chunk finds the largest key,
//              summand(x, y, max)     and a second adds these up; `y` is an op's second input
//   merge      rescale(max, new_max)  the factor that makes a sum relative to a larger max
//   finalize   finalize(max, sum)     the result
//
// A key may hide a NaN, so the sum must carry it.
#pragma once

#include <cmath>
#include <limits>

#include "simd/math.h"
#include "simd/memory.h"

namespace fastops {

template <class T>
struct Sum {
  using V = Vec<T>;
  // If not, there is no first pass, and `key` and `rescale` go unused.
  static constexpr bool kHasMax = false;
  // Being finite, it can be subtracted from -inf.
  static constexpr T kInitialMax = std::numeric_limits<T>::lowest();

  // The rest are for the dense driver alone.
  // The summands may cancel, so short rows are summed in double.
  static constexpr bool kCancels = false;
  // The op's result is each summand times a factor, so they are worth keeping in L1.
  static constexpr bool kKeepsSummands = false;
  // The sum is unscaled. range.h finds the rows that it cannot hold.
  static constexpr bool kMayLeaveRange = false;
  // It seldom runs, so the fastest loops are not worth the time that they take to build.
  static constexpr bool kIsRare = false;

  FASTOPS_INLINE V key(V x) const { return x; }
  FASTOPS_INLINE V summand(V x, V, V) const { return x; }
  FASTOPS_INLINE V finalize(V, V sum) const { return sum; }
};

// The largest element, or the smallest.
template <class T>
struct Extremum : Sum<T> {
  using V = Vec<T>;
  static constexpr bool kHasMax = true;
  static constexpr T kInitialMax = -kInfinity<T>;

  explicit Extremum(bool is_min) : sign(is_min ? -1 : 1) {}
  FASTOPS_INLINE V key(V x) const { return x * sign; }
  FASTOPS_INLINE V summand(V x, V, V) const { return x == x ? V{} : x; }
  double rescale(T, T) const { return 1; }
  FASTOPS_INLINE V finalize(V max, V sum) const { return sum == sum ? max * sign : sum; }

  T sign;
};

// The sum of exp((x - max) * scale), which is NaN if the max is +inf.
template <class T, bool kQuick>
struct SumExp : Sum<T> {
  using V = Vec<T>;
  static constexpr bool kHasMax = true;

  SumExp(double scale = 1) : scale(scale) {}
  FASTOPS_INLINE V scaled_exp(V x) const { return kQuick ? quick_exp(x, scale) : exp(x * scale); }
  FASTOPS_INLINE V summand(V x, V, V max) const { return scaled_exp(x - max); }
  double rescale(double max, double new_max) const { return std::exp((max - new_max) * scale); }

  T scale;
};

// Here +inf has a result of its own, and only NaN gives NaN.
template <class T, bool kQuick>
struct LogSumExp : SumExp<T, kQuick> {
  using V = Vec<T>;
  FASTOPS_INLINE V summand(V x, V, V max) const {
    return this->scaled_exp(x == max ? V{} : x - max);
  }
  FASTOPS_INLINE V finalize(V max, V sum) const { return max + log(sum); }
};

// Merges `count` other states into as many, in double.
template <class Reducer, class T>
FASTOPS_NOINLINE void merge(const Reducer& reducer, T* max, double* sum, const T* other_max,
                            const double* other_sum, int64_t count) {
  if constexpr (Reducer::kHasMax) {
    for (int64_t i = 0; i < count; ++i) {
      double other = other_sum[i];
      if (other_max[i] > max[i]) {
        sum[i] *= reducer.rescale(max[i], other_max[i]);
        max[i] = other_max[i];
      } else if (other_max[i] < max[i]) {
        other *= reducer.rescale(other_max[i], max[i]);
      }
      sum[i] += other;
    }
  } else {
    for_each_vector<double>(0, count, [&](int64_t i, auto span) FASTOPS_LAMBDA {
      store(sum + i, load(sum + i, span) + load(other_sum + i, span), span);
    });
  }
}

// Adds `v` to as many doubles.
template <class V>
FASTOPS_INLINE void add_to(double* sums, V v) {
  for (const Vec<double>& part : to_doubles(v)) {
    store(sums, load(sums) + part);
    sums += kWidth<double>;
  }
}

}  // namespace fastops
