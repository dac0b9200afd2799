// A GPU's libraries, as far as onnxruntime-gpu needs them to place nodes, allocate and capture.
//
// Memory and copies work, and no kernel runs. What CUDA forbids fails here too, and is counted.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <thread>

// What the tests read, in the order of `Counters` in __init__.py.
struct Counters {
  std::atomic<long> device_bytes, uploaded_bytes, downloaded_bytes, launches, own_launches;
  std::atomic<long> captures, replays, graphs, faults;
  // For a stream, or for the whole device.
  std::atomic<long> waits;
  // While a test sets this, a capture stays open.
  std::atomic<long> holds_capture, is_capturing;
} ortdata_counters;

namespace {

constexpr std::size_t kMemory = std::size_t(1) << 34;
// A device's address has a bit that no host's has, so the host crashes if it reads there.
constexpr std::uintptr_t kDeviceBit = std::uintptr_t(1) << 54;

Counters& count = ortdata_counters;
std::recursive_mutex mutex;
using Lock = std::lock_guard<std::recursive_mutex>;
// Sizes by address. They are never destroyed, as the runtime frees its memory very late.
auto& allocated = *new std::map<const char*, std::size_t>;
auto& pinned = *new std::map<const char*, std::size_t>;

struct {
  std::atomic<cudaStream_t> stream;
  std::thread::id thread;
  bool is_spoiled;
} capture;

struct Configuration {
  dim3 grid, block;
  std::size_t shared;
  void* stream;
};
thread_local Configuration configuration;
thread_local int current_device;
// The GPU of each stream, and the streams whose replays this thread has not waited for.
auto& stream_devices = *new std::map<cudaStream_t, int>;
thread_local std::set<cudaStream_t> replaying;

bool is_on_device(const void* address) { return std::uintptr_t(address) & kDeviceBit; }

char* behind(const void* address) { return (char*)(std::uintptr_t(address) & ~kDeviceBit); }

bool holds(const std::map<const char*, std::size_t>& blocks, const void* address,
           std::size_t size) {
  Lock lock(mutex);
  auto after = blocks.upper_bound(behind(address));
  if (after == blocks.begin()) return false;
  const auto [start, length] = *--after;
  return behind(address) + size <= start + length;
}

cudaError_t fault(const char* what, cudaError_t error = cudaErrorInvalidValue) {
  ++count.faults;
  std::fprintf(stderr, "CUDA stand-in: %s\n", what);
  return error;
}

// Global capture mode forbids these calls in every thread.
cudaError_t outside_capture(const char* call) {
  if (!capture.stream) return cudaSuccess;
  capture.is_spoiled = true;
  return fault(call, cudaErrorStreamCaptureUnsupported);
}

bool is_captured(const void* stream) { return stream && stream == capture.stream; }

cudaError_t allocate(std::map<const char*, std::size_t>& blocks, void** address, std::size_t size) {
  if (cudaError_t error = outside_capture("an allocation during a capture")) return error;
  *address = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  Lock lock(mutex);
  blocks[behind(*address)] = size;
  return cudaSuccess;
}

cudaError_t release(std::map<const char*, std::size_t>& blocks, void* address) {
  if (cudaError_t error = outside_capture("a release during a capture")) return error;
  Lock lock(mutex);
  if (auto block = blocks.extract(behind(address))) {
    munmap(behind(address), block.mapped() + 1);
    count.device_bytes -= is_on_device(address) ? block.mapped() : 0;
  }
  return cudaSuccess;
}

cudaError_t copy(void* to, const void* from, std::size_t size) {
  for (const void* address : {(const void*)to, from}) {
    if (is_on_device(address) && !holds(allocated, address, size)) {
      return fault("a copy outside the device's memory");
    }
  }
  if (is_on_device(to) != is_on_device(from)) {
    (is_on_device(to) ? count.uploaded_bytes : count.downloaded_bytes) += size;
  }
  std::memmove(behind(to), behind(from), size);
  return cudaSuccess;
}

cudaError_t launch(dim3 grid, dim3 block, const void* stream) {
  ++count.launches;
  const long threads = long(block.x) * block.y * block.z;
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || !threads || threads > 1024) {
    return fault("a launch of an impossible size");
  }
  if (capture.stream && capture.thread == std::this_thread::get_id() && !is_captured(stream)) {
    return fault("a launch that the capture misses");
  }
  return cudaSuccess;
}

