// All that differs by operating system, and what the processor says of itself.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(_WIN32)
#define ORTDATA_EXPORT extern "C" __declspec(dllexport)
#else
#define ORTDATA_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace ortdata {

// Zeroed pages, which cost nothing until they are touched. Null if there is no memory.
void* map_memory(std::size_t bytes);
void unmap_memory(void* memory, std::size_t bytes);

// Calls `handler` in each forked child, which has none of its parent's other threads.
void after_fork(void (*handler)());

// A feature counts only if the system also saves its registers. All are false on Arm.
struct Processor {
  bool is_amd = false;
  bool avx2 = false;    // With FMA.
  bool avx512 = false;  // F, DQ, BW and VL.
  bool avx512_bfloat16 = false;
};

const Processor& processor();

// Tells the core that this thread is waiting in a loop.
inline void spin_pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // `yield` does nothing on most cores.
#endif
}

// While it lives, this thread takes denormal numbers as zero, both operands and results.
class FlushDenormals {
 public:
  FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;
  ~FlushDenormals();

 private:
  std::uint64_t saved_;
};

}  // namespace ortdata
