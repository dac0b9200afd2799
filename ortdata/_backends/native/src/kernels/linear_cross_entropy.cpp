// An output layer with its cross-entropy, a few classes at a time, so that no row of logits exists.
//
// Rows of the batch lie along a vector's lanes. So the weight is the operand that a matmul reads in
// any layout, and the softmax needs no sums across lanes. The softmax is online: its sums are
// scaled down whenever a larger logit comes. One pass over the weight gives the loss and its
// derivative.
#include <cmath>

#include "core/functions.h"
#include "kernels/copy.h"
#include "kernels/gemm.h"
#include "kernels/indexing.h"
#include "kernels/quantized.h"
#include "kernels/tiles.h"

namespace ortdata {
namespace {

// The classes of a tile, and the rows of the batch that share a pass over the weight.
constexpr Int kTile = 96, kBlock = 512;
// The loss is summed over slices of the classes. There are at most so many, and their sums have at
// most so many rows in all.
constexpr Int kMostSlices = 32, kMostSummedRows = 6144;
// Keeps a panel of the input in the second-level cache.
constexpr Int kMaxDepth = 768;
// Added to a stride, so that it is no power of two.
constexpr Int kSkew = 16;

// What the forward kernel keeps of each row. The last is the soft cap's derivative at the label.
enum Statistic { kLargest, kLogSum, kLabelDerivative, kStatistics };

struct Span {
  Int first, count;

  Int end() const { return first + count; }
  bool holds(Int index) const { return first <= index && index < end(); }
};

// The logits are scale * (x * weight + bias). With a cap, they are cap * tanh of that.
template <class T>
struct Layer {
  explicit Layer(Arguments& arguments)
      : x(arguments.dense(kTypeOf<T>)), weight(arguments.optional_view()), codes(arguments) {
    is_by_class = arguments.integer();
    require(x.rank == 2 && bool(weight) != bool(codes), "a matrix and one weight");
    require(weight ? weight.type == x.type && weight.rank == 2 && weight.is_dense()
                   : x.type == Type::kFloat,
            "a contiguous weight of its input's type");
    const Int stored[] = {weight ? weight.shape[0] : codes.rows,
                          weight ? weight.shape[1] : codes.columns};
    rows = x.shape[0], depth = x.shape[1], classes = stored[!is_by_class];
    require(stored[is_by_class] == depth && depth > 0, "matrices that can be multiplied");
    bias = arguments.optional_view(), labels = arguments.dense(Type::kInt64, {rows});
    require(!bias || (bias.type == x.type && bias.is_dense() && bias.size() == classes), "a bias");
    scale = arguments.real(), cap = arguments.real(), smoothing = arguments.real();
    require(!cap || !smoothing, "no smoothing with a soft cap");
    statistics = arguments.dense(x.type, {kStatistics, rows}), kept = arguments.optional_view();
    require(!kept || (kept.type == x.type && kept.is_dense() && kept.rank == 2 &&
                      kept.shape[0] == classes),
            "room for some rows' logits");
    tiles = ceil_div(classes, kTile);
    work = double(classes) * depth * (std::min(rows, kBlock) + 8) / kLanes<T>;
    padded_rows = round_up(std::min(rows, kBlock), panel_rows);
    packed = arguments.workspace(1, padded_rows * depth * sizeof(T));
    by_panel = arguments.schedule(padded_rows / panel_rows, 0.5 * padded_rows * depth);
  }

  // For `fetch`.
  Workspace room_for_weights(Arguments& arguments, int threads) const {
    return arguments.workspace(threads, (kTile + kSkew) * (depth + 2 * kSkew) * sizeof(T));
  }

  Span tile(Int index) const { return {index * kTile, std::min(kTile, classes - index * kTile)}; }
  Span block(Int first) const { return {first, std::min(kBlock, rows - first)}; }
  bool is_kept(Span panel) const { return kept && panel.end() <= kept.shape[1]; }
  T* statistic(const Context& context, Statistic which) const {
    return context.data<T>(statistics) + which * rows;
  }
  Int label(const Context& context, Int row) const {
    return from_start(context.data<Int>(labels)[row], classes);
  }
  // The derivative of a logit, less its constant `factor`.
  Vector<T> derivative(Vector<T> logit) const {
    return greater_of(1 - logit * logit * (1 / (cap * cap)), Vector<T>{});
  }
  T factor() const { return cap ? cap * scale : scale; }

