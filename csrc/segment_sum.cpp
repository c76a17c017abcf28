// Sums the slices of each group into one slice of the result. Threads own the slices that they
// write, and the order of the additions depends on the shapes alone.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "indices.h"
#include "segments.h"

namespace fastops {
namespace {

using torch::stable::parallel_for;

// The input as `(outer, n, inner)`, contiguous along `inner`.
struct Slices {
  int64_t outer = 1, inner = 1;
  int64_t outer_stride = 0, stride = 0;
};

std::optional<Slices> try_slice(const Tensor& x, int64_t dim) {
  const auto sizes = x.sizes(), strides = x.strides();
  Slices slices{.stride = strides[dim]};
  for (int64_t axis = std::ssize(sizes) - 1; axis >= 0; --axis) {
    if (axis == dim || sizes[axis] == 1) {
      continue;
    }
    if (axis < dim && slices.outer == 1) {
      slices.outer_stride = strides[axis];
    }
    int64_t& size = axis < dim ? slices.outer : slices.inner;
    if (x.numel() && strides[axis] != size * (axis < dim ? slices.outer_stride : 1)) {
      return std::nullopt;
    }
    size *= sizes[axis];
  }
  return slices;
}

template <class In, class Out>
class SegmentSum {
 public:
  using T = Math<In>;

  SegmentSum(const Tensor& x, Slices slices, const Tensor& starts, Terms<T> terms, bool mean,
             const std::optional<Tensor>& base, const Tensor& out)
      : x_(static_cast<const In*>(x.const_data_ptr())),
        slices_(slices),
        starts_(static_cast<const int64_t*>(starts.const_data_ptr())),
        rows_(starts.numel() - 1),
        terms_(terms),
        mean_(mean),
        base_(base ? static_cast<const Out*>(base->const_data_ptr()) : nullptr),
        out_(static_cast<Out*>(out.mutable_data_ptr())),
        around_cache_(outgrows_cache(out)),
        tiles_(ceil_div(slices.inner, kMaxColumns)),
        chunk_(std::max<int64_t>(1024, ceil_div(terms.count, 256))) {}

  // A row of more than `chunk_` terms is hot. It is cut at the multiples of `chunk_`, its anchors,
  // and any thread may sum a piece. The first piece takes the terms before its anchor too.
  void run() const {
    const int64_t anchors = ceil_div(terms_.count, chunk_);
    std::vector<int64_t> hot_rows;
    for (int64_t anchor = 0; anchor < anchors; ++anchor) {
      const int64_t row = std::upper_bound(starts_, starts_ + rows_, anchor * chunk_) - starts_ - 1;
      if (length(row) > chunk_ && anchor == first_anchor(row)) {
        hot_rows.push_back(row);
      }
    }
    const int64_t slabs = slices_.outer * tiles_;
    const int64_t width = std::min(slices_.inner, kMaxColumns);
    const int64_t padded = ceil_div(width, kWidth<T>) * kWidth<T>;
    const std::unique_ptr<double[]> pieces(
        new double[hot_rows.empty() ? 0 : slabs * anchors * padded]);
    const auto piece = [&](int64_t slab, int64_t anchor) {
      return &pieces[(slab * anchors + anchor) * padded];
    };

    // Threads get equal shares of rows plus terms.
    const int64_t cost = rows_ + terms_.count;
    parallel_for(0, slabs * cost, ceil_div(kElementsPerThread, padded), [&](int64_t a, int64_t b) {
      Writer<Out> writer(out_, base_, around_cache_);
      for (int64_t slab = a / cost; slab * cost < b; ++slab) {
        sum_share(slab, a - slab * cost, b - slab * cost, writer, piece);
      }
    });

    const int64_t grain = ceil_div(kElementsPerThread, padded * std::max<int64_t>(anchors, 1));
    parallel_for(0, slabs * std::ssize(hot_rows), grain, [&](int64_t first, int64_t last) {
      Writer<Out> writer(out_, base_, false);
      for (int64_t task = first; task < last; ++task) {
        const int64_t slab = task % slabs, row = hot_rows[task / slabs];
        const Tile tile = tile_of(slab);
        double* totals = piece(slab, first_anchor(row));
        for (int64_t anchor = first_anchor(row) + 1; anchor < first_anchor(row + 1); ++anchor) {
          std::transform(totals, totals + tile.width, piece(slab, anchor), totals, std::plus{});
        }
        Summer<In>::round(totals, tile.width, divisor(row),
                          writer.claim(offset(tile, row), tile.width));
      }
    });
  }

