// LayerNorm and RMSNorm, which standardise rows, and BatchNorm, which standardises channels.
#include <cmath>

#include "core/kernel.h"

namespace ortdata {
namespace {

// Gives the rows with a mean square of one, and the factor that each took.
template <class T>
Kernel standardise(Arguments& arguments) {
  const View x = arguments.dense(kTypeOf<T>);
  const Int rows = x.shape[0], length = x.shape[1];
  const View unit = arguments.dense(x.type, {rows, length}),
             factors = arguments.dense(x.type, {rows});
  const T epsilon = arguments.real();
  const bool centres = arguments.integer();
  require(x.rank == 2, "a matrix");
  const Schedule schedule = arguments.schedule(rows, x.size());
  return [=](Context& context) {
    context.parallel(schedule, [&](Tiles tiles) {
      for (Int row = tiles.first; row < tiles.last; ++row) {
        const T* from = context.data<T>(x) + row * length;
        T* to = context.data<T>(unit) + row * length;
        const T mean =
            centres ? sum_along<T>(length, [&](auto at) { return at.read(from); }) / length : 0;
        const auto square = [&](auto at) {
          return (at.read(from) - mean) * (at.read(from) - mean);
        };
        const T factor = context.data<T>(factors)[row] =
            1 / std::sqrt(T(sum_along<T>(length, square) / length) + epsilon);
        along<T>(length, [&](auto at) { at.write(to, (at.read(from) - mean) * factor); });
      }
    });
  };
}
ORTDATA_FLOAT_KERNEL(standardise);

template <class T>
Kernel standardise_gradient(Arguments& arguments) {
  const View grad = arguments.dense(kTypeOf<T>);
  const Int rows = grad.shape[0], length = grad.shape[1];
  const View unit = arguments.dense(grad.type, {rows, length}),
             factors = arguments.dense(grad.type, {rows});
  const View result = arguments.dense(grad.type, {rows, length});
  const bool centres = arguments.integer();
  require(grad.rank == 2, "a matrix");
  const Schedule schedule = arguments.schedule(rows, grad.size());
  return [=](Context& context) {
    context.parallel(schedule, [&](Tiles tiles) {
      for (Int row = tiles.first; row < tiles.last; ++row) {
        const T *g = context.data<T>(grad) + row * length,
                *u = context.data<T>(unit) + row * length;
        T* to = context.data<T>(result) + row * length;
        const T mean =
            centres ? sum_along<T>(length, [&](auto at) { return at.read(g); }) / length : 0;
        const T outward =
            sum_along<T>(length, [&](auto at) { return at.read(g) * at.read(u); }) / length;
        const T factor = context.data<T>(factors)[row];
        along<T>(length, [&](auto at) {
          at.write(to, (at.read(g) - (at.read(u) * outward + mean)) * factor);
        });
      }
    });
  };
}
ORTDATA_FLOAT_KERNEL(standardise_gradient);

// One channel of a tensor of (rows, channels, pixels).
template <class T>
struct Channel {
  Int rows, stride, pixels, start;

  Channel(const View& x, Int channel)
      : rows(x.shape[0]), stride(x.size(1)), pixels(x.shape[2]), start(channel * pixels) {}

  double count() const { return std::max(double(rows) * pixels, 1.0); }

  template <class Term>
  ORTDATA_INLINE double sum(Term term) const {
    double result = 0;
    for (Int row = 0; row < rows; ++row) {
      result += sum_along<T>(pixels, [&](auto at) { return term(at, start + row * stride); });
    }
    return result;
  }

  template <class Visit>
  ORTDATA_INLINE void each(Visit visit) const {
    for (Int row = 0; row < rows; ++row)
      along<T>(pixels, [&](auto at) { visit(at, start + row * stride); });
  }
};

template <class T>
Kernel batch_norm(Arguments& arguments) {
  const View x = arguments.dense(kTypeOf<T>);
  const Int channels = x.shape[1];
  const auto vector = [&] { return arguments.dense(x.type, {channels}); };
  const View scale = vector(), bias = vector(), y = arguments.dense(x.type), means = vector(),
             variances = vector();
  const T epsilon = arguments.real();
  require(x.rank == 3 && y.has_shape_of(x), "tensors of (rows, channels, pixels)");
  const Schedule schedule = arguments.schedule(channels, x.size());
  return [=](Context& context) {
    const T* from = context.data<T>(x);
    T* to = context.data<T>(y);
    context.parallel(schedule, [&](Tiles tiles) {
      for (Int index = tiles.first; index < tiles.last; ++index) {
        const Channel<T> channel(x, index);
        const T mean =
            channel.sum([&](auto at, Int row) { return at.read(from + row); }) / channel.count();
        const auto centred = [=](auto at, Int row) { return at.read(from + row) - mean; };
        const T variance = channel.sum([&](auto at, Int row) {
          return centred(at, row) * centred(at, row);
        }) / channel.count();
        const T gain = context.data<T>(scale)[index] / std::sqrt(variance + epsilon),
                shift = context.data<T>(bias)[index];
        channel.each(
            [=](auto at, Int row) { at.write(to + row, centred(at, row) * gain + shift); });
        context.data<T>(means)[index] = mean, context.data<T>(variances)[index] = variance;
      }
    });
  };
}
ORTDATA_FLOAT_KERNEL(batch_norm);

template <class T>
Kernel batch_norm_gradient(Arguments& arguments) {
  const View grad = arguments.dense(kTypeOf<T>), x = arguments.dense(grad.type);
  const Int channels = x.shape[1];
  const auto vector = [&] { return arguments.dense(x.type, {channels}); };
  const View scale = vector(), means = vector(), variances = vector();
  const View grad_x = arguments.dense(x.type), grad_scale = vector(), grad_bias = vector();
  const T epsilon = arguments.real();
  require(x.rank == 3 && grad.has_shape_of(x) && grad_x.has_shape_of(x),
          "tensors of (rows, channels, pixels)");
  const Schedule schedule = arguments.schedule(channels, x.size());
  return [=](Context& context) {
    const T *from = context.data<T>(x), *g = context.data<T>(grad);
    T* to = context.data<T>(grad_x);
    context.parallel(schedule, [&](Tiles tiles) {
      for (Int index = tiles.first; index < tiles.last; ++index) {
        const Channel<T> channel(x, index);
        const T mean = context.data<T>(means)[index],
                precision = 1 / std::sqrt(context.data<T>(variances)[index] + epsilon);
        const auto centred = [=](auto at, Int row) { return at.read(from + row) - mean; };
        const T of_bias = channel.sum([&](auto at, Int row) { return at.read(g + row); });
        const T of_scale = channel.sum([&](auto at, Int row) {
          return at.read(g + row) * centred(at, row);
        }) * precision;
        const T shift = of_bias / channel.count(), outward = of_scale * precision / channel.count();
        const T gain = context.data<T>(scale)[index] * precision;
        channel.each([=](auto at, Int row) {
          at.write(to + row, (at.read(g + row) - (centred(at, row) * outward + shift)) * gain);
        });
        context.data<T>(grad_scale)[index] = of_scale, context.data<T>(grad_bias)[index] = of_bias;
      }
    });
  };
}
ORTDATA_FLOAT_KERNEL(batch_norm_gradient);

}  // namespace
}  // namespace ortdata
