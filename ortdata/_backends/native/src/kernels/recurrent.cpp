// The loop over time of an RNN, an LSTM or a GRU, and back. The matmuls with the input, and the
// weights' gradients, are taken for all steps at once, outside it. A tile is a row of the batch.
#include "core/functions.h"
#include "core/kernel.h"
#include "kernels/copy.h"
#include "kernels/tiles.h"

namespace ortdata {
namespace {

// One row of the batch at one step. `gates` come as the input's part, and leave activated.
template <class T>
struct Row {
  Int size;
  T *gates, *hidden, *next_hidden, *memory, *next_memory;
};

// With tanh or ReLU, and no memory.
template <bool Rectifies>
struct Rnn {
  static constexpr int kGates = 1;

  template <class T>
  static void forward(Row<T> row, const T* recalled) {
    along<T>(row.size, [&](auto at) {
      const Vector<T> sum = at.read(row.gates) + at.read(recalled);
      at.write(row.next_hidden, Rectifies ? greater_of(Vector<T>{}, sum) : hyperbolic_tangent(sum));
    });
  }

  template <class T>
  static void backward(Row<T> row, T* hidden, T*, T* gates, T*) {
    along<T>(row.size, [&](auto at) {
      const Vector<T> value = at.read(row.next_hidden), grad = at.read(hidden), zero = {};
      at.write(gates, Rectifies ? (value > 0 ? grad : zero) : grad * (1 - value * value));
      at.write(hidden, zero);
    });
  }
};

// Gates in ONNX's order: input, output, forget, candidate. The memory is the cell state.
struct Lstm {
  static constexpr int kGates = 4;

  template <class T>
  static void forward(Row<T> row, const T* recalled) {
    along<T>(row.size, [&](auto at) {
      const auto gate = [&](int index, auto activation) {
        T* own = row.gates + index * row.size;
        const Vector<T> value = activation(at.read(own) + at.read(recalled + index * row.size));
        at.write(own, value);
        return value;
      };
      const auto logistic = [](Vector<T> x) { return sigmoid(x); };
      const Vector<T> input = gate(0, logistic), output = gate(1, logistic),
                      forget = gate(2, logistic);
      const Vector<T> cell = forget * at.read(row.memory) +
                             input * gate(3, [](Vector<T> x) { return hyperbolic_tangent(x); });
      at.write(row.next_memory, cell);
      at.write(row.next_hidden, output * hyperbolic_tangent(cell));
    });
  }

  // `hidden` and `memory` are the states' gradients. They leave as what bypasses the weights.
  template <class T>
  static void backward(Row<T> row, T* hidden, T* memory, T* gates, T*) {
    along<T>(row.size, [&](auto at) {
      const auto gate = [&](int index) { return at.read(row.gates + index * row.size); };
      const Vector<T> input = gate(0), output = gate(1), forget = gate(2), candidate = gate(3);
      const Vector<T> grad = at.read(hidden),
                      squashed = hyperbolic_tangent(at.read(row.next_memory));
      const Vector<T> cell = at.read(memory) + grad * output * (1 - squashed * squashed);
      at.write(gates, cell * candidate * input * (1 - input));
      at.write(gates + row.size, grad * squashed * output * (1 - output));
      at.write(gates + 2 * row.size, cell * at.read(row.memory) * forget * (1 - forget));
      at.write(gates + 3 * row.size, cell * input * (1 - candidate * candidate));
      at.write(memory, cell * forget);
      at.write(hidden, Vector<T>{});
    });
  }
};

// Gates: update, reset, candidate. The reset comes after the matmul, which the memory keeps.
struct Gru {
  static constexpr int kGates = 3;

  template <class T>
  static void forward(Row<T> row, const T* recalled) {
    T *updates = row.gates, *resets = updates + row.size, *candidates = resets + row.size;
    along<T>(row.size, [&](auto at) {
      const Vector<T> update = sigmoid(at.read(updates) + at.read(recalled));
      const Vector<T> reset = sigmoid(at.read(resets) + at.read(recalled + row.size));
      const Vector<T> product = at.read(recalled + 2 * row.size);
      const Vector<T> candidate = hyperbolic_tangent(at.read(candidates) + reset * product);
      at.write(updates, update), at.write(resets, reset), at.write(candidates, candidate);
      at.write(row.next_memory, product);
      at.write(row.next_hidden, candidate + update * (at.read(row.hidden) - candidate));
    });
  }

