// Checks a program's tensors against one another, and puts its indices in CSR order.
#include "segment/messages.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <tuple>

#include "segment/csr.h"
#include "tensor/indices.h"

namespace fastops {
namespace {

std::vector<Axis> merged_axes(const Tensor& x, int64_t begin, int64_t end) {
  std::vector<Axis> axes;
  for (int64_t axis = end - 1; axis >= begin; --axis) {
    const Axis next{x.size(axis), x.stride(axis)};
    if (!axes.empty() && next.stride == axes.back().size * axes.back().stride) {
      axes.back().size *= next.size;
    } else if (next.size != 1) {
      axes.push_back(next);
    }
  }
  return axes.empty() ? std::vector<Axis>{{1, 1}} : axes;
}

int64_t elements(std::span<const Axis> axes) {
  int64_t product = 1;
  for (const Axis& axis : axes) {
    product *= axis.size;
  }
  return product;
}

bool is_float(ScalarType dtype) {
  return opmath_dtype(dtype) == ScalarType::Float || dtype == ScalarType::Double;
}

Operand as_operand(const Tensor& x, int64_t dim) {
  STD_TORCH_CHECK(dim >= 0 && dim < x.dim(), "fastops: bad dim ", dim);
  STD_TORCH_CHECK(is_float(x.scalar_type()) || x.scalar_type() == ScalarType::Bool,
                  "fastops: an operand cannot be ", x.scalar_type());
  Operand operand{x,
                  x.const_data_ptr(),
                  x.scalar_type(),
                  x.stride(dim),
                  merged_axes(x, 0, dim),
                  merged_axes(x, dim + 1, x.dim())};
  // Reading across the strides would miss the cache at every element.
  const bool copies = operand.inner[0].stride > 1 && !std::ranges::count(x.strides(), 0);
  return copies && x.numel() ? as_operand(as_contiguous(x), dim) : operand;
}

}  // namespace

Messages::Messages(const std::vector<Tensor>& tensors, std::string_view text, int64_t indices,
                   int64_t dim)
    : program(parse(text, std::ssize(tensors), indices)), dim_(dim) {
  for (const Tensor& tensor : tensors) {
    operands.push_back(as_operand(tensor, dim));
  }
  outer = elements(operands[0].outer);
  inner = elements(operands[0].inner);
}

Messages::Messages(const std::vector<Tensor>& tensors, const std::vector<Tensor>& indices,
                   std::string_view text, int64_t dim, const Tensor& index, int64_t rows,
                   bool wraps)
    : Messages(tensors, text, std::ssize(indices), dim) {
  STD_TORCH_CHECK(rows >= 0, "fastops: bad number of rows ", rows);
  count = index.numel();
  row_of = slices_of(index, rows, wraps, nullptr);
  bind(indices, count, rows, nullptr);
}

Messages::Messages(const std::vector<Tensor>& tensors, const std::vector<Tensor>& indices,
                   std::string_view text, int64_t dim, const std::optional<Tensor>& rowptr_tensor,
                   const std::optional<Tensor>& perm_tensor)
    : Messages(tensors, text, std::ssize(indices), dim) {
  const auto edge = std::ranges::find(program, Op::kEdge, &Instruction::op);
  STD_TORCH_CHECK(perm_tensor || !indices.empty() || edge != program.end(),
                  "fastops: nothing tells the number of entries");
  const int64_t entries = perm_tensor        ? perm_tensor->numel()
                          : !indices.empty() ? indices[0].numel()
                                             : tensors[edge->args[0]].size(dim);
  const int64_t rows = rowptr_tensor ? rowptr_tensor->numel() - 1 : -1;
  if (rowptr_tensor) {
    check_csr(*rowptr_tensor, perm_tensor, entries);
    rowptr = data<int64_t>(*rowptr_tensor);
  }
  count = rowptr ? rowptr[rows] : entries;
  bind(indices, entries, rows, perm_tensor ? data<int64_t>(*perm_tensor) : nullptr);
}

void Messages::bind(const std::vector<Tensor>& indices, int64_t entries, int64_t rows,
                    const int64_t* perm) {
  std::map<std::tuple<int, int64_t, Op>, const int64_t*> gathered;
  for (const Instruction& load : program) {
    if (!load.is_load()) {
      continue;
    }
    Operand& operand = operands[load.args[0]];
    const int64_t n = operand.tensor.size(dim_);
    const bool fits = load.op == Op::kEdge     ? n == entries
                      : load.op == Op::kRow    ? n == rows
                      : load.op == Op::kShared ? n == 1
                                               : indices[load.args[1]].numel() == entries;
    STD_TORCH_CHECK(fits && elements(operand.outer) == outer && elements(operand.inner) == inner,
                    "fastops: the segments do not match the input");
    if (load.op == Op::kEdge) {
      operand.slices = perm;
    } else if (load.op == Op::kShared) {
      operand.stride = 0;
    } else if (load.op == Op::kRow) {
      operand.slices = row_of;
    } else {
      const auto [place, is_new] = gathered.try_emplace({load.args[1], n, load.op});
      if (is_new) {
        place->second = slices_of(indices[load.args[1]], n, load.op == Op::kWrap, perm);
      }
      operand.slices = place->second;
    }
  }
}

const int64_t* Messages::slices_of(const Tensor& index, int64_t n, bool wraps,
                                   const int64_t* perm) {
  const Indices sources(index, n, wraps);
  if (const int64_t* plain = perm ? nullptr : as_plain_indices(index, n)) {
    return plain;
  }
  auto* slices = mutable_data<int64_t>(sorted_.emplace_back(allocate({count}, ScalarType::Long)));
  std::atomic<bool> has_bad_index = false;
  parallel_for(0, count, kGrainSize, [&, slices, perm](int64_t first, int64_t last) {
    const Indices local = sources;
    for (int64_t k = first; k < last; ++k) {
      if ((slices[k] = local[perm ? perm[k] : k]) < 0) {
        has_bad_index = true;
      }
    }
  });
  if (has_bad_index) {
    sources.check();
  }
  return slices;
}

std::vector<int64_t> Messages::result_sizes(int64_t slices) const {
  std::vector<int64_t> sizes = operands[0].tensor.sizes().vec();
  sizes[dim_] = slices;
  return sizes;
}

Tensor Messages::allocate_result(int64_t slices, ScalarType dtype) const {
  return allocate(result_sizes(slices), dtype);
}

void Messages::check_base(const Tensor& base, int64_t slices, ScalarType dtype) const {
  STD_TORCH_CHECK(base.sizes().vec() == result_sizes(slices) && base.scalar_type() == dtype,
                  "fastops: the base does not match the result");
}

bool Messages::are_stored() const {
  const Operand& x = operands[0];
  return program.size() == 1 && x.slices && is_float(x.dtype) && x.outer.size() == 1 &&
         x.inner.size() == 1 && x.inner[0].stride == 1;
}

}  // namespace fastops
