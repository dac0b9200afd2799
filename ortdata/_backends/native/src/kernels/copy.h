#pragma once

#include "core/view.h"

namespace ortdata {

// to[column * to_stride + row] = from[row * from_stride + column]
template <class T>
void copy_transposed(const T* from, Int from_stride, T* to, Int to_stride, Int rows, Int columns) {
  constexpr int lanes = kLanes<T>;
  for (Int row = 0; row < rows; row += lanes) {
    Int column = 0;
    for (; row + lanes <= rows && column + lanes <= columns; column += lanes) {
      Vector<T> block[lanes];
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) block[i] = load(from + (row + i) * from_stride + column);
      transpose(block);
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) store(to + (column + i) * to_stride + row, block[i]);
    }
    for (Int i = row; i < std::min(row + lanes, rows); ++i) {
      for (Int j = column; j < columns; ++j) to[j * to_stride + i] = from[i * from_stride + j];
    }
  }
}

template <class T>
ORTDATA_INLINE void copy_row(const T* from, T* to, Int count) {
  along<T>(count, [&](auto at) { at.write(to, at.read(from)); });
}

template <class T>
ORTDATA_INLINE void add_row(const T* from, T* to, Int count) {
  along<T>(count, [&](auto at) { at.write(to, at.read(to) + at.read(from)); });
}

}  // namespace ortdata
