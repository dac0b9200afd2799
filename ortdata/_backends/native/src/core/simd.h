// Vectors of the widest size that the build's processor has. Only this file names intrinsics.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "core/system.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ORTDATA_INLINE inline __attribute__((always_inline))

namespace ortdata {

using Int = std::int64_t;

// ORTDATA_MIMIC_AVX512 gives any processor the tiles and the bfloat16 product of AVX-512, for
// tests.
#if defined(__AVX512F__) || defined(ORTDATA_MIMIC_AVX512)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(1), may_alias));
};

template <class T>
using Vector = typename VectorOf<T>::Type;
template <class V>
using Lane = std::decay_t<decltype(V{}[0])>;
// Signed integers of a vector's lane size.
template <class V>
using Bits = Vector<std::conditional_t<sizeof(Lane<V>) == 4, std::int32_t, std::int64_t>>;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
ORTDATA_INLINE Vector<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T>::Unaligned*>(from);
}

template <class T>
ORTDATA_INLINE void store(T* to, Vector<T> value) {
  *reinterpret_cast<typename VectorOf<T>::Unaligned*>(to) = value;
}

template <class T>
ORTDATA_INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};
}

// The bits as they are, which may be a pair of bfloat16 that no arithmetic should touch.
template <class T>
ORTDATA_INLINE Vector<T> broadcast(const T* from) {
  std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t> bits;
  std::memcpy(&bits, from, sizeof bits);
  return (Vector<T>)splat(bits);
}

// True in the first `count` lanes.
template <class T>
ORTDATA_INLINE Bits<Vector<T>> first_lanes(Int count) {
  using Mask = Bits<Vector<T>>;
  Mask index{};
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes<T>; ++lane) index[lane] = lane;
  return index < static_cast<Lane<Mask>>(count);
}

// Reads only `count` elements. The other lanes are zero.
template <class T>
ORTDATA_INLINE Vector<T> load_some(const T* from, Int count) {
#if defined(__AVX512F__)
  return (Vector<T>)_mm512_maskz_loadu_epi32((1u << (count * sizeof(T) / 4)) - 1, from);
#elif defined(__AVX2__)
  return (Vector<T>)_mm256_maskload_ps(reinterpret_cast<const float*>(from),
                                       (__m256i)first_lanes<T>(count));
#else
  Vector<T> value{};
  for (int lane = 0; lane < kLanes<T>; ++lane) value[lane] = lane < count ? from[lane] : 0;
  return value;
#endif
}

template <class T>
ORTDATA_INLINE void store_some(T* to, Vector<T> value, Int count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_epi32(to, (1u << (count * sizeof(T) / 4)) - 1, (__m512i)value);
#else
  // AVX2's masked store is slower than this on AMD's processors.
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lane >= count) break;
    to[lane] = value[lane];
  }
#endif
}

// a * b + c
template <class V>
ORTDATA_INLINE V madd(V a, V b, V c) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<Lane<V>, float>) return _mm512_fmadd_ps(a, b, c);
  if constexpr (std::is_same_v<Lane<V>, double>) return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<Lane<V>, float>) return _mm256_fmadd_ps(a, b, c);
  if constexpr (std::is_same_v<Lane<V>, double>) return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  // Left to the compiler, a c that is a product too might be the one that is fused.
  if constexpr (std::is_same_v<Lane<V>, float>) return vfmaq_f32(c, a, b);
  if constexpr (std::is_same_v<Lane<V>, double>) return vfmaq_f64(c, a, b);
#endif
  return a * b + c;
}

template <class V>
ORTDATA_INLINE V square_root(V x) {
  constexpr bool is_single = sizeof(Lane<V>) == 4;
#if defined(__AVX512F__)
  if constexpr (is_single) return _mm512_maskz_sqrt_ps(0xFFFF, x);
  if constexpr (!is_single) return _mm512_maskz_sqrt_pd(0xFF, x);
#elif defined(__AVX2__)
  if constexpr (is_single) return _mm256_sqrt_ps(x);
  if constexpr (!is_single) return _mm256_sqrt_pd(x);
#else
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes<Lane<V>>; ++lane) {
    x[lane] = is_single ? __builtin_sqrtf(x[lane]) : __builtin_sqrt(x[lane]);
  }
  return x;
#endif
}

// Lane i of the result is lane `Pattern::at(i)` of a and b, end to end.
template <class Pattern, class V, int... I>
ORTDATA_INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pattern::at(I)...);
#else
  return __builtin_shuffle(a, b, Bits<V>{Pattern::at(I)...});
