// What the inner loops of a reduction share. A walker takes a group of lanes through an op:
//
//   stretch()                             the most elements of a lane in one `summarise`
//   lanes_per_group()
//   summarise(group, begin, end, summary) fills in peaks and totals
//   write(group, begin, end, summary)     reads peaks and factors
//   kCanOverlap                           whether it has `overlaps` and `summarise_and_write`
//   kCanShortcut                          whether it has `summarise_briefly`
//   kCanSplit                             whether a lane may be longer than a stretch
#pragma once

#include "operands.h"
#include "simd.h"

namespace fastops {

// Neighbouring lanes that one thread takes together. The pointers are to the first lane.
template <class In, class Out>
struct Group {
  const In* x;
  const In* y;
  Out* out;
  int64_t lanes;
};

template <class T, int Lanes>
struct LaneSummary {
  alignas(kVectorBytes) T peaks[Lanes];
  alignas(kVectorBytes) double totals[Lanes];
  alignas(kVectorBytes) T factors[Lanes];
};

// Summing this many vectors in float before adding them to a double costs little time or accuracy.
inline constexpr int kUnroll = 8;

// An axis of at most this many elements is summed without a running total in memory.
template <class Op>
inline constexpr int64_t kBriefAxis = Op::kReduces ? 8 : 4;

// In bytes. The partial lines at the ends of a run go through the cache.
inline constexpr size_t kShortestRunAroundCache = 1024;

}  // namespace fastops
