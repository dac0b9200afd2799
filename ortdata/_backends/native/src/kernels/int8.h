// The matmul of activations that are rounded to int8 in blocks, with a weight of 4 bits. It is what
// the runtime's MatMulNBits computes at accuracy level 4, and is summed in integers.
#pragma once

#include "kernels/gemm.h"

namespace ortdata {

// Some neighbours in a row, with one scale. A block is a whole number of these.
struct Int8Group {
  static constexpr Int kSize = 32;

  // Of each eight levels, a word holds the even ones and the next word the odd ones.
  std::int32_t words[kSize / 4];
  float scale, sum;
};

// Rounds a row to the multiples of a 127th of the largest magnitude in each block.
void round_row(const float* row, Int length, Int block, Int8Group* groups);
// The same as floats, for a block of any size.
void round_block(const float* from, Int block, float* to);

Int int8_workspace(Int k, Int rank);

// `a` has the groups of each row of the matmul's a, whose b is quantized and transposed.
void multiply_int8(const Matmul<float>& matmul, const Int8Group* a, float* workspace);

}  // namespace ortdata
