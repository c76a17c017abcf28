// How a dense reduction is cut up. A thread takes a tile of neighbouring rows at a time, and
// reduces them a chunk of the axis at a time. The chunks depend on the shape alone and are merged
// in order, so the number of threads changes no bit.
#pragma once

#include "simd/memory.h"
#include "tensor/layout.h"

namespace fastops {

// Summing this many vectors in float before adding them to a double costs little time or accuracy.
inline constexpr int kUnroll = 8;

inline constexpr int64_t kMaxTileRows = 1024;

// A chunk of a contiguous row stays in L1 between the pass for its max and the pass for its sum.
inline constexpr int64_t kContiguousChunkBytes = 16384;
inline constexpr int64_t kStridedChunk = 256;

// A row of at most this many elements is reduced and finalized in registers.
constexpr int64_t max_tiny_row(bool is_pointwise) {
  return is_pointwise ? 4 : 8;
}

// What the plan needs to know of an op.
struct OpTraits {
  bool has_max;
  bool is_rare;
  bool is_pointwise;  // the result has the shape of the input
};

// The header with the inner loops.
enum class Loops { kContiguous, kShort, kStrided };

struct Plan {
  Plan(OpTraits op, const Layout& layout, const Operands& operands);

  Layout source;  // of the operands
  Layout layout;  // as the inner loops see it, which differs if the driver `transposes`
  Loops loops;
  bool is_pointwise;
  bool is_tiny = false;
  bool transposes = false;
  bool overlaps = false;  // one tile is written while the next is reduced
  bool non_temporal = false;
  bool prefetches_strided = false;
  int64_t tile_rows;
  int64_t chunk;
  // This many narrow steps of the axis are read as one wide step, which fills the vectors.
  int64_t joined = 1;
};

template <class T>
struct Tile {
  const void* x;  // these point to the first row
  const void* y;
  void* out;
  const T* per_row;
  T* results;  // one for each row
  int64_t first_row;
  int64_t rows;
};

// For the rows of one tile. The padding keeps the arrays in different sets of the cache.
template <class T>
struct RowStats {
  static constexpr int64_t kPadded = kMaxTileRows + 32;
  alignas(kVectorBytes) T max[kPadded];
  alignas(kVectorBytes) double sum[kPadded];
  alignas(kVectorBytes) T prepared[2][kPadded];  // what the op's `prepare` made of them
  alignas(kVectorBytes) T summands[kContiguousChunkBytes / sizeof(T)];
};

// In place of the result's type, for an op that is not pointwise.
struct NoOutput {};

template <class Out>
inline constexpr bool kIsPointwise = !std::is_same_v<Out, NoOutput>;

template <class In, class Out>
struct Row {
  const In* x;
  const In* y;
  Out* out;
};

template <class In, class Out, class T>
FASTOPS_INLINE Row<In, Out> row_of(const Tile<T>& tile, const Layout& layout, int64_t row = 0,
                                   int64_t begin = 0) {
  return {static_cast<const In*>(tile.x) + row * layout.x.inner + begin,
          static_cast<const In*>(tile.y) + row * layout.y.inner + begin,
          static_cast<Out*>(tile.out) + (kIsPointwise<Out> ? row * layout.out.inner + begin : 0)};
}

}  // namespace fastops
