#include "windows/window.h"

#include <numeric>

namespace ortdata {
namespace {

// Without the taps at either end that only ever see padding.
Slide trimmed(Slide slide) {
  std::vector<Int>& taps = slide.taps;
  Int first = 0, last = taps.size();
  const auto start = [&](Int tap) { return slide.start + tap * slide.dilation; };
  while (first < last && start(first) + (slide.count - 1) * slide.stride < 0) ++first;
  while (first < last && start(last - 1) >= slide.length) --last;
  slide.start = start(first), taps = {taps.begin() + first, taps.begin() + last};
  return slide;
}

std::vector<Slide> slides_of(Window::Axis axis, Int length, Int steps, bool is_adjoint) {
  if (!is_adjoint) {
    std::vector<Int> taps(axis.kernel);
    std::iota(taps.begin(), taps.end(), 0);
    return {trimmed({steps, 0, 1, -axis.before, axis.stride, axis.dilation, length, taps})};
  }
  std::vector<Slide> slides;
  const Int dilation = axis.dilation / std::gcd(axis.dilation, axis.stride);
  for (Int phase = 0; phase < std::min(axis.stride, length); ++phase) {
    const Int count = ceil_div(length - phase, axis.stride);
    Slide slide{count, phase, axis.stride, 0, 1, dilation, steps, {}};
    for (Int tap = axis.kernel - 1; tap >= 0; --tap) {
      const Int distance = phase + axis.before - tap * axis.dilation;
      if (distance % axis.stride) continue;
      if (slide.taps.empty()) slide.start = distance / axis.stride;
      slide.taps.push_back(tap);
    }
    slides.push_back(trimmed(slide));
  }
  return slides;
}

// The sweep with one more axis, which has so many targets in all.
Sweep extended(const Sweep& sweep, const Slide& slide, Int kernel, Int targets, bool is_last) {
  Sweep made = sweep;
  static_cast<Slide&>(made) = slide;
  made.taps.clear(), made.starts.clear(), made.sources.clear();
  made.size *= slide.count, made.outer = sweep.taps.size(), made.inner = slide.taps.size();
  for (Int outer : sweep.taps) {
    for (Int tap : slide.taps) made.taps.push_back(outer * kernel + tap);
  }
  for (std::size_t line = 0; line < sweep.starts.size(); ++line) {
    for (Int i = 0; i < (is_last ? 1 : slide.count); ++i) {
      made.starts.push_back(sweep.starts[line] * targets + slide.first + i * slide.step);
      for (Int outer = 0; outer < made.outer; ++outer) {
        const Int source = sweep.sources[line * made.outer + outer];
        for (Int j = 0; j < (is_last ? 1 : made.inner); ++j) {
          const Int at = is_last ? 0 : slide.start + i * slide.stride + j * slide.dilation;
          const bool is_inside = source >= 0 && 0 <= at && at < slide.length;
          made.sources.push_back(is_inside ? source * slide.length + at : -1);
        }
      }
    }
  }
  return made;
}

}  // namespace

Window::Axis Window::read_axis(Arguments& arguments, Int length, Int steps) {
  const Int kernel = arguments.integer(), stride = arguments.integer(),
            dilation = arguments.integer();
  const Int before = arguments.integer(), after = arguments.integer();
  require(
      std::min({kernel, stride, dilation}) > 0 && std::max({kernel, stride, dilation}) < 1 << 24,
      "a window of sound sizes");
  const Int span = (kernel - 1) * dilation + 1;
  if (steps < 1 || before + length + after < span) {
    fail("a window of %lld does not fit into an axis of length %lld. Use larger inputs",
         (long long)span, (long long)length);
  }
  return {kernel, stride, dilation, before};
}

Window::Window(Arguments& arguments, const Images& x, const Images& y, bool is_adjoint) {
  require(y.rank == x.rank && x.count == y.count, "images of one rank");
  const Images &source = is_adjoint ? y : x, &target = is_adjoint ? x : y;
  sweeps = {{{1, 0, 1, 0, 1, 1, 1, {0}}, x.count, 1, 1, 0, source.pixels, target.pixels, {0}, {0}}};
  Int taps = 1;
  for (int at = 2; at < x.rank; ++at) {
    const Int length = x.shape[at], steps = y.shape[at];
    const Int kernel = axes.emplace_back(read_axis(arguments, length, steps)).kernel;
    require((taps *= kernel) < 1 << 24, "a smaller window");
    std::vector<Sweep> longer;
    for (const Slide& slide : slides_of(axes.back(), length, steps, is_adjoint)) {
      for (const Sweep& sweep : sweeps) {
        longer.push_back(extended(sweep, slide, kernel, target.shape[at], at == x.rank - 1));
      }
    }
    sweeps = std::move(longer);
  }
  slots.assign(taps, -1);
  for (Sweep& sweep : sweeps) {
    sweep.first_slot = live;
    for (Int tap : sweep.taps) slots[tap] = live++;
  }
  Int next = live;
  for (Int& slot : slots) slot = slot < 0 ? next++ : slot;
}

Int Window::tiles() const {
  return sweeps.empty() ? 0 : std::min<Int>(ceil_div(sweeps[0].size, sweeps[0].unit()), 512);
}

}  // namespace ortdata
