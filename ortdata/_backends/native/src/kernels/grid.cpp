#include "kernels/grid.h"

#include <cmath>

#include "kernels/gemm.h"

namespace ortdata {
namespace {

// In cycles: for a vector of a, for one of a block's sums that another core adds up, for one of b
// that another core has written, for each cell, and for one more barrier.
constexpr double kReadA = 5, kPassSums = 8, kForeignB = 4, kCell = 500, kBarrier = 4000;
// Threads start late or run slowly, so the last of them ends about this share of a cell late for
// each doubling of their number.
constexpr double kStraggling = 0.04;
constexpr Int kMostCellsEach = 8, kMostSums = 1 << 22;

Int largest_prime_of(Int number) {
  for (Int divisor = 2; divisor * divisor <= number;) {
    number % divisor ? ++divisor : number /= divisor;
  }
  return number;
}

}  // namespace

Grid::Grid(const GridCosts& costs, const Arguments& arguments) : costs_(costs) {
  // A quantized b needs multiples of 16 columns.
  units_ = {kTileRows, std::max<Int>(16, 2 * costs.lanes), 1};
  const bool has_room = double(costs.blocks) * costs.m * costs.n <= kMostSums;
  counts_ = {ceil_div(costs.m, units_[kRows]), ceil_div(costs.n, units_[kColumns]),
             has_room ? std::max<Int>(costs.blocks, 1) : 1};
  const double work = time_of(parts_, 1);
  const Int threads =
      arguments.schedule(costs.batch * counts_[0] * counts_[1] * counts_[2], work).threads;
  // Each prime of the number of threads cuts the axis that it suits best, and then each further 2.
  double best = time_of(parts_, threads);
  Parts parts = parts_;
  for (Int left = threads, cells = costs.batch; threads > 1 && cells < kMostCellsEach * threads;) {
    const Int factor = std::max<Int>(largest_prime_of(left), 2);
    left = ceil_div(left, factor), cells *= factor;
    const Parts before = parts;
    double least = 1e300;
    for (const Axis axis : {kRows, kColumns, kDepth}) {
      Parts tried = before;
      tried[axis] = std::min(before[axis] * factor, counts_[axis]);
      if (tried == before) continue;
      if (const double time = time_of(tried, threads); time < least) least = time, parts = tried;
    }
    if (least < best) best = least, parts_ = parts;
  }
  schedule = arguments.schedule(costs.batch * parts_[0] * parts_[1] * parts_[2], work);
}

double Grid::time_of(const Parts& parts, Int threads) const {
  const auto longest = [&](Axis axis, Int length) {
    return std::min<double>(ceil_div(counts_[axis], parts[axis]) * units_[axis], length);
  };
  const bool is_cut = parts[kDepth] > 1;
  const double rows = longest(kRows, costs_.m), columns = longest(kColumns, costs_.n);
  const double blocks = longest(kDepth, counts_[kDepth]), k = costs_.k * blocks / counts_[kDepth];
  const double read_b =
      costs_.read_b + (costs_.prefers_depth && !is_cut && threads > 1) * kForeignB;
  const double vectors = rows * columns * (k * costs_.multiply + 2 + is_cut * blocks * kPassSums) +
                         k * (rows * kReadA + columns * read_b);
  const Int cells = costs_.batch * parts[0] * parts[1] * parts[2];
  const double rounds = ceil_div(cells, threads) + kStraggling * std::ilogb(double(threads));
  return rounds * (vectors / costs_.lanes + kCell) + is_cut * kBarrier;
}

// A thread's first cells are neighbours in the rows of b, or else in those of c. Either may be a
// weight, whose update the threads share out alike.
Cell Grid::cell(Int tile) const {
  if (parts_ == Parts{1, 1, 1}) return {tile, {0, costs_.m}, {0, costs_.n}, {}};
  const auto next = [&](Axis axis) {
    const Range range = part_of(counts_[axis], parts_[axis], tile % parts_[axis]);
    tile /= parts_[axis];
    return Range{range.first * units_[axis], range.last * units_[axis]};
  };
  const Range columns = next(kColumns), rows = next(kRows), blocks = next(kDepth);
  return {tile, rows, columns, blocks};
}

}  // namespace ortdata
