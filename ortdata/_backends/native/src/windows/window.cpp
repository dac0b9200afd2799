#include "windows/window.h"

namespace ortdata {
namespace {

// Each offset, with a further axis of this length, followed by `count` places `step` apart.
std::vector<Int> extended(const std::vector<Int>& offsets, Int length, Int count, Int step) {
  std::vector<Int> result;
  for (Int offset : offsets) {
    for (Int i = 0; i < count; ++i) result.push_back(offset * length + i * step);
  }
  return result;
}

}  // namespace

Window::Window(Arguments& arguments, const View& x, const View& y)
    : pixels(x.size(2)), outputs(y.size(2)) {
  require(x.rank > 2 && y.rank == x.rank && x.shape[0] == y.shape[0], "images of one rank");
  for (int axis = 2; axis < x.rank; ++axis) {
    const Int kernel = arguments.integer(), step = arguments.integer(),
              dilation = arguments.integer();
    const Int before = arguments.integer(), after = arguments.integer();
    const Int length = x.shape[axis], steps = y.shape[axis];
    require(kernel > 0 && step > 0 && dilation > 0 && std::max({kernel, step, dilation}) < 1 << 24,
            "a window of sound sizes");
    const Int span = (kernel - 1) * dilation + 1;
    if (steps < 1 || before + length + after < span) {
      fail("a window of %lld does not fit into an axis of length %lld. Use larger inputs",
           (long long)span, (long long)length);
    }
    const Int extent = (steps - 1) * step + span;
    require(double(padded_pixels) * extent < 0x1p40, "a smaller window");
    const bool is_last = axis == x.rank - 1;
    padded_pixels *= extent, width = steps, stride = step;
    margins.push_back(before), is_gapless = is_gapless && step == 1 && dilation == 1;
    rows = extended(rows, extent, is_last ? 1 : steps, step);
    taps = extended(taps, extent, kernel, dilation);
    const Int first = std::max<Int>(-before, 0), last = std::min(length, extent - before);
    run_length = std::max<Int>(last - first, 0);
    std::vector<Run> longer;
    for (const Run& run : runs) {
      for (Int i = first; i < (is_last ? std::min(first + 1, last) : last); ++i) {
        longer.push_back({run.plain * length + i, run.padded * extent + i + before});
      }
    }
    runs = std::move(longer);
  }
}

}  // namespace ortdata
