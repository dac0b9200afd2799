// A convolution of each channel by itself, or of groups so small that several share a vector. A
// block of targets on one line stays in registers, and each vector of the source serves all its
// taps.
#include "windows/convolution.h"
#include "windows/filters.h"

namespace ortdata {
namespace {

constexpr int kBlock = 8;

// What a block reads of one line of the source: pixels from `start` on, of those before `end`.
template <class T>
struct Line {
  Rows<T> pixels;
  Int start, end, stride;
};

// Calls `visit(target, tap, vector)` for `Taps` neighbouring taps of a block of targets. With a
// `Stride` of 0 there is one tap, at any stride.
template <int Taps, int Stride, class T, class At, class Visit>
ORTDATA_INLINE void each_pair(Line<T> line, At at, Visit visit) {
  constexpr int apart = Stride ? Stride : 1, reach = (kBlock - 1) * apart + Taps;
  const Int step = Stride ? 1 : line.stride;
  const T* from = line.pixels[line.start];
#pragma GCC unroll 32
  for (int i = 0; i < reach; ++i, line.start += step, from += step * line.pixels.stride) {
    if (std::uint64_t(line.start) >= std::uint64_t(line.end)) continue;
    const Vector<T> x = at.read(from);
#pragma GCC unroll 8
    for (int tap = 0; tap < Taps; ++tap) {
      const int place = i - tap;
      if (place >= 0 && place % apart == 0 && place / apart < kBlock) visit(place / apart, tap, x);
    }
  }
}

// `count` targets, from this place on their line and this row of the result.
template <class T>
struct Block {
  const Sweep& sweep;
  const Segment& segment;
  Rows<T> source;
  Int first, row, count;

  // Fetches a column of the lines that no earlier block has read, two blocks ahead.
  ORTDATA_INLINE void prefetch(Int column) const {
    for (Int outer = std::max<Int>(sweep.outer - sweep.stride, 0); outer < sweep.outer; ++outer) {
      const Int start = segment.image + segment.lines[outer] + (first + 2 * kBlock) * sweep.stride;
      for (Int i = 0; i < count * sweep.stride; ++i) {
        __builtin_prefetch(source[start + i] + column, 0, 2);
      }
    }
  }

  // Calls `visit(slot, line)` for each `Taps` taps whose line exists.
  template <int Taps, class Visit>
  ORTDATA_INLINE void each_line(Visit visit) const {
    for (Int outer = 0; outer < sweep.outer; ++outer) {
      if (segment.lines[outer] < 0) continue;
      const Rows<T> pixels{source[segment.image + segment.lines[outer]], source.stride};
      for (Int tap = 0; tap < sweep.inner; tap += Taps) {
        const Int start = sweep.start + first * sweep.stride + tap * sweep.dilation;
        const Int end = std::clamp<Int>(start + (count - 1) * sweep.stride + Taps, 0, sweep.length);
        visit(outer * sweep.inner + tap, Line<T>{pixels, start, end, sweep.stride});
      }
    }
  }
};

// Some targets and some channels, with their weights or their sums, whose rows are `stride` apart.
template <class T>
struct Tile {
  const Sweep& sweep;
  Range targets, channels;
  T* weights;
  Int stride;
};

// Calls `visit(block, place)` with each vector of the tile's channels.
template <class T, class Visit>
ORTDATA_INLINE void each_block(const Context& context, const Convolution& given,
                               const Tile<T>& tile, Visit visit) {
  const Rows<T> source = Rows<T>(context, given.in).from(tile.channels.first);
  tile.sweep.each_segment(tile.targets, [&](const Segment& segment) {
    for (Int done = 0; done < size_of(segment.range); done += kBlock) {
      const Int count = std::min<Int>(kBlock, size_of(segment.range) - done);
      const Int row = segment.row + done * tile.sweep.step;
      const Block<T> block{tile.sweep, segment, source, segment.range.first + done, row, count};
      along<T>(
          size_of(tile.channels), [&](auto at) __attribute__((always_inline)) {
            block.prefetch(at.index);
            visit(block, at);
          });
    }
  });
}

// Each lane takes this member of its group.
template <int Size, int Member>
struct FromGroup {
  static constexpr int at(int lane) { return lane / Size * Size + Member; }
};

// Calls `visit(member, vector)` with each member of the groups, in all the lanes of its group.
template <int Size, int Member = 0, class V, class Visit>
ORTDATA_INLINE void each_member(V x, Visit visit) {
  visit(Member, Size == 1 ? x : shuffle<FromGroup<Size, Member>>(x, x));
  if constexpr (Member + 1 < Size) each_member<Size, Member + 1>(x, visit);
}

// For groups of `Size` channels.
template <class T, int Taps, int Stride, int Size>
struct Passes {
  template <class At>
  static ORTDATA_INLINE void correlate(const Block<T>& block, const Tile<T>& tile, At at,
                                       Vector<T>* sums) {
    block.template each_line<Taps>([&](Int slot,
                                       const Line<T>& line) __attribute__((always_inline)) {
      Vector<T> weights[Taps * Size];
#pragma GCC unroll 8
      for (int i = 0; i < Taps * Size; ++i) {
        weights[i] = load(tile.weights + (slot * Size + i) * tile.stride + at.index);
      }
      each_pair<Taps, Stride>(
          line, at, [&](int i, int tap, Vector<T> x) __attribute__((always_inline)) {
            each_member<Size>(x, [&](int member, Vector<T> own) {
              sums[i] = madd(own, weights[tap * Size + member], sums[i]);
            });
          });
    });
  }

