// exp and log on vectors, to about one unit in the last place.
#pragma once

#include <limits>
#include <numbers>

#include "simd.h"

namespace fastops {

template <class T>
struct Real;

template <>
struct Real<float> {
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
struct Real<double> {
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

// Adding this rounds to an integer, which then sits in the low bits as a biased exponent.
template <class T>
inline constexpr T kRounder = T(1.5) * T(uint64_t{1} << kFractionBits<T>) + kExponentBias<T>;

template <class V, size_t N>
FASTOPS_INLINE V polynomial(V x, const std::array<Element<V>, N>& highest_first) {
  V sum = splat(highest_first[0]);
#pragma GCC unroll 16
  for (size_t i = 1; i < N; ++i) {
    sum = sum * x + highest_first[i];
  }
  return sum;
}

// 2^k from k + kRounder. The exponent just below the normal range gives 0.
template <class V>
FASTOPS_INLINE V power_of_two(V rounded) {
  using T = Element<V>;
  return V(Vec<typename Real<T>::Integer, kWidth<T>>(rounded) << kFractionBits<T>);
}

// For x that cannot overflow, -inf and NaN. Results below the normal range are 0: subnormals would
// cost a microcode assist each, and masked logits are full of them.
template <class V>
FASTOPS_INLINE V exp(V x) {
  using T = Element<V>;
  using R = Real<T>;
  x = max(splat(-kExponentBias<T> * std::numbers::ln2_v<T>), x);
  const V rounded = x * std::numbers::log2e_v<T> + kRounder<T>;
  const V k = rounded - kRounder<T>;
  const V r = x - k * R::kLn2High - k * R::kLn2Low;
  return ((polynomial(r, R::kExp) * r + 1) * r + 1) * power_of_two(rounded);
}

// exp(x * scale) on the same terms, a third cheaper. In float its relative error is
// 1e-7 * (1 + |x * scale|), which log_softmax or a 16-bit result hides.
template <class V>
FASTOPS_INLINE V quick_exp(V x, Element<V> scale) {
  if constexpr (std::is_same_v<Element<V>, double>) {
    return exp(x * scale);
  } else {
    const V t = x * (scale * std::numbers::log2e_v<float>);
#if defined(__AVX512F__)
    // 2^r, fitted for the least relative error on [0, 1]; scalef takes the floor of t itself.
    constexpr std::array kExp2{0.00186712944f, 0.00901703165f, 0.0557999122f,
                               0.24016445f,    0.693151312f,   1.0f};
    const V r = _mm512_reduce_ps(t, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    const auto normal = _mm512_cmp_ps_mask(t, splat(-126.0f), _CMP_NLT_UQ);
    return _mm512_maskz_scalef_ps(normal, polynomial(r, kExp2), t);
#else
    // 2^r, fitted for the least relative error on |r| <= 1/2.
    constexpr std::array kExp2{0.00132647273f, 0.00967151277f, 0.0555073374f,
                               0.240222421f,   0.693146978f,   1.0f};
    const V clamped = max(splat<float>(-kExponentBias<float>), t);
    const V rounded = clamped + kRounder<float>;
    return polynomial(clamped - (rounded - kRounder<float>), kExp2) * power_of_two(rounded);
#endif
  }
}

// Makes any x fit for the functions above, which then overflow up to a factor of sqrt(2) early.
template <class V>
FASTOPS_INLINE V cap_exponent(V x) {
  using T = Element<V>;
  return min(splat((kExponentBias<T> + 1) * std::numbers::ln2_v<T>), x);
}

// For x that is finite and normal, 0 or NaN.
template <class V>
FASTOPS_INLINE V log(V x) {
  using T = Element<V>;
  using R = Real<T>;
  using Integers = Vec<typename R::Integer, kWidth<T>>;
  // x = 2^k * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
  const Integers one = Integers(splat(T(1)));
  const Integers shifted = Integers(x) + (one - Integers(splat(std::numbers::sqrt2_v<T> / 2)));
  const Integers exponent = shifted >> kFractionBits<T>;
  const V f = V(Integers(x) - (exponent << kFractionBits<T>)+one) - 1;
  const V k = V(Integers(splat(kRounder<T> - kExponentBias<T>)) + exponent) - kRounder<T>;
  // log(1 + f) = 2 atanh(s) = 2s + 2s^3/3 + ..., and 2s = f - s f.
  const V s = f / (2 + f);
  V series{};
#pragma GCC unroll 16
  for (int i = R::kLogTerms; i > 0; --i) {
    series = (series + T(2) / T(2 * i + 1)) * (s * s);
  }
  const V result = k * R::kLn2High + (f - (s * (f - series) - k * R::kLn2Low));
  return x > 0 ? result : x - std::numeric_limits<T>::infinity();
}

}  // namespace fastops
