// Enough of CUDA for the generated kernels to compile and run on the host.
//
// A block's threads are coroutines, which take turns between barriers. Every other launch runs its
// blocks and threads backwards, so a missing barrier or an overlap changes the result.
#include <math.h>
#include <ucontext.h>

#include <utility>

#define __global__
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

extern "C" int launch(host::Entry kernel, unsigned blocks, unsigned, unsigned, unsigned threads,
                      unsigned, unsigned, unsigned, void*, void** arguments, void**) {
  host::entry = kernel, host::arguments = arguments, host::is_backwards ^= true;
  for (unsigned turn = 0; turn < blocks; ++turn) {
    blockIdx.x = host::is_backwards ? blocks - 1 - turn : turn;
    if (!host::run_block(threads)) return host::kDivergentBarrier;
  }
  return 0;
}
