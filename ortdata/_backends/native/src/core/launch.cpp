#include "core/launch.h"

#include <map>
#include <mutex>
#include <sstream>

namespace ortdata {
namespace {

std::mutex mutex;
std::map<std::string, LoadedKernel> kernels;

LoadedKernel find_kernel(const std::string& name) {
  const std::lock_guard lock(mutex);
  const auto found = kernels.find(name);
  if (found == kernels.end()) fail("no CUDA kernel %.80s is loaded", name.c_str());
  return found->second;
}

}  // namespace

void add_kernel(const char* name, LoadedKernel kernel) {
  const std::lock_guard lock(mutex);
  kernels[name] = kernel;
}

Launch::Launch(const std::string& program) {
  std::istringstream words(program);
  const auto count = [&] {
    std::uint16_t number = 0;
    words >> number;
    return number;
  };
  std::string name;
  words >> name >> blocks_ >> threads_;
  kernel_ = find_kernel(name);
  inputs_.resize(count());
  for (Input& input : inputs_) words >> input.type >> input.size;
  shapes_.resize(count());
  for (auto& shape : shapes_) {
    shape.resize(count());
    for (Int& length : shape) words >> length;
  }
  require(!words.fail(), "a whole description of its launch");
}

void Launch::run(Host& host, void* stream) const {
  std::vector<void*> addresses, arguments;
  for (const Input& wanted : inputs_) {
    const Host::Tensor given = host.input(addresses.size());
    Int size = 1;
    for (int axis = 0; axis < given.rank; ++axis) size *= given.shape[axis];
    require(int(given.type) == wanted.type && (wanted.size < 0 || size == wanted.size),
            "inputs of the types and sizes that it was compiled for");
    addresses.push_back(given.data);
  }
  for (const auto& shape : shapes_) {
    addresses.push_back(host.output(addresses.size() - inputs_.size(), shape.data(), shape.size()));
  }
  for (void*& address : addresses) arguments.push_back(&address);
  if (const int error = kernel_.launcher(kernel_.handle, blocks_, 1, 1, threads_, 1, 1, 0, stream,
                                         arguments.data(), nullptr)) {
    fail("CUDA failure %d: a kernel was not launched", error);
  }
}

}  // namespace ortdata
