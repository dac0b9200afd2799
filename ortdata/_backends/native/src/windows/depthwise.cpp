// A convolution of each channel by itself.
//
// The padded plane is taken as one long row, along which the window moves by one element. That
// fills whole vectors however narrow the image. The true outputs are some of that row's.
#include "windows/convolution.h"

namespace ortdata {
namespace {

// to[i] = start + the sum of weights[tap] * from[i + direction * taps[tap]]
template <class T>
void correlate(const T* from, const std::vector<Int>& taps, int direction, const T* weights,
               T start, T* to, Int length) {
  for (Int i = 0; i < length; i += 2 * kLanes<T>) {
    Vector<T> first = splat(start), second = first;
    for (std::size_t tap = 0; tap < taps.size(); ++tap) {
      const T* seen = from + i + direction * taps[tap];
      first = madd(load(seen), splat(weights[tap]), first);
      second = madd(load(seen + kLanes<T>), splat(weights[tap]), second);
    }
    store(to + i, first);
    store(to + i + kLanes<T>, second);
  }
}

}  // namespace

template <class T>
Kernel depthwise(Arguments& arguments, const Convolution& at) {
  const Int taps = at.window.taps.size(), reach = at.window.taps.back(),
            rows = at.window.rows.size();
  const Int pixels = at.window.padded_pixels, length = pixels - reach;
  // A sum over the images belongs to one task.
  const Int unit = at.unknown == Unknown::kWeights ? at.images : 1;
  const Int units = at.unknown == Unknown::kWeights ? at.groups : at.groups * at.images;
  const int tasks = arguments.tasks(units, 0.25 * at.groups * at.images * pixels * taps);
  const Int plane_size = pixels + kSlack,
            size = 2 * plane_size + reach + at.window.outputs + kSlack;
  const Workspace workspace = arguments.workspace(tasks, size * sizeof(T));
  return [=](Context& context) {
    const Window& window = at.window;
    if (at.unknown == Unknown::kWeights) std::fill_n(context.data<T>(at.w), at.w.size(), 0);
    context.parallel(tasks, units, [&](Share share) {
      T *padded = context.data<T>(workspace, share.task), *spread = padded + plane_size + reach,
        *picked = spread + plane_size;
      std::fill_n(padded, size, 0);
      for (Int index = share.first * unit; index < share.last * unit; ++index) {
        const Int channel = index / at.images, plane = index % at.images * at.groups + channel;
        T *x = context.data<T>(at.x) + plane * window.pixels,
          *y = context.data<T>(at.y) + plane * window.outputs;
        T* weights = context.data<T>(at.w) + channel * taps;
        const T bias = at.bias ? context.data<T>(at.bias)[channel] : 0;
        if (at.unknown != Unknown::kInput) window.pad(x, padded);
        if (at.unknown == Unknown::kOutput) {
          correlate(padded, window.taps, 1, weights, bias, spread, length);
          window.unfold(spread, 0, rows, picked);
          copy_row(picked, y, window.outputs);
          continue;
        }
        std::fill_n(spread, length, 0);
        window.fold(y, 0, rows, spread);
        if (at.unknown == Unknown::kInput) {
          correlate<T>(spread, window.taps, -1, weights, 0, padded, pixels);
          window.crop(padded, x);
          if (at.bias)
            along<T>(window.pixels, [&](auto place) { place.write(x, place.read(x) + bias); });
          continue;
        }
        for (Int tap = 0; tap < taps; ++tap) {
          const T* seen = padded + window.taps[tap];
          weights[tap] += sum_along<T>(
              length, [&](auto place) { return place.read(spread) * place.read(seen); });
        }
      }
    });
  };
}

template Kernel depthwise<float>(Arguments&, const Convolution&);
template Kernel depthwise<double>(Arguments&, const Convolution&);

}  // namespace ortdata
