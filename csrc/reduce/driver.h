// The dense driver: it shares the tiles of a plan among torch's threads, and takes each through a
// kernel. It knows the kernel only by this interface, so it is compiled once and not for every op.
#pragma once

#include "reduce/plan.h"

namespace fastops {

template <class T>
class Kernel {
 public:
  // Sets `stats` to the state of elements [begin, end) of each row.
  virtual void update(const Tile<T>&, int64_t begin, int64_t end, RowStats<T>& stats) const = 0;
  virtual void merge(RowStats<T>& stats, const T* max, const double* sum, int64_t rows) const = 0;
  // Fills `tile.results`, or prepares `stats` for `write`.
  virtual void finalize(const Tile<T>& tile, RowStats<T>& stats) const = 0;
  virtual void write(const Tile<T>&, int64_t begin, int64_t end, const RowStats<T>&) const = 0;

  // Two steps in one, for a plan that `is_tiny` and for one that `overlaps`.
  virtual void update_and_finalize(const Tile<T>&, RowStats<T>&) const = 0;
  virtual void update_and_write(const Tile<T>& next, RowStats<T>& next_stats, const Tile<T>& tile,
                                const RowStats<T>& stats) const = 0;

 protected:
  ~Kernel() = default;
};

template <class T>
void run_reduction(const Kernel<T>& kernel, const Plan& plan, const Operands& operands);

}  // namespace fastops
