// Works out the strides of an operand that broadcasts.
#include "pointwise/broadcast.h"

namespace fastops {

std::vector<Axis> broadcast_axes(const Tensor& tensor, IntHeaderOnlyArrayRef shape) {
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  STD_TORCH_CHECK(sizes.size() <= shape.size(), "fastops: an operand has too many axes");
  std::vector<Axis> axes;
  for (size_t back = 1; back <= shape.size(); ++back) {
    const int64_t size = shape[shape.size() - back];
    const int64_t own = back <= sizes.size() ? sizes[sizes.size() - back] : 1;
    STD_TORCH_CHECK(own == 1 || own == size, "fastops: an operand does not broadcast");
    if (size == 1) {
      continue;
    }
    const int64_t stride = own == 1 ? 0 : strides[sizes.size() - back];
    if (!axes.empty() && axes.back().stride * axes.back().size == stride) {
      axes.back().size *= size;
    } else {
      axes.push_back({size, stride});
    }
  }
  return axes.empty() ? std::vector<Axis>{{1, 1}} : axes;
}

}  // namespace fastops
