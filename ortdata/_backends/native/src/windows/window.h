// Which pixels a sliding window reads, on any number of axes.
#pragma once

#include "windows/images.h"

namespace ortdata {

// Along one axis, the i-th of `count` targets is `first + i * step`. Its j-th tap reads the source
// `start + i * stride + j * dilation`, if that is within `length`.
struct Slide {
  Int count, first, step, start, stride, dilation, length;
  // Their places in the kernel.
  std::vector<Int> taps;
};

// Some targets on one line, which runs along the last axis.
struct Segment {
  // The place of the first among the sweep's targets, and its row in the result.
  Int index, row;
  // Their places on the line.
  Range range;
  // The image's first row in the source. From there, where each outer tap's line starts, or -1.
  Int image;
  const Int* lines;
};

// The targets that have the same taps. A convolution is one sweep, and its adjoint is one for each
// phase of the stride. So both only gather, and no two tiles write to one place.
struct Sweep : Slide {
  template <class Visit>
  ORTDATA_INLINE void each_segment(Range targets, Visit visit) const {
    const Int lines = starts.size();
    Int line = targets.first / count % lines, image = targets.first / count / lines;
    for (Int index = targets.first, at = index % count; index < targets.last; at = 0) {
      const Int some = std::min(count - at, targets.last - index);
      visit(Segment{index,
                    image * target_pixels + starts[line] + at * step,
                    {at, at + some},
                    image * source_pixels,
                    sources.data() + line * outer});
      index += some;
      if (++line == lines) line = 0, ++image;
    }
  }

  // One of some nearly equal parts of the targets, cut at multiples of `unit`.
  Range share(Int parts, Int index, Int unit) const {
    const Range units = part_of(ceil_div(size, unit), parts, index);
    return {std::min(units.first * unit, size), std::min(units.last * unit, size)};
  }

  // Whole lines, unless those are long.
  Int unit() const { return count <= 256 ? count : 64; }

  // The targets in all the images.
  Int size;
  // The taps along the last axis and along the others, and those of earlier sweeps.
  Int inner, outer, first_slot;
  Int source_pixels, target_pixels;
  // For each line of an image: its first target, and each outer tap's line.
  std::vector<Int> starts, sources;
};

struct Window {
  // x is the window's input and y its output. The adjoint's targets are x's pixels.
  Window(Arguments& arguments, const Images& x, const Images& y, bool is_adjoint);

  // How many tiles a kernel that works line by line can be cut into.
  Int tiles() const;

  struct Axis {
    Int kernel, stride, dilation, before;
  };
  // Checks that it takes so many steps along an axis of this length.
  static Axis read_axis(Arguments& arguments, Int length, Int steps);

  std::vector<Axis> axes;
  std::vector<Sweep> sweeps;
  // For each place in the kernel, its place among the sweeps' taps. Those that only ever see
  // padding come last, from `live` on.
  std::vector<Int> slots;
  Int live = 0;
};

}  // namespace ortdata
