// Gemm and MatMul: a batch of matrix products, with a bias and a rectifier.
#include "core/functions.h"
#include "core/kernel.h"
#include "kernels/sparse.h"

namespace ortdata {
namespace {

template <class T>
struct Products {
  View a, b, addend, c;
  Int m, n, k, batch;
  T alpha, beta;
  bool rectifies, in_bfloat16;

  Product<T> at(const Context& context, Int index) const {
    const int outer = c.rank - 2;
    const auto matrix = [&](const View& view) {
      if (!view) return Matrix<T>{};
      return Matrix<T>{context.data<T>(view) + view.offset_of(index, outer), view.strides[outer],
                       view.strides[outer + 1]};
    };
    T* const result = context.data<T>(c) + c.offset_of(index, outer);
    return {m,     n,    k,        matrix(a), matrix(b), result, c.strides[outer], matrix(addend),
            alpha, beta, rectifies};
  }

  Int workspace_bytes() const {
    return std::max(gemm_workspace(n, k, sizeof(T)), sparse_workspace<T>(m, n, k));
  }

  void run(const Product<T>& part, T* workspace) const {
    if constexpr (std::is_same_v<T, float>) {
      if (in_bfloat16) return multiply_bfloat16(part, workspace);
    }
    multiply_skipping_zeros(part, workspace);
  }
};

// With few products, each is cut along its longer side.
template <class T>
Kernel cut_by_result(const Products<T>& all, double work, Arguments& arguments) {
  const bool cuts_columns = 2 * all.n >= all.m;
  const Int unit = cuts_columns ? 4 * kLanes<T> : 12;
  const Int units = ceil_div(cuts_columns ? all.n : all.m, unit);
  const int tasks = arguments.tasks(all.batch * units, work);
  const Workspace workspace = arguments.workspace(tasks, all.workspace_bytes());
  return [=](Context& context) {
    context.parallel(tasks, all.batch * units, [&](Share share) {
      for (Int index = share.first ? share.first / units : 0; index * units < share.last; ++index) {
        const Int first = std::max<Int>(share.first - index * units, 0) * unit;
        const Int count = (share.last - index * units) * unit - first;
        const Product<T> whole = all.at(context, index);
        all.run(cuts_columns ? part_of(whole, 0, all.m, first, count)
                             : part_of(whole, first, count, 0, all.n),
                context.data<T>(workspace, share.task));
      }
    });
  };
}

// Each task takes some rows of b, and their results are summed. Where b is a layer's weights, these
// are the rows that the same task updates, so they stay in its core's cache.
template <class T>
Kernel cut_by_depth(const Products<T>& all, int tasks, Arguments& arguments) {
  const Workspace workspace = arguments.workspace(tasks, all.workspace_bytes());
  const Workspace partial = arguments.workspace(tasks, all.m * all.n * sizeof(T));
  return [=](Context& context) {
    const Product<T> whole = all.at(context, 0);
    context.parallel(tasks, all.k, [&](Share share) {
      Product<T> part = whole;
      part.k = share.last - share.first;
      part.a = whole.a.from(0, share.first), part.b = whole.b.from(share.first, 0);
      part.c = context.data<T>(partial, share.task), part.c_stride = all.n;
      part.rectifies = false;
      if (share.task > 0) part.addend = {};
      all.run(part, context.data<T>(workspace, share.task));
    });
    const Vector<T> floor = splat<T>(all.rectifies ? 0 : -kInfinity<T>);
    context.parallel(tasks, all.m, [&](Share share) {
      for (Int row = share.first; row < share.last; ++row) {
        along<T>(all.n, [&](auto at) {
          Vector<T> sum{};
          for (int task = 0; task < tasks; ++task) {
            sum += at.read(context.data<T>(partial, task) + row * all.n);
          }
          at.write(whole.c + row * whole.c_stride, greater_of(floor, sum));
        });
      }
    });
  };
}

template <class T>
Kernel product(Arguments& arguments) {
  const View a = arguments.view(kTypeOf<T>), b = arguments.view(a.type);
  const View addend = arguments.optional_view(), c = arguments.view(a.type);
  const T alpha = arguments.real(), beta = arguments.real();
  const bool rectifies = arguments.integer(), in_bfloat16 = arguments.integer();
  const int outer = c.rank - 2;
  require(outer >= 0 && a.rank == c.rank && b.rank == c.rank, "matrices of one rank");
  const Int m = c.shape[outer], n = c.shape[outer + 1], k = a.shape[outer + 1],
            batch = c.size(0, outer);
  require(std::equal(c.shape, c.shape + outer + 1, a.shape) &&
              std::equal(c.shape, c.shape + outer, b.shape) && b.shape[outer] == k &&
              b.shape[outer + 1] == n,
          "matrices that can be multiplied");
  require(n <= 1 || c.strides[outer + 1] == 1 || !c.size(), "contiguous rows");
  require(!addend || (addend.type == c.type && addend.has_shape_of(c) &&
                      (n <= 1 || addend.strides[outer + 1] >> 1 == 0)),
          "a bias of the product's shape");
  require(!in_bfloat16 || (has_bfloat16() && a.type == Type::kFloat), "a processor with bfloat16");
  if (c.size() == 0) return [](Context&) {};
  const Products<T> products{a, b, addend, c, m, n, k, batch, alpha, beta, rectifies, in_bfloat16};
  const double work = double(c.size()) * (k + 4) / (2 * kLanes<T>)+batch * 0.25 * n * k;
  const int tasks = arguments.tasks(k, work);
  // The partial results must be few beside b.
  const bool is_deep = tasks > 1 && batch == 1 && b.strides[outer + 1] == 1 && k >= 2 * m * tasks;
  return is_deep ? cut_by_depth(products, tasks, arguments)
                 : cut_by_result(products, work, arguments);
}
ORTDATA_FLOAT_KERNEL(product);

}  // namespace
}  // namespace ortdata
