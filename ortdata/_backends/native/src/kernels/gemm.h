// The matmul, on one thread. It knows only pointers and strides.
#pragma once

#include "core/view.h"

namespace ortdata {

// A tile's sums stay in registers. It has so many rows, and the columns of one panel of b.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
template <class T>
constexpr Int kPanel = kTileVectors* kLanes<T>;

template <class T>
struct Matrix {
  const T* data = nullptr;
  Int row_stride = 0, column_stride = 1;

  Matrix from(Int row, Int column) const {
    return {data ? data + row * row_stride + column * column_stride : data, row_stride,
            column_stride};
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

class Prefetch;
struct Quantized;

// A b that is decoded as it is packed: `matrix` or its transpose, from this row and column of b on.
// Both are multiples of 16.
struct QuantizedPart {
  const Quantized* matrix = nullptr;
  bool is_transposed = false;
  Int row = 0, column = 0;

  QuantizedPart from(Int rows, Int columns) const {
    return {matrix, is_transposed, row + rows, column + columns};
  }
};

// The deepest second matmul that joins the first one's pass.
constexpr Int kMaxRankOfUpdate = 64;

// What is rounded to bfloat16 besides a and b: each sum of products, or alpha times that plus the
// addend.
enum class Rounding { kNothing, kSums, kResults };

// c = alpha * (a * b + low * up) + beta * addend, where a is (m, k) and b is (k, n).
template <class T>
struct Matmul {
  Int m, n, k;
  Matrix<T> a, b;
  T* c;
  Int c_stride;
  // Optional. Its column stride is 1 or 0, and it may be c itself.
  Matrix<T> addend = {};
  T alpha = 1, beta = 1;
  bool rectifies = false;
  // For a b that is in the cache already, and whose rows are not a power of two apart.
  bool reads_b_in_place = false;
  // So many terms are summed at a time, and each such sum is added to c. Nothing else decides the
  // bits, so parts of a matmul that has this set give those of the whole. With 0, the shape
  // decides.
  Int depth = 0;
  // Optional, as for LoRA: (m, rank) and (rank, n).
  Int rank = 0;
  Matrix<T> low = {}, up = {};
  // Optional, in place of b.
  QuantizedPart quantized = {};
  // For floats: whether the operands are rounded, and what else is. If anything else is, then
  // `low * up` is rounded on its own, and added last.
  bool in_bfloat16 = false;
  Rounding rounds = Rounding::kNothing;
  // Whether c holds the sums of earlier terms, which are rounded with these.
  bool continues = false;

  Matmul& accumulating() {
    addend = {c, c_stride};
    return *this;
  }

  // Leaves the sums as they are.
  void drop_epilogue() {
    alpha = 1, addend = {}, rectifies = continues = false, rounds = Rounding::kNothing;
  }
};

template <class T>
Matmul<T> part_of(const Matmul<T>& whole, Int row, Int rows, Int column, Int columns) {
  Matmul<T> part = whole;
  part.m = std::min(rows, whole.m - row), part.n = std::min(columns, whole.n - column);
  part.a = whole.a.from(row, 0), part.b = whole.b.from(0, column);
  part.c += row * whole.c_stride + column, part.addend = whole.addend.from(row, column);
  part.low = whole.low.from(row, 0), part.up = whole.up.from(0, column);
  part.quantized.column += column;
  return part;
}

// So many terms of each sum, which are added to the `done` ones that c holds.
template <class T>
Matmul<T> terms_of(Matmul<T> matmul, Int done, Int count) {
  if (done + count < matmul.k) {
    if (matmul.rounds == Rounding::kSums) matmul.drop_epilogue();
    matmul.rectifies = false, matmul.rank = 0, matmul.rounds = Rounding::kNothing;
  }
  if (done > 0 && matmul.rounds == Rounding::kSums) {
    matmul.continues = true;
  } else if (done > 0) {
    matmul.accumulating().beta = 1;
  }
  matmul.k = std::min(count, matmul.k - done);
  matmul.a = matmul.a.from(0, done), matmul.b = matmul.b.from(done, 0);
  matmul.quantized.row += done;
  return matmul;
}

// Of one with neither a second matmul nor a quantized b.
template <class T>
Matmul<T> transposed(const Matmul<T>& matmul) {
  Matmul<T> result = matmul;
  result.m = matmul.n, result.n = matmul.m;
  result.a = matmul.b.transposed(), result.b = matmul.a.transposed();
  result.addend = matmul.addend.transposed(), result.c_stride = 1;
  return result;
}

// The bytes that `multiply` needs for matmuls up to this size.
// Its k counts the rank too.
Int gemm_workspace(Int n, Int k, Int element_size);

template <class T>
void multiply(const Matmul<T>& matmul, T* workspace);

// The best `depth` for this shape, or 0 for dot products with a vector, which are summed whole.
template <class T>
Int depth_for(const Matmul<T>& matmul);

// A `depth` that depends on k and the layout of a alone, for a row to get the same bits among any.
template <class T>
Int depth_for_any_rows(const Matmul<T>& matmul);

// For an a and a b that are in the cache, and are read where they lie. The rows of b are contiguous
// and can be read up to a whole vector. Each sum is taken in the order of k.
template <class T>
void multiply_in_cache(const Matmul<T>& matmul, Prefetch* ahead = nullptr);

// Whether b is so narrow that `multiply` would leave half of each vector empty.
template <class T>
bool is_narrow(Int n, Int k) {
  return 1 < n && n <= kLanes<T> / 2 && k >= 4 * kLanes<T>;
}

// For such a b, and an a with contiguous rows. It takes no second matmul and no quantized b.
template <class T>
void multiply_narrow(const Matmul<T>& matmul, T* workspace);

// Whether a has so few rows that transposing b into panels would take longer than the sums.
template <class T>
bool is_short(Int m, Int k) {
  return 1 < m && m <= kLanes<T> && 8 * kLanes<T> <= k && k <= 512 * kLanes<T>;
}

// For such an a, if it and b are contiguous along k. Each sum is one dot product, in full
// precision. It takes no second matmul and no quantized b.
template <class T>
void multiply_short(const Matmul<T>& matmul);

// For a b that serves many matmuls: its elements, packed, and a matmul that takes it as its b.
template <class T>
Int packed_size(Int n, Int k);
// Where an element lies among them. Each whole vector of a row stays together.
template <class T>
Int packed_offset(Int row, Int column, Int k);
template <class T>
void pack(Matrix<T> b, Int n, Int k, T* packed);
// Meanwhile it fetches what is `ahead`, in as many turns as `turns_of` gives.
template <class T>
void multiply_packed(const Matmul<T>& matmul, Prefetch* ahead = nullptr);

// Tiles fetch ahead after so many terms.
constexpr Int kTurn = 16;

template <class T>
Int turns_of(Int m, Int n, Int k) {
  return ceil_div(m, kTileRows) * ceil_div(n, kPanel<T>) * ceil_div(k, kTurn);
}

}  // namespace ortdata
