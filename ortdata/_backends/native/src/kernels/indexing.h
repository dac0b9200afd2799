#pragma once

#include "core/kernel.h"

namespace ortdata {

// Refuses an index outside an axis of this length. Negative ones count from its end.
inline void check_indices(const Int* indices, Int count, Int length) {
  for (Int i = 0; i < count; ++i) {
    if (indices[i] < -length || indices[i] >= length) {
      fail("the index %lld is out of data bounds, for an axis of length %lld",
           (long long)indices[i], (long long)length);
    }
  }
}

inline Int from_start(Int index, Int length) { return index < 0 ? index + length : index; }

}  // namespace ortdata
