#include "elementwise/chain.h"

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
  const double work = size_ * (0.25 * (steps_.size() + inputs_.size()) + 0.25);
  tasks_ = arguments.tasks(ceil_div(size_ * size_of(type_), kBlockBytes), work);
  blocks_ = arguments.workspace(tasks_, slots_ * kBlockStride);
  table_ = arguments.workspace(tasks_, slots_ * sizeof(Slot));
  ranges_ = arguments.workspace(tasks_, outputs_.size() * sizeof(Interval));
}

template <class T>
void Chain::run_share(const Context& context, Share share, bool writes, int measured) const {
  constexpr Int block_size = kBlockBytes / sizeof(T);
  char* const blocks = context.data<char>(blocks_, share.task);
  Slot* const slots = context.data<Slot>(table_, share.task);
  Interval* const ranges = context.data<Interval>(ranges_, share.task);
  const int inputs = inputs_.size(), outputs = outputs_.size(), output_slot = first_output();
  for (int slot = inputs; slot < slots_; ++slot) {
    slots[slot] = {blocks + slot * kBlockStride, slot < output_slot ? 0 : kVectorBytes};
    if (slot < output_slot) {
      store(reinterpret_cast<T*>(slots[slot].data), splat(converted<T>(constants_[slot - inputs])));
    }
  }
  for (int i = 0; i < measured; ++i) ranges[i] = {0, 0};
  const Int end = std::min(share.last * block_size, size_);
  for (Int first = share.first * block_size, count; first < end; first += count) {
    count = std::min(block_size, end - first);
    // The last few elements are a block of their own, so that only they are copied.
    if (count > 16 * kLanes<T>) count -= count % kLanes<T>;
    for (int i = 0; i < inputs; ++i) {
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

void Chain::execute(const Context& context, bool writes, int measured, Interval* ranges) const {
  context.parallel(tasks_, ceil_div(size_ * size_of(type_), kBlockBytes), [&](Share share) {
    with_type(type_, [&](auto zero) {
      using T = decltype(zero);
      if constexpr (sizeof(T) > 1) run_share<T>(context, share, writes, measured);
    });
  });
  for (int i = 0; i < measured; ++i) {
    ranges[i] = {0, 0};
    for (int task = 0; task < tasks_; ++task) {
      ranges[i] = hull(ranges[i], context.data<Interval>(ranges_, task)[i]);
    }
  }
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
  return [chain = Chain(arguments)](Context& context) { chain.run(context); };
}
ORTDATA_KERNEL(chain);

}  // namespace
}  // namespace ortdata
