// The reducers for p-norms, which sum |x|^p. Beyond the interface of reducer.h, each has:
//
//   scaled_norm(max, sum, scale)   the norm times `scale`, which may fit where the norm does not
//   gradient(x, norm, grad)        `grad` times the derivative of the norm by x, and 0 at a kink
#pragma once

#include <algorithm>
#include <cmath>

#include "reduce/range.h"
#include "reduce/reducer.h"

namespace fastops {

struct NormOptions {
  double p;
  int64_t n = 0;  // the length of the axis
  RowList* out_of_range = nullptr;
};

inline constexpr int kMaxIntegerP = 8;
// As the P of an `UnscaledNorm`, it stands for every integer from itself to `kMaxIntegerP`.
inline constexpr int kHigherP = 4;

inline bool is_order(double p, int P) {
  return P == kHigherP ? p >= P && p <= kMaxIntegerP && p == std::floor(p) : p == P;
}

// For a small integer p, in one pass and unscaled. `ScaledNorm` takes the rows that leave the
// range.
template <class T, int P>
class UnscaledNorm : public Sum<T> {
 public:
  using V = Vec<T>;
  static constexpr bool kMayLeaveRange = true;
  static constexpr T kMinSummand =
      std::numeric_limits<T>::min() / std::numeric_limits<T>::epsilon();

  UnscaledNorm(const NormOptions& options)
      : min_sum(options.n * kMinSummand),
        out_of_range(options.out_of_range),
        p_(options.p),
        min_element_(std::pow(kMinSummand, T(1) / p_)) {}

  FASTOPS_INLINE V summand(V x, V, V) const {
    if constexpr (P == kHigherP) {
      const V square = x * x, fourth = square * square;
      if (p_ == 4) {
        return fourth;
      }
      return fourth * (p_ == 5 ? abs(x) : p_ == 6 ? square : p_ == 7 ? square * abs(x) : fourth);
    }
    return P == 1 ? abs(x) : P == 2 ? x * x : x * x * abs(x);
  }

  FASTOPS_INLINE auto underflows(V x, V) const { return (abs(x) < min_element_) & (x != 0); }

  FASTOPS_INLINE V scaled_norm(V, V sum, V) const {
    if constexpr (P == kHigherP) {
      return integer_root(sum, p_);
    }
    return P == 1 ? sum : P == 2 ? sqrt(sum) : sum < kInfinity<T> ? cbrt(sum) : sum;
  }

  FASTOPS_INLINE V gradient(V x, V norm, V grad) const {
    if constexpr (P == 1) {
      return abs(x) > 0 ? flip_sign(grad, x) : V{};
    } else {
      const V ratio = x / (norm == 0 ? splat(T(1)) : norm);
      return grad * (P == 2 ? ratio : ratio * integer_power(abs(ratio), P == 3 ? 1 : p_ - 2));
    }
  }

  FASTOPS_INLINE V finalize(V max, V sum) const { return scaled_norm(max, sum, V{} + 1); }

  T min_sum;  // below which the summands that underflow may matter
  RowList* out_of_range;

 private:
  int p_;
  T min_element_;
};

// For p = inf or -inf. The sum carries any NaN, and may count the ties.
template <class T, bool kCountsTies>
class InfinityNorm : public Sum<T> {
 public:
  using V = Vec<T>;
  static constexpr bool kHasMax = true;
  static constexpr T kInitialMax = -kInfinity<T>;

  InfinityNorm(const NormOptions& options) : sign_(options.p < 0 ? -0.0 : 0.0) {}

  FASTOPS_INLINE V key(V x) const { return V(bits(abs(x)) | bits(splat(sign_))); }
  FASTOPS_INLINE V summand(V x, V, V max) const {
    if constexpr (kCountsTies) {
      return key(x) == max ? splat(T(1)) : x == x ? V{} : x;
    } else {
      return key(x);
    }
  }
  double rescale(T, T) const { return !kCountsTies; }

  FASTOPS_INLINE V scaled_norm(V max, V sum, V scale) const {
    return sum == sum ? abs(max) * scale : sum;
  }
  FASTOPS_INLINE V gradient(V x, V norm, V grad) const {
    return ((abs(x) == norm) & (x != 0)) ? flip_sign(grad, x) : V{};
  }
  FASTOPS_INLINE V finalize(V max, V sum) const { return scaled_norm(max, sum, V{} + 1); }

