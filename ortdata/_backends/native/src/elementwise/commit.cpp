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

// The chain of one weight and its optimizer's state.
struct Update {
  Update(Arguments& arguments, Int arrays) : chain(arguments) {
    chain.read_sparse(arguments);
    require(chain.type() == Type::kFloat || chain.type() == Type::kDouble, "a state of floats");
    for (std::size_t i = 0; i < chain.inputs().size(); ++i) {
      require(read.emplace_back(arguments.integer()) < arrays, "a bound for each array");
    }
    for (const View& output : chain.outputs()) {
      const Int row = written.emplace_back(arguments.integer());
      require(0 <= row && row < arrays && output.type == chain.type(), "a bound for each array");
    }
    inputs.resize(read.size());
    outputs.resize(written.size());
  }

  void cut(int count) { ranges.resize((pieces = count) * width()); }
  Interval* ranges_of(int piece) { return ranges.data() + piece * width(); }
  std::size_t width() const { return std::max(inputs.size(), outputs.size()); }

  Interval over_pieces(int index) {
    Interval range = ranges[index];
    for (int piece = 1; piece < pieces; ++piece) range = hull(range, ranges_of(piece)[index]);
    return range;
  }

  void take_measured_outputs() {
    for (int i = 0; i < measured; ++i) outputs[i] = over_pieces(i);
  }

  bool is_finite() const {
    return std::all_of(outputs.begin(), outputs.end(), [](Interval bound) {
      return bound.is_within(std::numeric_limits<double>::max());
    });
  }

  Chain chain;
  // The row of the bounds for each input and output, or -1 for an input that is no state.
  std::vector<Int> read, written;
  std::vector<Interval> inputs, outputs;
  // It is cut into pieces, for each of which a pass finds the ranges of its inputs or outputs.
  int pieces = 0;
  std::vector<Interval> ranges;
  // How many of its first outputs the next pass measures.
  int measured = 0;
};

// The range of one of so many parts of a view.
template <class T>
Interval measure(const Context& context, const View& view, Int parts, Int part) {
  const T* data = context.data<T>(view);
  if (view.size() > 0 && view.rank == 2 && !view.strides[0] && !view.strides[1])
    return {*data, *data};
  if (!view.is_dense()) return Interval::unknown();
  const auto [first, last] = part_of(view.size(), parts, part);
  return range_of(data + first, last - first);
}

// Each of its passes is one job over all the weights, so that threads do not meet after each.
class Commit {
 public:
  explicit Commit(Arguments& arguments)
      : loss_(arguments.view()),
        counters_(arguments.dense(Type::kInt64, {kCounters})),
        bounds_(arguments.dense(Type::kDouble)) {
    require(loss_.size() == 1 && (loss_.type == Type::kFloat || loss_.type == Type::kDouble),
            "a loss");
    Int blocks = 0, scratch_bytes = 0;
    double work = 0, largest = 0;
    for (Int count = arguments.integer(); count > 0; --count) {
      const Chain& chain = updates_.emplace_back(arguments, bounds_.size() / 2).chain;
      blocks += chain.blocks(), scratch_bytes = std::max(scratch_bytes, chain.scratch_bytes());
      work += chain.work(), largest = std::max(largest, chain.work());
    }
    // A few small weights are quicker in the cache of the one thread that multiplies by them.
    schedule_ = arguments.schedule(blocks, std::max(largest, work / 4));
    schedule_.tiles = schedule_.tasks;
    scratch_ = arguments.workspace(schedule_.threads, scratch_bytes);
    deal_pieces(arguments);
  }

