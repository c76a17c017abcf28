#include "operands.h"

#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <vector>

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
  if (layout.is_rows() || every_operand([&](int i) { return folded[i]->inner == 1; })) {
    return layout;
  }
  return std::nullopt;
}

// A large output is usually fresh from the operating system, and faulting it in 4 KiB at a time
// takes several times as long as filling it.
void prefer_huge_pages([[maybe_unused]] const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t bytes = tensor.numel() * tensor.element_size();
  if (bytes >= 2 * kHugePage) {
    const auto address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
    const uintptr_t first = (address + kHugePage - 1) / kHugePage * kHugePage;
    const uintptr_t last = (address + bytes) / kHugePage * kHugePage;
    madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
  }
#endif
}

}  // namespace

Layout fold(Operands& operands, int64_t dim) {
  auto& [x, y, out, per_lane] = operands;
  STD_TORCH_CHECK(dim >= 0 && dim < std::max<int64_t>(x.dim(), 1), "fastops: bad dim ", dim);
  STD_TORCH_CHECK(x.sizes().equals(y.sizes()) && x.scalar_type() == y.scalar_type(),
                  "fastops: the inputs differ in shape or dtype");
  if (per_lane) {
    const bool is_wide = is_16_bit(x.scalar_type()) && per_lane->scalar_type() == ScalarType::Float;
    STD_TORCH_CHECK(per_lane->numel() * x.size(dim) == x.numel() &&
                        (is_wide || per_lane->scalar_type() == x.scalar_type()),
                    "fastops: the values for the lanes do not match the input");
    per_lane = as_contiguous(*per_lane);
  }
  if (const auto layout = try_fold(operands, dim)) {
    return *layout;
  }

  // The kernels may work in place.
  bool out_is_free = out.numel() == x.numel() && out.scalar_type() == x.scalar_type();
  const auto make_contiguous = [&](const Tensor& input) {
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

Tensor allocate(IntHeaderOnlyArrayRef sizes, ScalarType dtype) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (int64_t axis = std::ssize(sizes) - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * std::max<int64_t>(sizes[axis], 1);
  }
  // `torch::stable::empty` looks its op up by name, which takes longer than a small kernel runs.
  const auto dtype_code = torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype));
  AtenTensorHandle handle = nullptr;
  const auto error = aoti_torch_empty_strided(std::ssize(sizes), sizes.data(), strides.data(),
                                              dtype_code, aoti_torch_device_type_cpu(), 0, &handle);
  STD_TORCH_CHECK(error == AOTI_TORCH_SUCCESS, "fastops: not enough memory");
  Tensor tensor(handle);
  prefer_huge_pages(tensor);
  return tensor;
}

Tensor as_contiguous(const Tensor& tensor) {
  if (tensor.is_contiguous()) {
    return tensor;
  }
  Tensor copy = allocate(tensor.sizes(), tensor.scalar_type());
  return torch::stable::copy_(copy, tensor);
}

Tensor allocate_reduced(const Tensor& x, int64_t dim, ScalarType dtype) {
  std::vector<int64_t> sizes = x.sizes().vec();
  sizes.at(dim) = 1;
  return allocate(sizes, dtype);
}

bool outgrows_cache(const Tensor& out) {
  constexpr size_t kBytesPerThread = 6 << 20;
  return out.numel() * out.element_size() > kBytesPerThread * torch::stable::get_num_threads();
}

}  // namespace fastops
