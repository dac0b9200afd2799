// One launch of a CUDA kernel that Python has compiled and loaded.
#pragma once

#include "core/kernel.h"

namespace ortdata {

// The driver's cuLaunchKernel, which is given by address so that the library links to no CUDA.
using Launcher = int (*)(void* kernel, unsigned blocks, unsigned, unsigned, unsigned threads,
                         unsigned, unsigned, unsigned shared_bytes, void* stream, void** arguments,
                         void** extra);

struct LoadedKernel {
  Launcher launcher;
  void* handle;
};

// It stays known by this name until the process ends.
void add_kernel(const char* name, LoadedKernel kernel);

class Launch {
 public:
  // The kernel's name, its blocks and threads, the inputs' types and sizes, the outputs' shapes.
  explicit Launch(const std::string& program);
  // The kernel's arguments are the addresses of the inputs, and then of the outputs.
  void run(Host& host, void* stream) const;

 private:
  struct Input {
    int type;
    // Negative for a table of any length.
    Int size;
  };

  LoadedKernel kernel_;
  unsigned blocks_ = 0, threads_ = 0;
  std::vector<Input> inputs_;
  std::vector<std::vector<Int>> shapes_;
};

}  // namespace ortdata
