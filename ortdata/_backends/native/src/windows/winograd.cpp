// Filters of 3 or 3 x 3 taps and their two gradients, by Winograd's method, in float32.
//
// Each point is one matmul. Of its operands, the smaller is transformed first, for all threads, and
// the larger a piece at a time, in the cache of the thread that multiplies it.
#include "windows/winograd.h"

#include <cmath>

#include "kernels/gemm.h"
#include "windows/convolution.h"
#include "windows/filters.h"

namespace ortdata {
namespace {

using V = Vector<float>;
constexpr Int kWide = kLanes<float>;
// Frozen weights are treated as for so many images, whatever the batch.
constexpr Int kTypicalImages = 16;

// The patches along one axis. Those of a dilated filter take every so many pixels.
struct Grid {
  Grid(const Convolution& given, int from_last, int patch) {
    const int axis = given.in.rank - 1 - from_last;
    if (axis > 1) {
      const Window::Axis own = given.window.axes[axis - 2];
      sources = given.in.shape[axis], targets = given.out.shape[axis], dilation = own.dilation;
      margin = given.is_adjoint() ? (own.kernel - 1) * dilation - own.before : own.before;
    }
    for (Int first = 0; first < targets; first += patch * dilation) {
      for (Int at = first; at < std::min(first + dilation, targets); ++at) starts.push_back(at);
    }
  }

  Int sources = 1, targets = 1, dilation = 1, margin = 0;
  std::vector<Int> starts;
};

// Transformed values. For each piece of the channels and each point, they are one matrix.
struct Points {
  Points() = default;
  Points(Pieces channels, Int rows, int points)
      : channels(channels), apart(spread<float>(rows * channels.size)), piece(points * apart) {}

  Int bytes() const { return channels.count * piece * sizeof(float); }

  Pieces channels;
  // From one point to the next, and from one piece to the next.
  Int apart, piece;
};

template <int Down, int Across>
class Patches : protected Convolution {
 protected:
  static constexpr int kPoints = points_of(Down) * points_of(Across);
  static constexpr int kTaps = taps_of(Down) * taps_of(Across);

  explicit Patches(const Convolution& given)
      : Convolution(given),
        down_(given, 1, Down),
        across_(given, 0, Across),
        each_image_(down_.starts.size() * across_.starts.size()),
        patches_(in.count * each_image_),
        work_(0.5 * patches_ * kPoints * (in.channels + 8) * (out.channels + 8) / kWide),
        zeros_(std::max(in.channels, out.channels)) {
    for (int tap = 0; tap < kTaps; ++tap) slots_.push_back(is_adjoint() ? kTaps - 1 - tap : tap);
  }

  // The rows of a patch's sources or targets, or -1 for those outside the image.
  template <bool AreSources>
  ORTDATA_INLINE auto rows_of(Int patch) const {
    constexpr int height = AreSources ? points_of(Down) : Down;
    constexpr int width = AreSources ? points_of(Across) : Across;
    const std::uint64_t rows = AreSources ? down_.sources : down_.targets;
    const std::uint64_t columns = AreSources ? across_.sources : across_.targets;
    const Int image = patch / each_image_, own = patch % each_image_,
              each_row = across_.starts.size();
    const Int top = down_.starts[own / each_row] - (AreSources ? down_.margin : 0);
    const Int left = across_.starts[own % each_row] - (AreSources ? across_.margin : 0);
    std::array<Int, height * width> found;
    for (int i = 0; i < height; ++i) {
      const std::uint64_t row = top + i * down_.dilation;
#pragma GCC unroll 6
      for (int j = 0; j < width; ++j) {
        const std::uint64_t column = left + j * across_.dilation;
        found[i * width + j] =
            row < rows && column < columns ? (image * rows + row) * columns + column : -1;
      }
    }
    return found;
  }

