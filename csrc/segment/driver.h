// The segment driver: it reduces the messages of each segment into one row of the result. Threads
// own the rows that they write, and the order of the entries depends on the shapes alone.
#pragma once

#include <memory>
#include <vector>

#include "segment/messages.h"
#include "segment/writer.h"

namespace fastops {

struct Segments {
  const int64_t* rowptr;
  int64_t rows;
  bool takes_mean;

  int64_t length(int64_t row) const { return rowptr[row + 1] - rowptr[row]; }
  int64_t divisor(int64_t row) const { return takes_mean ? length(row) : 1; }

  // How many rows end within `cost`, where each row and each entry costs one.
  int64_t rows_before(int64_t cost) const {
    const auto is_before = [&](const int64_t& end) { return end + (&end - rowptr) <= cost; };
    return std::partition_point(rowptr + 1, rowptr + rows + 1, is_before) - rowptr - 1;
  }
};

// A row of more than `chunk_` entries is split at the multiples of `chunk_`, and any thread may
// reduce a chunk. Its first chunk also takes the entries before the first multiple.
template <class Reducer, class Source, class Out>
class SegmentDriver {
  using T = OpMath<Out>;
  using Rows = RowReducer<Reducer, Source>;
  static constexpr int64_t kColumns = Source::kColumns;

 public:
  SegmentDriver(Reducer reducer, const Messages& messages, Segments segments, Destination<Out> to)
      : reducer_(reducer),
        messages_(messages),
        segments_(segments),
        to_(to),
        tiles_per_outer_(ceil_div(messages.inner, kColumns)),
        tiles_(messages.outer * tiles_per_outer_),
        padded_width_(ceil_div(std::min(messages.inner, kColumns), kWidth<T>) * kWidth<T>),
        chunk_(std::max<int64_t>(1024, ceil_div(messages.count, 256))),
        chunks_(ceil_div(messages.count, chunk_)),
        split_rows_(find_split_rows()),
        sum_(new double[split_rows_.empty() ? 0 : tiles_ * chunks_ * padded_width_]),
        max_(new T[split_rows_.empty() ? 0 : tiles_ * chunks_ * max_width()]) {}

  void run() const {
    // Threads get equal shares of rows plus entries.
    const int64_t cost = segments_.rows + messages_.count;
    parallel_for(0, tiles_ * cost, ceil_div(kGrainSize, padded_width_), [&](int64_t a, int64_t b) {
      Writer<Out> writer(to_);
      for (int64_t tile = a / cost; tile * cost < b; ++tile) {
        reduce_share(tile_at(tile), a - tile * cost, b - tile * cost, writer);
      }
    });

    const int64_t grain = ceil_div(kGrainSize, padded_width_ * std::max<int64_t>(chunks_, 1));
    parallel_for(0, tiles_ * std::ssize(split_rows_), grain, [&](int64_t first, int64_t last) {
      Writer<Out> writer({to_.out, to_.base, to_.zero, false});
      for (int64_t task = first; task < last; ++task) {
        merge_chunks(tile_at(task % tiles_), split_rows_[task / tiles_], writer);
      }
    });
  }

 private:
  // Some columns, at one outer index.
  struct ColumnTile {
    int64_t index, outer, first, width;
  };

  ColumnTile tile_at(int64_t index) const {
    const int64_t first = index % tiles_per_outer_ * kColumns;
    return {index, index / tiles_per_outer_, first, std::min(kColumns, messages_.inner - first)};
  }

  int64_t offset(const ColumnTile& tile, int64_t row) const {
    return (tile.outer * segments_.rows + row) * messages_.inner + tile.first;
  }

  int64_t first_chunk(int64_t row) const { return ceil_div(segments_.rowptr[row], chunk_); }

  int64_t max_width() const { return Reducer::kHasMax ? padded_width_ : 0; }

  std::pair<T*, double*> state(const ColumnTile& tile, int64_t chunk) const {
    const int64_t at = tile.index * chunks_ + chunk;
    return {max_.get() + at * max_width(), sum_.get() + at * padded_width_};
  }

  std::vector<int64_t> find_split_rows() const {
    std::vector<int64_t> found;
    const int64_t* rowptr = segments_.rowptr;
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const int64_t row =
          std::upper_bound(rowptr, rowptr + segments_.rows, chunk * chunk_) - rowptr - 1;
      if (segments_.length(row) > chunk_ && chunk == first_chunk(row)) {
        found.push_back(row);
      }
    }
    return found;
  }

  // The rows and chunks whose first entry, plus their row, lies in [low, high).
  void reduce_share(const ColumnTile tile, int64_t low, int64_t high, Writer<Out>& writer) const {
    Source source(messages_, tile.outer, tile.first, tile.width);
    const Rows rows(reducer_, source, tile.width);
    const Segments s = segments_;
    for (int64_t row = s.rows_before(low); row < s.rows && s.rowptr[row] + row < high; ++row) {
      const int64_t begin = s.rowptr[row], end = s.rowptr[row + 1];
      if (std::is_same_v<Reducer, Sum<T>> && begin == end && tiles_per_outer_ == 1) {
        const int64_t first = row, stop = std::min(s.rows, high - begin);
        while (row + 1 < stop && s.rowptr[row + 2] == begin) {
          ++row;
        }
        writer.write_empty_sums(offset(tile, first), (row + 1 - first) * tile.width);
      } else if (end - begin <= chunk_) {
        if (begin + row >= low) {
          rows.reduce(begin, end, s.divisor(row), writer.claim(offset(tile, row), tile.width));
        }
      } else {
        alignas(kVectorBytes) T buffer[kColumns];
        for (int64_t chunk = first_chunk(row); chunk < first_chunk(row + 1); ++chunk) {
          if (const int64_t at = chunk * chunk_; at + row >= low && at + row < high) {
            const auto [max, sum] = state(tile, chunk);
            rows.update(chunk == first_chunk(row) ? begin : at, std::min(at + chunk_, end), buffer,
                        max, sum);
          }
        }
      }
    }
  }

  void merge_chunks(const ColumnTile& tile, int64_t row, Writer<Out>& writer) const {
    const auto [max, sum] = state(tile, first_chunk(row));
    for (int64_t chunk = first_chunk(row) + 1; chunk < first_chunk(row + 1); ++chunk) {
      const auto [other_max, other_sum] = state(tile, chunk);
      merge(reducer_, max, sum, other_max, other_sum, tile.width);
    }
    Rows::finalize(reducer_, max, sum, tile.width, segments_.divisor(row),
                   writer.claim(offset(tile, row), tile.width));
  }

  Reducer reducer_;
  const Messages& messages_;
  Segments segments_;
  Destination<Out> to_;
  int64_t tiles_per_outer_, tiles_, padded_width_;
  int64_t chunk_, chunks_;
  std::vector<int64_t> split_rows_;
  std::unique_ptr<double[]> sum_;  // the states of the chunks
  std::unique_ptr<T[]> max_;
};

template <class Source, class Reducer, class Out>
void reduce_segments(Reducer reducer, const Messages& messages, Segments segments,
                     Destination<Out> to) {
  SegmentDriver<Reducer, Source, Out>(reducer, messages, segments, to).run();
}

}  // namespace fastops
