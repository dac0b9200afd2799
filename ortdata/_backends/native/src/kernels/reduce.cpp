// Sums, and sums of products, along any axes.
#include "core/kernel.h"

namespace ortdata {
namespace {

// Rows that are summed in registers before their sum is added to the result.
constexpr Int kBand = 32;

template <class T>
struct Operand {
  T* data;
  Int row_stride, stride;

  T* row(Int index) const { return data + index * row_stride; }
};

// Adds a matrix, or the products of two, into `out`, whose stride is 0 along what is summed.
template <class T, bool IsProduct>
void add_matrix(Operand<T> a, Operand<T> b, Operand<T> out, Int rows, Int columns) {
  const auto term = [&](auto at, Int row) {
    return IsProduct ? at.read(a.row(row)) * at.read(b.row(row)) : at.read(a.row(row));
  };
  const bool is_contiguous = a.stride == 1 && b.stride == 1;
  if (is_contiguous && out.stride == 0) {
    double sum = 0;
    for (Int row = 0; row < rows; ++row) {
      sum += sum_along<T>(columns, [&](auto at) { return term(at, row); });
      if (out.row_stride || row == rows - 1) *out.row(row) += std::exchange(sum, 0);
    }
  } else if (is_contiguous && out.stride == 1) {
    const Int band = out.row_stride == 0 ? kBand : 1;
    for (Int first = 0; first < rows; first += band) {
      const Int last = std::min(first + band, rows);
      along<T>(columns, [&](auto at) {
        Vector<T> even = {}, odd = {};
        Int row = first;
        for (; row + 1 < last; row += 2) even += term(at, row), odd += term(at, row + 1);
        if (row < last) even += term(at, row);
        at.write(out.row(first), at.read(out.row(first)) + (even + odd));
      });
    }
  } else {
    for (Int row = 0; row < rows; ++row) {
      double sum = 0;
      for (Int i = 0; i < columns; ++i) {
        sum += IsProduct ? a.row(row)[i * a.stride] * b.row(row)[i * b.stride]
                         : a.row(row)[i * a.stride];
        if (out.stride || i == columns - 1) out.row(row)[i * out.stride] += std::exchange(sum, 0);
      }
    }
  }
}

// A long contiguous row, of which each task sums a part.
template <class T>
Kernel sum_of_row(Arguments& arguments, View a, View b, View out, bool is_product) {
  // What one task alone would take, with much of the row in the caches of other cores.
  const int tasks = arguments.tasks(a.size(), 2.0 * a.size());
  const Workspace parts = arguments.workspace(tasks, sizeof(T));
  return [=](Context& context) {
    context.parallel(tasks, a.size(), [&](Share share) {
      const auto part = [&](const View& view) {
        return Operand<T>{context.data<T>(view) + share.first, 0, 1};
      };
      T* sum = context.data<T>(parts, share.task);
      *sum = 0;
      (is_product ? add_matrix<T, true> : add_matrix<T, false>)(part(a), part(b), {sum, 0, 0}, 1,
                                                                share.last - share.first);
    });
    T total = 0;
    for (int task = 0; task < tasks; ++task) total += *context.data<T>(parts, task);
    *context.data<T>(out) = total;
  };
}

template <class T>
Kernel sum(Arguments& arguments) {
  View a = arguments.view(kTypeOf<T>), b = arguments.optional_view();
  const View whole = arguments.dense(kTypeOf<T>);
  const bool is_product = bool(b);
  if (!b) b = a;
  require(b.type == a.type && b.has_shape_of(a) && whole.rank == a.rank, "tensors of one shape");
  View out = whole;
  for (int axis = 0; axis < a.rank; ++axis) {
    require(out.shape[axis] == a.shape[axis] || out.shape[axis] == 1, "a sum of its input's shape");
    if (out.shape[axis] == 1) out.strides[axis] = 0;
    out.shape[axis] = a.shape[axis];
  }
  sort_axes({&a, &b, &out});
  merge_axes({&a, &b, &out}, 2);
  if (whole.size() == 1 && a.is_dense() && b.is_dense()) {
    return sum_of_row<T>(arguments, a, b, whole, is_product);
  }
  // Tasks share out the outermost axis that is kept.
  int cut = 0;
  while (cut < a.rank - 1 && out.strides[cut] == 0) ++cut;
  const Int unit = cut == a.rank - 1 ? 16 : 1;
  const Int units = out.strides[cut] ? ceil_div(a.shape[cut], unit) : 1;
  const int tasks = arguments.tasks(units, 0.25 * a.size()), outer = a.rank - 2;
  return [=](Context& context) {
    std::fill_n(context.data<T>(whole), whole.size(), 0);
    if (a.size() == 0) return;
    context.parallel(tasks, units, [&](Share share) {
      View views[] = {a, b, out};
      for (View& view : views) {
        if (tasks == 1) break;
        view.offset += share.first * unit * view.strides[cut];
        view.shape[cut] = std::min(share.last * unit, view.shape[cut]) - share.first * unit;
      }
      for (Int index = 0, count = views[0].size(0, outer); index < count; ++index) {
        const auto matrix = [&](const View& view) {
          T* data = context.data<T>(view) + view.offset_of(index, outer);
          return Operand<T>{data, view.strides[outer], view.strides[outer + 1]};
        };
        (is_product ? add_matrix<T, true>
                    : add_matrix<T, false>)(matrix(views[0]), matrix(views[1]), matrix(views[2]),
                                            views[0].shape[outer], views[0].shape[outer + 1]);
      }
    });
  };
}
ORTDATA_FLOAT_KERNEL(sum);

}  // namespace
}  // namespace ortdata
