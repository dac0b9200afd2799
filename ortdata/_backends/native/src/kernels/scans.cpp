// Extremes and running sums along the middle axis of (outer, length, inner), in any type.
#include "core/functions.h"
#include "core/kernel.h"

namespace ortdata {
namespace {

// Of the inner axis, in a tile.
constexpr Int kColumns = 256;

// Calls `walk(from, to, length, columns, stride)` for each tile. `keeps` if the output has the
// axis.
template <class Walk>
Kernel along_middle(Arguments& arguments, bool keeps, Walk walk) {
  const View x = arguments.dense(arguments.next_type());
  require(x.rank == 3, "a tensor of three axes");
  const Int outer = x.shape[0], length = x.shape[1], inner = x.shape[2];
  const View y = arguments.dense(x.type, {outer, keeps ? length : 1, inner});
  const Int across = ceil_div(inner, kColumns);
  const Schedule schedule = arguments.schedule(outer * across, 0.5 * x.size());
  return [=](Context& context) {
    context.parallel(schedule, [&](Tiles tiles) {
      with_type(x.type, [&](auto zero) {
        using T = decltype(zero);
        for (Int tile = tiles.first; tile < tiles.last; ++tile) {
          const Int matrix = tile / across, column = tile % across * kColumns;
          walk(context.data<T>(x) + matrix * x.size(1) + column,
               context.data<T>(y) + matrix * y.size(1) + column, length,
               std::min(kColumns, inner - column), inner);
        }
      });
    });
  };
}

// NaN wins.
template <bool IsMost, class V>
ORTDATA_INLINE V pick(V a, V b) {
  return a != a ? a : IsMost ? greater_of(a, b) : lesser_of(a, b);
}

template <bool IsMost, class T>
void find_extremes(const T* from, T* to, Int length, Int columns, Int stride) {
  using Limits = std::numeric_limits<T>;
  // That of no elements. Truth values are bytes.
  const T none = Limits::has_infinity ? (IsMost ? -kInfinity<T> : kInfinity<T>)
                 : IsMost             ? Limits::min()
                 : sizeof(T) == 1     ? 1
                                      : Limits::max();
  std::fill_n(to, columns, none);
  if constexpr (sizeof(T) == 1) {
    for (Int row = 0; row < length; ++row) {
      for (Int i = 0; i < columns; ++i) to[i] = pick<IsMost>(to[i], from[row * stride + i]);
    }
  } else if (stride == 1) {
    Vector<T> best = splat(none);
    along<T>(length, [&](auto at) { best = pick<IsMost>(best, at.only(at.read(from), none)); });
    *to = across(best, [](auto a, auto b) { return pick<IsMost>(a, b); });
  } else {
    for (Int row = 0; row < length; ++row, from += stride) {
      along<T>(columns, [&](auto at) { at.write(to, pick<IsMost>(at.read(to), at.read(from))); });
    }
  }
}

Kernel extreme(Arguments& arguments) {
  const bool is_most = arguments.integer();
  return along_middle(arguments, false, [=](auto... tile) {
    is_most ? find_extremes<true>(tile...) : find_extremes<false>(tile...);
  });
}
ORTDATA_KERNEL(extreme);

Kernel cumulative_sum(Arguments& arguments) {
  const bool is_exclusive = arguments.integer(), is_reverse = arguments.integer();
  return along_middle(
      arguments, true, [=](auto from, auto to, Int length, Int columns, Int stride) {
        if (length == 0) return;
        if (is_reverse)
          from += (length - 1) * stride, to += (length - 1) * stride, stride = -stride;
        for (Int i = 0; i < columns; ++i) to[i] = is_exclusive ? 0 : from[i];
        for (Int row = 1; row < length; ++row, to += stride) {
          const auto terms = from + (row - is_exclusive) * stride;
          for (Int i = 0; i < columns; ++i) to[stride + i] = to[i] + terms[i];
        }
      });
}
ORTDATA_KERNEL(cumulative_sum);

}  // namespace
}  // namespace ortdata
