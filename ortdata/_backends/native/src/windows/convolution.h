#pragma once

#include "windows/window.h"

namespace ortdata {

// Three tensors, of which one is computed from the other two. ConvTranspose is the second case.
enum class Unknown { kOutput, kInput, kWeights };

struct Convolution {
  View x, w, y;
  Unknown unknown;
  // For the unknown's channels. Optional.
  View bias;
  Int groups;
  Window window;
  // `channels` and `filters` are those of one group.
  Int images, channels, filters;
  // With frozen weights, an image's result does not depend on the number of images.
  bool is_frozen;
};

// For one channel and one filter in each group, and a short stride.
template <class T>
Kernel depthwise(Arguments& arguments, const Convolution& convolution);

// For 3 x 3 filters over many channels, where it saves over half of the multiplications.
template <class T>
bool suits_winograd(const Convolution& convolution);
template <class T>
Kernel winograd(Arguments& arguments, const Convolution& convolution);

}  // namespace ortdata
