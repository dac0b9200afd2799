// A panel of b stays in the first-level cache. Each row of a has a word whose bits mark its
// non-zeros, and sums the rows of the panel that they name. The sums are those of `multiply`,
// to the bit, so a row's result does not depend on whether its batch had many zeros.
#include "kernels/sparse.h"

#include "kernels/copy.h"
#include "kernels/packing.h"
#include "kernels/tiles.h"

namespace ortdata {
namespace {

using Marks = std::uint64_t;

constexpr int kVectors = 8;
constexpr Int kDepth = kVectorBytes == 64 ? 48 : 64;
// So much of c stays in the second-level cache, while it is summed along k.
constexpr Int kRows = 128;
template <class T>
constexpr Int kWidth = 2048 / sizeof(T);
// Each multiplication needs a load here, so it pays only up to this share of non-zeros, or half of
// it where the dense tiles take pairs.
constexpr double kMostDensity = 0.625;
template <class T>
constexpr Int kStrip = kVectors* kVectorBytes / sizeof(T);
template <class T>
constexpr Int kTurnedStride = kWidth<T> + 64 / sizeof(T);
// A panel, a packed a, and unfinished sums.
template <class T>
constexpr Int kBandWorkspace = (kStrip<T> + kRows) * kDepth + kRows* kTurnedStride<T>;
// Transposing a result costs as much as so many more non-zeros in each of its sums.
constexpr double kTurning = 12;

// Packing b costs the same however few the rows are, and a small matmul is not worth sampling.
template <class T>
bool is_large(Int m, Int n, Int k) {
  return m >= 24 && n >= kStrip<T> && k >= 32 && m * n * k >= 1 << 18;
}

// The share of non-zeros in a sample of vectors, which is spread over both axes.
template <class T>
double sampled_density(Matrix<T> a, Int m, Int k) {
  if (a.column_stride != 1) return sampled_density(a.transposed(), k, m);
  constexpr Int samples = 64;
  Bits<Vector<T>> counts{};
  for (Int i = 0; i < samples; ++i) {
    const Int row = i * m / samples, column = i * 27 % samples * (k - kLanes<T>) / (samples - 1);
    counts -= load(a.from(row, column).data) != 0;
  }
  return double(total(counts)) / (samples * kLanes<T>);
}

// That of a, or 1 for a matmul that is not to be run here.
template <class T>
double density(const Matmul<T>& matmul) {
  const auto can_pack = [](Matrix<T> x) { return x.column_stride == 1 || x.row_stride == 1; };
  const bool suits =
      is_large<T>(matmul.m, matmul.n, matmul.k) && can_pack(matmul.a) && can_pack(matmul.b);
  return suits ? sampled_density(matmul.a, matmul.m, matmul.k) : 1;
}

template <Form F, class T>
void pack_and_mark(Matrix<T> a, Int rows, Int depth, T* packed, Marks* marks) {
  const bool is_transposed = a.column_stride != 1;
  if (is_transposed) copy_transposed(a.data, a.column_stride, packed, kDepth, depth, rows);
  for (Int row = 0; row < rows; ++row, packed += kDepth) {
    const T* from = is_transposed ? packed : a.from(row, 0).data;
    Marks found = 0;
    along<T>(depth, [&](auto at) {
      const Vector<T> some = read_across<F>(at, from);
      store(packed + at.index, some);
      found |= nonzero_lanes(some) << at.index;
    });
    marks[row] = found;
  }
}

// Gives whether all of it is finite.
template <Form F, class T>
bool pack_panel(Matrix<T> b, Int depth, T* panel) {
  if (b.column_stride != 1) {
    copy_transposed(b.data, b.column_stride, panel, kStrip<T>, kStrip<T>, depth);
    b = {panel, kStrip<T>};
  }
  Vector<T> zeros[kVectors] = {};
  for (Int row = 0; row < depth; ++row) {
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      const Vector<T> some = read_along<F>(b.from(row, 0).data + i * kLanes<T>, kLanes<T>);
      store(panel + row * kStrip<T> + i * kLanes<T>, some);
      zeros[i] = madd(some, Vector<T>{}, zeros[i]);
    }
  }
  for (int i = 1; i < kVectors; ++i) zeros[0] += zeros[i];
  return total(zeros[0]) == 0;
}

// `block` has a packed a, and one panel as its b. The places in `forced` count as marked. The
// sums start from `so_far`, if that is given.
template <Form F, class T>
void multiply_marked(const Matmul<T>& block, Matrix<T> so_far, const Marks* marks, Marks forced) {
  constexpr int lanes = kLanes<T>;
  const Finish<T> finish(block);
  const T *a = block.a.data, *const panel = block.b.data;
  const Int rows = block.m, c_stride = block.c_stride;
  T* c = block.c;
  for (Int row = 0; row < rows; ++row, a += kDepth, c += c_stride) {
#pragma GCC unroll 8
    for (Int i = 0; i < kStrip<T>; i += 64 / sizeof(T)) __builtin_prefetch(c + i, 1);
#pragma GCC unroll 8
    for (Int i = 0; i < kDepth; i += 64 / sizeof(T)) __builtin_prefetch(a + kDepth + i);
    Vector<T> sums[kVectors] = {};
    if (const T* from = so_far.from(row, 0).data) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        sums[i] = load(from + i * lanes);
        __builtin_prefetch(from + 2 * so_far.row_stride + i * lanes, 1);
      }
    }
    for (Marks left = marks[row] | forced; left; left &= left - 1) {
      const std::size_t place = unsigned(__builtin_ctzll(left));
      const Vector<T> factor = broadcast(a + place);
      const T* b = panel + place * kStrip<T>;
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) sums[i] = madd(factor, load(b + i * lanes), sums[i]);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      finish.template write<F != Form::kExact>(Place<T, true>{i * lanes, lanes}, row, sums[i]);
    }
  }
}

