// Finds the rows whose unscaled sum has overflowed or underflowed, so that only those are reduced
// again. The reducer gives `min_sum`, `underflows(x, y)` and the list `out_of_range`.
#pragma once

#include <algorithm>
#include <cmath>
#include <mutex>
#include <utility>
#include <vector>

#include "reduce/plan.h"
#include "simd/math.h"

namespace fastops {

struct RowList {
  std::mutex mutex;
  std::vector<int64_t> rows;  // in any order
};

// While a chunk is in cache, makes its sum finite in double unless an element is infinite. A row
// whose sum in double is infinite has then not overflowed.
template <class In, class T>
FASTOPS_NOINLINE void mark_overflows(const Layout& layout, const Tile<T>& tile, int64_t begin,
                                     int64_t end, double* sums) {
  constexpr double kBeyondFloat = 1e100;
  for (int64_t row = 0; row < tile.rows; ++row) {
    if (sums[row] == kInfinity<double>) [[unlikely]] {
      const In* x = row_of<In, NoOutput>(tile, layout, row).x;
      int64_t k = begin;
      while (k < end && !std::isinf(T(x[k * layout.x.axis]))) {
        ++k;
      }
      sums[row] = k < end ? sums[row] : kBeyondFloat;
    }
  }
}

// Whether any summand of rows [first, last) of the tile has lost digits to underflow.
template <class In, class Reducer, class T>
bool underflows(const Reducer reducer, const Layout& layout, const Tile<T>& tile, int64_t first,
                int64_t last) {
  const auto [x, y, out] = row_of<In, NoOutput>(tile, layout, first);
  const bool is_contiguous = layout.has_contiguous_rows();
  int64_t runs = is_contiguous ? last - first : layout.n;
  int64_t length = is_contiguous ? layout.n : last - first;
  const int64_t x_stride = is_contiguous ? layout.x.inner : layout.x.axis;
  const int64_t y_stride = is_contiguous ? layout.y.inner : layout.y.axis;
  if (x_stride == length && y_stride == length) {
    length *= std::exchange(runs, 1);
  }
  auto found = reducer.underflows(Vec<T>{}, Vec<T>{});
  for (int64_t run = 0; run < runs; ++run) {
    const In *xs = x + run * x_stride, *ys = y + run * y_stride;
    for_each_vector<T>(0, length, [&](int64_t i, auto span) FASTOPS_LAMBDA {
      found |= reducer.underflows(load(xs + i, span), load(ys + i, span));
    });
  }
  return any(found);
}

// `marked` holds the sums in double, if they went through `mark_overflows`.
template <class In, class Reducer, class T>
FASTOPS_NOINLINE void report_rows(const Reducer reducer, const Layout& layout, const Tile<T>& tile,
                                  const T* sums, const double* marked) {
  const auto is_small = [&](T sum) { return std::abs(sum) < reducer.min_sum; };
  int64_t first = 0, last = tile.rows;
  for (; first < last && !is_small(sums[first]); ++first) {
  }
  for (; first < last && !is_small(sums[last - 1]); --last) {
  }
  // Rows of zeros are common, and need no second try.
  const bool has_underflow = first < last && underflows<In>(reducer, layout, tile, first, last);
  std::unique_lock lock(reducer.out_of_range->mutex, std::defer_lock);
  for (int64_t row = 0; row < tile.rows; ++row) {
    const bool overflows = std::isinf(sums[row]) && !(marked && std::isinf(marked[row]));
    if (overflows || (has_underflow && is_small(sums[row]))) {
      if (!lock) {
        lock.lock();
      }
      reducer.out_of_range->rows.push_back(tile.first_row + row);
    }
  }
}

}  // namespace fastops
