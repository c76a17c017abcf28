// Writes the result of a segment reduction. It collects neighbouring rows in a buffer, so that
// narrow ones are stored as whole vectors.
#pragma once

#include "segment/row_reducer.h"

namespace fastops {

template <class Out>
struct Destination {
  Out* out;
  const Out* base;  // if given, it is laid out like `out`, or is `out`, and is added to it
  // It is added too. A sum starts from -0, which +0 mends unless there is a base.
  OpMath<Out> zero;
  bool non_temporal;
};

template <class Out>
class Writer {
 public:
  using T = OpMath<Out>;

  explicit Writer(const Destination<Out>& to) : to_(to) {}

  ~Writer() {
    flush();
    store_fence();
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
  FASTOPS_NOINLINE void write(int64_t at, T* values, int64_t length) const {
    if (to_.base) {
      for_each_vector<Out>(0, length, [&](int64_t i, auto span) FASTOPS_LAMBDA {
        store(values + i, load(values + i) + load(to_.base + at + i, span));
      });
    }
    const Vec<T> zero = splat(to_.zero);
    fill(to_.out + at, 0, length, to_.non_temporal,
         [&](int64_t i, auto span) FASTOPS_LAMBDA { return load(values + i, span) + zero; });
  }

  FASTOPS_INLINE void write_empty_sums(int64_t at, int64_t length) {
    if (length < kRun / 4) {
      T* to = claim(at, length);
      for (int64_t i = 0; i < length; i += kWidth<T>) {
        store(to + i, -Vec<T>{});
      }
    } else if (to_.base) {
      if (to_.base != to_.out) {
        std::copy_n(to_.base + at, length, to_.out + at);
      }
    } else {
      std::memset(static_cast<void*>(to_.out + at), 0, length * sizeof(Out));
    }
  }

 private:
  // Short, so that writing one run overlaps with reading the entries of the next.
  static constexpr int64_t kRun = 512;

  FASTOPS_INLINE void flush() { write(run_, buffer_, std::exchange(length_, 0)); }

  Destination<Out> to_;
  int64_t run_ = 0;
  int64_t length_ = 0;
  alignas(kVectorBytes) T buffer_[kMaxColumns + kWidth<T>]{};
};

}  // namespace fastops
