// Max pooling. It notes which tap won each window, and of equal ones takes the first.
#include "core/functions.h"
#include "windows/window.h"

namespace ortdata {
namespace {

template <class T>
struct Pooling {
  View x, y, winners;
  Window window;
  Int planes, padded_size;
  int tasks;
  Workspace workspace;

  explicit Pooling(Arguments& arguments)
      : x(arguments.dense(kTypeOf<T>)),
        y(arguments.dense(x.type)),
        winners(arguments.dense(x.type)),
        window(arguments, x, y) {
    require(x.shape[1] == y.shape[1] && winners.has_shape_of(y), "the same channels in and out");
    planes = x.size(0, 2), padded_size = window.padded_pixels + kSlack;
    tasks = arguments.tasks(planes, 0.5 * y.size() * window.taps.size());
    workspace = arguments.workspace(tasks, (padded_size + window.outputs + kSlack) * sizeof(T));
  }
};

// They would not fill a vector, as where the window is the whole plane.
constexpr Int kFewOutputs = 4;

template <class T>
void pool_one_by_one(const Window& window, const T* padded, T* y, T* winners) {
  for (Int index = 0; index < window.outputs; ++index) {
    const T* from =
        padded + window.rows[index / window.width] + index % window.width * window.stride;
    T best = from[window.taps[0]];
    std::size_t winner = 0;
    for (std::size_t tap = 1; tap < window.taps.size(); ++tap) {
      const T value = from[window.taps[tap]];
      if (value > best || value != value) best = value, winner = tap;
    }
    y[index] = best, winners[index] = winner;
  }
}

template <class T>
Kernel max_pool(Arguments& arguments) {
  return [at = Pooling<T>(arguments)](Context& context) {
    const Window& window = at.window;
    context.parallel(at.tasks, at.planes, [&](Share share) {
      T *padded = context.data<T>(at.workspace, share.task), *seen = padded + at.padded_size;
      std::fill_n(padded, at.padded_size, -kInfinity<T>);
      for (Int plane = share.first; plane < share.last; ++plane) {
        T *y = context.data<T>(at.y) + plane * window.outputs,
          *winners = context.data<T>(at.winners) + plane * window.outputs;
        window.pad(context.data<T>(at.x) + plane * window.pixels, padded);
        if (window.outputs <= kFewOutputs) {
          pool_one_by_one(window, padded, y, winners);
          continue;
        }
        for (std::size_t tap = 0; tap < window.taps.size(); ++tap) {
          window.unfold(padded + window.taps[tap], 0, window.rows.size(), seen);
          along<T>(window.outputs, [&](auto place) {
            const Vector<T> value = place.read(seen), best = tap ? place.read(y) : value;
            const auto wins = (value > best) | (value != value);
            place.write(y, wins ? value : best);
            place.write(winners, tap == 0 ? Vector<T>{}
                                 : wins   ? splat<T>(tap)
                                          : place.read(winners));
          });
        }
      }
    });
  };
}
ORTDATA_FLOAT_KERNEL(max_pool);

// x is the gradient that it gives, and y the one that it takes.
template <class T>
Kernel max_pool_gradient(Arguments& arguments) {
  return [at = Pooling<T>(arguments)](Context& context) {
    const Window& window = at.window;
    const std::size_t last_tap = window.taps.size() - 1;
    context.parallel(at.tasks, at.planes, [&](Share share) {
      T* padded = context.data<T>(at.workspace, share.task);
      const T* grad = context.data<T>(at.y) + share.first * window.outputs;
      const T* winner = context.data<T>(at.winners) + share.first * window.outputs;
      for (Int plane = share.first; plane < share.last; ++plane) {
        std::fill_n(padded, window.padded_pixels, 0);
        for (Int row : window.rows) {
          for (Int i = 0; i < window.width; ++i) {
            padded[row + i * window.stride +
                   window.taps[std::min<std::size_t>(Int(*winner++), last_tap)]] += *grad++;
          }
        }
        window.crop(padded, context.data<T>(at.x) + plane * window.pixels);
      }
    });
  };
}
ORTDATA_FLOAT_KERNEL(max_pool_gradient);

}  // namespace
}  // namespace ortdata
