// Elementary functions of vectors, right to a few units in the last place.
#pragma once

#include <limits>

#include "core/simd.h"

namespace ortdata {

template <class V>
constexpr bool kIsSingle = sizeof(Lane<V>) == 4;
template <class V>
constexpr int kMantissaBits = kIsSingle<V> ? 23 : 52;
template <class V>
constexpr int kExponentBias = kIsSingle<V> ? 127 : 1023;
template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

// ln(2) in two parts, of which the first has so few bits that its multiples are exact.
constexpr double kLn2High = 0.693359375, kLn2Low = -2.1219444005469058277e-4;

template <class V>
ORTDATA_INLINE V number(double value) {
  return splat(Lane<V>(value));
}

template <class V>
ORTDATA_INLINE V magnitude(V x) {
  if constexpr (std::is_integral_v<Lane<V>>) {
    return x < 0 ? -x : x;
  } else {
    return (V)((Bits<V>)x & std::numeric_limits<Lane<Bits<V>>>::max());
  }
}

template <class V>
ORTDATA_INLINE V with_sign_of(V sign, V positive) {
  return (V)((Bits<V>)positive | ((Bits<V>)sign & std::numeric_limits<Lane<Bits<V>>>::min()));
}

// Each gives b if either is NaN, as x86's one instruction does.
template <class V>
ORTDATA_INLINE V greater_of(V a, V b) {
  return a > b ? a : b;
}
template <class V>
ORTDATA_INLINE V lesser_of(V a, V b) {
  return a < b ? a : b;
}

// Of the C library, where no vector formula is worth its code.
template <class V>
ORTDATA_INLINE V by_lane(V x, double (*function)(double)) {
  for (int lane = 0; lane < kLanes<Lane<V>>; ++lane) x[lane] = function(x[lane]);
  return x;
}

constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

// The sum of Series::at(i) * x^(i - First), for i from First to Last.
template <class Series, int Last, int First = 0, class V>
ORTDATA_INLINE V polynomial(V x) {
  constexpr double coefficient = Series::at(First);
  if constexpr (First == Last) {
    return number<V>(coefficient);
  } else {
    return madd(polynomial<Series, Last, First + 1>(x), x, number<V>(coefficient));
  }
}

// Adding this leaves a small number's nearest integer in the lowest bits.
template <class V>
constexpr double kShifter = 1.5 * (Int(1) << kMantissaBits<V>);

template <class V>
ORTDATA_INLINE V power_of_two(Bits<V> exponent) {
  return (V)((exponent + kExponentBias<V>) << kMantissaBits<V>);
}

struct ExpSeries {
  static constexpr double at(int i) { return 1 / factorial(i + 1); }
};

// exp(x) is 2^exponent * (1 + result).
template <class V>
ORTDATA_INLINE V exp_fraction(V x, Bits<V>& exponent) {
  const V shifter = number<V>(kShifter<V>);
  const V shifted = madd(x, number<V>(1.4426950408889634), shifter), whole = shifted - shifter;
  exponent = (Bits<V>)shifted - (Bits<V>)shifter;
  const V rest = madd(whole, number<V>(-kLn2Low), madd(whole, number<V>(-kLn2High), x));
  return rest * polynomial < ExpSeries, kIsSingle<V> ? 6 : 12 > (rest);
}

// For x <= 0. What would be denormal is zero.
template <class V>
ORTDATA_INLINE V exp_of_negative(V x) {
  const V lowest = number<V>(kIsSingle<V> ? -87.3 : -708.3);
  Bits<V> exponent;
  const V fraction = exp_fraction(greater_of(lowest, x), exponent);
  const V scale = power_of_two<V>(exponent);
  return x < lowest ? V{} : madd(fraction, scale, scale);
}

template <class V>
ORTDATA_INLINE V exponential(V x) {
  const V limit = number<V>(kIsSingle<V> ? 105 : 746);
  Bits<V> exponent;
  const V fraction = exp_fraction(lesser_of(limit, greater_of(-limit, x)), exponent);
  // In two factors, so that it overflows and underflows where the true value does.
  const Bits<V> half = exponent >> 1;
  return (fraction + 1) * power_of_two<V>(half) * power_of_two<V>(exponent - half);
}

template <class V>
ORTDATA_INLINE V sigmoid(V x) {
  const V small = exp_of_negative(-magnitude(x));
  return (x > 0 ? number<V>(1) : small) / (small + 1);
}

template <class V>
ORTDATA_INLINE V hyperbolic_tangent(V x) {
  Bits<V> exponent;
  const V fraction = exp_fraction(lesser_of(number<V>(20), magnitude(x)) * 2, exponent);
  const V scale = power_of_two<V>(exponent), less_one = madd(fraction, scale, scale - 1);
  return with_sign_of(x, less_one / (less_one + 2));
}

struct ArtanhSeries {
  static constexpr double at(int i) { return 2.0 / (2 * i + 1); }
};

template <class V>
ORTDATA_INLINE V logarithm(V x) {
  using T = Lane<V>;
  const auto is_denormal = x < std::numeric_limits<T>::min();
  const Bits<V> bits = (Bits<V>)magnitude(is_denormal ? x * T(0x1p60) : x);
  // The mantissa is brought between sqrt(1/2) and sqrt(2).
  const Bits<V> exponent = (bits - (Bits<V>)number<V>(0.70710678118654752)) >> kMantissaBits<V>;
  const V mantissa = (V)(bits - (exponent << kMantissaBits<V>));
  const V shifter = number<V>(kShifter<V>), ratio = (mantissa - 1) / (mantissa + 1);
  const V whole = (V)((Bits<V>)shifter + exponent - (is_denormal & 60)) - shifter;
  const V series = ratio * polynomial < ArtanhSeries, kIsSingle<V> ? 4 : 10 > (ratio * ratio);
  const V result = madd(whole, number<V>(kLn2High), madd(whole, number<V>(kLn2Low), series));
  const V special = x == 0 ? splat(-kInfinity<T>) : x < 0 ? number<V>(__builtin_nan("")) : x;
  return ((x > 0) & (x < kInfinity<T>)) ? result : special;
}

template <class V>
ORTDATA_INLINE V softplus(V x) {
  const V small = exp_of_negative(-magnitude(x)), sum = small + 1;
  // The last term gives back what the sum has rounded away.
  return greater_of(V{}, x) + (logarithm(sum) + (small - (sum - 1)) / sum);
}

template <int Offset>
struct SineSeries {
  static constexpr double at(int i) { return (i % 2 ? -1 : 1) / factorial(2 * i + Offset); }
};

// sin(x + Quarters * pi / 2)
template <int Quarters, class V>
ORTDATA_INLINE V sine(V x) {
  const auto is_large = magnitude(x) > 1000;
  if (!kIsSingle<V> || across(is_large, [](auto a, auto b) { return a | b; })) {
    return by_lane(x, [](double v) { return Quarters ? __builtin_cos(v) : __builtin_sin(v); });
  }
  const V shifter = number<V>(kShifter<V>);
  const V shifted = madd(x, number<V>(0.63661977236758134), shifter), whole = shifted - shifter;
  const Bits<V> quadrant = ((Bits<V>)shifted & 3) + Quarters;
  V rest = x;
  for (double part : {1.5703125, 4.837512969970703125e-4, 7.54978995489188216e-8}) {
    rest = madd(whole, number<V>(-part), rest);
  }
  const V square = rest * rest;
  const V result = (quadrant & 1) != 0 ? polynomial<SineSeries<0>, 5>(square)
                                       : polynomial<SineSeries<1>, 4>(square) * rest;
  return (quadrant & 2) != 0 ? -result : result;
}

// A least-squares fit of exp(x^2) erfc(x) / t, in t = 1 / (1 + 0.4 x), for x from 0 to 10.
struct ErfcFit {
  static constexpr double at(int i) {
    constexpr double fitted[] = {0.225637779,  0.226379082,  0.202369958,
                                 0.191414252,  0.0846038833, 0.0806832537,
                                 0.0905584395, -0.143588006, 0.0419414379};
    return fitted[i];
  }
};

// erfc(x) for x >= 0, given exp(-x^2).
template <class V>
ORTDATA_INLINE V complementary_error(V x, V bell) {
  if constexpr (kIsSingle<V>) {
    const V t = 1 / madd(x, number<V>(0.4), number<V>(1));
    return bell * t * polynomial<ErfcFit, 8>(t);
  } else {
    return by_lane(x, [](double v) { return __builtin_erfc(v); });
  }
}

struct ErfSeries {
  static constexpr double at(int i) {
    return (i % 2 ? -1.1283791670955126 : 1.1283791670955126) / (factorial(i) * (2 * i + 1));
  }
};

template <class V>
ORTDATA_INLINE V error_function(V x) {
  if constexpr (kIsSingle<V>) {
    const V size = magnitude(x), square = x * x;
    const V far = with_sign_of(x, 1 - complementary_error(size, exp_of_negative(-square)));
    return size < 0.6f ? x * polynomial<ErfSeries, 6>(square) : far;
  } else {
    return by_lane(x, [](double v) { return __builtin_erf(v); });
  }
}

// GELU is x times the gate.
template <class V>
struct GeluGate {
  V value, derivative;
};

template <class V>
ORTDATA_INLINE GeluGate<V> gelu_gate(V x) {
  using T = Lane<V>;
  const V bell = exp_of_negative(x * x * T(-0.5));
  const V tail = complementary_error(magnitude(x) * T(0.70710678118654752), bell) * T(0.5);
  return {x > 0 ? 1 - tail : tail, bell * T(0.39894228040143268)};
}

template <class V>
ORTDATA_INLINE GeluGate<V> gelu_tanh_gate(V x) {
  using T = Lane<V>;
  constexpr double linear = 2 * 0.79788456080286536, cubic = linear * 0.044715;
  const V square = x * x, gate = sigmoid(x * (square * T(cubic) + T(linear)));
  return {gate, gate * (1 - gate) * (square * T(3 * cubic) + T(linear))};
}

}  // namespace ortdata
