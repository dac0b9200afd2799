// A block of b is packed into panels, which stay in the second-level cache. A few rows of a, read
// where they lie, then meet each panel in turn, with their sums in registers.
#include "kernels/gemm.h"

#include <array>

#include "core/functions.h"
#include "kernels/copy.h"

namespace ortdata {
namespace {

constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
constexpr Int kPanelBytes = kTileVectors * kVectorBytes;
constexpr Int kMaxDepth = 512, kFirstLevelBytes = 16 * 1024;
// Half of the second-level cache, which is a megabyte or more on processors with AVX-512.
constexpr Int kBlockBytes = (kVectorBytes == 64 ? 512 : 256) * 1024;
// Where a is packed, so many rows are at a time.
constexpr Int kPackedRows = 48;
template <class T>
constexpr Int kPanel = kPanelBytes / sizeof(T);

// `product` is one tile, whose b has whole vectors in each row.
template <class T, int Rows, int Vectors, bool InPairs>
void tile(const Product<T>& product) {
  constexpr int lanes = kLanes<T>;
  Vector<T> sums[Rows][Vectors] = {};
  const T *a = product.a.data, *b = product.b.data;
  const Int a_row = product.a.row_stride, a_step = product.a.column_stride,
            b_step = product.b.row_stride;
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row)
    __builtin_prefetch(product.c + row * product.c_stride + product.n - 1, 1);
#pragma GCC unroll 2
  for (Int left = product.k; left > 0; --left, a += a_step, b += b_step) {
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
#if defined(ORTDATA_BFLOAT16)
        if constexpr (InPairs) {
          sums[row][i] = madd_pairs(factor, columns[i], sums[row][i]);
          continue;
        }
#endif
        sums[row][i] = madd(factor, columns[i], sums[row][i]);
      }
    }
  }
  const Matrix<T> addend = product.addend;
  const Vector<T> alpha = splat(product.alpha), beta = splat(product.beta);
  const Vector<T> floor = splat<T>(product.rectifies ? 0 : -kInfinity<T>);
  T* const c = product.c;
  const Int c_stride = product.c_stride, n = product.n;
  const auto finish = [&](auto at, int row, Vector<T> value) __attribute__((always_inline)) {
    value *= alpha;
    if (addend.data) {
      const T* from = addend.data + row * addend.row_stride;
      value = madd(addend.column_stride ? at.read(from) : splat(*from), beta, value);
    }
    at.write(c + row * c_stride, greater_of(floor, value));
  };
  if (n == Vectors * lanes) {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 8
      for (int i = 0; i < Vectors; ++i) finish(Place<T, true>{i * lanes, lanes}, row, sums[row][i]);
    }
    return;
  }
  T spilt[Rows][Vectors * lanes];
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 8
    for (int i = 0; i < Vectors; ++i) store(spilt[row] + i * lanes, sums[row][i]);
  }
  for (int row = 0; row < Rows; ++row) {
    along<T>(n, [&](auto at) { finish(at, row, load(spilt[row] + at.index)); });
  }
}

template <class T, bool InPairs, int... I>
constexpr std::array<void (*)(const Product<T>&), sizeof...(I)> tiles(
    std::integer_sequence<int, I...>) {
  return {tile<T, I / kTileVectors + 1, I % kTileVectors + 1, InPairs>...};
}

// The product of a block. Its b is the first `in_place` columns as they lie, and then the panels.
template <class T, bool InPairs = false>
void multiply_block(const Product<T>& block, Int in_place, const T* panels) {
  static constexpr auto kTiles =
      tiles<T, InPairs>(std::make_integer_sequence<int, kTileRows * kTileVectors>());
  Product<T> part = block;
  for (Int row = 0; row < block.m; row += part.m) {
    // Two tiles of four rows keep the processor busier than one of six and one of two.
    const Int left = block.m - row;
    part.m = left <= kTileRows ? left : std::min<Int>(ceil_div(left, 2), kTileRows);
    part.a = block.a.from(row, 0);
    for (Int column = 0; column < block.n; column += kPanel<T>) {
      part.n = std::min(kPanel<T>, block.n - column);
      part.b = column < in_place ? block.b.from(0, column)
                                 : Matrix<T>{panels + (column - in_place) * block.k, kPanel<T>};
      part.c = block.c + row * block.c_stride + column;
      part.addend = block.addend.from(row, column);
      kTiles[(part.m - 1) * kTileVectors + (part.n - 1) / kLanes<T>](part);
    }
  }
}

