// BatchNorm of images with their channels last, with the residual and the ReLU that follow it.
//
// One pass takes two sums for each channel, in parts, and a second writes the result.
#include "windows/images.h"

namespace ortdata {
namespace {

// So many rows are summed in registers.
constexpr Int kBand = 16;

template <class T>
class Passes {
 public:
  Passes(Arguments& arguments, const Images& x)
      : rows_(x.rows()),
        columns_(x.channels, rows_ < 4096 ? 128 : 512, kLanes<T>),
        stride_(columns_.count * columns_.size) {
    const double work = 2 * kCyclesToMove * x.size() / kLanes<T>;
    parts_ = arguments.parts(rows_ / kBand, work, 32.0 * stride_ / kLanes<T>);
    summing_ = arguments.schedule(parts_ * columns_.count, work);
    joining_ =
        arguments.schedule(ceil_div(x.channels, kLanes<T>), 8.0 * parts_ * stride_ / kLanes<T>);
    writing_ = arguments.schedule(rows_, work);
    sums_ = arguments.workspace(parts_, 2 * stride_ * sizeof(T));
    factors_ = arguments.workspace(3, stride_ * sizeof(T));
  }

  struct Pair {
    Vector<T> first, second;
  };

  // `term(at, column, rows)` gives a band's pair. `join(so_far, done, more, count)` adds that of
  // `count` rows to that of `done`. `finish(at, pair)` gets that of all the rows.
  template <class Term, class Join, class Finish>
  ORTDATA_INLINE void sum(const Context& context, Term term, Join join, Finish finish) const {
    const Int stride = stride_;
    context.parallel(summing_, [&](Tiles tiles) {
      // Backwards, from what was written last, to what the second pass reads first.
      for (Int tile = tiles.last - 1; tile >= tiles.first; --tile) {
        const Range rows = part_of(rows_, parts_, tile / columns_.count),
                    columns = columns_[tile % columns_.count];
        T* const sums = context.data<T>(sums_, tile / columns_.count) + columns.first;
        for (T* each : {sums, sums + stride}) std::fill_n(each, columns_.size, 0);
        for (Int row = rows.first; row < rows.last; row += kBand) {
          const Range band{row, std::min(row + kBand, rows.last)};
          along<T>(size_of(columns), [&](auto at) {
            T* const own = sums + at.index;
            const Pair found = join(Pair{load(own), load(own + stride)}, row - rows.first,
                                    term(at, columns.first, band), size_of(band));
            store(own, found.first), store(own + stride, found.second);
          });
        }
      }
    });
    context.parallel(joining_, [&](Tiles tiles) {
      for (Int column = tiles.first * kLanes<T>; column < tiles.last * kLanes<T>;
           column += kLanes<T>) {
        Pair found{};
        for (Int part = 0; part < parts_ && rows_; ++part) {
          const T* own = context.data<T>(sums_, part) + column;
          const Range rows = part_of(rows_, parts_, part);
          found = join(found, rows.first, Pair{load(own), load(own + stride)}, size_of(rows));
        }
        finish(Place<T, false>{column, std::min<Int>(kLanes<T>, columns_.length - column)}, found);
      }
    });
  }

  template <class Visit>
  ORTDATA_INLINE void each(const Context& context, Visit visit) const {
    context.parallel(writing_, [&](Tiles tiles) {
      const Visit own = visit;
      const Int channels = columns_.length;
      for (Int row = tiles.first; row < tiles.last; ++row) {
        along<T>(channels, [&](auto at) { own(at, row); });
      }
    });
  }

  // Room for a number for each channel.
  T* factors(const Context& context, int index) const { return context.data<T>(factors_, index); }
  T count() const { return std::max<Int>(rows_, 1); }

