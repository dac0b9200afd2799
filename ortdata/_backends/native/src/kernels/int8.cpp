#include "kernels/int8.h"

#include "kernels/quantized.h"
#include "kernels/tiles.h"

namespace ortdata {
namespace {

using Floats = Vector<float>;
using Words = Vector<std::int32_t>;
using Halves = Vector<std::int16_t>;
constexpr int kWidth = kLanes<float>, kRows = kRegisters > 16 ? 6 : 4, kVectors = 2;
constexpr int kColumns = kVectors * kWidth, kSteps = Int8Group::kSize / 4;

// A group's rows of some columns of b. Each lane has four integers of one column.
struct PanelGroup {
  std::int32_t integers[kSteps][kVectors][kWidth];
  float scales[kVectors][kWidth], zeros[kVectors][kWidth];
};

// The levels of a block.
struct Levels {
  ORTDATA_INLINE Levels(const float* from, Int block) {
    // As integers, so that NaN is the largest.
    Words most = (Words)splat(1e-30f);
    along<float>(block, [&](auto at) { most = greater_of(most, (Words)magnitude(at.read(from))); });
    const std::int32_t bits = across(most, [](Words a, Words b) { return greater_of(a, b); });
    const float largest = ((Floats)splat(bits))[0];
    scale = largest / 127, inverse = 127 / largest;
  }

  ORTDATA_INLINE Floats of(Floats x) const {
    constexpr float shifter = kShifter<Floats>;
    // The bound keeps the multiplication from joining the addition, which rounds.
    return lesser_of(splat(127.f), x * inverse) + shifter - shifter;
  }

  float scale, inverse;
};

// Calls `visit(index, vector)` with each of the first `count` columns of these rows of words.
template <class Visit>
ORTDATA_INLINE void by_columns(const void* first, Int stride, Int rows, Int count, Visit visit) {
  const std::int32_t* words = static_cast<const std::int32_t*>(first);
  along<std::int32_t>(count, [&](auto at) {
    Words block[kWidth];
#pragma GCC unroll 16
    for (int i = 0; i < kWidth; ++i) block[i] = i < rows ? at.read(words + i * stride) : Words{};
    transpose(block);
    for (Int i = 0; i < at.count; ++i) visit(at.index + i, block[i]);
  });
}

// One vector's columns of b, from this one on.
void pack_columns(const Quantized& q, Int column, Int columns, Int k, int vector, PanelGroup* to) {
  by_columns(q.codes + column * q.row_bytes, k / 8, columns, k / 8, [&](Int word, Words eight) {
    PanelGroup& group = to[word / (kSteps / 2)];
    store(group.integers[word % (kSteps / 2) * 2][vector], eight & 0x0F0F0F0F);
    store(group.integers[word % (kSteps / 2) * 2 + 1][vector], eight >> 4 & 0x0F0F0F0F);
  });
  const Int blocks = k >> q.column_shift, each = (Int(1) << q.column_shift) / Int8Group::kSize;
  by_columns(q.scales + column * blocks, blocks, columns, blocks, [&](Int block, Words scales) {
    for (Int i = 0; i < each; ++i) store(to[block * each + i].scales[vector], (Floats)scales);
  });
  const Int given = q.zeros_vary ? blocks : 1, alike = blocks * each / given;
  by_columns(q.zeros + column * q.zero_stride, q.zero_stride, columns, given,
             [&](Int block, Words zeros) {
               for (Int i = 0; i < alike; ++i)
                 store(to[block * alike + i].zeros[vector], (Floats)zeros);
             });
}

// A tile with fewer rows repeats its last one.
void tile(const Matmul<float>& part, const Int8Group* a, const PanelGroup* b, const float* up) {
  const Int groups = part.k / Int8Group::kSize;
  const Int8Group* rows[kRows];
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
    const Int at = std::min<Int>(row, part.m - 1);
    rows[row] = a + at * groups;
    __builtin_prefetch(part.c + at * part.c_stride, 1);
    __builtin_prefetch(part.c + at * part.c_stride + part.n - 1, 1);
  }
  Floats sums[kRows][kVectors] = {};
  for (Int group = 0; group < groups; ++group, ++b) {
    // A lane gets 16 terms of at most 15 * 127, which fit.
    Halves halves[kRows][kVectors] = {};
#pragma GCC unroll 8
    for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const Words four = splat(rows[row][group].words[step]);
#pragma GCC unroll 2
        for (int i = 0; i < kVectors; ++i) {
          halves[row][i] = madd_bytes(load(b->integers[step][i]), four, halves[row][i]);
        }
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Floats scale = splat(rows[row][group].scale), sum = splat(rows[row][group].sum);
#pragma GCC unroll 2
      for (int i = 0; i < kVectors; ++i) {
        const Floats whole = __builtin_convertvector(add_halves(halves[row][i]), Floats);
        sums[row][i] =
            madd(madd(-load(b->zeros[i]), sum, whole) * load(b->scales[i]), scale, sums[row][i]);
      }
    }
  }
  for (Int term = 0; term < part.rank; ++term, up += kColumns) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Floats factor = splat(*part.low.from(std::min<Int>(row, part.m - 1), term).data);
#pragma GCC unroll 2
      for (int i = 0; i < kVectors; ++i) {
        sums[row][i] = madd(factor, load(up + i * kWidth), sums[row][i]);
      }
    }
  }
  float spilt[kRows][kColumns];
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kVectors; ++i) {
    store(spilt[i / kVectors] + i % kVectors * kWidth, sums[i / kVectors][i % kVectors]);
  }
  finish_from(spilt[0], kColumns, part);
}

