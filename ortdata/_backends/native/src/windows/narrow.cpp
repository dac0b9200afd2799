// A convolution of few filters. It does too little with each term to pay for unfolding, so its
// matmuls read the terms where they lie, in padded copies of the source's lines, or come first.
#include "kernels/gemm.h"
#include "windows/convolution.h"
#include "windows/filters.h"

namespace ortdata {
namespace {

// A tile has so many rows, of one vector each. The terms of most filters nearly fill their tiles.
constexpr int kRows = 9;
constexpr Int kMostTargets = 28 * kRows;

// Filters that fill half a vector take two neighbouring terms at once, in alternate lanes.
template <class T>
bool pairs_up(Int filters) {
  return sizeof(T) == 4 && 2 * filters <= kLanes<T>;
}

// The lines that a block of targets reads. A term of a target lies at the sum of their offsets.
template <class T>
struct Lines {
  Lines(const Sweep& sweep, Int channels, Int targets, Int filters)
      : channels(channels),
        taps(sweep.dilation == 1 ? std::max<Int>(sweep.inner, 1) : 1),
        copies(sweep.inner / taps),
        stride(spread<T>((targets * sweep.stride + (targets / sweep.count + 2) * taps) * channels +
                         kLanes<T>)),
        size(sweep.outer * copies * stride),
        in_pairs(pairs_up<T>(filters) && taps * channels > 1) {
    const Int run = taps * channels, width = 1 + in_pairs;
    for (Int line = 0; line < sweep.outer * copies; ++line) {
      for (Int i = 0; i < run; i += width) {
        const Int first = std::min(i, run - width);
        terms.push_back(line * stride + first), places.push_back(line * run + first);
      }
    }
  }

  // Whether this pair starts with the term that ends the one before, as the last of an odd run
  // does.
  bool overlaps(std::size_t pair) const {
    return 0 < pair && pair < places.size() && places[pair] == places[pair - 1] + 1;
  }

  // Also notes each target's offset, and its row in the result.
  void copy(const Sweep& sweep, Range targets, Rows<T> source, T* lines, Int* offsets,
            Int* rows) const {
    const auto clear = [&](T* to, Int pixels) {
      for (Int at = 0; at < pixels * channels; at += kLanes<T>) store(to + at, Vector<T>{});
    };
    Int offset = 0;
    sweep.each_segment(targets, [&](const Segment& segment) {
      const Int count = size_of(segment.range), span = (count - 1) * sweep.stride + taps;
      for (Int i = 0, apart = sweep.stride * channels, step = sweep.step; i < count; ++i) {
        *offsets++ = offset + i * apart, *rows++ = segment.row + i * step;
      }
      for (Int inner = 0; inner < copies; ++inner) {
        const Int start = sweep.start + segment.range.first * sweep.stride + inner * sweep.dilation;
        const Int before = std::clamp<Int>(-start, 0, span);
        const Int end = std::clamp<Int>(sweep.length - start, before, span);
        for (Int outer = 0; outer < sweep.outer; ++outer) {
          T* const to = lines + (outer * copies + inner) * stride + offset;
          const Int line = segment.lines[outer], pixels = line < 0 ? 0 : end - before;
          const Int run = source.stride == channels ? pixels : 1;
          clear(to, before);
          if (pixels) {
            copy_rows<T>({source[segment.image + line + start + before], source.stride},
                         {to + before * channels, channels}, run > 1 ? 1 : pixels, run * channels);
          }
          clear(to + (before + pixels) * channels, span - before - pixels);
        }
      }
      offset += span * channels;
    });
  }

