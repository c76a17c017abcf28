// The inner loops of a segment reduction. They gather the slices of one segment, and reduce them
// column by column into a buffer in L1.
#pragma once

#include <algorithm>

#include "reduce/reducer.h"

namespace fastops {

// The most columns that are reduced together.
inline constexpr int64_t kMaxColumns = 4096;

// The entries of all segments, in CSR order.
template <class T>
struct Entries {
  int64_t count;
  const int64_t* slices;  // of the input
  const T* weights;       // `heads` for each entry, or none
  int64_t heads;
  int64_t head_width;
};

// Reduces columns `first` to `first + width` of a matrix with contiguous slices. Every buffer needs
// room for a vector beyond the last column.
template <class Reducer, class In>
class RowReducer {
 public:
  using T = OpMath<In>;
  using V = Vec<T>;

  RowReducer(Reducer reducer, const Entries<T>& entries, const In* x, int64_t stride, int64_t first,
             int64_t width)
      : reducer_(reducer),
        entries_(entries),
        x_(x + first),
        stride_(stride),
        width_(width),
        first_head_(first / entries.head_width),
        first_head_end_(entries.head_width - first % entries.head_width),
        ahead_(std::clamp<int64_t>(kBytesAhead / (width * sizeof(In)), 2, 48)) {}

  // The result for entries [begin, end), divided by `divisor`. `kColumns`, unless 0, promises that
  // many columns in one head.
  template <int kColumns = 0>
  FASTOPS_INLINE void reduce(int64_t begin, int64_t end, int64_t divisor, T* to) const {
    if (kIsSum && end - begin <= 2 * kBlock && divisor <= 1) {
      if constexpr (kColumns > 0) {
        return pass_vectors<false, kColumns / kWidth<T>>(begin, end, 0, 0, Full{}, nullptr, to);
      }
      return pass<false>(begin, end, nullptr, to);
    }
    alignas(kVectorBytes) T max[Reducer::kHasMax ? kMaxColumns + kWidth<T> : 1];
    alignas(kVectorBytes) double sum[kMaxColumns];
    update(begin, end, to, max, sum);
    finalize(reducer_, max, sum, width_, divisor, to);
  }

  // Sets `max` and `sum` to the state of entries [begin, end). Blocks of them are added in double,
  // so that the error does not grow with their number.
  FASTOPS_NOINLINE void update(int64_t begin, int64_t end, T* buffer, T* max, double* sum) const {
    if constexpr (Reducer::kHasMax) {
      pass<true>(begin, end, nullptr, max);
    }
    for (int64_t i = 0; i < width_; i += kWidth<T>) {
      std::memset(sum + i, 0, kWidth<T> * sizeof(double));
    }
    for (; begin < end; begin += kBlock) {
      pass<false>(begin, std::min(begin + kBlock, end), max, buffer);
      for (int64_t i = 0; i < width_; i += kWidth<T>) {
        add_to(sum + i, load(buffer + i));
      }
    }
  }

  static FASTOPS_INLINE void finalize(Reducer reducer, const T* max, const double* sum,
                                      int64_t width, int64_t divisor, T* to) {
    for (int64_t i = 0; i < width; i += kWidth<T>) {
      const V result =
          reducer.finalize(Reducer::kHasMax ? load(max + i) : V{}, from_doubles<T>(sum + i));
      store(to + i, divisor > 1 ? result / static_cast<T>(divisor) : result);
    }
  }

 private:
  static constexpr bool kIsSum = std::is_same_v<Reducer, Sum<T>>;
  static constexpr int64_t kBlock = 8;
  static constexpr int64_t kBytesAhead = 12288;

  // One of the two passes of `update`, over all the columns.
  template <bool kFindsMax>
  FASTOPS_INLINE void pass(int64_t begin, int64_t end, const T* max, T* to) const {
    constexpr int kMost = kIsSum ? 8 : 2;  // vectors whose state fits in the registers
    int64_t column = 0;
    for (int64_t head = first_head_, head_end = first_head_end_; column < width_;
         ++head, head_end += entries_.head_width) {
      const int64_t stop = std::min(head_end, width_);
      for (; column + kMost * kWidth<T> <= stop; column += kMost * kWidth<T>) {
        pass_vectors<kFindsMax, kMost>(begin, end, head, column, Full{}, max, to);
      }
      for (; kMost > 2 && column + 2 * kWidth<T> <= stop; column += 2 * kWidth<T>) {
        pass_vectors<kFindsMax, 2>(begin, end, head, column, Full{}, max, to);
      }
      for_each_vector<T>(std::exchange(column, stop), stop,
                         [&](int64_t i, auto span) FASTOPS_LAMBDA {
                           pass_vectors<kFindsMax, 1>(begin, end, head, i, span, max, to);
                         });
    }
  }

  template <bool kFindsMax, int kVectors, class Span>
  FASTOPS_INLINE void pass_vectors(int64_t begin, int64_t end, int64_t head, int64_t column,
                                   Span span, const T* maxes, T* to) const {
    const Entries<T> entries = entries_;
    const In* x = x_ + column;
    V running[kVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      // Only -0 leaves every number that it is added to as it is, -0 too.
      running[i] = kFindsMax ? splat(Reducer::kInitialMax) : -V{};
    }
    for (int64_t k = begin; k < end; ++k) {
      const In* slice = x + entries.slices[k] * stride_;
      const In* later = x + entries.slices[std::min(k + ahead_, entries.count - 1)] * stride_;
      const T weight = entries.weights ? entries.weights[k * entries.heads + head] : 1;
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        if (i * kWidth<T> * sizeof(In) % kCacheLine == 0) {
          __builtin_prefetch(later + i * kWidth<T>, 0, 2);
        }
        const V value = weight * load(slice + i * kWidth<T>, span);
        if constexpr (kFindsMax) {
          running[i] = max(reducer_.key(value), running[i]);
        } else {
          const V largest = Reducer::kHasMax ? load(maxes + column + i * kWidth<T>) : V{};
          running[i] += reducer_.summand(value, V{}, largest);
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      store(to + column + i * kWidth<T>, running[i]);
    }
  }

  Reducer reducer_;
  Entries<T> entries_;
  const In* x_;
  int64_t stride_;
  int64_t width_;
  int64_t first_head_;
  int64_t first_head_end_;
  int64_t ahead_;  // how many entries early a slice is prefetched
};

}  // namespace fastops
