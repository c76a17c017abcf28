// Reads a vector of int32 or int64 indices, and checks each against the number of rows.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>

#include "tensor/tensor.h"

namespace fastops {

// Each index names one of `rows` rows. With `wraps`, a negative index counts from the end.
class Indices {
 public:
  Indices(const Tensor& index, int64_t rows, bool wraps, std::optional<int64_t> skip = {})
      : data_(index.const_data_ptr()),
        size_(index.numel()),
        rows_(rows),
        is_wide_(index.scalar_type() == ScalarType::Long),
        wraps_(wraps),
        skip_(skip) {
    STD_TORCH_CHECK(index.dim() == 1 && (is_wide_ || index.scalar_type() == ScalarType::Int),
                    "fastops: indices must be a vector of int32 or int64");
    stride_ = index.stride(0);
  }

  int64_t size() const { return size_; }

  // The row at `position`; `rows` if it is to be skipped; negative if it is out of range.
  FASTOPS_INLINE int64_t operator[](int64_t position) const {
    const int64_t index = raw(position);
    if (index == skip_) {
      return rows_;
    }
    const int64_t row = wraps_ && index < 0 ? index + rows_ : index;
    return row < rows_ ? row : -1;
  }

  // Raises IndexError for the first index that is out of range, if there is one. Call it outside
  // `parallel_for`, which would lose the exception's type.
  void check() const {
    for (int64_t position = 0; position < size_; ++position) {
      if ((*this)[position] < 0) {
        throw std::out_of_range("fastops: index " + std::to_string(raw(position)) +
                                " at position " + std::to_string(position) +
                                " is out of range for " + std::to_string(rows_) + " rows");
      }
    }
  }

 private:
  FASTOPS_INLINE int64_t raw(int64_t position) const {
    return is_wide_ ? static_cast<const int64_t*>(data_)[position * stride_]
                    : static_cast<const int32_t*>(data_)[position * stride_];
  }

  const void* data_;
  int64_t size_;
  int64_t stride_;
  int64_t rows_;
  bool is_wide_;
  bool wraps_;
  std::optional<int64_t> skip_;
};

}  // namespace fastops
