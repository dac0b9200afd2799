// Copies a matmul's operands into the layouts that its tiles read, rounding or decoding on the way.
#pragma once

#include "kernels/gemm.h"
#include "kernels/quantized.h"

namespace ortdata {

// What a packed element holds: a number as it is, one that is rounded to bfloat16, or two of those
// that are neighbours along k.
enum class Form { kExact, kRounded, kPairs };

template <Form F>
constexpr Int kTerms = F == Form::kPairs ? 2 : 1;

// A quantized b is cut at multiples of this.
constexpr Int kCodes = 16;
// Where a is packed, so many rows are at a time.
constexpr Int kPackedRows = 48;

// A vector of elements from a row, and for pairs also from the row `next` to it, if there is one.
template <Form F, class T, class At>
ORTDATA_INLINE Vector<T> read_across(At at, const T* row, const T* next = nullptr) {
  if constexpr (F == Form::kExact) return at.read(row);
  if constexpr (F == Form::kRounded) return round_to_bfloat16(at.read(row));
  if constexpr (F == Form::kPairs) return pair_up(at.read(row), next ? at.read(next) : Vector<T>{});
}

// A vector of elements from neighbouring terms, of which so many are `left`.
template <Form F, class T>
ORTDATA_INLINE Vector<T> read_along(const T* terms, Int left) {
  constexpr Int lanes = kLanes<T>;
  if constexpr (F == Form::kPairs) {
    if (left >= 2 * lanes) return pair_neighbours(load(terms), load(terms + lanes));
    return pair_neighbours(load_some(terms, std::min(left, lanes)),
                           left > lanes ? load_some(terms + lanes, left - lanes) : Vector<T>{});
  } else {
    return left >= lanes ? read_across<F>(Place<T, true>{0, lanes}, terms)
                         : read_across<F>(Place<T, false>{0, left}, terms);
  }
}

// Writes x, which is (k, n), in rows that are `stride` apart and end in zeros up to a whole vector.
template <Form F, class T>
ORTDATA_INLINE void pack_rows(Matrix<T> x, Int n, Int k, T* to, Int stride) {
  constexpr Int lanes = kLanes<T>, terms = kTerms<F>;
  if (x.column_stride == 1) {
    for (Int row = 0; row < k; row += terms, to += stride) {
      const T *first = x.from(row, 0).data, *next = row + 1 < k ? first + x.row_stride : nullptr;
      along<T>(n, [&](auto at) { store(to + at.index, read_across<F>(at, first, next)); });
    }
    return;
  }
  for (Int column = 0; column < n; column += lanes) {
    for (Int done = 0; done < k; done += terms * lanes) {
      const Matrix<T> corner = x.from(done, column);
      const Int columns = std::min(lanes, n - column), depth = std::min(terms * lanes, k - done);
      T* const rows = to + done / terms * stride + column;
      if (x.row_stride == 1 && columns == lanes && depth == terms * lanes) {
        Vector<T> block[lanes];
#pragma GCC unroll 16
        for (int i = 0; i < lanes; ++i)
          block[i] = read_along<F>(corner.data + i * x.column_stride, terms * lanes);
        transpose(block);
#pragma GCC unroll 16
        for (int i = 0; i < lanes; ++i) store(rows + i * stride, block[i]);
        continue;
      }
      Vector<T> block[lanes] = {};
      for (Int i = 0; i < columns; ++i) {
        const T* from = corner.from(0, i).data;
        T gathered[terms * lanes];
        for (Int j = 0; x.row_stride != 1 && j < depth; ++j) gathered[j] = from[j * x.row_stride];
        block[i] = read_along<F>(x.row_stride == 1 ? from : gathered, depth);
      }
      transpose(block);
      for (Int i = 0; i * terms < depth; ++i) store(rows + i * stride, block[i]);
    }
  }
}

// Writes b into panels that are `height` rows each.
template <Form F, class T>
void pack_panels(Matrix<T> b, Int n, Int k, T* packed, Int height) {
  constexpr Int panel = kPanel<T>, terms = kTerms<F>;
  const Int whole = b.column_stride == 1 ? n / panel * panel : 0;
  // Some rows at a time, so that each is read from end to end.
  for (Int first = 0; whole && first < k; first += 8) {
    for (Int column = 0; column < whole; column += panel) {
      for (Int row = first; row < std::min(first + 8, k); row += terms) {
        const T *from = b.from(row, column).data,
                *next = row + 1 < k ? from + b.row_stride : nullptr;
        T* const to = packed + column * height + row / terms * panel;
#pragma GCC unroll 8
        for (Int i = 0; i < panel; i += kLanes<T>) {
          store(to + i, read_across<F>(Place<T, true>{i, kLanes<T>}, from, next));
        }
      }
    }
  }
  for (Int column = whole; column < n; column += panel) {
    pack_rows<F>(b.from(0, column), std::min(panel, n - column), k, packed + column * height,
                 panel);
  }
}

// The floats that decoding a b of this depth needs to spare.
inline Int spare_for_decoding(Int k) {
  return kCodes * std::max(round_up(k, kCodes), kPanel<float>);
}

template <Form F>
void pack_panels(QuantizedPart b, Int n, Int k, float* packed, Int height, float* spare) {
  constexpr Int panel = kPanel<float>, lanes = kLanes<float>;
  for (Int column = 0; column < n; column += b.is_transposed ? lanes : panel) {
    const Int columns = std::min(b.is_transposed ? lanes : panel, n - column);
    float* const to = packed + packed_offset<float>(0, column, height);
    if (b.is_transposed) {
      const Int stride = round_up(k, kCodes);
      b.matrix->decode(b.column + column, b.row, columns, k, spare, stride);
      pack_panels<F, float>({spare, 1, stride}, columns, k, to, height);
    } else if constexpr (F == Form::kExact) {
      b.matrix->decode(b.row, b.column + column, k, columns, to, panel);
    } else {
      for (Int done = 0; done < k; done += kCodes) {
        const Int rows = std::min(kCodes, k - done);
        b.matrix->decode(b.row + done, b.column + column, rows, columns, spare, panel);
        pack_panels<F, float>({spare, panel}, columns, rows, to + done / kTerms<F> * panel, height);
      }
    }
  }
}

// Writes some rows of a transposed a, so that each tile's numbers lie together.
template <class T>
void pack_tiles(Matrix<T> a, Int rows, Int k, T* packed) {
  for (Int i = 0; i < k; ++i) {
    const T* from = a.from(0, i).data;
    T* to = packed + i * kTileRows;
    if (rows < kPackedRows) {
      Int row = 0;
      for (; row + kTileRows <= rows; row += kTileRows) {
        std::memcpy(to + row * k, from + row, kTileRows * sizeof(T));
      }
      for (Int last = 0; row + last < rows; ++last) to[row * k + last] = from[row + last];
      continue;
    }
#pragma GCC unroll 8
    for (Int row = 0; row < kPackedRows; row += 64 / sizeof(T)) {
      __builtin_prefetch(from + kPackedRows + row, 0, 2);
    }
#pragma GCC unroll 8
    for (Int row = 0; row < kPackedRows; row += kTileRows) {
      std::memcpy(to + row * k, from + row, kTileRows * sizeof(T));
    }
  }
}

// Writes some rows of a in the order in which they lie, and gives them.
template <Form F>
Matrix<float> pack_band(Matrix<float> a, Int rows, Int k, float* packed) {
  constexpr Int lanes = kLanes<float>, terms = kTerms<F>;
  if (a.column_stride != 1) {
    pack_rows<F>(a.transposed(), rows, k, packed, kPackedRows);
    return {packed, 1, kPackedRows};
  }
  // An odd number of vectors, so that the rows do not compete for the cache's sets.
  const Int stride = (ceil_div(k, terms * lanes) | 1) * lanes;
  for (Int row = 0; row < rows; ++row) {
    const float* from = a.from(row, 0).data;
    float* to = packed + row * stride;
    Int done = 0;
#pragma GCC unroll 4
    for (; done + terms * lanes <= k; done += terms * lanes, to += lanes) {
      store(to, read_along<F>(from + done, terms * lanes));
    }
    if (done < k) store(to, read_along<F>(from + done, k - done));
  }
  return {packed, stride};
}

// Writes each vector's worth of rows of a narrow b as one vector for each column.
template <Form F, class T>
void pack_narrow(Matrix<T> b, Int n, Int k, T* packed) {
  constexpr int lanes = kLanes<T>;
  for (Int done = 0; done < k; done += lanes) {
    const Int depth = std::min<Int>(lanes, k - done);
    Vector<T> block[lanes] = {};
    if (b.row_stride == 1) {
      for (Int i = 0; i < n; ++i) block[i] = read_along<F>(b.from(done, i).data, depth);
    } else {
      for (Int i = 0; i < depth; ++i) block[i] = read_along<F>(b.from(done + i, 0).data, n);
      transpose(block);
    }
    for (int i = 0; i < lanes / 2; ++i, packed += lanes) store(packed, block[i]);
  }
}

}  // namespace ortdata
