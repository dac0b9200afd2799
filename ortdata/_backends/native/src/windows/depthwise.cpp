// A convolution of each channel by itself. A block of targets on one line stays in registers, and
// each vector of the source that is loaded serves all the taps of its line.
#include "windows/convolution.h"
#include "windows/filters.h"

namespace ortdata {
namespace {

constexpr int kBlock = 8;

// Calls `visit(target, tap, vector)` for `Taps` neighbouring taps of a block of targets. `start` is
// the first one's place on the source's line. With a `Stride` of 0 there is one tap, at any stride.
template <int Taps, int Stride, class T, class At, class Visit>
ORTDATA_INLINE void each_pair(const Sweep& sweep, const T* line, Int row_stride, Int start, Int end,
                              At at, Visit visit) {
  constexpr int apart = Stride ? Stride : 1, reach = (kBlock - 1) * apart + Taps;
  const Int step = Stride ? 1 : sweep.stride;
  const T* from = line + start * row_stride;
#pragma GCC unroll 32
  for (int i = 0; i < reach; ++i, start += step, from += step * row_stride) {
    if (std::uint64_t(start) >= std::uint64_t(end)) continue;
    const Vector<T> x = at.read(from);
#pragma GCC unroll 8
    for (int tap = 0; tap < Taps; ++tap) {
      const int place = i - tap;
      if (place >= 0 && place % apart == 0 && place / apart < kBlock) visit(place / apart, tap, x);
    }
  }
}

// A block of targets, and the lines that it reads.
template <class T>
struct Block {
  const Sweep& sweep;
  const Segment& segment;
  Rows<T> source;
  Int first, count;

  Int row() const { return segment.row + (first - segment.range.first) * sweep.step; }

  // Fetches a column of the lines that no earlier block has read, two blocks ahead.
  ORTDATA_INLINE void prefetch(Int column) const {
    for (Int outer = std::max<Int>(sweep.outer - sweep.stride, 0); outer < sweep.outer; ++outer) {
      const Int start = segment.image + segment.lines[outer] + (first + 2 * kBlock) * sweep.stride;
      for (Int i = 0; i < count * sweep.stride; ++i)
        __builtin_prefetch(source[start + i] + column, 0, 2);
    }
  }