  template <class T>
  static void backward(Row<T> row, T* hidden, T*, T* gates, T* recalled) {
    along<T>(row.size, [&](auto at) {
      const auto gate = [&](int index) { return at.read(row.gates + index * row.size); };
      const Vector<T> update = gate(0), reset = gate(1), candidate = gate(2),
                      grad = at.read(hidden);
      const Vector<T> of_candidate = grad * (1 - update) * (1 - candidate * candidate);
      const Vector<T> of_update = grad * (at.read(row.hidden) - candidate) * update * (1 - update);
      const Vector<T> of_reset = of_candidate * at.read(row.next_memory) * reset * (1 - reset);
      for (T* to : {gates, recalled}) at.write(to, of_update), at.write(to + row.size, of_reset);
      at.write(gates + 2 * row.size, of_candidate);
      at.write(recalled + 2 * row.size, of_candidate * reset);
      at.write(hidden, grad * update);
    });
  }
};

// The states have one more step than the gates: the first, or if it runs in reverse, the last.
template <class T, class Cell>
struct Recurrence {
  View gates, hidden, memory, weights, valid;
  bool is_reverse;
  Int steps, rows, width, size;
  Schedule schedule;
  Workspace packed;

  explicit Recurrence(Arguments& arguments) : gates(arguments.dense(kTypeOf<T>)) {
    steps = gates.shape[0], rows = gates.shape[1], width = gates.shape[2],
    size = width / Cell::kGates;
    require(gates.has_shape({steps, rows, size * Cell::kGates}), "gates of (steps, rows, width)");
    if (steps == 0)
      fail("a recurrent layer is given sequences of no steps. Pad them to one or more");
    hidden = arguments.dense(gates.type, {steps + 1, rows, size});
    memory = arguments.dense(gates.type, {steps + 1, rows, size});
    weights = arguments.dense(gates.type, {width, size});
    valid = arguments.optional_view();
    require(
        !valid || (valid.type == gates.type && valid.is_dense() && valid.has_shape({steps, rows})),
        "a mark for each step");
    is_reverse = arguments.integer();
    schedule = arguments.schedule(rows, double(gates.size()) * (size / kLanes<T> + 4));
    // A task reads all the weights at every step, however few its rows, so a thread takes only one.
    schedule.tasks = schedule.threads;
    packed = arguments.workspace(
        schedule.threads,
        std::max(packed_size<T>(width, size), packed_size<T>(size, width)) * sizeof(T));
  }

  // Past the end of its sequence, a row's states stay as they are.
  bool is_held(const Context& context, Int step, Int row) const {
    return valid && context.data<T>(valid)[step * rows + row] == 0;
  }

  // A step's gates for these rows, which a matmul with the weights fetches meanwhile.
  Prefetch gates_at(const Context& context, Int step, Tiles tiles) const {
    const Int count = tiles.last - tiles.first;
    if (step < 0 || step >= steps) return {};
    return {row(context, step, tiles.first).gates, 1, count * width * Int(sizeof(T)), 0,
            turns_of<T>(count, width, size)};
  }

