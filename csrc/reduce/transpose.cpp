// Transposes rows of up to eight elements with shuffles.
#include "reduce/transpose.h"

#include "simd/transpose.h"

namespace fastops {
namespace {

// The K-th vector that transposing the N vectors `from` gives.
template <bool kToColumns, size_t N, size_t K, class V>
FASTOPS_INLINE V transposed_vector(const V* from) {
  static constexpr size_t W = sizeof(V) / sizeof(from[0][0]);
  static constexpr auto index = [](size_t i) {
    return kToColumns ? i * N + K : (K * W + i) % N * W + (K * W + i) / N;
  };
  V result = from[0];
  const auto take = [&]<size_t J, size_t... I>(std::index_sequence<I...>) FASTOPS_LAMBDA {
    result = __builtin_shufflevector(result, from[J],
                                     (index(I) / W == J ? W + index(I) % W
                                      : J == 1          ? index(I) % W
                                                        : I)...);
  };
  [&]<size_t... J>(std::index_sequence<J...>) FASTOPS_LAMBDA {
    (take.template operator()<J + 1>(std::make_index_sequence<W>{}), ...);
  }(std::make_index_sequence<N - 1>{});
  return result;
}

template <bool kToColumns, class S>
class Transposition {
 public:
  static void run(const S* from, S* to, int64_t count, int64_t n, int64_t row_stride) {
    int64_t row = 0;
    if (row_stride == n) {
      [&]<int64_t... N>(std::integer_sequence<int64_t, N...>) {
        ((n == N + 1 ? row = dense<N + 1>(from, to, count) : 0), ...);
      }(std::make_integer_sequence<int64_t, kToColumns ? 8 : 4>{});
    }
    for (; row < count; ++row) {
      for (int64_t k = 0; k < n; ++k) {
        const int64_t in_rows = row * row_stride + k, in_columns = k * kTransposedRows + row;
        to[kToColumns ? in_columns : in_rows] = from[kToColumns ? in_rows : in_columns];
      }
    }
  }

 private:
  static constexpr size_t W = kWidth<S>;

  // Returns how many rows it took: those that fill whole vectors.
  template <size_t N>
  static int64_t dense(const S* from, S* to, int64_t count) {
    const auto at = [](bool in_columns, int64_t row, size_t k) FASTOPS_LAMBDA {
      return in_columns ? k * kTransposedRows + row : row * N + k * W;
    };
    int64_t row = 0;
    for (; row + int64_t{W} <= count; row += W) {
      [&]<size_t... K>(std::index_sequence<K...>) FASTOPS_LAMBDA {
        std::array<Packed<S>, N> in;
        (std::memcpy(&in[K], from + at(!kToColumns, row, K), sizeof in[0]), ...);
        if constexpr (kToColumns) {
          (__builtin_prefetch(from + at(false, row + 2 * kTransposedRows, K)), ...);
        }
        std::array<Packed<S>, N> out;
        if constexpr (N == W) {
          out = transposed(in);
        } else {
          out = {transposed_vector<kToColumns, N, K>(in.data())...};
        }
        (std::memcpy(static_cast<void*>(to + at(kToColumns, row, K)), &out[K], sizeof in[0]), ...);
      }(std::make_index_sequence<N>{});
    }
    return row;
  }
};

}  // namespace

template <bool kToColumns>
void transpose_tiny_rows(const void* from, void* to, int64_t element_size, int64_t count, int64_t n,
                         int64_t row_stride) {
  const auto run = [&]<class S>(S) {
    Transposition<kToColumns, S>::run(static_cast<const S*>(from), static_cast<S*>(to), count, n,
                                      row_stride);
  };
  element_size == 2 ? run(uint16_t{}) : element_size == 4 ? run(float{}) : run(double{});
}

template void transpose_tiny_rows<true>(const void*, void*, int64_t, int64_t, int64_t, int64_t);
template void transpose_tiny_rows<false>(const void*, void*, int64_t, int64_t, int64_t, int64_t);

}  // namespace fastops
