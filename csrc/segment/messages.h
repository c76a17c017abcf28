// The messages of a segment reduction: a program, bound to its tensors. A message is a slice of
// `outer * inner` elements, and there is one for each entry.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "segment/program.h"
#include "tensor/tensor.h"

namespace fastops {

struct Axis {
  int64_t size, stride;
};

// Where element `i` lies, if the axes are listed from the innermost.
inline int64_t offset_of(std::span<const Axis> axes, int64_t i) {
  int64_t offset = 0;
  for (const Axis& axis : axes) {
    offset += i % axis.size * axis.stride;
    i /= axis.size;
  }
  return offset;
}

struct Operand {
  Tensor tensor;
  const void* data;
  ScalarType dtype;
  int64_t stride;                   // from one slice to the next
  std::vector<Axis> outer, inner;   // merged where they can be, and never empty
  const int64_t* slices = nullptr;  // for each entry; none means its own number
};

class Messages {
 public:
  // Checks the shapes and the indices. Without `rowptr`, the program has no rows to load.
  Messages(const std::vector<Tensor>& tensors, const std::vector<Tensor>& indices,
           std::string_view text, int64_t dim, const std::optional<Tensor>& rowptr,
           const std::optional<Tensor>& perm);

  // In their own order, where `index` names the row of each.
  Messages(const std::vector<Tensor>& tensors, const std::vector<Tensor>& indices,
           std::string_view text, int64_t dim, const Tensor& index, int64_t rows, bool wraps);

  // Whether they are just slices of floats, which can be read where they lie.
  bool are_stored() const;

  // Like the first operand, with `slices` along `dim`.
  Tensor allocate_result(int64_t slices, ScalarType dtype) const;

  // Raises unless `base` is like that result.
  void check_base(const Tensor& base, int64_t slices, ScalarType dtype) const;

  std::vector<Instruction> program;
  std::vector<Operand> operands;
  int64_t outer = 1, inner = 1;
  int64_t count;  // of the entries that are in some row
  const int64_t* rowptr = nullptr;
  const int64_t* row_of = nullptr;  // each entry, if they are not in CSR order

 private:
  Messages(const std::vector<Tensor>& tensors, std::string_view text, int64_t indices, int64_t dim);

  std::vector<int64_t> result_sizes(int64_t slices) const;

  // Finds the slices of each load.
  void bind(const std::vector<Tensor>& indices, int64_t entries, int64_t rows, const int64_t* perm);

  // `index[perm]`, checked against `n` slices.
  const int64_t* slices_of(const Tensor& index, int64_t n, bool wraps, const int64_t* perm);

  int64_t dim_;
  std::vector<Tensor> sorted_;  // which `slices` point into
};

}  // namespace fastops
