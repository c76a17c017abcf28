// The inner loops of a segment reduction. They reduce the messages of one segment, column by
// column, into a buffer in L1.
#pragma once

#include <algorithm>

#include "reduce/reducer.h"

namespace fastops {

// The most columns that are reduced together.
inline constexpr int64_t kMaxColumns = 4096;

// `source.slices(begin, end)` gives the `width` columns of entry k as `[k]`, and anything to
// prefetch meanwhile as `later(k)`. Every buffer needs room for a vector beyond the last column.
template <class Reducer, class Source>
class RowReducer {
 public:
  using In = typename Source::Stored;
  using T = OpMath<In>;
  using V = Vec<T>;

  RowReducer(Reducer reducer, Source& source, int64_t width)
      : reducer_(reducer), source_(source), width_(width) {}

  // The result for entries [begin, end), divided by `divisor`. `kColumns`, unless 0, promises that
  // many columns.
  template <int kColumns = 0>
  FASTOPS_INLINE void reduce(int64_t begin, int64_t end, int64_t divisor, T* to) const {
    if (kIsSum && end - begin <= 2 * kBlock && divisor <= 1) {
      if constexpr (kColumns > 0) {
        const auto slices = source_.slices(begin, end);
        return pass_vectors<false, kColumns / kWidth<T>>(slices, begin, end, 0, Full{}, nullptr,
                                                         to);
      }
      return pass<false>(begin, end, nullptr, to);
    }
    if constexpr (kIsExtremum) {
      find_max(begin, end, to);
      for (int64_t i = 0; i < width_; i += kWidth<T>) {
        store(to + i, begin < end ? reducer_.finalize(load(to + i), V{}) : V{});
      }
    } else {
      alignas(kVectorBytes) T max[Reducer::kHasMax ? Source::kColumns : 1];
      alignas(kVectorBytes) double sum[Source::kColumns];
      update(begin, end, to, max, sum);
      finalize(reducer_, max, sum, width_, divisor, to);
    }
  }

  // Sets `max` and `sum` to the state of entries [begin, end). Blocks of them are added in double,
  // so that the error does not grow with their number.
  FASTOPS_NOINLINE void update(int64_t begin, int64_t end, T* buffer, T* max, double* sum) const {
    if constexpr (Reducer::kHasMax) {
      find_max(begin, end, max);
    }
    for (int64_t i = 0; i < width_; i += kWidth<T>) {
      std::memset(sum + i, 0, kWidth<T> * sizeof(double));
      if constexpr (kIsExtremum) {
        add_to(sum + i, reducer_.summand(load(max + i), V{}, V{}));
      }
    }
    for (; begin < end && !kIsExtremum; begin += kBlock) {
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
  static constexpr bool kIsExtremum = std::is_same_v<Reducer, Extremum<T>>;
  static constexpr int64_t kBlock = 8;

  // It keeps a NaN, so an extremum needs no second pass.
  FASTOPS_INLINE void find_max(int64_t begin, int64_t end, T* max) const {
    for (int64_t i = 0; i < width_; i += kWidth<T>) {
      store(max + i, splat(Reducer::kInitialMax));
    }
    for (; begin < end; begin += 2 * kBlock) {
      pass<true>(begin, std::min(begin + 2 * kBlock, end), nullptr, max);
    }
  }

  // Over all the columns, it raises the maxes in `to`, or sets the sums there.
  template <bool kFindsMax>
  FASTOPS_INLINE void pass(int64_t begin, int64_t end, const T* max, T* to) const {
    constexpr int kMost = kIsSum || kIsExtremum ? 8 : 2;  // vectors that fit in the registers
    const auto slices = source_.slices(begin, end);
    int64_t column = 0;
    for (; column + kMost * kWidth<T> <= width_; column += kMost * kWidth<T>) {
      pass_vectors<kFindsMax, kMost>(slices, begin, end, column, Full{}, max, to);
    }
    for (; kMost > 2 && column + 2 * kWidth<T> <= width_; column += 2 * kWidth<T>) {
      pass_vectors<kFindsMax, 2>(slices, begin, end, column, Full{}, max, to);
    }
    for_each_vector<T>(column, width_, [&](int64_t i, auto span) FASTOPS_LAMBDA {
      pass_vectors<kFindsMax, 1>(slices, begin, end, i, span, max, to);
    });
  }

  template <bool kFindsMax, int kVectors, class Slices, class Span>
  FASTOPS_INLINE void pass_vectors(const Slices slices, int64_t begin, int64_t end, int64_t column,
                                   Span span, const T* maxes, T* to) const {
    V running[kVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      // Only -0 leaves every number that it is added to as it is, -0 too.
      running[i] = kFindsMax ? load(to + column + i * kWidth<T>) : -V{};
    }
    for (int64_t k = begin; k < end; ++k) {
      const In* slice = slices[k] + column;
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        if constexpr (requires { slices.later(k); }) {
          if (i * kWidth<T> * sizeof(In) % kCacheLine == 0) {
            __builtin_prefetch(slices.later(k) + column + i * kWidth<T>, 0, 2);
          }
        }
        const V value = load(slice + i * kWidth<T>, span);
        if constexpr (kFindsMax) {
          running[i] = value == value ? max(reducer_.key(value), running[i]) : value;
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
  Source& source_;
  int64_t width_;
};

}  // namespace fastops
