// The CPU kernel that reduces narrow messages without a sort, which would take longer than they do.
// Its schema is in fastops/_ops/index/segment.py.
//
// The entries are cut into blocks by the shapes alone. A block walks its entries in order, into
// accumulators of its own for every row, and the blocks are then merged in order.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <string>

#include "segment/evaluator.h"
#include "simd/math.h"

namespace fastops {
namespace {

constexpr int64_t kMostBlocks = 16;
constexpr int64_t kEntriesAhead = 24;
constexpr size_t kCachedBytes = 256 << 10;

// In double, so that the error does not grow with the number of entries.
struct Add {
  using State = double;
  static constexpr State kInitial = 0;
  FASTOPS_INLINE auto operator()(auto state, auto x) const { return state + x; }
};

template <class T, bool kIsMin>
struct KeepExtreme {
  using State = T;
  static constexpr State kInitial = kIsMin ? kInfinity<T> : -kInfinity<T>;
  FASTOPS_INLINE auto operator()(auto state, auto x) const {
    return x == x ? (kIsMin ? min(x, state) : max(x, state)) : x;
  }
};

template <class Combine, class State, class T>
FASTOPS_INLINE void combine_into(State* states, const T* values, int64_t width) {
  int64_t i = 0;
  for (; i + 4 <= width; i += 4) {
    Vec<State, 4> state;
    Vec<T, 4> x;
    std::memcpy(&state, states + i, sizeof state);
    std::memcpy(&x, values + i, sizeof x);
    state = Combine{}(state, __builtin_convertvector(x, Vec<State, 4>));
    std::memcpy(states + i, &state, sizeof state);
  }
  for (; i < width; ++i) {
    states[i] = Combine{}(states[i], static_cast<State>(values[i]));
  }
}

// With `kCounts`, a row's accumulators are followed by the number of its entries.
template <class Combine, bool kCounts, bool kIsVector, class T, class State>
void reduce_block(const Messages& messages, int64_t outer, int64_t begin, int64_t end, int64_t rows,
                  State* states) {
  const int64_t width = kIsVector ? 1 : messages.inner, stride = width + kCounts;
  const int64_t* row_of = messages.row_of;
  const bool prefetches = !kIsVector && rows * stride * sizeof(State) > kCachedBytes;
  std::fill_n(states, rows * stride, Combine::kInitial);
  for (int64_t row = 0; kCounts && row < rows; ++row) {
    states[row * stride + width] = 0;
  }
  Evaluator<T> evaluator(messages, outer, 0, width);
  for (int64_t k = begin; k < end;) {
    const int64_t stop = std::min(k + evaluator.capacity(), end);
    for (const T* values = evaluator.evaluate(k, stop); k < stop; ++k, values += width) {
      if (prefetches) {
        const State* later = states + row_of[std::min(k + kEntriesAhead, end - 1)] * stride;
        __builtin_prefetch(later, 1);
        __builtin_prefetch(later + stride - 1, 1);
      }
      State* own = states + row_of[k] * stride;
      combine_into<Combine>(own, values, width);
      if constexpr (kCounts) {
        own[width] += 1;
      }
    }
  }
}

template <class Combine, bool kCounts, class Out>
void reduce_unsorted(const Messages& messages, int64_t rows, Out* out) {
  using State = typename Combine::State;
  const int64_t n = messages.count, width = messages.inner, stride = width + kCounts;
  // A block's accumulators must not outweigh its entries, though a second thread is worth some.
  const int64_t blocks = std::bit_floor<uint64_t>(
      std::clamp<int64_t>((n + 4 * rows) / std::max(4 * rows, kGrainSize), 1, kMostBlocks));
  const Tensor scratch =
      allocate({messages.outer, blocks, rows, stride}, CppTypeToScalarType<State>());
  const auto states = [=, all = mutable_data<State>(scratch)](int64_t outer, int64_t block) {
    return all + (outer * blocks + block) * rows * stride;
  };

  const auto reduce = width == 1 ? reduce_block<Combine, kCounts, true, OpMath<Out>, State>
                                 : reduce_block<Combine, kCounts, false, OpMath<Out>, State>;
  const int64_t grain = ceil_div(kGrainSize, n + rows);
  parallel_for(0, messages.outer * blocks, grain, [&](int64_t first, int64_t last) {
    for (int64_t task = first; task < last; ++task) {
      const int64_t outer = task / blocks, block = task % blocks;
      reduce(messages, outer, n * block / blocks, n * (block + 1) / blocks, rows,
             states(outer, block));
    }
  });

  for (int64_t outer = 0; outer < messages.outer; ++outer) {
    parallel_for(0, rows, kGrainSize / blocks, [=](int64_t first, int64_t last) {
      for (int64_t row = first; row < last; ++row) {
        State* own = states(outer, 0) + row * stride;
        State count = kCounts ? own[width] : 1;
        for (int64_t block = 1; block < blocks; ++block) {
          const State* other = states(outer, block) + row * stride;
          combine_into<Combine>(own, other, width);
          count += kCounts ? other[width] : 0;
        }
        const State scale = kCounts && std::is_same_v<Combine, Add> ? count : 1;
        for (int64_t i = 0; i < width; ++i) {
          out[(outer * rows + row) * width + i] = OpMath<Out>(count ? own[i] / scale : 0);
        }
      }
    });
  }
}

Tensor scatter_reduce(std::vector<Tensor> operands, std::vector<Tensor> indices,
                      std::string program, int64_t dim, Tensor index, int64_t rows,
                      std::string reduce, ScalarType dtype) {
  STD_TORCH_CHECK(reduce == "sum" || reduce == "mean" || reduce == "max" || reduce == "min",
                  "fastops: unknown reduction ", reduce);
  const Messages messages(operands, indices, program, dim, index, rows, false);
  STD_TORCH_CHECK(messages.inner <= Evaluator<float>::kColumns, "fastops: the slices are too wide");
  Tensor result = messages.allocate_result(rows, dtype);
  if (result.numel() == 0) {
    return result;
  }
  dispatch(dtype, [&]<class Out>(Out) {
    const auto run = reduce == "sum"    ? reduce_unsorted<Add, false, Out>
                     : reduce == "mean" ? reduce_unsorted<Add, true, Out>
                     : reduce == "max" ? reduce_unsorted<KeepExtreme<OpMath<Out>, false>, true, Out>
                                       : reduce_unsorted<KeepExtreme<OpMath<Out>, true>, true, Out>;
    run(messages, rows, mutable_data<Out>(result));
  });
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fastops, CPU, m) {
  m.impl("_scatter_reduce", TORCH_BOX(&scatter_reduce));
}

}  // namespace fastops