template <class Handle>
cudaError_t fresh(Handle* handle) {
  static std::atomic<std::uintptr_t> last{64};
  *handle = Handle(last += 64);
  return cudaSuccess;
}

}  // namespace

extern "C" {

// Memory.

cudaError_t cudaMalloc(void** address, size_t size) {
  if (count.device_bytes + size > kMemory) return cudaErrorMemoryAllocation;
  if (cudaError_t error = allocate(allocated, address, size)) return error;
  *address = (void*)(std::uintptr_t(*address) | kDeviceBit);
  count.device_bytes += size;
  return cudaSuccess;
}
cudaError_t cudaFree(void* address) { return release(allocated, address); }
cudaError_t cudaMallocHost(void** address, size_t size) { return allocate(pinned, address, size); }
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  return cudaMallocHost(address, size);
}
cudaError_t cudaFreeHost(void* address) { return release(pinned, address); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = kMemory, *free = kMemory - count.device_bytes;
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  if (cudaError_t error = outside_capture("a blocking copy during a capture")) return error;
  if (!replaying.empty()) return replaying.clear(), fault("a copy while a replay is under way");
  return copy(to, from, size);
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (is_captured(stream) && !is_on_device(to)) return fault("a captured copy to the host");
  if (is_captured(stream) && !is_on_device(from) && !holds(pinned, from, size)) {
    return fault("a captured copy from pageable memory");
  }
  return copy(to, from, size);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t) {
  std::memset(behind(to), value, size);
  return cudaSuccess;
}
cudaError_t cudaMemset(void* to, int value, size_t size) {
  if (cudaError_t error = outside_capture("a blocking fill during a capture")) return error;
  return cudaMemsetAsync(to, value, size, nullptr);
}

// Streams and graphs.

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  Lock lock(mutex);
  fresh(stream), stream_devices[*stream] = current_device;
  return cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return fresh(event); }
cudaError_t cudaDeviceSynchronize() {
  Lock lock(mutex);
  for (const auto& [stream, device] : stream_devices) {
    if (device == current_device) replaying.erase(stream);
  }
  ++count.waits;
  return outside_capture("a wait for all during a capture");
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  replaying.erase(stream);
  ++count.waits;
  return is_captured(stream) ? outside_capture("a wait for a captured stream") : cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  if (cudaError_t error = outside_capture("two captures at once")) return error;
  capture.thread = std::this_thread::get_id(), capture.is_spoiled = false;
  capture.stream = stream, count.is_capturing = true;
  while (count.holds_capture) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  capture.stream = nullptr, count.is_capturing = false;
  if (capture.is_spoiled) return cudaErrorStreamCaptureInvalidated;
  ++count.captures;
  return fresh(graph);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_captured(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* graph, cudaGraph_t, unsigned long long) {
  ++count.graphs;
  return fresh(graph);
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) {
  --count.graphs;
  return outside_capture("a graph's end during a capture");
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t stream) {
  replaying.insert(stream);
  ++count.replays;
  return cudaSuccess;
}

// Kernels.

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  configuration = {grid, block, shared, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = configuration.grid, *block = configuration.block;
  *shared = configuration.shared, *stream = configuration.stream;
  return cudaSuccess;
}
cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t,
                             cudaStream_t stream) {
  return launch(grid, block, stream);
}
cudaError_t __cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t, void* stream) {
  return launch(grid, block, stream);
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024, attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = 1;
  return cudaSuccess;
}