  // Neighbouring taps share one copy of a line. Dilated ones have a copy each.
  Int channels, taps, copies, stride, size;
  bool in_pairs;
  // The offset of each term or pair, and its row among the weights.
  std::vector<Int> terms, places;
};

template <int Lanes>
struct Interleaved {
  static constexpr int at(int lane) { return lane / 2 + lane % 2 * Lanes; }
};

template <class V>
ORTDATA_INLINE V interleaved(V even, V odd) {
  return shuffle<Interleaved<kLanes<Lane<V>>>>(even, odd);
}

template <class V>
ORTDATA_INLINE V even_lanes(V x) {
  return shuffle<EvenLanes>(x, x);
}

template <class V>
ORTDATA_INLINE V odd_lanes(V x) {
  return even_lanes(shuffle<Partner<1>>(x, x));
}

// Row i is the sum over j of `a[rows[i] + terms[j]] * b(j)`, for the first `count` rows. In pairs,
// the odd lanes take the next element of a.
template <bool InPairs, class T, class Read, class Write>
ORTDATA_INLINE void tile(const T* a, const Int* rows, Int count, const Int* terms, Int depth,
                         Read b, Write write) {
  Vector<T> sums[kRows] = {};
  const T* from[kRows];
#pragma GCC unroll 9
  for (int i = 0; i < kRows; ++i) from[i] = a + rows[i < count ? i : 0];
  for (Int j = 0; j < depth; ++j) {
    const Vector<T> filters = b(j);
#pragma GCC unroll 9
    for (int i = 0; i < kRows; ++i) {
      double pair;
      if (InPairs) std::memcpy(&pair, from[i] + terms[j], sizeof pair);
      const auto factor = InPairs ? (Vector<T>)broadcast(&pair) : broadcast(from[i] + terms[j]);
      sums[i] = madd(factor, filters, sums[i]);
    }
  }
#pragma GCC unroll 9
  for (int i = 0; i < kRows; ++i) {
    if (i >= count) break;
    write(i, sums[i]);
  }
}

// A task's tile is a part of the targets, in one group.
template <class T>
class Narrow : Convolution {
 public:
  Narrow(Arguments& arguments, const Convolution& given)
      : Convolution(given), ins_(in.channels / groups), sums_(unknown == Unknown::kWeights) {
    const Pieces outs(out.channels / groups, kLanes<T>, kLanes<T>);
    const Sweep& first = window.sweeps[0];
    // So many that their lines about fill the first-level cache.
    const Int bytes = std::max<Int>(first.outer * first.stride * ins_, 1) * sizeof(T);
    block_ = round_up(std::clamp<Int>(24 * 1024 / bytes, 4 * kRows, kMostTargets), kRows);
    Int size = 0;
    for (const Sweep& sweep : window.sweeps) {
      size = std::max(size, lines_.emplace_back(sweep, ins_, block_, outs.length).size);
    }
    const double work = double(out.rows()) * groups * outs.count *
                        (kCyclesToMove + 0.6 * ins_ * window.live / window.sweeps.size());
    parts_ = ceil_div(first.size, block_);
    if (sums_) {
      parts_ = arguments.parts(std::min(parts_, ceil_div(kEnoughTiles, groups)), work,
                               2.0 * groups * outs.count * w.size(1));
    }
    panels_ = Panels<T>(arguments, w, groups, is_adjoint(), outs, sums_ ? parts_ : 1, window.slots);
    schedule_ = arguments.schedule(parts_ * groups, work);
    memory_ = arguments.workspace(schedule_.threads, size * sizeof(T));
    const bool pairs = !sums_ && pairs_up<T>(outs.length);
    pairs_ = arguments.workspace(schedule_.threads, pairs ? w.size(2) * ins_ * kVectorBytes : 0);
  }

  void operator()(Context& context) const {
    if (!sums_) panels_.pack(context);
    context.parallel(schedule_, [&](Tiles tiles) {
      for (Int tile = tiles.first; tile < tiles.last; ++tile) {
        for (std::size_t sweep = 0; sweep < lines_.size(); ++sweep) {
          run(context, tiles.thread, sweep, tile / groups, tile % groups);
        }
      }
    });
    if (sums_) panels_.unpack(context, window.live);
  }

 private:
  struct Block {
    const Lines<T>& lines;
    T* data;
    Int group, count;
    Int offsets[kMostTargets], rows[kMostTargets];
  };

