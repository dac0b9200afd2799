// The library's entry points: the custom operators `Region`, and `Launch` for CUDA.
//
// The runtime's wheel has no header. Its API is a table of functions that only grows, so the few
// that are needed are declared by their places, and one build serves every version.
#include <atomic>
#include <exception>

#include "core/launch.h"
#include "core/pool.h"
#include "core/region.h"
#include "core/trace.h"

namespace ortdata {
namespace {

using Status = void*;
using Api = void (*const*)();

constexpr std::uint32_t kApiVersion = 17, kOperatorVersion = 16;
constexpr int kInvalidArgument = 2, kVariadic = 2, kAnyType = 0;

enum Function {
  kCreateStatus = 0,
  kCreateCustomOpDomain = 26,
  kCustomOpDomainAdd = 27,
  kAddCustomOpDomain = 28,
  kGetTensorMutableData = 51,
  kGetTensorElementType = 60,
  kGetDimensionsCount = 61,
  kGetDimensions = 62,
  kGetTensorTypeAndShape = 65,
  kKernelInfoGetAttributeString = 87,
  kKernelContextGetInput = 90,
  kKernelContextGetOutput = 91,
  kReleaseTensorTypeAndShapeInfo = 99,
  kKernelContextGetGpuComputeStream = 193,
};

std::atomic<Api> api;

template <class Result, class... Parameters>
Result invoke(Function function, Parameters... arguments) {
  return reinterpret_cast<Result (*)(Parameters...)>(api.load()[function])(arguments...);
}

struct Failure {
  Status status;
};

template <class... Parameters>
void call(Function function, Parameters... arguments) {
  if (Status status = invoke<Status>(function, arguments...)) throw Failure{status};
}

// No exception may reach the runtime.
template <class Action>
Status guarded(Action action) {
  try {
    action();
    return nullptr;
  } catch (const Failure& failure) {
    return failure.status;
  } catch (const Error& error) {
    return invoke<Status>(kCreateStatus, kInvalidArgument, error.message.c_str());
  } catch (const std::exception& error) {
    return invoke<Status>(kCreateStatus, kInvalidArgument, error.what());
  }
}

struct Runtime final : Host {
  explicit Runtime(void* context) : context(context) {}

  Tensor input(int index) override {
    void *value = nullptr, *info = nullptr;
    call(kKernelContextGetInput, context, std::size_t(index), &value);
    require(value, "an input that it is not given");
    Tensor tensor{};
    std::size_t rank = 0;
    call(kGetTensorMutableData, value, &tensor.data);
    call(kGetTensorTypeAndShape, value, &info);
    call(kGetTensorElementType, info, &tensor.type);
    call(kGetDimensionsCount, info, &rank);
    if (rank <= kMaxRank) call(kGetDimensions, info, +tensor.shape, rank);
    invoke<void>(kReleaseTensorTypeAndShapeInfo, info);
    require(rank <= kMaxRank, "fewer axes");
    tensor.rank = rank;
    return tensor;
  }

  void* output(int index, const Int* shape, int rank) override {
    void *value = nullptr, *data = nullptr;
    call(kKernelContextGetOutput, context, std::size_t(index), shape, std::size_t(rank), &value);
    require(value, "an output that it is not given");
    call(kGetTensorMutableData, value, &data);
    return data;
  }

  void parallel(const Job& job) override {
    tracing() == Tracing::kTasks ? run_traced(job) : workers.run(job);
  }

