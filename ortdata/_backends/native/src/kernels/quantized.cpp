#include "kernels/quantized.h"

#include "kernels/copy.h"
#include "kernels/int8.h"

namespace ortdata {
namespace {

using Floats = Vector<float>;
using Words = Vector<std::int32_t>;
constexpr int kWidth = kLanes<float>;

template <int CodeBits>
struct WordOfLane {
  static constexpr int at(int lane) { return lane * CodeBits / 32; }
};

template <int CodeBits, int... Lane>
constexpr Words shifts(std::integer_sequence<int, Lane...>) {
  return Words{Lane * CodeBits % 32 ...};
}

// `IsLast` is for rows so near the end that a whole vector cannot be read there.
template <int CodeBits, bool IsByColumn, bool IsLast>
ORTDATA_INLINE void decode_row(const Quantized& q, const std::uint8_t* from, const float* scales,
                               const float* zeros, Int first, Int columns, float* to) {
  constexpr Words kShifts = shifts<CodeBits>(std::make_integer_sequence<int, kWidth>());
  for (Int done = 0; done < columns; done += kWidth, from += kWidth * CodeBits / 8) {
    Words words{};
    std::memcpy(&words, from, IsLast ? std::min<Int>(q.end - from, kVectorBytes) : kVectorBytes);
    const Words codes = shuffle<WordOfLane<CodeBits>>(words, words) >> kShifts;
    const Floats integers = __builtin_convertvector((codes & q.mask) ^ q.flip, Floats);
    const Int at = (first + done) >> q.column_shift;
    const auto read = [&](const float* values, bool varies) {
      return IsByColumn && varies ? load_some(values + at, std::min<Int>(kWidth, columns - done))
                                  : splat(values[varies ? at : 0]);
    };
    store(to + done, (integers - read(zeros, q.zeros_vary)) * read(scales, true));
  }
}

template <int CodeBits, bool IsByColumn>
void decode_as(const Quantized q, Int row, Int first, Int rows, Int columns, float* to,
               Int to_stride) {
  const std::uint8_t* from = q.codes + row * q.row_bytes + first * CodeBits / 8;
  const float* scales = q.scales + row / q.block_rows * q.scale_stride;
  const float* zeros = q.zeros + row / q.block_rows * q.zero_stride;
  const Int reach = columns * CodeBits / 8 + kVectorBytes;
  for (Int left = q.block_rows - row % q.block_rows; rows > 0; --rows) {
    __builtin_prefetch(scales + 32 * q.scale_stride + (first >> q.column_shift));
    __builtin_prefetch(from + 16 * q.row_bytes);
    if (__builtin_expect(q.end - from >= reach, true)) {
      decode_row<CodeBits, IsByColumn, false>(q, from, scales, zeros, first, columns, to);
    } else {
      decode_row<CodeBits, IsByColumn, true>(q, from, scales, zeros, first, columns, to);
    }
    from += q.row_bytes, to += to_stride;
    if (--left == 0) left = q.block_rows, scales += q.scale_stride, zeros += q.zero_stride;
  }
}

// For a reader that is no matmul.
Kernel dequantize(Arguments& arguments) {
  const QuantizedArgument weight(arguments);
  const View out = arguments.dense(Type::kFloat, {weight.rows, weight.columns});
  require(bool(weight), "a quantized matrix");
  const Schedule schedule = arguments.schedule(weight.rows, 0.25 * out.size());
  const Workspace workspace = arguments.workspace(schedule.threads, weight.columns * sizeof(float));
  return [=](Context& context) {
    const Quantized quantized = weight.at(context);
    context.parallel(schedule, [&](Tiles tiles) {
      float* const line = context.data<float>(workspace, tiles.thread);
      for (Int row = tiles.first; row < tiles.last; ++row) {
        quantized.decode(row, 0, 1, weight.columns, line, 0);
        copy_row(line, context.data<float>(out) + row * weight.columns, weight.columns);
      }
    });
  };
}
ORTDATA_KERNEL(dequantize);

// Each row is a block.
Kernel round_to_int8(Arguments& arguments) {
  const View x = arguments.dense(Type::kFloat);
  require(x.rank == 2, "a matrix");
  const Int rows = x.shape[0], width = x.shape[1];
  const View y = arguments.dense(x.type, {rows, width});
  const Schedule schedule = arguments.schedule(rows, 0.5 * x.size());
  return [=](Context& context) {
    context.parallel(schedule, [&](Tiles tiles) {
      for (Int at = tiles.first * width; at < tiles.last * width; at += width) {
        round_block(context.data<float>(x) + at, width, context.data<float>(y) + at);
      }
    });
  };
}
ORTDATA_KERNEL(round_to_int8);

}  // namespace

void Quantized::decode(Int row, Int column, Int rows, Int columns, float* to, Int to_stride) const {
  const auto run = bits == 4 ? (column_shift ? decode_as<4, false> : decode_as<4, true>)
                             : (column_shift ? decode_as<8, false> : decode_as<8, true>);
  run(*this, row, column, rows, columns, to, to_stride);
}

QuantizedArgument::QuantizedArgument(Arguments& arguments) : words_(arguments.optional_view()) {
  if (!words_) return;
  scales_ = arguments.dense(Type::kFloat), zeros_ = arguments.view(Type::kFloat);
  rows = arguments.integer(), columns = arguments.integer();
  form_.bits = arguments.integer(), form_.mask = arguments.integer();
  form_.flip = arguments.integer();
  form_.block_rows = arguments.integer(), form_.column_shift = arguments.integer();
  require(words_.type == Type::kInt32 && words_.is_dense(), "contiguous words");
  require((form_.bits == 4 || form_.bits == 8) && rows > 0 && columns > 0 &&
              columns <= 8 * words_.size() && columns * form_.bits % 8 == 0,
          "rows of whole bytes");
  form_.row_bytes = columns * form_.bits / 8;
  require(rows <= 4 * words_.size() / form_.row_bytes, "a code for each element");
  require(form_.block_rows > 0 &&
              (form_.column_shift == 0 || (4 <= form_.column_shift && form_.column_shift < 48)),
          "blocks of whole vectors");
  require(scales_.has_shape({ceil_div(rows, form_.block_rows),
                             ceil_div(columns, Int(1) << form_.column_shift)}) &&
              zeros_.has_shape_of(scales_),
          "a scale and a zero for each block");
  form_.scale_stride = scales_.shape[1], form_.zero_stride = zeros_.strides[0];
  form_.zeros_vary = zeros_.shape[1] > 1 && zeros_.strides[1] != 0;
  require(!form_.zeros_vary || zeros_.strides[1] == 1, "contiguous rows");
}

Int QuantizedArgument::block_of_4_bits() const {
  const Int block = Int(1) << form_.column_shift;
  const bool suits =
      form_.bits == 4 && !form_.flip && form_.block_rows == 1 && columns % block == 0;
  return suits ? block : 0;
}

Quantized QuantizedArgument::at(const Context& context) const {
  Quantized result = form_;
  result.codes = reinterpret_cast<const std::uint8_t*>(context.bytes(words_));
  result.end = result.codes + 4 * words_.size();
  result.scales = context.data<float>(scales_), result.zeros = context.data<float>(zeros_);
  return result;
}

}  // namespace ortdata