  // `to` is the row of the first patch.
  template <Transform Kind>
  void transform_patches(const Context& context, Range patches, const Points& layout,
                         float* to) const {
    constexpr bool are_sources = Kind == Transform::kOfInputs;
    const Rows<float> images(context, are_sources ? in : out);
    const Pieces channels = layout.channels;
    const Int apart = layout.apart;
    for (Int patch = patches.first; patch < patches.last; ++patch, to += channels.size) {
      const auto rows = rows_of<are_sources>(patch);
      std::array<const float*, std::tuple_size_v<decltype(rows)>> pixels;
      for (std::size_t i = 0; i < rows.size(); ++i)
        pixels[i] = rows[i] < 0 ? zeros_.data() : images[rows[i]];
      float* own = to;
      Int left = channels.size;
      along<float>(channels.length, [&](auto at) {
        float* point = own;
        transform<Kind, Down, Across>([&](int i) { return at.read(pixels[i]); },
                                      [&](int, V value) { store(point, value), point += apart; });
        own += kWide;
        if ((left -= kWide) == 0) left = channels.size, own += layout.piece - left;
      });
    }
  }

  Schedule patch_schedule(Arguments& arguments, Int channels) const {
    return arguments.schedule(patches_, 4.0 * patches_ * kPoints * channels / kWide);
  }

  Grid down_, across_;
  Int each_image_, patches_;
  double work_;
  std::vector<float> zeros_;
  std::vector<Int> slots_;
};

template <int Down, int Across>
class Winograd : Patches<Down, Across> {
  using Base = Patches<Down, Across>;
  using Base::bias, Base::in, Base::out, Base::kPoints, Base::kTaps, Base::patches_;

 public:
  Winograd(Arguments& arguments, const Convolution& given) : Base(given) {
    const Int bytes = kPoints * in.channels * out.channels * sizeof(float);
    const Int typical = (given.is_frozen ? kTypicalImages : in.count) * this->each_image_;
    shares_filters_ = bytes <= 1 << 20 || typical > 2 * out.channels;
    const Pieces ins(in.channels, shares_filters_ ? 256 : 64, kWide);
    outs_ = Pieces(out.channels, shares_filters_ ? kPanel<float> : std::min<Int>(kPanel<float>, 32),
                   kWide);
    units_ = Pieces(patches_, !shares_filters_ ? 48 : bytes > 1 << 20 ? 12 : 6, kTileRows);
    together_ = std::max<Int>((!shares_filters_ ? 96 : bytes > 1 << 20 ? 48 : 24) / units_.size, 1);
    const Int rows = std::min(together_ * units_.size, patches_);
    inputs_ = Points(ins, shares_filters_ ? rows : patches_, kPoints);
    filters_ = Points(outs_, shares_filters_ ? in.channels : ins.size, kPoints);
    sums_ = Points(outs_, rows, kPoints);
    schedule_ = arguments.schedule(units_.count * (shares_filters_ ? 1 : outs_.count), this->work_);
    first_ = shares_filters_
                 ? arguments.schedule(outs_.count * ceil_div(in.channels, kWide), bytes / 16.0)
                 : this->patch_schedule(arguments, in.channels);
    const Int threads = schedule_.threads;
    inputs_memory_ = arguments.workspace(shares_filters_ ? threads : 1, inputs_.bytes());
    filters_memory_ = arguments.workspace(shares_filters_ ? outs_.count : threads,
                                          filters_.piece * sizeof(float));
    sums_memory_ = arguments.workspace(threads, sums_.piece * sizeof(float));
  }

  void operator()(Context& context) const {
    context.parallel(first_, [&](Tiles tiles) {
      if (!shares_filters_) {
        float* to = context.data<float>(inputs_memory_, 0) + tiles.first * inputs_.channels.size;
        return transform_inputs(context, {tiles.first, tiles.last}, to);
      }
      by_outer(tiles, ceil_div(in.channels, kWide), [&](Int panel, Range some) {
        const Range ins{some.first * kWide, std::min(some.last * kWide, in.channels)};
        transform_filters(context, panel, ins,
                          context.data<float>(filters_memory_, panel) + ins.first * outs_.size);
      });
    });
    context.parallel(schedule_, [&](Tiles tiles) {
      by_outer(tiles, units_.count, [&](Int panel, Range units) {
        const Pieces blocks(size_of(units), together_);
        for (Int block = 0; block < blocks.count; ++block) {
          const Range patches{units_[units.first + blocks[block].first].first,
                              units_[units.first + blocks[block].last - 1].last};
          if (!shares_filters_) {
            run(context, tiles.thread, patches, panel);
            continue;
          }
          transform_inputs(context, patches, context.data<float>(inputs_memory_, tiles.thread));
          for (Int each = 0; each < outs_.count; ++each) run(context, tiles.thread, patches, each);
        }
      });
    });
  }