  // For the last axis, where a slice is one element: transposes bands of `outer` into vectors.
  void run_transposed(int64_t n) const {
    const int64_t bands = ceil_div(slices_.outer, kLanes);
    const auto scratch = [](int64_t size) {
      return allocate({size, kLanes}, torch::headeronly::CppTypeToScalarType<T>());
    };
    const auto data = [](const Tensor& t) { return static_cast<T*>(t.mutable_data_ptr()); };
    const int64_t threads = torch::stable::get_num_threads();
    if (n + rows_ <= kLongAxis || bands >= 4 * threads || bands % threads == 0) {
      const int64_t grain = ceil_div(kElementsPerThread, kLanes * (n + rows_));
      return parallel_for(0, bands, grain, [&](int64_t first, int64_t last) {
        const Tensor across = scratch(n), staged = scratch(kStagedStride);
        Writer<Out> writer(out_, base_, around_cache_);
        for (int64_t band = first; band < last; ++band) {
          transpose_band(band, 0, n, data(across));
          sum_band(band, 0, rows_, data(across), data(staged), writer);
        }
      });
    }
    // A few long bands are shared, one at a time.
    const Tensor across = scratch(n);
    for (int64_t band = 0; band < bands; ++band) {
      parallel_for(0, n, kElementsPerThread / kLanes, [&](int64_t first, int64_t last) {
        transpose_band(band, first, last, data(across));
      });
      parallel_for(0, rows_ + terms_.count, kElementsPerThread / kLanes, [&](int64_t a, int64_t b) {
        const Tensor staged = scratch(kStagedStride);
        Writer<Out> writer(out_, base_, around_cache_);
        sum_band(band, rows_before(a), rows_before(b), data(across), data(staged), writer);
      });
    }
  }

 private:
  static constexpr int64_t W = kWidth<T>, kLanes = 32, kStagedRows = 512, kTransposedRun = 2048;
  static constexpr int64_t kLongAxis = 1 << 15;
  static constexpr int64_t kStagedStride = kStagedRows + W;  // spreads the lanes over L1's sets

  int64_t lanes_in(int64_t band) const { return std::min(kLanes, slices_.outer - band * kLanes); }

  void transpose_band(int64_t band, int64_t begin, int64_t end, T* across) const {
    const int64_t lanes = lanes_in(band);
    for (; begin < end; begin += kTransposedRun) {
      const int64_t stop = std::min(begin + kTransposedRun, end);
      if (lanes < kLanes) {
        std::fill(across + begin * kLanes, across + stop * kLanes, 0);
      }
      for (int64_t lane = 0; lane < lanes; lane += W) {
        const In* x = x_ + (band * kLanes + lane) * slices_.outer_stride;
        for (int64_t i = begin; i < stop; i += W) {
          transpose(x + i, slices_.outer_stride, across + i * kLanes + lane, kLanes,
                    std::min(W, lanes - lane), std::min(W, stop - i));
        }
      }
    }
  }

  void sum_band(int64_t band, int64_t begin, int64_t end, const T* across, T* staged,
                const Writer<Out>& writer) const {
    Terms<T> terms = terms_;
    terms.head_width = kLanes;
    const Summer<T> summer(terms, across, kLanes, 0, kLanes);
    for (int64_t row = begin; row < end; row += kStagedRows) {
      const int64_t count = std::min(kStagedRows, end - row);
      stage(summer, row, count, staged);
      for (int64_t lane = 0; lane < lanes_in(band); ++lane) {
        writer.write((band * kLanes + lane) * rows_ + row, staged + lane * kStagedStride, count);
      }
    }
  }

