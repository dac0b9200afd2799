// A matrix of small integers, each of which stands for (integer - zero) * scale.
#pragma once

#include "core/kernel.h"

namespace ortdata {

struct Quantized {
  // Row after row, of 4 or 8 bits each, the lowest bits first.
  const std::uint8_t *codes, *end;
  Int bits, row_bytes;
  // A code's integer is (code & mask) ^ flip.
  std::int32_t mask, flip;
  // One for each block. A block has 2 ^ column_shift columns: one, or else whole vectors.
  const float *scales, *zeros;
  Int scale_stride, zero_stride, block_rows, column_shift;
  // Whether the blocks of one row have different zeros.
  bool zeros_vary;

  // Writes the floats from a corner whose column is a multiple of 16, in whole vectors.
  void decode(Int row, Int column, Int rows, Int columns, float* to, Int to_stride) const;
};

// Reads and checks a kernel's arguments for one, which may be left out.
class QuantizedArgument {
 public:
  explicit QuantizedArgument(Arguments& arguments);
  explicit operator bool() const { return bool(words_); }
  Quantized at(const Context& context) const;

  // The block along each row, if this is 4 bits as MatMulNBits has them. Otherwise 0.
  Int block_of_4_bits() const;

  Int rows = 0, columns = 0;

 private:
  View words_, scales_, zeros_;
  Quantized form_{};
};

}  // namespace ortdata
