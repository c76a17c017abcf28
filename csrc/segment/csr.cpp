// Sorts the positions of an index vector by the row that they name, with a stable counting sort.
#include "segment/csr.h"

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <numeric>
#include <tuple>

#include "tensor/indices.h"

namespace fastops {
namespace {

constexpr int64_t kAhead = 32;  // how many positions early a place in `perm` is prefetched

std::tuple<Tensor, Tensor> index_to_csr(Tensor index, int64_t rows, bool wraps,
                                        std::optional<int64_t> skip) {
  STD_TORCH_CHECK(rows >= 0, "fastops: bad number of rows ", rows);
  const Indices indices(index, rows, wraps, skip);
  const int64_t n = indices.size();
  // Skipped positions go to one more row, at the end.
  const int64_t buckets = rows + 1;
  const Tensor rowptr_tensor = allocate({buckets}, ScalarType::Long);
  const Tensor perm_tensor = allocate({n}, ScalarType::Long);
  auto* rowptr = mutable_data<int64_t>(rowptr_tensor);
  auto* perm = mutable_data<int64_t>(perm_tensor);

  // Each block of positions has counts of its own, which must not outweigh the positions.
  const int64_t blocks =
      std::clamp<int64_t>(n / std::max(kGrainSize, buckets), 1, get_num_threads());
  const Tensor counts_tensor = allocate({blocks, buckets}, ScalarType::Long);
  auto* counts = mutable_data<int64_t>(counts_tensor);
  const int64_t* plain = skip ? nullptr : as_plain_indices(index, rows);
  const auto each_block = [&](auto visit) {
    parallel_for(0, blocks, 1, [&](int64_t first, int64_t last) {
      for (int64_t block = first; block < last; ++block) {
        const int64_t begin = n * block / blocks, end = n * (block + 1) / blocks;
        int64_t* own = counts + block * buckets;
        plain ? visit(plain, own, begin, end) : visit(indices, own, begin, end);
      }
    });
  };

  std::atomic<bool> has_bad_index = false;
  each_block([&](const auto keys, int64_t* count, int64_t begin, int64_t end) {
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
  const int64_t grain = 4 * kGrainSize / blocks;
  parallel_for(0, buckets, grain, [=](int64_t first, int64_t last) {
    std::fill(rowptr + first, rowptr + last, 0);
    for (int64_t block = 0; block < blocks; ++block) {
      for (int64_t row = first; row < last; ++row) {
        rowptr[row] += std::exchange(counts[block * buckets + row], rowptr[row]);
      }
    }
  });
  std::exclusive_scan(rowptr, rowptr + buckets, rowptr, int64_t{0});

  each_block([=](const auto keys, int64_t* next, int64_t begin, int64_t end) {
    std::transform(next, next + buckets, rowptr, next, std::plus{});
    for (int64_t position = begin; position < end; ++position) {
      __builtin_prefetch(perm + next[keys[std::min(position + kAhead, end - 1)]], 1);
      perm[next[keys[position]]++] = position;
    }
  });
  return {rowptr_tensor, perm_tensor};
}

// Whether `is_bad(i)` for any i below `count`. A count is vectorised, and a search is not.
template <class IsBad>
bool any_below(int64_t count, IsBad is_bad) {
  std::atomic<bool> found = false;
  parallel_for(0, count, 4 * kGrainSize, [&](int64_t first, int64_t last) {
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

const int64_t* as_plain_indices(const Tensor& index, int64_t rows) {
  if (index.scalar_type() != ScalarType::Long || !index.is_contiguous()) {
    return nullptr;
  }
  const auto* own = data<int64_t>(index);
  const auto is_bad = [=](int64_t k) { return (own[k] < 0) | (own[k] >= rows); };
  return any_below(index.numel(), is_bad) ? nullptr : own;
}

void check_csr(const Tensor& rowptr_tensor, const std::optional<Tensor>& perm_tensor, int64_t n) {
  for (const Tensor* tensor : {&rowptr_tensor, perm_tensor ? &*perm_tensor : &rowptr_tensor}) {
    STD_TORCH_CHECK(
        tensor->scalar_type() == ScalarType::Long && tensor->dim() == 1 && tensor->is_contiguous(),
        "fastops: rowptr and perm must be contiguous vectors of int64");
  }
  const auto* rowptr = data<int64_t>(rowptr_tensor);
  const int64_t rows = rowptr_tensor.numel() - 1;
  STD_TORCH_CHECK(rows >= 0 && rowptr[0] == 0 && rowptr[rows] <= n &&
                      !any_below(rows, [=](int64_t row) { return rowptr[row] > rowptr[row + 1]; }),
                  "fastops: rowptr must rise from 0 to at most ", n);
  STD_TORCH_CHECK(!perm_tensor || n == 0 || as_plain_indices(*perm_tensor, n),
                  "fastops: perm must hold positions below ", n);
}

STABLE_TORCH_LIBRARY_IMPL(fastops, CPU, m) {
  m.impl("_index_to_csr", TORCH_BOX(&index_to_csr));
}

}  // namespace fastops
