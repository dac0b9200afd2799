// A convolution and its two gradients, as matmuls with the source unfolded a tile at a time.
#include "windows/convolution.h"

#include "kernels/gemm.h"
#include "windows/filters.h"

namespace ortdata {
namespace {

// Some columns of the unfolded source: whole taps, or some channels of one.
struct Chunk {
  Range taps, channels;

  Int size() const { return size_of(taps) * size_of(channels); }
};

// At least one, and none of more than `limit` columns.
std::vector<Chunk> chunks_of(const Sweep& sweep, Int channels, Int limit) {
  const Int count = sweep.taps.size();
  if (count * channels == 0) return {{{0, 0}, {0, 0}}};
  const Pieces taps(count, limit / channels, sweep.inner * channels <= limit ? sweep.inner : 1);
  const Pieces parts(channels, limit, 16);
  std::vector<Chunk> chunks;
  for (Int i = 0; i < taps.count * parts.count; ++i) {
    chunks.push_back({taps[i / parts.count], parts[i % parts.count]});
  }
  return chunks;
}

// Whether each target reads only the source's row of its own number.
bool is_pointwise(const Convolution& given) {
  const auto is_plain = [](Window::Axis axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.before == 0;
  };
  return given.in.pixels == given.out.pixels &&
         std::equal(given.in.shape + 2, given.in.shape + given.in.rank, given.out.shape + 2) &&
         std::all_of(given.window.axes.begin(), given.window.axes.end(), is_plain);
}

// Writes a row for each target, of what its taps see. A vector's worth after each row is spoilt.
template <class T>
void unfold(const Sweep& sweep, Range targets, Chunk chunk, Rows<T> source, T* unfolded,
            Int row_stride) {
  const Int channels = size_of(chunk.channels), stride = sweep.stride, dilation = sweep.dilation;
  const bool is_gapless = dilation == 1 && source.stride == channels;
  source.data += chunk.channels.first;
  sweep.each_segment(targets, [&](const Segment& segment) {
    for (Int tap = chunk.taps.first, taps; tap < chunk.taps.last; tap += taps) {
      const Int inner = tap % sweep.inner, line = segment.lines[tap / sweep.inner];
      taps = std::min(sweep.inner - inner, chunk.taps.last - tap);
      const Int length = line < 0 ? 0 : sweep.length;
      const T* const from = source[segment.image + std::max<Int>(line, 0)];
      T* to = unfolded + (segment.index - targets.first) * row_stride +
              (tap - chunk.taps.first) * channels;
      const Int origin = sweep.start + inner * dilation, run = taps * channels;
      for (Int i = segment.range.first; i < segment.range.last;) {
        const Int start = origin + i * stride;
        if (is_gapless && start >= 0 && start + taps <= length) {
          const Int inside = stride == 1 ? length - taps - start : (length - taps - start) / stride;
          const Int count = std::min(segment.range.last - i, inside + 1);
          copy_rows<T>({from + start * channels, stride * channels}, {to, row_stride}, count, run);
          i += count, to += count * row_stride;
          continue;
        }
        for (Int j = 0, at = start; j < taps; ++j, at += dilation) {
          if (0 <= at && at < length) {
            copy_rows<T>({from + at * source.stride, 0}, {to + j * channels, 0}, 1, channels);
          } else {
            for (Int k = 0; k < channels; k += kLanes<T>) store(to + j * channels + k, Vector<T>{});
          }
        }
        ++i, to += row_stride;
      }
    }
  });
}

// A tile is a block of targets and a panel of filters.
template <class T>
class Direct : Convolution {
 public:
  Direct(Arguments& arguments, const Convolution& given)
      : Convolution(given),
        ins_(in.channels / groups),
        is_pointwise_(is_pointwise(given)),
        is_staged_(is_adjoint() && std::any_of(window.axes.begin(), window.axes.end(),
                                               [](Window::Axis axis) { return axis.stride > 1; })),
        is_packed_(!is_pointwise_ || out.rows() > kFewRows || w.size() < 16 * 1024),
        outs_(out.channels / groups, kPanel<T>, kLanes<T>) {
    if (is_packed_) panels_ = Panels<T>(arguments, w, groups, is_adjoint(), outs_, 1, window.slots);
    Int depth = 0;
    for (const Sweep& sweep : window.sweeps) {
      chunks_.push_back(chunks_of(sweep, ins_, is_pointwise_ ? 512 : 576));
      depth = std::max(depth, chunks_.back()[0].size());
    }
    stride_ = spread<T>(depth + kLanes<T>);
    // The larger the weights are, the more targets should share one pass over them.
    const Int rows = !is_packed_                                       ? kFewRows
                     : w.size() / groups * Int(sizeof(T)) > 256 * 1024 ? 96
                                                                       : 48;
    blocks_ = ceil_div(window.sweeps[0].size, rows);
    const double work = double(out.size()) / kLanes<T> *
                        (kCyclesToMove + 0.5 * ins_ * window.live / window.sweeps.size());
    schedule_ = arguments.schedule(blocks_ * groups * outs_.count, work);
    const auto space = [&](Int columns) {
      return arguments.workspace(schedule_.threads, rows * columns * sizeof(T));
    };
    unfolded_ = space(is_pointwise_ ? 0 : stride_), staged_ = space(is_staged_ ? out.channels : 0);
    packing_ = arguments.workspace(schedule_.threads,
                                   is_packed_ ? 0 : gemm_workspace(outs_.length, depth, sizeof(T)));
  }

