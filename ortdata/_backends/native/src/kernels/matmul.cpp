// Gemm and MatMul: a batch of matmuls, with a bias, a rectifier and a low-rank update.
#include "core/functions.h"
#include "core/kernel.h"
#include "kernels/int8.h"
#include "kernels/quantized.h"
#include "kernels/sparse.h"

namespace ortdata {
namespace {

template <class T>
struct Batch {
  View a, b, addend, c, low, up;
  QuantizedArgument quantized;
  Int m, n, k, rank, batch;
  T alpha, beta;
  bool rectifies, in_bfloat16, is_frozen, is_transposed, in_int8;

  explicit Batch(Arguments& arguments)
      : a(arguments.view(kTypeOf<T>)),
        b(arguments.optional_view()),
        addend(arguments.optional_view()),
        c(arguments.view(a.type)),
        low(arguments.optional_view()),
        up(arguments.optional_view()),
        quantized(arguments) {
    alpha = arguments.real(), beta = arguments.real();
    rectifies = arguments.integer(), in_bfloat16 = arguments.integer();
    is_frozen = arguments.integer(), is_transposed = arguments.integer();
    in_int8 = arguments.integer();
    const int outer = c.rank - 2;
    require(outer >= 0 && a.rank == c.rank, "matrices of one rank");
    m = c.shape[outer], n = c.shape[outer + 1], k = a.shape[outer + 1], batch = c.size(0, outer);
    rank = low ? low.shape[outer + 1] : 0;
    const auto is_batch_of = [&](const View& x, Int rows, Int columns) {
      return x && x.type == c.type && x.rank == c.rank &&
             std::equal(c.shape, c.shape + outer, x.shape) && x.shape[outer] == rows &&
             x.shape[outer + 1] == columns;
    };
    const bool has_b = !quantized ? is_batch_of(b, k, n)
                                  : !b && c.type == Type::kFloat &&
                                        quantized.rows == (is_transposed ? n : k) &&
                                        quantized.columns == (is_transposed ? k : n);
    require(is_batch_of(a, m, k) && has_b, "matrices that can be multiplied");
    require(low ? is_batch_of(low, m, rank) && is_batch_of(up, rank, n) &&
                      rank <= kMaxRankOfUpdate && !in_bfloat16
                : !up,
            "an update of a low rank");
    require(n <= 1 || c.strides[outer + 1] == 1 || !c.size(), "contiguous rows");
    require(
        !addend || (is_batch_of(addend, m, n) && (n <= 1 || addend.strides[outer + 1] >> 1 == 0)),
        "a bias of the matmul's shape");
    require(!in_bfloat16 || (has_bfloat16() && a.type == Type::kFloat),
            "a processor with bfloat16");
  }

  bool has_narrow_b() const {
    const int last = c.rank - 1;
    return is_narrow<T>(n, k) && b && !low && a.strides[last] == 1 &&
           (b.strides[last] == 1 || b.strides[last - 1] == 1);
  }

  // The result refers to `codes`, if b is quantized.
  Matmul<T> at(const Context& context, Int index, const Quantized* codes = nullptr) const {
    const int outer = c.rank - 2;
    const auto matrix = [&](const View& view) {
      if (!view) return Matrix<T>{};
      return Matrix<T>{context.data<T>(view) + view.offset_of(index, outer), view.strides[outer],
                       view.strides[outer + 1]};
    };
    T* const result = context.data<T>(c) + c.offset_of(index, outer);
    Matmul<T> matmul{
        m,     n,    k,        matrix(a), matrix(b), result, c.strides[outer], matrix(addend),
        alpha, beta, rectifies};
    matmul.keeps_order = is_frozen && n > 1;
    matmul.rank = rank, matmul.low = matrix(low), matmul.up = matrix(up);
    matmul.quantized = {codes, is_transposed};
    return matmul;
  }

  Int workspace_bytes() const {
    return std::max(gemm_workspace(n, k + rank, sizeof(T)), sparse_workspace<T>(m, n, k));
  }