 private:
  void transform_inputs(const Context& context, Range patches, float* to) const {
    this->template transform_patches<Transform::kOfInputs>(context, patches, inputs_, to);
  }

  void transform_filters(const Context& context, Int panel, Range ins, float* to) const {
    const Filters<float> filters{context.data<float>(this->w), this->w.shape[1], kTaps,
                                 this->is_adjoint()};
    const Range outs = outs_[panel];
    const Int apart = filters_.apart;
    for (Int first = ins.first; first < ins.last; first += kWide) {
      const Range some{first, std::min(first + kWide, ins.last)};
      for (Int at = outs.first; at < outs.last; at += kWide) {
        alignas(64) float taps[kWide][kTaps][kWide];
        filters.read({at, std::min(at + kWide, outs.last)}, some, this->slots_.data(), taps[0][0],
                     kTaps * kWide, kWide);
        for (Int i = 0; i < size_of(some); ++i) {
          float* point = to + (first - ins.first + i) * outs_.size + at - outs.first;
          transform<Transform::kOfFilter, Down, Across>(
              [&](int tap) { return load(taps[i][tap]); },
              [&](int, V value) { store(point, value), point += apart; });
        }
      }
    }
  }

  void run(const Context& context, int thread, Range patches, Int panel) const {
    const Pieces& ins = inputs_.channels;
    const float* inputs = shares_filters_
                              ? context.data<float>(inputs_memory_, thread)
                              : context.data<float>(inputs_memory_, 0) + patches.first * ins.size;
    float* const sums = context.data<float>(sums_memory_, thread);
    for (Int piece = 0; piece < ins.count; ++piece, inputs += inputs_.piece) {
      float* filters = context.data<float>(filters_memory_, shares_filters_ ? panel : thread);
      if (shares_filters_) {
        filters += ins[piece].first * outs_.size;
      } else {
        transform_filters(context, panel, ins[piece], filters);
      }
      for (int point = 0; point < kPoints; ++point) {
        Matmul<float> matmul{size_of(patches),
                             round_up(size_of(outs_[panel]), kWide),
                             size_of(ins[piece]),
                             {inputs + point * inputs_.apart, ins.size},
                             {filters + point * filters_.apart, outs_.size},
                             sums + point * sums_.apart,
                             outs_.size};
        multiply_in_cache(piece ? matmul.accumulating() : matmul);
      }
    }
    write_outputs(context, patches, outs_[panel], sums);
  }

  void write_outputs(const Context& context, Range patches, Range outs, const float* sums) const {
    const Writer<float> write(context, out, this->epilogue);
    const float* const shifts = bias ? context.data<float>(bias) : this->zeros_.data();
    const Int apart = sums_.apart;
    for (Int patch = patches.first; patch < patches.last; ++patch, sums += outs_.size) {
      const auto rows = this->template rows_of<false>(patch);
      along<float>(size_of(outs), [&](auto at) {
        V values[Down * Across], check{};
        transform<Transform::kToOutputs, Down, Across>(
            [&](int i) { return load(sums + i * apart + at.index); },
            [&](int i, V value) { values[i] = value, check += value; });
        if (Across > 2 && nonzero_lanes(check - check)) {
          mend(context, patch, outs.first + at.index, at.count, values);
        }
        const V shift = at.read(shifts + outs.first);
#pragma GCC unroll 16
        for (int i = 0; i < Down * Across; ++i) {
          if (rows[i] >= 0) write(at, rows[i], outs.first, values[i] + shift);
        }
      });
    }
  }