  void operator()(Context& context) const {
    if (is_packed_) panels_.pack(context);
    context.parallel(schedule_, [&](Tiles tiles) {
      by_outer(tiles, outs_.count, [&](Int outer, Range panels) {
        for (std::size_t sweep = 0; sweep < window.sweeps.size(); ++sweep) {
          run(context, tiles.thread, sweep, outer / groups, outer % groups, panels);
        }
      });
    });
  }

 private:
  // So few targets of a pointwise convolution are one block. Its matmul packs the weights as it
  // goes,
  // which hides their way from memory, and gives the same bits.
  static constexpr Int kFewRows = 128;

  void run(const Context& context, int thread, Int index, Int block, Int group,
           Range panels) const {
    const Sweep& sweep = window.sweeps[index];
    const Range targets = sweep.share(blocks_, block, kTileRows);
    if (size_of(targets) == 0) return;
    const Int first = outs_[panels.first].first, count = outs_[panels.last - 1].last - first;
    const Int column = group * outs_.length + first;
    const Rows<T> source = Rows<T>(context, in).from(group * ins_);
    const Rows<T> result = is_staged_ ? Rows<T>(context.data<T>(staged_, thread), out.channels)
                                      : Rows<T>(Rows<T>(context, out)[targets.first], out.stride);
    for (const Chunk& chunk : chunks_[index]) {
      Matrix<T> a{source[targets.first] + chunk.channels.first, source.stride};
      if (!is_pointwise_) {
        a = {context.data<T>(unfolded_, thread), stride_};
        unfold(sweep, targets, chunk, source, context.data<T>(unfolded_, thread), stride_);
      }
      const auto matmul = [&](Int from, Int columns, Matrix<T> b) {
        Matmul<T> made{size_of(targets),   columns,      chunk.size(), a, b,
                       result.data + from, result.stride};
        if (bias) made.addend = {context.data<T>(bias) + from, 0};
        if (&chunk != chunks_[index].data()) made.accumulating();
        made.depth = chunk.size();
        return made;
      };
      if (!is_packed_) {
        const Matrix<T> filters{context.data<T>(w) + group * (w.size() / groups), w.shape[1]};
        const Matrix<T> b = is_adjoint() ? filters : filters.transposed();
        multiply(matmul(column, count, b.from(chunk.channels.first, first)),
                 context.data<T>(packing_, thread));
        continue;
      }
      for (Int panel = panels.first; panel < panels.last; ++panel) {
        const T* b = panels_.row(context, group * outs_.count + panel,
                                 sweep.first_slot + chunk.taps.first, chunk.channels.first);
        multiply_in_cache(matmul(group * outs_.length + outs_[panel].first, size_of(outs_[panel]),
                                 {b, outs_.size}));
      }
    }
    if (!is_staged_ && epilogue.is_idle()) return;
    const Writer<T> write(context, out, epilogue);
    sweep.each_segment(targets, [&](const Segment& segment) {
      for (Int i = 0; i < size_of(segment.range); ++i) {
        const T* sums = result[segment.index - targets.first + i] + column;
        const Int row = segment.row + i * sweep.step;
        along<T>(count, [&](auto at) { write(at, row, column, at.read(sums)); });
      }
    });
  }

  Int ins_;
  bool is_pointwise_, is_staged_, is_packed_;
  Pieces outs_;
  Panels<T> panels_;
  std::vector<std::vector<Chunk>> chunks_;
  Int stride_, blocks_;
  Schedule schedule_;
  Workspace unfolded_, staged_, packing_;
};

// A tile is a part of the targets, a chunk of the unfolded source, and a panel of filters.
template <class T>
class DirectWeights : Convolution {
 public:
  DirectWeights(Arguments& arguments, const Convolution& given)
      : Convolution(given),
        ins_(in.channels / groups),
        is_pointwise_(is_pointwise(given)),
        chunks_(chunks_of(window.sweeps[0], ins_, 192)),
        stride_(spread<T>(chunks_[0].size() + kLanes<T>)) {
    const Pieces outs(out.channels / groups, kPanel<T>, kLanes<T>);
    const Int tiles = groups * chunks_.size() * outs.count;
    const double work = double(out.size()) / kLanes<T> * (kCyclesToMove + 0.5 * ins_ * window.live);
    parts_ = arguments.parts(std::min(out.rows() / 32, ceil_div(kEnoughTiles, tiles)), work,
                             2.0 * w.size() / kLanes<T>);
    sums_ = Panels<T>(arguments, w, groups, false, outs, parts_, window.slots);
    schedule_ = arguments.schedule(parts_ * tiles, work);
    unfolded_ = arguments.workspace(schedule_.threads, kRows * stride_ * sizeof(T));
    panel_ = arguments.workspace(schedule_.threads, kRows * outs.size * sizeof(T));
  }

