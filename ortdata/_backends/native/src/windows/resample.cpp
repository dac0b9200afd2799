// Linear maps that act on each spatial axis by itself, and their adjoints: Resize, average pooling,
// and the padding that repeats an image's own pixels.
#include <cmath>

#include "windows/window.h"

namespace ortdata {
namespace {

struct Term {
  Int source;
  double weight;
};

// The terms of each target along one axis.
using Map = std::vector<std::vector<Term>>;

Map window_means(Arguments& arguments, Int sources, Int targets) {
  const auto [kernel, stride, dilation, before] = Window::read_axis(arguments, sources, targets);
  Map map(targets);
  for (Int i = 0; i < targets * kernel; ++i) {
    const Int at = i / kernel * stride - before + i % kernel * dilation;
    if (0 <= at && at < sources) map[i / kernel].push_back({at, 1.0 / kernel});
  }
  return map;
}

Map padding(Arguments& arguments, std::string_view mode, Int sources, Int targets) {
  const Int before = arguments.integer(), most = std::max(before, targets - sources - before);
  if (mode == "reflect" && most >= sources) {
    fail("an axis of length %lld is too short to reflect %lld positions. Use larger inputs",
         (long long)sources, (long long)most);
  }
  Map map;
  for (Int at = -before; at < targets - before; ++at) {
    const Int source = mode == "wrap"   ? (at % sources + sources) % sources
                       : mode == "edge" ? at
                                        : sources - 1 - std::abs(sources - 1 - std::abs(at));
    map.push_back({{std::clamp<Int>(source, 0, sources - 1), 1}});
  }
  return map;
}

// In float32, as the runtime computes it, so that both round to the same neighbour.
Map resizing(Arguments& arguments, std::string_view mode, Int sources, Int targets) {
  const std::string_view coordinates = arguments.word();
  const float given = arguments.real(), scale = given > 0 ? given : float(targets) / sources;
  Map map;
  for (Int target = 0; target < targets; ++target) {
    float at = coordinates == "asymmetric" ? target / scale : (target + 0.5f) / scale - 0.5f;
    if (coordinates == "align_corners")
      at = float(target) * (sources - 1) / std::max<Int>(targets - 1, 1);
    if (coordinates == "pytorch_half_pixel" && targets == 1) at = 0;
    at = scale == 1 ? target : at;
    at = std::clamp<float>(at, 0, sources - 1);
    const Int below = std::min<Int>(at, sources - 1);
    const float rest = below < sources - 1 ? at - below : 0;
    if (mode == "linear" && rest > 0) {
      map.push_back({{below, 1 - rest}, {below + 1, rest}});
      continue;
    }
    const bool goes_up = mode == "ceil" ? rest > 0
                         : mode == "round_prefer_ceil"
                             ? rest >= 0.5f
                             : mode == "round_prefer_floor" && rest > 0.5f;
    map.push_back({{below + goes_up, 1}});
  }
  return map;
}

Map read_map(Arguments& arguments, Int sources, Int targets) {
  const std::string_view mode = arguments.word();
  if (mode == "mean") return window_means(arguments, sources, targets);
  require(sources > 0 || targets == 0, "an image that is not empty");
  const bool pads = mode == "reflect" || mode == "edge" || mode == "wrap";
  return (pads ? padding : resizing)(arguments, mode, sources, targets);
}

Map adjoint(const Map& map, Int sources) {
  Map result(sources);
  for (std::size_t target = 0; target < map.size(); ++target) {
    for (Term term : map[target]) result[term.source].push_back({Int(target), term.weight});
  }
  return result;
}

// The map on two axes as one. The inner one has so many sources.
Map joined(const Map& outer, const Map& inner, Int sources) {
  Map result;
  for (const std::vector<Term>& above : outer) {
    for (const std::vector<Term>& beside : inner) {
      std::vector<Term>& terms = result.emplace_back();
      for (Term a : above) {
        for (Term b : beside) terms.push_back({a.source * sources + b.source, a.weight * b.weight});
      }
    }
  }
  return result;
}

// The adjoint computes x from y.
template <class T>
Kernel resample(Arguments& arguments) {
  const Images x(arguments.view(kTypeOf<T>)), y(arguments.view(x.type));
  const bool is_adjoint = arguments.integer();
  require(x.rank == y.rank && x.count == y.count && x.channels == y.channels,
          "the same images and channels in and out");
  const Images in = is_adjoint ? y : x, out = is_adjoint ? x : y;
  // From the axes before the last to the source's lines, and along the last.
  Map lines, along_line{{{0, 1}}};
  for (int axis = 2; axis < x.rank; ++axis) {
    lines = axis == 2 ? along_line : joined(lines, along_line, in.shape[axis - 1]);
    along_line = read_map(arguments, x.shape[axis], y.shape[axis]);
    if (is_adjoint) along_line = adjoint(along_line, x.shape[axis]);
  }
  const Schedule schedule =
      arguments.schedule(out.rows(), kCyclesToMove * (x.size() + y.size()) / kLanes<T>);
  return [=](Context& context) {
    const Rows<T> from(context, in), to(context, out);
    const Int width = along_line.size(), height = lines.size(), length = in.shape[in.rank - 1];
    context.parallel(schedule, [&](Tiles tiles) {
      by_outer(tiles, width, [&](Int line, Range targets) {
        const Int image = line / height * in.pixels;
        const std::vector<Term>& above = lines[line % height];
        for (Int target = targets.first; target < targets.last; ++target) {
          along<T>(in.channels, [&](auto at) {
            Vector<T> sum{};
            for (Term a : above) {
              const Int first = image + a.source * length;
              Vector<T> part{};
              for (Term b : along_line[target])
                part = madd(at.read(from[first + b.source]), splat<T>(b.weight), part);
              sum = madd(part, splat<T>(a.weight), sum);
            }
            at.write(to[line * width + target], sum);
          });
        }
      });
    });
  };
}
ORTDATA_FLOAT_KERNEL(resample);

}  // namespace
}  // namespace ortdata