 private:
  T sign_;
};

// For any finite p and any data: the sum of (|x| / max)^p. Its steps are out of line and branch on
// the kind of p, which keeps the time to build within bounds.
template <class T>
class ScaledNorm : public Sum<T> {
 public:
  using V = Vec<T>;
  static constexpr bool kHasMax = true;
  static constexpr bool kIsRare = true;
  static constexpr T kInitialMax = -kInfinity<T>;

  ScaledNorm(const NormOptions& options)
      : integer_p_(options.p >= 0 && options.p <= kMaxIntegerP && options.p == std::floor(options.p)
                       ? options.p
                       : -1),
        kept_bits_(std::bit_cast<Integer>(kInfinity<T>) |
                   (integer_p_ < 0 ? (Integer{1} << kFractionBits<T>)-1 : 0)),
        sign_bit_(std::bit_cast<Integer>(options.p < 0 ? T(-0.0) : T(0))),
        p_(options.p),
        inverse_p_(1 / options.p),
        p_minus_1_(options.p - 1) {}

  // Under a negative p the smallest element counts most. Under an integer p the max is rounded down
  // to a power of two, so that dividing by it is exact.
  FASTOPS_INLINE V key(V x) const { return V((bits(x) & kept_bits_) | sign_bit_); }

  FASTOPS_NOINLINE V summand(V x, V, V max) const {
    const V one = splat(T(1));
    if (integer_p_ > 0) {
      return integer_power(abs(x) * reciprocal(max), integer_p_);
    }
    if (integer_p_ == 0) {
      return x == 0 ? V{} : one;
    }
    // From p = 1 on, a ratio that underflows adds nothing, and the root hides the rounding.
    const V power = p_.rounded >= 1 ? exp(log(abs(x) / max) * p_.rounded)
                                    : scaled_power(one, abs(x), abs(max), p_);
    return key(x) == max ? one : power;
  }

  FASTOPS_NOINLINE double rescale(T max, T new_max) const {
    if (integer_p_ >= 0) {
      return integer_p_
                 ? integer_power(double{divisor(splat(max))[0]} * reciprocal(splat(new_max))[0],
                                 integer_p_)
                 : 1;
    }
    const double logarithm = std::log(std::abs(double{max})) - std::log(std::abs(double{new_max}));
    return max == kInitialMax ? 0 : std::exp(logarithm * (double{p_.high} + p_.low));
  }

  FASTOPS_NOINLINE V scaled_norm(V max, V sum, V scale) const {
    if (integer_p_ >= 0) {
      return integer_p_ ? divisor(max) * scale * integer_root(sum, integer_p_) : sum * scale;
    }
    const V extreme = sum == sum ? abs(max) * scale : sum;
    const V scaled = scaled_power(extreme, sum, splat(T(1)), inverse_p_);
    return ((extreme > 0) & (extreme < kInfinity<T>)) ? scaled : extreme;
  }

  FASTOPS_NOINLINE V gradient(V x, V norm, V grad) const {
    if (integer_p_ >= 2) {
      const V ratio = x / (norm == 0 ? splat(T(1)) : norm);
      return grad * (integer_p_ == 2 ? ratio : ratio * integer_power(abs(ratio), integer_p_ - 2));
    }
    if (integer_p_ >= 0) {
      return abs(x) > 0 ? flip_sign(grad, x) * T(integer_p_) : V{};
    }
    const V at_zero = norm == norm ? V{} : norm;
    return x == 0 ? at_zero : scaled_power(flip_sign(grad, x), abs(x), norm, p_minus_1_);
  }

  FASTOPS_INLINE V finalize(V max, V sum) const { return scaled_norm(max, sum, V{} + 1); }

  // The max under an integer p, kept where it and its reciprocal are normal.
  static FASTOPS_INLINE V divisor(V max) {
    constexpr T kLowest = std::numeric_limits<T>::min();
    return min(fastops::max(max, splat(kLowest)), splat(1 / kLowest));
  }
  static FASTOPS_INLINE V reciprocal(V max) {
    return V(2 * bits(splat(T(1))) - bits(divisor(max)));
  }

 private:
  using Integer = typename FloatTraits<T>::Integer;

  int integer_p_;  // p, or -1 unless that is a small integer
  Integer kept_bits_, sign_bit_;
  Exponent<T> p_, inverse_p_, p_minus_1_;
};

}  // namespace fastops
