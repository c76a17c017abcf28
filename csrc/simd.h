// Vectors of the widest kind that this build targets, on the GCC and Clang vector extensions.
// Intrinsics appear only where the compiler would not find the instruction itself.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define FASTOPS_INLINE inline __attribute__((always_inline))
#define FASTOPS_CALLED inline __attribute__((noinline))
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
using Math = std::conditional_t<std::is_same_v<S, double>, double, float>;

template <class S>
inline constexpr int kWidth = kVectorBytes / sizeof(Math<S>);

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

// Combines the elements of a vector pairwise.
template <class V, class Combine>
FASTOPS_INLINE Element<V> across(V v, Combine combine) {
  if constexpr (sizeof(V) == 2 * sizeof(v[0])) {
    return combine(v[0], v[1]);
  } else {
    const auto [low, high] = halves(v);
    return across(combine(low, high), combine);
  }
}

template <class V>
FASTOPS_INLINE Element<V> max_across(V v) {
  return across(v, [](auto a, auto b) FASTOPS_LAMBDA { return max(a, b); });
}

template <class V>
FASTOPS_INLINE Element<V> sum_across(V v) {
  return across(v, [](auto a, auto b) FASTOPS_LAMBDA { return a + b; });
}

template <class Mask>
FASTOPS_INLINE bool any(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_epi8(__m256i(mask));
#else
  return across(mask, [](auto a, auto b) FASTOPS_LAMBDA { return a | b; });
#endif
}

// Element i of the result combines the elements of `vectors[i]`, for the price of about three
// instructions a vector. Overwrites `vectors`.
template <class V, class Combine>
FASTOPS_INLINE V across_each(V* vectors, Combine combine) {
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

// How much of a vector a load or store touches. Nothing beyond it is ever accessed.
struct Whole {};
struct Partial {
  int count;
};

template <class V>
FASTOPS_INLINE V pad(V v, Whole, Element<V>) {
  return v;
}

// 0, 1, 2 and so on, in integers as wide as the elements of V.
template <class V>
FASTOPS_INLINE auto positions() {
  using Mask = decltype(V{} < V{});
  return []<Element<Mask>... I>(std::integer_sequence<Element<Mask>, I...>) FASTOPS_LAMBDA {
    return Mask{I...};
  }(std::make_integer_sequence<Element<Mask>, kWidth<Element<V>>>{});
}

template <class V>
FASTOPS_INLINE auto first_elements(Partial span) {
  return positions<V>() < span.count;
}

template <class V>
FASTOPS_INLINE V pad(V v, Partial span, Element<V> filler) {
  return first_elements<V>(span) ? v : splat(filler);
}

// A vector's worth of S as it lies in memory.
template <class S>
using Stored = Vec<std::conditional_t<sizeof(S) == 2, uint16_t, S>, kWidth<S>>;

using Bits = Vec<uint32_t>;

// Out of line: at every load and store, these would double the time to build.
FASTOPS_CALLED Vec<float> widen_in_software(Stored<Half> stored) {
  Vec<float> wide{};
  for (int i = 0; i < kWidth<Half>; ++i) {
    wide[i] = Half(stored[i], Half::from_bits());
  }
  return wide;
}

FASTOPS_CALLED Stored<Half> narrow_in_software(Vec<float> v) {
  Stored<Half> stored{};
  for (int i = 0; i < kWidth<Half>; ++i) {
    stored[i] = Half(v[i]).x;
  }
  return stored;
}

template <class S>
FASTOPS_INLINE Vec<Math<S>> widen(Stored<S> stored) {
  if constexpr (std::is_same_v<S, BFloat16>) {
#if defined(__AVX512F__)
    return Vec<float>(Bits(_mm512_cvtepu16_epi32(__m256i(stored))) << 16);
#elif defined(__AVX2__)
    return Vec<float>(Bits(_mm256_cvtepu16_epi32(__m128i(stored))) << 16);
#else
    return Vec<float>(__builtin_convertvector(stored, Bits) << 16);
#endif
  } else if constexpr (std::is_same_v<S, Half>) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(__m256i(stored));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(__m128i(stored));
#else
    return widen_in_software(stored);
#endif
  } else {
    return stored;
  }
}

