// Cuts a batch of matmuls into cells for the threads: along the rows, the columns and the depth.
//
// No cut changes a bit of the result, so this one may follow the number of threads. Each cell packs
// its own operands, which costs little more than reading what another core has packed, and needs no
// barrier. So the cells are as large and as square as still keeps every thread busy.
#pragma once

#include <array>

#include "core/kernel.h"

namespace ortdata {

// The shape, and what the kernel that runs each cell costs.
struct GridCosts {
  Int batch, m, n, k;
  // The depth can be cut between so many blocks.
  Int blocks;
  Int lanes;
  // The cycles for a vector of multiplications, and for fetching and packing a vector of b.
  double multiply = 0, read_b = 0;
  // Whether b is a weight whose rows the threads have just updated, each its own.
  bool prefers_depth = false;
};

// A part of one matmul of the batch.
struct Cell {
  Int index;
  Range rows, columns, blocks;
};

class Grid {
 public:
  Grid(const GridCosts& costs, const Arguments& arguments);

  bool cuts_depth() const { return parts_[kDepth] > 1; }

  // Calls `visit(cell, thread)` with each.
  template <class Visit>
  void parallel(const Context& context, Visit visit) const {
    context.parallel(schedule, [&](Tiles tiles) {
      for (Int tile = tiles.first; tile < tiles.last; ++tile) visit(cell(tile), tiles.thread);
    });
  }

  Schedule schedule;

 private:
  enum Axis { kRows, kColumns, kDepth };
  using Parts = std::array<Int, 3>;

  Cell cell(Int tile) const;
  double time_of(const Parts& parts, Int threads) const;

  GridCosts costs_;
  // An axis is cut at multiples of its unit, of which it has a count.
  Parts units_, counts_, parts_{1, 1, 1};
};

}  // namespace ortdata
