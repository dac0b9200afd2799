// A convolution and its two gradients, as matrix products with the input unfolded a tile at a time.
#include "windows/convolution.h"

#include "kernels/gemm.h"

namespace ortdata {
namespace {

// About as many outputs make a tile. Small images share one, so that the weights are read less
// often.
constexpr Int kTileOutputs = 256;

template <class T>
class Tiled : Convolution {
 public:
  Tiled(Arguments& arguments, const Convolution& given) : Convolution(given) {
    depth_ = channels * window.taps.size();
    const Int plane_rows = window.rows.size();
    const double work = double(y.size()) * depth_ / (2 * kLanes<T>);
    tasks_ = arguments.tasks(images * groups, work);
    together_ = std::max<Int>(
        std::min(kTileOutputs / window.outputs, ceil_div(images * groups, tasks_)), 1);
    const Int pieces = ceil_div(window.outputs, kTileOutputs);
    tile_rows_ = together_ > 1 ? plane_rows : ceil_div(plane_rows, pieces);
    const Int columns = together_ * tile_rows_ * window.width;
    // An odd number of cache lines, so that the rows spread over the cache.
    stride_ = (ceil_div(columns + kSlack, 64 / sizeof(T)) | 1) * (64 / sizeof(T));
    padded_size_ = together_ * channels * window.padded_pixels + kSlack;
    const auto space = [&](Int elements) {
      return arguments.workspace(tasks_, elements * sizeof(T));
    };
    padded_ = space(padded_size_), unfolded_ = space(depth_ * stride_),
    staged_ = space(filters * stride_);
    const Int longest = std::max({columns, depth_, filters});
    packing_ = arguments.workspace(tasks_, gemm_workspace(longest, longest, sizeof(T)));
    sums_ = space(unknown == Unknown::kWeights ? w.size() : 0);
  }

  void operator()(Context& context) const {
    context.parallel(tasks_, groups * images, [&](Share share) {
      std::fill_n(context.data<T>(padded_, share.task), padded_size_, 0);
      if (unknown == Unknown::kWeights)
        std::fill_n(context.data<T>(sums_, share.task), w.size(), 0);
      for (Int at = share.first, count; at < share.last; at += count) {
        count = std::min({together_, share.last - at, images - at % images});
        run(context, {share.task, at / images, at % images, count});
      }
    });
    if (unknown == Unknown::kWeights) gather_sums(context);
  }

 private:
  // Some images of one group.
  struct Part {
    int task;
    Int group, image, count;
  };

  template <class Visit>
  void each_plane(const Context& context, Part part, Visit visit) const {
    T* padded = context.data<T>(padded_, part.task);
    for (Int image = part.image; image < part.image + part.count; ++image) {
      for (Int channel = part.group * channels; channel < (part.group + 1) * channels; ++channel) {
        visit(context.data<T>(x) + (image * x.shape[1] + channel) * window.pixels, padded, channel);
        padded += window.padded_pixels;
      }
    }
  }

  // Calls `visit` with each tap of each padded plane, and its place among the unfolded columns.
  template <class Visit>
  void each_tap(const Context& context, Part part, Int length, Visit visit) const {
    const Int taps = window.taps.size();
    for (Int channel = 0; channel < channels; ++channel) {
      for (Int image = 0; image < part.count; ++image) {
        T* padded = context.data<T>(padded_, part.task) +
                    (image * channels + channel) * window.padded_pixels;
        T* columns =
            context.data<T>(unfolded_, part.task) + channel * taps * stride_ + image * length;
        for (Int tap = 0; tap < taps; ++tap)
          visit(padded + window.taps[tap], columns + tap * stride_);
      }
    }
  }

  void run(const Context& context, Part part) const {
    if (unknown == Unknown::kInput) {
      std::fill_n(context.data<T>(padded_, part.task), padded_size_, 0);
    } else {
      each_plane(context, part, [&](T* plane, T* padded, Int) { window.pad(plane, padded); });
    }
    const Int plane_rows = window.rows.size();
    for (Int row = 0; row < plane_rows; row += tile_rows_)
      run_tile(context, part, row, std::min(row + tile_rows_, plane_rows));
    if (unknown != Unknown::kInput) return;
    each_plane(context, part, [&](T* plane, T* padded, Int channel) {
      window.crop(padded, plane);
      if (!bias) return;
      const T shift = context.data<T>(bias)[channel];
      along<T>(window.pixels, [&](auto at) { at.write(plane, at.read(plane) + shift); });
    });
  }

