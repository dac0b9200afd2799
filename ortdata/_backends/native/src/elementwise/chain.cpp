#include "elementwise/chain.h"

#include "kernels/copy.h"

namespace ortdata {
namespace {

constexpr Int kBlockBytes = 2048;
// A vector more, for whole vectors that end past a block. It also spreads blocks over the cache.
constexpr Int kBlockStride = kBlockBytes + 64;

template <class To, class From>
ORTDATA_INLINE To converted(From x) {
  if constexpr (std::is_same_v<To, std::uint8_t>) {
    return x != 0;
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    // C++ leaves a value out of range undefined. This is what x86 gives.
    constexpr To lowest = std::numeric_limits<To>::min();
    return x > From(lowest) && x < -From(lowest) ? To(x) : lowest;
  } else {
    return To(x);
  }
}

template <class To, class From>
void convert(const From* __restrict from, Int stride, To* __restrict to, Int count) {
  Int index = 0;
  if (stride == 1) {
    for (; index + 32 <= count; index += 32) {
      for (int i = 0; i < 32; ++i) to[index + i] = converted<To>(from[index + i]);
    }
  }
  for (; index < count; ++index) to[index] = converted<To>(from[index * stride]);
}

// Copies the view's elements from `first` on into a block, a stretch of its last axis at a time.
template <class T, class From>
void gather(const View& view, const From* data, Int first, Int count, T* block) {
  const int last = view.rank - 1;
  const Int length = view.shape[last], stride = view.strides[last];
  Int row = first / length, column = first % length, rows_left = 0;
  const From* start = data;
  for (Int done = 0; done < count; ++row, column = 0) {
    if (rows_left == 0) {
      start = data + view.offset_of(row, last);
      rows_left = view.shape[last - 1] - row % view.shape[last - 1];
    }
    const Int some = std::min(length - column, count - done);
    const From* from = start + column * stride;
    if (stride == 0) {
      const Vector<T> value = splat(converted<T>(*from));
      for (Int i = 0; i < some; i += kLanes<T>) store(block + done + i, value);
    } else if (std::is_same_v<T, From> && stride == 1) {
      along<T>(some, [&](auto at) {
        store(block + done + at.index, at.read(reinterpret_cast<const T*>(from)));
      });
    } else {
      convert(from, stride, block + done, some);
    }
    done += some;
    if (--rows_left) start += view.strides[last - 1];
  }
}

// An input's values for one block: where they lie if that will do, else in the block.
template <class T>
ORTDATA_INLINE Slot fetch(const View& view, char* data, Int first, Int count, char* block) {
  const Int length = view.shape[view.rank - 1], stride = view.strides[view.rank - 1];
  if (view.type == kTypeOf<T> && (stride == 0 || (stride == 1 && count % kLanes<T> == 0))) {
    const Int row = first < length ? 0 : first / length, column = first - row * length;
    if (column + count <= length) {
      T* start = reinterpret_cast<T*>(data) + (row ? view.offset_of(row, view.rank - 1) : 0);
      if (stride == 1) return {reinterpret_cast<char*>(start + column), kVectorBytes};
      store(reinterpret_cast<T*>(block), splat(*start));
      return {block, 0};
    }
  }
  with_type(view.type, [&](auto zero) {
    gather(view, reinterpret_cast<const decltype(zero)*>(data), first, count,
           reinterpret_cast<T*>(block));
  });
  return {block, kVectorBytes};
}

// A sparse input's values for one block, or a zero with no step if it has no row there. `next` is
// the first of its rows that may lie in this block or a later one.
template <class T>
Slot fetch_rows(const T* values, const Int* rows, const View& view, Int& next, Int first, Int count,
                T* block) {
  const Int listed = view.shape[0], width = view.shape[1], end = first + count;
  while (next < listed && (rows[next] + 1) * width <= first) ++next;
  const bool is_empty = next == listed || rows[next] * width >= end;
  for (Int i = 0; i < (is_empty ? 1 : count); i += kLanes<T>) store(block + i, Vector<T>{});
  for (Int i = next; i < listed && rows[i] * width < end; ++i) {
    const Int start = rows[i] * width, from = std::max(start, first);
    add_row(values + i * width + from - start, block + from - first,
            std::min(start + width, end) - from);
  }
  return {reinterpret_cast<char*>(block), is_empty ? 0 : kVectorBytes};
}

}  // namespace

Chain::Chain(Arguments& arguments) : type_(Type(arguments.integer())) {
  require(type_ != Type::kBool, "numbers to compute with");
  for (Int count = arguments.integer(); count > 0; --count) inputs_.push_back(arguments.view());
  for (Int count = arguments.integer(); count > 0; --count) constants_.push_back(arguments.real());
  for (Int count = arguments.integer(); count > 0; --count) outputs_.push_back(arguments.view());
  require(!outputs_.empty(), "an output");
  size_ = outputs_[0].size();
  for (const View& output : outputs_) {
    require(output.is_dense() && output.size() == size_, "contiguous outputs of one size");
  }
  for (View& input : inputs_) {
    require(input.size() == size_, "inputs of its output's size");
    merge_axes({&input}, 2);
  }
  slots_ = first_output() + outputs_.size();
  steps_.resize(arguments.integer());
  for (Step& step : steps_) {
    step.operation = &Operation::find(arguments.word(), type_);
    for (int i = 0; i < step.operation->inputs + step.operation->outputs; ++i) {
      const Int slot = step.operands[i] = arguments.integer();
      const bool is_read = i < step.operation->inputs;
      require(is_read ? 0 <= slot && slot < slots_ : first_output() <= slot && slot <= slots_,
              "a slot");
      slots_ += slot == slots_;
    }
  }
  bounds_.resize(slots_);
  is_sparse_.resize(inputs_.size());
}

Int Chain::blocks() const { return ceil_div(size_ * size_of(type_), kBlockBytes); }

Int Chain::scratch_bytes() const {
  return slots_ * (kBlockStride + sizeof(Slot)) + sparse_.size() * sizeof(Int);
}

void Chain::read_sparse(Arguments& arguments) {
  const auto place_among = [&](const std::vector<View>& views) {
    const Int place = arguments.integer();
    require(0 <= place && place < Int(views.size()), "one of the chain's views");
    return int(place);
  };
  for (Int count = arguments.integer(); count > 0; --count) {
    const int input = place_among(inputs_);
    const View values = arguments.dense(type_);
    require(values.rank == 2, "a matrix of rows");
    sparse_.push_back({input, values, arguments.dense(Type::kInt64, {values.shape[0]})});
    is_sparse_[input] = true;
  }
  if (!(shortcut_.exists = arguments.integer())) return;
  for (Int count = arguments.integer(); count > 0; --count) {
    shortcut_.zeros.push_back(place_among(outputs_));
  }
  const View factor = shortcut_.factor = arguments.optional_view();
  require(!factor || (factor.type == type_ && factor.size() > 0), "a factor of the chain's type");
}

const View& Chain::stored(int input) const {
  for (const Sparse& each : sparse_) {
    if (each.input == input) return each.values;
  }
  return inputs_[input];
}

template <class T>
bool Chain::take_shortcut(const Context& context, Int first, Int count) const {
  for (int output : shortcut_.zeros) {
    const T* values = context.data<T>(outputs_[output]) + first;
    Bits<Vector<T>> any{};
    along<T>(count, [&](auto at) { any |= at.read(values) != 0; });
    if (total(any)) return false;
  }
  if (shortcut_.factor) {
    T *const values = context.data<T>(outputs_[0]) + first, by = *context.data<T>(shortcut_.factor);
    along<T>(count, [&](auto at) { at.write(values, at.read(values) * by); });
  }
  return true;
}

template <class T>
void Chain::run_as(const Context& context, Range range, char* scratch, bool writes, int measured,
                   Interval* ranges) const {
  constexpr Int block_size = kBlockBytes / sizeof(T);
  char* const blocks = scratch;
  Slot* const slots = reinterpret_cast<Slot*>(blocks + slots_ * kBlockStride);
  Int* const cursors = reinterpret_cast<Int*>(slots + slots_);
  const int inputs = inputs_.size(), outputs = outputs_.size(), output_slot = first_output();
  for (int slot = inputs; slot < slots_; ++slot) {
    slots[slot] = {blocks + slot * kBlockStride, slot < output_slot ? 0 : kVectorBytes};
    if (slot < output_slot) {
      store(reinterpret_cast<T*>(slots[slot].data), splat(converted<T>(constants_[slot - inputs])));
    }
  }
  for (int i = 0; i < measured; ++i) ranges[i] = {0, 0};
  std::fill_n(cursors, sparse_.size(), 0);
  const Int end = std::min(range.last * block_size, size_);
  for (Int first = range.first * block_size, count; first < end; first += count) {
    count = std::min(block_size, end - first);
    // The last few elements are a block of their own, so that only they are copied.
    if (count > 16 * kLanes<T>) count -= count % kLanes<T>;
    if constexpr (std::is_floating_point_v<T>) {
      bool is_idle = shortcut_.exists && writes && !measured;
      for (std::size_t i = 0; i < sparse_.size(); ++i) {
        const auto& [input, values, rows] = sparse_[i];
        slots[input] =
            fetch_rows(context.data<T>(values), context.data<Int>(rows), values, cursors[i], first,
                       count, reinterpret_cast<T*>(blocks + input * kBlockStride));
        is_idle = is_idle && slots[input].step == 0;
      }
      if (is_idle && take_shortcut<T>(context, first, count)) continue;
    }
    for (int i = 0; i < inputs; ++i) {
      if (is_sparse_[i]) continue;
      slots[i] =
          fetch<T>(inputs_[i], context.bytes(inputs_[i]), first, count, blocks + i * kBlockStride);
    }
    const auto is_direct = [&](const View& output) {
      return writes && output.type == type_ && count % kLanes<T> == 0;
    };
    for (int i = 0; i < outputs; ++i) {
      slots[output_slot + i].data = is_direct(outputs_[i])
                                        ? context.bytes(outputs_[i]) + first * sizeof(T)
                                        : blocks + (output_slot + i) * kBlockStride;
    }
    for (const Step& step : steps_)
      step.operation->run(slots, step.operands, ceil_div(count, kLanes<T>));
    for (int i = 0; i < outputs; ++i) {
      const T* values = reinterpret_cast<T*>(slots[output_slot + i].data);
      if constexpr (std::is_floating_point_v<T>) {
        if (i < measured) ranges[i] = hull(ranges[i], range_of(values, count));
      }
      if (!writes || is_direct(outputs_[i])) continue;
      with_type(outputs_[i].type, [&](auto zero) {
        convert(values, 1, context.data<decltype(zero)>(outputs_[i]) + first, count);
      });
    }
  }
}

void Chain::run(const Context& context, Range blocks, char* scratch, bool writes, int measured,
                Interval* ranges) const {
  with_type(type_, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (sizeof(T) > 1) run_as<T>(context, blocks, scratch, writes, measured, ranges);
  });
}

void Chain::bound(const Interval* inputs, Interval* outputs) const {
  Interval* slot = std::copy_n(inputs, inputs_.size(), bounds_.data());
  for (double constant : constants_) *slot++ = {constant, constant};
  for (const Step& step : steps_) {
    const Operation& operation = *step.operation;
    if (operation.bound) {
      operation.bound(bounds_.data(), step.operands);
    } else {
      bounds_[step.operands[operation.inputs]] = Interval::unknown();
    }
  }
  std::copy_n(slot, outputs_.size(), outputs);
}

namespace {

Kernel chain(Arguments& arguments) {
  Chain chain(arguments);
  const Schedule schedule = arguments.schedule(chain.blocks(), chain.work());
  const Workspace scratch = arguments.workspace(schedule.threads, chain.scratch_bytes());
  return [=, chain = std::move(chain)](Context& context) {
    context.parallel(schedule, [&](Tiles tiles) {
      chain.run(context, {tiles.first, tiles.last}, context.data<char>(scratch, tiles.thread));
    });
  };
}
ORTDATA_KERNEL(chain);

}  // namespace
}  // namespace ortdata
