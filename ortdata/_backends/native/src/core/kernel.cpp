#include "core/kernel.h"

namespace ortdata {
namespace {

const Registration* latest = nullptr;

}  // namespace

Registration::Registration(const char* name, Factory factory)
    : name(name), factory(factory), earlier(latest) {
  latest = this;
}

Factory Registration::find(std::string_view name) {
  for (const Registration* entry = latest; entry; entry = entry->earlier) {
    if (name == entry->name) return entry->factory;
  }
  fail("there is no kernel %.*s. Install ortdata again", int(name.size()), name.data());
}

double Arguments::real() {
  const Int bits = integer();
  double value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

View Arguments::view() {
  const View found = optional_view();
  require(bool(found), "a tensor that is left out");
  return found;
}

View Arguments::view(Type type) {
  const View found = view();
  require(found.type == type, "a tensor of another type");
  return found;
}

View Arguments::dense(Type type) {
  const View found = view(type);
  require(found.is_dense(), "a contiguous tensor");
  return found;
}

View Arguments::dense(Type type, std::initializer_list<Int> shape) {
  const View found = dense(type);
  require(found.has_shape(shape), "a tensor of another shape");
  return found;
}

}  // namespace ortdata