  Row<T> row(const Context& context, Int step, Int row) const {
    const Int before = ((step + is_reverse) * rows + row) * size,
              after = ((step + !is_reverse) * rows + row) * size;
    T *h = context.data<T>(hidden), *c = context.data<T>(memory);
    return {size,       context.data<T>(gates) + (step * rows + row) * width,
            h + before, h + after,
            c + before, c + after};
  }
};

template <class T, class Cell>
Kernel forward(Arguments& arguments) {
  const Recurrence<T, Cell> at(arguments);
  const View bias = arguments.dense(kTypeOf<T>, {at.width});
  const Workspace products = arguments.workspace(
      at.schedule.threads, ceil_div(at.rows, at.schedule.tasks) * at.width * sizeof(T));
  return [=](Context& context) {
    context.parallel(at.schedule, [&](Tiles tiles) {
      T *packed = context.data<T>(at.packed, tiles.thread),
        *recalled = context.data<T>(products, tiles.thread);
      pack<T>({context.data<T>(at.weights), 1, at.size}, at.width, at.size, packed);
      for (Int done = 0; done < at.steps; ++done) {
        const Int step = at.is_reverse ? at.steps - 1 - done : done;
        Prefetch ahead = at.gates_at(context, step, tiles);
        multiply_packed<T>({tiles.last - tiles.first,
                            at.width,
                            at.size,
                            {at.row(context, step, tiles.first).hidden, at.size},
                            {packed},
                            recalled,
                            at.width,
                            {context.data<T>(bias), 0}},
                           &ahead);
        for (Int index = tiles.first; index < tiles.last; ++index) {
          const Row<T> row = at.row(context, step, index);
          if (at.is_held(context, step, index)) {
            copy_row(row.hidden, row.next_hidden, at.size),
                copy_row(row.memory, row.next_memory, at.size);
          } else {
            Cell::forward(row, recalled + (index - tiles.first) * at.width);
          }
        }
      }
    });
  };
}

// The states' gradients come as those of the last states, and leave as those of the first.
template <class T, class Cell>
Kernel backward(Arguments& arguments) {
  const Recurrence<T, Cell> at(arguments);
  const View upstream = arguments.view(kTypeOf<T>);
  require(upstream.has_shape({at.steps, at.rows, at.size}) &&
              (at.size <= 1 || upstream.strides[2] == 1),
          "a gradient for each step");
  const auto state = [&] { return arguments.dense(kTypeOf<T>, {at.rows, at.size}); };
  const auto like_gates = [&] {
    return arguments.dense(kTypeOf<T>, {at.steps, at.rows, at.width});
  };
  // The last two are the same, but in a GRU.
  const View grad_hidden = state(), grad_memory = state(), grad_gates = like_gates(),
             grad_recalled = like_gates();
  return [=](Context& context) {
    context.parallel(at.schedule, [&](Tiles tiles) {
      T *packed = context.data<T>(at.packed, tiles.thread), *hidden = context.data<T>(grad_hidden);
      pack<T>({context.data<T>(at.weights), at.size}, at.size, at.width, packed);
      for (Int done = 0; done < at.steps; ++done) {
        const Int step = at.is_reverse ? done : at.steps - 1 - done;
        T* gates = context.data<T>(grad_gates) + step * at.rows * at.width;
        T* recalled = context.data<T>(grad_recalled) + step * at.rows * at.width;
        for (Int row = tiles.first; row < tiles.last; ++row) {
          if (at.is_held(context, step, row)) {
            for (T* to : {gates, recalled}) std::fill_n(to + row * at.width, at.width, 0);
            continue;
          }
          add_row(
              context.data<T>(upstream) + step * upstream.strides[0] + row * upstream.strides[1],
              hidden + row * at.size, at.size);
          Cell::backward(at.row(context, step, row), hidden + row * at.size,
                         context.data<T>(grad_memory) + row * at.size, gates + row * at.width,
                         recalled + row * at.width);
        }
        Prefetch ahead = at.gates_at(context, step + (at.is_reverse ? 1 : -1), tiles);
        multiply_packed(Matmul<T>{tiles.last - tiles.first,
                                  at.size,
                                  at.width,
                                  {recalled + tiles.first * at.width, at.width},
                                  {packed},
                                  hidden + tiles.first * at.size,
                                  at.size}
                            .accumulating(),
                        &ahead);
      }
    });
  };
}

template <class T>
constexpr Factory rnn = forward<T, Rnn<false>>;
template <class T>
constexpr Factory rnn_gradient = backward<T, Rnn<false>>;
template <class T>
constexpr Factory relu_rnn = forward<T, Rnn<true>>;
template <class T>
constexpr Factory relu_rnn_gradient = backward<T, Rnn<true>>;
template <class T>
constexpr Factory lstm = forward<T, Lstm>;
template <class T>
constexpr Factory lstm_gradient = backward<T, Lstm>;
template <class T>
constexpr Factory gru = forward<T, Gru>;
template <class T>
constexpr Factory gru_gradient = backward<T, Gru>;
ORTDATA_FLOAT_KERNEL(rnn);
ORTDATA_FLOAT_KERNEL(rnn_gradient);
ORTDATA_FLOAT_KERNEL(relu_rnn);
ORTDATA_FLOAT_KERNEL(relu_rnn_gradient);
ORTDATA_FLOAT_KERNEL(lstm);
ORTDATA_FLOAT_KERNEL(lstm_gradient);
ORTDATA_FLOAT_KERNEL(gru);
ORTDATA_FLOAT_KERNEL(gru_gradient);

}  // namespace
}  // namespace ortdata
