// Images with their channels last in memory, so that vectors lie along the channels.
#pragma once

#include "core/functions.h"
#include "core/kernel.h"

namespace ortdata {

// About what it costs to read or write a vector that has left the core's caches.
constexpr double kCyclesToMove = 8;

// A view of (images, channels, ...). The pixels of all the images are rows, `stride` apart.
struct Images : View {
  Images() = default;
  explicit Images(const View& view) : View(view) {
    if (!view) return;
    require(rank > 2, "images");
    count = shape[0], channels = stride = shape[1], pixels = size(2);
    bool is_even = channels <= 1 || strides[1] == 1;
    for (Int at = rank - 1, inner = 1; at > 0; --at) {
      const int axis = at == 1 ? 0 : at;
      if (shape[axis] <= 1) continue;
      if (inner == 1) stride = strides[axis];
      is_even = is_even && strides[axis] == inner * stride, inner *= shape[axis];
    }
    require(is_even || size() == 0, "images with their channels last");
  }

  Int rows() const { return count * pixels; }

  Int count = 0, channels = 0, pixels = 0, stride = 0;
};

template <class T>
struct Rows {
  Rows(T* data, Int stride) : data(data), stride(stride) {}
  Rows(const Context& context, const Images& images)
      : Rows(context.data<T>(images), images.stride) {}

  T* operator[](Int row) const { return data + row * stride; }
  Rows from(Int column) const { return {data + column, stride}; }

  T* data;
  Int stride;
};

// Writes whole vectors.
template <class T>
ORTDATA_INLINE void copy_rows(Rows<const T> from, Rows<T> to, Int rows, Int columns) {
  if (columns < kLanes<T>) {
    for (Int row = 0; row < rows; ++row) store(to[row], load_some(from[row], columns));
    return;
  }
  for (Int row = 0; row < rows; ++row) {
    along<T>(columns, [&](auto at) { store(to[row] + at.index, at.read(from[row])); });
  }
}

// An optional vector with a number for each channel.
inline View by_channel(Arguments& arguments, const Images& images) {
  const View found = arguments.optional_view();
  require(
      !found || (found.type == images.type && found.is_dense() && found.size() == images.channels),
      "a number for each channel");
  return found;
}

// What a kernel does to its result before it writes it. It scales and shifts each channel, as a
// BatchNorm with fixed statistics does, adds a residual, and clips, as ReLU does. Each is optional.
struct Epilogue {
  Epilogue(Arguments& arguments, const Images& result)
      : scale(by_channel(arguments, result)),
        shift(by_channel(arguments, result)),
        residual(arguments.optional_view()),
        low(arguments.real()),
        high(arguments.real()) {
    require(bool(scale) == bool(shift), "a shift with its scale");
    require(!residual || (residual.type == result.type && residual.has_shape_of(result)),
            "a residual of its result's shape");
  }

  bool is_idle() const {
    return !scale && !residual && low == -kInfinity<double> && high == kInfinity<double>;
  }

  View scale, shift;
  Images residual;
  double low, high;
};

// Writes the vectors of a result, through its epilogue.
template <class T>
class Writer {
 public:
  Writer(const Context& context, const Images& result, const Epilogue& epilogue)
      : result_(context, result),
        residual_(context, epilogue.residual),
        scale_(context.data<T>(epilogue.scale)),
        shift_(context.data<T>(epilogue.shift)),
        low_(splat<T>(epilogue.low)),
        high_(splat<T>(epilogue.high)) {}

  template <class At>
  ORTDATA_INLINE void operator()(At at, Int row, Int column, Vector<T> value) const {
    if (scale_) value = madd(value, at.read(scale_ + column), at.read(shift_ + column));
    if (residual_.data) value += at.read(residual_[row] + column);
    at.write(result_[row] + column, lesser_of(high_, greater_of(low_, value)));
  }

  ORTDATA_INLINE void prefetch(Int row, Int column) const {
    __builtin_prefetch(result_[row] + column, 0, 2);
  }

 private:
  Rows<T> result_, residual_;
  const T *scale_, *shift_;
  Vector<T> low_, high_;
};

// Cuts a length into the fewest equal pieces that are multiples of `unit`, and at most `limit`.
struct Pieces {
  Pieces() = default;
  Pieces(Int length, Int limit, Int unit = 1) : length(length) {
    const Int units = std::max<Int>(ceil_div(length, unit), 1);
    size = ceil_div(units, ceil_div(units, std::max<Int>(limit / unit, 1))) * unit;
    count = ceil_div(length, size);
  }

  Range operator[](Int index) const { return {index * size, std::min((index + 1) * size, length)}; }

  Int length = 0, size = 1, count = 0;
};

inline Int size_of(Range range) { return range.last - range.first; }

// Calls `visit(outer, range)` for a run of tiles that are numbered `outer * inner + index`.
template <class Visit>
ORTDATA_INLINE void by_outer(Tiles tiles, Int inner, Visit visit) {
  for (Int tile = tiles.first; tile < tiles.last;) {
    const Int first = tile % inner, last = std::min(inner, first + tiles.last - tile);
    visit(tile / inner, Range{first, last});
    tile += last - first;
  }
}

// An odd number of cache lines, so that what lies so far apart spreads over the cache.
template <class T>
Int spread(Int length) {
  return (ceil_div(length, 64 / sizeof(T)) | 1) * (64 / sizeof(T));
}

}  // namespace ortdata
