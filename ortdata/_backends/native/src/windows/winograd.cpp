// A 3 x 3 convolution and its two gradients, by Winograd's F(2 x 2, 3 x 3) (Lavin and Gray, 2016).
//
// A patch of 2 x 2 outputs reads 4 x 4 inputs. Transformed, they and the filter meet at 16 points,
// each of which is one matrix product over the channels. Larger patches would lose digits.
#include <array>

#include "kernels/gemm.h"
#include "windows/convolution.h"

namespace ortdata {
namespace {

constexpr int kPoints = 16;
// Images are transposed so many pixels at a time, which stay in the first-level cache.
constexpr Int kStretch = 64;

// Each transform along one axis. The last two of the five are the adjoints of the two before.
struct OfInputs {
  static constexpr int from = 4, to = 4;
  template <class V>
  static ORTDATA_INLINE std::array<V, 4> apply(const V* x) {
    return {x[0] - x[2], x[1] + x[2], x[2] - x[1], x[1] - x[3]};
  }
};
struct OfFilter {
  static constexpr int from = 3, to = 4;
  template <class V>
  static ORTDATA_INLINE std::array<V, 4> apply(const V* x) {
    return {x[0], (x[0] + x[2] + x[1]) / 2, (x[0] + x[2] - x[1]) / 2, x[2]};
  }
};
struct ToOutputs {
  static constexpr int from = 4, to = 2;
  template <class V>
  static ORTDATA_INLINE std::array<V, 2> apply(const V* x) {
    return {x[0] + x[1] + x[2], x[1] - x[2] - x[3]};
  }
};
struct ToFilter {
  static constexpr int from = 4, to = 3;
  template <class V>
  static ORTDATA_INLINE std::array<V, 3> apply(const V* x) {
    return {x[0] + (x[1] + x[2]) / 2, (x[1] - x[2]) / 2, (x[1] + x[2]) / 2 + x[3]};
  }
};
struct OfOutputs {
  static constexpr int from = 2, to = 4;
  template <class V>
  static ORTDATA_INLINE std::array<V, 4> apply(const V* x) {
    return {x[0], x[0] + x[1], x[0] - x[1], -x[1]};
  }
};

// Along both axes. `read` and `write` take places in a square, row by row.
template <class Transform, class Read, class Write>
ORTDATA_INLINE void transform(Read read, Write write) {
  constexpr int from = Transform::from, to = Transform::to;
  decltype(read(0)) line[from], half[to][from];
#pragma GCC unroll 4
  for (int column = 0; column < from; ++column) {
#pragma GCC unroll 4
    for (int row = 0; row < from; ++row) line[row] = read(row * from + column);
    const auto made = Transform::apply(line);
#pragma GCC unroll 4
    for (int row = 0; row < to; ++row) half[row][column] = made[row];
  }
#pragma GCC unroll 4
  for (int row = 0; row < to; ++row) {
    const auto made = Transform::apply(half[row]);
#pragma GCC unroll 4
    for (int column = 0; column < to; ++column) write(row * to + column, made[column]);
  }
}

// An odd number of cache lines, so that what lies so far apart spreads over the cache.
template <class T>
Int spread(Int length) {
  return (ceil_div(length, 64 / sizeof(T)) | 1) * (64 / sizeof(T));
}

// The images on one side of the filters. A task copies some with their channels last.
template <class T>
struct Side {
  View view;
  Int channels, height, width, pixels, stride, point_stride;
  Workspace copies, points;

  explicit Side(const View& given)
      : view(given),
        channels(given.shape[1]),
        height(given.shape[2]),
        width(given.shape[3]),
        pixels(height * width),
        stride(spread<T>(channels)) {}

  // The copies begin with one pixel more, which stands for all those outside an image.
  void reserve(Arguments& arguments, int tasks, Int images, Int patches) {
    point_stride = spread<T>(patches * stride);
    copies = arguments.workspace(tasks, (images * pixels + 1) * stride * sizeof(T));
    points = arguments.workspace(tasks, kPoints * point_stride * sizeof(T));
  }

  template <bool IsInward>
  void copy(const Context& context, int task, Int first, Int count) const {
    T *near = context.data<T>(copies, task), *far = context.data<T>(view) + first * view.size(1);
    std::fill_n(near, stride, 0);
    for (near += stride; count > 0; --count, near += pixels * stride, far += view.size(1)) {
      for (Int pixel = 0; pixel < pixels; pixel += kStretch) {
        const Int some = std::min(kStretch, pixels - pixel);
        for (Int channel = 0; channel < channels; channel += kLanes<T>) {
          const Int lanes = std::min<Int>(kLanes<T>, channels - channel);
          T *own = near + pixel * stride + channel, *plane = far + channel * pixels + pixel;
          IsInward ? copy_transposed(plane, pixels, own, stride, lanes, some)
                   : copy_transposed(own, stride, plane, pixels, some, lanes);
        }
      }
    }
  }

