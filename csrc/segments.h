// The inner loops of a segment sum: adding scattered rows into L1, and writing them out in runs.
#pragma once

#include <algorithm>

#include "simd.h"

namespace fastops {

// The most columns that are summed together.
inline constexpr int64_t kMaxColumns = 4096;

// The sum of no terms. Added to a base, only -0 leaves every number as it is, -0 too.
template <class T>
FASTOPS_INLINE Vec<T> no_terms() {
  return -Vec<T>{};
}

// The terms of all segments, in the order in which they are added.
template <class T>
struct Terms {
  int64_t count;
  const int64_t* rows;  // of the input
  const T* weights;     // `heads` for each term, or none
  int64_t heads;
  int64_t head_width;
};

// Sums columns `first` to `first + width` of a matrix with contiguous rows.
template <class In>
class Summer {
 public:
  using T = Math<In>;

  Summer(const Terms<T>& terms, const In* x, int64_t row_stride, int64_t first, int64_t width)
      : terms_(terms),
        x_(x + first),
        row_stride_(row_stride),
        width_(width),
        first_head_(first / terms.head_width),
        first_head_end_(terms.head_width - first % terms.head_width),
        ahead_(std::clamp<int64_t>(kBytesAhead / (width * sizeof(In)), 2, 48)) {}

  // Terms `begin` to `end`, divided by `divisor`. May write a vector beyond the last column.
  // `kColumns`, unless 0, promises that many columns in one head.
  template <int kColumns = 0>
  FASTOPS_INLINE void sum(int64_t begin, int64_t end, int64_t divisor, T* to) const {
    if (end - begin <= 2 * kBlock && divisor <= 1) {
      if constexpr (kColumns > 0) {
        return sum_vectors<kColumns / kWidth<T>>(begin, end, 0, 0, Whole{}, to);
      }
      return sum_few(begin, end, to);
    }
    alignas(kVectorBytes) double totals[kMaxColumns];
    sum_many(begin, end, to, totals);
    round(totals, width_, divisor, to);
  }

  // Blocks of terms are added in double, so that the error does not grow with their number.
  // `totals` is padded to whole vectors of T.
  FASTOPS_CALLED void sum_many(int64_t begin, int64_t end, T* buffer, double* totals) const {
    for (int64_t i = 0; i < width_; i += kWidth<T>) {
      std::memset(totals + i, 0, kWidth<T> * sizeof(double));
    }
    for (; begin < end; begin += kBlock) {
      sum_few(begin, std::min(begin + kBlock, end), buffer);
      for (int64_t i = 0; i < width_;) {
        for (const Vec<double>& part : to_doubles(load(buffer + i))) {
          store(totals + i, load(totals + i) + part);
          i += kWidth<double>;
        }
      }
    }
  }

  static FASTOPS_INLINE void round(const double* totals, int64_t width, int64_t divisor, T* to) {
    for (int64_t i = 0; i < width; i += kWidth<T>) {
      const Vec<T> total = from_doubles<T>(totals + i);
      store(to + i, divisor > 1 ? total / static_cast<T>(divisor) : total);
    }
  }

 private:
  static constexpr int64_t kBlock = 8;
  static constexpr int64_t kBytesAhead = 12288;

  FASTOPS_INLINE void sum_few(int64_t begin, int64_t end, T* to) const {
    int64_t column = 0;
    for (int64_t head = first_head_, head_end = first_head_end_; column < width_;
         ++head, head_end += terms_.head_width) {
      const int64_t stop = std::min(head_end, width_);
      for (; column + 8 * kWidth<T> <= stop; column += 8 * kWidth<T>) {
        sum_vectors<8>(begin, end, head, column, Whole{}, to);
      }
      for (; column + 2 * kWidth<T> <= stop; column += 2 * kWidth<T>) {
        sum_vectors<2>(begin, end, head, column, Whole{}, to);
      }
      for_each_vector<T>(std::exchange(column, stop), stop,
                         [&](int64_t i, auto span)
                             FASTOPS_LAMBDA { sum_vectors<1>(begin, end, head, i, span, to); });
    }
  }

