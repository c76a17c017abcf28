// Transposes a square of vectors in registers.
#pragma once

#include "simd/memory.h"

namespace fastops {

// Interleaving the two halves of a square log2(W) times transposes it. AVX2 is slow to interleave
// across the halves of a vector, so it transposes four smaller squares, and swaps two of them.
template <class V, size_t W>
FASTOPS_INLINE std::array<V, W> transposed(std::array<V, W> vectors) {
  constexpr size_t L = kVectorBytes == 32 && sizeof(V) == 32 ? W / 2 : W;
  constexpr int kRounds = std::countr_zero(L);
  return [&]<size_t... I>(std::index_sequence<I...>) FASTOPS_LAMBDA {
    const auto interleave = [&](size_t i) FASTOPS_LAMBDA {
      const size_t first = i / L * L + i % L / 2;
      const V a = vectors[first], b = vectors[first + L / 2];
      return i % 2 ? __builtin_shufflevector(a, b, (I / L * L + L / 2 + I % L / 2 + I % 2 * W)...)
                   : __builtin_shufflevector(a, b, (I / L * L + I % L / 2 + I % 2 * W)...);
    };
#pragma GCC unroll 4
    for (int round = 0; round < kRounds; ++round) {
      vectors = std::array{interleave(I)...};
    }
    if constexpr (L < W) {
      const auto swap = [&](size_t i) FASTOPS_LAMBDA {
        const V a = vectors[i % L], b = vectors[i % L + L];
        return i < L ? __builtin_shufflevector(a, b, (I % L + I / L * W)...)
                     : __builtin_shufflevector(a, b, (I % L + I / L * W + L)...);
      };
      vectors = std::array{swap(I)...};
    }
    return vectors;
  }(std::make_index_sequence<W>{});
}

// Copies `rows` by `columns` elements, at most a vector's worth of each, so that rows become
// columns.
template <class From, class To>
FASTOPS_NOINLINE void transpose(const From* from, int64_t from_stride, To* to, int64_t to_stride,
                                int64_t rows, int64_t columns) {
  constexpr int W = kWidth<From>;
  if (rows < W || columns < W) {
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = 0; row < rows; ++row) {
        to[column * to_stride + row] = static_cast<OpMath<From>>(from[row * from_stride + column]);
      }
    }
    return;
  }
  [&]<int... I>(std::integer_sequence<int, I...>) FASTOPS_LAMBDA {
    (__builtin_prefetch(from + I * from_stride + 8 * W, 0, 2), ...);
    const auto vectors = transposed(std::array{load(from + I * from_stride)...});
    (store(to + I * to_stride, vectors[I]), ...);
  }(std::make_integer_sequence<int, W>{});
}

}  // namespace fastops