// Cuts a length into equal parts, each a multiple of `unit` and no longer than `limit`.
ORTDATA_INLINE Int even_part(Int length, Int limit, Int unit) {
  limit = std::max(limit / unit * unit, unit);
  const Int part = length <= limit ? length : ceil_div(length, ceil_div(length, limit));
  return std::max(round_up(part, unit), unit);
}

// How many columns of this depth make a block. A small product is spared the division.
template <class T>
ORTDATA_INLINE Int block_width(Int n, Int depth) {
  const bool fits = round_up(n, kPanel<T>) * depth * Int(sizeof(T)) <= kBlockBytes;
  return even_part(n, fits ? round_up(n, kPanel<T>) : kBlockBytes / (depth * sizeof(T)), kPanel<T>);
}

// Calls `visit` with each block. `PerElement` values of k go into one element of a panel.
template <int PerElement, class T, class Visit>
void by_blocks(const Product<T>& whole, Visit visit) {
  // A transposed a is packed anew for each block, so its blocks are shallower and wider.
  const Int limit = whole.a.column_stride == 1 ? kMaxDepth : kMaxDepth / 2;
  const Int depth = even_part(whole.k, limit * PerElement, PerElement);
  const Int width = block_width<T>(whole.n, depth / PerElement);
  for (Int column = 0; column < whole.n; column += width) {
    for (Int done = 0; done == 0 || done < whole.k; done += depth) {
      Product<T> block = part_of(whole, 0, whole.m, column, width);
      block.k = std::min(depth, whole.k - done);
      block.a = block.a.from(0, done), block.b = block.b.from(done, 0);
      block.rectifies = whole.rectifies && done + depth >= whole.k;
      if (done > 0) block.accumulating().beta = 1;
      visit(block);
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
      for (Int row = 0; row < rows; ++row)
        to[row / kTileRows * kTileRows * k + row % kTileRows] = from[row];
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

// A b of one column, which with each row of a is contiguous along k.
template <class T>
void multiply_by_vector(const Product<T>& product) {
  for (Int row = 0; row < product.m; ++row) {
    const T *a = product.a.from(row, 0).data, *b = product.b.data;
    T value = sum_along<T>(product.k, [&](auto at) { return at.read(a) * at.read(b); });
    value *= product.alpha;
    if (product.addend.data) value += product.beta * *product.addend.from(row, 0).data;
    product.c[row * product.c_stride] = product.rectifies && value < 0 ? 0 : value;
  }
}

}  // namespace

Int gemm_workspace(Int n, Int k, Int element_size) {
  const Int depth = std::min(k + 1, kMaxDepth);
  return std::min(round_up(n * element_size, kPanelBytes) * depth, kBlockBytes) +
         kPackedRows * depth * element_size;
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
  constexpr Int panel = kPanel<T>;
  const Int whole = n / panel * panel;
  if (b.column_stride == 1) {
    // Some rows at a time, so that each is read from end to end.
    for (Int first = 0; first < k; first += 8) {
      for (Int column = 0; column < whole; column += panel) {
        for (Int row = first; row < std::min(first + 8, k); ++row) {
#pragma GCC unroll 8
          for (Int i = 0; i < panel; i += kLanes<T>) {
            store(packed + column * k + row * panel + i, load(b.from(row, 0).data + column + i));
          }
        }
      }
    }
    for (Int row = 0; row < k && whole < n; ++row) {
      T* to = packed + whole * k + row * panel;
      along<T>(n - whole, [&](auto at) { store(to + at.index, at.read(b.from(row, whole).data)); });
    }
    return;
  }
  if (whole < n) std::fill_n(packed + whole * k, panel * k, 0);
  for (Int column = 0; column < n; column += panel, packed += panel * k) {
    const Int columns = std::min(panel, n - column);
    if (b.row_stride == 1) {
      copy_transposed(b.from(0, column).data, b.column_stride, packed, panel, columns, k);
      continue;
    }
    for (Int row = 0; row < k; ++row) {
      for (Int i = 0; i < columns; ++i) packed[row * panel + i] = *b.from(row, column + i).data;
    }
  }
}

template <class T>
void multiply_packed(const Product<T>& product) {
  const Int width = block_width<T>(product.n, product.k);
  for (Int column = 0; column < product.n; column += width) {
    multiply_block(part_of(product, 0, product.m, column, width), 0,
                   product.b.data + column * product.k);
  }
}

template <class T>
void multiply(const Product<T>& product, T* workspace) {
  // A tile would fill one lane of each vector.
  if (product.a.column_stride == 1 && product.b.row_stride == 1 && product.k > 1) {
    if (product.n == 1) return multiply_by_vector(product);
    if (product.m == 1) return multiply_by_vector(transposed(product));
  }
  by_blocks<1>(product, [&](const Product<T>& block) {
    const auto spans_little = [&](Int stride) {
      return block.k * std::abs(stride) * Int(sizeof(T)) <= kFirstLevelBytes;
    };
    const bool is_near =
        block.reads_b_in_place || block.m <= kTileRows || spans_little(block.b.row_stride);
    const Int in_place = !is_near || block.b.column_stride != 1 ? 0
                         : block.n % kLanes<T>                  ? block.n / kPanel<T> * kPanel<T>
                                                                : block.n;
    pack(block.b.from(0, in_place), block.n - in_place, block.k, workspace);
    if (block.a.row_stride != 1 || block.n <= kPanel<T> || spans_little(block.a.column_stride)) {
      return multiply_block(block, in_place, workspace);
    }
    // A tile of a transposed a has a few numbers in each of k distant cache lines.
    T* const near = workspace + packed_size<T>(block.n, block.k);
    for (Int row = 0; row < block.m; row += kPackedRows) {
      const Int rows = std::min(kPackedRows, block.m - row);
      pack_tiles(block.a.from(row, 0), rows, block.k, near);
      for (Int first = 0; first < rows; first += kTileRows) {
        Product<T> band = part_of(block, row + first, kTileRows, 0, block.n);
        band.a = {near + first * block.k, 1, kTileRows};
        multiply_block(band, in_place, workspace);
      }
    }
  });
}

#if defined(ORTDATA_BFLOAT16)
namespace {

ORTDATA_INLINE Vector<float> paired(Vector<float> even, Vector<float> odd) {
  using Words = Vector<std::uint32_t>;
  return (Vector<float>)((Words)round_to_bfloat16(even) >> 16 | (Words)round_to_bfloat16(odd));
}

// Writes a matrix of (k, count) as (k / 2, count), with two neighbours along k in each element.
void pack_pairs(Matrix<float> x, Int k, Int count, float* to, Int to_stride) {
  constexpr int lanes = kLanes<float>;
  for (Int first = 0; first < count; first += lanes) {
    const Int some = std::min<Int>(lanes, count - first);
    for (Int done = 0; done < k; done += lanes) {
      const Int depth = std::min<Int>(lanes, k - done);
      const Matrix<float> corner = x.from(done, first);
      Vector<float> block[lanes] = {};
      if (x.column_stride == 1) {
        for (Int i = 0; i < depth; ++i) block[i] = load_some(corner.from(i, 0).data, some);
      } else if (x.row_stride == 1) {
        for (Int i = 0; i < some; ++i) block[i] = load_some(corner.from(0, i).data, depth);
        transpose(block);
      } else {
        for (Int i = 0; i < depth * some; ++i)
          block[i / some][i % some] = *corner.from(i / some, i % some).data;
      }
      for (Int i = 0; i < depth; i += 2)
        store(to + (done + i) / 2 * to_stride + first, paired(block[i], block[i + 1]));
    }
  }
}

}  // namespace

void multiply_bfloat16(const Product<float>& product, float* workspace) {
  constexpr Int panel = kPanel<float>;
  by_blocks<2>(product, [&](const Product<float>& block) {
    const Int pairs = ceil_div(block.k, 2);
    for (Int column = 0; column < block.n; column += panel) {
      pack_pairs(block.b.from(0, column), block.k, std::min(panel, block.n - column),
                 workspace + column * pairs, panel);
    }
    float* const near = workspace + packed_size<float>(block.n, pairs);
    for (Int row = 0; row < block.m; row += kPackedRows) {
      Product<float> band = part_of(block, row, kPackedRows, 0, block.n);
      pack_pairs(band.a.transposed(), band.k, band.m, near, kPackedRows);
      band.a = {near, 1, kPackedRows}, band.k = pairs;
      multiply_block<float, true>(band, 0, workspace);
    }
  });
}
#else
void multiply_bfloat16(const Product<float>&, float*) { __builtin_trap(); }
#endif

#define ORTDATA_INSTANTIATE(T)                   \
  template void multiply(const Product<T>&, T*); \
  template Int packed_size<T>(Int, Int);         \
  template Int packed_offset<T>(Int, Int, Int);  \
  template void pack(Matrix<T>, Int, Int, T*);   \
  template void multiply_packed(const Product<T>&)

ORTDATA_INSTANTIATE(float);
ORTDATA_INSTANTIATE(double);

}  // namespace ortdata
