// Max pooling. It notes which tap won each window, and of equal ones takes the first.
#include "windows/window.h"

namespace ortdata {
namespace {

// What one of a target's taps reads, unless that is padding.
struct Tap {
  Int row, place;
};

template <class T>
struct Pooling {
  Pooling(Arguments& arguments, bool is_adjoint)
      : x(arguments.view(kTypeOf<T>)),
        y(arguments.view(x.type)),
        winners(arguments.view(x.type)),
        window(arguments, x, y, is_adjoint),
        schedule(arguments.schedule(
            std::min(window.tiles(), ceil_div(x.size(), 4096)),
            (2.0 * y.size() * window.live + kCyclesToMove * x.size()) / kLanes<T>)),
        taps(arguments.workspace(schedule.threads, window.live * sizeof(Tap))) {
    require(x.channels == y.channels && winners.has_shape_of(y), "the same channels in and out");
  }

  // Calls `visit(row, first, last, shift)` with each target and its taps, which lie `shift` rows
  // on.
  template <class Visit>
  void each_target(const Context& context, Visit visit) const {
    context.parallel(schedule, [&](Tiles tiles) {
      Tap* const found = context.data<Tap>(taps, tiles.thread);
      for (Int tile = tiles.first; tile < tiles.last; ++tile) {
        for (const Sweep& sweep : window.sweeps) {
          const Range targets = sweep.share(schedule.tiles, tile, sweep.unit());
          sweep.each_segment(targets, [&](const Segment& segment) {
            const Visit own = visit;
            const Int stride = sweep.stride, step = sweep.step, count = size_of(segment.range);
            const Int end = sweep.length - (sweep.inner - 1) * sweep.dilation;
            Int start = sweep.start + segment.range.first * stride, row = segment.row;
            for (Int done = 0; done < count;) {
              const Tap* const last = list(sweep, segment, start, found);
              // Targets that read no padding on this axis share one list.
              const Int listed = start;
              do {
                own(row, found, last, start - listed);
                row += step, start += stride;
              } while (++done < count && listed >= 0 && start < end);
            }
          });
        }
      }
    });
  }

  static ORTDATA_INLINE Tap* list(const Sweep& sweep, const Segment& segment, Int start, Tap* to) {
    for (Int outer = 0; outer < sweep.outer; ++outer) {
      const Int line = segment.lines[outer];
      for (Int j = 0, at = start; line >= 0 && j < sweep.inner; ++j, at += sweep.dilation) {
        if (at < 0 || at >= sweep.length) continue;
        *to++ = {segment.image + line + at, sweep.taps[outer * sweep.inner + j]};
      }
    }
    return to;
  }

  Images x, y, winners;
  Window window;
  Schedule schedule;
  Workspace taps;
};

template <class T>
Kernel max_pool(Arguments& arguments) {
  return [pooling = Pooling<T>(arguments, false)](Context& context) {
    const Rows<T> x(context, pooling.x), y(context, pooling.y), winners(context, pooling.winners);
    pooling.each_target(context, [=, channels = pooling.x.channels](Int row, const Tap* first,
                                                                    const Tap* last, Int shift) {
      along<T>(channels, [&](auto at) {
        Vector<T> best = splat(-kInfinity<T>), winner = splat<T>(first < last ? first->place : -1);
        for (const Tap* tap = first; tap < last; ++tap) {
          const Vector<T> value = at.read(x[tap->row + shift]);
          const auto wins = (value > best) | (value != value);
          best = wins ? value : best, winner = wins ? splat<T>(tap->place) : winner;
        }
        at.write(y[row], best), at.write(winners[row], winner);
      });
    });
  };
}
ORTDATA_FLOAT_KERNEL(max_pool);

// x is the gradient that it gives, and y the one that it takes.
template <class T>
Kernel max_pool_gradient(Arguments& arguments) {
  return [pooling = Pooling<T>(arguments, true)](Context& context) {
    const Rows<T> x(context, pooling.x), y(context, pooling.y), winners(context, pooling.winners);
    pooling.each_target(context, [=, channels = pooling.x.channels](Int row, const Tap* first,
                                                                    const Tap* last, Int shift) {
      along<T>(channels, [&](auto at) {
        Vector<T> sum{};
        for (const Tap* tap = first; tap < last; ++tap) {
          sum += at.read(winners[tap->row + shift]) == T(tap->place) ? at.read(y[tap->row + shift])
                                                                     : Vector<T>{};
        }
        at.write(x[row], sum);
      });
    });
  };
}
ORTDATA_FLOAT_KERNEL(max_pool_gradient);

}  // namespace
}  // namespace ortdata