#endif
}

template <class Pattern, class V>
ORTDATA_INLINE V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanes<Lane<V>>>());
}

struct EvenLanes {
  static constexpr int at(int lane) { return 2 * lane; }
};

template <int Distance>
struct Partner {
  static constexpr int at(int lane) { return lane ^ Distance; }
};

template <int Lanes, int Size, bool IsUpper>
struct SwappedBlocks {
  static constexpr int at(int lane) {
    return (lane & Size ? Lanes + lane - Size : lane) + (IsUpper ? Size : 0);
  }
};

// Transposes as many vectors as each has lanes.
template <class V, int Size = kLanes<Lane<V>> / 2>
ORTDATA_INLINE void transpose(V* rows) {
  constexpr int lanes = kLanes<Lane<V>>;
#pragma GCC unroll 16
  for (int row = 0; row < lanes; ++row) {
    if (row & Size) continue;
    const V upper = rows[row], lower = rows[row + Size];
    rows[row] = shuffle<SwappedBlocks<lanes, Size, false>>(upper, lower);
    rows[row + Size] = shuffle<SwappedBlocks<lanes, Size, true>>(upper, lower);
  }
  if constexpr (Size > 1) transpose<V, Size / 2>(rows);
}

// Combines all the lanes.
template <class V, class Combine, int Distance = kLanes<Lane<V>> / 2>
ORTDATA_INLINE Lane<V> across(V x, Combine combine) {
  x = combine(x, shuffle<Partner<Distance>>(x, x));
  if constexpr (Distance > 1) return across<V, Combine, Distance / 2>(x, combine);
  return x[0];
}

template <class V>
ORTDATA_INLINE Lane<V> total(V x) {
  return across(x, [](V a, V b) { return a + b; });
}

// Bit i is set if lane i is not zero.
template <class V>
ORTDATA_INLINE std::uint64_t nonzero_lanes(V x) {
  constexpr bool is_single = sizeof(Lane<V>) == 4;
#if defined(__AVX512F__)
  if constexpr (is_single) return _mm512_cmp_ps_mask(x, V{}, _CMP_NEQ_UQ);
  if constexpr (!is_single) return _mm512_cmp_pd_mask(x, V{}, _CMP_NEQ_UQ);
#elif defined(__AVX2__) && !defined(ORTDATA_MIMIC_AVX512)
  if constexpr (is_single) return _mm256_movemask_ps((V)(x != 0));
  if constexpr (!is_single) return _mm256_movemask_pd((V)(x != 0));
#else
  Bits<V> bits{};
#pragma GCC unroll 16
  for (int lane = 0; lane < kVectorBytes / (is_single ? 4 : 8); ++lane) bits[lane] = 1 << lane;
  return total((x != 0) & bits);
#endif
}

// A place in some rows. It is a whole vector wide, or else `count` elements.
template <class T, bool IsWhole>
struct Place {
  Int index, count;

  ORTDATA_INLINE Vector<T> read(const T* row) const {
    return IsWhole ? load(row + index) : load_some(row + index, count);
  }
  ORTDATA_INLINE void write(T* row, Vector<T> value) const {
    IsWhole ? store(row + index, value) : store_some(row + index, value, count);
  }
  // The value, with `filler` in the lanes past the rows' end.
  ORTDATA_INLINE Vector<T> only(Vector<T> value, T filler = 0) const {
    return IsWhole ? value : first_lanes<T>(count) ? value : splat(filler);
  }
};

// Calls `visit(place)` along rows of this length.
template <class T, class Visit>
ORTDATA_INLINE void along(Int length, Visit visit) {
  Int index = 0;
  for (; index + kLanes<T> <= length; index += kLanes<T>) visit(Place<T, true>{index, kLanes<T>});
  if (index < length) visit(Place<T, false>{index, length - index});
}

