// The element-wise operations that a chain is made of.
#pragma once

#include <string_view>

#include "elementwise/interval.h"

namespace ortdata {

// A block of values, or with a step of 0, one vector that stands for them all.
struct Slot {
  char* data;
  Int step;
};

struct Operation {
  const char* name;
  int inputs, outputs;
  // `operands` are the slots of the inputs, and then of the outputs. Truth values are 0 and 1.
  void (*run)(const Slot* slots, const int* operands, Int vectors);
  // The same on bounds, where that is known.
  void (*bound)(Interval* slots, const int* operands);

  static const Operation& find(std::string_view name, Type type);
};

}  // namespace ortdata
