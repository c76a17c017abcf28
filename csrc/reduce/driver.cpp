// The three schedules of the dense driver: tiny rows, whole rows, and rows split among threads.
#include "reduce/driver.h"

#include <memory>
#include <vector>

#include "reduce/transpose.h"

namespace fastops {
namespace {

template <class T>
class Driver {
 public:
  Driver(const Kernel<T>& kernel, const Plan& plan, const Operands& operands)
      : kernel_(kernel),
        plan_(plan),
        layout_(plan.source),
        x_(data<std::byte>(operands.x)),
        y_(data<std::byte>(operands.y)),
        out_(mutable_data<std::byte>(operands.out)),
        per_row_(operands.per_row ? data<T>(*operands.per_row) : nullptr),
        in_size_(operands.x.element_size()),
        out_size_(operands.out.element_size()),
        out_dtype_(operands.out.scalar_type()),
        tiles_per_outer_(ceil_div(layout_.inner, plan.tile_rows)),
        tiles_(layout_.outer * tiles_per_outer_),
        chunks_(std::max<int64_t>(1, ceil_div(layout_.n, plan.chunk))) {}

  void run() const {
    const int64_t threads = get_num_threads();
    if (chunks_ > 1 && tiles_ < 4 * threads && tiles_ % threads != 0) {
      return run_split_rows();
    }
    in_parallel(tiles_, layout_.n, [&](int64_t first, int64_t last) {
      plan_.is_tiny ? run_tiny_rows(first, last) : run_whole_rows(first, last);
      store_fence();
    });
  }

 private:
  using Stats = RowStats<T>;

  // Results that are narrower than T wait in `stats` for `narrow_results`.
  FASTOPS_INLINE Tile<T> tile_at(int64_t index, Stats& stats) const {
    const int64_t outer = index / tiles_per_outer_;
    const int64_t inner = index % tiles_per_outer_ * plan_.tile_rows;
    const int64_t row = outer * layout_.inner + inner;
    const bool is_direct = !plan_.is_pointwise && out_size_ == sizeof(T);
    return {x_ + layout_.x.offset(outer, inner) * in_size_,
            y_ + layout_.y.offset(outer, inner) * in_size_,
            out_ + (plan_.is_pointwise ? layout_.out.offset(outer, inner) : row) * out_size_,
            per_row_ ? per_row_ + row : nullptr,
            is_direct ? reinterpret_cast<T*>(out_) + row : stats.prepared[1],
            row,
            std::min(plan_.tile_rows, layout_.inner - inner)};
  }

  int64_t begin(int64_t chunk) const { return std::min(chunk * plan_.chunk, layout_.n); }

  template <class Body>
  void in_parallel(int64_t count, int64_t length, const Body& body) const {
    const int64_t elements = std::max<int64_t>(1, plan_.tile_rows * length);
    parallel_for(0, count, ceil_div(kGrainSize, elements), body);
  }

  FASTOPS_INLINE void narrow_results(const Tile<T>& tile) const {
    if constexpr (std::is_same_v<T, float>) {
      const auto copy_to = [&, results = tile.results](auto* out) FASTOPS_LAMBDA {
        for_each_vector<T>(0, tile.rows, [&](int64_t i, auto span) FASTOPS_LAMBDA {
          store(out + i, load(results + i), span);
        });
      };
      if (out_dtype_ == ScalarType::Half) {
        copy_to(static_cast<Half*>(tile.out));
      } else if (out_dtype_ == ScalarType::BFloat16) {
        copy_to(static_cast<BFloat16*>(tile.out));
      }
    }
  }

  FASTOPS_INLINE void write_tile(const Tile<T>& tile, const Stats& stats) const {
    plan_.is_pointwise ? kernel_.write(tile, 0, layout_.n, stats) : narrow_results(tile);
  }

