// Where a sliding window lies on a plane: one channel of one image, with any number of axes.
//
// Kernels work on a copy of the plane with its padding written out, so none has a border case.
#pragma once

#include "core/kernel.h"
#include "kernels/copy.h"

namespace ortdata {

// Elements to spare after a padded plane or an unfolded row, for whole vectors that end past it.
constexpr Int kSlack = 2 * kVectorBytes / 4;

struct Window {
  // x is the window's input and y its output, each of (images, channels, ...).
  Window(Arguments& arguments, const View& x, const View& y);

  // Copies a plane into the middle of a padded one, and back.
  template <class T>
  void pad(const T* plane, T* padded) const {
    for (const Run& run : runs) copy_row(plane + run.plain, padded + run.padded, run_length);
  }
  template <class T>
  void crop(const T* padded, T* plane) const {
    if (Int(runs.size()) * run_length < pixels) std::fill_n(plane, pixels, 0);
    for (const Run& run : runs) copy_row(padded + run.padded, plane + run.plain, run_length);
  }

  // What each of some rows of outputs sees of `padded`, which is already offset by a tap.
  template <class T>
  ORTDATA_INLINE void unfold(const T* padded, Int first_row, Int last_row, T* to) const {
    const Int length = width, step = stride;
    const auto each_row = [&](auto copy) __attribute__((always_inline)) {
      for (const Int *row = rows.data() + first_row, *end = rows.data() + last_row; row < end;
           ++row, to += length) {
        copy(padded + *row);
      }
    };
    if (step == 1 && length <= kLanes<T>) {
      each_row([&](const T* from) { store(to, load(from)); });
    } else if (step == 1) {
      each_row([&](const T* from) {
        for (Int i = 0; i < length; i += 2 * kLanes<T>) {
          store(to + i, load(from + i));
          store(to + i + kLanes<T>, load(from + i + kLanes<T>));
        }
      });
    } else if (step == 2) {
      each_row([&](const T* from) {
        for (Int i = 0; i < length; i += kLanes<T>) {
          store(to + i, shuffle<EvenLanes>(load(from + 2 * i), load(from + 2 * i + kLanes<T>)));
        }
      });
    } else {
      each_row([&](const T* from) {
        for (Int i = 0; i < length; ++i) to[i] = from[i * step];
      });
    }
  }

  // The adjoint of `unfold`, which adds.
  template <class T>
  ORTDATA_INLINE void fold(const T* from, Int first_row, Int last_row, T* padded) const {
    const Int length = width, step = stride;
    for (const Int *row = rows.data() + first_row, *end = rows.data() + last_row; row < end;
         ++row, from += length) {
      T* to = padded + *row;
      Int i = 0;
      // A few elements go one by one, as a vector that reached the next row would stall its load.
      for (; step == 1 && i + kLanes<T> <= length; i += kLanes<T>) {
        store(to + i, load(to + i) + load(from + i));
      }
      if (step == 1 && length - i > 4) {
        store(to + i, load(to + i) + load_some(from + i, length - i));
        continue;
      }
      for (; i < length; ++i) to[i * step] += from[i];
    }
  }

  struct Run {
    Int plain, padded;
  };

  // The elements of a plane: of the input, of the input with its padding, and of the output.
  Int pixels, padded_pixels = 1, outputs;
  // The outputs along the last axis, and their distance.
  Int width, stride;
  // The padding at the start of each axis, and whether no axis has a stride or a dilation.
  std::vector<Int> margins;
  bool is_gapless = true;
  // In a padded plane: where each row of outputs starts, and each place in the kernel from there.
  std::vector<Int> rows = {0}, taps = {0};
  // The stretches that a plane and a padded one have in common.
  std::vector<Run> runs = {{0, 0}};
  Int run_length;
};

}  // namespace ortdata
