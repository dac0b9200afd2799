// A block of b is packed into panels, which stay in the second-level cache. A few rows of a, read
// where they lie, then meet each panel in turn, with their sums in registers. Meanwhile the next
// block of a large b is fetched, so that packing never waits for memory and no packed copy is kept.
#include "kernels/gemm.h"

#include <array>

#include "kernels/packing.h"
#include "kernels/tiles.h"

namespace ortdata {
namespace {

constexpr Int kPanelBytes = kTileVectors * kVectorBytes;
constexpr Int kMaxDepth = 512, kFirstLevelBytes = 16 * 1024;
// Half of the second-level cache, which is a megabyte or more on processors with AVX-512.
constexpr Int kBlockBytes = (kVectorBytes == 64 ? 512 : 256) * 1024;
constexpr Int kFlatRows = 32, kFlatColumns = 384, kFlatDepth = 32;

// A b of more bytes than this is taken to lie in memory, and not in a cache.
constexpr Int kDistantBytes = 512 * 1024;
// Beside a sum of so many terms, fetching all of a tile's c costs nothing.
constexpr Int kLongSum = 128;

// `matmul` is one tile, whose b has whole vectors in each row, and is followed by `up`.
template <class T, int Rows, int Vectors, bool InPairs>
void tile(const Matmul<T>& matmul, Prefetch& ahead) {
  constexpr int lanes = kLanes<T>;
  Vector<T> sums[Rows][Vectors] = {};
  const T *a = matmul.a.data, *b = matmul.b.data;
  Int a_row = matmul.a.row_stride, a_step = matmul.a.column_stride;
  const Int b_step = matmul.b.row_stride;
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    const T* last = matmul.c + row * matmul.c_stride + matmul.n - 1;
    __builtin_prefetch(last, 1);
    if (matmul.k < kLongSum) continue;
#pragma GCC unroll 4
    for (int line = 1; line < Vectors * kVectorBytes / 64; ++line) {
      __builtin_prefetch(last - line * 64 / sizeof(T), 1);
    }
  }
  for (Int left = matmul.k, rank = matmul.rank;;) {
    const Int turn = ahead.is_done() ? left : std::min(left, kTurn);
    ahead.advance();
#pragma GCC unroll 2
    for (Int term = turn; term > 0; --term, a += a_step, b += b_step) {
      Vector<T> columns[Vectors];
#pragma GCC unroll 8
      for (int i = 0; i < Vectors; ++i) {
        columns[i] = load(b + i * lanes);
        // Four cache lines a turn are more than the processor fetches ahead by itself.
        if (kVectorBytes == 64) __builtin_prefetch(b + 8 * b_step + i * lanes);
      }
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const Vector<T> factor = broadcast(a + row * a_row);
#pragma GCC unroll 8
        for (int i = 0; i < Vectors; ++i) {
          if constexpr (InPairs) {
            sums[row][i] = madd_pairs(factor, columns[i], sums[row][i]);
          } else {
            sums[row][i] = madd(factor, columns[i], sums[row][i]);
          }
        }
      }
    }
    if ((left -= turn) > 0) continue;
    if (rank == 0) break;
    a = matmul.low.data, a_row = matmul.low.row_stride, a_step = matmul.low.column_stride;
    left = std::exchange(rank, 0);
  }
  bool is_rounded = matmul.rounds == Rounding::kNothing;
  const bool is_whole = matmul.n == Vectors * lanes;
  // The usual case in bfloat16 stays in registers.
  if constexpr (std::is_same_v<T, float> && Vectors == kTileVectors) {
    if (matmul.rounds == Rounding::kSums && !matmul.continues && is_whole) {
#pragma GCC unroll 32
      for (int i = 0; i < Rows * Vectors; ++i) {
        sums[i / Vectors][i % Vectors] = round_to_bfloat16(sums[i / Vectors][i % Vectors]);
      }
      is_rounded = true;
    }
  }
  if (is_whole && is_rounded) {
    const Finish<T> finish(matmul);
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 8
      for (int i = 0; i < Vectors; ++i) {
        finish.template write<false>(Place<T, true>{i * lanes, lanes}, row, sums[row][i]);
      }
    }
    return;
  }
  T spilt[Rows][Vectors * lanes];
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 8
    for (int i = 0; i < Vectors; ++i) store(spilt[row] + i * lanes, sums[row][i]);
  }
  finish_from(spilt[0], Vectors * lanes, matmul);
}