  // Calls `visit(panel, place)`, where the panel's lanes start at that place among the padded rows.
  // Their widths are even, since a matmul of one vector's width is slow.
  template <class Visit>
  void by_panels(Span block, Range which, Visit visit) const {
    const Int vectors = ceil_div(block.count, kLanes<T>), count = ceil_div(block.count, panel_rows);
    for (Int index = which.first; index < std::min(which.last, count); ++index) {
      const Range own = part_of(vectors, count, index);
      const Int first = own.first * kLanes<T>, last = std::min(own.last * kLanes<T>, block.count);
      visit(Span{block.first + first, last - first}, index * panel_rows);
    }
  }

  void pack_input(const Context& context, Span block) const {
    context.parallel(by_panel, [&](Tiles own) {
      by_panels(block, {own.first, own.last}, [&](Span panel, Int place) {
        pack<T>({context.data<T>(x) + panel.first * depth, 1, depth}, panel.count, depth,
                context.data<T>(packed, 0) + place * depth);
      });
    });
  }

  // These classes' weights, as (classes, depth), in the thread's cache.
  Matrix<T> fetch(const Context& context, Span tile, T* to) const {
    const Span all{0, depth}, down = is_by_class ? tile : all, along = is_by_class ? all : tile;
    const Int stride = round_up(along.count, kSkew) | kSkew;
    if (weight) {
      const Int step = weight.shape[1];
      const T* from = context.data<T>(weight) + down.first * step + along.first;
      for (Int row = 0; row < down.count; ++row, from += step) {
        // The processor does not fetch ahead across such short, distant rows.
        for (Int i = 0; !is_by_class && row + 16 < depth && i <= kTile; i += 64 / sizeof(T)) {
          __builtin_prefetch(from + 16 * step + i, 0, 2);
        }
        copy_row(from, to + row * stride, along.count);
      }
    } else if constexpr (std::is_same_v<T, float>) {
      codes.at(context).decode(down.first, along.first, down.count, along.count, to, stride);
    }
    return is_by_class ? Matrix<T>{to, stride, 1} : Matrix<T>{to, 1, stride};
  }

  // The weights of the tile after this one, if they lie in one run.
  Prefetch after(const Context& context, Span tile) const {
    if (!weight || !is_by_class) return {};
    const Int bytes = std::min(kTile, classes - tile.end()) * depth * sizeof(T);
    return {context.data<T>(weight) + tile.end() * depth, 1, bytes, 0,
            turns_of<T>(tile.count, 1, depth)};
  }

  // Where a panel's logits of these classes are kept, a row of the panel's length for each class.
  T* kept_at(const Context& context, Span tile, Span panel) const {
    return context.data<T>(kept) + panel.first * classes + tile.first * panel.count;
  }

  // Writes a row of whole vectors for each class.
  void logits(const Context& context, Matrix<T> weights, Span tile, Span panel, Int place, T* to,
              Int stride, bool is_last) const {
    const Int width = round_up(panel.count, kLanes<T>);
    Prefetch ahead = is_last ? after(context, tile) : Prefetch();
    for (Int done = 0; done < depth; done += kMaxDepth) {
      const Matrix<T> input{context.data<T>(packed, 0) + place * depth + done * panel_rows};
      const Int some = std::min(kMaxDepth, depth - done);
      Matmul<T> matmul{tile.count, width, some, weights.from(0, done), input, to, stride};
      matmul.addend = Matrix<T>{context.data<T>(bias), 1, 0}.from(tile.first, 0);
      matmul.alpha = matmul.beta = scale;
      if (done) matmul.accumulating().beta = 1;
      multiply_packed(matmul, &ahead);
    }
    for (T* row = to; cap && row < to + tile.count * stride; row += stride) {
      for (Int i = 0; i < width; i += kLanes<T>) {
        store(row + i, hyperbolic_tangent(load(row + i)) * cap);
      }
    }
  }

