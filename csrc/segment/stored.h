// Reads messages that are slices of one tensor, where they lie.
#pragma once

#include <algorithm>

#include "segment/messages.h"

namespace fastops {

// For some neighbouring columns. It is a source for `RowReducer`.
template <class In>
class StoredSlices {
 public:
  using Stored = In;
  static constexpr int64_t kColumns = 4096;

  // `x` is where the columns of slice 0 start.
  StoredSlices(const Messages& messages, const In* x, int64_t stride, int64_t width)
      : x_(x),
        slices_(messages.operands[0].slices),
        stride_(stride),
        last_(messages.count - 1),
        ahead_(std::clamp<int64_t>(kBytesAhead / (width * sizeof(In)), 2, 48)) {}

  StoredSlices(const Messages& messages, int64_t outer, int64_t first, int64_t width)
      : StoredSlices(messages, start(messages.operands[0], outer) + first,
                     messages.operands[0].stride, width) {}

  static const In* start(const Operand& x, int64_t outer) {
    return static_cast<const In*>(x.data) + outer * x.outer[0].stride;
  }

  StoredSlices slices(int64_t, int64_t) const { return *this; }
  const In* operator[](int64_t k) const { return x_ + slices_[k] * stride_; }
  const In* later(int64_t k) const { return (*this)[std::min(k + ahead_, last_)]; }

 private:
  static constexpr int64_t kBytesAhead = 12288;

  const In* x_;
  const int64_t* slices_;
  int64_t stride_, last_;
  int64_t ahead_;  // how many entries early a slice is prefetched
};

}  // namespace fastops
