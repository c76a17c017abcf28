// Allocates the kernels' results, on huge pages where they are large.
#include "tensor/tensor.h"

#include <algorithm>
#include <vector>

#include "tensor/huge_pages.h"

namespace fastops {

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
  prefer_huge_pages(tensor.mutable_data_ptr(), tensor.numel() * tensor.element_size());
  return tensor;
}

Tensor as_contiguous(const Tensor& tensor, std::optional<ScalarType> dtype) {
  if (tensor.is_contiguous() && (!dtype || dtype == tensor.scalar_type())) {
    return tensor;
  }
  Tensor copy = allocate(tensor.sizes(), dtype.value_or(tensor.scalar_type()));
  return torch::stable::copy_(copy, tensor);
}

Tensor overwritten(const Tensor& x, ScalarType dtype) {
  STD_TORCH_CHECK(x.is_contiguous() && x.scalar_type() == dtype,
                  "fastops: only a contiguous input in the result's dtype can be overwritten");
  return x;
}

Tensor allocate_reduced(const Tensor& x, int64_t dim, ScalarType dtype) {
  std::vector<int64_t> sizes = x.sizes().vec();
  sizes.at(dim) = 1;
  return allocate(sizes, dtype);
}

bool exceeds_cache(const Tensor& out) {
  constexpr size_t kBytesPerThread = 6 << 20;
  return out.numel() * out.element_size() > kBytesPerThread * get_num_threads();
}

}  // namespace fastops
