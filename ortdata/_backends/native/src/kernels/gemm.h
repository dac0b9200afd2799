// The matrix product, on one thread. It knows only pointers and strides.
#pragma once

#include "core/view.h"

namespace ortdata {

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

// c = alpha * a * b + beta * addend, where a is (m, k) and b is (k, n).
template <class T>
struct Product {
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

  Product& accumulating() {
    addend = {c, c_stride};
    return *this;
  }
};

template <class T>
Product<T> part_of(const Product<T>& whole, Int row, Int rows, Int column, Int columns) {
  Product<T> part = whole;
  part.m = std::min(rows, whole.m - row), part.n = std::min(columns, whole.n - column);
  part.a = whole.a.from(row, 0), part.b = whole.b.from(0, column);
  part.c += row * whole.c_stride + column, part.addend = whole.addend.from(row, column);
  return part;
}

template <class T>
Product<T> transposed(const Product<T>& product) {
  Product<T> result = product;
  result.m = product.n, result.n = product.m;
  result.a = product.b.transposed(), result.b = product.a.transposed();
  result.addend = product.addend.transposed(), result.c_stride = 1;
  return result;
}

// The bytes that `multiply` needs for products up to this size.
Int gemm_workspace(Int n, Int k, Int element_size);

template <class T>
void multiply(const Product<T>& product, T* workspace);

// For a b that serves many products: its elements, packed, and a product that takes it as its b.
template <class T>
Int packed_size(Int n, Int k);
// Where an element lies among them. Each whole vector of a row stays together.
template <class T>
Int packed_offset(Int row, Int column, Int k);
template <class T>
void pack(Matrix<T> b, Int n, Int k, T* packed);
template <class T>
void multiply_packed(const Product<T>& product);

// With a and b rounded to bfloat16. Only where `has_bfloat16()`.
void multiply_bfloat16(const Product<float>& product, float* workspace);

}  // namespace ortdata