template <class T, bool InPairs, int... I>
constexpr std::array<void (*)(const Matmul<T>&, Prefetch&), sizeof...(I)> tiles(
    std::integer_sequence<int, I...>) {
  return {tile<T, I / kTileVectors + 1, I % kTileVectors + 1, InPairs>...};
}

// The matmul of a block. Its b is the first `in_place` columns as they lie, and then the panels.
template <class T, bool InPairs = false>
void multiply_block(const Matmul<T>& block, Int in_place, const T* panels, Prefetch& ahead) {
  static constexpr auto kTiles =
      tiles<T, InPairs>(std::make_integer_sequence<int, kTileRows * kTileVectors>());
  Matmul<T> part = block;
  for (Int row = 0; row < block.m; row += part.m) {
    // Two tiles of four rows keep the processor busier than one of six and one of two.
    const Int left = block.m - row;
    part.m = left <= kTileRows ? left : std::min<Int>(ceil_div(left, 2), kTileRows);
    part.a = block.a.from(row, 0), part.low = block.low.from(row, 0);
    for (Int column = 0; column < block.n; column += kPanel<T>) {
      part.n = std::min(kPanel<T>, block.n - column);
      part.b = column < in_place
                   ? block.b.from(0, column)
                   : Matrix<T>{panels + (column - in_place) * (block.k + block.rank), kPanel<T>};
      part.c = block.c + row * block.c_stride + column;
      part.addend = block.addend.from(row, column);
      kTiles[(part.m - 1) * kTileVectors + (part.n - 1) / kLanes<T>](part, ahead);
    }
  }
}

// Cuts a length into equal parts, each a multiple of `unit` and no longer than `limit`.
ORTDATA_INLINE Int even_part(Int length, Int limit, Int unit) {
  limit = std::max(limit / unit * unit, unit);
  const Int part = length <= limit ? length : ceil_div(length, ceil_div(length, limit));
  return std::max(round_up(part, unit), unit);
}

// How many columns of this depth make a block. A small matmul is spared the division.
template <class T>
ORTDATA_INLINE Int block_width(Int n, Int depth, Int bytes = kBlockBytes) {
  const bool fits = round_up(n, kPanel<T>) * depth * Int(sizeof(T)) <= bytes;
  return even_part(n, fits ? round_up(n, kPanel<T>) : bytes / (depth * sizeof(T)), kPanel<T>);
}

// Where this block's b lies, to be fetched over so many turns.
template <class T>
Prefetch prefetch_of(const Matmul<T>& block, Int turns) {
  constexpr Int size = sizeof(T);
  const Matrix<T> b = block.b;
  if (const QuantizedPart part = block.quantized; part.matrix) {
    const Quantized& q = *part.matrix;
    Int row = part.row, column = part.column, rows = block.k, columns = block.n;
    if (part.is_transposed) std::swap(row, column), std::swap(rows, columns);
    return {q.codes + row * q.row_bytes + column * q.bits / 8, rows, columns * q.bits / 8,
            q.row_bytes, turns};
  }
  if (b.column_stride == 1) return {b.data, block.k, block.n * size, b.row_stride * size, turns};
  if (b.row_stride == 1) return {b.data, block.n, block.k * size, b.column_stride * size, turns};
  return {};
}

// As for the gradient of a low-rank factor, where b is an activation that has left the cache. It is
// read once, where it lies, and a few rows at a time, so that the reads run through memory in
// order.
template <class T>
ORTDATA_INLINE bool is_flat(const Matmul<T>& matmul) {
  return matmul.m <= kFlatRows && matmul.a.column_stride != 1 && matmul.b.column_stride == 1 &&
         (matmul.depth ? matmul.depth == kFlatDepth : matmul.n >= kFlatColumns);
}

// Calls `visit` with each block, and with what to fetch meanwhile.
template <Form F, class T, class Visit>
void by_blocks(const Matmul<T>& whole, Int depth, Visit visit) {
  const Int height = ceil_div(depth, kTerms<F>) + whole.rank;
  const bool is_distant = is_flat(whole) || whole.k * whole.n * Int(sizeof(T)) > kDistantBytes;
  // The first block is not fetched ahead, so blocks are narrow where that costs nothing: a is read
  // in place and stays in the cache, and b's rows are not so long that pieces of them read slowly.
  const bool is_short = is_distant && F == Form::kExact && whole.a.column_stride == 1 &&
                        whole.m * depth * Int(sizeof(T)) <= kBlockBytes &&
                        whole.b.row_stride * Int(sizeof(T)) <= kFirstLevelBytes;
  const Int width = block_width<T>(whole.n, height, is_short ? kBlockBytes / 4 : kBlockBytes);
  const auto block_at = [&](Int done, Int column) {
    return terms_of(part_of(whole, 0, whole.m, column, width), done, depth);
  };
  for (Int column = 0; column < whole.n; column += width) {
    for (Int done = 0; done == 0 || done < whole.k; done += depth) {
      const Matmul<T> block = block_at(done, column);
      const bool is_last = done + depth >= whole.k;
      Prefetch ahead;
      if (is_distant && (!is_last || column + width < whole.n)) {
        const Int turns = turns_of<T>(block.m, block.n, ceil_div(block.k, kTerms<F>));
        ahead = prefetch_of(is_last ? block_at(0, column + width) : block_at(done + depth, column),
                            turns);
      }
      visit(block, ahead);
    }
  }
}

