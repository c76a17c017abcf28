// An index vector in CSR form: `perm[rowptr[r]]` to `perm[rowptr[r + 1] - 1]` are the positions
// that name row r, in rising order.
#pragma once

#include "tensor/tensor.h"

namespace fastops {

// Its own memory, if that holds contiguous int64 from 0 to below `rows`. Otherwise null.
const int64_t* as_plain_indices(const Tensor& index, int64_t rows);

// Raises unless the two are safe to walk, as the results of `_index_to_csr` are. No `perm` stands
// for the entries in their own order.
void check_csr(const Tensor& rowptr, const std::optional<Tensor>& perm, int64_t entries);

}  // namespace fastops