// The driver's calls for ortdata's own kernels. A library's handle is its image.

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  if (outside_capture("loading kernels during a capture")) return CUDA_ERROR_NOT_PERMITTED;
  return std::memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUresult(fresh(library));
}
CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary, const char*) {
  return CUresult(fresh(kernel));
}
CUresult cuLaunchKernel(CUfunction, unsigned x, unsigned y, unsigned z, unsigned width,
                        unsigned height, unsigned depth, unsigned, CUstream stream,
                        void** parameters, void**) {
  ++count.own_launches;
  if (!is_on_device(*(void**)parameters[0])) return CUresult(fault("a kernel on the host's data"));
  return CUresult(launch({x, y, z}, {width, height, depth}, stream));
}

// Two devices of compute capability 9.0.

cudaError_t cudaGetDeviceCount(int* devices) { return *devices = 2, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = current_device, cudaSuccess; }
cudaError_t cudaSetDevice(int device) {
  return device < 2 ? (current_device = device, cudaSuccess) : cudaErrorInvalidDevice;
}
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  *device = {};
  device->major = 9, device->totalGlobalMem = kMemory, device->multiProcessorCount = 100;
  device->warpSize = 32, device->maxThreadsPerMultiProcessor = 2048;
  device->maxThreadsPerBlock = device->maxThreadsDim[0] = device->maxThreadsDim[1] = 1024;
  device->maxGridSize[0] = INT32_MAX, device->maxGridSize[1] = device->maxGridSize[2] = 65535;
  device->sharedMemPerBlock = device->sharedMemPerBlockOptin = 48 << 10;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  static const std::map<int, int> known = {{cudaDevAttrComputeCapabilityMajor, 9},
                                           {cudaDevAttrComputeCapabilityMinor, 0},
                                           {cudaDevAttrWarpSize, 32},
                                           {cudaDevAttrMaxGridDimX, INT32_MAX}};
  *value = known.count(attribute) ? known.at(attribute) : 1024;
  return cudaSuccess;
}
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }
// A context is its device's number, plus one.
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = CUcontext(std::intptr_t(device) + 1), CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext context) {
  return CUresult(cudaSetDevice(std::intptr_t(context) - 1));
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device));
}
const char* cudaGetErrorName(cudaError_t) { return "an error"; }
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "refused by the stand-in";
}

// cuBLAS and cuDNN plan everything, and compute nothing.

int cublasCreate_v2(void** handle) { return fresh(handle); }
int cudnnCreate(void** handle) { return fresh(handle); }
size_t cudnnGetVersion() { return 91200; }
const char* cudnnGetErrorString(int) { return "refused by the stand-in"; }
void cudnnGetLastErrorString(char* message, size_t) { *message = 0; }
int cudnnGetReductionIndicesSize(void*, void*, void*, void*, size_t* size) { return *size = 0; }
int cudnnGetReductionWorkspaceSize(void*, void*, void*, void*, size_t* size) { return *size = 0; }
int cudnnGetRNNTempSpaceSizes(void*, void*, int, void*, size_t* work, size_t* reserve) {
  return *work = *reserve = 0;
}
int cudnnDropoutGetStatesSize(void*, size_t* size) { return *size = 0; }
int cudnnGetTensorNdDescriptor(void*, int, int* type, int* rank, int*, int*) {
  return *type = *rank = 0;
}
int cudnnBackendCreateDescriptor(int, void** descriptor) { return fresh(descriptor); }
// There is one engine. It has no notes and no knobs, and needs no memory.
int cudnnBackendGetAttribute(void*, int name, int type, std::int64_t wanted, std::int64_t* found,
                             void* values) {
  constexpr int kInt64 = 3, kNumericalNote = 11, kBehaviorNote = 19, kInt32 = 23;
  constexpr int kKnobChoices = 302, kKnobInfo = 1302;
  const bool is_note = type == kNumericalNote || type == kBehaviorNote;
  if (found) *found = !is_note && name != kKnobChoices && name != kKnobInfo;
  if (type == kInt64 && wanted && values) *(std::int64_t*)values = 0;
  if (type == kInt32 && wanted && values) *(std::int32_t*)values = 0;
  return 0;
}

}  // extern "C"
