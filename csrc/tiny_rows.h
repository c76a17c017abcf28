// Rows of a few elements would leave most of a vector empty. They are transposed in L1, and walked
// as columns.
#pragma once

#include <cstring>

#include "columns.h"

namespace fastops {

inline constexpr int64_t kTinyRowsPerGroup = 256;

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

// Copies between `count` rows of `n` and `n` columns of kTinyRowsPerGroup.
template <bool kToColumns, class S>
class Transposition {
 public:
  static FASTOPS_CALLED void run(const S* from, S* to, int64_t count, int64_t n, int64_t row_step) {
    int64_t row = 0;
    if (row_step == n) {
      [&]<int64_t... N>(std::integer_sequence<int64_t, N...>) {
        ((n == N + 1 ? row = dense<N + 1>(from, to, count) : 0), ...);
      }(std::make_integer_sequence<int64_t, kToColumns ? 8 : 4>{});
    }
    for (; row < count; ++row) {
      for (int64_t k = 0; k < n; ++k) {
        const int64_t in_rows = row * row_step + k, in_columns = k * kTinyRowsPerGroup + row;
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
      return in_columns ? k * kTinyRowsPerGroup + row : row * N + k * W;
    };
    int64_t row = 0;
    for (; row + int64_t{W} <= count; row += W) {
      [&]<size_t... K>(std::index_sequence<K...>) FASTOPS_LAMBDA {
        Stored<S> in[N];
        (std::memcpy(&in[K], from + at(!kToColumns, row, K), sizeof in[0]), ...);
        if constexpr (kToColumns) {
          (__builtin_prefetch(from + at(false, row + 2 * kTinyRowsPerGroup, K)), ...);
        }
        const Stored<S> out[N]{transposed_vector<kToColumns, N, K>(in)...};
        (std::memcpy(static_cast<void*>(to + at(kToColumns, row, K)), &out[K], sizeof in[0]), ...);
      }(std::make_index_sequence<N>{});
    }
    return row;
  }
};

template <class Op, class In, class Out>
class TinyRows {
  using Inner = Columns<Op, In, Out>;
  static constexpr int64_t kLanes = kTinyRowsPerGroup;

 public:
  static constexpr bool kCanOverlap = false;
  static constexpr bool kCanShortcut = true;
  static constexpr bool kCanSplit = false;
  static constexpr int64_t kStretch = kBriefAxis<Op>;

  struct Summary : Inner::Summary {
    alignas(kVectorBytes) In x[kStretch * kLanes], y[kStretch * kLanes];
  };

  TinyRows(Op op, const Layout& layout, bool)
      : layout_(layout), columns_(op, {1, layout.n, kLanes, kSteps, kSteps, kSteps}, false) {}

  int64_t stretch() const { return kStretch; }
  int64_t lanes_per_group() const { return kLanes; }

  template <class Conclude>
  FASTOPS_INLINE void summarise_briefly(const Group<In, Out>& group, Summary& summary,
                                        Conclude conclude) const {
    const int64_t n = layout_.n;
    Transposition<true, In>::run(group.x, summary.x, group.lanes, n, layout_.x.inner);
    if (has_second_input(group)) {
      Transposition<true, In>::run(group.y, summary.y, group.lanes, n, layout_.y.inner);
    }
    columns_.summarise_briefly(transposed(group, summary, nullptr), summary, conclude);
  }

  void write(const Group<In, Out>& group, int64_t, int64_t n, const Summary& summary) const {
    alignas(kVectorBytes) Out out[kStretch * kLanes];
    columns_.write(transposed(group, summary, out), 0, n, summary);
    Transposition<false, Out>::run(out, group.out, group.lanes, n, layout_.out.inner);
  }

 private:
  static constexpr Strides kSteps{.outer = 0, .axis = kLanes, .inner = 1};

  bool has_second_input(const Group<In, Out>& group) const {
    return group.y != group.x || layout_.y.inner != layout_.x.inner;
  }

  Group<In, Out> transposed(const Group<In, Out>& group, const Summary& summary, Out* out) const {
    return {summary.x, has_second_input(group) ? summary.y : summary.x, out, group.lanes};
  }

  Layout layout_;
  Inner columns_;
};

}  // namespace fastops
