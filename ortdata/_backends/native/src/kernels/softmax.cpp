// Softmax along the rows of a matrix, alone or with cross-entropy.
#include "kernels/softmax.h"

#include <cmath>

#include "kernels/indexing.h"

namespace ortdata {
namespace {

template <class T>
Kernel softmax(Arguments& arguments) {
  const View x = arguments.dense(kTypeOf<T>);
  const Int rows = x.shape[0], length = x.shape[1];
  const View y = arguments.dense(x.type, {rows, length});
  const bool takes_log = arguments.integer();
  require(x.rank == 2, "a matrix");
  const Schedule schedule = arguments.schedule(rows, 2.0 * x.size());
  return [=](Context& context) {
    context.parallel(schedule, [&](Tiles tiles) {
      for (Int row = tiles.first; row < tiles.last; ++row) {
        const T* from = context.data<T>(x) + row * length;
        T* to = context.data<T>(y) + row * length;
        const Exponentials<T> found(from, to, length);
        if (takes_log) {
          const T log_sum = std::log(found.sum);
          along<T>(length, [&](auto at) { at.write(to, at.read(from) - found.largest - log_sum); });
        } else {
          scale_row(to, length, 1 / found.sum);
        }
      }
    });
  };
}
ORTDATA_FLOAT_KERNEL(softmax);

// For few classes: a row of the batch in each lane.
template <class T>
void cross_entropy_across(const T* logits, const Int* labels, T* losses, T* derivatives, Int rows,
                          Int classes) {
  Vector<T> columns[kLanes<T>] = {}, largest = splat(-kInfinity<T>), chosen = {}, sum = {};
  for (Int row = 0; row < rows; ++row) {
    for (Int i = 0; i < classes; ++i) columns[i][row] = logits[row * classes + i];
    chosen[row] = logits[row * classes + from_start(labels[row], classes)];
  }
  for (Int i = 0; i < classes; ++i) largest = greater_of(columns[i], largest);
  for (Int i = 0; i < classes; ++i) sum += columns[i] = exp_of_negative(columns[i] - largest);
  for (Int i = 0; i < classes; ++i) columns[i] /= sum;
  store_some(losses, logarithm(sum) - (chosen - largest), rows);
  for (Int row = 0; row < rows; ++row) {
    for (Int i = 0; i < classes; ++i)
      derivatives[row * classes + i] = columns[i][row] - (i == labels[row]);
  }
}

// Each row's loss, and its derivative in the logits.
template <class T>
Kernel cross_entropy(Arguments& arguments) {
  const View logits = arguments.dense(kTypeOf<T>);
  const Int rows = logits.shape[0], classes = logits.shape[1];
  const View labels = arguments.dense(Type::kInt64, {rows}),
             losses = arguments.dense(logits.type, {rows});
  const View derivatives = arguments.dense(logits.type, {rows, classes});
  require(logits.rank == 2, "a matrix");
  const Schedule schedule = arguments.schedule(rows, 2.0 * logits.size() + 20 * rows);
  return [=](Context& context) {
    const Int* label = context.data<Int>(labels);
    check_indices(label, rows, classes);
    context.parallel(schedule, [&](Tiles tiles) {
      for (Int row = tiles.first; row < tiles.last; ++row) {
        const T* x = context.data<T>(logits) + row * classes;
        T *loss = context.data<T>(losses) + row,
          *derivative = context.data<T>(derivatives) + row * classes;
        if (classes <= kLanes<T>) {
          cross_entropy_across(x, label + row, loss, derivative,
                               std::min<Int>(kLanes<T>, tiles.last - row), classes);
          row += kLanes<T> - 1;
          continue;
        }
        const Exponentials<T> found(x, derivative, classes);
        *loss = std::log(found.sum) - (x[from_start(label[row], classes)] - found.largest);
        scale_row(derivative, classes, 1 / found.sum);
        if (label[row] >= 0) derivative[label[row]] -= 1;
      }
    });
  };
}
ORTDATA_FLOAT_KERNEL(cross_entropy);

}  // namespace
}  // namespace ortdata
