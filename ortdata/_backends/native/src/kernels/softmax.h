#pragma once

#include "core/functions.h"

namespace ortdata {

// y = exp(x - largest), which may be in place.
template <class T>
struct Exponentials {
  T largest, sum;

  ORTDATA_INLINE Exponentials(const T* x, T* y, Int length) {
    const auto greater = [](auto a, auto b) { return greater_of(a, b); };
    Vector<T> most = splat(-kInfinity<T>), sums = {};
    along<T>(length, [&](auto at) { most = greater(at.only(at.read(x), -kInfinity<T>), most); });
    largest = across(most, greater);
    const auto term = [&](auto at) {
      const Vector<T> value = exp_of_negative(at.only(at.read(x) - largest));
      at.write(y, value);
      return value;
    };
    if (length > 256) {
      sum = sum_along<T>(length, term);
    } else {
      along<T>(length, [&](auto at) { sums += at.only(term(at)); });
      sum = total(sums);
    }
  }
};

template <class T>
ORTDATA_INLINE void scale_row(T* row, Int length, T factor) {
  along<T>(length, [&](auto at) { at.write(row, at.read(row) * factor); });
}

}  // namespace ortdata
