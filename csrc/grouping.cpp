// Groups the positions of an index list by the row that they name: a stable counting sort.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <numeric>
#include <tuple>

#include "indices.h"

namespace fastops {
namespace {

std::tuple<Tensor, Tensor> group(Tensor index, int64_t rows, bool wraps,
                                 std::optional<int64_t> skip) {
  STD_TORCH_CHECK(rows >= 0, "fastops: bad number of rows ", rows);
  const Indices indices(index, rows, wraps, skip);
  const int64_t n = indices.size();
  // Skipped positions go to one more row, at the end.
  const int64_t buckets = rows + 1;
  const Tensor starts_tensor = allocate({buckets}, ScalarType::Long);
  const Tensor order_tensor = allocate({n}, ScalarType::Long);
  auto* starts = static_cast<int64_t*>(starts_tensor.mutable_data_ptr());
  auto* order = static_cast<int64_t*>(order_tensor.mutable_data_ptr());

  // Each block of positions has counts of its own, which must not outweigh the positions.
  const int64_t blocks = std::clamp<int64_t>(n / std::max(kElementsPerThread, buckets), 1,
                                             torch::stable::get_num_threads());
  const Tensor counts_tensor = allocate({blocks, buckets}, ScalarType::Long);
  auto* counts = static_cast<int64_t*>(counts_tensor.mutable_data_ptr());
  const auto each_block = [&](auto visit) {
    torch::stable::parallel_for(0, blocks, 1, [&](int64_t first, int64_t last) {
      for (int64_t block = first; block < last; ++block) {
        visit(indices, counts + block * buckets, n * block / blocks, n * (block + 1) / blocks);
      }
    });
  };

  std::atomic<bool> has_bad_index = false;
  each_block([&](const Indices keys, int64_t* count, int64_t begin, int64_t end) {
    std::fill_n(count, buckets, 0);
    for (int64_t position = begin; position < end; ++position) {
      const int64_t row = keys[position];
      if (row < 0) {
        has_bad_index = true;
        return;
      }
      ++count[row];
    }
  });
  if (has_bad_index) {
    indices.check();
  }

  // Each count becomes the number of the row's positions in earlier blocks.
  const int64_t grain = 4 * kElementsPerThread / blocks;
  torch::stable::parallel_for(0, buckets, grain, [=](int64_t first, int64_t last) {
    std::fill(starts + first, starts + last, 0);
    for (int64_t block = 0; block < blocks; ++block) {
      for (int64_t row = first; row < last; ++row) {
        starts[row] += std::exchange(counts[block * buckets + row], starts[row]);
      }
    }
  });
  std::exclusive_scan(starts, starts + buckets, starts, int64_t{0});

  each_block([=](const Indices keys, int64_t* next, int64_t begin, int64_t end) {
    std::transform(next, next + buckets, starts, next, std::plus{});
    for (int64_t position = begin; position < end; ++position) {
      order[next[keys[position]]++] = position;
    }
  });
  return {starts_tensor, order_tensor};
}

// Whether `is_bad(i)` for any i below `count`. A count is vectorised, and a search is not.
template <class IsBad>
bool any_below(int64_t count, IsBad is_bad) {
  std::atomic<bool> found = false;
  torch::stable::parallel_for(0, count, 4 * kElementsPerThread, [&](int64_t first, int64_t last) {
    int64_t bad = 0;
    for (int64_t i = first; i < last; ++i) {
      bad += is_bad(i);
    }
    if (bad) {
      found = true;
    }
  });
  return found;
}

}  // namespace

void check_grouping(const Tensor& starts_tensor, const Tensor& order_tensor) {
  for (const Tensor* tensor : {&starts_tensor, &order_tensor}) {
    STD_TORCH_CHECK(
        tensor->scalar_type() == ScalarType::Long && tensor->dim() == 1 && tensor->is_contiguous(),
        "fastops: the row starts and the order must be contiguous vectors of int64");
  }
  const auto* starts = static_cast<const int64_t*>(starts_tensor.const_data_ptr());
  const auto* order = static_cast<const int64_t*>(order_tensor.const_data_ptr());
  const int64_t rows = starts_tensor.numel() - 1, n = order_tensor.numel();
  STD_TORCH_CHECK(rows >= 0 && starts[0] == 0 && starts[rows] <= n &&
                      !any_below(rows, [=](int64_t row) { return starts[row] > starts[row + 1]; }),
                  "fastops: the row starts must rise from 0 to at most ", n);
  STD_TORCH_CHECK(!any_below(n, [=](int64_t k) { return (order[k] < 0) | (order[k] >= n); }),
                  "fastops: the order must hold positions below ", n);
}

STABLE_TORCH_LIBRARY_IMPL(fastops, CPU, m) {
  m.impl("_group", TORCH_BOX(&group));
}

}  // namespace fastops