// Of each eight lanes of two vectors, the even ones and then the odd ones.
template <int First>
struct EvensThenOdds {
  static constexpr int at(int lane) {
    return (First + lane) / 8 * 8 + lane % 4 * 2 + (First + lane) / 4 % 2;
  }
};

ORTDATA_INLINE void store_bytes(std::int32_t* to, Floats levels) {
  typedef std::int8_t Bytes __attribute__((vector_size(kWidth)));
  const Bytes bytes = __builtin_convertvector(__builtin_convertvector(levels, Words), Bytes);
  std::memcpy(to, &bytes, kWidth);
}

}  // namespace

void round_row(const float* row, Int length, Int block, Int8Group* group) {
  for (const float* const end = row + length; row < end;) {
    const Levels levels(row, block);
    for (Int left = block; left > 0; left -= Int8Group::kSize, ++group) {
      Floats sum{};
      for (int i = 0; i < Int8Group::kSize; i += 2 * kWidth, row += 2 * kWidth) {
        const Floats a = levels.of(load(row)), b = levels.of(load(row + kWidth));
        store_bytes(group->words + i / 4, shuffle<EvensThenOdds<0>>(a, b));
        store_bytes(group->words + (i + kWidth) / 4, shuffle<EvensThenOdds<kWidth>>(a, b));
        sum += a + b;
      }
      group->scale = levels.scale, group->sum = total(sum);
    }
  }
}

void round_block(const float* from, Int block, float* to) {
  const Levels levels(from, block);
  along<float>(block, [&](auto at) { at.write(to, levels.of(at.read(from)) * levels.scale); });
}

Int int8_workspace(Int k, Int rank) {
  return k / Int8Group::kSize * sizeof(PanelGroup) + rank * kColumns * sizeof(float);
}

void multiply_int8(const Matmul<float>& matmul, const Int8Group* a, float* workspace) {
  const Int groups = matmul.k / Int8Group::kSize;
  const Quantized& q = *matmul.quantized.matrix;
  PanelGroup* const panel = reinterpret_cast<PanelGroup*>(workspace);
  float* const up = reinterpret_cast<float*>(panel + groups);
  for (Int column = 0; column < matmul.n; column += kColumns) {
    const Matmul<float> band = part_of(matmul, 0, matmul.m, column, kColumns);
    const Int first = band.quantized.column;
    for (int i = 0; i < kVectors; ++i) {
      pack_columns(q, first + i * kWidth, band.n - i * kWidth, matmul.k, i, panel);
    }
    for (Int i = 0; i < matmul.rank * kColumns; ++i) {
      up[i] = i % kColumns < band.n ? *band.up.from(i / kColumns, i % kColumns).data : 0;
    }
    const Int next = first + kColumns, tiles = ceil_div(matmul.m, kRows);
    Prefetch codes(q.codes + next * q.row_bytes, 1, kColumns * q.row_bytes, 0, tiles);
    Prefetch scales(q.scales + next * q.scale_stride, 1, kColumns * q.scale_stride * 4, 0, tiles);
    for (Int row = 0; row < matmul.m; row += kRows) {
      codes.advance(), scales.advance();
      tile(part_of(band, row, kRows, 0, kColumns), a + row * groups, panel, up);
    }
  }
}

}  // namespace ortdata