// A b of one column, which with each row of a is contiguous along k.
template <class T>
void multiply_by_vector(const Matmul<T>& matmul) {
  for (Int row = 0; row < matmul.m; ++row) {
    const T *a = matmul.a.from(row, 0).data, *b = matmul.b.data;
    T value = sum_along<T>(matmul.k, [&](auto at) { return at.read(a) * at.read(b); });
    value *= matmul.alpha;
    if (matmul.addend.data) value += matmul.beta * *matmul.addend.from(row, 0).data;
    matmul.c[row * matmul.c_stride] = matmul.rectifies && value < 0 ? 0 : value;
  }
}

// Lane i of the result is the sum of the lanes of vectors[i].
template <class V, int Size = kLanes<Lane<V>> / 2>
ORTDATA_INLINE V totals(V* vectors) {
  constexpr int lanes = kLanes<Lane<V>>;
#pragma GCC unroll 16
  for (int i = 0; i < Size; ++i) {
    const V upper = vectors[i], lower = vectors[i + Size];
    vectors[i] = shuffle<SwappedBlocks<lanes, Size, false>>(upper, lower) +
                 shuffle<SwappedBlocks<lanes, Size, true>>(upper, lower);
  }
  if constexpr (Size > 1) return totals<V, Size / 2>(vectors);
  return vectors[0];
}

// The vectors lie along k, and two rows of a meet all the columns at once.
template <Form F, class T>
void multiply_narrow_as(const Matmul<T>& matmul, T* workspace) {
  constexpr int lanes = kLanes<T>, columns = lanes / 2;
  by_blocks<F>(matmul, depth_for_any_rows(matmul), [&](const Matmul<T>& block, Prefetch&) {
    pack_narrow<F>(block.b, block.n, block.k, workspace);
    const Finish<T> finish(block);
    for (Int row = 0; row < block.m; row += 2) {
      const Int rows = std::min<Int>(2, block.m - row);
      const T *first = block.a.from(row, 0).data, *second = block.a.from(row + rows - 1, 0).data;
      Vector<T> sums[lanes] = {};
      along<T>(
          block.k, [&](auto at) __attribute__((always_inline)) {
            const Vector<T> upper = read_across<F>(at, first), lower = read_across<F>(at, second);
#pragma GCC unroll 8
            for (int i = 0; i < columns; ++i) {
              const Vector<T> column = load(workspace + at.index * columns + i * lanes);
              sums[i] = madd(upper, column, sums[i]);
              sums[columns + i] = madd(lower, column, sums[columns + i]);
            }
          });
      const Vector<T> both = totals(sums);
      const Place<T, false> place{0, block.n};
      finish.write(place, row, both);
      if (rows > 1) finish.write(place, row + 1, shuffle<Partner<columns>>(both, both));
    }
  });
}