  void run_tile(const Context& context, Part part, Int first_row, Int last_row) const {
    const Int length = (last_row - first_row) * window.width, n = part.count * length;
    T *unfolded = context.data<T>(unfolded_, part.task),
      *workspace = context.data<T>(packing_, part.task);
    T* const own = context.data<T>(y) +
                   (part.image * y.shape[1] + part.group * filters) * window.outputs +
                   first_row * window.width;
    // The tile of y as one matrix, with a row for each filter.
    const bool is_staged = part.count > 1;
    T* const tile = is_staged ? context.data<T>(staged_, part.task) : own;
    const Int tile_stride = is_staged ? stride_ : window.outputs;
    const auto stage = [&] {
      for (Int image = 0; is_staged && image < part.count; ++image) {
        for (Int filter = 0; filter < filters; ++filter) {
          T *far = own + image * y.size(1) + filter * window.outputs,
            *near = tile + filter * stride_ + image * length;
          unknown == Unknown::kOutput ? copy_row(near, far, length) : copy_row(far, near, length);
        }
      }
    };
    const Matrix<T> weights{context.data<T>(w) + part.group * filters * depth_, depth_};
    if (unknown == Unknown::kInput) {
      stage();
      multiply<T>(
          {depth_, n, filters, weights.transposed(), {tile, tile_stride}, unfolded, stride_},
          workspace);
      return each_tap(context, part, length,
                      [&](T* padded, T* row) { window.fold(row, first_row, last_row, padded); });
    }
    each_tap(context, part, length,
             [&](T* padded, T* row) { window.unfold(padded, first_row, last_row, row); });
    if (unknown == Unknown::kOutput) {
      Product<T> product{filters, n, depth_, weights, {unfolded, stride_}, tile, tile_stride};
      if (bias) product.addend = {context.data<T>(bias) + part.group * filters, 1, 0};
      product.reads_b_in_place = filters <= 128;
      multiply(product, workspace);
      return stage();
    }
    // The gradient is summed transposed, which packs the tile of y and not the larger one of x.
    stage();
    T* sums = context.data<T>(sums_, part.task) + part.group * filters * depth_;
    multiply(
        Product<T>{depth_, filters, n, {unfolded, stride_}, {tile, 1, tile_stride}, sums, filters}
            .accumulating(),
        workspace);
  }

  // Adds the tasks' sums and transposes them, a band of rows at a time.
  void gather_sums(const Context& context) const {
    const Int bands = ceil_div(depth_, kLanes<T>);
    context.parallel(tasks_, groups * bands, [&](Share share) {
      for (Int band = share.first; band < share.last; ++band) {
        const Int start = band / bands * filters * depth_, row = band % bands * kLanes<T>;
        const Int rows = std::min<Int>(kLanes<T>, depth_ - row), at = start + row * filters;
        T* sums = context.data<T>(sums_, 0) + at;
        for (int task = 1; task < tasks_; ++task) {
          add_row(context.data<T>(sums_, task) + at, sums, rows * filters);
        }
        copy_transposed(sums, filters, context.data<T>(w) + start + row, depth_, rows, filters);
      }
    });
  }

  int tasks_;
  Int depth_, together_, tile_rows_, stride_, padded_size_;
  Workspace padded_, unfolded_, staged_, packing_, sums_;
};

template <class T>
Kernel convolution(Arguments& arguments) {
  const View x = arguments.dense(kTypeOf<T>), w = arguments.dense(x.type),
             y = arguments.dense(x.type);
  const std::string_view name = arguments.word();
  const Unknown unknown = name == "y"   ? Unknown::kOutput
                          : name == "x" ? Unknown::kInput
                                        : Unknown::kWeights;
  const View bias = arguments.optional_view();
  const Int groups = arguments.integer();
  const bool is_frozen = arguments.integer();
  require(groups > 0 && w.rank == x.rank && w.rank > 2 && w.shape[0] % groups == 0,
          "filters in whole groups");
  const Convolution found{x,
                          w,
                          y,
                          unknown,
                          bias,
                          groups,
                          Window(arguments, x, y),
                          x.shape[0],
                          w.shape[1],
                          w.shape[0] / groups,
                          is_frozen};
  require(x.shape[1] == found.channels * groups && y.shape[1] == w.shape[0] &&
              w.size(2) == Int(found.window.taps.size()),
          "weights that fit its channels");
  require(!bias || (bias.type == x.type && bias.is_dense() &&
                    bias.size() == (unknown == Unknown::kInput ? x : y).shape[1]),
          "a bias for each channel");
  if (found.channels == 1 && found.filters == 1 &&
      found.window.padded_pixels <= 10 * found.window.outputs + 64) {
    return depthwise<T>(arguments, found);
  }
  return suits_winograd<T>(found) ? winograd<T>(arguments, found) : Tiled<T>(arguments, found);
}
ORTDATA_FLOAT_KERNEL(convolution);

}  // namespace
}  // namespace ortdata
