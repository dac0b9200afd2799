// Strided views of a region's buffers, and walks over several of them at once.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string>

#include "core/simd.h"

namespace ortdata {

struct Error {
  std::string message;
};

[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

inline void require(bool condition, const char* what) {
  if (!condition) fail("a kernel needs %s", what);
}

// ONNX's numbers for them.
enum class Type { kFloat = 1, kInt32 = 6, kInt64 = 7, kBool = 9, kDouble = 11 };

inline Int size_of(Type type) {
  return type == Type::kBool ? 1 : type == Type::kFloat || type == Type::kInt32 ? 4 : 8;
}

template <class T>
constexpr Type kTypeOf = std::is_same_v<T, float>          ? Type::kFloat
                         : std::is_same_v<T, double>       ? Type::kDouble
                         : std::is_same_v<T, std::int32_t> ? Type::kInt32
                         : std::is_same_v<T, std::int64_t> ? Type::kInt64
                                                           : Type::kBool;

// Calls `visit` with a zero of the type.
template <class Visit>
ORTDATA_INLINE auto with_type(Type type, Visit visit) {
  switch (type) {
    case Type::kFloat:
      return visit(float{});
    case Type::kDouble:
      return visit(double{});
    case Type::kInt32:
      return visit(std::int32_t{});
    case Type::kInt64:
      return visit(std::int64_t{});
    default:
      return visit(std::uint8_t{});
  }
}

inline Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
inline Int round_up(Int a, Int unit) { return ceil_div(a, unit) * unit; }

constexpr int kMaxRank = 8;

// Offsets and strides count elements. An optional view that is left out has no buffer.
struct View {
  int buffer = -1, rank = 0;
  Type type = Type::kFloat;
  Int offset = 0, shape[kMaxRank] = {}, strides[kMaxRank] = {};

  explicit operator bool() const { return buffer >= 0; }

  // The number of elements in the axes from `first` to before `last`.
  Int size(int first = 0, int last = kMaxRank) const {
    Int result = 1;
    for (int axis = first; axis < std::min(last, rank); ++axis) result *= shape[axis];
    return result;
  }

  bool is_dense() const {
    for (int axis = 0; axis < rank; ++axis) {
      if (shape[axis] > 1 && strides[axis] != size(axis + 1) && size()) return false;
    }
    return true;
  }

  bool has_shape(std::initializer_list<Int> wanted) const {
    return std::equal(shape, shape + rank, wanted.begin(), wanted.end());
  }

  bool has_shape_of(const View& other) const {
    return std::equal(shape, shape + rank, other.shape, other.shape + other.rank);
  }

  // Where the `index`-th element of the first `axes` axes lies.
  Int offset_of(Int index, int axes) const {
    Int result = 0;
    for (int axis = axes - 1; axis > 0; --axis) {
      result += index % shape[axis] * strides[axis];
      index /= shape[axis];
    }
    return axes > 0 ? result + index * strides[0] : 0;
  }
};

// Gives views of one shape the fewest axes that keep their order of elements, but at least `least`.
void merge_axes(std::initializer_list<View*> views, int least);

// Reorders the axes of views of one shape, so that the first view's strides descend.
void sort_axes(std::initializer_list<View*> views);

void swap_axes(std::initializer_list<View*> views, int a, int b);

}  // namespace ortdata