  template <int kVectors, class Span>
  FASTOPS_INLINE void sum_vectors(int64_t begin, int64_t end, int64_t head, int64_t column,
                                  Span span, T* to) const {
    const Terms<T> terms = terms_;
    const In* x = x_ + column;
    Vec<T> sums[kVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      sums[i] = no_terms<T>();
    }
    for (int64_t k = begin; k < end; ++k) {
      const In* row = x + terms.rows[k] * row_stride_;
      const In* later = x + terms.rows[std::min(k + ahead_, terms.count - 1)] * row_stride_;
      const T weight = terms.weights ? terms.weights[k * terms.heads + head] : 1;
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        if (i * kWidth<T> * sizeof(In) % kCacheLine == 0) {
          __builtin_prefetch(later + i * kWidth<T>, 0, 2);
        }
        sums[i] += weight * load(row + i * kWidth<T>, span);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      store(to + column + i * kWidth<T>, sums[i]);
    }
  }

  Terms<T> terms_;
  const In* x_;
  int64_t row_stride_;
  int64_t width_;
  int64_t first_head_;
  int64_t first_head_end_;
  int64_t ahead_;  // how many terms early a row is prefetched
};

// Copies `rows` by `columns` elements, at most a vector's worth of each, so that rows become
// columns.
template <class From, class To>
FASTOPS_CALLED void transpose(const From* from, int64_t from_stride, To* to, int64_t to_stride,
                              int64_t rows, int64_t columns) {
  using V = Vec<Math<From>>;
  constexpr int W = kWidth<From>, kRounds = std::countr_zero<unsigned>(W);
  if (rows < W || columns < W) {
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = 0; row < rows; ++row) {
        to[column * to_stride + row] = static_cast<Math<From>>(from[row * from_stride + column]);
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

// Collects neighbouring pieces of the result, so that narrow rows are written as whole vectors.
template <class Out>
class Writer {
 public:
  using T = Math<Out>;

  // `base`, if given, is laid out like `out` and added to it.
  Writer(Out* out, const Out* base, bool around_cache)
      : out_(out), base_(base), around_cache_(around_cache) {}

  ~Writer() {
    flush();
    finish_stores_around_cache();
  }

  // Where to put the `width` values that belong at offset `at`, with room for a vector more.
  FASTOPS_INLINE T* claim(int64_t at, int64_t width) {
    if (at != run_ + length_ || length_ + width > kRun) {
      flush();
      run_ = at;
    }
    return buffer_ + std::exchange(length_, length_ + width);
  }

  // `values` is padded to whole vectors, and may be overwritten.
  FASTOPS_CALLED void write(int64_t at, T* values, int64_t length) const {
    if (base_) {
      for_each_vector<Out>(0, length, [&](int64_t i, auto span) FASTOPS_LAMBDA {
        store(values + i, load(values + i) + load(base_ + at + i, span));
      });
    }
    const Vec<T> zero = base_ ? no_terms<T>() : Vec<T>{};
    fill(out_ + at, 0, length, around_cache_,
         [&](int64_t i, auto span) FASTOPS_LAMBDA { return load(values + i, span) + zero; });
  }

  FASTOPS_INLINE void write_zeros(int64_t at, int64_t length) {
    if (length < kRun / 4) {
      T* to = claim(at, length);
      for (int64_t i = 0; i < length; i += kWidth<T>) {
        store(to + i, no_terms<T>());
      }
    } else if (base_) {
      std::copy_n(base_ + at, length, out_ + at);
    } else {
      std::memset(static_cast<void*>(out_ + at), 0, length * sizeof(Out));
    }
  }

 private:
  // Short, so that writing one run overlaps with reading the terms of the next.
  static constexpr int64_t kRun = 512;

  FASTOPS_INLINE void flush() { write(run_, buffer_, std::exchange(length_, 0)); }

  Out* out_;
  const Out* base_;
  bool around_cache_;
  int64_t run_ = 0;
  int64_t length_ = 0;
  alignas(kVectorBytes) T buffer_[kMaxColumns + kWidth<T>]{};
};

}  // namespace fastops
