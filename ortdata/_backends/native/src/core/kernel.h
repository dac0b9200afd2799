// What a kernel is. Its factory reads and checks the arguments once for each set of lengths, and
// gives the function that runs on every step.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "core/view.h"

namespace ortdata {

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
  virtual void parallel(void (*task)(void*, std::size_t), int tasks, void* argument) = 0;

 protected:
  ~Host() = default;
};

// A task's share of `count` items. It depends on nothing else, so runs repeat to the bit.
struct Share {
  int task;
  Int first, last;
};

// Memory for each task of one kernel, which lasts for one call.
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
  T* data(const Workspace& workspace, int task) const {
    return reinterpret_cast<T*>(buffers[workspace.buffer] + task * workspace.bytes);
  }

  // Calls `work(share)` for each task, on the session's threads. It must not throw.
  template <class Work>
  void parallel(int tasks, Int count, Work work) const {
    struct Job {
      Work& work;
      Int count, tasks;
    } job{work, count, tasks};
    // Not inlined, or each kernel would be compiled twice.
    const auto task = [](void* argument, std::size_t index) __attribute__((noinline)) {
      const Job& job = *static_cast<Job*>(argument);
      const Int at = index;
      job.work(job.tasks == 1
                   ? Share{0, 0, job.count}
                   : Share{int(at), job.count * at / job.tasks, job.count * (at + 1) / job.tasks});
    };
    tasks == 1 ? task(&job, 0) : host.parallel(task, tasks, &job);
  }
};

// The arguments of one instruction. Every view that it gives lies inside its buffer.
class Arguments {
 public:
  virtual Int integer() = 0;
  virtual std::string_view word() = 0;
  virtual View optional_view() = 0;
  virtual Workspace workspace(int tasks, Int bytes_each) = 0;
  // How many tasks to cut `count` items into. `work` is about their processor cycles in all.
  virtual int tasks(Int count, double work) const = 0;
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
