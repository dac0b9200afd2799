// softmax(scale * q k' + bias) v and its gradients, with the scores in registers alone.
//
// A block owns a band of queries or of keys, 16 to a warp, and the other side passes through shared
// memory. An operand is a function of (batch, query or key, place in the depth).

// What is looked up for a query and a key. `kept` is dropout's factor.
struct Entry {
  float bias, gate, kept;
};

enum Gradient { kQueries, kKeys, kValues, kBias };

constexpr int kBand = 16 * kThreads / kWarp;

// The warp's 16 lines of a `kCount` x `kDepth` matrix. This thread has parts of two.
template <int kCount, int kDepth>
struct Lines {
  static constexpr int kSteps = ceil_div(kDepth, 8);
  const Lane lane;
  const int batch, first;
  float at[kSteps][4] = {};

  explicit Lines(int block)
      : batch(block / ceil_div(kCount, kBand)),
        first(block % ceil_div(kCount, kBand) * kBand + lane.warp * 16 + lane.g) {}

  // One that is past the end repeats the last, and is never stored.
  int line(int half) const { return first + half * 8 < kCount ? first + half * 8 : kCount - 1; }

  // As the left operand of `mma`.
  template <class Load>
  void load(Load load) {
    repeat<kSteps * 4>([&](int index) {
      const int d = index / 4 * 8 + index % 4 / 2 * 4 + lane.t;
      const bool is_inside = kDepth % 8 == 0 || d < kDepth;
      at[index / 4][index % 4] = is_inside ? to_tf32(load(batch, line(index % 2), d)) : 0.f;
    });
  }

  // As its result, with a factor for each line.
  template <class Store>
  void store(Store store, const float (&factors)[2]) const {
    repeat<kSteps * 4>([&](int index) {
      const int half = index % 4 / 2, d = index / 4 * 8 + lane.t * 2 + index % 2;
      if (first + half * 8 < kCount && d < kDepth) {
        store(batch, line(half), d, at[index / 4][index % 4] * factors[half]);
      }
    });
  }
};

// `kLines` lines of the other side's `kCount` x `kDepth` matrix, in shared memory.
template <int kCount, int kDepth, int kLines>
struct Panel : Slab<kLines, ceil_div(kDepth, 8) * 8, true> {
  static constexpr int kSteps = ceil_div(kDepth, 8);

  template <class Load>
  void fetch_from(int batch, int first, Load load) {
    this->fetch([&](int line, int d) {
      const bool has_line = kCount % kLines == 0 || first + line < kCount;
      return has_line && (kDepth % 8 == 0 || d < kDepth) ? load(batch, first + line, d) : 0.f;
    });
  }

  // Of the warp's lines with the 8 from `first` on.
  template <class Own>
  void add_dots(const Own& own, int first, float (&dots)[4]) const {
    repeat<kSteps>([&](int step) {
      const int line = first + own.lane.g, d = step * 8 + own.lane.t;
      mma(dots, own.at[step], this->at(line, d), this->at(line, d + 4));
    });
  }

  // A thread holds the weights of lines 2t and 2t + 1, so those take the places t and t + 4.
  template <class Own>
  void add_weighted(const float (&w)[4], int first, Own& sums) const {
    const float a[4] = {to_tf32(w[0]), to_tf32(w[2]), to_tf32(w[1]), to_tf32(w[3])};
    repeat<kSteps>([&](int step) {
      const int line = first + sums.lane.t * 2, d = step * 8 + sums.lane.g;
      mma(sums.at[step], a, this->at(line, d), this->at(line + 1, d));
    });
  }
};

// Queries and keys have `kDepth` elements, and values `kWidth`.
template <int kQueryCount, int kKeyCount, int kDepth, int kWidth, int kShared>
struct Attention {
  static constexpr int kLines = kShared / (ceil_div(kDepth, 8) * 8 + ceil_div(kWidth, 8) * 8 + 8);
  static constexpr float kLowest = -3.4028234663852886e38f;

  float scale, cap;
  bool spares_masked_rows;

  float score(float dot, const Entry& entry) const {
    return (cap != 0 ? tanh(dot * scale) * cap : dot * scale) * entry.gate + entry.bias;
  }

  float score_derivative(float dot, const Entry& entry) const {
    const float bent = cap != 0 ? tanh(dot * scale) : 0;
    return (cap != 0 ? (1 - bent * bent) * cap * scale : scale) * entry.gate;
  }

  // Calls `visit(deep, wide, line in them, line among all)` for every `kChunk` of the other side.
  template <int kCount, int kChunk, class Deep, class Wide, class Visit>
  static void sweep(int batch, float* shared, Deep load_deep, Wide load_wide, Visit visit) {
    Panel<kCount, kDepth, kLines> deep{{shared, {}}};
    Panel<kCount, kWidth, kLines> wide{{shared + decltype(deep)::kSize, {}}};
#pragma unroll 1
    for (int first = 0; first < kCount; first += kLines) {
      deep.fetch_from(batch, first, load_deep), wide.fetch_from(batch, first, load_wide);
      __syncthreads();
      deep.publish(), wide.publish();
      __syncthreads();
#pragma unroll 1
      for (int line = 0; line < kLines && first + line < kCount; line += kChunk) {
        visit(deep, wide, line, first + line);
      }
    }
  }