  View x, weight;
  QuantizedArgument codes;
  // `kept` has the logits of the first rows, by panels, which the weight's gradient then need not
  // compute.
  View bias, labels, statistics, kept;
  bool is_by_class;
  Int rows, depth, classes, tiles, padded_rows;
  static constexpr Int panel_rows = kPanel<T>;
  T scale, cap, smoothing;
  // The cycles for a block of rows.
  double work;
  Schedule by_panel;
  Workspace packed;
};

// Each row's loss, and if asked, its derivative in the row's input.
//
// The sums leave out the label's class. So a loss near zero keeps its digits in the derivative.
template <class T>
class Loss : Layer<T> {
  using Base = Layer<T>;
  using Base::depth, Base::padded_rows, Base::panel_rows, Base::smoothing;

  // A slice's sums over its classes, for each row: the largest logit, the exponentials below that,
  // and the logits. Then the weights times those exponentials, and for all rows, the weights alone.
  struct Sums {
    T *largest, *exponentials, *logits, *weighted, *weights;
  };

 public:
  explicit Loss(Arguments& arguments) : Base(arguments) {
    losses_ = arguments.dense(kTypeOf<T>, {this->rows}), derivative_ = arguments.optional_view();
    require(!derivative_ || (derivative_.type == kTypeOf<T> && derivative_.is_dense() &&
                             derivative_.has_shape_of(this->x)),
            "a derivative of its input's shape");
    size_ = 3 * padded_rows + (derivative_ ? (padded_rows + 1) * depth : 0);
    slices_ =
        arguments.parts(std::min(this->tiles, kMostSlices), this->work, 10.0 * size_ / kLanes<T>);
    while (slices_ * padded_rows > kMostSummedRows) slices_ /= 2;
    // Rows are independent, so they are cut only as far as the threads need: each group of panels
    // fetches the weight anew.
    const Int panels = std::max<Int>(padded_rows / panel_rows, 1);
    const Int threads = arguments.schedule(slices_ * panels, this->work).threads;
    groups_ = std::min(panels, ceil_div(2 * threads - 1, slices_));
    adding_ = arguments.schedule(slices_ * groups_, this->work);
    finishing_ =
        arguments.schedule(padded_rows / kLanes<T>, size_ * (2 + 4.0 * slices_ / kLanes<T>));
    sums_ = arguments.workspace(slices_, size_ * sizeof(T));
    scores_ = arguments.workspace(adding_.threads, kTile * panel_rows * sizeof(T));
    near_ = this->room_for_weights(arguments, adding_.threads);
  }

  void operator()(const Context& context) const {
    check_indices(context.data<Int>(this->labels), this->rows, this->classes);
    for (Int first = 0; first < this->rows; first += kBlock) {
      const Span block = this->block(first);
      this->pack_input(context, block);
      context.parallel(adding_, [&](Tiles tiles) {
        for (Int tile = tiles.first; tile < tiles.last; ++tile) {
          const Range panels = part_of(ceil_div(block.count, panel_rows), groups_, tile % groups_);
          if (panels.first < panels.last)
            add_slice(context, tiles.thread, tile / groups_, block, panels);
        }
      });
      context.parallel(finishing_, [&](Tiles vectors) {
        for (Int vector = vectors.first; vector < vectors.last; ++vector) {
          const Int index = vector / kTileVectors, start = vector % kTileVectors * kLanes<T>;
          this->by_panels(block, {index, index + 1}, [&](Span panel, Int place) {
            if (start < panel.count) join_slices(context, place, start);
            for (Int lane = start; lane < std::min(start + kLanes<T>, panel.count); ++lane) {
              finish(context, panel.first + lane, place, lane);
            }
          });
        }
      });
    }
  }

 private:
  Sums sums(const Context& context, Int slice) const {
    T* const start = context.data<T>(sums_, slice);
    T* const weighted = start + 3 * padded_rows;
    return {start, start + padded_rows, start + 2 * padded_rows, weighted,
            derivative_ ? weighted + padded_rows * depth : nullptr};
  }

