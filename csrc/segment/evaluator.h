// Runs a program on a window of entries at a time. Each instruction is one loop over a buffer in
// L1, so choosing it costs nothing that matters, and no message reaches memory.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "segment/messages.h"

namespace fastops {

// For columns `first` to `first + width` at one outer index. It is a source for `RowReducer`.
template <class T>
class Evaluator {
 public:
  using Stored = T;
  static constexpr int64_t kColumns = 128;

  struct Slices {
    const T* window;
    int64_t first, width;

    const T* operator[](int64_t k) const { return window + (k - first) * width; }
  };

  Evaluator(const Messages& messages, int64_t outer, int64_t first, int64_t width);

  // Of at most 16 entries of one row. The rows must come in order.
  FASTOPS_INLINE Slices slices(int64_t begin, int64_t end) {
    if (begin < end && (begin < begin_ || end > end_)) {
      move_window(begin, end);
    }
    return {values_.back().at, begin_, width_};
  }

  // The messages of at most `capacity()` entries, one after another, and then a spare vector.
  const T* evaluate(int64_t begin, int64_t end);

  int64_t capacity() const { return capacity_; }

 private:
  // Columns of an operand that are equally far apart.
  struct Run {
    int64_t offset, length;
  };

  struct Value {
    T* at;
    int64_t mask;  // for offsets from there; it is 0 for a constant, which takes a few vectors
  };

  void move_window(int64_t begin, int64_t end);
  void compute(const Instruction& instruction, T* to, int64_t length) const;

  template <class S>
  void load_slices(const Instruction& instruction, int64_t begin, int64_t end, T* to) const;

  const Messages& messages_;
  int64_t width_, capacity_;
  std::vector<std::vector<Run>> runs_;  // for each operand
  std::unique_ptr<Vec<T>[]> memory_;
  std::vector<Value> values_;  // for each instruction
  int64_t begin_ = 0, end_ = 0;
  int64_t row_ = 0;  // which holds entry `begin_`
};

// One for each tile of the columns from `begin` to `end`. The first has the least capacity.
template <class T>
std::vector<Evaluator<T>> evaluators(const Messages& messages, int64_t outer, int64_t begin,
                                     int64_t end) {
  std::vector<Evaluator<T>> tiles;
  for (int64_t first = begin; first < end; first += Evaluator<T>::kColumns) {
    tiles.emplace_back(messages, outer, first, std::min(Evaluator<T>::kColumns, end - first));
  }
  return tiles;
}

}  // namespace fastops