  void run_tiny_rows(int64_t first, int64_t last) const {
    Stats stats;
    alignas(kVectorBytes) T columns[3][max_tiny_row(false) * kTransposedRows];
    const bool has_y =
        y_ != x_ || layout_.y.inner != layout_.x.inner || layout_.y.outer != layout_.x.outer;
    for (int64_t index = first; index < last; ++index) {
      const Tile<T> source = tile_at(index, stats);
      Tile<T> tile = source;
      if (plan_.transposes) {
        transpose_tiny_rows<true>(source.x, columns[0], in_size_, tile.rows, layout_.n,
                                  layout_.x.inner);
        if (has_y) {
          transpose_tiny_rows<true>(source.y, columns[1], in_size_, tile.rows, layout_.n,
                                    layout_.y.inner);
        }
        tile.x = columns[0];
        tile.y = columns[has_y];
        tile.out = plan_.is_pointwise ? columns[2] : source.out;
      }
      kernel_.update_and_finalize(tile, stats);
      write_tile(tile, stats);
      if (tile.out != source.out) {
        transpose_tiny_rows<false>(tile.out, source.out, out_size_, tile.rows, layout_.n,
                                   layout_.out.inner);
      }
    }
  }

  void run_whole_rows(int64_t first, int64_t last) const {
    Stats both[2];
    Stats *stats = &both[0], *spare = &both[1];
    for (int64_t index = first; index < last; ++index) {
      Tile<T> tile = tile_at(index, *stats);
      kernel_.update(tile, 0, begin(1), *stats);
      for (int64_t chunk = 1; chunk < chunks_; ++chunk) {
        kernel_.update(tile, begin(chunk), begin(chunk + 1), *spare);
        kernel_.merge(*stats, spare->max, spare->sum, tile.rows);
      }
      kernel_.finalize(tile, *stats);
      for (; plan_.overlaps && index + 1 < last; ++index) {
        const Tile<T> next = tile_at(index + 1, *spare);
        if (next.rows != tile.rows) {
          break;
        }
        kernel_.update_and_write(next, *spare, tile, *stats);
        kernel_.finalize(next, *spare);
        std::swap(stats, spare);
        tile = next;
      }
      write_tile(tile, *stats);
    }
  }

  // For a few long rows. A task is one chunk of one tile.
  void run_split_rows() const {
    const int64_t tasks = tiles_ * chunks_, rows = plan_.tile_rows;
    std::vector<T> max(tasks * rows);
    std::vector<double> sum(tasks * rows);
    in_parallel(tasks, plan_.chunk, [&](int64_t first, int64_t last) {
      Stats stats;
      for (int64_t task = first; task < last; ++task) {
        const Tile<T> tile = tile_at(task / chunks_, stats);
        kernel_.update(tile, begin(task % chunks_), begin(task % chunks_ + 1), stats);
        std::copy_n(stats.max, tile.rows, &max[task * rows]);
        std::copy_n(stats.sum, tile.rows, &sum[task * rows]);
      }
    });

    const std::unique_ptr<Stats[]> merged(new Stats[tiles_]);
    in_parallel(tiles_, 16 * chunks_, [&](int64_t first, int64_t last) {
      for (int64_t index = first; index < last; ++index) {
        Stats& stats = merged[index];
        const Tile<T> tile = tile_at(index, stats);
        std::copy_n(&max[index * chunks_ * rows], tile.rows, stats.max);
        std::copy_n(&sum[index * chunks_ * rows], tile.rows, stats.sum);
        for (int64_t task = index * chunks_ + 1; task < (index + 1) * chunks_; ++task) {
          kernel_.merge(stats, &max[task * rows], &sum[task * rows], tile.rows);
        }
        kernel_.finalize(tile, stats);
        if (!plan_.is_pointwise) {
          narrow_results(tile);
        }
      }
    });

    in_parallel(plan_.is_pointwise ? tasks : 0, plan_.chunk, [&](int64_t first, int64_t last) {
      for (int64_t task = first; task < last; ++task) {
        Stats& stats = merged[task / chunks_];
        const int64_t chunk = task % chunks_;
        kernel_.write(tile_at(task / chunks_, stats), begin(chunk), begin(chunk + 1), stats);
      }
      store_fence();
    });
  }

  const Kernel<T>& kernel_;
  const Plan& plan_;
  Layout layout_;
  const std::byte *x_, *y_;
  std::byte* out_;
  const T* per_row_;
  int64_t in_size_, out_size_;
  ScalarType out_dtype_;
  int64_t tiles_per_outer_, tiles_, chunks_;
};

}  // namespace

template <class T>
void run_reduction(const Kernel<T>& kernel, const Plan& plan, const Operands& operands) {
  Driver<T>(kernel, plan, operands).run();
}

template void run_reduction(const Kernel<float>&, const Plan&, const Operands&);
template void run_reduction(const Kernel<double>&, const Plan&, const Operands&);

}  // namespace fastops
