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
  Int apart = 0, piece = 0;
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

  // Some pieces of the channels. `to` is the row of the first patch in the first of those.
  template <Transform Kind>
  void transform_patches(const Context& context, Range patches, const Points& layout, Range pieces,
                         float* to) const {
    constexpr bool are_sources = Kind == Transform::kOfInputs;
    const Rows<float> images(context, are_sources ? in : out);
    const Int size = layout.channels.size, apart = layout.apart, first = pieces.first * size;
    const Int count = layout.channels[pieces.last - 1].last - first;
    // From a pixel to the same one of the next patch but one.
    const Int ahead = 2 * Across * images.stride;
    for (Int patch = patches.first; patch < patches.last; ++patch, to += size) {
      const auto rows = rows_of<are_sources>(patch);
      std::array<const float*, std::tuple_size_v<decltype(rows)>> pixels;
      for (std::size_t i = 0; i < rows.size(); ++i) {
        pixels[i] = rows[i] < 0 ? zeros_.data() : images[rows[i]] + first;
      }
      float* own = to;
      Int left = size;
      along<float>(count, [&](auto at) {
        float* point = own;
        transform<Kind, Down, Across>(
            [&](int i) {
              const bool is_new = !are_sources || i % points_of(Across) < Across;
              if (is_new) __builtin_prefetch(pixels[i] + at.index + ahead, 0, 2);
              return at.read(pixels[i]);
            },
            [&](int, V value) { store(point, value), point += apart; });
        own += kWide;
        if ((left -= kWide) == 0) left = size, own += layout.piece - size;
      });
    }
  }

  Schedule patch_schedule(Arguments& arguments, Int channels) const {
    return arguments.schedule(patches_, kCyclesToMove * patches_ * kPoints * channels / kWide);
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
    const bool is_large = bytes > 1 << 20;
    shares_filters_ = !is_large || patches_ > 2 * out.channels;
    // These pieces set the order of the sums, which for frozen weights is that of any batch.
    const Pieces ins(in.channels, is_large && (given.is_frozen || !shares_filters_) ? 64 : 256,
                     kWide);
    outs_ = Pieces(out.channels, std::min<Int>(kPanel<float>, shares_filters_ ? 64 : 32), kWide);
    // So many patches are worth a pass over the filters, and four times as many fit in the cache.
    const Int least = !shares_filters_ ? 24 : is_large ? 12 : 6;
    while (2 * parts_ * least <= patches_) parts_ *= 2;
    most_ = 4 * least;
    const Int rows = std::min(most_, patches_);
    inputs_ = Points(ins, shares_filters_ ? rows : patches_, kPoints);
    filters_ = Points(outs_, shares_filters_ ? in.channels : ins.size, kPoints);
    sums_ = Points(outs_, rows, kPoints);
    schedule_ = arguments.schedule(parts_ * (shares_filters_ ? 1 : outs_.count), this->work_);
    first_ = shares_filters_
                 ? arguments.schedule(outs_.count * ceil_div(in.channels, kWide), bytes / 8.0)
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
      by_outer(tiles, parts_, [&](Int panel, Range parts) {
        const Int first = part_of(patches_, parts_, parts.first).first;
        const Pieces blocks(part_of(patches_, parts_, parts.last - 1).last - first, most_,
                            kTileRows);
        for (Int block = 0; block < blocks.count; ++block) {
          const Range patches{first + blocks[block].first, first + blocks[block].last};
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
    this->template transform_patches<Transform::kOfInputs>(context, patches, inputs_,
                                                           {0, inputs_.channels.count}, to);
  }

  void transform_filters(const Context& context, Int panel, Range ins, float* to) const {
    const Filters<float> filters{context.data<float>(this->w), this->w.shape[1], kTaps,
                                 this->is_adjoint()};
    const Range outs = outs_[panel];
    const Int apart = filters_.apart;
    for (Int first = ins.first; first < ins.last; first += kWide) {
      const Range some{first, std::min(first + kWide, ins.last)};
      alignas(64) float taps[kWide][kTaps][kPanel<float>];
      filters.read(outs, some, this->slots_.data(), taps[0][0], kTaps * kPanel<float>,
                   kPanel<float>);
      for (Int i = 0; i < size_of(some); ++i) {
        for (Int at = 0; at < size_of(outs); at += kWide) {
          float* point = to + (first - ins.first + i) * outs_.size + at;
          transform<Transform::kOfFilter, Down, Across>(
              [&](int tap) { return load(taps[i][tap] + at); },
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
          if (rows[i] < 0) continue;
          write.prefetch(rows[i] + 2 * Across, outs.first + at.index);
          write(at, rows[i], outs.first, values[i] + shift);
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
  // A tile is a part of the patches, and unless the filters are shared, one panel of those. A
  // thread takes the patches of its tiles together, up to `most_` at a time.
  Pieces outs_;
  Int parts_ = 1, most_;
  Points inputs_, filters_, sums_;
  Schedule first_, schedule_;
  Workspace inputs_memory_, filters_memory_, sums_memory_;
};

// A tile is a part of the patches, a piece of the channels and a panel of filters. Few patches are
// all transformed first. Of many, a thread transforms each part that it comes to.
template <int Down, int Across>
class WinogradWeights : Patches<Down, Across> {
  using Base = Patches<Down, Across>;
  using Base::in, Base::out, Base::kPoints, Base::kTaps, Base::patches_, Base::w;

 public:
  WinogradWeights(Arguments& arguments, const Convolution& given) : Base(given) {
    shares_patches_ = patches_ <= std::max(in.channels + out.channels, 2 * kBlock);
    const Pieces ins(in.channels, shares_patches_ && patches_ < kBlock ? 16 : 48, kWide);
    const Pieces outs(out.channels, kPanel<float>, kWide);
    const Int pairs = ins.count * outs.count;
    const Int most = shares_patches_ ? ceil_div(kEnoughTiles / 4, pairs) : kEnoughTiles;
    parts_ = arguments.parts(std::min(patches_ / 32, most), this->work_, 1.0 * w.size() / kWide);
    const Int rows = shares_patches_ ? patches_ : kBlock;
    inputs_ = Points(ins, rows, kPoints), grads_ = Points(outs, rows, kPoints);
    products_ = Points(outs, ins.size, kPoints);
    writes_at_once_ = shares_patches_ && parts_ == 1;
    if (!writes_at_once_) sums_ = Panels<float>(arguments, w, 1, false, outs, parts_, this->slots_);
    first_ = this->patch_schedule(arguments, in.channels + out.channels);
    schedule_ = arguments.schedule(parts_ * (shares_patches_ ? pairs : ins.count), this->work_);
    const Int threads = schedule_.threads;
    inputs_memory_ =
        arguments.workspace(shares_patches_ ? ins.count : threads, inputs_.piece * sizeof(float));
    grads_memory_ = arguments.workspace(shares_patches_ ? 1 : threads, grads_.bytes());
    products_memory_ = arguments.workspace(threads, products_.piece * sizeof(float));
  }

  void operator()(Context& context) const {
    const Int pieces = inputs_.channels.count, panels = grads_.channels.count;
    if (shares_patches_) {
      context.parallel(first_, [&](Tiles tiles) {
        transform_inputs(context, {tiles.first, tiles.last}, {0, pieces}, 0, tiles.first);
        transform_grads(context, {tiles.first, tiles.last}, 0, tiles.first);
      });
    }
    context.parallel(schedule_, [&](Tiles tiles) {
      by_outer(tiles, pieces, [&](Int outer, Range some) {
        if (!shares_patches_) return run_part(context, tiles.thread, outer, some);
        const Int part = outer / panels;
        for (Int piece = some.first; piece < some.last; ++piece) {
          contract(context, tiles.thread, part_of(patches_, parts_, part),
                   {part, piece, outer % panels}, false);
        }
      });
    });
    if (!writes_at_once_) sums_.unpack(context, kTaps);
  }

 private:
  static constexpr Int kBlock = 64;

  struct Tile {
    Int part, piece, panel;
  };

  void transform_inputs(const Context& context, Range patches, Range pieces, int copy,
                        Int row) const {
    float* const to = context.data<float>(inputs_memory_, copy) + row * inputs_.channels.size;
    this->template transform_patches<Transform::kOfInputs>(context, patches, inputs_, pieces, to);
  }

  void transform_grads(const Context& context, Range patches, int copy, Int row) const {
    float* const to = context.data<float>(grads_memory_, copy) + row * grads_.channels.size;
    this->template transform_patches<Transform::kOfOutputs>(context, patches, grads_,
                                                            {0, grads_.channels.count}, to);
  }

  void run_part(const Context& context, int thread, Int part, Range pieces) const {
    const Range all = part_of(patches_, parts_, part);
    const Pieces blocks(size_of(all), kBlock);
    for (Int block = 0; block < blocks.count; ++block) {
      const Range patches{all.first + blocks[block].first, all.first + blocks[block].last};
      transform_grads(context, patches, thread, 0);
      for (Int piece = pieces.first; piece < pieces.last; ++piece) {
        transform_inputs(context, patches, {piece, piece + 1}, thread, 0);
        for (Int panel = 0; panel < grads_.channels.count; ++panel) {
          contract(context, thread, {0, size_of(patches)}, {part, piece, panel}, block > 0);
        }
      }
    }
  }

  // Sums over some rows of transformed patches.
  void contract(const Context& context, int thread, Range rows, Tile tile, bool adds) const {
    const Pieces &ins = inputs_.channels, &outs = grads_.channels,
                 blocks(size_of(rows), 2 * kBlock);
    const Range channels = ins[tile.piece], filters = outs[tile.panel];
    const Int m = size_of(channels), n = round_up(size_of(filters), kWide), apart = products_.apart;
    const float* inputs =
        context.data<float>(inputs_memory_, shares_patches_ ? tile.piece : thread);
    const float* grads = context.data<float>(grads_memory_, shares_patches_ ? 0 : thread) +
                         tile.panel * grads_.piece;
    float* const products = context.data<float>(products_memory_, thread);
    for (int point = 0; point < kPoints; ++point) {
      for (Int block = 0; block < blocks.count; ++block) {
        const Int row = rows.first + blocks[block].first;
        const Matrix<float> a{inputs + point * inputs_.apart + row * ins.size, 1, ins.size};
        const Matrix<float> b{grads + point * grads_.apart + row * outs.size, outs.size};
        Matmul<float> matmul{m,        n, size_of(blocks[block]), a, b, products + point * apart,
                             outs.size};
        multiply_in_cache(block ? matmul.accumulating() : matmul);
      }
    }
    // The taps of a filter can take the places of its first points.
    float* const sums =
        writes_at_once_ ? products : sums_.row(context, tile.panel, 0, channels.first, tile.part);
    const Int tap_stride = writes_at_once_ ? apart : in.channels * outs.size;
    // Lanes past the last filter hold anything, and are never written to the weights.
    for (Int at = 0; at < m * outs.size; at += kWide) {
      transform<Transform::kToFilter, Down, Across>(
          [&](int i) { return load(products + i * apart + at); },
          [&](int tap, V value) {
            float* const to = sums + tap * tap_stride + at;
            store(to, adds ? load(to) + value : value);
          });
    }
    if (!writes_at_once_) return;
    const Filters<float> result{context.data<float>(w), in.channels, kTaps, false};
    result.write(filters, channels, this->slots_.data(), sums, outs.size, tap_stride);
  }

  bool shares_patches_, writes_at_once_;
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
