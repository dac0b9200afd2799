// Weights lie as (filters, channels, taps). Kernels want vectors across what they compute.
#pragma once

#include "windows/images.h"

namespace ortdata {

// The weights of one group. `outs` are some of the result's channels, and `ins` some of the
// source's: filters and channels, or in the adjoint, channels and filters.
template <class T>
struct Filters {
  T* data;
  Int channels, taps;
  bool is_adjoint;

  // Writes a row of `outs`, in whole vectors, at `to + in * in_stride + slots[tap] * slot_stride`.
  // There `in` counts from the first of `ins`.
  void read(Range outs, Range ins, const Int* slots, T* to, Int in_stride, Int slot_stride) const {
    const Int stride = channels * taps, count = size_of(outs);
    for (Int out = 0; !is_adjoint && out < count; out += lanes) {
      const T* from = data + (outs.first + out) * stride + ins.first * taps;
      T* row = to + out;
      Int tap = 0;
      // What comes next: more of these `outs`, or else their next `ins`.
      const Int length = size_of(ins) * taps;
      const Int ahead =
          out + lanes < count || ins.last == channels ? lanes * stride : length - out * stride;
      transposed(from, stride, count - out, length, ahead, [&](Vector<T> x) {
        store(row + slots[tap] * slot_stride, x);
        if (++tap == taps) tap = 0, row += in_stride;
      });
    }
    for (Int in = ins.first; is_adjoint && in < ins.last; ++in, to += in_stride) {
      const T* from = data + in * stride + outs.first * taps;
      along<T>(count, [&](auto at) {
        if (taps == 1) {
          __builtin_prefetch(from + at.index + 16 * stride, 0, 2);
          return store(to + at.index, at.read(from));
        }
        const Int* slot = slots;
        transposed(from + at.index * taps, taps, at.count, taps, 4 * stride,
                   [&](Vector<T> x) { store(to + at.index + *slot++ * slot_stride, x); });
      });
    }
  }

  // The reverse, for weights that are no adjoint's.
  void write(Range outs, Range ins, const Int* slots, const T* from, Int in_stride,
             Int slot_stride) const {
    const Int length = size_of(ins) * taps, stride = channels * taps;
    for (Int out = outs.first; out < outs.last; out += lanes, from += lanes) {
      T* const to = data + out * stride + ins.first * taps;
      const T* row = from;
      Int tap = 0;
      along<T>(
          length, [&](auto at) __attribute__((always_inline)) {
            Vector<T> block[lanes] = {};
#pragma GCC unroll 16
            for (int i = 0; i < lanes; ++i) {
              if (i >= at.count) break;
              block[i] = load(row + slots[tap] * slot_stride);
              if (++tap == taps) tap = 0, row += in_stride;
            }
            transpose(block);
#pragma GCC unroll 16
            for (int i = 0; i < lanes; ++i) {
              if (out + i >= outs.last) break;
              __builtin_prefetch(to + i * stride + at.index + length, 0, 2);
              at.write(to + i * stride, block[i]);
            }
          });
    }
  }

 private:
  static constexpr int lanes = kLanes<T>;

  // Calls `visit` with each column of the first vector of rows, and fetches what lies so far ahead.
  template <class Visit>
  static ORTDATA_INLINE void transposed(const T* from, Int stride, Int rows, Int columns, Int ahead,
                                        Visit visit) {
    for (Int column = 0; column < columns; column += lanes) {
      const Int some = std::min<Int>(lanes, columns - column);
      Vector<T> block[lanes];
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) {
        block[i] = i < rows ? load_some(from + i * stride + column, some) : Vector<T>{};
        __builtin_prefetch(from + i * stride + column + ahead, 0, 2);
      }
      transpose(block);
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) {
        if (i < some) visit(block[i]);
      }
    }
  }
};

// All the weights as matmuls take them, or partial sums of their gradient. Each panel of `outs` is
// a matrix with a row for each slot and each of `ins`.
template <class T>
class Panels {
 public:
  Panels() = default;
  Panels(Arguments& arguments, const View& w, Int groups, bool is_adjoint, Pieces outs, Int parts,
         std::vector<Int> slots)
      : outs(outs),
        w_(w),
        is_adjoint_(is_adjoint),
        parts_(parts),
        taps_(slots.size()),
        filters_(w.shape[0] / groups),
        ins_(is_adjoint ? filters_ : w.shape[1], (parts > 8 ? 16 : 144) / taps_,
             taps_ == 1 ? 16 : 1),
        slots_(std::move(slots)),
        memory_(arguments.workspace(parts, groups * outs.count * panel_size() * sizeof(T))),
        schedule_(arguments.schedule(groups * outs.count * ins_.count,
                                     kCyclesToMove * (3 + parts) * w.size() / kLanes<T>)) {}

  // A panel is numbered `group * outs.count + index`.
  T* row(const Context& context, Int panel, Int slot, Int in, Int part = 0) const {
    return context.data<T>(memory_, part) + panel * panel_size() +
           (slot * ins_.length + in) * outs.size;
  }

  void pack(const Context& context) const {
    each_block(context, [&](Int panel, Range ins) {
      filters(context, panel)
          .read(outs[panel % outs.count], ins, slots_.data(), row(context, panel, 0, ins.first),
                outs.size, ins_.length * outs.size);
    });
  }

  // Adds up the parts in their order, and writes the weights. Slots from `live` on are zero.
  void unpack(const Context& context, Int live) const {
    each_block(context, [&](Int panel, Range ins) {
      const Int length = size_of(ins) * outs.size;
      for (Int slot = parts_ > 1 ? 0 : live; slot < taps_; ++slot) {
        T* const sums = row(context, panel, slot, ins.first);
        for (Int at = 0; at < length; at += kLanes<T>) {
          Vector<T> sum{};
          for (Int part = 0; part < (slot < live ? parts_ : 0); ++part) {
            sum += load(sums + part * (memory_.bytes / sizeof(T)) + at);
          }
          store(sums + at, sum);
        }
      }
      filters(context, panel)
          .write(outs[panel % outs.count], ins, slots_.data(), row(context, panel, 0, ins.first),
                 outs.size, ins_.length * outs.size);
    });
  }

  Pieces outs;

 private:
  Int panel_size() const { return taps_ * ins_.length * outs.size; }

  template <class Visit>
  void each_block(const Context& context, Visit visit) const {
    context.parallel(schedule_, [&](Tiles tiles) {
      for (Int tile = tiles.first; tile < tiles.last; ++tile) {
        visit(tile / ins_.count, ins_[tile % ins_.count]);
      }
    });
  }

  Filters<T> filters(const Context& context, Int panel) const {
    T* const own = context.data<T>(w_) + panel / outs.count * filters_ * w_.size(1);
    return {own, w_.shape[1], taps_, is_adjoint_};
  }

  View w_;
  bool is_adjoint_ = false;
  Int parts_ = 0, taps_ = 0, filters_ = 0;
  Pieces ins_;
  std::vector<Int> slots_;
  Workspace memory_{};
  Schedule schedule_;
};

}  // namespace ortdata
