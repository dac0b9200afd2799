#pragma once

#include "windows/window.h"

namespace ortdata {

// Three tensors, of which one is computed from the other two. ConvTranspose is the second case.
enum class Unknown { kOutput, kInput, kWeights };

struct Convolution {
  // In the adjoint, which computes the input, `in` is the output and `out` the input.
  Images in, out;
  View w;
  Unknown unknown;
  // For the channels of `out`. Optional.
  View bias;
  Epilogue epilogue;
  Int groups;
  // With frozen weights, an image's result does not depend on the number of images.
  bool is_frozen;
  Window window;

  bool is_adjoint() const { return unknown == Unknown::kInput; }
};

// A sum over the pixels is cut into parts until there are about so many tiles.
constexpr Int kEnoughTiles = 128;

// For groups of as many filters as channels, if that is one or else a part of a vector.
bool suits_depthwise(const Convolution& convolution);
template <class T>
Kernel depthwise(Arguments& arguments, const Convolution& convolution);

// For groups of few filters.
bool suits_narrow(const Convolution& convolution);
template <class T>
Kernel narrow(Arguments& arguments, const Convolution& convolution);

// The outputs along each axis of the patch that saves most by Winograd's method, or 0 if none does.
int winograd_patch(const Convolution& convolution);
Kernel winograd(Arguments& arguments, const Convolution& convolution, int patch);

}  // namespace ortdata
