// `Region` for replay.cpp, run by a built library. This plays ONNX Runtime's part, as far as
// onnxruntime.cpp calls it.
#include <deque>

#include "core/region.h"

extern "C" void* RegisterCustomOps(void* options, const void* api_base);

namespace ortdata {
namespace {

using Status = std::string*;
using Tensor = Host::Tensor;
using Size = std::size_t;

struct KernelContext {
  Host& host;
  std::deque<Tensor> values;
};

// OrtCustomOp.
struct Operator {
  void* before[9];
  void (*destroy)(void* kernel);
  void* between[7];
  Status (*create)(const void*, const void*, const std::string* program, void** kernel);
  Status (*compute)(void* kernel, KernelContext*);
};

const Operator* region;
void* api[100];

// Makes `body` the runtime's function at that place, and one that cannot fail.
template <class Body, class... Parameters>
void provide(int place, Body body, void (*)(Parameters...)) {
  static const Body kept = body;
  api[place] = reinterpret_cast<void*>(+[](Parameters... x) { return kept(x...), Status(); });
}

template <class Body>
void provide(int place, Body body) {
  provide(place, body, +body);
}

void register_operators() {
  api[0] = reinterpret_cast<void*>(+[](int, const char* text) { return new std::string(text); });
  provide(26, []() {});
  provide(27, [](void*, const Operator* added) { region = region ? region : added; });
  provide(28, []() {});
  provide(51, [](Tensor* value, void** data) { *data = value->data; });
  provide(60, [](Tensor* value, Type* type) { *type = value->type; });
  provide(61, [](Tensor* value, Size* rank) { *rank = value->rank; });
  provide(62, [](Tensor* value, Int* shape, Size rank) { std::copy_n(value->shape, rank, shape); });
  provide(65, [](Tensor* value, Tensor** info) { *info = value; });
  provide(87, [](const std::string* program, const char*, char* to, Size* size) {
    *size = program->size() + 1;
    if (to) program->copy(to, program->size());
  });
  provide(90, [](KernelContext* context, Size index, Tensor** value) {
    *value = &context->values.emplace_back(context->host.input(index));
  });
  provide(91, [](KernelContext* context, Size index, const Int* shape, Size rank, Tensor** value) {
    *value = &context->values.emplace_back();
    (*value)->data = context->host.output(index, shape, rank);
  });
  provide(99, []() {});
  void** (*get_api)(std::uint32_t) = [](std::uint32_t) { return +api; };
  RegisterCustomOps(nullptr, &get_api);
}

void check(Status status) {
  if (status) throw Error{*status};
}

}  // namespace

class Region::Plan {};

Region::Region(std::string program) : text_(std::move(program)) {}
Region::~Region() = default;

void Region::run(Host& host) {
  if (!region) register_operators();
  void* kernel = nullptr;
  check(region->create(region, api, &text_, &kernel));
  KernelContext context{host, {}};
  const Status status = region->compute(kernel, &context);
  region->destroy(kernel);
  check(status);
}

}  // namespace ortdata
