// The arithmetic of a p-norm: reduction ops for the sum of |x|^p, which also give
//
//   norm(peak, total, shrink)   the norm times `shrink`, which may fit where the norm does not
//   slope(x, norm, weight)      `weight` times the derivative of the norm by x: 0 at a kink
//   share(grad, total)          the weight for one element, where ties share the gradient
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>

#include "reduction.h"
#include "simd_math.h"

namespace fastops {

struct Order {
  double p;
  int64_t n = 0;  // the length of the axis
  std::atomic<bool>* out_of_range = nullptr;
};

// For p = 1, 2 or 3, in one pass and unscaled. If that leaves the range, `AnyPowers` must follow.
template <class T, int P>
class SmallPowers : public PlainSum<T> {
 public:
  using V = Vec<T>;
  static constexpr bool kMayLeaveRange = true;
  static constexpr T kLeastTerm = std::numeric_limits<T>::min() / std::numeric_limits<T>::epsilon();

  explicit SmallPowers(const Order& order)
      : least_total_(order.n * kLeastTerm),
        least_element_(std::pow(kLeastTerm, T(1) / P)),
        out_of_range_(order.out_of_range) {}

  FASTOPS_INLINE V term(V x, V, V) const {
    return P == 1 ? abs(x) : P == 2 ? x * x : x * x * abs(x);
  }

  // Whether a total may have underflowed. One that has overflowed needs no second look.
  FASTOPS_INLINE bool doubts(V total) const {
    if (!any((abs(total) < least_total_) | (abs(total) == kInfinity<T>))) [[likely]] {
      return false;
    }
    if (any(abs(total) == kInfinity<T>)) {
      give_up();
    }
    return true;
  }
  FASTOPS_INLINE auto underflows(V x, V) const { return (abs(x) < least_element_) & (x != 0); }
  void give_up() const { out_of_range_->store(true, std::memory_order_relaxed); }

  FASTOPS_INLINE V norm(V, V total, V) const {
    return P == 1 ? total : P == 2 ? sqrt(total) : cbrt(total);
  }

  FASTOPS_INLINE V slope(V x, V norm, V weight) const {
    if constexpr (P == 1) {
      return abs(x) > 0 ? flip_sign(weight, x) : V{};
    } else {
      const V ratio = x / (norm == 0 ? splat(T(1)) : norm);
      return weight * (P == 2 ? ratio : ratio * abs(ratio));
    }
  }

  FASTOPS_INLINE V share(V grad, V) const { return grad; }

 private:
  T least_total_, least_element_;
  std::atomic<bool>* out_of_range_;
};

// For p = inf or -inf. The total carries any NaN, and may count the ties.
template <class T, bool kCountsTies>
class ExtremePowers : public PlainSum<T> {
 public:
  using V = Vec<T>;
  static constexpr bool kHasPeak = true;
  static constexpr T kNoPeak = -kInfinity<T>;

  explicit ExtremePowers(const Order& order) : sign_(order.p < 0 ? -0.0 : 0.0) {}

  FASTOPS_INLINE V height(V x) const { return V(bits(abs(x)) | bits(splat(sign_))); }
  FASTOPS_INLINE V term(V x, V, V peak) const {
    if constexpr (kCountsTies) {
      return height(x) == peak ? splat(T(1)) : x == x ? V{} : x;
    } else {
      return height(x);
    }
  }
  double rescale(T, T) const { return !kCountsTies; }

  FASTOPS_INLINE V norm(V peak, V total, V shrink) const {
    return total == total ? abs(peak) * shrink : total;
  }
  FASTOPS_INLINE V slope(V x, V norm, V weight) const {
    return (abs(x) == norm) & (x != 0) ? flip_sign(weight, x) : V{};
  }
  FASTOPS_INLINE V share(V grad, V total) const { return grad / total; }

 private:
  T sign_;
};

// For any finite p and any data: the sum of (|x| / peak)^p. Its steps are out of line and branch on
// the kind of p, which keeps the time to build within bounds.
template <class T>
class AnyPowers : public PlainSum<T> {
 public:
  using V = Vec<T>;
  static constexpr bool kHasPeak = true;
  static constexpr bool kIsRare = true;
  static constexpr T kNoPeak = -kInfinity<T>;