  void* context;
  Workers workers;
};

template <class Node>
Status create(const void*, const void*, const void* info, void** kernel) {
  return guarded([&] {
    std::size_t size = 0;
    call(kKernelInfoGetAttributeString, info, "program", static_cast<char*>(nullptr), &size);
    std::string program(size, ' ');
    call(kKernelInfoGetAttributeString, info, "program", program.data(), &size);
    program.pop_back();  // The terminator.
    *kernel = new Node(std::move(program));
  });
}

void run(Region& region, Runtime& runtime) { region.run(runtime); }

void run(Launch& launch, Runtime& runtime) {
  void* stream = nullptr;
  call(kKernelContextGetGpuComputeStream, runtime.context, &stream);
  launch.run(runtime, stream);
}

template <class Node>
Status compute(void* kernel, void* context) {
  Runtime runtime(context);
  return guarded([&] { run(*static_cast<Node*>(kernel), runtime); });
}

// OrtCustomOp, as far as version 16 reads it.
template <class Node, const char* kName, const char* kProvider>
struct Operator {
  std::uint32_t version = kOperatorVersion;
  void* create_kernel_v1 = nullptr;
  const char* (*name)(const void*) = [](const void*) { return kName; };
  const char* (*provider)(const void*) = [](const void*) { return kProvider; };
  int (*input_type)(const void*, std::size_t) = [](const void*, std::size_t) { return kAnyType; };
  std::size_t (*input_count)(const void*) = [](const void*) { return std::size_t(1); };
  int (*output_type)(const void*, std::size_t) = input_type;
  std::size_t (*output_count)(const void*) = input_count;
  void* compute_v1 = nullptr;
  void (*destroy)(void*) = [](void* kernel) { delete static_cast<Node*>(kernel); };
  int (*input_kind)(const void*, std::size_t) = [](const void*, std::size_t) { return kVariadic; };
  int (*output_kind)(const void*, std::size_t) = input_kind;
  int (*input_memory)(const void*, std::size_t) = [](const void*, std::size_t) { return 0; };
  int (*fewest_inputs)(const void*) = [](const void*) { return 1; };
  int (*inputs_have_one_type)(const void*) = [](const void*) { return 0; };
  int (*fewest_outputs)(const void*) = fewest_inputs;
  int (*outputs_have_one_type)(const void*) = inputs_have_one_type;
  Status (*create_kernel)(const void*, const void*, const void*, void**) = create<Node>;
  Status (*compute_kernel)(void*, void*) = compute<Node>;
  void* of_later_versions[8] = {};
};

struct ApiBase {
  Api (*get_api)(std::uint32_t version);
};

constexpr char kRegion[] = "Region", kLaunch[] = "Launch", kSimulatedLaunch[] = "SimulatedLaunch";
constexpr char kCpu[] = "CPUExecutionProvider", kCuda[] = "CUDAExecutionProvider";

void* new_domain() {
  static const Operator<Region, kRegion, kCpu> region;
  static const Operator<Launch, kLaunch, kCuda> launch;
  // For the simulated device, on which tests run the CUDA kernels' source.
  static const Operator<Launch, kSimulatedLaunch, kCpu> simulated_launch;
  void* domain = nullptr;
  call(kCreateCustomOpDomain, "ortdata", &domain);
  call(kCustomOpDomainAdd, domain, &region);
  call(kCustomOpDomainAdd, domain, &launch);
  call(kCustomOpDomainAdd, domain, &simulated_launch);
  return domain;
}

}  // namespace

ORTDATA_EXPORT Status RegisterCustomOps(void* options, const ApiBase* base) {
  api = base->get_api(kApiVersion);
  return guarded([&] {
    static void* const domain = new_domain();
    call(kAddCustomOpDomain, options, domain);
  });
}

// Whether this processor runs the build of that name. Ask the baseline's build.
ORTDATA_EXPORT int ortdata_runs(const char* build) {
  const std::string_view name = build;
  return name == "avx512" ? processor().avx512
         : name == "avx2" ? processor().avx2
                          : name == "baseline";
}

ORTDATA_EXPORT void ortdata_add_kernel(const char* name, Launcher launcher, void* handle) {
  add_kernel(name, {launcher, handle});
}

ORTDATA_EXPORT int ortdata_has_bfloat16() { return has_bfloat16(); }

}  // namespace ortdata