 private:
  Int rows_;
  Pieces columns_;
  Int stride_, parts_;
  Schedule summing_, joining_, writing_;
  Workspace sums_, factors_;
};

template <class T>
Kernel image_norm(Arguments& arguments) {
  using Pair = typename Passes<T>::Pair;
  const Images x(arguments.view(kTypeOf<T>));
  const auto vector = [&] { return arguments.dense(x.type, {x.channels}); };
  const View scale = vector(), bias = vector();
  const Images y(arguments.view(x.type));
  const View means = vector(), variances = vector();
  const T epsilon = arguments.real();
  const Epilogue epilogue(arguments, y);
  require(y.has_shape_of(x), "tensors of one shape");
  return [=, passes = Passes<T>(arguments, x)](Context& context) {
    const Rows<T> from(context, x);
    T *const mean = context.data<T>(means), *const gain = passes.factors(context, 0);
    // The mean and the squared deviations from it, joined as by Chan, Golub and LeVeque.
    passes.sum(
        context,
        [=](auto at, Int column, Range rows) {
          Pair found{};
          for (Int row = rows.first; row < rows.last; ++row) {
            found.first += at.read(from[row] + column);
            __builtin_prefetch(from[row + kBand] + column + at.index);
          }
          found.first *= 1 / T(size_of(rows));
          for (Int row = rows.first; row < rows.last; ++row) {
            const Vector<T> deviation = at.read(from[row] + column) - found.first;
            found.second = madd(deviation, deviation, found.second);
          }
          return found;
        },
        [](Pair so_far, Int done, Pair more, Int count) {
          const Vector<T> gap = more.first - so_far.first, step = gap * (T(count) / (done + count));
          return Pair{so_far.first + step, so_far.second + more.second + step * T(done) * gap};
        },
        [&](auto at, Pair found) {
          const Vector<T> variance = found.second / passes.count();
          at.write(mean, found.first), at.write(context.data<T>(variances), variance);
          at.write(gain, at.read(context.data<T>(scale)) / square_root(variance + epsilon));
        });
    const T* const shift = context.data<T>(bias);
    passes.each(context, [=, write = Writer<T>(context, y, epilogue)](auto at, Int row) {
      write(at, row, 0, madd(at.read(from[row]) - at.read(mean), at.read(gain), at.read(shift)));
    });
  };
}
ORTDATA_FLOAT_KERNEL(image_norm);

// With a bias, the gradient passes only where the result, computed again, is from `low` to `high`.
template <class T>
Kernel image_norm_gradient(Arguments& arguments) {
  using Pair = typename Passes<T>::Pair;
  const Images grad(arguments.view(kTypeOf<T>)), x(arguments.view(grad.type));
  const auto vector = [&] { return arguments.dense(x.type, {x.channels}); };
  const View scale = vector(), means = vector(), variances = vector(),
             bias = by_channel(arguments, x);
  const Images grad_x(arguments.view(x.type));
  const View grad_scale = vector(), grad_bias = vector();
  const T epsilon = arguments.real(), low = arguments.real(), high = arguments.real();
  require(grad.has_shape_of(x) && grad_x.has_shape_of(x), "tensors of one shape");
  return [=, passes = Passes<T>(arguments, x)](Context& context) {
    const Rows<T> from(context, x), upstream(context, grad), to(context, grad_x);
    const T *const mean = context.data<T>(means), *const shift = context.data<T>(bias);
    T *const gain = passes.factors(context, 0), *const outward = passes.factors(context, 1),
             *const common = passes.factors(context, 2);
    const auto deviation = [&](auto at) {
      return square_root(at.read(context.data<T>(variances)) + epsilon);
    };
    along<T>(x.channels,
             [&](auto at) { at.write(gain, at.read(context.data<T>(scale)) / deviation(at)); });
    // The gradient that passes, and the centred input.
    const auto read = [=](auto at, Int row, Int column) __attribute__((always_inline)) {
      const Vector<T> given = at.read(upstream[row] + column);
      const Vector<T> centred = at.read(from[row] + column) - at.read(mean + column);
      if (!shift) return Pair{given, centred};
      const Vector<T> result = madd(centred, at.read(gain + column), at.read(shift + column));
      return Pair{((result >= low) & (result <= high)) ? given : given * 0, centred};
    };
    passes.sum(
        context,
        [=](auto at, Int column, Range rows) {
          Pair found{};
          for (Int row = rows.first; row < rows.last; ++row) {
            const Pair own = read(at, row, column);
            found = {found.first + own.first, madd(own.first, own.second, found.second)};
            __builtin_prefetch(from[row + kBand] + column + at.index);
            __builtin_prefetch(upstream[row + kBand] + column + at.index);
          }
          return found;
        },
        [](Pair so_far, Int, Pair more, Int) {
          return Pair{so_far.first + more.first, so_far.second + more.second};
        },
        [&](auto at, Pair found) {
          const Vector<T> of_scale = found.second / deviation(at);
          at.write(context.data<T>(grad_bias), found.first),
              at.write(context.data<T>(grad_scale), of_scale);
          at.write(common, found.first / passes.count());
          at.write(outward, of_scale / deviation(at) / passes.count());
        });
    passes.each(context, [=](auto at, Int row) {
      const Pair own = read(at, row, 0);
      at.write(to[row],
               (own.first - madd(own.second, at.read(outward), at.read(common))) * at.read(gain));
    });
  };
}
ORTDATA_FLOAT_KERNEL(image_norm_gradient);

}  // namespace
}  // namespace ortdata