  // Sums `count` rows from `first`, and transposes them back.
  void stage(const Summer<T> summer, int64_t first, int64_t count, T* staged) const {
    alignas(kVectorBytes) T sums[(W + 1) * kLanes]{};
    for (int64_t done = 0; done < count; done += W) {
      for (int64_t i = 0; i < std::min(W, count - done); ++i) {
        const int64_t row = first + done + i;
        summer.template sum<kLanes>(starts_[row], starts_[row + 1], divisor(row),
                                    sums + i * kLanes);
      }
      for (int64_t lane = 0; lane < kLanes; lane += W) {
        transpose(sums + lane, kLanes, staged + lane * kStagedStride + done, kStagedStride, W, W);
      }
    }
  }

  struct Tile {
    int64_t outer, first, width;
  };

  Tile tile_of(int64_t slab) const {
    const int64_t first = slab % tiles_ * kMaxColumns;
    return {slab / tiles_, first, std::min(kMaxColumns, slices_.inner - first)};
  }

  int64_t length(int64_t row) const { return starts_[row + 1] - starts_[row]; }
  int64_t divisor(int64_t row) const { return mean_ ? length(row) : 1; }
  int64_t first_anchor(int64_t row) const { return ceil_div(starts_[row], chunk_); }

  // How many rows end within `cost`, where each row and each term costs one.
  int64_t rows_before(int64_t cost) const {
    const auto is_before = [&](const int64_t& end) { return end + (&end - starts_) <= cost; };
    return std::partition_point(starts_ + 1, starts_ + rows_ + 1, is_before) - starts_ - 1;
  }

  int64_t offset(const Tile& tile, int64_t row) const {
    return (tile.outer * rows_ + row) * slices_.inner + tile.first;
  }

  // The rows and pieces whose first term or anchor, plus their row, lies in [low, high).
  template <class Piece>
  void sum_share(int64_t slab, int64_t low, int64_t high, Writer<Out>& writer, Piece piece) const {
    const Tile tile = tile_of(slab);
    const Summer<In> summer(terms_, x_ + tile.outer * slices_.outer_stride, slices_.stride,
                            tile.first, tile.width);
    for (int64_t row = rows_before(low); row < rows_ && starts_[row] + row < high; ++row) {
      const int64_t begin = starts_[row], end = starts_[row + 1];
      if (begin == end && tiles_ == 1) {
        const int64_t first = row, stop = std::min(rows_, high - begin);
        while (row + 1 < stop && starts_[row + 2] == begin) {
          ++row;
        }
        writer.write_zeros(offset(tile, first), (row + 1 - first) * tile.width);
        continue;
      }
      if (end - begin <= chunk_) {
        if (begin + row >= low) {
          summer.sum(begin, end, divisor(row), writer.claim(offset(tile, row), tile.width));
        }
        continue;
      }
      alignas(kVectorBytes) T buffer[kMaxColumns + kWidth<T>];
      for (int64_t anchor = first_anchor(row); anchor < first_anchor(row + 1); ++anchor) {
        const int64_t at = anchor * chunk_;
        if (at + row >= low && at + row < high) {
          summer.sum_many(anchor == first_anchor(row) ? begin : at, std::min(at + chunk_, end),
                          buffer, piece(slab, anchor));
        }
      }
    }
  }