  // A large patch spreads a NaN or an infinity to outputs that never read it. This computes what is
  // not finite again, term by term.
  __attribute__((noinline)) void mend(const Context& context, Int patch, Int first, Int lanes,
                                      V* values) const {
    const auto rows = this->template rows_of<true>(patch);
    const Rows<float> source(context, in);
    const Int along_filters = this->w.size(1);
    const Int in_stride = this->is_adjoint() ? along_filters : kTaps;
    const Int out_stride = this->is_adjoint() ? kTaps : along_filters;
    for (Int index = 0; index < Down * Across * lanes; ++index) {
      const Int i = index / lanes, lane = index % lanes;
      if (std::isfinite(values[i][lane])) continue;
      float sum = 0;
      for (int tap = 0; tap < kTaps; ++tap) {
        const Int row = rows[(i / Across + tap / 3) * points_of(Across) + i % Across + tap % 3];
        const float* weights =
            context.data<float>(this->w) + (first + lane) * out_stride + this->slots_[tap];
        for (Int at = 0; row >= 0 && at < in.channels && sum == sum; ++at) {
          sum += source[row][at] * weights[at * in_stride];
        }
      }
      values[i][lane] = sum;
    }
  }

  bool shares_filters_;
  // A tile is a unit of patches, and unless the filters are shared, one panel of them. A thread
  // takes so many units `together_`.
  Pieces outs_, units_;
  Int together_;
  Points inputs_, filters_, sums_;
  Schedule first_, schedule_;
  Workspace inputs_memory_, filters_memory_, sums_memory_;
};

// Where there are many patches, a tile is a part of them. Otherwise they are all transformed first,
// and a tile is also a piece of the channels and a panel of filters.
template <int Down, int Across>
class WinogradWeights : Patches<Down, Across> {
  using Base = Patches<Down, Across>;
  using Base::in, Base::out, Base::kPoints, Base::kTaps, Base::patches_, Base::w;

 public:
  WinogradWeights(Arguments& arguments, const Convolution& given) : Base(given) {
    const Pieces ins(in.channels, 48, kWide), outs(out.channels, kPanel<float>, kWide);
    const Int pairs = ins.count * outs.count;
    shares_patches_ = patches_ < std::max(16 * kBlock, 2 * (in.channels + out.channels));
    const Int most = shares_patches_ ? ceil_div(kEnoughTiles / 4, pairs) : kEnoughTiles;
    parts_ = arguments.parts(std::min(patches_ / 32, most), this->work_, 1.0 * w.size() / kWide);
    const Int rows = shares_patches_ ? patches_ : kBlock;
    inputs_ = Points(ins, rows, kPoints), grads_ = Points(outs, rows, kPoints);
    products_ = Points(outs, ins.size, kPoints);
    sums_ = Panels<float>(arguments, w, 1, false, outs, parts_, this->slots_);
    first_ = this->patch_schedule(arguments, in.channels + out.channels);
    schedule_ = arguments.schedule(parts_ * (shares_patches_ ? pairs : 1), this->work_);
    const Int copies = shares_patches_ ? 1 : schedule_.threads;
    inputs_memory_ = arguments.workspace(copies, inputs_.bytes());
    grads_memory_ = arguments.workspace(copies, grads_.bytes());
    products_memory_ = arguments.workspace(schedule_.threads, products_.piece * sizeof(float));
  }

  void operator()(Context& context) const {
    const Int pairs = inputs_.channels.count * grads_.channels.count;
    if (shares_patches_) {
      context.parallel(first_, [&](Tiles tiles) {
        transform_both(context, {tiles.first, tiles.last}, 0, tiles.first);
      });
    }
    context.parallel(schedule_, [&](Tiles tiles) {
      for (Int tile = tiles.first; tile < tiles.last; ++tile) {
        if (shares_patches_) {
          const Range rows = part_of(patches_, parts_, tile / pairs);
          contract(context, tiles.thread, rows, tile / pairs, tile % pairs, false);
          continue;
        }
        const Range all = part_of(patches_, parts_, tile);
        const Pieces blocks(size_of(all), kBlock);
        for (Int block = 0; block < blocks.count; ++block) {
          const Range some = blocks[block];
          transform_both(context, {all.first + some.first, all.first + some.last}, tiles.thread, 0);
          for (Int pair = 0; pair < pairs; ++pair) {
            contract(context, tiles.thread, {0, size_of(some)}, tile, pair, block > 0);
          }
        }
      }
    });
    sums_.unpack(context, kTaps);
  }

 private:
  static constexpr Int kBlock = 64;

