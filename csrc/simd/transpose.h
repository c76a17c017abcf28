// Transposes a square of vectors in registers.
#pragma once

#include "simd/memory.h"

namespace fastops {

// Copies `rows` by `columns` elements, at most a vector's worth of each, so that rows become
// columns.
template <class From, class To>
FASTOPS_NOINLINE void transpose(const From* from, int64_t from_stride, To* to, int64_t to_stride,
                                int64_t rows, int64_t columns) {
  using V = Vec<OpMath<From>>;
  constexpr int W = kWidth<From>, kRounds = std::countr_zero<unsigned>(W);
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
    std::array vectors{load(from + I * from_stride)...};
    const auto interleave = [&](int i) FASTOPS_LAMBDA {
      const V a = vectors[i / 2], b = vectors[i / 2 + W / 2];
      return i % 2 ? __builtin_shufflevector(a, b, (W / 2 + I / 2 + I % 2 * W)...)
                   : __builtin_shufflevector(a, b, (I / 2 + I % 2 * W)...);
    };
    // Interleaving the two halves of a square log2(W) times transposes it.
#pragma GCC unroll 4
    for (int round = 0; round < kRounds; ++round) {
      vectors = std::array{interleave(I)...};
    }
    (store(to + I * to_stride, vectors[I]), ...);
  }(std::make_integer_sequence<int, W>{});
}

}  // namespace fastops