  template <class Look, class Q, class K, class V, class Y, class Largest, class Inverse>
  void attend(int block, float* shared, Look look_up, Q q, K k, V v, Y y, Largest store_largest,
              Inverse store_inverse) const {
    constexpr int kChunk = 32;
    Lines<kQueryCount, kDepth> queries(block);
    Lines<kQueryCount, kWidth> sums(block);
    const int batch = queries.batch, t = queries.lane.t;
    queries.load(q);
    float largest[2] = {kLowest, kLowest}, total[2] = {};
    const auto visit = [&](const auto& keys, const auto& values, int line, int first) {
      float scores[kChunk / 8][4] = {}, kept[kChunk / 8][4], top[2] = {largest[0], largest[1]};
      repeat<kChunk / 8>([&](int j) {
        keys.add_dots(queries, line + j * 8, scores[j]);
        repeat<4>([&](int corner) {
          const int key = first + j * 8 + t * 2 + corner % 2;
          const bool is_inside = kKeyCount % kChunk == 0 || key < kKeyCount;
          const Entry entry = look_up(batch, queries.line(corner / 2), is_inside ? key : 0);
          scores[j][corner] = is_inside ? score(scores[j][corner], entry) : -infinity();
          kept[j][corner] = entry.kept;
          top[corner / 2] = fmaxf(top[corner / 2], scores[j][corner]);
        });
      });
      repeat<2>([&](int half) {
        for (int apart = 1; apart < 4; apart *= 2) {
          top[half] = fmaxf(top[half], __shfl_xor_sync(~0u, top[half], apart));
        }
        const float fading = __expf(largest[half] - top[half]);
        largest[half] = top[half], total[half] *= fading;
        repeat<ceil_div(kWidth, 8) * 2>([&](int i) { sums.at[i / 2][half * 2 + i % 2] *= fading; });
      });
      repeat<kChunk / 8>([&](int j) {
        repeat<4>([&](int corner) {
          const float share = __expf(scores[j][corner] - largest[corner / 2]);
          total[corner / 2] += share, scores[j][corner] = share * kept[j][corner];
        });
        values.add_weighted(scores[j], line + j * 8, sums);
      });
    };
    sweep<kKeyCount, kChunk>(batch, shared, k, v, visit);
    repeat<2>([&](int half) {
      for (int apart = 1; apart < 4; apart *= 2) {
        total[half] += __shfl_xor_sync(~0u, total[half], apart);
      }
      total[half] = total[half] == 0 && spares_masked_rows ? 0 : 1 / total[half];
      if (t == 0 && queries.first + half * 8 < kQueryCount) {
        store_largest(batch, queries.line(half), 0, largest[half]);
        store_inverse(batch, queries.line(half), 0, total[half]);
      }
    });
    sums.store(y, total);
  }

  // `outward` is each query's dot product of its result with that result's gradient.
  // The bias's gradient is stored for each score.
  template <Gradient kOf, class Look, class Q, class Grad, class Largest, class Inverse,
            class Outward, class K, class V, class Store>
  void gradient(int block, float* shared, Look look_up, Q q, Grad grad, Largest largest,
                Inverse inverse, Outward outward, K k, V v, Store store) const {
    constexpr bool kOwnsQueries = kOf == kQueries || kOf == kBias;
    constexpr int kOwn = kOwnsQueries ? kQueryCount : kKeyCount;
    constexpr int kOther = kOwnsQueries ? kKeyCount : kQueryCount, kChunk = 32;
    Lines<kOwn, kDepth> own_deep(block);
    Lines<kOwn, kWidth> own_wide(block);
    Lines<kOwn, kOf == kValues ? kWidth : kDepth> sums(block);
    const int batch = sums.batch;
    const auto visit = [&](const auto& deep, const auto& wide, int line, int first) {
      repeat<kChunk / 8>([&](int j) {
        float dots[4] = {}, pulls[4] = {};
        deep.add_dots(own_deep, line + j * 8, dots);
        if (kOf != kValues) wide.add_dots(own_wide, line + j * 8, pulls);
        repeat<4>([&](int corner) {
          const int own = sums.line(corner / 2),
                    place = first + j * 8 + sums.lane.t * 2 + corner % 2;
          const bool is_inside = kOther % kChunk == 0 || place < kOther;
          const int other = is_inside ? place : 0, query = kOwnsQueries ? own : other;
          const Entry entry = look_up(batch, query, kOwnsQueries ? other : own);
          const float share = __expf(score(dots[corner], entry) - largest(batch, query, 0)) *
                              inverse(batch, query, 0);
          const float pull = pulls[corner] * entry.kept - outward(batch, query, 0);
          const float factor =
              kOf == kValues ? entry.kept : pull * score_derivative(dots[corner], entry);
          dots[corner] = is_inside ? share * factor : 0;
          if (kOf == kBias && is_inside && sums.first + corner / 2 * 8 < kOwn) {
            store(batch, query, other, share * pull);
          }
        });
        if constexpr (kOf == kValues) {
          wide.add_weighted(dots, line + j * 8, sums);
        } else if constexpr (kOf != kBias) {
          deep.add_weighted(dots, line + j * 8, sums);
        }
      });
    };
    if constexpr (kOwnsQueries) {
      own_deep.load(q), own_wide.load(grad);
      sweep<kOther, kChunk>(batch, shared, k, v, visit);
    } else {
      own_deep.load(k);
      if (kOf == kKeys) own_wide.load(v);
      sweep<kOther, kChunk>(batch, shared, q, grad, visit);
    }
    if (kOf != kBias) sums.store(store, {1, 1});
  }
};
