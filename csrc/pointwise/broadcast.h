// Runs a pointwise op whose operands broadcast. The result is walked flat, whatever its shape. An
// operand without long contiguous runs is first laid out in L1, a chunk at a time.
#pragma once

#include <algorithm>
#include <vector>

#include "simd/memory.h"
#include "tensor/tensor.h"

namespace fastops {

inline constexpr int64_t kPointwiseChunk = 512;

struct Axis {
  int64_t size;
  int64_t stride;
};

// The axes of `tensor` once broadcast to `shape`, last first, merged where its strides allow.
std::vector<Axis> broadcast_axes(const Tensor& tensor, IntHeaderOnlyArrayRef shape);

// Reads an operand in the order of the result. Each thread has its own.
template <class S>
class BroadcastReader {
 public:
  BroadcastReader(const void* data, const std::vector<Axis>& axes)
      : data_(static_cast<const S*>(data)), axes_(axes) {
    int64_t period = 1;
    for (size_t i = 0; i + (axes.back().stride == 0) < axes.size(); ++i) {
      period *= axes[i].size;
    }
    if (!is_direct() && axes.back().stride == 0 && period <= kPointwiseChunk) {
      period_ = period;
      gather(0, std::min(period + kPointwiseChunk, period * axes.back().size));
    }
  }

  // The most elements that one `read` from `first` can give.
  int64_t max_count(int64_t first) const {
    const int64_t rest_of_run = axes_[0].size - first % axes_[0].size;
    return is_direct()     ? rest_of_run
           : is_constant() ? std::min(rest_of_run, kPointwiseChunk)
                           : kPointwiseChunk;
  }

  // Elements `first` to `first + count` in the result's order.
  const S* read(int64_t first, int64_t count) {
    if (is_direct()) {
      return data_ + offset(first);
    }
    if (period_) {
      return buffer_ + first % period_;
    }
    if (!is_constant()) {
      gather(first, count);
    } else if (const S* value = data_ + offset(first); std::exchange(repeated_, value) != value) {
      copy_runs(value, buffer_, {kPointwiseChunk, 0}, {1, 0});
    }
    return buffer_;
  }

 private:
  bool is_direct() const {
    return axes_[0].stride == 1 && (axes_[0].size >= kPointwiseChunk / 2 || axes_.size() == 1);
  }

  bool is_constant() const { return axes_[0].stride == 0 && axes_[0].size >= 2 * kPointwiseChunk; }

  int64_t offset(int64_t index) const {
    int64_t sum = 0;
    for (size_t i = 0; i + 1 < axes_.size(); ++i) {
      sum += index % axes_[i].size * axes_[i].stride;
      index /= axes_[i].size;
    }
    return sum + index * axes_.back().stride;
  }

  void gather(int64_t first, int64_t count) {
    const Axis run = axes_[0];
    const Axis rows = axes_.size() > 1 ? axes_[1] : Axis{1, 0};
    for (int64_t done = 0; done < count;) {
      const int64_t index = first + done;
      const S* from = data_ + offset(index);
      const int64_t length = std::min(run.size - index % run.size, count - done);
      const int64_t repeats = length < run.size ? 1
                                                : std::min(rows.size - index / run.size % rows.size,
                                                           (count - done) / length);
      copy_runs(from, buffer_ + done, {length, run.stride}, {repeats, rows.stride});
      done += repeats * length;
    }
  }

  static void copy_runs(const S* from, S* to, Axis run, Axis rows) {
    using Raw = Element<Packed<S>>;
    const auto each_run = [&](auto copy) FASTOPS_LAMBDA {
#pragma GCC unroll 4
      for (int64_t row = 0; row < rows.size; ++row) {
        copy(from + row * rows.stride, to + row * run.size);
      }
    };
    // What overshoots a run is overwritten by the next.
    const auto repeat = []<int kBytes>(const S* value, S* at) FASTOPS_LAMBDA {
      const auto same = std::bit_cast<Raw>(*value) - Vec<Raw, kBytes / sizeof(S)>{};
      std::memcpy(static_cast<void*>(at), &same, sizeof same);
    };
    if (run.stride == 0 && run.size * sizeof(S) <= 16) {
      return each_run([&](const S* value, S* at)
                          FASTOPS_LAMBDA { repeat.template operator()<16>(value, at); });
    }
    each_run([&](const S* first, S* at) FASTOPS_LAMBDA {
      if (run.stride == 0) {
        const S value = *first;
        for (int64_t i = 0; i < run.size; i += kVectorBytes / sizeof(S)) {
          repeat.template operator()<kVectorBytes>(&value, at + i);
        }
      } else if (run.stride == 1) {
        std::copy_n(first, run.size, at);
      } else {
        for (int64_t i = 0; i < run.size; ++i) {
          at[i] = first[i * run.stride];
        }
      }
    });
  }

  const S* data_;
  const std::vector<Axis>& axes_;
  const S* repeated_ = nullptr;  // the element that fills the buffer, if one does
  int64_t period_ = 0;           // after which the operand repeats, if that is short enough to keep
  alignas(kVectorBytes) S buffer_[2 * kPointwiseChunk + kVectorBytes / sizeof(S)];
};

// Fills the contiguous `out` with `op(x, others...)`. The others all hold `Other`.
template <class In, class Other, class Out, class Op, class... Tensors>
void broadcast(Op op, const Tensor& out, const Tensor& x, const Tensors&... others) {
  const int64_t numel = out.numel();
  if (numel == 0) {
    return;
  }
  const std::array axes{broadcast_axes(x, out.sizes()), broadcast_axes(others, out.sizes())...};
  const std::array pointers{x.const_data_ptr(), others.const_data_ptr()...};
  Out* result = mutable_data<Out>(out);
  const bool non_temporal = exceeds_cache(out);

  const auto chunks = [&]<size_t... I>(int64_t begin, int64_t end, std::index_sequence<I...>) {
    BroadcastReader<In> x_reader(pointers[0], axes[0]);
    BroadcastReader<Other> other_readers[]{{pointers[I + 1], axes[I + 1]}...};
    const Op local = op;
    const int64_t last = std::min(end * kPointwiseChunk, numel);
    for (int64_t first = begin * kPointwiseChunk, count; first < last; first += count) {
      count =
          std::min({last - first, x_reader.max_count(first), other_readers[I].max_count(first)...});
      const In* xs = x_reader.read(first, count);
      const std::array rest{other_readers[I].read(first, count)...};
      const auto value = [&](int64_t i, auto span) FASTOPS_LAMBDA {
        return local(load(xs + i, span), load(rest[I] + i, span)...);
      };
      // A loop this light is slowed by a fifth if it tests the flag itself.
      non_temporal ? fill(result + first, 0, count, true, value)
                   : fill(result + first, 0, count, false, value);
    }
    store_fence();
  };
  parallel_for(0, ceil_div(numel, kPointwiseChunk), 2 * kGrainSize / kPointwiseChunk,
               [&](int64_t begin, int64_t end) {
                 chunks(begin, end, std::index_sequence_for<Tensors...>{});
               });
}

}  // namespace fastops
