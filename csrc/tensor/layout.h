// Folds tensors of any rank into what a reduction walks: `outer * inner` rows of `n` elements, and
// each operand's strides. A row is one line along the reduced axis, wherever it lies in memory.
#pragma once

#include <optional>

#include "tensor/tensor.h"

namespace fastops {

struct Strides {
  int64_t outer = 0;
  int64_t axis = 1;
  int64_t inner = 0;

  int64_t offset(int64_t outer_index, int64_t inner_index) const {
    return outer_index * outer + inner_index * inner;
  }
};

struct Layout {
  int64_t outer = 1;
  int64_t n = 1;
  int64_t inner = 1;
  Strides x, y, out;

  // If not, the rows are strided, and neighbouring rows are neighbours in memory.
  bool has_contiguous_rows() const { return x.axis == 1 && y.axis == 1 && out.axis == 1; }
};

// `y` has the shape and dtype of `x`, and is `x` for an op of one input. `out` is contiguous, with
// the shape of `x` or with one element for each row.
struct Operands {
  Tensor x, y, out;
  // One value for each row, in the dtype of `x` or in the one that it is computed in.
  std::optional<Tensor> per_row = std::nullopt;
};

// An input that does not fold is replaced by a copy, which `out` holds if it fits. `per_row` is
// left contiguous, and in the dtype of the arithmetic.
Layout fold(Operands& operands, int64_t dim);

}  // namespace fastops
