// How large a call is, from its arguments as they are, so that a small one is passed on quickly.
#pragma once

#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <optional>

#include "signature.h"

namespace fastops {

// The bytes of a call's largest tensor. The first counts only by the slices that an index can name.
class Size {
 public:
  void add(const at::Tensor& x) {
    if (!x.defined() || !is_plain(x.key_set())) {
      return;
    }
    const int64_t bytes = x.numel() * x.itemsize();
    if (!first_) {
      first_ = bytes;
      shape_ = x.sizes();
      return;
    }
    others_ = std::max(others_, bytes);
    const size_t axis = dim_ < 0 ? dim_ + shape_.size() : dim_;
    const bool is_index = x.scalar_type() == at::kLong || x.scalar_type() == at::kInt;
    if (is_index && axis < shape_.size() && x.numel() < shape_[axis]) {
      first_ = *first_ / shape_[axis] * x.numel();
    }
  }

  // It comes before the index, in each op that has both.
  void add(int64_t dim) { dim_ = dim; }

  void add(const c10::List<std::optional<at::Tensor>>& indices) {
    for (const std::optional<at::Tensor> index : indices) {
      if (index) {
        add(*index);
      }
      ++dim_;
    }
  }

  void add(const auto&) {}

  int64_t bytes() const { return std::max(first_.value_or(0), others_); }

 private:
  std::optional<int64_t> first_;
  at::IntArrayRef shape_;
  int64_t dim_ = 0, others_ = 0;
};

}  // namespace fastops
