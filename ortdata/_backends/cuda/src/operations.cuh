// The operations of a chain, as in src/elementwise. Each writes to its last arguments.
// NVRTC has no standard headers, and compiles every function here for the device.

using Int64 = long long;

inline float infinity() { return __int_as_float(0x7f800000); }
inline float not_a_number() { return __int_as_float(0x7fffffff); }

// The upper half of a float, rounded to the nearest, with ties to even.
struct Bfloat16 {
  Bfloat16() = default;
  Bfloat16(float x) {
    const unsigned bits = __float_as_int(x);
    upper = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  operator float() const { return __int_as_float(unsigned(upper) << 16); }

  unsigned short upper;
};

// Integers wrap, which dropout's hash relies on, so they are added and multiplied without a sign.
inline unsigned wrapping(int x) { return x; }
inline unsigned long long wrapping(Int64 x) { return x; }
inline float wrapping(float x) { return x; }
inline double wrapping(double x) { return x; }

template <class T>
T sigmoid(T x) {
  return 1 / (1 + exp(-x));
}
template <class T>
T normal_cdf(T x) {
  return erfc(x * T(-0.7071067811865476)) / 2;
}
// Twice the argument of the approximate GELU's tanh is x * (kLinear + kCubic * x * x).
constexpr double kLinear = 1.5957691216057308, kCubic = kLinear * 0.044715;
template <class T>
T tanh_gate(T x) {
  return sigmoid(x * (T(kLinear) + T(kCubic) * x * x));
}
template <class T>
T tanh_gate_derivative(T x) {
  const T spread = tanh_gate(x) * tanh_gate(-x);
  return spread == 0 ? 0 : spread * (T(kLinear) + T(3 * kCubic) * x * x);
}

#define UNARY(Name, result) \
  template <class T>        \
  void Name(T x, T& y) {    \
    y = result;             \
  }
#define BINARY(Name, result)  \
  template <class T>          \
  void Name(T a, T b, T& y) { \
    y = result;               \
  }

UNARY(Identity, x)
UNARY(Square, x* x)
UNARY(Sqrt, sqrt(x))
UNARY(Neg, -wrapping(x))
UNARY(Abs, x <= 0 ? T(0 - wrapping(x)) : x)
UNARY(Sign, x != x ? x : T((x > 0) - (x < 0)))
UNARY(Exp, exp(x))
UNARY(Log, log(x))
UNARY(Sin, sin(x))
UNARY(Cos, cos(x))
UNARY(Erf, erf(x))
UNARY(Tanh, tanh(x))
UNARY(Sigmoid, sigmoid(x))
UNARY(Softplus, x > 0 ? x + log1p(exp(-x)) : log1p(exp(x)))
UNARY(Relu, x < 0 ? 0 : x)
UNARY(Gelu, x* normal_cdf(x))
UNARY(GeluDerivative, normal_cdf(x) + x * T(0.3989422804014327) * exp(x * x / -2))
UNARY(GeluTanh, x* tanh_gate(x))
UNARY(GeluTanhDerivative, tanh_gate(x) + x * tanh_gate_derivative(x))
UNARY(RoundToBfloat16, Bfloat16(x))
BINARY(Add, wrapping(a) + wrapping(b))
BINARY(Sub, wrapping(a) - wrapping(b))
BINARY(Mul, wrapping(a) * wrapping(b))
BINARY(Div, a / b)
BINARY(Max, a != a || a > b ? a : b)
BINARY(Min, a != a || a < b ? a : b)
BINARY(Pow, pow(a, b))
BINARY(Equal, a == b)
BINARY(Greater, a > b)
BINARY(GreaterOrEqual, a >= b)
BINARY(DivByPowerOfTwo, a / (T(1) << b))
BINARY(BitwiseAnd, a& b)
BINARY(BitwiseOr, a | b)
BINARY(BitwiseXor, a ^ b)

template <class T>
void MulAdd(T a, T b, T c, T& y) {
  y = a * b + c;
}

template <class T>
void Where(T condition, T a, T b, T& y) {
  y = condition != 0 ? a : b;
}

template <class T>
void Adam(T weight, T grad, T first, T second, T first_decay, T second_decay, T epsilon,
          T step_size, T& next_weight, T& next_first, T& next_second) {
  next_first = first * first_decay + grad;
  next_second = second * second_decay + grad * grad;
  next_weight = weight - next_first / (sqrt(next_second) + epsilon) * step_size;
}