  template <int Size>
  ORTDATA_INLINE std::array<T*, Size * Size> square(T* own, Int image, Int top, Int left) const {
    std::array<T*, Size * Size> found;
#pragma GCC unroll 16
    for (int i = 0; i < Size * Size; ++i) {
      const Int row = top + i / Size, column = left + i % Size;
      const bool is_inside = 0 <= row && row < height && 0 <= column && column < width;
      found[i] = own + (is_inside ? 1 + image * pixels + row * width + column : 0) * stride;
    }
    return found;
  }
};

template <class T>
class Winograd : Convolution {
 public:
  // The input's gradient is the convolution of the output's with the filters turned round.
  Winograd(Arguments& arguments, const Convolution& given)
      : Convolution(given),
        is_turned_(unknown == Unknown::kInput),
        in_(is_turned_ ? y : x),
        out_(is_turned_ ? x : y),
        top_(is_turned_ ? 2 - window.margins[0] : window.margins[0]),
        left_(is_turned_ ? 2 - window.margins[1] : window.margins[1]),
        across_(ceil_div(out_.width, 2)),
        patches_(across_ * ceil_div(out_.height, 2)) {
    tasks_ = arguments.tasks(images, 2.0 * out_.view.size() * in_.channels / kLanes<T>);
    // The larger the filters are, the more patches should share one pass over them.
    const Int aim = std::clamp<Int>(round_up(std::min(channels, filters), 48), 48, 192);
    together_ = std::min(ceil_div(aim, patches_), ceil_div(images, tasks_));
    block_ = round_up(ceil_div(together_ * patches_, std::max<Int>(patches_ / aim, 1)), 6);
    for (Side<T>* side : {&in_, &out_}) side->reserve(arguments, tasks_, together_, block_);
    const bool sums = unknown == Unknown::kWeights;
    filter_stride_ =
        spread<T>(sums ? channels * out_.stride : packed_size<T>(out_.channels, in_.channels));
    filters_ = arguments.workspace(sums ? tasks_ : 1, kPoints * filter_stride_ * sizeof(T));
    packing_ = arguments.workspace(tasks_, sums ? gemm_workspace(filters, block_, sizeof(T)) : 0);
  }

  void operator()(Context& context) const {
    const bool sums = unknown == Unknown::kWeights;
    if (!sums) transform_filters(context);
    context.parallel(tasks_, images, [&](Share share) {
      for (Int image = share.first; image < share.last; image += together_) {
        const Int count = std::min(together_, share.last - image);
        in_.template copy<true>(context, share.task, image, count);
        if (sums) out_.template copy<true>(context, share.task, image, count);
        for (Int first = 0; first < count * patches_; first += block_) {
          const Share block{share.task, first, std::min(first + block_, count * patches_)};
          transform_patches<OfInputs>(context, block, in_, top_, left_);
          sums ? add_to_sums(context, block, image == share.first && first == 0)
               : filter(context, block);
        }
        if (!sums) out_.template copy<false>(context, share.task, image, count);
      }
    });
    if (sums) gather_sums(context);
  }

 private:
  // Calls `visit` with each patch's pixels, and its place at the first point.
  template <int Size, class Visit>
  ORTDATA_INLINE void each_patch(const Context& context, Share block, const Side<T>& side, Int top,
                                 Int left, Visit visit) const {
    T *copies = context.data<T>(side.copies, block.task),
      *points = context.data<T>(side.points, block.task);
    Int image = block.first / patches_, row = block.first % patches_ / across_,
        column = block.first % across_;
    for (Int patch = block.first; patch < block.last; ++patch, points += side.stride) {
      visit(side.template square<Size>(copies, image, 2 * row - top, 2 * column - left), points);
      if (++column == across_) column = 0, ++row;
      if (row * across_ == patches_) row = 0, ++image;
    }
  }

  // Here and below, the lanes past the last channel hold anything, and no product reads them.
  template <class Transform>
  void transform_patches(const Context& context, Share block, const Side<T>& side, Int top,
                         Int left) const {
    const Int count = side.channels, apart = side.point_stride;
    each_patch<Transform::from>(context, block, side, top, left, [&](const auto& pixels, T* to) {
      for (Int at = 0; at < count; at += kLanes<T>) {
        transform<Transform>([&](int i) { return load(pixels[i] + at); },
                             [&](int i, Vector<T> value) { store(to + i * apart + at, value); });
      }
    });
  }