  void operator()(Context& context) {
    Interval* known = reinterpret_cast<Interval*>(context.data<double>(bounds_));
    const double loss =
        loss_.type == Type::kFloat ? *context.data<float>(loss_) : *context.data<double>(loss_);
    const bool is_sound =
        std::isfinite(loss) && (is_bounded(context, known) || passes_trial(context));
    ++context.data<Int>(counters_)[is_sound ? kSteps : kRefusals];
    context.is_halted = !is_sound;
    if (!is_sound) return;
    // The first output is the weights. Their bound loosens with each step, until it is measured.
    for (Update& update : updates_) update.measured = !update.outputs[0].is_within(kLooseBound);
    run_chains(context, true);
    for (const Update& update : updates_) {
      for (std::size_t i = 0; i < update.written.size(); ++i)
        known[update.written[i]] = update.outputs[i];
    }
  }

 private:
  struct Place {
    int update, piece;
  };

  // The n-th piece of a weight goes to the lightest task in the n-th part of the tasks. A thread
  // then updates the rows that it multiplies by, which stay in its cache.
  void deal_pieces(const Arguments& arguments) {
    tasks_.resize(schedule_.tasks);
    std::vector<double> loads(tasks_.size());
    for (std::size_t index = 0; index < updates_.size(); ++index) {
      Update& update = updates_[index];
      const Chain& chain = update.chain;
      const int pieces =
          std::min(arguments.schedule(chain.blocks(), chain.work()).tasks, schedule_.tasks);
      update.cut(pieces);
      for (int piece = 0; piece < pieces; ++piece) {
        const auto [first, last] = part_of(loads.size(), pieces, piece);
        const auto lightest = std::min_element(loads.begin() + first, loads.begin() + last);
        *lightest += chain.work() / pieces;
        tasks_[lightest - loads.begin()].push_back({int(index), piece});
      }
    }
  }

  // Calls `visit(update, piece, thread)`.
  template <class Visit>
  void each_piece(const Context& context, Visit visit) {
    context.parallel(schedule_, [&](Tiles tiles) {
      for (const Place& place : tasks_[tiles.first])
        visit(updates_[place.update], place.piece, tiles.thread);
    });
  }

  // Whether the bounds on the state, and the ranges of the gradients, show the results to be
  // finite.
  bool is_bounded(const Context& context, const Interval* known) {
    each_piece(context, [&](Update& update, int piece, int) {
      const Int pieces = update.pieces;
      for (std::size_t i = 0; i < update.read.size(); ++i) {
        const View& view = update.chain.stored(i);
        update.ranges_of(piece)[i] =
            update.read[i] >= 0          ? known[update.read[i]]
            : view.type == Type::kFloat  ? measure<float>(context, view, pieces, piece)
            : view.type == Type::kDouble ? measure<double>(context, view, pieces, piece)
                                         : Interval::unknown();
      }
    });
    for (Update& update : updates_) {
      for (std::size_t i = 0; i < update.read.size(); ++i) update.inputs[i] = update.over_pieces(i);
      update.chain.bound(update.inputs.data(), update.outputs.data());
    }
    return is_finite();
  }

  bool passes_trial(const Context& context) {
    for (Update& update : updates_)
      update.measured = update.is_finite() ? 0 : update.outputs.size();
    run_chains(context, false);
    return is_finite();
  }

  void run_chains(const Context& context, bool writes) {
    each_piece(context, [&](Update& update, int piece, int thread) {
      if (!writes && !update.measured) return;
      update.chain.run(context, part_of(update.chain.blocks(), update.pieces, piece),
                       context.data<char>(scratch_, thread), writes, update.measured,
                       update.ranges_of(piece));
    });
    for (Update& update : updates_) update.take_measured_outputs();
  }

  bool is_finite() const {
    return std::all_of(updates_.begin(), updates_.end(),
                       [](const Update& update) { return update.is_finite(); });
  }

  View loss_, counters_, bounds_;
  std::vector<Update> updates_;
  // A tile is one of these.
  std::vector<std::vector<Place>> tasks_;
  Schedule schedule_;
  Workspace scratch_;
};

Kernel commit(Arguments& arguments) { return Commit(arguments); }
ORTDATA_KERNEL(commit);

}  // namespace
}  // namespace ortdata
