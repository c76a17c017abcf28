// SIMD vectors of the widest kind that this build targets, and reductions across their lanes.
// They are GCC's and Clang's vector extensions. Intrinsics appear only where the compiler would not
// find the instruction itself.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <array>
#include <cstdint>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define FASTOPS_INLINE inline __attribute__((always_inline))
#define FASTOPS_NOINLINE inline __attribute__((noinline))
#define FASTOPS_LAMBDA __attribute__((always_inline))

namespace fastops {

using torch::headeronly::BFloat16;
using torch::headeronly::Half;

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

// The type in which elements stored as S are computed.
template <class S>
using OpMath = std::conditional_t<std::is_same_v<S, double>, double, float>;

template <class S>
inline constexpr int kWidth = kVectorBytes / sizeof(OpMath<S>);

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

template <class T, int N = kWidth<T>>
using Vec = typename VectorOf<T, N>::type;

template <class V>
using Element = std::remove_cvref_t<decltype(std::declval<V>()[0])>;

template <class T>
FASTOPS_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

// Both give `b` when `a` is NaN.
template <class V>
FASTOPS_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

template <class V>
FASTOPS_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <class V>
FASTOPS_INLINE auto halves(V v) {
  constexpr size_t kHalf = sizeof(V) / sizeof(v[0]) / 2;
  return [&]<size_t... I>(std::index_sequence<I...>) FASTOPS_LAMBDA {
    using H = Vec<Element<V>, kHalf>;
    return std::pair<H, H>{H{v[I]...}, H{v[kHalf + I]...}};
  }(std::make_index_sequence<kHalf>{});
}

// Combines the lanes of a vector pairwise.
template <class V, class Combine>
FASTOPS_INLINE Element<V> horizontal(V v, Combine combine) {
  if constexpr (sizeof(V) == 2 * sizeof(v[0])) {
    return combine(v[0], v[1]);
  } else {
    const auto [low, high] = halves(v);
    return horizontal(combine(low, high), combine);
  }
}

template <class V>
FASTOPS_INLINE Element<V> reduce_max(V v) {
  return horizontal(v, [](auto a, auto b) FASTOPS_LAMBDA { return max(a, b); });
}

template <class V>
FASTOPS_INLINE Element<V> reduce_add(V v) {
  return horizontal(v, [](auto a, auto b) FASTOPS_LAMBDA { return a + b; });
}

template <class Mask>
FASTOPS_INLINE bool any(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_epi8(__m256i(mask));
#else
  return horizontal(mask, [](auto a, auto b) FASTOPS_LAMBDA { return a | b; });
#endif
}

// Lane i of the result combines the lanes of `vectors[i]`, for the price of about three
// instructions a vector. Overwrites `vectors`.
template <class V, class Combine>
FASTOPS_INLINE V horizontal_each(V* vectors, Combine combine) {
  constexpr size_t N = kWidth<Element<V>>;
  const auto combine_neighbours = [&]<size_t... I>(V a, V b,
                                                   std::index_sequence<I...>) FASTOPS_LAMBDA {
    return combine(__builtin_shufflevector(a, b, 2 * I...),
                   __builtin_shufflevector(a, b, 2 * I + 1 ...));
  };
#pragma GCC unroll 4
  for (size_t count = N / 2; count > 0; count /= 2) {
#pragma GCC unroll 8
    for (size_t i = 0; i < count; ++i) {
      vectors[i] =
          combine_neighbours(vectors[2 * i], vectors[2 * i + 1], std::make_index_sequence<N>{});
    }
  }
  return vectors[0];
}

// How many lanes a load or store touches. Nothing beyond it is ever accessed.
struct Full {};
struct Partial {
  int count;
};

template <class V>
FASTOPS_INLINE V pad(V v, Full, Element<V>) {
  return v;
}

// 0, 1, 2 and so on, in integers as wide as the elements of V.
template <class V>
FASTOPS_INLINE auto iota() {
  using Mask = decltype(V{} < V{});
  return []<Element<Mask>... I>(std::integer_sequence<Element<Mask>, I...>) FASTOPS_LAMBDA {
    return Mask{I...};
  }(std::make_integer_sequence<Element<Mask>, kWidth<Element<V>>>{});
}

template <class V>
FASTOPS_INLINE auto lane_mask(Partial span) {
  return iota<V>() < span.count;
}

template <class V>
FASTOPS_INLINE V pad(V v, Partial span, Element<V> filler) {
  return lane_mask<V>(span) ? v : splat(filler);
}

// Computing several vectors before storing any lets their long dependency chains overlap.
inline constexpr int kInterleave = 4;

template <class Item>
FASTOPS_INLINE auto interleaved(Item item) {
  return [&]<int... K>(std::integer_sequence<int, K...>) FASTOPS_LAMBDA {
    return std::array{item(K)...};
  }(std::make_integer_sequence<int, kInterleave>{});
}

// Combines `item(0)` to `item(N - 1)` pairwise: a short dependency chain, and a small error.
template <int N, int First = 0, class Item, class Combine>
FASTOPS_INLINE auto pairwise(Item item, Combine combine) {
  if constexpr (N == 1) {
    return item(First);
  } else {
    // GCC evaluates arguments from the right, and Zen 4 streams descending loads at half speed.
    const auto earlier = pairwise<N / 2, First>(item, combine);
    return combine(earlier, pairwise<N - N / 2, First + N / 2>(item, combine));
  }
}

// The elements of `v` as doubles: two vectors of them if `v` holds floats.
template <class V>
FASTOPS_INLINE auto to_doubles(V v) {
  if constexpr (std::is_same_v<Element<V>, double>) {
    return std::array{v};
  } else {
    const auto [low, high] = halves(v);
#if defined(__AVX512F__)
    return std::array<Vec<double>, 2>{_mm512_cvtps_pd(low), _mm512_cvtps_pd(high)};
#elif defined(__AVX2__)
    return std::array<Vec<double>, 2>{_mm256_cvtps_pd(low), _mm256_cvtps_pd(high)};
#else
    return std::array{__builtin_convertvector(low, Vec<double>),
                      __builtin_convertvector(high, Vec<double>)};
#endif
  }
}

}  // namespace fastops
