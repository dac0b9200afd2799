// Rotary positions: y = x * own + x's partners * other, along the last axis. A partner is an
// element's neighbour if pairs are interleaved, and else its like in the other half.
#include "core/kernel.h"

namespace ortdata {
namespace {

template <class T>
ORTDATA_INLINE void rotate(const T* x, const T* own, const T* other, T* y, Int depth,
                           bool is_interleaved) {
  if (is_interleaved) {
    return along<T>(depth, [&](auto at) {
      const Vector<T> value = at.read(x), partners = shuffle<Partner<1>>(value, value);
      at.write(y, madd(value, at.read(own), partners * at.read(other)));
    });
  }
  const Int half = depth / 2;
  along<T>(half, [&](auto at) {
    const Vector<T> first = at.read(x), second = at.read(x + half);
    at.write(y, madd(first, at.read(own), second * at.read(other)));
    at.write(y + half, madd(second, at.read(own + half), first * at.read(other + half)));
  });
}

template <class T>
Kernel rotary(Arguments& arguments) {
  View x = arguments.view(kTypeOf<T>), own = arguments.view(x.type), other = arguments.view(x.type);
  View y = arguments.view(x.type);
  const bool is_interleaved = arguments.integer();
  require(y.rank > 0 && y.shape[y.rank - 1] % 2 == 0, "pairs to rotate");
  const Int depth = y.shape[y.rank - 1], size = y.size();
  for (View* view : {&x, &own, &other, &y}) {
    require(view->has_shape_of(y) && (!size || view->strides[y.rank - 1] == 1), "angles that fit");
    --view->rank;
  }
  sort_axes({&y, &x, &own, &other});
  merge_axes({&y, &x, &own, &other}, 1);
  const int last = y.rank - 1;
  const Int rows = size ? y.size() : 0;
  const Schedule schedule = arguments.schedule(rows, 0.25 * size);
  return [=](Context& context) {
    context.parallel(schedule, [&](Tiles tiles) {
      for (Int row = tiles.first; row < tiles.last;) {
        const auto start = [&](const View& view) {
          return context.data<T>(view) + view.offset_of(row, view.rank);
        };
        T *from = start(x), *a = start(own), *b = start(other), *to = start(y);
        const Int count = std::min(round_up(row + 1, y.shape[last]), tiles.last) - row;
        for (Int i = 0; i < count; ++i) {
          rotate(from + i * x.strides[last], a + i * own.strides[last], b + i * other.strides[last],
                 to + i * y.strides[last], depth, is_interleaved);
        }
        row += count;
      }
    });
  };
}
ORTDATA_FLOAT_KERNEL(rotary);

}  // namespace
}  // namespace ortdata