  void run(const Matmul<T>& part, T* workspace) const {
    if constexpr (std::is_same_v<T, float>) {
      if (in_bfloat16) return multiply_bfloat16(part, workspace);
    }
    has_narrow_b() ? multiply_narrow(part, workspace) : multiply_skipping_zeros(part, workspace);
  }
};

// With few matmuls, each is cut along its longer side.
template <class T>
Kernel cut_by_result(const Batch<T>& all, double work, Arguments& arguments) {
  const bool cuts_columns = 2 * all.n >= all.m;
  // Many columns are cut finely, so that the shares are even. A quantized b needs multiples of 16.
  const Int unit = !cuts_columns ? 12 : std::max(16, (all.n > 16 * kLanes<T> ? 2 : 4) * kLanes<T>);
  const Int units = ceil_div(cuts_columns ? all.n : all.m, unit);
  const int tasks = arguments.tasks(all.batch * units, work);
  const Workspace workspace = arguments.workspace(tasks, all.workspace_bytes());
  return [=](Context& context) {
    const Quantized codes = all.quantized ? all.quantized.at(context) : Quantized{};
    context.parallel(tasks, all.batch * units, [&](Share share) {
      for (Int index = share.first ? share.first / units : 0; index * units < share.last; ++index) {
        const Int first = std::max<Int>(share.first - index * units, 0) * unit;
        const Int count = (share.last - index * units) * unit - first;
        const Matmul<T> whole = all.at(context, index, all.quantized ? &codes : nullptr);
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
Kernel cut_by_depth(const Batch<T>& all, int tasks, Arguments& arguments) {
  const Workspace workspace = arguments.workspace(tasks, all.workspace_bytes());
  const Workspace partial = arguments.workspace(tasks, all.m * all.n * sizeof(T));
  return [=](Context& context) {
    const Matmul<T> whole = all.at(context, 0);
    context.parallel(tasks, all.k, [&](Share share) {
      Matmul<T> part = whole;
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

// Rounds a, and then each task takes some columns.
Kernel in_int8(const Batch<float>& all, double work, Arguments& arguments) {
  const Int block = all.quantized.block_of_4_bits(), groups = all.k / Int8Group::kSize;
  require(
      block >= Int8Group::kSize && all.is_transposed && all.c.rank == 2 && all.a.strides[1] == 1,
      "contiguous rows, and a weight of 4 bits in blocks");
  const Int unit = 2 * kLanes<float>, units = ceil_div(all.n, unit);
  const int rounders = arguments.tasks(all.m, all.m * all.k),
            tasks = arguments.tasks(units, work / 3);
  const Workspace rounded = arguments.workspace(1, all.m * groups * sizeof(Int8Group));
  const Workspace workspace = arguments.workspace(tasks, int8_workspace(all.k, all.rank));
  return [=](Context& context) {
    const Quantized codes = all.quantized.at(context);
    const Matmul<float> whole = all.at(context, 0, &codes);
    Int8Group* const a = context.data<Int8Group>(rounded, 0);
    context.parallel(rounders, all.m, [&](Share share) {
      for (Int row = share.first; row < share.last; ++row) {
        round_row(whole.a.from(row, 0).data, all.k, block, a + row * groups);
      }
    });
    context.parallel(tasks, units, [&](Share share) {
      const Int first = share.first * unit, count = share.last * unit - first;
      multiply_int8(part_of(whole, 0, all.m, first, count), a,
                    context.data<float>(workspace, share.task));
    });
  };
}

template <class T>
Kernel product(Arguments& arguments) {
  const Batch<T> all(arguments);
  if (all.c.size() == 0) return [](Context&) {};
  const double work =
      double(all.c.size()) * (all.k + 4) / (2 * kLanes<T>)+all.batch * 0.25 * all.n * all.k;
  if constexpr (std::is_same_v<T, float>) {
    if (all.in_int8) return in_int8(all, work, arguments);
  }
  const int tasks = arguments.tasks(all.k, work);
  // The partial results must be few beside b. A frozen b's sums must not depend on m.
  const bool is_deep = tasks > 1 && all.batch == 1 && all.b && all.b.strides[all.c.rank - 1] == 1 &&
                       all.k >= 2 * all.m * tasks && !all.is_frozen && !all.low &&
                       !all.has_narrow_b();
  return is_deep ? cut_by_depth(all, tasks, arguments) : cut_by_result(all, work, arguments);
}
ORTDATA_FLOAT_KERNEL(product);

}  // namespace
}  // namespace ortdata