  // Calls `visit(slot, line, start, end)` for each `Taps` taps whose line exists. Nothing from
  // `end` on concerns the block.
  template <int Taps, class Visit>
  ORTDATA_INLINE void each_line(Visit visit) const {
    for (Int outer = 0; outer < sweep.outer; ++outer) {
      if (segment.lines[outer] < 0) continue;
      const T* line = source[segment.image + segment.lines[outer]];
      for (Int tap = 0; tap < sweep.inner; tap += Taps) {
        const Int start = sweep.start + first * sweep.stride + tap * sweep.dilation;
        const Int end = std::clamp<Int>(start + (count - 1) * sweep.stride + Taps, 0, sweep.length);
        visit(outer * sweep.inner + tap, line, start, end);
      }
    }
  }
};

template <class T, class Visit>
ORTDATA_INLINE void each_block(const Sweep& sweep, Range targets, Rows<T> source, Visit visit) {
  sweep.each_segment(targets, [&](const Segment& segment) {
    for (Int first = segment.range.first; first < segment.range.last; first += kBlock) {
      const Int count = std::min<Int>(kBlock, segment.range.last - first);
      visit(Block<T>{sweep, segment, source, first, count});
    }
  });
}

// Some targets and some channels, with their weights or their sums: a row for each slot.
template <class T>
struct Tile {
  const Sweep& sweep;
  Range targets, channels;
  T* weights;
  Int stride;
};

template <class T, int Taps, int Stride>
void correlate(const Context& context, const Convolution& given, const Tile<T>& tile) {
  const Writer<T> write(context, given.out, given.epilogue);
  const Int column = tile.channels.first, stride = tile.stride;
  const T* const bias = context.data<T>(given.bias);
  Rows<T> source(context, given.in);
  source.data += column;
  each_block(tile.sweep, tile.targets, source, [&](const Block<T>& block) {
    along<T>(
        size_of(tile.channels), [&](auto at) __attribute__((always_inline)) {
          block.prefetch(at.index);
          Vector<T> sums[kBlock];
          const Vector<T> first = bias ? at.read(bias + column) : Vector<T>{};
#pragma GCC unroll 8
          for (int i = 0; i < kBlock; ++i) sums[i] = first;
          block.template each_line<Taps>([&](Int slot, const T* line, Int start,
                                             Int end) __attribute__((always_inline)) {
            Vector<T> weights[Taps];
#pragma GCC unroll 8
            for (int tap = 0; tap < Taps; ++tap) {
              weights[tap] = load(tile.weights + (slot + tap) * stride + at.index);
            }
            each_pair<Taps, Stride>(
                tile.sweep, line, source.stride, start, end,
                at, [&](int i, int tap, Vector<T> x) __attribute__((always_inline)) {
                  sums[i] = madd(x, weights[tap], sums[i]);
                });
          });
          const Int row = block.row(), step = tile.sweep.step;
#pragma GCC unroll 8
          for (int i = 0; i < kBlock; ++i) {
            if (i >= block.count) break;
            write.prefetch(row + (i + 2 * kBlock) * step, column + at.index);
            write(at, row + i * step, column, sums[i]);
          }
        });
  });
}

template <class T, int Taps, int Stride>
void sum_products(const Context& context, const Convolution& given, const Tile<T>& tile) {
  Rows<T> source(context, given.in), grad(context, given.out);
  source.data += tile.channels.first, grad.data += tile.channels.first;
  const Int stride = tile.stride;
  std::fill_n(tile.weights, given.window.live * stride, 0);
  each_block(tile.sweep, tile.targets, source, [&](const Block<T>& block) {
    along<T>(
        size_of(tile.channels), [&](auto at) __attribute__((always_inline)) {
          block.prefetch(at.index);
          Vector<T> grads[kBlock];
#pragma GCC unroll 8
          for (int i = 0; i < kBlock; ++i) {
            __builtin_prefetch(grad[block.row() + i + 2 * kBlock] + at.index, 0, 2);
            grads[i] = i < block.count ? at.read(grad[block.row() + i]) : Vector<T>{};
          }
          block.template each_line<Taps>([&](Int slot, const T* line, Int start,
                                             Int end) __attribute__((always_inline)) {
            Vector<T> sums[Taps] = {};
            each_pair<Taps, Stride>(
                tile.sweep, line, source.stride, start, end,
                at, [&](int i, int tap, Vector<T> x) __attribute__((always_inline)) {
                  sums[tap] = madd(x, grads[i], sums[tap]);
                });
#pragma GCC unroll 8
            for (int tap = 0; tap < Taps; ++tap) {
              T* const to = tile.weights + (slot + tap) * stride + at.index;
              store(to, load(to) + sums[tap]);
            }
          });
        });
  });
}

template <class T>
using Function = void (*)(const Context&, const Convolution&, const Tile<T>&);

template <class T, int Taps, int Stride>
Function<T> function(bool sums) {
  return sums ? sum_products<T, Taps, Stride> : correlate<T, Taps, Stride>;
}

template <class T>
Function<T> function_for(const Sweep& sweep, bool sums) {
  if constexpr (std::is_same_v<T, float>) {
    const auto has = [&](Int taps, Int stride) {
      return sweep.dilation == 1 && sweep.stride == stride && sweep.inner % taps == 0;
    };
    if (has(7, 1)) return function<T, 7, 1>(sums);
    if (has(5, 1)) return function<T, 5, 1>(sums);
    if (has(3, 1)) return function<T, 3, 1>(sums);
    if (has(2, 1)) return function<T, 2, 1>(sums);
    if (has(5, 2)) return function<T, 5, 2>(sums);
    if (has(3, 2)) return function<T, 3, 2>(sums);
  }
  return function<T, 1, 0>(sums);
}

}  // namespace

template <class T>
Kernel depthwise(Arguments& arguments, const Convolution& given) {
  const bool sums = given.unknown == Unknown::kWeights;
  const Window& window = given.window;
  // So many channels that their weights fill a third of the first-level cache.
  const Pieces outs(given.groups, 12 * 1024 / sizeof(T) / window.slots.size(), kLanes<T>);
  const double work =
      double(given.out.size()) / kLanes<T> * (6 + 0.7 * window.live / window.sweeps.size());
  const Int parts =
      sums ? arguments.parts(std::min(window.tiles(), ceil_div(kEnoughTiles, outs.count)), work,
                             3.0 * given.w.size() / kLanes<T>)
           : window.tiles();
  const Panels<T> panels(arguments, given.w, 1, false, outs, sums ? parts : 1, window.slots);
  const Schedule schedule = arguments.schedule(parts * outs.count, work);
  return [=](Context& context) {
    if (!sums) panels.pack(context);
    context.parallel(schedule, [&](Tiles tiles) {
      for (Int tile = tiles.first; tile < tiles.last; ++tile) {
        const Int part = tile / outs.count, panel = tile % outs.count;
        for (const Sweep& sweep : given.window.sweeps) {
          T* weights = panels.row(context, panel, sweep.first_slot, 0, sums ? part : 0);
          const Range targets = sweep.share(parts, part, sweep.unit());
          function_for<T>(sweep, sums)(context, given,
                                       {sweep, targets, outs[panel], weights, outs.size});
        }
      }
    });
    if (sums) panels.unpack(context, given.window.live);
  };
}

template Kernel depthwise<float>(Arguments&, const Convolution&);
template Kernel depthwise<double>(Arguments&, const Convolution&);

}  // namespace ortdata
