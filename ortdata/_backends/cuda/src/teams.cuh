// How a block's threads share out elements and rows. Sums are in a fixed order, with no atomics.

constexpr int kThreads = 256, kWarp = 32;

// Stands for an array, of which each element is computed as it is read.
template <class Formula>
struct Computed {
  Formula formula;
  auto operator[](int index) const { return formula(index); }
};

template <class Formula>
Computed<Formula> computed(Formula formula) {
  return {formula};
}

// Calls `visit` with each of this thread's elements, of which there are at most `kEach`.
template <int kSize, int kEach, class Visit>
void each_element(int block, Visit visit) {
  const int first = block * (kThreads * kEach) + threadIdx.x;
  if (first + (kEach - 1) * kThreads < kSize) {
    // With no test between them, the loads can all be under way at once.
#pragma unroll
    for (int turn = 0; turn < kEach; ++turn) visit(first + turn * kThreads);
  } else {
    for (int index = first; index < kSize; index += kThreads) visit(index);
  }
}

// The largest of the values on offer, and its place. A NaN wins, and else the first of equals.
template <class T>
struct Largest {
  T value = -infinity();
  int place = -1;

  void offer(int at, T x) {
    if (place < 0 || (value == value && !(x <= value))) value = x, place = at;
  }
};

// An index counts from the end if it is negative, and never leaves its axis.
inline int within(Int64 index, int length) {
  index += index < 0 ? length : 0;
  return index < 0 ? 0 : index < length ? index : length - 1;
}

__shared__ double team_memory[kThreads];

// `kSize` threads that work on one of `kItems` items, each of `kLength` elements. They are
// neighbours if the elements lie side by side. Otherwise neighbours take neighbouring items.
// Every thread of the block must make the same calls of `sum` and `largest`.
template <int kItems, int kLength, int kSize, bool kAreNeighbours = true>
struct Team {
  static constexpr int kTeams = kThreads / kSize, kStride = kAreNeighbours ? 1 : kTeams;
  static constexpr int kTurns = (kLength + kSize - 1) / kSize, kMostHeld = 16;
  const int member, item;

  explicit Team(int block)
      : member(threadIdx.x / kStride % kSize),
        item(block * kTeams + (kAreNeighbours ? threadIdx.x / kSize : threadIdx.x % kTeams)) {}

  bool is_leader() const { return item < kItems && member == 0; }

  template <class Visit>
  void each(Visit visit) const {
    if (item >= kItems) return;
#pragma unroll(kTurns <= kMostHeld ? kTurns : 8)
    for (int turn = 0; turn < kTurns; ++turn) {
      const int index = member + turn * kSize;
      if (kLength % kSize == 0 || index < kLength) visit(index);
    }
  }

  // The item's row of a matrix, for `each` to read. It is read once if it fits in registers.
  template <class Load>
  auto hold(Load load) const {
    const int start = item * kLength, own = member;
    if constexpr (kTurns > kMostHeld) {
      return [=](int index) { return load(start + index); };
    } else {
      struct {
        decltype(load(0)) at[kTurns];
      } held{};
      each([&](int index) { held.at[(index - own) / kSize] = load(start + index); });
      return [=](int index) { return held.at[(index - own) / kSize]; };
    }
  }

  template <class T, class Term>
  T sum(Term term) const {
    return reduce(T(0), term, [](T a, T b) { return a + b; });
  }

  template <class T, class Term>
  T largest(Term term) const {
    return reduce(T(-infinity()), term, [](T a, T b) { return a > b ? a : b; });
  }

  template <class T, class Term, class Combine>
  T reduce(T value, Term term, Combine combine) const {
    each([&](int index) { value = combine(value, term(index)); });
    constexpr int kSpan = kSize * kStride, kApart = kStride > kWarp ? kStride : kWarp;
#pragma unroll
    for (int apart = kStride; apart < kSpan && apart < kWarp; apart *= 2) {
      value = combine(value, __shfl_xor_sync(~0u, value, apart));
    }
    if constexpr (kSpan > kApart) {
      team_memory[threadIdx.x] = value;
      __syncthreads();
      const double* const first = team_memory + threadIdx.x / kSpan * kSpan + threadIdx.x % kApart;
      value = *first;
#pragma unroll
      for (int at = kApart; at < kSpan; at += kApart) value = combine(value, T(first[at]));
      __syncthreads();
    }
    return value;
  }
};
