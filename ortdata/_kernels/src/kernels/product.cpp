// Gemm and MatMul: a batch of matrix products, with a bias and a rectifier.
#include "core/kernel.h"
#include "kernels/sparse.h"

namespace ortdata {
namespace {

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
  const double work = double(c.size()) * (k + 4) / (2 * kLanes<T>)+batch * 0.25 * n * k;
  // With few products, each is cut along its longer side.
  const bool cuts_columns = 2 * n >= m;
  const Int unit = cuts_columns ? 4 * kLanes<T> : 12, units = ceil_div(cuts_columns ? n : m, unit);
  const int tasks = arguments.tasks(batch * units, work);
  const Workspace workspace = arguments.workspace(
      tasks, std::max(gemm_workspace(n, k, sizeof(T)), sparse_workspace<T>(m, n, k)));
  return [=](Context& context) {
    context.parallel(tasks, batch * units, [&](Share share) {
      for (Int index = share.first ? share.first / units : 0; index * units < share.last; ++index) {
        const Int first = std::max<Int>(share.first - index * units, 0) * unit;
        const Int last = std::min((share.last - index * units) * unit, cuts_columns ? n : m);
        const Int row = cuts_columns ? 0 : first, column = cuts_columns ? first : 0;
        const auto matrix = [&](const View& view) {
          if (!view) return Matrix<T>{};
          return Matrix<T>{context.data<T>(view) + view.offset_of(index, outer),
                           view.strides[outer], view.strides[outer + 1]};
        };
        const Product<T> part{
            cuts_columns ? m : last - first,
            cuts_columns ? last - first : n,
            k,
            matrix(a).from(row, 0),
            matrix(b).from(0, column),
            context.data<T>(c) + c.offset_of(index, outer) + row * c.strides[outer] + column,
            c.strides[outer],
            matrix(addend).from(row, column),
            alpha,
            beta,
            rectifies};
        if constexpr (std::is_same_v<T, float>) {
          if (in_bfloat16) {
            multiply_bfloat16(part, context.data<T>(workspace, share.task));
            continue;
          }
        }
        multiply_skipping_zeros(part, context.data<T>(workspace, share.task));
      }
    });
  };
}
ORTDATA_FLOAT_KERNEL(product);

}  // namespace
}  // namespace ortdata