  void filter(const Context& context, Share block) const {
    const Int count = out_.channels, apart = out_.point_stride;
    for (int point = 0; point < kPoints; ++point) {
      multiply_packed<T>(
          {block.last - block.first,
           count,
           in_.channels,
           {context.data<T>(in_.points, block.task) + point * in_.point_stride, in_.stride},
           {context.data<T>(filters_, 0) + point * filter_stride_},
           context.data<T>(out_.points, block.task) + point * apart,
           out_.stride,
           // Each of a patch's outputs takes this point once.
           {point == 5 ? context.data<T>(bias) : nullptr, 0}});
    }
    each_patch<2>(context, block, out_, 0, 0, [&](const auto& pixels, const T* from) {
      for (Int at = 0; at < count; at += kLanes<T>) {
        transform<ToOutputs>([&](int i) { return load(from + i * apart + at); },
                             [&](int i, Vector<T> value) { store(pixels[i] + at, value); });
      }
    });
  }

  void add_to_sums(const Context& context, Share block, bool is_first) const {
    transform_patches<OfOutputs>(context, block, out_, 0, 0);
    for (int point = 0; point < kPoints; ++point) {
      Product<T> product{
          channels,
          filters,
          block.last - block.first,
          {context.data<T>(in_.points, block.task) + point * in_.point_stride, 1, in_.stride},
          {context.data<T>(out_.points, block.task) + point * out_.point_stride, out_.stride},
          context.data<T>(filters_, block.task) + point * filter_stride_,
          out_.stride};
      product.reads_b_in_place = filters <= 128;
      multiply(is_first ? product : product.accumulating(), context.data<T>(packing_, block.task));
    }
  }

  // Calls `visit` with each input channel, and each vector of output channels with its weights.
  template <class Visit>
  void each_filter(const Context& context, Visit visit) const {
    const Int in_stride = is_turned_ ? channels * 9 : 9, out_stride = is_turned_ ? 9 : channels * 9;
    context.parallel(tasks_, ceil_div(out_.channels, kLanes<T>), [&](Share share) {
      for (Int out = share.first * kLanes<T>; out < share.last * kLanes<T>; out += kLanes<T>) {
        const Int lanes = std::min<Int>(kLanes<T>, out_.channels - out);
        for (Int in = 0; in < in_.channels; ++in) {
          visit(in, out, lanes, context.data<T>(w) + in * in_stride + out * out_stride, out_stride);
        }
      }
    });
  }

  void transform_filters(const Context& context) const {
    each_filter(context, [&](Int in, Int out, Int lanes, const T* weights, Int stride) {
      T taps[9][kLanes<T>] = {};
      copy_transposed(weights, stride, taps[0], kLanes<T>, lanes, 9);
      T* to = context.data<T>(filters_, 0) + packed_offset<T>(in, out, in_.channels);
      transform<OfFilter>([&](int i) { return load(taps[is_turned_ ? 8 - i : i]); },
                          [&](int i, Vector<T> value) { store(to + i * filter_stride_, value); });
    });
  }

  void gather_sums(const Context& context) const {
    each_filter(context, [&](Int in, Int out, Int lanes, T* weights, Int stride) {
      T taps[9][kLanes<T>];
      const auto sum = [&](int point) {
        Vector<T> found{};
        for (int task = 0; task < tasks_; ++task) {
          found += load(context.data<T>(filters_, task) + point * filter_stride_ +
                        in * out_.stride + out);
        }
        return found;
      };
      transform<ToFilter>(sum, [&](int i, Vector<T> value) { store(taps[i], value); });
      copy_transposed(taps[0], kLanes<T>, weights, stride, 9, lanes);
    });
  }

  bool is_turned_;
  Side<T> in_, out_;
  // `patches_` are those of one image, with `across_` in each row.
  Int top_, left_, across_, patches_;
  int tasks_;
  // So many images are copied at once, and so many of their patches transformed.
  Int together_, block_;
  Int filter_stride_;
  Workspace filters_, packing_;
};

}  // namespace

template <class T>
bool suits_winograd(const Convolution& given) {
  const View &w = given.w, &y = given.y;
  if (w.rank != 4 || w.shape[2] != 3 || w.shape[3] != 3 || given.x.size() == 0) return false;
  const Int patches = ceil_div(y.shape[2], 2) * ceil_div(y.shape[3], 2);
  const Int images = given.is_frozen ? 16 : given.images;
  // The transforms need many channels and patches to pay, and odd lengths waste part of a patch.
  return given.window.is_gapless && given.groups == 1 &&
         std::min(given.channels, given.filters) >= std::max(2 * kLanes<T>, 16) &&
         images * patches >= 48 && 4 * patches <= 1.5 * y.size(2);
}

template <class T>
Kernel winograd(Arguments& arguments, const Convolution& convolution) {
  return Winograd<T>(arguments, convolution);
}

template bool suits_winograd<float>(const Convolution&);
template bool suits_winograd<double>(const Convolution&);
template Kernel winograd<float>(Arguments&, const Convolution&);
template Kernel winograd<double>(Arguments&, const Convolution&);

}  // namespace ortdata