  void transform_both(const Context& context, Range patches, int copy, Int row) const {
    this->template transform_patches<Transform::kOfInputs>(
        context, patches, inputs_,
        context.data<float>(inputs_memory_, copy) + row * inputs_.channels.size);
    this->template transform_patches<Transform::kOfOutputs>(
        context, patches, grads_,
        context.data<float>(grads_memory_, copy) + row * grads_.channels.size);
  }

  // Sums over some transformed patches, for one piece of the channels and one panel of filters.
  void contract(const Context& context, int thread, Range rows, Int part, Int pair,
                bool adds) const {
    const Pieces &ins = inputs_.channels, &outs = grads_.channels, blocks(size_of(rows), 128);
    const Int piece = pair % ins.count, panel = pair / ins.count,
              copy = shares_patches_ ? 0 : thread;
    const Int m = size_of(ins[piece]), n = round_up(size_of(outs[panel]), kWide);
    const float* inputs = context.data<float>(inputs_memory_, copy) + piece * inputs_.piece;
    const float* grads = context.data<float>(grads_memory_, copy) + panel * grads_.piece;
    float* const products = context.data<float>(products_memory_, thread);
    const Int apart = products_.apart, tap_stride = in.channels * outs.size;
    for (int point = 0; point < kPoints; ++point) {
      for (Int block = 0; block < blocks.count; ++block) {
        const Int row = rows.first + blocks[block].first;
        Matmul<float> matmul{m,
                             n,
                             size_of(blocks[block]),
                             {inputs + point * inputs_.apart + row * ins.size, 1, ins.size},
                             {grads + point * grads_.apart + row * outs.size, outs.size},
                             products + point * apart,
                             outs.size};
        multiply_in_cache(block ? matmul.accumulating() : matmul);
      }
    }
    float* const sums = sums_.row(context, panel, 0, ins[piece].first, part);
    // Lanes past the last filter hold anything, and are never written to the weights.
    for (Int at = 0; at < m * outs.size; at += kWide) {
      transform<Transform::kToFilter, Down, Across>(
          [&](int i) { return load(products + i * apart + at); },
          [&](int tap, V value) {
            float* const to = sums + tap * tap_stride + at;
            store(to, adds ? load(to) + value : value);
          });
    }
  }

  bool shares_patches_;
  Int parts_;
  Points inputs_, grads_, products_;
  Panels<float> sums_;
  Schedule first_, schedule_;
  Workspace inputs_memory_, grads_memory_, products_memory_;
};

template <int Down, int Across>
Kernel with_patch(Arguments& arguments, const Convolution& given) {
  if (given.unknown == Unknown::kWeights) return WinogradWeights<Down, Across>(arguments, given);
  return Winograd<Down, Across>(arguments, given);
}

bool is_square(const Convolution& given) { return given.w.size(2) == 9; }

}  // namespace

int winograd_patch(const Convolution& given) {
  const std::vector<Window::Axis>& axes = given.window.axes;
  const Int ins = given.in.channels, outs = given.out.channels, taps = given.w.size(2);
  if (given.w.type != Type::kFloat || given.groups > 1 || std::min(ins, outs) < 16 ||
      axes.size() > 2 || axes.back().kernel != 3 || (taps != 3 && taps != 9) ||
      axes[0].stride * axes.back().stride > 1) {
    return 0;
  }
  // In multiplications for each channel and filter, with what the transforms or the packing cost.
  const double images = given.is_frozen ? kTypicalImages : given.in.count;
  double least = images * given.out.pixels * given.window.live * (1 + 4.0 / outs) + 8 * taps;
  int best = 0;
  for (int patch = is_square(given) ? 2 : 4; patch <= 4; patch += 2) {
    const int down = is_square(given) ? patch : 1, points = points_of(down) * points_of(patch);
    const double patches =
        images * Grid(given, 1, down).starts.size() * Grid(given, 0, patch).starts.size();
    const double cost = patches * points * (1.1 + 8.0 / ins + 8.0 / outs) + 8 * taps + 5 * points;
    if (cost < least) least = cost, best = patch;
  }
  return best;
}

Kernel winograd(Arguments& arguments, const Convolution& given, int patch) {
  if (!is_square(given)) return with_patch<1, 4>(arguments, given);
  return patch == 2 ? with_patch<2, 2>(arguments, given) : with_patch<4, 4>(arguments, given);
}

}  // namespace ortdata