template <class T>
void multiply_exact(const Matmul<T>& matmul, Int depth, T* workspace) {
  by_blocks<Form::kExact>(matmul, depth, [&](const Matmul<T>& block, Prefetch& ahead) {
    const auto spans_little = [&](Int stride) {
      return block.k * std::abs(stride) * Int(sizeof(T)) <= kFirstLevelBytes;
    };
    const bool is_near = block.reads_b_in_place || block.m <= kTileRows || is_flat(matmul) ||
                         spans_little(block.b.row_stride);
    const bool must_pack = block.b.column_stride != 1 || block.rank || block.quantized.matrix;
    const Int in_place = !is_near || must_pack ? 0
                         : block.n % kLanes<T> ? block.n / kPanel<T> * kPanel<T>
                                               : block.n;
    const Int height = block.k + block.rank;
    T* const near = workspace + packed_size<T>(block.n, height);
    if (!block.quantized.matrix) {
      pack_panels<Form::kExact>(block.b.from(0, in_place), block.n - in_place, block.k, workspace,
                                height);
    } else if constexpr (std::is_same_v<T, float>) {
      pack_panels<Form::kExact>(block.quantized, block.n, block.k, workspace, height, near);
    }
    if (block.rank) {
      pack_panels<Form::kExact>(block.up, block.n, block.rank, workspace + block.k * kPanel<T>,
                                height);
    }
    if (block.a.row_stride != 1 || block.n <= kPanel<T> || spans_little(block.a.column_stride)) {
      return multiply_block(block, in_place, workspace, ahead);
    }
    // A tile of a transposed a has a few numbers in each of k distant cache lines.
    for (Int row = 0; row < block.m; row += kPackedRows) {
      const Int rows = std::min(kPackedRows, block.m - row);
      pack_tiles(block.a.from(row, 0), rows, block.k, near);
      for (Int first = 0; first < rows; first += kTileRows) {
        Matmul<T> band = part_of(block, row + first, kTileRows, 0, block.n);
        band.a = {near + first * block.k, 1, kTileRows};
        multiply_block(band, in_place, workspace, ahead);
      }
    }
  });
}

// Both operands are packed, since that rounds them.
template <Form F>
void multiply_rounded(const Matmul<float>& matmul, Int depth, float* workspace) {
  by_blocks<F>(matmul, depth, [&](const Matmul<float>& block, Prefetch& ahead) {
    const Int height = ceil_div(block.k, kTerms<F>), rank = ceil_div(block.rank, kTerms<F>);
    float* const up = workspace + packed_size<float>(block.n, height);
    float* const near = up + packed_size<float>(block.n, rank);
    block.quantized.matrix
        ? pack_panels<F>(block.quantized, block.n, block.k, workspace, height, near)
        : pack_panels<F>(block.b, block.n, block.k, workspace, height);
    if (rank) pack_panels<F>(block.up, block.n, block.rank, up, rank);
    const auto run = [&](Matmul<float> band, const float* panels) {
      band.a = pack_band<F>(band.a, band.m, band.k, near);
      band.k = ceil_div(band.k, kTerms<F>), band.rank = 0;
      multiply_block<float, F == Form::kPairs>(band, 0, panels, ahead);
    };
    for (Int row = 0; row < block.m; row += kPackedRows) {
      Matmul<float> band = part_of(block, row, kPackedRows, 0, block.n);
      Matmul<float> update{band.m, band.n, band.rank, band.low, band.up, band.c, band.c_stride};
      update.alpha = band.alpha;
      if (band.rounds != Rounding::kNothing) update.rounds = Rounding::kSums;
      if (rank) std::swap(band.rectifies, update.rectifies);
      run(band, workspace);
      if (rank) run(update.accumulating(), up);
    }
  });
}

template <class T>
ORTDATA_INLINE Int depth_up_to(Int limit, const Matmul<T>& matmul) {
  return matmul.k <= limit ? std::max<Int>(matmul.k, 1) : even_part(matmul.k, limit, kCodes);
}

}  // namespace

Int gemm_workspace(Int n, Int k, Int element_size) {
  const Int depth = std::min(k + 1, kMaxDepth + kMaxRankOfUpdate);
  // The panels, and either some rows of a or some decoded columns, which in pairs are twice as
  // deep.
  return std::min(round_up(n * element_size, kPanelBytes) * depth, kBlockBytes) +
         std::max(kPackedRows * (depth + 2 * kLanes<float>), spare_for_decoding(2 * depth)) *
             element_size;
}

template <class T>
Int depth_for_any_rows(const Matmul<T>& matmul) {
  // A transposed a is packed anew for each block, so its blocks are shallower and wider.
  const Int elements = matmul.a.column_stride == 1 ? kMaxDepth : kMaxDepth / 2;
  return depth_up_to(elements * (matmul.in_bfloat16 && has_bfloat16() ? 2 : 1), matmul);
}

template <class T>
Int depth_for(const Matmul<T>& matmul) {
  if (matmul.depth) return matmul.depth;
  // A tile would fill one lane of each vector.
  const bool is_plain = !matmul.rank && !matmul.quantized.matrix && !matmul.in_bfloat16;
  const bool is_along_k = matmul.a.column_stride == 1 && matmul.b.row_stride == 1 && matmul.k > 1;
  if (is_plain && is_along_k && (matmul.m == 1 || matmul.n == 1)) return 0;
  return is_flat(matmul) ? depth_up_to(kFlatDepth, matmul) : depth_for_any_rows(matmul);
}

