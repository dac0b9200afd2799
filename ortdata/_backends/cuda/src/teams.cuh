// How a block's threads share out elements and rows. Sums are in a fixed order, with no atomics.

constexpr int kThreads = 256;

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
  const int member, item;

  explicit Team(int block)
      : member(threadIdx.x / kStride % kSize),
        item(block * kTeams + (kAreNeighbours ? threadIdx.x / kSize : threadIdx.x % kTeams)) {}

  bool is_leader() const { return item < kItems && member == 0; }

  template <class Visit>
  void each(Visit visit) const {
    if (item >= kItems) return;
#pragma unroll 4
    for (int index = member; index < kLength; index += kSize) visit(index);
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
    if (kSize == 1) return value;
    double* const own = team_memory + threadIdx.x;
    *own = value;
    __syncthreads();
    for (int half = kSize / 2; half > 0; half /= 2) {
      if (member < half) *own = value = combine(value, T(own[half * kStride]));
      __syncthreads();
    }
    value = own[-member * kStride];
    __syncthreads();
    return value;
  }
};
