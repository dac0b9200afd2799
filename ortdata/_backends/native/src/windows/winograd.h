// The transforms of Winograd's minimal filtering, F(M, 3) (Lavin and Gray, 2016).
//
// A patch of M outputs reads M + 2 inputs. Transformed, they and the filter meet at M + 2 points.
// With M = 1, the axis has one tap, and nothing is transformed.
#pragma once

#include <array>

#include "core/simd.h"

namespace ortdata {

// The last two are the adjoints of the two before.
enum class Transform { kOfInputs, kOfFilter, kToOutputs, kOfOutputs, kToFilter };

constexpr int taps_of(int m) { return m == 1 ? 1 : 3; }
constexpr int points_of(int m) { return m + taps_of(m) - 1; }

// How many values a transform takes.
constexpr int arity(Transform kind, int m) {
  return kind == Transform::kOfFilter    ? taps_of(m)
         : kind == Transform::kOfOutputs ? m
                                         : points_of(m);
}

// At 0, 1, -1 and infinity.
template <Transform Kind, class V>
ORTDATA_INLINE auto for_two(const V* x) {
  if constexpr (Kind == Transform::kOfInputs) {
    return std::array<V, 4>{x[0] - x[2], x[1] + x[2], x[2] - x[1], x[1] - x[3]};
  } else if constexpr (Kind == Transform::kOfFilter) {
    return std::array<V, 4>{x[0], (x[0] + x[2] + x[1]) / 2, (x[0] + x[2] - x[1]) / 2, x[2]};
  } else if constexpr (Kind == Transform::kToOutputs) {
    return std::array<V, 2>{x[0] + x[1] + x[2], x[1] - x[2] - x[3]};
  } else if constexpr (Kind == Transform::kOfOutputs) {
    return std::array<V, 4>{x[0], x[0] + x[1], x[0] - x[1], -x[1]};
  } else {
    return std::array<V, 3>{x[0] + (x[1] + x[2]) / 2, (x[1] - x[2]) / 2, (x[1] + x[2]) / 2 + x[3]};
  }
}

// At 0, a, -a, b, -b and infinity. These points lose fewer digits than the usual 1 and 2.
template <Transform Kind, class V>
ORTDATA_INLINE auto for_four(const V* x) {
  constexpr float a = 0.625, b = 1.5, aa = a * a, bb = b * b;
  constexpr float at_0 = 1 / (aa * bb), at_a = 0.5f / (aa * (aa - bb)),
                  at_b = 0.5f / (bb * (bb - aa));
  if constexpr (Kind == Transform::kOfInputs) {
    const V even_a = x[4] - bb * x[2], odd_a = x[3] - bb * x[1];
    const V even_b = x[4] - aa * x[2], odd_b = x[3] - aa * x[1];
    return std::array<V, 6>{aa * bb * x[0] + (x[4] - (aa + bb) * x[2]),
                            even_a + a * odd_a,
                            even_a - a * odd_a,
                            even_b + b * odd_b,
                            even_b - b * odd_b,
                            aa * bb * x[1] + (x[5] - (aa + bb) * x[3])};
  } else if constexpr (Kind == Transform::kOfFilter) {
    const V even_a = at_a * (x[0] + aa * x[2]), even_b = at_b * (x[0] + bb * x[2]);
    return std::array<V, 6>{at_0 * x[0],
                            even_a + at_a * a * x[1],
                            even_a - at_a * a * x[1],
                            even_b + at_b * b * x[1],
                            even_b - at_b * b * x[1],
                            x[2]};
  } else if constexpr (Kind == Transform::kOfOutputs) {
    const V even_a = x[0] + aa * x[2], odd_a = x[1] + aa * x[3];
    const V even_b = x[0] + bb * x[2], odd_b = x[1] + bb * x[3];
    return std::array<V, 6>{
        x[0], even_a + a * odd_a, even_a - a * odd_a, even_b + b * odd_b, even_b - b * odd_b, x[3]};
  } else {
    const V even_a = x[1] + x[2], odd_a = x[1] - x[2], even_b = x[3] + x[4], odd_b = x[3] - x[4];
    if constexpr (Kind == Transform::kToOutputs) {
      return std::array<V, 4>{x[0] + even_a + even_b, a * odd_a + b * odd_b,
                              aa * even_a + bb * even_b, (x[5] + aa * a * odd_a) + bb * b * odd_b};
    } else {
      return std::array<V, 3>{at_0 * x[0] + at_a * even_a + at_b * even_b,
                              at_a * a * odd_a + at_b * b * odd_b,
                              (x[5] + at_a * aa * even_a) + at_b * bb * even_b};
    }
  }
}

template <Transform Kind, int M, class V>
ORTDATA_INLINE auto along_axis(const V* x) {
  if constexpr (M == 1) return std::array<V, 1>{x[0]};
  if constexpr (M == 2) return for_two<Kind>(x);
  if constexpr (M == 4) return for_four<Kind>(x);
}

// Along both axes. `read` and `write` take places in a rectangle, row by row.
template <Transform Kind, int Down, int Across, class Read, class Write>
ORTDATA_INLINE void transform(Read read, Write write) {
  constexpr int rows = arity(Kind, Down), columns = arity(Kind, Across);
  decltype(read(0)) line[rows];
  constexpr int made_rows = std::tuple_size_v<decltype(along_axis<Kind, Down>(line))>;
  decltype(read(0)) half[made_rows][columns];
#pragma GCC unroll 6
  for (int column = 0; column < columns; ++column) {
#pragma GCC unroll 6
    for (int row = 0; row < rows; ++row) line[row] = read(row * columns + column);
    const auto made = along_axis<Kind, Down>(line);
#pragma GCC unroll 6
    for (int row = 0; row < made_rows; ++row) half[row][column] = made[row];
  }
#pragma GCC unroll 6
  for (int row = 0; row < made_rows; ++row) {
    const auto made = along_axis<Kind, Across>(half[row]);
#pragma GCC unroll 6
    for (int column = 0; column < int(made.size()); ++column) {
      write(row * int(made.size()) + column, made[column]);
    }
  }
}

}  // namespace ortdata
