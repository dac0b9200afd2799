// Weights lie as (filters, channels, taps). Kernels want vectors across what they compute.
#pragma once

#include "windows/images.h"

namespace ortdata {

// The weights of one group. `outs` are up to a vector of the result's channels, and `ins` some of
// the source's: filters and channels, or in the adjoint, channels and filters.
template <class T>
struct Filters {
  static constexpr int lanes = kLanes<T>;
  T* data;
  Int channels, taps;
  bool is_adjoint;

  // Writes each vector to `to[(in - ins.first) * in_stride + slots[tap] * slot_stride]`.
  void read(Range outs, Range ins, const Int* slots, T* to, Int in_stride, Int slot_stride) const {
    const Int count = size_of(outs);
    if (!is_adjoint) {
      const T* from = data + (outs.first * channels + ins.first) * taps;
      Int tap = 0;
      return transposed(from, channels * taps, count, size_of(ins) * taps, 128, [&](Vector<T> x) {
        store(to + slots[tap] * slot_stride, x);
        if (++tap == taps) tap = 0, to += in_stride;
      });
    }
    for (Int in = ins.first; in < ins.last; ++in, to += in_stride) {
      const T* from = data + (in * channels + outs.first) * taps;
      if (taps == 1) {
        store(to, load_some(from, count));
        continue;
      }
      const Int* slot = slots;
      transposed(from, taps, count, taps, 4 * channels * taps,
                 [&](Vector<T> x) { store(to + *slot++ * slot_stride, x); });
    }
  }

  // The reverse, for weights that are no adjoint's.
  void write(Range outs, Range ins, const Int* slots, const T* from, Int in_stride,
             Int slot_stride) const {
    T* const to = data + (outs.first * channels + ins.first) * taps;
    const Int count = size_of(outs), length = size_of(ins) * taps, stride = channels * taps;
    Int tap = 0;
    along<T>(length, [&](auto at) {
      Vector<T> block[lanes] = {};
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) {
        if (i >= at.count) break;
        block[i] = load(from + slots[tap] * slot_stride);
        if (++tap == taps) tap = 0, from += in_stride;
      }
      transpose(block);
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) {
        if (i < count) at.write(to + i * stride, block[i]);
      }
    });
  }

 private:
  // Calls `visit` with each column of up to a vector of rows, and fetches what lies so far ahead.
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
        ins_(is_adjoint ? filters_ : w.shape[1], parts > 8 ? 16 / taps_ : 1024 / taps_),
        slots_(std::move(slots)),
        memory_(arguments.workspace(parts, groups * outs.count * panel_size() * sizeof(T))),
        schedule_(arguments.schedule(groups * outs.count * ins_.count,
                                     (4.0 + 2 * parts) * w.size() / kLanes<T>)) {}

  // A panel is numbered `group * outs.count + index`.
  T* row(const Context& context, Int panel, Int slot, Int in, Int part = 0) const {
    return context.data<T>(memory_, part) + panel * panel_size() +
           (slot * ins_.length + in) * outs.size;
  }

  void pack(const Context& context) const {
    each_block(context, [&](Int panel, Range ins) {
      each_vector(context, panel, ins, [&](const Filters<T>& filters, Range some, T* to) {
        filters.read(some, ins, slots_.data(), to, outs.size, ins_.length * outs.size);
      });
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
      each_vector(context, panel, ins, [&](const Filters<T>& filters, Range some, T* from) {
        filters.write(some, ins, slots_.data(), from, outs.size, ins_.length * outs.size);
      });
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

  template <class Visit>
  void each_vector(const Context& context, Int panel, Range ins, Visit visit) const {
    T* const own = context.data<T>(w_) + panel / outs.count * filters_ * w_.size(1);
    const Range all = outs[panel % outs.count];
    for (Int out = all.first; out < all.last; out += kLanes<T>) {
      visit(Filters<T>{own, w_.shape[1], taps_, is_adjoint_},
            Range{out, std::min<Int>(out + kLanes<T>, all.last)},
            row(context, panel, 0, ins.first) + out - all.first);
    }
  }

  View w_;
  bool is_adjoint_;
  Int parts_, taps_, filters_;
  Pieces ins_;
  std::vector<Int> slots_;
  Workspace memory_;
  Schedule schedule_;
};

}  // namespace ortdata
