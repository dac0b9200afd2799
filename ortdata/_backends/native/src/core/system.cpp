#include "core/system.h"

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <pthread.h>
#include <sys/mman.h>
#endif
#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace ortdata {

#if defined(_WIN32)

void* map_memory(std::size_t bytes) {
  return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void unmap_memory(void* memory, std::size_t) { VirtualFree(memory, 0, MEM_RELEASE); }

void after_fork(void (*)()) {}

#else

void* map_memory(std::size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
#if defined(MADV_HUGEPAGE)
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return memory;
}

void unmap_memory(void* memory, std::size_t bytes) { munmap(memory, bytes); }

void after_fork(void (*handler)()) { pthread_atfork(nullptr, nullptr, handler); }

#endif

namespace {

#if defined(__x86_64__)

// MXCSR's flush-to-zero for results, and denormals-are-zero for operands.
constexpr std::uint64_t kFlush = 0x8000 | 0x0040;
std::uint64_t float_mode() { return __builtin_ia32_stmxcsr(); }
void set_float_mode(std::uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }

struct Leaf {
  Leaf(unsigned leaf, unsigned subleaf = 0) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
  unsigned a = 0, b = 0, c = 0, d = 0;
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Not __builtin_cpu_supports, which always says no in a library that zig has linked.
Processor detected() {
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xE0, kBfloat16 = 1 << 5;
  Processor found;
  found.is_amd = Leaf(0).b == signature_AMD_ebx;
  if (!has_all(Leaf(1).c, bit_OSXSAVE | bit_AVX | bit_FMA)) return found;
  unsigned saved_state;
  asm volatile("xgetbv" : "=a"(saved_state) : "c"(0) : "edx");
#if defined(__APPLE__)
  saved_state |= kZmmState;  // macOS starts to save these at their first use.
#endif
  const Leaf features(7);
  found.avx2 = has_all(saved_state, kYmmState) && has_all(features.b, bit_AVX2);
  found.avx512 = found.avx2 && has_all(saved_state, kZmmState) &&
                 has_all(features.b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
  found.avx512_bfloat16 = found.avx512 && features.a >= 1 && has_all(Leaf(7, 1).a, kBfloat16);
  return found;
}

#elif defined(__aarch64__)

// FPCR's flush-to-zero, which covers operands too.
constexpr std::uint64_t kFlush = 1 << 24;

std::uint64_t float_mode() {
  std::uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}

void set_float_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
Processor detected() { return {}; }

#else

constexpr std::uint64_t kFlush = 0;
std::uint64_t float_mode() { return 0; }
void set_float_mode(std::uint64_t) {}
Processor detected() { return {}; }

#endif

}  // namespace

const Processor& processor() {
  static const Processor found = detected();
  return found;
}

FlushDenormals::FlushDenormals() : saved_(float_mode()) {
  if (~saved_ & kFlush) set_float_mode(saved_ | kFlush);
}

FlushDenormals::~FlushDenormals() {
  if (~saved_ & kFlush) set_float_mode(saved_);
}

}  // namespace ortdata
