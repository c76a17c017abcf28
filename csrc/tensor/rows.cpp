// Finds each chosen row by its strides, and copies it an element at a time.
#include "tensor/rows.h"

namespace fastops {
namespace {

// Calls `visit(element, copy)` on each element of the rows, and its place in `taken`.
template <class Visit>
void for_each_pair(const Tensor& x, int64_t dim, std::span<const int64_t> rows, const Tensor& taken,
                   Visit visit) {
  const auto sizes = x.sizes(), strides = x.strides();
  const int64_t n = sizes[dim], step = strides[dim];
  dispatch(x.scalar_type(), [&]<class S>(S) {
    S *elements = const_cast<S*>(data<S>(x)), *copies = mutable_data<S>(taken);
    parallel_for(0, rows.size(), ceil_div(kGrainSize, n), [&](int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) {
        S* row = elements;
        for (int64_t axis = std::ssize(sizes) - 1, rest = rows[i]; axis >= 0; --axis) {
          if (axis != dim) {
            row += rest % sizes[axis] * strides[axis];
            rest /= sizes[axis];
          }
        }
        for (int64_t k = 0; k < n; ++k) {
          visit(row[k * step], copies[i * n + k]);
        }
      }
    });
  });
}

}  // namespace

Tensor take_rows(const Tensor& x, int64_t dim, std::span<const int64_t> rows) {
  Tensor taken = allocate({std::ssize(rows), x.size(dim)}, x.scalar_type());
  for_each_pair(x, dim, rows, taken, [](auto element, auto& copy) { copy = element; });
  return taken;
}

void put_rows(const Tensor& x, int64_t dim, std::span<const int64_t> rows, const Tensor& taken) {
  for_each_pair(x, dim, rows, taken, [](auto& element, auto copy) { element = copy; });
}

}  // namespace fastops