// The sum of `term(place)` along rows of this length.
template <class T, class Term>
ORTDATA_INLINE double sum_along(Int length, Term term) {
  constexpr Int lanes = kLanes<T>, piece = 4096;
  double result = 0;
  // In pieces, so that the rounding error does not grow with the length.
  for (Int index = 0; index < length;) {
    const Int end = index + piece < length ? index + piece : length;
    Vector<T> sums[4] = {};
    for (; index + 4 * lanes <= end; index += 4 * lanes) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) sums[i] += term(Place<T, true>{index + i * lanes, lanes});
    }
    for (; index < end; index += lanes) {
      const Place<T, false> place{index, end - index < lanes ? end - index : lanes};
      sums[0] += place.only(term(place));
    }
    result += total((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return result;
}

// Adds two products of bytes to each lane of `sum`. Those of a are below 128, and b's are signed.
ORTDATA_INLINE Vector<std::int16_t> madd_bytes(Vector<std::int32_t> a, Vector<std::int32_t> b,
                                               Vector<std::int16_t> sum) {
  using Halves = Vector<std::int16_t>;
#if defined(__AVX512F__)
  sum += (Halves)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__) && !defined(ORTDATA_MIMIC_AVX512)
  sum += (Halves)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
#else
  sum += ((Halves)a & 255) * ((Halves)((Vector<std::uint16_t>)b << 8) >> 8) +
         ((Halves)a >> 8) * ((Halves)b >> 8);
#endif
#if defined(__SSE2__) && !defined(ORTDATA_MIMIC_AVX512)
  // Or the compiler puts the additions off, and runs out of registers.
  asm("" : "+v"(sum));
#endif
  return sum;
}

// The sum of each two neighbouring lanes.
ORTDATA_INLINE Vector<std::int32_t> add_halves(Vector<std::int16_t> x) {
  using Words = Vector<std::int32_t>;
#if defined(__AVX512F__)
  return (Words)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1));
#elif defined(__AVX2__) && !defined(ORTDATA_MIMIC_AVX512)
  return (Words)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1));
#else
  return ((Words)((Vector<std::uint32_t>)x << 16) >> 16) + ((Words)x >> 16);
#endif
}

// The nearest bfloat16, as a float. Ties go to even.
ORTDATA_INLINE Vector<float> round_to_bfloat16(Vector<float> x) {
  const auto bits = (Vector<std::uint32_t>)x;
  return x == x ? (Vector<float>)((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000)
                : splat(__builtin_nanf(""));
}

// A lane may hold a pair of bfloat16, with the first in its upper half. The dot product of pairs
// gives the bits of two multiply-adds in their order.
#if defined(__AVX512F__)
#define ORTDATA_BFLOAT16
// Whether that dot product beats the multiply-adds. By Intel's published peaks, its own does not.
inline bool has_bfloat16() { return processor().avx512_bfloat16 && processor().is_amd; }

// Not the intrinsics, which would let the compiler assume the instructions everywhere.
ORTDATA_INLINE Vector<float> madd_pairs(Vector<float> a, Vector<float> b, Vector<float> sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// The lanes of a and then those of b, in bfloat16.
ORTDATA_INLINE __m512i narrowed(Vector<float> a, Vector<float> b) {
  __m512i halves;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(a), "v"(b));
  return halves;
}

// Rounds the lanes of a and b, end to end, and pairs each two neighbours.
ORTDATA_INLINE Vector<float> pair_neighbours(Vector<float> a, Vector<float> b) {
  return (Vector<float>)_mm512_maskz_rol_epi32(0xFFFF, narrowed(a, b), 16);
}

// Rounds and pairs the same lanes of two vectors.
ORTDATA_INLINE Vector<float> pair_up(Vector<float> first, Vector<float> second) {
  const Vector<std::int32_t> lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const auto order = (__m512i)(lanes << 16 | (lanes + 16));
  return (Vector<float>)_mm512_permutexvar_epi16(order, narrowed(first, second));
}
#else
ORTDATA_INLINE Vector<float> madd_pairs(Vector<float> a, Vector<float> b, Vector<float> sum) {
  const auto left = (Vector<std::uint32_t>)a, right = (Vector<std::uint32_t>)b;
  sum += (Vector<float>)(left & 0xFFFF0000) * (Vector<float>)(right & 0xFFFF0000);
  return sum + (Vector<float>)(left << 16) * (Vector<float>)(right << 16);
}

ORTDATA_INLINE Vector<float> pair_up(Vector<float> first, Vector<float> second) {
  using Words = Vector<std::uint32_t>;
  return (Vector<float>)((Words)round_to_bfloat16(first) | (Words)round_to_bfloat16(second) >> 16);
}

struct OddLanes {
  static constexpr int at(int lane) { return 2 * lane + 1; }
};

ORTDATA_INLINE Vector<float> pair_neighbours(Vector<float> a, Vector<float> b) {
  return pair_up(shuffle<EvenLanes>(a, b), shuffle<OddLanes>(a, b));
}

#if defined(ORTDATA_MIMIC_AVX512)
#define ORTDATA_BFLOAT16
inline bool has_bfloat16() { return true; }
#else
inline bool has_bfloat16() { return false; }
#endif
#endif

}  // namespace ortdata