  void add_slice(const Context& context, int thread, Int slice, Span block, Range panels) const {
    const Sums own = sums(context, slice);
    T* const scores = context.data<T>(scores_, thread);
    const Int first = panels.first * panel_rows, count = panels.last * panel_rows - first;
    std::fill_n(own.largest + first, count, std::numeric_limits<T>::lowest());
    std::fill_n(own.exponentials + first, count, 0), std::fill_n(own.logits + first, count, 0);
    if (derivative_) std::fill_n(own.weighted + first * depth, count * depth, 0);
    const bool sums_weights = smoothing && derivative_ && first == 0;
    if (sums_weights) std::fill_n(own.weights, depth, 0);
    const Range tiles = part_of(this->tiles, slices_, slice);
    for (Int index = tiles.first; index < tiles.last; ++index) {
      const Span tile = this->tile(index);
      const Matrix<T> weights = this->fetch(context, tile, context.data<T>(near_, thread));
      if (sums_weights) add_weights(weights, tile.count, own.weights);
      this->by_panels(block, panels, [&](Span panel, Int place) {
        const Int width = round_up(panel.count, kLanes<T>);
        const bool is_last = place + panel_rows == first + count;
        this->logits(context, weights, tile, panel, place, scores, panel_rows, is_last);
        for (Int i = 0; this->is_kept(panel) && i < tile.count; ++i) {
          copy_row(scores + i * panel_rows, this->kept_at(context, tile, panel) + i * panel.count,
                   panel.count);
        }
        for (Int i = 0; smoothing && i < tile.count; ++i) {
          add_row(scores + i * panel_rows, own.logits + place, width);
        }
        take_out_labels(context, weights, tile, panel, scores);
        for (Int lane = 0; lane < width; lane += kLanes<T>) {
          exponentiate(scores + lane, tile.count, own, place, lane);
        }
        if (!derivative_) return;
        T* const to = own.weighted + place * depth;
        Matmul<T> matmul{depth, width, tile.count, weights.transposed(), {scores}, to, panel_rows};
        multiply_packed(matmul.accumulating());
      });
    }
  }

  void add_weights(Matrix<T> weights, Int count, T* sum) const {
    if (weights.column_stride == 1) {
      for (Int i = 0; i < count; ++i) add_row(weights.from(i, 0).data, sum, depth);
      return;
    }
    for (Int i = 0; i < depth; ++i) {
      sum[i] += sum_along<T>(count, [&](auto at) { return at.read(weights.from(0, i).data); });
    }
  }

  // Until `finish`, a row's loss holds its label's logit, and its derivative that class's weights.
  void take_out_labels(const Context& context, Matrix<T> weights, Span tile, Span panel,
                       T* scores) const {
    for (Int row = panel.first; row < panel.end(); ++row) {
      const Int label = this->label(context, row);
      if (!tile.holds(label)) continue;
      T& logit = scores[(label - tile.first) * panel_rows + row - panel.first];
      context.data<T>(losses_)[row] = std::exchange(logit, -kInfinity<T>);
      for (Int i = 0; derivative_ && i < depth; ++i) {
        context.data<T>(derivative_)[row * depth + i] = *weights.from(label - tile.first, i).data;
      }
    }
  }

  // For one vector of rows: each logit gives way to its class's share of the derivative.
  void exponentiate(T* scores, Int count, const Sums& own, Int place, Int lane) const {
    T* const end = scores + count * panel_rows;
    const Vector<T> before = load(own.largest + place + lane);
    Vector<T> largest = before, sum = {};
    for (T* at = scores; at < end; at += panel_rows) largest = greater_of(load(at), largest);
    const bool caps = this->cap;
    for (T* at = scores; at < end; at += panel_rows) {
      const Vector<T> logit = load(at), value = exp_of_negative(logit - largest);
      sum += value;
      store(at, caps ? value * this->derivative(logit) : value);
    }
    const Vector<T> shrink = exp_of_negative(before - largest);
    T* const exponentials = own.exponentials + place + lane;
    store(own.largest + place + lane, largest);
    store(exponentials, madd(load(exponentials), shrink, sum));
    if (!derivative_ || !nonzero_lanes(shrink - 1)) return;
    T* at = own.weighted + place * depth + lane;
    for (Int i = 0; i < depth; ++i, at += panel_rows) store(at, load(at) * shrink);
  }

