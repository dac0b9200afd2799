// Gemm and MatMul: a batch of matmuls, with a bias, a rectifier and a low-rank update.
#include "core/functions.h"
#include "core/kernel.h"
#include "kernels/grid.h"
#include "kernels/int8.h"
#include "kernels/quantized.h"
#include "kernels/sparse.h"
#include "kernels/tiles.h"

namespace ortdata {
namespace {

// An instruction's arguments: matmuls of one shape, along the leading axes.
template <class T>
struct Batch {
  View a, b, addend, c, low, up;
  QuantizedArgument quantized;
  Int m, n, k, rank, batch;
  T alpha, beta;
  bool rectifies, in_bfloat16, is_frozen, is_transposed, in_int8;
  Rounding rounds;
  Int depth = 0;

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
    in_int8 = arguments.integer(), rounds = Rounding(arguments.integer());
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
    require(low ? is_batch_of(low, m, rank) && is_batch_of(up, rank, n) && rank <= kMaxRankOfUpdate
                : !up,
            "an update of a low rank");
    require(n <= 1 || c.strides[outer + 1] == 1 || !c.size(), "contiguous rows");
    require(
        !addend || (is_batch_of(addend, m, n) && (n <= 1 || addend.strides[outer + 1] >> 1 == 0)),
        "a bias of the matmul's shape");
    require(in_bfloat16 ? a.type == Type::kFloat : rounds == Rounding::kNothing, "floats to round");
    // The whole decides how each sum is taken, so the bits do not depend on how it is cut.
    const Quantized codes{};
    const Matmul<T> whole =
        laid_out([](const View&) { return nullptr; }, quantized ? &codes : nullptr);
    depth = (is_frozen && n > 1) || has_narrow_b() ? depth_for_any_rows(whole) : depth_for(whole);
    if (has_short_a()) depth = k;
  }

  // Not for a frozen b, with which a row has the same bits among any number of others.
  bool has_short_a() const {
    const int last = c.rank - 1;
    return is_short<T>(m, k) && b && !is_frozen && !low && !in_bfloat16 && a.strides[last] == 1 &&
           b.strides[last - 1] == 1;
  }

  bool has_narrow_b() const {
    const int last = c.rank - 1;
    return is_narrow<T>(n, k) && b && !low && a.strides[last] == 1 &&
           (b.strides[last] == 1 || b.strides[last - 1] == 1);
  }

  // `start` gives each matrix's first element. The result refers to `codes`, if b is quantized.
  template <class Start>
  Matmul<T> laid_out(Start start, const Quantized* codes) const {
    const int outer = c.rank - 2;
    const auto matrix = [&](const View& view) {
      return view ? Matrix<T>{start(view), view.strides[outer], view.strides[outer + 1]}
                  : Matrix<T>{};
    };
    Matmul<T> matmul{
        m,     n,    k,        matrix(a), matrix(b), start(c), c.strides[outer], matrix(addend),
        alpha, beta, rectifies};
    matmul.depth = depth, matmul.in_bfloat16 = in_bfloat16, matmul.rounds = rounds;
    matmul.rank = rank, matmul.low = matrix(low), matmul.up = matrix(up);
    matmul.quantized = {codes, is_transposed};
    return matmul;
  }

  Matmul<T> at(const Context& context, Int index, const Quantized& codes) const {
    return laid_out(
        [&](const View& view) { return context.data<T>(view) + view.offset_of(index, c.rank - 2); },
        quantized ? &codes : nullptr);
  }

  Quantized codes(const Context& context) const {
    return quantized ? quantized.at(context) : Quantized{};
  }

  GridCosts costs() const {
    const int last = c.rank - 1;
    const bool is_b_by_rows = b && b.strides[last] == 1;
    GridCosts costs{batch, m, n, k + rank, depth && batch == 1 ? ceil_div(k, depth) : 1, kLanes<T>};
    costs.multiply = in_int8 || (in_bfloat16 && has_bfloat16()) ? 0.25 : 0.5;
    costs.read_b = quantized ? 8 : is_b_by_rows ? 4 : 6;
    costs.prefers_depth = is_b_by_rows && !is_frozen;
    if (in_int8 || (in_bfloat16 && rank)) costs.blocks = 1;
    return costs;
  }

  Int workspace_bytes() const {
    return in_int8 ? int8_workspace(k, rank)
                   : std::max(gemm_workspace(n, k + rank, sizeof(T)), sparse_workspace<T>(m, n, k));
  }