// Rounds to nearest, ties to even.
template <class S>
FASTOPS_INLINE Stored<S> narrow(Vec<Math<S>> v) {
  if constexpr (std::is_same_v<S, BFloat16>) {
    const Bits rounded = (Bits(v) + 0x7fff + ((Bits(v) >> 16) & 1)) >> 16;
    const Bits bits = v == v ? rounded : Bits{} + 0x7fc0;
#if defined(__AVX2__) && !defined(__AVX512F__)
    const auto [low, high] = halves(bits);
    return Stored<S>(_mm_packus_epi32(__m128i(low), __m128i(high)));
#else
    return __builtin_convertvector(bits, Stored<S>);
#endif
  } else if constexpr (std::is_same_v<S, Half>) {
#if defined(__AVX512F__)
    return Stored<S>(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    return Stored<S>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
    return narrow_in_software(v);
#endif
  } else {
    return v;
  }
}

template <class S>
FASTOPS_INLINE Vec<Math<S>> load(const S* from, Whole = {}) {
  Stored<S> stored;
  std::memcpy(&stored, from, sizeof stored);
  return widen<S>(stored);
}

template <class S>
FASTOPS_INLINE void store(S* to, Vec<Math<S>> v, Whole = {}) {
  const Stored<S> stored = narrow<S>(v);
  std::memcpy(static_cast<void*>(to), &stored, sizeof stored);
}

// The rest of the vector is zero.
template <class S>
FASTOPS_INLINE Vec<Math<S>> load(const S* from, Partial span) {
#if defined(__AVX512F__)
  const unsigned mask = (1u << span.count) - 1;
  if constexpr (sizeof(S) == 2) {
    return widen<S>(Stored<S>(_mm256_maskz_loadu_epi16(mask, from)));
  } else if constexpr (sizeof(S) == 4) {
    return _mm512_maskz_loadu_ps(mask, from);
  } else {
    return _mm512_maskz_loadu_pd(mask, from);
  }
#else
#if defined(__AVX2__)
  if constexpr (sizeof(S) > 2) {
    const __m256i mask = __m256i(first_elements<Vec<S>>(span));
    return Vec<S>(_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask));
  }
#endif
  Stored<S> stored{};
#pragma GCC unroll 8
  for (int i = 0; i < kWidth<S> - 1; ++i) {
    if (i < span.count) {
      stored[i] = std::bit_cast<Element<Stored<S>>>(from[i]);
    }
  }
  return widen<S>(stored);
#endif
}

template <class S>
FASTOPS_INLINE void store(S* to, Vec<Math<S>> v, Partial span) {
  const Stored<S> stored = narrow<S>(v);
#if defined(__AVX512F__)
  const unsigned mask = (1u << span.count) - 1;
  if constexpr (sizeof(S) == 2) {
    _mm256_mask_storeu_epi16(to, mask, __m256i(stored));
  } else if constexpr (sizeof(S) == 4) {
    _mm512_mask_storeu_ps(to, mask, stored);
  } else {
    _mm512_mask_storeu_pd(to, mask, stored);
  }
#else
  // AVX2 has a masked store, but it is microcoded on AMD.
#pragma GCC unroll 8
  for (int i = 0; i < kWidth<S> - 1; ++i) {
    if (i < span.count) {
      to[i] = std::bit_cast<S>(Element<Stored<S>>(stored[i]));
    }
  }
#endif
}

// Calls `visit(i, span)` for each vector of S in [begin, end).
template <class S, class Visit>
FASTOPS_INLINE void for_each_vector(int64_t begin, int64_t end, Visit visit) {
  int64_t i = begin;
  for (; i + kWidth<S> <= end; i += kWidth<S>) {
    visit(i, Whole{});
  }
  if (i < end) {
    visit(i, Partial{static_cast<int>(end - i)});
  }
}

inline constexpr int kCacheLine = 64;

// Stores to an aligned address without first reading the line, or keeping it in cache.
template <class S>
FASTOPS_INLINE void store_around_cache(S* to, Vec<Math<S>> v) {
#ifdef __AVX2__
  const Stored<S> stored = narrow<S>(v);
  if constexpr (sizeof stored == 16) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to), __m128i(stored));
  } else if constexpr (sizeof stored == 32) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __m256i(stored));
  } else {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to), __m512i(stored));
  }
#else
  store(to, v);
#endif
}

// Must follow a thread's stores around the cache before another thread reads them.
FASTOPS_INLINE void finish_stores_around_cache() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// Computing several vectors before storing any lets their long dependency chains overlap.
inline constexpr int kTogether = 4;

template <class Item>
FASTOPS_INLINE auto together(Item item) {
  return [&]<int... K>(std::integer_sequence<int, K...>) FASTOPS_LAMBDA {
    return std::array{item(K)...};
  }(std::make_integer_sequence<int, kTogether>{});
}

// Stores `value(i, span)` over [begin, end) of `out`.
template <class S, class Value>
FASTOPS_INLINE void fill(S* out, int64_t begin, int64_t end, bool around_cache, Value value) {
  const auto put = [&](int64_t i, auto span)
                       FASTOPS_LAMBDA { store(out + i, value(i, span), span); };
  if (around_cache) {
    const int64_t head = -reinterpret_cast<uintptr_t>(out + begin) % kCacheLine / sizeof(S);
    const int64_t aligned = std::min(begin + head, end);
    for_each_vector<S>(std::exchange(begin, aligned), aligned, put);
  }
  for (; begin + kTogether * kWidth<S> <= end; begin += kTogether * kWidth<S>) {
    const auto values =
        together([&](int k) FASTOPS_LAMBDA { return value(begin + k * kWidth<S>, Whole{}); });
#pragma GCC unroll 4
    for (int k = 0; k < kTogether; ++k) {
      S* to = out + begin + k * kWidth<S>;
      around_cache ? store_around_cache(to, values[k]) : store(to, values[k]);
    }
  }
  for_each_vector<S>(begin, end, put);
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

template <class T>
FASTOPS_INLINE Vec<T> from_doubles(const double* from) {
  if constexpr (std::is_same_v<T, double>) {
    return load(from);
  } else {
    using HalfVector = Vec<float, kWidth<double>>;
    const auto low = __builtin_convertvector(load(from), HalfVector);
    const auto high = __builtin_convertvector(load(from + kWidth<double>), HalfVector);
    return [&]<size_t... I>(std::index_sequence<I...>) FASTOPS_LAMBDA {
      return __builtin_shufflevector(low, high, I...);
    }(std::make_index_sequence<kWidth<float>>{});
  }
}

}  // namespace fastops
