// Chooses the inner loops of a dense reduction, and the sizes of its tiles and chunks.
#include "reduce/plan.h"

#include "reduce/transpose.h"

namespace fastops {
namespace {

bool reads_once(OpTraits op) {
  return !op.is_pointwise && !op.has_max;
}

void plan_contiguous(Plan& plan, OpTraits op, int64_t math_size, int64_t out_size) {
  const int64_t n = plan.layout.n, width = kVectorBytes / math_size;
  const int64_t max_short_row = op.has_max ? 80 : op.is_pointwise ? 48 : 128;
  const bool is_short = !op.is_rare && n <= std::min(kUnroll * width, max_short_row);
  plan.loops = is_short ? Loops::kShort : Loops::kContiguous;
  plan.chunk = kContiguousChunkBytes / math_size;
  // Rows go several at a time if they fit, to overlap their latencies and share one logarithm.
  plan.tile_rows =
      std::clamp<int64_t>((reads_once(op) ? 4 * plan.chunk : plan.chunk / 2) / n, 1, width);
  plan.non_temporal &= n * out_size >= kMinNonTemporalBytes;
  // Non-temporal stores must come in whole cache lines.
  plan.overlaps = op.is_pointwise && !op.is_rare && !is_short && n <= plan.chunk &&
                  (!plan.non_temporal || n * out_size % kCacheLine == 0);
}

void plan_strided(Plan& plan, OpTraits op, int64_t math_size, int64_t in_size, int64_t out_size) {
  const auto [outer, n, inner, x, y, out] = plan.layout;
  plan.loops = Loops::kStrided;
  plan.non_temporal &= inner * out_size >= kMinNonTemporalBytes;
  // Zen 4 gains at any size. Zen 3, which lacks AVX-512, loses up to half on what is in L3.
  plan.prefetches_strided = kVectorBytes == kCacheLine || outer * n * inner * in_size > 32 << 20;
  if (reads_once(op) && x.axis == inner && n >= kStridedChunk) {
    plan.joined = std::max<int64_t>(std::bit_floor<uint64_t>(kMaxTileRows / inner), 1);
  }
  plan.chunk = plan.joined > 1 ? plan.joined * kStridedChunk / 4 : kStridedChunk;

  // As wide as the hardware prefetcher likes, while a chunk that is read twice still fits in L2.
  const int64_t fitting = 256 * 1024 / math_size / std::clamp<int64_t>(n, 1, kStridedChunk);
  int64_t widest = reads_once(op) ? kMaxTileRows : std::min(fitting / 32 * 32, kMaxTileRows);
  // Narrow tiles read memory more slowly, so they pay only if half the threads would idle.
  const int64_t tasks = outer * ceil_div(inner, widest) * ceil_div(n, kStridedChunk);
  if (plan.joined == 1 && 2 * tasks <= get_num_threads()) {
    widest = std::clamp<int64_t>(ceil_div(outer * inner, get_num_threads()), 64, widest);
  }
  // Tiles of equal width, so that threads get equal shares.
  plan.tile_rows = ceil_div(inner, 32 * ceil_div(inner, widest)) * 32;
}

}  // namespace

Plan::Plan(OpTraits op, const Layout& folded, const Operands& operands)
    : source(folded), layout(folded), is_pointwise(op.is_pointwise) {
  const int64_t in_size = operands.x.element_size(), out_size = operands.out.element_size();
  const int64_t math_size = std::max<int64_t>(in_size, sizeof(float));
  is_tiny = layout.n <= max_tiny_row(op.is_pointwise);
  transposes = is_tiny && layout.has_contiguous_rows();
  const bool is_in_place = operands.x.const_data_ptr() == operands.out.const_data_ptr();
  non_temporal = op.is_pointwise && !transposes && !is_in_place && exceeds_cache(operands.out);
  if (transposes) {
    constexpr Strides kColumns{.outer = 0, .axis = kTransposedRows, .inner = 1};
    layout = {1, source.n, kTransposedRows, kColumns, kColumns, kColumns};
    loops = Loops::kStrided;
    tile_rows = kTransposedRows;
    chunk = kStridedChunk;
  } else if (layout.has_contiguous_rows()) {
    plan_contiguous(*this, op, math_size, out_size);
  } else {
    plan_strided(*this, op, math_size, in_size, out_size);
  }
  tile_rows = std::min(tile_rows, source.inner);
}

}  // namespace fastops
