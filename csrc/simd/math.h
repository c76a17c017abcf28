// Elementary functions of vectors: exp, log, tanh, roots and powers. They are accurate to about one
// unit in the last place.
#pragma once

#include <cmath>
#include <limits>
#include <numbers>

#include "simd/vec.h"

namespace fastops {

template <class T>
struct FloatTraits;

template <>
struct FloatTraits<float> {
  using Integer = uint32_t;
  // The high part has few enough bits that its product with any exponent is exact.
  static constexpr float kLn2High = 0.693359375f;
  static constexpr float kLn2Low = std::numbers::ln2 - kLn2High;
  // (exp(r) - 1 - r) / r^2, fitted for the least relative error of exp on |r| <= ln(2) / 2: 3e-9.
  static constexpr std::array kExp{0.0013814602f, 0.0083687153f, 0.0416683879f, 0.166665206f,
                                   0.499999934f};
  static constexpr int kLogTerms = 4;
};

template <>
struct FloatTraits<double> {
  using Integer = uint64_t;
  static constexpr double kLn2High = 0x1.62e42feep-1;
  static constexpr double kLn2Low = 0x1.a39ef35793c76p-33;
  // The Taylor series: 1/13! down to 1/2!.
  static constexpr std::array kExp = [] {
    std::array<double, 12> terms{};
    double factorial = 1;
    for (int k = 2; k <= 13; ++k) {
      factorial *= k;
      terms[13 - k] = 1 / factorial;
    }
    return terms;
  }();
  static constexpr int kLogTerms = 10;
};

template <class T>
inline constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;

template <class T>
inline constexpr int kExponentBias = std::numeric_limits<T>::max_exponent - 1;

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();

template <class V>
FASTOPS_INLINE auto bits(V x) {
  return Vec<typename FloatTraits<Element<V>>::Integer, kWidth<Element<V>>>(x);
}

// Adding this rounds to an integer, which then sits in the low bits as a biased exponent.
template <class T>
inline constexpr T kRounder = T(1.5) * T(uint64_t{1} << kFractionBits<T>) + kExponentBias<T>;

template <class V, size_t N>
FASTOPS_INLINE V polynomial(V x, const std::array<Element<V>, N>& highest_first, Element<V> scale) {
  V sum = splat(highest_first[0] * scale);
#pragma GCC unroll 16
  for (size_t i = 1; i < N; ++i) {
    sum = sum * x + highest_first[i] * scale;
  }
  return sum;
}

// 2^k from k + kRounder. The exponent just below the normal range gives 0.
template <class V>
FASTOPS_INLINE V power_of_two(V rounded) {
  return V(bits(rounded) << kFractionBits<Element<V>>);
}

// What an exponential gives below the normal range. A subnormal number can cost a microcode assist,
// and adds nothing to a sum that holds a 1, but a probability keeps its logarithm only that way.
enum class Underflow { kToZero, kGradual };

// A gradual exponential takes a power of two that is 2^kLift too large, times a polynomial that is
// as much too small. That costs no instruction, and far below the subnormal range, as for a masked
// logit, the power is still a plain 0.
template <class T, Underflow U>
inline constexpr int kLift = U == Underflow::kGradual ? std::numeric_limits<T>::digits + 8 : 0;

template <class T, Underflow U>
inline constexpr T kUnlift = 1 / T(uint64_t{1} << kLift<T, U>);

// For x that cannot overflow, even when lifted, and for -inf and NaN.
template <Underflow U = Underflow::kToZero, class V>
FASTOPS_INLINE V exp(V x) {
  using T = Element<V>;
  using R = FloatTraits<T>;
  constexpr T kLifted = kRounder<T> + kLift<T, U>;
  x = max(splat(-(kExponentBias<T> + kLift<T, U>)*std::numbers::ln2_v<T>), x);
  const V rounded = x * std::numbers::log2e_v<T> + kLifted;
  const V k = rounded - kLifted;
  const V r = x - k * R::kLn2High - k * R::kLn2Low;
  constexpr T kOne = kUnlift<T, U>;
  return ((polynomial(r, R::kExp, kOne) * r + kOne) * r + kOne) * power_of_two(rounded);
}

// exp(x * scale) on the same terms, a third cheaper. In float its relative error is
// 1e-7 * (1 + |x * scale|), which log_softmax or a 16-bit result hides.
template <Underflow U = Underflow::kToZero, class V>
FASTOPS_INLINE V quick_exp(V x, Element<V> scale) {
  if constexpr (std::is_same_v<Element<V>, double>) {
    return exp<U>(x * scale);
  } else {
    constexpr float kLowest = -(kExponentBias<float> + kLift<float, U>);
    const V t = x * (scale * std::numbers::log2e_v<float>);
#if defined(__AVX512F__)
    // 2^r, fitted for the least relative error on [0, 1]; scalef takes the floor of t itself.
    constexpr std::array kExp2{0.00186712944f, 0.00901703165f, 0.0557999122f,
                               0.24016445f,    0.693151312f,   1.0f};
    const V r = _mm512_reduce_ps(t, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    const auto in_range = _mm512_cmp_ps_mask(t, splat(kLowest + 1), _CMP_NLT_UQ);
    return _mm512_maskz_scalef_ps(in_range, polynomial(r, kExp2, 1), t);
#else
    // 2^r, fitted for the least relative error on |r| <= 1/2.
    constexpr std::array kExp2{0.00132647273f, 0.00967151277f, 0.0555073374f,
                               0.240222421f,   0.693146978f,   1.0f};
    constexpr float kLifted = kRounder<float> + kLift<float, U>;
    const V clamped = max(splat(kLowest), t);
    const V rounded = clamped + kLifted;
    const V r = clamped - (rounded - kLifted);
    return polynomial(r, kExp2, kUnlift<float, U>) * power_of_two(rounded);
#endif
  }
}

// exp(x * scale), down to the smallest subnormal number. A 16-bit result can afford `kQuick`.
template <bool kQuick, class V>
FASTOPS_INLINE V probability(V x, Element<V> scale) {
  constexpr Underflow U = Underflow::kGradual;
  return kQuick ? quick_exp<U>(x, scale) : exp<U>(x * scale);
}

// Makes any x fit for the functions above, which then overflow up to 2^(kLift + 1/2) times early.
template <Underflow U = Underflow::kToZero, class V>
FASTOPS_INLINE V cap_exponent(V x) {
  using T = Element<V>;
  return min(splat((kExponentBias<T> + 1 - kLift<T, U>)*std::numbers::ln2_v<T>), x);
}

// A positive, normal x as 2^k * fraction, with the fraction between sqrt(1/2) and sqrt(2).
template <class V>
FASTOPS_INLINE std::pair<V, V> split_exponent(V x) {
  using T = Element<V>;
  const auto one = bits(splat(T(1)));
  const auto shifted = bits(x) + (one - bits(splat(std::numbers::sqrt2_v<T> / 2)));
  const auto exponent = shifted >> kFractionBits<T>;
  return {V(bits(splat(kRounder<T> - kExponentBias<T>)) + exponent) - kRounder<T>,
          V(bits(x) + one - (exponent << kFractionBits<T>))};
}

// For x that is finite and normal, 0 or NaN.
template <class V>
FASTOPS_INLINE V log(V x) {
  using T = Element<V>;
  using R = FloatTraits<T>;
  const auto [k, fraction] = split_exponent(x);
  const V f = fraction - 1;
  // log(1 + f) = 2 atanh(s) = 2s + 2s^3/3 + ..., and 2s = f - s f.
  const V s = f / (2 + f);
  V series{};
#pragma GCC unroll 16
  for (int i = R::kLogTerms; i > 0; --i) {
    series = (series + T(2) / T(2 * i + 1)) * (s * s);
  }
  const V result = k * R::kLn2High + (f - (s * (f - series) - k * R::kLn2Low));
  return x > 0 ? result : x - kInfinity<T>;
}

template <class V>
FASTOPS_INLINE V abs(V x) {
  return V(bits(x) & ~bits(splat(Element<V>(-0.0))));
}

// `x`, negated where `sign` has its sign bit set.
template <class V>
FASTOPS_INLINE V flip_sign(V x, V sign) {
  return V(bits(x) ^ (bits(sign) & bits(splat(Element<V>(-0.0)))));
}

template <class V>
FASTOPS_NOINLINE V tanh(V x) {
  const V decay = exp(-2 * abs(x)), s = x * x;
  // Near 0 the exponentials cancel, and Lambert's continued fraction has converged in seven terms.
  const auto is_small = s < Element<V>(0.25);
  const V above = is_small ? x * (((s + 378) * s + 17325) * s + 135135) : flip_sign(1 - decay, x);
  return above / (is_small ? ((28 * s + 3150) * s + 62370) * s + 135135 : 1 + decay);
}

template <class V>
FASTOPS_INLINE V sqrt(V x) {
  [[maybe_unused]] constexpr bool kIsFloat = std::is_same_v<Element<V>, float>;
#if defined(__AVX512F__)
  return kIsFloat ? V(_mm512_sqrt_ps(__m512(x))) : V(_mm512_sqrt_pd(__m512d(x)));
#elif defined(__AVX2__)
  return kIsFloat ? V(_mm256_sqrt_ps(__m256(x))) : V(_mm256_sqrt_pd(__m256d(x)));
#else
  for (int i = 0; i < kWidth<Element<V>>; ++i) {
    x[i] = std::sqrt(x[i]);
  }
  return x;
#endif
}

// For x that is 0, NaN, or positive and well within the normal range.
template <class V>
FASTOPS_INLINE V cbrt(V x) {
  using T = Element<V>;
  using Signed = decltype(x < x);
  // The bits of a number are nearly its logarithm, which gives x^(-1/3) to 4%.
  constexpr T kOffset = (kExponentBias<T> - 0.05) * 4 / 3 * (uint64_t{1} << kFractionBits<T>);
  V y = V(__builtin_convertvector(kOffset - __builtin_convertvector(Signed(x), V) * T(1.0 / 3),
                                  Signed));
  // Newton's method needs no division for the reciprocal.
#pragma GCC unroll 4
  for (size_t step = 0; step < sizeof(T) / 4 + 1; ++step) {
    y *= T(4.0 / 3) - x * T(1.0 / 3) * y * (y * y);
  }
  const V root = x * y * y;
  return root - (root * root * root - x) * (y * y * T(1.0 / 3));
}

// For n >= 1.
template <class V>
FASTOPS_INLINE V integer_power(V x, int n) {
  V result = x;
  while (--n > 0) {
    result *= x;
  }
  return result;
}

// For n >= 1, and x that is normal, 0, infinite or NaN.
template <class V>
FASTOPS_NOINLINE V integer_root(V x, int n) {
  using T = Element<V>;
  if (n <= 2 || n == 4) {
    return n == 1 ? x : n == 2 ? sqrt(x) : sqrt(sqrt(x));
  }
  const V guess = quick_exp(log(x), T(1) / n);
  // One step of Newton's method, in a form that cannot overflow.
  const V root = guess - (guess - x / integer_power(guess, n - 1)) / T(n);
  return ((x > 0) & (x < kInfinity<T>)) ? root : x;
}

// A real exponent. The high part has few enough bits that its product with a binary one is exact.
template <class T>
struct Exponent {
  explicit Exponent(double value)
      : rounded(value),
        high(
            std::bit_cast<T>(std::bit_cast<typename FloatTraits<T>::Integer>(rounded) >> 12 << 12)),
        low(value - high) {}

  T rounded, high, low;
};

// factor * (a / b)^p for a, b >= 0, where neither the quotient nor the power need be in range.
template <class V>
FASTOPS_NOINLINE V scaled_power(V factor, V a, V b, Exponent<Element<V>> p) {
  using T = Element<V>;
  const auto split = [](V x) FASTOPS_LAMBDA {
    const auto is_subnormal = x < std::numeric_limits<T>::min();
    const auto [k, fraction] = split_exponent(is_subnormal ? x * T(0x1p64) : x);
    const V special = x == 0 ? splat(-kInfinity<T>) : x;
    return std::pair{is_subnormal ? k - 64 : k,
                     ((x > 0) & (x < kInfinity<T>)) ? log(fraction) : special};
  };
  const auto [a_exponent, a_log] = split(a);
  const auto [b_exponent, b_log] = split(b);
  const V exponent = a_exponent - b_exponent;
  const V rest = p.rounded * (a_log - b_log);

  // The result is factor * 2^k * exp(r). Applied in two halves, k may span twice the range.
  const V limit = splat<T>(2 * (kExponentBias<T> - 1));
  const V estimate = p.rounded * exponent + rest * std::numbers::log2e_v<T>;
  const V k = min(max(estimate, -limit), limit) + kRounder<T> - kRounder<T>;
  const V r = (p.high * exponent - k + p.low * exponent) * std::numbers::ln2_v<T> + rest;
  const V half = k * T(0.5) - T(0.25) + kRounder<T>;
  const V other_half = k - (half - kRounder<T>)+kRounder<T>;
  return factor * power_of_two(half) * exp(cap_exponent(r)) * power_of_two(other_half);
}

}  // namespace fastops
