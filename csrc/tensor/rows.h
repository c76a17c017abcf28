// Copies chosen rows out of a tensor of any layout, and back. Rows are numbered as in `Layout`.
#pragma once

#include <span>

#include "tensor/tensor.h"

namespace fastops {

// A contiguous tensor of `[rows.size(), x.size(dim)]`.
Tensor take_rows(const Tensor& x, int64_t dim, std::span<const int64_t> rows);

// Undoes `take_rows`.
void put_rows(const Tensor& x, int64_t dim, std::span<const int64_t> rows, const Tensor& taken);

}  // namespace fastops
