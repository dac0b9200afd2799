// Runs regions with no ONNX Runtime, so that they run under sanitizers and on an emulator.
// Each request on stdin gets an answer on stdout. `engines.py` is the other end.
#include <cstdio>
#include <cstdlib>
#include <map>

#include "core/pool.h"
#include "core/region.h"

namespace {

using ortdata::Host;
using ortdata::Int;
// Exactly as long as its tensor, so that a sanitizer sees any access past it.
using Bytes = std::vector<char>;

void read(void* to, Int size) {
  if (size && std::fread(to, size, 1, stdin) != 1) std::exit(0);
}

Int read_number() {
  Int number;
  read(&number, sizeof number);
  return number;
}

Bytes read_bytes() {
  Bytes bytes(read_number());
  read(bytes.data(), bytes.size());
  return bytes;
}

void write(const void* data, Int size) {
  std::fwrite(&size, sizeof size, 1, stdout);
  if (size) std::fwrite(data, size, 1, stdout);
}

struct Request final : Host {
  struct Output {
    std::vector<Int> shape;
    Bytes bytes;
  };

  Request() {
    for (Int count = read_number(); count > 0; --count) {
      Tensor& tensor = tensors.emplace_back();
      tensor.type = ortdata::Type(read_number()), tensor.rank = read_number();
      read(tensor.shape, tensor.rank * sizeof(Int));
      tensor.data = inputs.emplace_back(read_bytes()).data();
    }
    for (Int count = read_number(); count > 0; --count) item_sizes.push_back(read_number());
  }

  Tensor input(int index) override { return tensors.at(index); }

  void* output(int index, const Int* shape, int rank) override {
    Int size = item_sizes.at(index);
    for (int axis = 0; axis < rank; ++axis) size *= shape[axis];
    return (outputs[index] = {{shape, shape + rank}, Bytes(size, char(0xFF))}).bytes.data();
  }

  void parallel(const ortdata::Job& job) override {
#if defined(__SANITIZE_THREAD__)
    ortdata::Workers().run(job, false);
#else
    // Backwards, as no result may depend on the order of the tasks.
    for (int task = job.tasks; task-- > 0;) job.run(job.argument, task % job.threads, task);
#endif
  }

  std::vector<Tensor> tensors;
  std::vector<Bytes> inputs;
  std::vector<Int> item_sizes;
  std::map<int, Output> outputs;
};

}  // namespace

int main() {
  for (;; std::fflush(stdout)) {
    const Bytes program = read_bytes();
    Request request;
    try {
      ortdata::Region({program.begin(), program.end()}).run(request);
    } catch (const ortdata::Error& error) {
      write(error.message.data(), error.message.size());
      continue;
    }
    write(nullptr, 0);
    for (const auto& [index, output] : request.outputs) {
      write(output.shape.data(), output.shape.size() * sizeof(Int));
      write(output.bytes.data(), output.bytes.size());
    }
    for (const Bytes& input : request.inputs) write(input.data(), input.size());
  }
}
