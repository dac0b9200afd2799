// Enough of CUDA for the generated kernels to compile and run on the host.
//
// A block's threads are coroutines, which take turns between barriers. Every other launch runs its
// blocks and threads backwards, so a missing barrier or an overlap changes the result.
#include <math.h>
#include <ucontext.h>

#include <array>
#include <utility>

#define __global__
#define __forceinline__ inline
#define __expf expf
#define __shared__ static
#define __launch_bounds__(threads)

static struct { unsigned x; } threadIdx, blockIdx;

inline float __int_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }

namespace host {

constexpr int kMaxThreads = 1024, kStackBytes = 1 << 15, kDivergentBarrier = 719;
using Entry = void (*)(void**);

static ucontext_t scheduler, contexts[kMaxThreads];
static char stacks[kMaxThreads][kStackBytes];
static Entry entry;
static void** arguments;
static unsigned waiting;
static bool is_coroutine, is_backwards;

template <class... Pointers, std::size_t... kPlaces>
void call(void (*kernel)(Pointers...), void** given, std::index_sequence<kPlaces...>) {
  kernel(*static_cast<Pointers*>(given[kPlaces])...);
}

template <class... Pointers>
void call(void (*kernel)(Pointers...), void** given) {
  call(kernel, given, std::index_sequence_for<Pointers...>{});
}

static void run_thread() { entry(arguments); }

// False if only some of its threads reach a barrier.
static bool run_block(unsigned threads) {
  for (bool is_first_round = true;; is_first_round = false) {
    waiting = 0;
    for (unsigned turn = 0; turn < threads; ++turn) {
      ucontext_t& context = contexts[threadIdx.x = is_backwards ? threads - 1 - turn : turn];
      // If the first thread has met no barrier, none may.
      if (!(is_coroutine = !is_first_round || turn == 0 || waiting)) {
        run_thread();
        if (waiting) return false;
        continue;
      }
      if (is_first_round) {
        getcontext(&context);
        context.uc_stack = {stacks[threadIdx.x], 0, kStackBytes}, context.uc_link = &scheduler;
        makecontext(&context, run_thread, 0);
      }
      swapcontext(&scheduler, &context);
    }
    if (waiting != threads) return waiting == 0;
  }
}

}  // namespace host

inline void __syncthreads() {
  ++host::waiting;
  if (host::is_coroutine) swapcontext(&host::contexts[threadIdx.x], &host::scheduler);
}

// Each thread of the block offers a value, and gets those of its warp. Two sets take turns, so that
// one barrier is enough.
template <class T>
const T* exchange(const T& value) {
  static T values[2][host::kMaxThreads];
  static bool turns[host::kMaxThreads];
  T* const all = values[turns[threadIdx.x] ^= true];
  all[threadIdx.x] = value;
  __syncthreads();
  return all + threadIdx.x / 32 * 32;
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  return exchange(value)[threadIdx.x % 32 ^ mask];
}

// Nothing is rounded, so that a test can be as strict as for any other kernel.
inline float to_tf32(float x) { return x; }

// PTX's mma.m16n8k8, by the manual's layout of its fragments.
inline void mma(float (&c)[4], const float (&a)[4], float b0, float b1) {
  const auto* lanes = exchange(std::array{a[0], a[1], a[2], a[3], b0, b1});
  const int group = threadIdx.x % 32 / 4, place = threadIdx.x % 4;
  for (int index = 0; index < 32; ++index) {
    const int k = index % 8, half = index / 16, column = place * 2 + index / 8 % 2;
    c[index / 8] +=
        lanes[group * 4 + k % 4][k / 4 * 2 + half] * lanes[column * 4 + k % 4][4 + k / 4];
  }
}

extern "C" int launch(host::Entry kernel, unsigned blocks, unsigned, unsigned, unsigned threads,
                      unsigned, unsigned, unsigned, void*, void** arguments, void**) {
  host::entry = kernel, host::arguments = arguments, host::is_backwards ^= true;
  for (unsigned turn = 0; turn < blocks; ++turn) {
    blockIdx.x = host::is_backwards ? blocks - 1 - turn : turn;
    if (!host::run_block(threads)) return host::kDivergentBarrier;
  }
  return 0;
}
