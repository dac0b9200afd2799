// Interval arithmetic, with which an update is shown to be finite before it is written.
#pragma once

#include <cmath>

#include "core/functions.h"
#include "core/view.h"

namespace ortdata {

// Either end is NaN if nothing is known.
struct Interval {
  double low, high;

  static Interval unknown() { return {NAN, NAN}; }
  bool is_within(double limit) const { return -limit <= low && high <= limit; }
  double largest() const { return std::max(-low, high); }
};

inline Interval hull(Interval a, Interval b) {
  if (std::isnan(a.low + a.high + b.low + b.high)) return Interval::unknown();
  return {std::min(a.low, b.low), std::max(a.high, b.high)};
}

// The bound on a result, which the kernel computes in T. One that may overflow stays unknown, since
// a later operation could hide that in the bounds but not in the numbers.
template <class T>
struct Bound : Interval {
  Bound() = default;
  Bound(Interval exact) : Interval(unknown()) {
    constexpr double slack = 1e-5, tiny = std::numeric_limits<T>::min();
    if (!exact.is_within(std::numeric_limits<T>::max() / 4)) return;
    // What is denormal may be flushed to zero.
    low = 0 < exact.low && exact.low < 2 * tiny ? 0 : exact.low - std::abs(exact.low) * slack;
    high = -2 * tiny < exact.high && exact.high < 0 ? 0 : exact.high + std::abs(exact.high) * slack;
  }

  friend Bound operator-(Bound a) { return {{-a.high, -a.low}}; }
  friend Bound operator+(Bound a, Bound b) { return {{a.low + b.low, a.high + b.high}}; }
  friend Bound operator-(Bound a, Bound b) { return a + -b; }
  friend Bound operator*(Bound a, Bound b) { return hull(a.times(b.low), a.times(b.high)); }
  friend Bound operator/(Bound a, Bound b) {
    if (!(b.low > 0 || b.high < 0)) return unknown();
    return hull(a.times(1 / b.low), a.times(1 / b.high));
  }
  friend Bound madd(Bound a, Bound b, Bound c) { return a * b + c; }
  friend Bound square_root(Bound a) { return {{std::sqrt(a.low), std::sqrt(a.high)}}; }
  friend Bound squared(Bound a) { return {{0, a.largest() * a.largest()}}; }
  friend Bound maximum(Bound a, Bound b) { return {{std::max(a.low, b.low), hull(a, b).high}}; }
  friend Bound minimum(Bound a, Bound b) { return -maximum(-a, -b); }
  friend Bound round_to_bfloat16(Bound a) { return a * Bound({0.99, 1.01}); }
  friend Bound sign(Bound a) { return {{a.low * 0 - 1, a.high * 0 + 1}}; }

 private:
  Interval times(double factor) const {
    return factor < 0 ? Interval{high * factor, low * factor}
                      : Interval{low * factor, high * factor};
  }
};

// An interval that holds these numbers and zero. It is unknown unless they are all finite.
template <class T>
Interval range_of(const T* values, Int count) {
  // The poison is zero for as long as every number is finite.
  Vector<T> low[4] = {}, high[4] = {}, poison[4] = {};
  const auto take = [&](int turn, Vector<T> x) {
    low[turn] = lesser_of(low[turn], x);
    high[turn] = greater_of(high[turn], x);
    poison[turn] = madd(x, Vector<T>{}, poison[turn]);
  };
  Int index = 0;
  for (; index + 4 * kLanes<T> <= count; index += 4 * kLanes<T>) {
#pragma GCC unroll 4
    for (int turn = 0; turn < 4; ++turn) take(turn, load(values + index + turn * kLanes<T>));
  }
  along<T>(count - index, [&](auto at) { take(0, at.read(values + index)); });
  const auto lesser = [](auto a, auto b) { return lesser_of(a, b); };
  const auto greater = [](auto a, auto b) { return greater_of(a, b); };
  if (total((poison[0] + poison[1]) + (poison[2] + poison[3])) != 0) return Interval::unknown();
  return {across(lesser(lesser(low[0], low[1]), lesser(low[2], low[3])), lesser),
          across(greater(greater(high[0], high[1]), greater(high[2], high[3])), greater)};
}

}  // namespace ortdata