// At most kRows rows, whole panels, and one of `multiply`'s blocks along k.
template <Form F, class T>
void multiply_block(const Matmul<T>& band, T* workspace) {
  T *const panel = workspace, *const packed = panel + kDepth * kStrip<T>;
  Matmul<T> unfinished{band.m, band.n, band.k, band.a, band.b, band.c, band.c_stride};
  if (band.addend.data == band.c || band.continues) {
    unfinished.c = packed + kRows * kDepth, unfinished.c_stride = kTurnedStride<T>;
  }
  Marks marks[kRows];
  for (Int done = 0; done < band.k; done += kDepth) {
    const Int depth = std::min(kDepth, band.k - done);
    pack_and_mark<F>(band.a.from(0, done), band.m, depth, packed, marks);
    for (Int column = 0; column < band.n; column += kStrip<T>) {
      Matmul<T> piece =
          part_of(done + depth == band.k ? band : unfinished, 0, band.m, column, kStrip<T>);
      const bool is_finite = pack_panel<F>(piece.b.from(done, 0), depth, panel);
      piece.a = {packed, kDepth}, piece.b = {panel, kStrip<T>};
      const Matrix<T> so_far{done ? unfinished.c + column : nullptr, unfinished.c_stride};
      // Zero times infinity is NaN, which must not be skipped.
      multiply_marked<F>(piece, so_far, marks, is_finite ? 0 : ~Marks{} >> (64 - depth));
    }
  }
}

template <class T>
void multiply_band(const Matmul<T>& band, T* workspace) {
  constexpr Form rounded = std::is_same_v<T, float> ? Form::kRounded : Form::kExact;
  const auto run = band.in_bfloat16 ? multiply_block<rounded, T> : multiply_block<Form::kExact, T>;
  for (Int done = 0; done < band.k; done += band.depth)
    run(terms_of(band, done, band.depth), workspace);
}

// Calls `visit` with each band and its corner, and gives how many columns they cover.
template <class T, class Visit>
Int by_bands(const Matmul<T>& matmul, Visit visit) {
  const Int whole = matmul.n / kStrip<T> * kStrip<T>;
  const Int rows = ceil_div(matmul.m, ceil_div(matmul.m, kRows));
  for (Int column = 0; column < whole; column += kWidth<T>) {
    for (Int row = 0; row < matmul.m; row += rows) {
      visit(part_of(matmul, row, rows, column, std::min(kWidth<T>, whole - column)), row, column);
    }
  }
  return whole;
}

template <class T>
void skip_zeros_of_a(const Matmul<T>& matmul, T* workspace) {
  const Int done =
      by_bands(matmul, [&](const Matmul<T>& band, Int, Int) { multiply_band(band, workspace); });
  if (done < matmul.n) multiply(part_of(matmul, 0, matmul.m, done, matmul.n), workspace);
}

// As the transposed matmul, each band of which is then turned into its place.
template <class T>
void skip_zeros_of_b(const Matmul<T>& matmul, T* workspace) {
  const Int done = by_bands(transposed(matmul), [&](Matmul<T> band, Int column, Int row) {
    band.c = workspace + kBandWorkspace<T>, band.c_stride = kTurnedStride<T>;
    multiply_band(band, workspace);
    for (Int first = 0; first < band.n; first += kStrip<T> / 4) {
      copy_transposed(band.c + first, band.c_stride,
                      matmul.c + (row + first) * matmul.c_stride + column, matmul.c_stride, band.m,
                      kStrip<T> / 4);
    }
  });
  if (done < matmul.m) multiply(part_of(matmul, done, matmul.m, 0, matmul.n), workspace);
}

}  // namespace

template <class T>
Int sparse_workspace(Int m, Int n, Int k) {
  const bool is_needed = is_large<T>(m, n, k) || is_large<T>(n, m, k);
  return is_needed ? sizeof(T) * (kBandWorkspace<T> + kRows * kTurnedStride<T>) : 0;
}

template <class T>
void multiply_skipping_zeros(const Matmul<T>& matmul, T* workspace) {
  if (matmul.rank || matmul.quantized.matrix || !matmul.depth) return multiply(matmul, workspace);
  const double of_a = density(matmul);
  const double of_b = matmul.addend.data ? 1 : density(transposed(matmul)) + kTurning / matmul.k;
  const double most = kMostDensity / (matmul.in_bfloat16 && has_bfloat16() ? 2 : 1);
  if (std::min(of_a, of_b) > most) return multiply(matmul, workspace);
  of_a <= of_b ? skip_zeros_of_a(matmul, workspace) : skip_zeros_of_b(matmul, workspace);
}

template Int sparse_workspace<float>(Int, Int, Int);
template Int sparse_workspace<double>(Int, Int, Int);
template void multiply_skipping_zeros(const Matmul<float>&, float*);
template void multiply_skipping_zeros(const Matmul<double>&, double*);

}  // namespace ortdata