  template <class At>
  static ORTDATA_INLINE void add_products(const Block<T>& block, const Tile<T>& tile, At at,
                                          const Vector<T>* grads) {
    block.template each_line<Taps>([&](Int slot,
                                       const Line<T>& line) __attribute__((always_inline)) {
      Vector<T> sums[Taps * Size] = {};
      each_pair<Taps, Stride>(
          line, at, [&](int i, int tap, Vector<T> x) __attribute__((always_inline)) {
            each_member<Size>(x, [&](int member, Vector<T> own) {
              sums[tap * Size + member] = madd(own, grads[i], sums[tap * Size + member]);
            });
          });
#pragma GCC unroll 8
      for (int i = 0; i < Taps * Size; ++i) {
        T* const to = tile.weights + (slot * Size + i) * tile.stride + at.index;
        store(to, load(to) + sums[i]);
      }
    });
  }

  static void convolve(const Context& context, const Convolution& given, const Tile<T>& tile) {
    const Writer<T> write(context, given.out, given.epilogue);
    const Int column = tile.channels.first, step = tile.sweep.step;
    const T* const bias = context.data<T>(given.bias);
    each_block(
        context, given, tile, [&](const Block<T>& block, auto at) __attribute__((always_inline)) {
          Vector<T> sums[kBlock];
#pragma GCC unroll 8
          for (int i = 0; i < kBlock; ++i) sums[i] = bias ? at.read(bias + column) : Vector<T>{};
          correlate(block, tile, at, sums);
#pragma GCC unroll 8
          for (int i = 0; i < kBlock; ++i) {
            if (i >= block.count) break;
            write.prefetch(block.row + (i + 2 * kBlock) * step, column + at.index);
            write(at, block.row + i * step, column, sums[i]);
          }
        });
  }

  static void sum(const Context& context, const Convolution& given, const Tile<T>& tile) {
    const Rows<T> grad = Rows<T>(context, given.out).from(tile.channels.first);
    each_block(
        context, given, tile, [&](const Block<T>& block, auto at) __attribute__((always_inline)) {
          Vector<T> grads[kBlock];
#pragma GCC unroll 8
          for (int i = 0; i < kBlock; ++i) {
            __builtin_prefetch(grad[block.row + i + 2 * kBlock] + at.index, 0, 2);
            grads[i] = i < block.count ? at.read(grad[block.row + i]) : Vector<T>{};
          }
          add_products(block, tile, at, grads);
        });
  }