  // For one vector of rows: adds the other slices' sums to the first's.
  void join_slices(const Context& context, Int place, Int lane) const {
    const Sums all = sums(context, 0);
    const Int at = place + lane;
    Vector<T> largest = load(all.largest + at);
    for (Int slice = 1; slice < slices_; ++slice) {
      largest = greater_of(load(sums(context, slice).largest + at), largest);
    }
    for (Int slice = 0; slice < slices_; ++slice) {
      const Sums own = sums(context, slice);
      const Vector<T> shrink = exp_of_negative(load(own.largest + at) - largest);
      const auto join = [&](const T* from, T* to, Vector<T> factor) {
        store(to, madd(load(from), factor, slice ? load(to) : Vector<T>{}));
      };
      join(own.exponentials + at, all.exponentials + at, shrink);
      join(own.logits + at, all.logits + at, splat<T>(1));
      for (Int i = 0, offset = place * depth + lane; derivative_ && i < depth;
           ++i, offset += panel_rows) {
        join(own.weighted + offset, all.weighted + offset, shrink);
      }
    }
    store(all.largest + at, largest);
  }

  void finish(const Context& context, Int row, Int place, Int lane) const {
    const Sums all = sums(context, 0);
    T& loss = context.data<T>(losses_)[row];
    const T chosen = loss, even = smoothing / this->classes, logits = all.logits[place + lane];
    const T largest = std::max(chosen, all.largest[place + lane]);
    const T shrink = std::exp(all.largest[place + lane] - largest);
    const T others = all.exponentials[place + lane] * shrink;
    const T sum = others + std::exp(chosen - largest), log_sum = std::log(sum);
    const T derivative = this->cap ? this->derivative(splat(chosen))[0] : 1;
    loss = log_sum - (chosen - largest) + (smoothing ? smoothing * chosen - even * logits : 0);
    this->statistic(context, kLargest)[row] = largest;
    this->statistic(context, kLogSum)[row] = log_sum;
    this->statistic(context, kLabelDerivative)[row] = derivative;
    if (!derivative_) return;
    T* const to = context.data<T>(derivative_) + row * depth;
    const T factor = this->factor();
    const T of_label = (smoothing - others / sum) * derivative * factor,
            share = shrink / sum * factor;
    const T* weighted = all.weighted + place * depth + lane;
    for (Int i = 0; i < depth; ++i) to[i] = to[i] * of_label + weighted[i * panel_rows] * share;
    for (Int slice = 0; smoothing && slice < slices_; ++slice) {
      const T* weights = sums(context, slice).weights;
      along<T>(depth,
               [&](auto at) { at.write(to, at.read(to) - at.read(weights) * (even * factor)); });
    }
  }