  explicit AnyPowers(const Order& order)
      : whole_(order.p >= 0 && order.p <= kMaxWhole && order.p == std::floor(order.p) ? order.p
                                                                                      : -1),
        kept_bits_(std::bit_cast<Integer>(kInfinity<T>) |
                   (whole_ < 0 ? (Integer{1} << kFractionBits<T>)-1 : 0)),
        sign_bit_(std::bit_cast<Integer>(order.p < 0 ? T(-0.0) : T(0))),
        p_(order.p),
        root_(1 / order.p),
        slope_(order.p - 1) {}

  // Under a negative p the smallest element counts most. Under a whole p the peak is rounded down
  // to a power of two, so that dividing by it is exact.
  FASTOPS_INLINE V height(V x) const { return V((bits(x) & kept_bits_) | sign_bit_); }

  FASTOPS_CALLED V term(V x, V, V peak) const {
    const V one = splat(T(1));
    if (whole_ > 0) {
      return whole_power(abs(x) * unit(peak), whole_);
    }
    if (whole_ == 0) {
      return x == 0 ? V{} : one;
    }
    return height(x) == peak ? one : scaled_power(one, abs(x), abs(peak), p_);
  }

  FASTOPS_CALLED double rescale(T peak, T top) const {
    if (whole_ >= 0) {
      return whole_ ? whole_power(double{anchor(splat(peak))[0]} * unit(splat(top))[0], whole_) : 1;
    }
    const double logarithm = std::log(std::abs(double{peak})) - std::log(std::abs(double{top}));
    return peak == kNoPeak ? 0 : std::exp(logarithm * (double{p_.high} + p_.low));
  }

  FASTOPS_CALLED V norm(V peak, V total, V shrink) const {
    if (whole_ >= 0) {
      return whole_ ? anchor(peak) * shrink * whole_root(total) : total * shrink;
    }
    const V extreme = total == total ? abs(peak) * shrink : total;
    const V scaled = scaled_power(extreme, total, splat(T(1)), root_);
    return (extreme > 0) & (extreme < kInfinity<T>) ? scaled : extreme;
  }

  FASTOPS_CALLED V slope(V x, V norm, V weight) const {
    if (whole_ >= 2) {
      const V ratio = x / (norm == 0 ? splat(T(1)) : norm);
      return weight * (whole_ == 2 ? ratio : ratio * whole_power(abs(ratio), whole_ - 2));
    }
    if (whole_ >= 0) {
      return abs(x) > 0 ? flip_sign(weight, x) * T(whole_) : V{};
    }
    const V at_zero = norm == norm ? V{} : norm;
    return x == 0 ? at_zero : scaled_power(flip_sign(weight, x), abs(x), norm, slope_);
  }

  FASTOPS_INLINE V share(V grad, V) const { return grad; }

  // The peak under a whole p, kept where it and its reciprocal, the unit, are normal.
  static FASTOPS_INLINE V anchor(V peak) {
    constexpr T kLowest = std::numeric_limits<T>::min();
    return min(max(peak, splat(kLowest)), splat(1 / kLowest));
  }
  static FASTOPS_INLINE V unit(V peak) { return V(2 * bits(splat(T(1))) - bits(anchor(peak))); }

 private:
  using Integer = typename Real<T>::Integer;
  static constexpr int kMaxWhole = 8;

  V whole_root(V total) const {
    if (whole_ <= 2) {
      return whole_ == 1 ? total : sqrt(total);
    }
    const V guess = quick_exp(log(total), root_.rounded);
    // One step of Newton's method.
    const V below = whole_power(guess, whole_ - 1);
    const V root = guess - (below * guess - total) / (T(whole_) * below);
    return (total > 0) & (total < kInfinity<T>) ? root : total;
  }

  int whole_;  // p, or -1 unless that is a small whole number
  Integer kept_bits_, sign_bit_;
  Exponent<T> p_, root_, slope_;
};

}  // namespace fastops