  static void run(const Context& context, const Convolution& given, const Tile<T>& tile) {
    (given.unknown == Unknown::kWeights ? sum : convolve)(context, given, tile);
  }
};

// A small filter, or its gradient's sums, stays in registers as it slides along a whole line.
template <class T, int Lines, int Taps, int Stride, bool Sums>
void slide(const Context& context, const Convolution& given, const Tile<T>& tile) {
  static constexpr T kZeros[kLanes<T>] = {};
  const Sweep& sweep = tile.sweep;
  const Int column = tile.channels.first, step = sweep.step;
  const std::uint64_t length = sweep.length;
  const Writer<T> write(context, given.out, given.epilogue);
  const Rows<T> source = Rows<T>(context, given.in).from(column);
  const Rows<T> grad = Rows<T>(context, given.out).from(column);
  const T* const bias = context.data<T>(given.bias);
  sweep.each_segment(tile.targets, [&](const Segment& segment) {
    const Int count = size_of(segment.range), start = sweep.start + segment.range.first * Stride;
    const auto exists = [&](int line) { return line < sweep.outer && segment.lines[line] >= 0; };
    along<T>(size_of(tile.channels), [&](auto at) {
      const Vector<T> shift = bias ? at.read(bias + column) : Vector<T>{};
      T* const own = tile.weights + at.index;
      Vector<T> filter[Lines * Taps], seen[Lines * Taps] = {};
      const T* from[Lines];
      Int apart[Lines], place = start;
#pragma GCC unroll 9
      for (int i = 0; i < Lines * Taps; ++i) {
        const int line = i / Taps;
        filter[i] = load(exists(line) && !Sums ? own + i * tile.stride : kZeros);
        from[line] =
            exists(line) ? source[segment.image + segment.lines[line] + start] + at.index : kZeros;
        apart[line] = exists(line) ? source.stride : 0;
      }
      const auto advance = [&]() __attribute__((always_inline)) {
        const bool is_inside = std::uint64_t(place++) < length;
#pragma GCC unroll 9
        for (int i = 0; i < Lines * Taps; ++i) {
          const int line = i / Taps;
          if (i % Taps < Taps - 1) {
            seen[i] = seen[i + 1];
            continue;
          }
          seen[i] = is_inside ? decltype(at){0, at.count}.read(from[line]) : Vector<T>{};
          if (line >= Lines - Stride)
            __builtin_prefetch(from[line] + Stride * Int(length) * apart[line], 0, 2);
          from[line] += apart[line];
        }
      };
      for (int i = Stride; i < Taps; ++i) advance();
      for (Int row = segment.row, left = count; left > 0; --left, row += step) {
#pragma GCC unroll 2
        for (int i = 0; i < Stride; ++i) advance();
        write.prefetch(row + count * step, column + at.index);
        Vector<T> sums[3] = {Sums ? at.read(grad[row]) : shift};
#pragma GCC unroll 9
        for (int i = 0; i < Lines * Taps; ++i) {
          if (Sums) filter[i] = madd(seen[i], sums[0], filter[i]);
          if (!Sums) sums[i / Taps] = madd(seen[i], filter[i], sums[i / Taps]);
        }
        if (!Sums) write(at, row, column, sums[0] + sums[1] + sums[2]);
      }
#pragma GCC unroll 9
      for (int i = 0; i < Lines * Taps; ++i) {
        if (Sums && exists(i / Taps))
          store(own + i * tile.stride, load(own + i * tile.stride) + filter[i]);
      }
    });
  });
}

template <class T>
auto pass_for(const Sweep& sweep, Int size, bool sums) {
  if constexpr (std::is_same_v<T, float>) {
    if (size == 2) return Passes<T, 1, 0, 2>::run;
    if constexpr (kLanes < T >> 4) {
      if (size == 4) return Passes<T, 1, 0, 4>::run;
    }
    if constexpr (kLanes < T >> 8) {
      if (size == 8) return Passes<T, 1, 0, 8>::run;
    }
    const auto has = [&](Int taps, Int stride) {
      return sweep.dilation == 1 && sweep.stride == stride && sweep.inner % taps == 0;
    };
    if (sweep.inner == 3 && sweep.outer <= 3) {
      if (has(3, 1)) return sums ? slide<T, 3, 3, 1, true> : slide<T, 3, 3, 1, false>;
      if (has(3, 2)) return sums ? slide<T, 3, 3, 2, true> : slide<T, 3, 3, 2, false>;
    }
    // The phases of the last one's adjoint.
    if (!sums && sweep.outer <= 2 && has(1, 1)) {
      if (sweep.inner == 2) return slide<T, 2, 2, 1, false>;
      if (sweep.inner == 1) return slide<T, 2, 1, 1, false>;
    }
    if (has(7, 1)) return Passes<T, 7, 1, 1>::run;
    if (has(5, 1)) return Passes<T, 5, 1, 1>::run;
    if (has(3, 1)) return Passes<T, 3, 1, 1>::run;
    if (has(5, 2)) return Passes<T, 5, 2, 1>::run;
  }
  return Passes<T, 1, 0, 1>::run;
}

// For the adjoint, the filters and the channels of each group change places.
template <class T>
void transpose_groups(T* rows, Int stride, Int size) {
  for (Int row = 1; row < size; ++row) {
    for (Int column = 0; column < row; ++column) {
      for (Int group = 0; group < stride; group += size) {
        std::swap(rows[row * stride + group + column], rows[column * stride + group + row]);
      }
    }
  }
}

}  // namespace

bool suits_depthwise(const Convolution& given) {
  const Int size = given.w.shape[1];
  const bool is_narrow = given.w.type == Type::kFloat && given.groups > 1 && size > 1 &&
                         size < kLanes<float> && kLanes<float> % size == 0;
  return given.in.channels == given.out.channels && (size == 1 || is_narrow);
}

template <class T>
Kernel depthwise(Arguments& arguments, const Convolution& given) {
  const bool sums = given.unknown == Unknown::kWeights;
  const Window& window = given.window;
  const Int size = given.w.shape[1];
  // So many channels that their weights stay in the first-level cache.
  const Pieces outs(given.out.channels, 12 * 1024 / sizeof(T) / given.w.size(1), kLanes<T>);
  const double work = double(given.out.size()) / kLanes<T> *
                      (2 * kCyclesToMove + 0.7 * size * window.live / window.sweeps.size());
  const Int parts =
      sums ? arguments.parts(std::min(window.tiles(), ceil_div(kEnoughTiles, outs.count)), work,
                             6.0 * given.w.size() / kLanes<T>)
           : window.tiles();
  const Panels<T> panels(arguments, given.w, 1, false, outs, sums ? parts : 1, window.slots);
  const Schedule schedule = arguments.schedule(parts * outs.count, work);
  return [=](Context& context) {
    if (!sums) panels.pack(context);
    for (Int i = 0; size > 1 && given.is_adjoint() && i < outs.count * given.window.live; ++i) {
      transpose_groups(panels.row(context, i % outs.count, i / outs.count, 0), outs.size, size);
    }
    context.parallel(schedule, [&](Tiles tiles) {
      for (Int tile = tiles.first; tile < tiles.last; ++tile) {
        const Int part = tile / outs.count, panel = tile % outs.count;
        for (const Sweep& sweep : given.window.sweeps) {
          T* weights = panels.row(context, panel, sweep.first_slot, 0, sums ? part : 0);
          if (sums) std::fill_n(weights, given.window.live * size * outs.size, 0);
          const Range targets = sweep.share(parts, part, sweep.unit());
          pass_for<T>(sweep, size, sums)(context, given,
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