  void operator()(Context& context) const {
    context.parallel(schedule_, [&](Tiles tiles) {
      by_outer(tiles, sums_.outs.count, [&](Int outer, Range panels) {
        const Int chunks = chunks_.size();
        run(context, tiles.thread, outer / chunks / groups, outer / chunks % groups,
            chunks_[outer % chunks], panels);
      });
    });
    sums_.unpack(context, window.live);
  }

 private:
  static constexpr Int kRows = 128;

  void run(const Context& context, int thread, Int part, Int group, Chunk chunk,
           Range panels) const {
    const Range all = part_of(out.rows(), parts_, part);
    const Pieces blocks(size_of(all), kRows), &outs = sums_.outs;
    T *const unfolded = context.data<T>(unfolded_, thread), *const copied =
                                                                context.data<T>(panel_, thread);
    const Rows<T> source = Rows<T>(context, in).from(group * ins_);
    const Rows<T> grad = Rows<T>(context, out).from(group * outs.length);
    for (Int block = 0; block < blocks.count; ++block) {
      const Range targets{all.first + blocks[block].first, all.first + blocks[block].last};
      Matrix<T> a{source[targets.first] + chunk.channels.first, 1, source.stride};
      if (!is_pointwise_ || source.stride * sizeof(T) % 512 == 0) {
        unfold(window.sweeps[0], targets, chunk, source, unfolded, stride_);
        a = {unfolded, 1, stride_};
      }
      for (Int panel = panels.first; panel < panels.last; ++panel) {
        const Range columns = outs[panel];
        Matrix<T> b{grad[targets.first] + columns.first, grad.stride};
        if (size_of(columns) % kLanes<T> ||
            (outs.count > 1 && grad.stride * sizeof(T) % 512 == 0)) {
          copy_rows<T>({b.data, b.row_stride}, {copied, outs.size}, size_of(targets),
                       size_of(columns));
          b = {copied, outs.size};
        }
        T* sums = sums_.row(context, group * outs.count + panel, chunk.taps.first,
                            chunk.channels.first, part);
        const Int n = round_up(size_of(columns), kLanes<T>);
        Matmul<T> matmul{chunk.size(), n, size_of(targets), a, b, sums, outs.size};
        multiply_in_cache(block ? matmul.accumulating() : matmul);
      }
    }
  }

  Int ins_;
  bool is_pointwise_;
  std::vector<Chunk> chunks_;
  Int stride_, parts_;
  Panels<T> sums_;
  Schedule schedule_;
  Workspace unfolded_, panel_;
};

template <class T>
Kernel convolution(Arguments& arguments) {
  const Images x(arguments.view(kTypeOf<T>));
  const View w = arguments.dense(x.type);
  const Images y(arguments.view(x.type));
  const std::string_view name = arguments.word();
  const Unknown unknown = name == "y"   ? Unknown::kOutput
                          : name == "x" ? Unknown::kInput
                                        : Unknown::kWeights;
  const bool is_adjoint = unknown == Unknown::kInput, sums = unknown == Unknown::kWeights;
  const Images &in = is_adjoint ? y : x, &out = is_adjoint ? x : y;
  const Convolution found{in,
                          out,
                          w,
                          unknown,
                          by_channel(arguments, out),
                          Epilogue(arguments, out),
                          arguments.integer(),
                          arguments.integer() != 0,
                          Window(arguments, x, y, is_adjoint)};
  const Int groups = found.groups;
  require(w.rank == x.rank && (groups > 0 ? w.shape[0] % groups : w.shape[0]) == 0,
          "filters in whole groups");
  require(x.channels == w.shape[1] * groups && y.channels == w.shape[0] &&
              w.size(2) == Int(found.window.slots.size()),
          "weights that fit its channels");
  if (out.size() == 0 || (sums && in.size() == 0)) {
    return [=](Context& context) { std::fill_n(context.data<T>(w), sums ? w.size() : 0, 0); };
  }
  if (suits_depthwise(found)) return depthwise<T>(arguments, found);
  if (const int patch = winograd_patch(found)) return winograd(arguments, found, patch);
  if (suits_narrow(found)) return narrow<T>(arguments, found);
  return sums ? Kernel(DirectWeights<T>(arguments, found)) : Direct<T>(arguments, found);
}
ORTDATA_FLOAT_KERNEL(convolution);

}  // namespace
}  // namespace ortdata
