// Loads and stores of whole and partial vectors. They convert 16-bit elements to float and back, so
// that the code between them never sees the storage type.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>

#include "simd/vec.h"

namespace fastops {

// A vector's worth of S as it lies in memory.
template <class S>
using Packed = Vec<std::conditional_t<sizeof(S) == 2, uint16_t, S>, kWidth<S>>;

using Bits = Vec<uint32_t>;

// Out of line: at every load and store, these would double the time to build.
FASTOPS_NOINLINE Vec<float> widen_in_software(Packed<Half> stored) {
  Vec<float> wide{};
  for (int i = 0; i < kWidth<Half>; ++i) {
    wide[i] = Half(stored[i], Half::from_bits());
  }
  return wide;
}

FASTOPS_NOINLINE Packed<Half> narrow_in_software(Vec<float> v) {
  Packed<Half> stored{};
  for (int i = 0; i < kWidth<Half>; ++i) {
    stored[i] = Half(v[i]).x;
  }
  return stored;
}

template <class S>
FASTOPS_INLINE Vec<OpMath<S>> widen(Packed<S> stored) {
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
FASTOPS_INLINE Packed<S> narrow(Vec<OpMath<S>> v) {
  if constexpr (std::is_same_v<S, BFloat16>) {
    const Bits rounded = (Bits(v) + 0x7fff + ((Bits(v) >> 16) & 1)) >> 16;
    const Bits bits = v == v ? rounded : Bits{} + 0x7fc0;
#if defined(__AVX2__) && !defined(__AVX512F__)
    const auto [low, high] = halves(bits);
    return Packed<S>(_mm_packus_epi32(__m128i(low), __m128i(high)));
#else
    return __builtin_convertvector(bits, Packed<S>);
#endif
  } else if constexpr (std::is_same_v<S, Half>) {
#if defined(__AVX512F__)
    return Packed<S>(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    return Packed<S>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
    return narrow_in_software(v);
#endif
  } else {
    return v;
  }
}

template <class S>
FASTOPS_INLINE Vec<OpMath<S>> load(const S* from, Full = {}) {
  Packed<S> stored;
  std::memcpy(&stored, from, sizeof stored);
  return widen<S>(stored);
}

template <class S>
FASTOPS_INLINE void store(S* to, Vec<OpMath<S>> v, Full = {}) {
  const Packed<S> stored = narrow<S>(v);
  std::memcpy(static_cast<void*>(to), &stored, sizeof stored);
}

// The rest of the vector is zero.
template <class S>
FASTOPS_INLINE Vec<OpMath<S>> load(const S* from, Partial span) {
#if defined(__AVX512F__)
  const unsigned mask = (1u << span.count) - 1;
  if constexpr (sizeof(S) == 2) {
    return widen<S>(Packed<S>(_mm256_maskz_loadu_epi16(mask, from)));
  } else if constexpr (sizeof(S) == 4) {
    return _mm512_maskz_loadu_ps(mask, from);
  } else {
    return _mm512_maskz_loadu_pd(mask, from);
  }
#else
#if defined(__AVX2__)
  if constexpr (sizeof(S) > 2) {
    const __m256i mask = __m256i(lane_mask<Vec<S>>(span));
    return Vec<S>(_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask));
  }
#endif
  Packed<S> stored{};
#pragma GCC unroll 8
  for (int i = 0; i < kWidth<S> - 1; ++i) {
    if (i < span.count) {
      stored[i] = std::bit_cast<Element<Packed<S>>>(from[i]);
    }
  }
  return widen<S>(stored);
#endif
}

template <class S>
FASTOPS_INLINE void store(S* to, Vec<OpMath<S>> v, Partial span) {
  const Packed<S> stored = narrow<S>(v);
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
      to[i] = std::bit_cast<S>(Element<Packed<S>>(stored[i]));
    }
  }
#endif
}

// Calls `visit(i, span)` for each vector of S in [begin, end).
template <class S, class Visit>
FASTOPS_INLINE void for_each_vector(int64_t begin, int64_t end, Visit visit) {
  int64_t i = begin;
  for (; i + kWidth<S> <= end; i += kWidth<S>) {
    visit(i, Full{});
  }
  if (i < end) {
    visit(i, Partial{static_cast<int>(end - i)});
  }
}

inline constexpr int kCacheLine = 64;

// Stores to an aligned address without first reading the line, or keeping it in cache.
template <class S>
FASTOPS_INLINE void store_non_temporal(S* to, Vec<OpMath<S>> v) {
#ifdef __AVX2__
  const Packed<S> stored = narrow<S>(v);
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

// Must follow a thread's non-temporal stores before another thread reads them.
FASTOPS_INLINE void store_fence() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// The partial cache lines at the ends of a run go through the cache, so a shorter run gains
// nothing.
inline constexpr int64_t kMinNonTemporalBytes = 1024;

// Stores `value(i, span)` over [begin, end) of `out`.
template <class S, class Value>
FASTOPS_INLINE void fill(S* out, int64_t begin, int64_t end, bool non_temporal, Value value) {
  const auto put = [&](int64_t i, auto span)
                       FASTOPS_LAMBDA { store(out + i, value(i, span), span); };
  if (non_temporal) {
    const int64_t head = -reinterpret_cast<uintptr_t>(out + begin) % kCacheLine / sizeof(S);
    const int64_t aligned = std::min(begin + head, end);
    for_each_vector<S>(std::exchange(begin, aligned), aligned, put);
  }
  for (; begin + kInterleave * kWidth<S> <= end; begin += kInterleave * kWidth<S>) {
    const auto values =
        interleaved([&](int k) FASTOPS_LAMBDA { return value(begin + k * kWidth<S>, Full{}); });
#pragma GCC unroll 4
    for (int k = 0; k < kInterleave; ++k) {
      S* to = out + begin + k * kWidth<S>;
      non_temporal ? store_non_temporal(to, values[k]) : store(to, values[k]);
      // Stores that the compiler has shuffled among cache lines are a fifth slower on Intel.
      std::atomic_signal_fence(std::memory_order_seq_cst);
    }
  }
  for_each_vector<S>(begin, end, put);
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