  View losses_, derivative_;
  Int size_, slices_, groups_;
  Schedule adding_, finishing_;
  Workspace sums_, scores_, near_;
};

template <class T>
Kernel linear_cross_entropy(Arguments& arguments) {
  return Loss<T>(arguments);
}
ORTDATA_FLOAT_KERNEL(linear_cross_entropy);

// From the losses' gradient, that of the bias, and if asked, that of the weight.
template <class T>
Kernel linear_cross_entropy_gradient(Arguments& arguments) {
  const Layer<T> layer(arguments);
  const View upstream = arguments.dense(kTypeOf<T>, {layer.rows});
  const View of_bias = arguments.dense(kTypeOf<T>, {layer.classes});
  const View of_weight = arguments.optional_view();
  require(!of_weight || (of_weight.type == kTypeOf<T> && of_weight.is_dense() &&
                         of_weight.size() == layer.classes * layer.depth),
          "a gradient of its weight's size");
  const Int stride = layer.padded_rows + kSkew, depth = layer.depth;
  const Schedule schedule = arguments.schedule(layer.tiles, layer.work);
  const Workspace near = layer.room_for_weights(arguments, schedule.threads);
  const Workspace scores = arguments.workspace(schedule.threads, kTile * stride * sizeof(T));
  // A block of x, as the b of each tile's matmul if the weight lies by class, and else as its a.
  const Workspace operand =
      arguments.workspace(1, bool(of_weight) * round_up(depth, kPanel<T>) * stride * sizeof(T));
  const Schedule by_strip = arguments.schedule(ceil_div(depth, kPanel<T>), 0.5 * stride * depth);
  const Workspace workspace =
      arguments.workspace(schedule.threads, gemm_workspace(kTile, kBlock, sizeof(T)));

  const auto arrange = [=](const Context& context, Span block, Int strip) {
    const Int first = strip * kPanel<T>, count = std::min(kPanel<T>, depth - first);
    const T* const x = context.data<T>(layer.x) + block.first * depth + first;
    T* const to = context.data<T>(operand, 0);
    layer.is_by_class ? pack<T>({x, depth}, count, block.count, to + first * block.count)
                      : copy_transposed(x, depth, to + first * stride, stride, block.count, count);
  };

  // Writes the gradient of a panel's logits, which may lie there already.
  const auto differentiate = [=](const Context& context, Span tile, Span panel, Matrix<T> from,
                                 T* logits) {
    const T* const grads = context.data<T>(upstream) + panel.first;
    const T* const largest = layer.statistic(context, kLargest) + panel.first;
    const T* const log_sum = layer.statistic(context, kLogSum) + panel.first;
    const T factor = layer.factor(), even = layer.smoothing / layer.classes;
    const bool caps = layer.cap;
    for (Int i = 0; i < tile.count; ++i) {
      along<T>(panel.count, [&](auto at) {
        const Vector<T> logit = at.read(from.from(i, 0).data), grad = at.read(grads) * factor;
        const Vector<T> value =
            (exp_of_negative(logit - at.read(largest) - at.read(log_sum)) - even) * grad;
        store(logits + i * stride + at.index, caps ? value * layer.derivative(logit) : value);
      });
    }
    for (Int lane = 0; lane < panel.count; ++lane) {
      const Int label = layer.label(context, panel.first + lane);
      if (!tile.holds(label)) continue;
      logits[(label - tile.first) * stride + lane] -=
          (1 - layer.smoothing) * grads[lane] * factor *
          layer.statistic(context, kLabelDerivative)[panel.first + lane];
    }
  };

  const auto add_tile = [=](const Context& context, int thread, Span tile, Span block) {
    T* const grads = context.data<T>(scores, thread);
    const Matrix<T> weights = layer.is_kept(block)
                                  ? Matrix<T>{}
                                  : layer.fetch(context, tile, context.data<T>(near, thread));
    layer.by_panels(block, {0, layer.by_panel.tiles}, [&](Span panel, Int place) {
      T* const to = grads + panel.first - block.first;
      Matrix<T> logits{to, stride};
      if (layer.is_kept(panel)) {
        logits = {layer.kept_at(context, tile, panel), panel.count};
      } else {
        layer.logits(context, weights, tile, panel, place, to, stride, panel.end() == block.end());
      }
      differentiate(context, tile, panel, logits, to);
    });
    for (Int i = 0; i < tile.count; ++i) {
      T& sum = context.data<T>(of_bias)[tile.first + i];
      sum = (block.first ? sum : 0) +
            sum_along<T>(block.count, [&](auto at) { return at.read(grads + i * stride); });
    }
    if (!of_weight) return;
    const Matrix<T> by_class{grads, stride}, x{context.data<T>(operand, 0), stride};
    T* const to = context.data<T>(of_weight);
    if (layer.is_by_class) {
      Matmul<T> matmul{tile.count, depth, block.count, by_class, x, to + tile.first * depth, depth};
      return multiply_packed(block.first ? matmul.accumulating() : matmul);
    }
    Matmul<T> matmul{depth,           tile.count,   block.count, x, by_class.transposed(),
                     to + tile.first, layer.classes};
    multiply(block.first ? matmul.accumulating() : matmul, context.data<T>(workspace, thread));
  };

  return [=](Context& context) {
    for (Int first = 0; first == 0 || first < layer.rows; first += kBlock) {
      const Span block = layer.block(first);
      if (!layer.is_kept(block)) layer.pack_input(context, block);
      context.parallel(by_strip, [&](Tiles strips) {
        for (Int strip = strips.first; of_weight && strip < strips.last; ++strip)
          arrange(context, block, strip);
      });
      context.parallel(schedule, [&](Tiles tiles) {
        for (Int index = tiles.first; index < tiles.last; ++index) {
          add_tile(context, tiles.thread, layer.tile(index), block);
        }
      });
    }
  };
}
ORTDATA_FLOAT_KERNEL(linear_cross_entropy_gradient);

}  // namespace
}  // namespace ortdata