  void run(const Context& context, int thread, Int index, Int part, Int group) const {
    const Sweep& sweep = window.sweeps[index];
    const Lines<T>& lines = lines_[index];
    const Range all = sweep.share(parts_, part, sums_ ? 1 : kRows);
    const Pieces blocks(size_of(all), block_);
    T* weights =
        panels_.row(context, group * panels_.outs.count, sweep.first_slot, 0, sums_ ? part : 0);
    if (lines.in_pairs && !sums_) weights = paired(lines, weights, context.data<T>(pairs_, thread));
    Block block{lines, context.data<T>(memory_, thread), group, 0, {}, {}};
    for (Int at = 0; at < blocks.count; ++at) {
      const Range targets{all.first + blocks[at].first, all.first + blocks[at].last};
      block.count = size_of(targets);
      lines.copy(sweep, targets, Rows<T>(context, in).from(group * ins_), block.data, block.offsets,
                 block.rows);
      constexpr bool may_pair = sizeof(T) == 4;
      if (sums_) {
        lines.in_pairs ? sum<may_pair>(context, block, weights, at > 0)
                       : sum<false>(context, block, weights, at > 0);
      } else {
        lines.in_pairs ? convolve<may_pair>(context, block, weights)
                       : convolve<false>(context, block, weights);
      }
    }
  }

  // A term that is in two pairs has half its weight in each. A zero would make infinity a NaN.
  static T* paired(const Lines<T>& lines, const T* weights, T* to) {
    for (std::size_t j = 0; j < lines.places.size(); ++j) {
      const auto share = [&](int i) {
        return load(weights + (lines.places[j] + i) * kLanes<T>) *
               T(lines.overlaps(j + i) ? 0.5 : 1);
      };
      store(to + j * kLanes<T>, interleaved(share(0), share(1)));
    }
    return to;
  }

  template <bool InPairs>
  __attribute__((noinline)) void convolve(const Context& context, const Block& block,
                                          const T* weights) const {
    const Writer<T> write(context, out, epilogue);
    const std::vector<Int>& terms = block.lines.terms;
    const Int column = block.group * panels_.outs.length;
    along<T>(panels_.outs.length, [&](auto at) {
      const T* const b = weights + at.index * w.size(2) * ins_;
      const Vector<T> shift = bias ? at.read(context.data<T>(bias) + column) : Vector<T>{};
      for (Int first = 0; first < block.count; first += kRows) {
        tile<InPairs>(
            block.data, block.offsets + first, block.count - first, terms.data(), terms.size(),
            [&](Int j) { return load(b + j * kLanes<T>); },
            [&](int i, Vector<T> sum) __attribute__((always_inline)) {
              if (InPairs) sum = even_lanes(sum) + odd_lanes(sum);
              write(at, block.rows[first + i], column, sum + shift);
            });
      }
    });
  }

  // The same matmul, with the targets and their terms in each other's places.
  template <bool InPairs>
  __attribute__((noinline)) void sum(const Context& context, const Block& block, T* sums,
                                     bool adds) const {
    const Lines<T>& lines = block.lines;
    const Rows<T> grad(Rows<T>(context, out)[block.rows[0]] + block.group * panels_.outs.length,
                       out.stride);
    along<T>(panels_.outs.length, [&](auto at) {
      const Rows<T> to(sums + at.index * w.size(2) * ins_, kLanes<T>);
      const auto add = [&](Int row, Vector<T> x) { store(to[row], adds ? load(to[row]) + x : x); };
      for (Int first = 0, depth = lines.terms.size(); first < depth; first += kRows) {
        tile<InPairs>(
            block.data, lines.terms.data() + first, depth - first, block.offsets, block.count,
            [&](Int j) {
              const Vector<T> x = at.read(grad[j]);
              return InPairs ? interleaved(x, x) : x;
            },
            [&](int i, Vector<T> sum) __attribute__((always_inline)) {
              const Int row = lines.places[first + i];
              if (!InPairs) return add(row, sum);
              if (!lines.overlaps(first + i)) add(row, even_lanes(sum));
              add(row + 1, odd_lanes(sum));
            });
      }
    });
  }