template <class T>
void multiply_in_cache(const Matmul<T>& matmul, Prefetch* ahead) {
  Prefetch nothing;
  multiply_block<T>(matmul, matmul.n, nullptr, ahead ? *ahead : nothing);
}

template <class T>
void multiply_narrow(const Matmul<T>& matmul, T* workspace) {
  if constexpr (std::is_same_v<T, float>) {
    if (matmul.in_bfloat16) return multiply_narrow_as<Form::kRounded>(matmul, workspace);
  }
  multiply_narrow_as<Form::kExact>(matmul, workspace);
}

template <class T>
void multiply_short(const Matmul<T>& matmul) {
  constexpr int lanes = kLanes<T>, rows = lanes < 16 ? 2 : 4, columns = lanes / rows;
  const Finish<T> finish(matmul);
  const Int m = matmul.m, n = matmul.n, ahead = columns * matmul.b.column_stride;
  for (Int column = 0; column < n; column += columns) {
    for (Int row = 0; row < m; row += rows) {
      // Past an edge, the last row or column is taken again.
      const T *a[rows], *b[columns];
      for (int i = 0; i < rows; ++i) a[i] = matmul.a.from(std::min(row + i, m - 1), 0).data;
      for (int j = 0; j < columns; ++j) b[j] = matmul.b.from(0, std::min(column + j, n - 1)).data;
      Vector<T> sums[lanes] = {};
      along<T>(
          matmul.k, [&](auto at) __attribute__((always_inline)) {
#pragma GCC unroll 4
            for (int j = 0; j < columns; ++j) {
              __builtin_prefetch(b[j] + ahead + at.index);
#pragma GCC unroll 4
              for (int i = 0; i < rows; ++i) {
                sums[i * columns + j] = madd(at.read(a[i]), at.read(b[j]), sums[i * columns + j]);
              }
            }
          });
      T found[2 * lanes] = {};
      store(found, totals(sums));
      const Place<T, false> place{column, std::min<Int>(columns, n - column)};
      for (int i = 0; i < rows && row + i < m; ++i) {
        finish.write(place, row + i, load(found + i * columns));
      }
    }
  }
}

template <class T>
Int packed_size(Int n, Int k) {
  return round_up(n, kPanel<T>) * k;
}

template <class T>
Int packed_offset(Int row, Int column, Int k) {
  return column / kPanel<T> * kPanel<T> * k + row * kPanel<T> + column % kPanel<T>;
}

template <class T>
void pack(Matrix<T> b, Int n, Int k, T* packed) {
  pack_panels<Form::kExact>(b, n, k, packed, k);
}

template <class T>
void multiply_packed(const Matmul<T>& matmul, Prefetch* ahead) {
  const Int width = block_width<T>(matmul.n, matmul.k);
  Prefetch nothing;
  for (Int column = 0; column < matmul.n; column += width) {
    multiply_block(part_of(matmul, 0, matmul.m, column, width), 0,
                   matmul.b.data + column * matmul.k, ahead ? *ahead : nothing);
  }
}

template <class T>
void multiply(const Matmul<T>& matmul, T* workspace) {
  const Int depth = depth_for(matmul);
  if (!depth) return multiply_by_vector(matmul.n == 1 ? matmul : transposed(matmul));
  if constexpr (std::is_same_v<T, float>) {
#if defined(ORTDATA_BFLOAT16)
    if (matmul.in_bfloat16 && has_bfloat16()) {
      return multiply_rounded<Form::kPairs>(matmul, depth, workspace);
    }
#endif
    if (matmul.in_bfloat16) return multiply_rounded<Form::kRounded>(matmul, depth, workspace);
  }
  multiply_exact(matmul, depth, workspace);
}

#define ORTDATA_INSTANTIATE(T)                                  \
  template void multiply(const Matmul<T>&, T*);                 \
  template void multiply_in_cache(const Matmul<T>&, Prefetch*); \
  template Int depth_for(const Matmul<T>&);                     \
  template Int depth_for_any_rows(const Matmul<T>&);            \
  template void multiply_narrow(const Matmul<T>&, T*);          \
  template void multiply_short(const Matmul<T>&);               \
  template Int packed_size<T>(Int, Int);                        \
  template Int packed_offset<T>(Int, Int, Int);                 \
  template void pack(Matrix<T>, Int, Int, T*);                  \
  template void multiply_packed(const Matmul<T>&, Prefetch*)

ORTDATA_INSTANTIATE(float);
ORTDATA_INSTANTIATE(double);

}  // namespace ortdata
