// Sums, and sums of products, along any axes.
#include "core/kernel.h"
#include "kernels/copy.h"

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

// An axis that is cut into tiles, at multiples of `unit`.
struct Cut {
  int axis;
  Int unit, units = 1;

  // The outermost axis that is summed, or that is kept. If there is none, it is one unit.
  Cut(const View& out, bool is_summed) {
    const auto suits = [&] { return out.shape[axis] > 1 && (out.strides[axis] == 0) == is_summed; };
    for (axis = 0; axis < out.rank - 1 && !suits();) ++axis;
    const bool is_banded = is_summed && axis == out.rank - 2;
    unit = axis == out.rank - 1 ? 64 : is_banded ? kBand : 1;
    if (suits()) units = ceil_div(out.shape[axis], unit);
  }

  void narrow(View& view, Range range) const {
    if (range.last - range.first == units) return;
    view.offset += range.first * unit * view.strides[axis];
    view.shape[axis] = std::min(range.last * unit, view.shape[axis]) - range.first * unit;
  }
};

// Adds into `result`, which the view `out` describes.
template <class T, bool IsProduct>
void add_views(const Context& context, const View& a, const View& b, const View& out, T* result) {
  const int outer = a.rank - 2;
  for (Int index = 0, count = a.size(0, outer); index < count; ++index) {
    const auto matrix = [&](const View& view, T* data) {
      return Operand<T>{data + view.offset_of(index, outer), view.strides[outer],
                        view.strides[outer + 1]};
    };
    add_matrix<T, IsProduct>(matrix(a, context.data<T>(a)), matrix(b, context.data<T>(b)),
                             matrix(out, result + out.offset), a.shape[outer], a.shape[outer + 1]);
  }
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
  out.offset = 0;
  const Cut kept(out, false), summed(out, true);
  // The axes further out have no say, so that a row of a batch gets the same bits in any batch.
  Int inner_results = 1;
  for (int axis = summed.axis; axis < a.rank; ++axis) {
    if (out.strides[axis]) inner_results *= out.shape[axis];
  }
  const Int parts = arguments.parts(summed.units, 0.25 * a.size(summed.axis), inner_results);
  const Int size = whole.size();
  const Workspace partial = arguments.workspace(parts - 1, size * sizeof(T));
  const Schedule adding = arguments.schedule(parts * kept.units, 0.25 * a.size());
  const Schedule by_results = arguments.schedule(ceil_div(size, kBand), 0.125 * parts * size);
  return [=](Context& context) {
    const auto sums = [&](Int part) {
      return part ? context.data<T>(partial, part - 1) : context.data<T>(whole);
    };
    context.parallel(by_results, [&](Tiles tiles) {
      const Int first = tiles.first * kBand, count = std::min(tiles.last * kBand, size) - first;
      for (Int part = 0; part < parts; ++part) std::fill_n(sums(part) + first, count, 0);
    });
    if (a.size() == 0) return;
    context.parallel(adding, [&](Tiles tiles) {
      for (Int part = tiles.first / kept.units; part * kept.units < tiles.last; ++part) {
        const Int start = part * kept.units;
        View views[] = {a, b, out};
        for (View& view : views) {
          summed.narrow(view, part_of(summed.units, parts, part));
          kept.narrow(view, {std::max<Int>(tiles.first - start, 0),
                             std::min(tiles.last - start, kept.units)});
        }
        (is_product ? add_views<T, true> : add_views<T, false>)(context, views[0], views[1],
                                                                views[2], sums(part));
      }
    });
    if (parts == 1) return;
    context.parallel(by_results, [&](Tiles tiles) {
      const Int first = tiles.first * kBand, count = std::min(tiles.last * kBand, size) - first;
      for (Int part = 1; part < parts; ++part) add_row(sums(part) + first, sums(0) + first, count);
    });
  };
}
ORTDATA_FLOAT_KERNEL(sum);

}  // namespace
}  // namespace ortdata
