// Matmuls on the tensor cores, of operands that any function gives.

#ifdef __CUDACC_RTC__
inline float to_tf32(float x) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
}

// The warp adds a 16 x 8 by 8 x 8 matmul to c. With `Lane`'s g and t, a thread holds a at (g, t),
// (g + 8, t), (g, t + 4) and (g + 8, t + 4); b at (t, g) and (t + 4, g); and c at (g, 2t),
// (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).
inline void mma(float (&c)[4], const float (&a)[4], float b0, float b1) {
  // Volatile, so that it is never moved into a branch that only some lanes take.
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}
#endif

struct Lane {
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
};

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Calls `visit(0)` up to `visit(kCount - 1)`, unrolled, so that arrays stay in registers.
template <int kCount, class Visit>
__forceinline__ void repeat(Visit visit) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) visit(index);
}

// `kLines` x `kDepth` elements on their way through registers into shared memory. Neighbouring
// threads load along the axis that is contiguous, and the pitch keeps a warp's reads in 32 banks.
template <int kLines, int kDepth, bool kAlongDepth>
struct Slab {
  static constexpr int kInner = kAlongDepth ? kDepth : kLines;
  static constexpr int kPitch = kInner + (kAlongDepth ? 4 : 8);
  static constexpr int kSize = kLines * kDepth / kInner * kPitch;
  static constexpr int kEach = ceil_div(kLines * kDepth, kThreads);

  float* const memory;
  float held[kEach];

  template <class Load>
  void fetch(Load load) {
    each([&](int turn, int line, int k) { held[turn] = load(line, k); });
  }

  void publish() {
    each([&](int turn, int line, int k) { at(line, k) = to_tf32(held[turn]); });
  }

  float& at(int line, int k) const {
    return memory[kAlongDepth ? line * kPitch + k : k * kPitch + line];
  }

  template <class Visit>
  void each(Visit visit) const {
    repeat<kEach>([&](int turn) {
      const unsigned index = threadIdx.x + turn * kThreads;
      constexpr bool kIsRegular = kThreads % kInner == 0;
      const int inner = (kIsRegular ? threadIdx.x : index) % kInner;
      const int outer =
          kIsRegular ? threadIdx.x / kInner + turn * (kThreads / kInner) : index / kInner;
      if (kLines * kDepth % kThreads == 0 || index < kLines * kDepth) {
        visit(turn, kAlongDepth ? outer : inner, kAlongDepth ? inner : outer);
      }
    });
  }
};

// A block takes one tile of one part of the depth. A warp takes up to 32 x 32 of the tile, and
// warps that share such a piece take turns along the depth.
template <int kM, int kN, int kDepth, int kParts, int kHeight, int kWidth, int kSlab,
          bool kLeftAlongDepth, bool kRightAlongDepth>
struct Matmul {
  using Left = Slab<kHeight, kSlab, kLeftAlongDepth>;
  using Right = Slab<kWidth, kSlab, kRightAlongDepth>;
  static constexpr int kDown = ceil_div(kHeight, 32), kAcross = ceil_div(kWidth, 32);
  static constexpr int kSharing = kThreads / kWarp / (kDown * kAcross);
  static constexpr int kRows = kHeight / kDown / 16, kColumns = kWidth / kAcross / 8;
  static constexpr int kSlabs = ceil_div(kDepth, kParts*kSlab), kPitch = kWidth + 8;

  template <int kShared, class LoadLeft, class LoadRight, class Store>
  static void run(int block, float* shared, LoadLeft load_left, LoadRight load_right, Store store) {
    static_assert(Left::kSize + Right::kSize <= kShared && kSharing * kHeight * kPitch <= kShared);
    const int first_column = block % ceil_div(kN, kWidth) * kWidth;
    block /= ceil_div(kN, kWidth);
    const int first_row = block % ceil_div(kM, kHeight) * kHeight;
    block /= ceil_div(kM, kHeight);
    const int part = block % kParts, batch = block / kParts;
    Left left{shared, {}};
    Right right{shared + Left::kSize, {}};
    const auto fetch = [&](int slab) {
      const int first = (part * kSlabs + slab) * kSlab;
      const auto has = [&](int k) { return kDepth % (kParts * kSlab) == 0 || first + k < kDepth; };
      left.fetch([&](int row, int k) {
        const bool is_inside = (kM % kHeight == 0 || first_row + row < kM) && has(k);
        return is_inside ? load_left(batch, first_row + row, first + k) : 0.f;
      });
      right.fetch([&](int column, int k) {
        const bool is_inside = (kN % kWidth == 0 || first_column + column < kN) && has(k);
        return is_inside ? load_right(batch, first_column + column, first + k) : 0.f;
      });
    };

    const Lane lane;
    const int row = lane.warp % kDown * 32 + lane.g, column = lane.warp / kDown % kAcross * 32;
    const int turn = lane.warp / (kDown * kAcross);
    float sums[kRows][kColumns][4] = {};
    // Each slab's loads are under way while the one before it is multiplied.
#pragma unroll 1
    for (int slab = 0; slab <= kSlabs; ++slab) {
      if (slab > 0) {
        left.publish(), right.publish();
        __syncthreads();
      }
      if (slab < kSlabs) fetch(slab);
      if (slab == 0) continue;
      repeat<kSlab / 8 / kSharing>([&](int step) {
        const int k = (step * kSharing + turn) * 8 + lane.t;
        repeat<kRows>([&](int i) {
          const int r = row + i * 16;
          const float a[4] = {left.at(r, k), left.at(r + 8, k), left.at(r, k + 4),
                              left.at(r + 8, k + 4)};
          repeat<kColumns>([&](int j) {
            const int c = column + j * 8 + lane.g;
            mma(sums[i][j], a, right.at(c, k), right.at(c, k + 4));
          });
        });
      });
      __syncthreads();
    }

    repeat<kRows * kColumns * 4>([&](int index) {
      const int i = index / 4 / kColumns, j = index / 4 % kColumns, corner = index % 4;
      const int r = turn * kHeight + row + i * 16 + corner / 2 * 8;
      shared[r * kPitch + column + j * 8 + lane.t * 2 + corner % 2] = sums[i][j][corner];
    });
    __syncthreads();
#pragma unroll 4
    for (int r = threadIdx.x / kWidth; r < kHeight; r += kThreads / kWidth) {
      const int c = threadIdx.x % kWidth;
      float total = 0;
      repeat<kSharing>([&](int other) { total += shared[(other * kHeight + r) * kPitch + c]; });
      if (first_row + r < kM && first_column + c < kN) {
        store(part, batch, first_row + r, first_column + c, total);
      }
    }
  }
};
