// Rows of a few elements would leave most of a vector empty. So the driver transposes them in L1,
// and the kernel sees strided rows.
#pragma once

#include <cstdint>

namespace fastops {

inline constexpr int64_t kTransposedRows = 256;

// Copies between `count` rows of `n` elements and `n` columns of kTransposedRows.
template <bool kToColumns>
void transpose_tiny_rows(const void* from, void* to, int64_t element_size, int64_t count, int64_t n,
                         int64_t row_stride);

}  // namespace fastops
