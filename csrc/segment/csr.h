// An index vector in CSR form: `perm[rowptr[r]]` to `perm[rowptr[r + 1] - 1]` are the positions
// that name row r, in rising order.
#pragma once

#include "tensor/tensor.h"

namespace fastops {

// Raises unless the two are safe to walk, as the results of `_index_to_csr` are. No `perm` stands
// for the entries in their own order.
void check_csr(const Tensor& rowptr, const std::optional<Tensor>& perm, int64_t entries);

}  // namespace fastops
