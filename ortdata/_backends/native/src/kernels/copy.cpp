// Copies between views, which is all that Transpose, Slice, Concat, Pad and Expand come to.
#include "kernels/copy.h"

#include "core/kernel.h"

namespace ortdata {
namespace {

constexpr Int kBand = 64;

template <class T>
void copy_matrix(const T* from, const Int* from_strides, T* to, const Int* to_strides, Int rows,
                 Int columns) {
  if constexpr (std::is_floating_point_v<T>) {
    if (from_strides[0] == 1 && from_strides[1] > 1 && to_strides[1] == 1) {
      return copy_transposed(from, from_strides[1], to, to_strides[0], columns, rows);
    }
  }
  const Int from_step = from_strides[1], to_step = to_strides[1];
  for (Int row = 0; row < rows; ++row) {
    const T* source = from + row * from_strides[0];
    T* target = to + row * to_strides[0];
    if (from_step == 1 && to_step == 1) {
      std::memcpy(target, source, columns * sizeof(T));
    } else if (from_step == 0 && to_step == 1 && sizeof(T) > 1) {
      if constexpr (sizeof(T) > 1)
        along<T>(columns, [&, value = splat(*source)](auto at) { at.write(target, value); });
    } else {
      for (Int i = 0; i < columns; ++i) target[i * to_step] = source[i * from_step];
    }
  }
}

Kernel copy(Arguments& arguments) {
  View from = arguments.view(), to = arguments.view(from.type);
  require(from.has_shape_of(to), "two tensors of one shape");
  if (to.size() == 0) return [](Context&) {};
  sort_axes({&to, &from});
  merge_axes({&to, &from}, 2);
  const int outer = to.rank - 2;
  for (int axis = 0; axis < outer; ++axis) {
    if (from.strides[axis] == 1) swap_axes({&to, &from}, axis, outer);
  }
  // A unit of work is a band of rows of one matrix, or a piece of a single row.
  const Int rows = to.shape[outer], columns = to.shape[outer + 1];
  const Int width = rows == 1 ? std::min<Int>(columns, 1 << 14) : columns;
  const Int pieces = ceil_div(columns, width), bands = ceil_div(rows, kBand) * pieces;
  const Int units = to.size(0, outer) * bands;
  const Schedule schedule = arguments.schedule(units, 0.5 * to.size());
  return [=](Context& context) {
    context.parallel(schedule, [&](Tiles tiles) {
      with_type(to.type, [&](auto zero) {
        using T = decltype(zero);
        for (Int unit = tiles.first; unit < tiles.last; ++unit) {
          const Int row = unit % bands / pieces * kBand, column = unit % pieces * width;
          const auto start = [&](const View& view) {
            return context.data<T>(view) + view.offset_of(unit / bands, outer) +
                   row * view.strides[outer] + column * view.strides[outer + 1];
          };
          copy_matrix(start(from), from.strides + outer, start(to), to.strides + outer,
                      std::min(kBand, rows - row), std::min(width, columns - column));
        }
      });
    });
  };
}
ORTDATA_KERNEL(copy);

// Writes some numbers, or with `is_range`, counts up from zero.
Kernel integers(Arguments& arguments) {
  const View out = arguments.dense(Type::kInt64);
  const bool is_range = arguments.integer();
  std::vector<Int> values(is_range ? 0 : out.size());
  for (Int& value : values) value = arguments.integer();
  return [=, size = out.size()](Context& context) {
    for (Int i = 0; i < size; ++i) context.data<Int>(out)[i] = is_range ? i : values[i];
  };
}
ORTDATA_KERNEL(integers);

}  // namespace
}  // namespace ortdata
