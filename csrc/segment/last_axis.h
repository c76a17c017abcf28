// Segment sums along the last axis, where a slice is a single element. Blocks of 32 outer indices
// are transposed, so that each becomes one lane of a vector.
#pragma once

#include "segment/driver.h"
#include "segment/stored.h"
#include "simd/transpose.h"

namespace fastops {

template <class In, class Out>
class LastAxisSum {
  using T = OpMath<In>;
  using Rows = RowReducer<Sum<T>, StoredSlices<T>>;

 public:
  LastAxisSum(const Messages& messages, Segments segments, Destination<Out> to)
      : messages_(messages), segments_(segments), to_(to) {}

  // `n` is the length of the input's last axis.
  void run(int64_t n) const {
    const int64_t blocks = ceil_div(messages_.outer, kLanes), rows = segments_.rows;
    const auto scratch = [](int64_t size) {
      return allocate({size, kLanes}, CppTypeToScalarType<T>());
    };
    const int64_t threads = get_num_threads();
    if (n + rows <= kLongAxis || blocks >= 4 * threads || blocks % threads == 0) {
      const int64_t grain = ceil_div(kGrainSize, kLanes * (n + rows));
      return parallel_for(0, blocks, grain, [&](int64_t first, int64_t last) {
        const Tensor transposed = scratch(n), staged = scratch(kStagedStride);
        Writer<Out> writer(to_);
        for (int64_t block = first; block < last; ++block) {
          transpose_block(block, 0, n, mutable_data<T>(transposed));
          sum_block(block, 0, rows, data<T>(transposed), mutable_data<T>(staged), writer);
        }
      });
    }
    // A few long blocks are shared among the threads, one at a time.
    const Tensor transposed = scratch(n);
    for (int64_t block = 0; block < blocks; ++block) {
      parallel_for(0, n, kGrainSize / kLanes, [&](int64_t first, int64_t last) {
        transpose_block(block, first, last, mutable_data<T>(transposed));
      });
      parallel_for(0, rows + messages_.count, kGrainSize / kLanes, [&](int64_t a, int64_t b) {
        const Tensor staged = scratch(kStagedStride);
        Writer<Out> writer(to_);
        sum_block(block, segments_.rows_before(a), segments_.rows_before(b), data<T>(transposed),
                  mutable_data<T>(staged), writer);
      });
    }
  }

 private:
  static constexpr int64_t W = kWidth<T>, kLanes = 32, kStagedRows = 512, kTransposedRun = 2048;
  static constexpr int64_t kLongAxis = 1 << 15;
  static constexpr int64_t kStagedStride = kStagedRows + W;  // spreads the lanes over L1's sets

  int64_t lanes_in(int64_t block) const {
    return std::min(kLanes, messages_.outer - block * kLanes);
  }

  void transpose_block(int64_t block, int64_t begin, int64_t end, T* transposed) const {
    const Operand& operand = messages_.operands[0];
    const int64_t lanes = lanes_in(block), outer_stride = operand.outer[0].stride;
    for (; begin < end; begin += kTransposedRun) {
      const int64_t stop = std::min(begin + kTransposedRun, end);
      if (lanes < kLanes) {
        std::fill(transposed + begin * kLanes, transposed + stop * kLanes, 0);
      }
      for (int64_t lane = 0; lane < lanes; lane += W) {
        const In* x = StoredSlices<In>::start(operand, block * kLanes + lane);
        for (int64_t i = begin; i < stop; i += W) {
          transpose(x + i, outer_stride, transposed + i * kLanes + lane, kLanes,
                    std::min(W, lanes - lane), std::min(W, stop - i));
        }
      }
    }
  }

  void sum_block(int64_t block, int64_t begin, int64_t end, const T* transposed, T* staged,
                 const Writer<Out>& writer) const {
    StoredSlices<T> source(messages_, transposed, kLanes, kLanes);
    const Rows rows({}, source, kLanes);
    for (int64_t row = begin; row < end; row += kStagedRows) {
      const int64_t count = std::min(kStagedRows, end - row);
      stage(rows, segments_, row, count, staged);
      for (int64_t lane = 0; lane < lanes_in(block); ++lane) {
        writer.write((block * kLanes + lane) * segments_.rows + row, staged + lane * kStagedStride,
                     count);
      }
    }
  }

  // Sums `count` rows from `first`, and transposes them back.
  static void stage(const Rows rows, const Segments s, int64_t first, int64_t count, T* staged) {
    alignas(kVectorBytes) T sums[(W + 1) * kLanes]{};
    for (int64_t done = 0; done < count; done += W) {
      for (int64_t i = 0; i < std::min(W, count - done); ++i) {
        const int64_t row = first + done + i;
        rows.template reduce<kLanes>(s.rowptr[row], s.rowptr[row + 1], s.divisor(row),
                                     sums + i * kLanes);
      }
      for (int64_t lane = 0; lane < kLanes; lane += W) {
        transpose(sums + lane, kLanes, staged + lane * kStagedStride + done, kStagedStride, W, W);
      }
    }
  }

  const Messages& messages_;
  Segments segments_;
  Destination<Out> to_;
};

}  // namespace fastops
