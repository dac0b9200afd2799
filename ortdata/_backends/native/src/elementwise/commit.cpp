// The update of the state, in place: all of it, or none.
//
// Chains write over their own inputs, so the result must be known to be finite beforehand. Bounds
// on each array are kept from step to step, and carried through the chains. Only where that proves
// nothing, as on the first step, are the chains run once without writing.
#include "elementwise/chain.h"

namespace ortdata {
namespace {

// The counters that the caller reads.
enum Counter { kSteps, kRefusals, kCounters };

constexpr double kLooseBound = 1e9;

struct Update {
  Chain chain;
  // The row of the bounds for each input and output, or -1 for an input that is no state.
  std::vector<Int> read, written;
  Workspace partial;
  std::vector<Interval> inputs, outputs;
};

template <class T>
Interval measure(const Context& context, const Update& update, const View& view) {
  const T* data = context.data<T>(view);
  if (view.size() > 0 && view.rank == 2 && !view.strides[0] && !view.strides[1])
    return {*data, *data};
  if (!view.is_dense()) return Interval::unknown();
  // Cut as the update is, so that no part moves between the caches of two cores.
  const int tasks = update.chain.tasks();
  context.parallel(tasks, view.size(), [&](Share share) {
    *context.data<Interval>(update.partial, share.task) =
        range_of(data + share.first, share.last - share.first);
  });
  Interval range{0, 0};
  for (int task = 0; task < tasks; ++task) {
    range = hull(range, *context.data<Interval>(update.partial, task));
  }
  return range;
}

bool is_finite(const std::vector<Interval>& bounds) {
  return std::all_of(bounds.begin(), bounds.end(), [](Interval bound) {
    return bound.is_within(std::numeric_limits<double>::max());
  });
}

bool stays_finite(const Context& context, Update& update, const Interval* bounds) {
  for (std::size_t i = 0; i < update.read.size(); ++i) {
    const View& view = update.chain.stored(i);
    update.inputs[i] = update.read[i] >= 0          ? bounds[update.read[i]]
                       : view.type == Type::kFloat  ? measure<float>(context, update, view)
                       : view.type == Type::kDouble ? measure<double>(context, update, view)
                                                    : Interval::unknown();
  }
  update.chain.bound(update.inputs.data(), update.outputs.data());
  if (is_finite(update.outputs)) return true;
  update.chain.execute(context, false, update.outputs.size(), update.outputs.data());
  return is_finite(update.outputs);
}

Update read_update(Arguments& arguments, Int arrays) {
  Update update{Chain(arguments), {}, {}, {}, {}, {}};
  update.chain.read_sparse(arguments);
  const Chain& chain = update.chain;
  require(chain.type() == Type::kFloat || chain.type() == Type::kDouble, "a state of floats");
  for (std::size_t i = 0; i < chain.inputs().size(); ++i) {
    require(update.read.emplace_back(arguments.integer()) < arrays, "a bound for each array");
  }
  for (const View& output : chain.outputs()) {
    const Int row = update.written.emplace_back(arguments.integer());
    require(0 <= row && row < arrays && output.type == chain.type(), "a bound for each array");
  }
  update.partial = arguments.workspace(chain.tasks(), sizeof(Interval));
  update.inputs.resize(update.read.size());
  update.outputs.resize(update.written.size());
  return update;
}

Kernel commit(Arguments& arguments) {
  const View loss = arguments.view(), counters = arguments.dense(Type::kInt64, {kCounters});
  const View bounds = arguments.dense(Type::kDouble);
  require(loss.size() == 1 && (loss.type == Type::kFloat || loss.type == Type::kDouble), "a loss");
  std::vector<Update> updates;
  for (Int count = arguments.integer(); count > 0; --count) {
    updates.push_back(read_update(arguments, bounds.size() / 2));
  }
  return [=, updates = std::move(updates)](Context& context) mutable {
    Interval* known = reinterpret_cast<Interval*>(context.data<double>(bounds));
    bool is_sound = std::isfinite(loss.type == Type::kFloat ? *context.data<float>(loss)
                                                            : *context.data<double>(loss));
    for (Update& update : updates) is_sound = is_sound && stays_finite(context, update, known);
    ++context.data<Int>(counters)[is_sound ? kSteps : kRefusals];
    context.is_halted = !is_sound;
    if (!is_sound) return;
    for (Update& update : updates) {
      // The first output is the weights. Their bound loosens with each step, until it is measured.
      const bool measures = !update.outputs[0].is_within(kLooseBound);
      update.chain.execute(context, true, measures, update.outputs.data());
      for (std::size_t i = 0; i < update.written.size(); ++i)
        known[update.written[i]] = update.outputs[i];
    }
  };
}
ORTDATA_KERNEL(commit);

}  // namespace
}  // namespace ortdata
