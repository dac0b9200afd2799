// What a kernel is. Its factory reads and checks the arguments once for each set of lengths, and
// gives the function that runs on every step.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "core/view.h"

namespace ortdata {

constexpr int kMaxThreads = 256;

// Tasks that may run in any order, on any of the first `threads` threads.
struct Job {
  void (*run)(void* argument, int thread, int task);
  void* argument;
  int threads, tasks;
};

// Whoever runs a region: ONNX Runtime, or a test.
struct Host {
  struct Tensor {
    void* data;
    Type type;
    int rank;
    Int shape[kMaxRank];
  };

  virtual Tensor input(int index) = 0;
  virtual void* output(int index, const Int* shape, int rank) = 0;
  virtual void parallel(const Job& job) = 0;

 protected:
  ~Host() = default;
};

// A kernel cuts its work into tiles by shape alone, and this says how threads share them. The bits
// that a tile computes must depend neither on its thread nor on the tiles that run with it.
struct Schedule {
  Int tiles = 0;
  // A task is a run of adjacent tiles. One thread takes all the tiles as one task.
  int threads = 1, tasks = 1;
};

// The tiles of one task, and the thread that has claimed it.
struct Tiles {
  int thread;
  Int first, last;
};

struct Range {
  Int first, last;
};

// One of `parts` nearly equal parts of `count` items.
inline Range part_of(Int count, Int parts, Int index) {
  if (parts == 1) return {0, count};
  return {count * index / parts, count * (index + 1) / parts};
}

// Memory that lasts for one call of a kernel: scratch for each thread, or a sum for each tile.
struct Workspace {
  int buffer;
  Int bytes;
};

struct Context {
  Host& host;
  char* const* buffers;
  // Set by an update that was refused. No further step runs.
  bool is_halted = false;

  char* bytes(const View& view) const {
    return buffers[view.buffer] + view.offset * size_of(view.type);
  }

  template <class T>
  T* data(const View& view) const {
    return view ? reinterpret_cast<T*>(buffers[view.buffer]) + view.offset : nullptr;
  }

  template <class T>
  T* data(const Workspace& workspace, Int index) const {
    return reinterpret_cast<T*>(buffers[workspace.buffer] + index * workspace.bytes);
  }

  // Calls `work(Tiles)` until all the tiles are done, maybe several times on one thread. It must
  // not throw, nor call `parallel`.
  template <class Work>
  void parallel(const Schedule& schedule, Work work) const {
    struct Call {
      Work& work;
      Int tiles, tasks;
    } call{work, schedule.tiles, schedule.tasks};
    // Not inlined, or each kernel would be compiled twice.
    const auto run = [](void* argument, int thread, int task) __attribute__((noinline)) {
      const Call& call = *static_cast<Call*>(argument);
      const Range range = part_of(call.tiles, call.tasks, task);
      call.work(Tiles{thread, range.first, range.last});
    };
    if (schedule.threads == 1) return run(&call, 0, 0);
    host.parallel({run, &call, schedule.threads, schedule.tasks});
  }
};

// The arguments of one instruction. Every view that it gives lies inside its buffer.
class Arguments {
 public:
  virtual Int integer() = 0;
  virtual std::string_view word() = 0;
  virtual View optional_view() = 0;
  virtual Workspace workspace(Int count, Int bytes_each) = 0;
  // `work` is about the processor cycles of all the tiles. Small work stays on few threads.
  virtual Schedule schedule(Int tiles, double work) const = 0;
  // How many tiles to cut `count` items into, where each tile costs `overhead` cycles more, even on
  // one thread, as a partial sum does. It depends on the shape alone, and keeps that cost near 3%.
  virtual Int parts(Int count, double work, double overhead) const = 0;
  // The type of the view that comes next.
  virtual Type next_type() const = 0;

  double real();
  View view();
  View view(Type type);
  View dense(Type type);
  View dense(Type type, std::initializer_list<Int> shape);

 protected:
  ~Arguments() = default;
};

class Kernel {
 public:
  template <class Run>
  Kernel(Run run) : body_(new Holder<Run>(std::move(run))) {}
  void operator()(Context& context) const { body_->run(context); }

 private:
  struct Body {
    virtual ~Body() = default;
    virtual void run(Context& context) = 0;
  };
  template <class Run>
  struct Holder final : Body {
    explicit Holder(Run&& given) : function(std::move(given)) {}
    void run(Context& context) override { function(context); }
    Run function;
  };
  std::unique_ptr<Body> body_;
};

using Factory = Kernel (*)(Arguments&);

// Makes a factory known by an instruction's name, as the library loads.
struct Registration {
  Registration(const char* name, Factory factory);
  static Factory find(std::string_view name);

  const char* name;
  Factory factory;
  const Registration* earlier;
};

#define ORTDATA_KERNEL(name) const Registration name##_registration(#name, name)

// For a factory that is a template, of float or double by its first view.
#define ORTDATA_FLOAT_KERNEL(name)                                          \
  const Registration name##_registration(#name, [](Arguments& arguments) {  \
    return arguments.next_type() == Type::kDouble ? name<double>(arguments) \
                                                  : name<float>(arguments); \
  })

}  // namespace ortdata
