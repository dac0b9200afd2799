// What the tiles of every matmul share.
#pragma once

#include "core/functions.h"
#include "kernels/gemm.h"

namespace ortdata {

// Runs of bytes, which are brought into the second-level cache over so many turns.
class Prefetch {
 public:
  Prefetch() = default;
  Prefetch(const void* first, Int runs, Int bytes, Int stride, Int turns)
      // A run may start anywhere in a line.
      : run_(static_cast<const char*>(first)),
        runs_(runs),
        bytes_(bytes + 63),
        stride_(stride),
        lines_a_turn_(ceil_div(runs * ceil_div(bytes_, 64), std::max<Int>(turns, 1))) {}

  bool is_done() const { return runs_ <= 0; }

  ORTDATA_INLINE void advance() {
    for (Int line = 0; line < lines_a_turn_ && runs_ > 0; ++line) {
      __builtin_prefetch(run_ + done_, 0, 2);
      if ((done_ += 64) >= bytes_) done_ = 0, run_ += stride_, --runs_;
    }
  }

 private:
  const char* run_ = nullptr;
  Int runs_ = 0, bytes_ = 0, stride_ = 0, lines_a_turn_ = 0, done_ = 0;
};

// Writes a vector of sums into c: scaled, with the addend, rounded and rectified.
template <class T>
class Finish {
 public:
  ORTDATA_INLINE explicit Finish(const Matmul<T>& matmul)
      : alpha_(splat(matmul.alpha)),
        beta_(splat(matmul.beta)),
        floor_(splat<T>(matmul.rectifies ? 0 : -kInfinity<T>)),
        addend_(matmul.addend),
        c_(matmul.c),
        c_stride_(matmul.c_stride),
        rounds_(matmul.rounds),
        continues_(matmul.continues) {}

  template <bool MayRound = true, class At>
  ORTDATA_INLINE void write(At at, Int row, Vector<T> sums) const {
    T* const to = c_ + row * c_stride_;
    if constexpr (MayRound && std::is_same_v<T, float>) {
      if (rounds_ != Rounding::kNothing) {
        if (continues_) sums += at.read(to);
        sums = rounds_ == Rounding::kSums ? scaled(at, row, round_to_bfloat16(sums))
                                          : round_to_bfloat16(scaled(at, row, sums));
        return at.write(to, greater_of(floor_, sums));
      }
    }
    at.write(to, greater_of(floor_, scaled(at, row, sums)));
  }

 private:
  template <class At>
  ORTDATA_INLINE Vector<T> scaled(At at, Int row, Vector<T> sums) const {
    sums *= alpha_;
    if (!addend_.data) return sums;
    const T* from = addend_.data + row * addend_.row_stride;
    return madd(addend_.column_stride ? at.read(from) : splat(*from), beta_, sums);
  }

  Vector<T> alpha_, beta_, floor_;
  Matrix<T> addend_;
  T* c_;
  Int c_stride_;
  Rounding rounds_;
  bool continues_;
};

// Writes all of c, from sums that lie in memory.
template <class T>
__attribute__((noinline)) void finish_from(const T* sums, Int stride, const Matmul<T>& matmul) {
  const Finish<T> finish(matmul);
  for (Int row = 0, rows = matmul.m, n = matmul.n; row < rows; ++row, sums += stride) {
    along<T>(n, [&](auto at) { finish.write(at, row, at.read(sums)); });
  }
}

}  // namespace ortdata
