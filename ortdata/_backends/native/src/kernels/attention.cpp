// softmax(scale * q k' + bias) v, for a band of queries at a time. No matrix of scores is kept:
// the gradient computes each band's again.
#include "core/kernel.h"
#include "kernels/gemm.h"
#include "kernels/softmax.h"

namespace ortdata {
namespace {

constexpr Int kBand = 96;

// q is (..., queries, depth), k is (..., keys, depth), and v is (..., keys, width).
template <class T>
struct Attention {
  View q, k, v, bias;
  T scale;
  // Whether a row that is masked throughout gives zeros, and not NaN.
  bool spares_masked_rows;
  int outer, tasks;
  Int heads, queries, keys, depth, width;

  explicit Attention(Arguments& arguments)
      : q(arguments.view(kTypeOf<T>)),
        k(arguments.view(q.type)),
        v(arguments.view(q.type)),
        bias(arguments.optional_view()),
        scale(arguments.real()),
        spares_masked_rows(arguments.integer()),
        outer(q.rank - 2) {
    require(outer >= 0 && k.rank == q.rank && v.rank == q.rank,
            "queries, keys and values of one rank");
    heads = q.size(0, outer), queries = q.shape[outer], depth = q.shape[outer + 1];
    keys = k.shape[outer], width = v.shape[outer + 1];
    require(is_batch_of(k, keys, depth) && is_batch_of(v, keys, width), "keys and values that fit");
    require(!bias || (is_batch_of(bias, queries, keys) &&
                      (keys <= 1 || bias.strides[outer + 1] >> 1 == 0)),
            "a mask that fits");
    tasks =
        arguments.tasks(heads, double(heads) * queries * keys * (2 + (depth + width) / kLanes<T>));
  }

  bool is_batch_of(const View& view, Int rows, Int columns) const {
    return view.type == q.type && view.rank == q.rank &&
           std::equal(q.shape, q.shape + outer, view.shape) && view.shape[outer] == rows &&
           view.shape[outer + 1] == columns;
  }

  View read_output(Arguments& arguments, Int rows, Int columns) const {
    const View view = arguments.view();
    require(is_batch_of(view, rows, columns) &&
                (columns <= 1 || !view.size() || view.strides[outer + 1] == 1),
            "a result that fits");
    return view;
  }

  Workspace gemm_space(Arguments& arguments) const {
    const Int longest = std::max({keys, depth, width, kBand});
    return arguments.workspace(tasks, gemm_workspace(longest, longest, sizeof(T)));
  }

  T* start(const Context& context, const View& view, Int head, Int row = 0) const {
    return context.data<T>(view) + view.offset_of(head, outer) + row * view.strides[outer];
  }

  Matrix<T> matrix(const Context& context, const View& view, Int head, Int row = 0) const {
    if (!view) return {};
    return {start(context, view, head, row), view.strides[outer], view.strides[outer + 1]};
  }

  void probabilities(const Context& context, Int head, Int first, Int rows, T* result,
                     T* workspace) const {
    multiply<T>(
        {rows, keys, depth, matrix(context, q, head, first), matrix(context, k, head).transposed(),
         result, keys, matrix(context, bias, head, first), scale},
        workspace);
    const auto is_masked = [](T score) { return score == -kInfinity<T>; };
    for (T* row = result; row < result + rows * keys; row += keys) {
      if (spares_masked_rows && std::all_of(row, row + keys, is_masked)) {
        std::fill_n(row, keys, 0);
      } else {
        scale_row(row, keys, 1 / Exponentials<T>(row, row, keys).sum);
      }
    }
  }
};

template <class T>
Kernel attention(Arguments& arguments) {
  const Attention<T> at(arguments);
  const View y = at.read_output(arguments, at.queries, at.width);
  const Workspace band = arguments.workspace(at.tasks, kBand * at.keys * sizeof(T)),
                  packing = at.gemm_space(arguments);
  return [=](Context& context) {
    context.parallel(at.tasks, at.heads, [&](Share share) {
      T *p = context.data<T>(band, share.task), *workspace = context.data<T>(packing, share.task);
      for (Int head = share.first; head < share.last; ++head) {
        for (Int first = 0; first < at.queries; first += kBand) {
          const Int rows = std::min(kBand, at.queries - first);
          at.probabilities(context, head, first, rows, p, workspace);
          multiply<T>({rows,
                       at.width,
                       at.keys,
                       {p, at.keys},
                       at.matrix(context, at.v, head),
                       at.start(context, y, head, first),
                       y.strides[at.outer]},
                      workspace);
        }
      }
    });
  };
}
ORTDATA_FLOAT_KERNEL(attention);

template <class T>
Kernel attention_gradient(Arguments& arguments) {
  const Attention<T> at(arguments);
  const View grad = arguments.view();
  require(at.is_batch_of(grad, at.queries, at.width), "a gradient that fits");
  const View grad_q = at.read_output(arguments, at.queries, at.depth);
  const View grad_k = at.read_output(arguments, at.keys, at.depth);
  const View grad_v = at.read_output(arguments, at.keys, at.width);
  const Workspace bands = arguments.workspace(at.tasks, 2 * kBand * at.keys * sizeof(T)),
                  packing = at.gemm_space(arguments);
  return [=](Context& context) {
    context.parallel(at.tasks, at.heads, [&](Share share) {
      const Int keys = at.keys;
      T *p = context.data<T>(bands, share.task), *slopes = p + kBand * keys;
      T* workspace = context.data<T>(packing, share.task);
      for (Int head = share.first; head < share.last; ++head) {
        for (Int first = 0; first == 0 || first < at.queries; first += kBand) {
          const Int rows = std::min(kBand, at.queries - first);
          const Matrix<T> upstream = at.matrix(context, grad, head, first);
          // Sums over the bands, into a result with a row for each key.
          const auto add_to = [&](const View& result, const T* band, Matrix<T> factor, T alpha) {
            Product<T> product{keys,
                               result.shape[at.outer + 1],
                               rows,
                               {band, 1, keys},
                               factor,
                               at.start(context, result, head),
                               result.strides[at.outer],
                               {},
                               alpha};
            multiply(first ? product.accumulating() : product, workspace);
          };
          at.probabilities(context, head, first, rows, p, workspace);
          add_to(grad_v, p, upstream, 1);
          multiply<T>({rows, keys, at.width, upstream, at.matrix(context, at.v, head).transposed(),
                       slopes, keys},
                      workspace);
          for (Int row = 0; row < rows; ++row) {
            T *own = p + row * keys, *slope = slopes + row * keys;
            const T mean =
                sum_along<T>(keys, [&](auto place) { return place.read(own) * place.read(slope); });
            along<T>(keys, [&](auto place) {
              place.write(slope, (place.read(slope) - mean) * place.read(own));
            });
          }
          add_to(grad_k, slopes, at.matrix(context, at.q, head, first), at.scale);
          multiply<T>({rows,
                       at.depth,
                       keys,
                       {slopes, keys},
                       at.matrix(context, at.k, head),
                       at.start(context, grad_q, head, first),
                       grad_q.strides[at.outer],
                       {},
                       at.scale},
                      workspace);
        }
      }
    });
  };
}
ORTDATA_FLOAT_KERNEL(attention_gradient);

}  // namespace
}  // namespace ortdata