  void run(const Matmul<T>& part, T* workspace) const {
    if (has_short_a()) return multiply_short(part);
    has_narrow_b() ? multiply_narrow(part, workspace) : multiply_skipping_zeros(part, workspace);
  }
};

template <class T>
Matmul<T> part_of(const Matmul<T>& whole, const Cell& cell) {
  const Range rows = cell.rows, columns = cell.columns;
  return part_of(whole, rows.first, rows.last - rows.first, columns.first,
                 columns.last - columns.first);
}

template <class T>
Kernel cut_by_result(const Batch<T>& all, const Grid& grid, Arguments& arguments) {
  const Workspace workspace = arguments.workspace(grid.schedule.threads, all.workspace_bytes());
  return [=](Context& context) {
    const Quantized codes = all.codes(context);
    grid.parallel(context, [&](const Cell& cell, int thread) {
      all.run(part_of(all.at(context, cell.index, codes), cell),
              context.data<T>(workspace, thread));
    });
  };
}

// Each block along k leaves its sums apart. They are then added to c in the order in which one
// thread adds them, and so give its bits.
template <class T>
Kernel cut_by_depth(const Batch<T>& all, const Grid& grid, Arguments& arguments) {
  const Int blocks = ceil_div(all.k, all.depth);
  const Workspace workspace = arguments.workspace(grid.schedule.threads, all.workspace_bytes());
  const Workspace sums = arguments.workspace(blocks, all.m * all.n * sizeof(T));
  const Int width = std::min<Int>(all.n, 256), pieces = ceil_div(all.n, width);
  const Schedule adding =
      arguments.schedule(all.m * pieces, 8.0 * blocks * all.m * all.n / kLanes<T>);
  return [=](Context& context) {
    const Quantized codes = all.codes(context);
    const Matmul<T> whole = all.at(context, 0, codes);
    grid.parallel(context, [&](const Cell& cell, int thread) {
      for (Int block = cell.blocks.first; block < cell.blocks.last; ++block) {
        Matmul<T> some = terms_of(whole, block * all.depth, all.depth);
        some.drop_epilogue();
        some.c = context.data<T>(sums, block), some.c_stride = all.n;
        all.run(part_of(some, cell), context.data<T>(workspace, thread));
      }
    });
    context.parallel(adding, [&](Tiles tiles) {
      for (Int tile = tiles.first; tile < tiles.last; ++tile) {
        const Int row = tile / pieces, column = tile % pieces * width;
        const Matmul<T> piece = part_of(whole, row, 1, column, width);
        const auto of = [&](Int block) {
          return Finish<T>(terms_of(piece, block * all.depth, all.depth));
        };
        const Finish<T> first = of(0), between = of(1), last = of(blocks - 1);
        for (Int block = 0; block < blocks; ++block) {
          const Finish<T> finish = block == 0 ? first : block + 1 < blocks ? between : last;
          const T* from = context.data<T>(sums, block) + row * all.n + column;
          along<T>(piece.n, [&](auto at) { finish.write(at, 0, at.read(from)); });
        }
      }
    });
  };
}

// Rounds all of a first.
Kernel in_int8(const Batch<float>& all, const Grid& grid, Arguments& arguments) {
  const Int block = all.quantized.block_of_4_bits(), groups = all.k / Int8Group::kSize;
  require(
      block >= Int8Group::kSize && all.is_transposed && all.c.rank == 2 && all.a.strides[1] == 1,
      "contiguous rows, and a weight of 4 bits in blocks");
  const Schedule rounding = arguments.schedule(all.m, 2.0 * all.m * all.k);
  const Workspace rounded = arguments.workspace(1, all.m * groups * sizeof(Int8Group));
  const Workspace workspace = arguments.workspace(grid.schedule.threads, all.workspace_bytes());
  return [=](Context& context) {
    const Quantized codes = all.codes(context);
    const Matmul<float> whole = all.at(context, 0, codes);
    Int8Group* const a = context.data<Int8Group>(rounded, 0);
    context.parallel(rounding, [&](Tiles rows) {
      for (Int row = rows.first; row < rows.last; ++row) {
        round_row(whole.a.from(row, 0).data, all.k, block, a + row * groups);
      }
    });
    grid.parallel(context, [&](const Cell& cell, int thread) {
      multiply_int8(part_of(whole, cell), a + cell.rows.first * groups,
                    context.data<float>(workspace, thread));
    });
  };
}

template <class T>
Kernel matmul(Arguments& arguments) {
  const Batch<T> all(arguments);
  if (all.c.size() == 0) return [](Context&) {};
  const Grid grid(all.costs(), arguments);
  if constexpr (std::is_same_v<T, float>) {
    if (all.in_int8) return in_int8(all, grid, arguments);
  }
  return grid.cuts_depth() ? cut_by_depth(all, grid, arguments)
                           : cut_by_result(all, grid, arguments);
}
ORTDATA_FLOAT_KERNEL(matmul);

}  // namespace
}  // namespace ortdata
