// Merges the axes that are not reduced, and copies an input whose strides do not allow that.
#include "tensor/layout.h"

#include <algorithm>
#include <array>

namespace fastops {
namespace {

// Nothing, unless the axes other than `dim` merge into two, in every operand alike.
std::optional<Layout> try_fold(const Operands& operands, int64_t dim) {
  const auto sizes = operands.x.sizes();
  const std::array strides{operands.x.strides(), operands.y.strides(), operands.out.strides()};
  Layout layout;
  const std::array folded{&layout.x, &layout.y, &layout.out};
  const auto every_operand = [&](auto holds) { return holds(0) && holds(1) && holds(2); };

  for (int64_t axis = 0; axis < std::ssize(sizes); ++axis) {
    const int64_t size = sizes[axis];
    if (axis == dim || size == 1) {
      continue;
    }
    if (every_operand([&](int i) { return folded[i]->inner == strides[i][axis] * size; })) {
      layout.inner *= size;
    } else if (layout.outer == 1) {
      layout.outer = std::exchange(layout.inner, size);
      for (Strides* s : folded) {
        s->outer = s->inner;
      }
    } else {
      return std::nullopt;
    }
    for (int i = 0; i < 3; ++i) {
      folded[i]->inner = strides[i][axis];
    }
  }

  layout.n = sizes.empty() ? 1 : sizes[dim];
  if (layout.n > 1) {
    layout.x.axis = strides[0][dim];
    layout.y.axis = strides[1][dim];
    layout.out.axis = operands.out.size(dim) == 1 ? 1 : strides[2][dim];
  }
  if (layout.has_contiguous_rows() || every_operand([&](int i) { return folded[i]->inner == 1; })) {
    return layout;
  }
  return std::nullopt;
}

}  // namespace

Layout fold(Operands& operands, int64_t dim) {
  auto& [x, y, out, per_row] = operands;
  STD_TORCH_CHECK(dim >= 0 && dim < std::max<int64_t>(x.dim(), 1), "fastops: bad dim ", dim);
  STD_TORCH_CHECK(x.sizes().equals(y.sizes()) && x.scalar_type() == y.scalar_type(),
                  "fastops: the inputs differ in shape or dtype");
  const int64_t n = x.dim() ? x.size(dim) : 1;
  STD_TORCH_CHECK(
      !per_row || (per_row->numel() * n == x.numel() &&
                   opmath_dtype(per_row->scalar_type()) == opmath_dtype(x.scalar_type())),
      "fastops: the values for the rows do not match the input");
  if (per_row) {
    per_row = as_contiguous(*per_row, opmath_dtype(x.scalar_type()));
  }
  if (n == 0) {
    return {1, 0, out.numel(), {}, {}, {}};
  }
  if (const auto layout = try_fold(operands, dim)) {
    return *layout;
  }

  // The kernels may work in place.
  bool out_is_free = out.numel() == x.numel() && out.scalar_type() == x.scalar_type();
  const auto make_contiguous = [&, &out = out](const Tensor& input) {
    if (input.is_contiguous()) {
      return input;
    }
    const bool in_place = std::exchange(out_is_free, false);
    Tensor copy = in_place ? out : allocate(input.sizes(), input.scalar_type());
    return torch::stable::copy_(copy, input);
  };
  const bool one_input = x.get() == y.get();
  x = make_contiguous(x);
  y = one_input ? x : make_contiguous(y);
  return try_fold(operands, dim).value();
}

}  // namespace fastops