  Int ins_;
  bool sums_;
  Int block_, parts_;
  std::vector<Lines<T>> lines_;
  Panels<T> panels_;
  Schedule schedule_;
  Workspace memory_, pairs_;
};

// Writes some targets, each the sum of what its taps see among the sources' `products`.
template <class T>
void gather(const Context& context, const Convolution& given, const Sweep& sweep, Range targets,
            Rows<T> products) {
  const Writer<T> write(context, given.out, given.epilogue);
  const T* const bias = context.data<T>(given.bias);
  const Int outs = given.out.channels;
  sweep.each_segment(targets, [&](const Segment& segment) {
    for (Int i = 0; i < size_of(segment.range); ++i) {
      const Int start = sweep.start + (segment.range.first + i) * sweep.stride;
      along<T>(outs, [&](auto at) {
        Vector<T> sum = bias ? at.read(bias) : Vector<T>{};
        for (Int outer = 0; outer < sweep.outer; ++outer) {
          const Int line = segment.lines[outer], *const taps =
                                                     sweep.taps.data() + outer * sweep.inner;
          for (Int j = 0, place = start; line >= 0 && j < sweep.inner;
               ++j, place += sweep.dilation) {
            if (0 <= place && place < sweep.length)
              sum += at.read(products[line + place] + taps[j] * outs);
          }
        }
        write(at, segment.row + i * sweep.step, 0, sum);
      });
    }
  });
}

// For small images, one at a time. A matmul gives each source's product with every tap, which
// fills the vectors and spends nothing on padding.
template <class T>
Kernel multiply_first(Arguments& arguments, const Convolution& given) {
  const Int taps = given.w.size(2), ins = given.in.channels, outs = given.out.channels;
  const Int images = given.in.count, pixels = given.in.pixels;
  const Int width = round_up(taps * outs, kLanes<T>), stride = spread<T>(width);
  const Schedule schedule = arguments.schedule(images, 0.5 * given.in.size() * width / kLanes<T>);
  const Workspace weights = arguments.workspace(1, ins * stride * sizeof(T));
  const Workspace memory = arguments.workspace(schedule.threads, pixels * stride * sizeof(T));
  return [=](Context& context) {
    const Rows<T> b(context.data<T>(weights, 0), stride), source(context, given.in);
    const T* const w = context.data<T>(given.w);
    std::fill_n(b.data, ins * stride, 0);
    for (Int in = 0; in < ins; ++in) {
      for (Int out = 0; out < outs; ++out) {
        const T* from = w + (given.is_adjoint() ? in * outs + out : out * ins + in) * taps;
        for (Int tap = 0; tap < taps; ++tap) b[in][tap * outs + out] = from[tap];
      }
    }
    context.parallel(schedule, [&](Tiles tiles) {
      T* const products = context.data<T>(memory, tiles.thread);
      for (Int image = tiles.first; image < tiles.last; ++image) {
        const Matrix<T> a{source[image * pixels], source.stride};
        multiply_in_cache<T>({pixels, width, ins, a, {b.data, stride}, products, stride});
        for (const Sweep& sweep : given.window.sweeps) {
          gather<T>(context, given, sweep, part_of(sweep.size, images, image), {products, stride});
        }
      }
    });
  };
}

// By the cycles for one image, so that the batch has no say.
template <class T>
bool should_multiply_first(const Convolution& given) {
  const Int taps = given.w.size(2), ins = given.in.channels, outs = given.out.channels;
  const Int vectors = ceil_div(outs, kLanes<T>), all = ceil_div(taps * outs, kLanes<T>);
  const double terms = double(given.out.pixels) * given.window.live / given.window.sweeps.size();
  const double in_place = terms * vectors * ins * (pairs_up<T>(outs) ? 0.4 : 0.8);
  const double first = 0.6 * given.in.pixels * ins * all + 4.0 * terms * vectors;
  return given.unknown != Unknown::kWeights && given.groups == 1 &&
         given.in.pixels * (all + 1) * kVectorBytes <= 256 * 1024 && first < in_place;
}

}  // namespace

bool suits_narrow(const Convolution& given) {
  // With a long stride, most of a line would be copied for nothing.
  return given.out.channels / given.groups <= 16 && given.window.sweeps[0].stride <= 8;
}

template <class T>
Kernel narrow(Arguments& arguments, const Convolution& given) {
  if (should_multiply_first<T>(given)) return multiply_first<T>(arguments, given);
  return Narrow<T>(arguments, given);
}

template Kernel narrow<float>(Arguments&, const Convolution&);
template Kernel narrow<double>(Arguments&, const Convolution&);

}  // namespace ortdata