  const In* x_;
  Slices slices_;
  const int64_t* starts_;
  int64_t rows_;
  Terms<T> terms_;
  bool mean_;
  const Out* base_;
  Out* out_;
  bool around_cache_;
  int64_t tiles_;  // of columns. A slab is one tile at one outer index.
  int64_t chunk_;
};

// `source[order]`, checked.
Tensor sorted_sources(const Indices& sources, const int64_t* order, int64_t count) {
  Tensor sorted = allocate({count}, ScalarType::Long);
  auto* rows = static_cast<int64_t*>(sorted.mutable_data_ptr());
  std::atomic<bool> has_bad_index = false;
  parallel_for(0, count, kElementsPerThread, [&, rows, order](int64_t first, int64_t last) {
    const Indices local = sources;
    for (int64_t k = first; k < last; ++k) {
      if ((rows[k] = local[order[k]]) < 0) {
        has_bad_index = true;
      }
    }
  });
  if (has_bad_index) {
    sources.check();
  }
  return sorted;
}

// `weight[order]`, as T.
template <class T>
Tensor sorted_weights(const Tensor& weight, const int64_t* order, int64_t count) {
  const int64_t heads = weight.size(1), stride = weight.stride(0), head_stride = weight.stride(1);
  Tensor sorted = allocate({count, heads}, torch::headeronly::CppTypeToScalarType<T>());
  T* to = static_cast<T*>(sorted.mutable_data_ptr());
  dispatch<Casts{}>(weight.scalar_type(), weight.scalar_type(), [&]<class S>(S, S) {
    const S* from = static_cast<const S*>(weight.const_data_ptr());
    parallel_for(0, count, kElementsPerThread, [=](int64_t first, int64_t last) {
      for (int64_t k = first; k < last; ++k) {
        for (int64_t head = 0; head < heads; ++head) {
          to[k * heads + head] = static_cast<Math<S>>(from[order[k] * stride + head * head_stride]);
        }
      }
    });
  });
  return sorted;
}

Tensor segment_sum(Tensor x, int64_t dim, Tensor starts, Tensor order, ScalarType dtype,
                   std::optional<Tensor> source, bool wraps, std::optional<Tensor> weight,
                   bool mean, std::optional<Tensor> base) {
  STD_TORCH_CHECK(dim >= 0 && dim < x.dim(), "fastops: bad dim ", dim);
  check_grouping(starts, order);
  const int64_t n = x.size(dim), rows = starts.numel() - 1;
  STD_TORCH_CHECK(order.numel() == (source ? source->numel() : n) &&
                      (!weight || (weight->dim() == 2 && weight->size(0) == order.numel())),
                  "fastops: the groups do not match the input");
  const auto* positions = static_cast<const int64_t*>(order.const_data_ptr());
  const int64_t count = static_cast<const int64_t*>(starts.const_data_ptr())[rows];
  const Tensor sources =
      source ? sorted_sources(Indices(*source, n, wraps), positions, count) : order;

  std::vector<int64_t> sizes = x.sizes().vec();
  sizes[dim] = rows;
  Tensor out = allocate(sizes, dtype);
  if (out.numel() == 0) {
    return out;
  }
  if (base) {
    STD_TORCH_CHECK(base->sizes().equals(out.sizes()) && base->scalar_type() == dtype,
                    "fastops: the base does not match the result");
    base = as_contiguous(*base);
  }
  if (!try_slice(x, dim)) {
    x = as_contiguous(x);
  }
  const Slices slices = try_slice(x, dim).value();
  const int64_t heads = weight ? weight->size(1) : 1;
  STD_TORCH_CHECK(heads > 0 && slices.inner % heads == 0, "fastops: a slice of ", slices.inner,
                  " elements cannot have ", heads, " heads");

  const auto run = [&]<class In, class Out>(In, Out) {
    using T = Math<In>;
    const Tensor weights = weight ? sorted_weights<T>(*weight, positions, count) : order;
    const Terms<T> terms{count, static_cast<const int64_t*>(sources.const_data_ptr()),
                         weight ? static_cast<const T*>(weights.const_data_ptr()) : nullptr, heads,
                         slices.inner / heads};
    const SegmentSum<In, Out> sum(x, slices, starts, terms, mean, base, out);
    const bool transposes = slices.inner == 1 && slices.stride == 1 && slices.outer >= 4;
    transposes ? sum.run_transposed(n) : sum.run();
  };
  dispatch<Casts{.widens = true, .narrows = true}>(x.scalar_type(), dtype, run);
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fastops, CPU, m) {
  m.impl("_segment_sum", TORCH_BOX(&segment_sum));
}

}  // namespace fastops
