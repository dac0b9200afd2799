#include "elementwise/operations.h"

#include <array>

#include "core/functions.h"

namespace ortdata {
namespace {

template <class V>
using IfVector = std::enable_if_t<!std::is_class_v<V>, V>;

template <class V>
ORTDATA_INLINE V truth(Bits<V> mask) {
  return (V)(mask & (Bits<V>)number<V>(1));
}
template <class V>
ORTDATA_INLINE IfVector<V> squared(V x) {
  return x * x;
}
template <class V>
ORTDATA_INLINE IfVector<V> maximum(V a, V b) {
  return a != a ? a : greater_of(a, b);
}
template <class V>
ORTDATA_INLINE IfVector<V> minimum(V a, V b) {
  return a != a ? a : lesser_of(a, b);
}
template <class V>
ORTDATA_INLINE IfVector<V> sign(V x) {
  return x != x ? x : truth<V>(x > 0) - truth<V>(x < 0);
}

template <class V>
ORTDATA_INLINE V power(V base, V exponent) {
  for (int lane = 0; lane < kLanes<Lane<V>>; ++lane)
    base[lane] = std::pow(base[lane], exponent[lane]);
  return base;
}

// `x` are the inputs. An operation gives its result, or writes several to `y`.
#define OPERATION(Name, Inputs, result)                  \
  struct Name {                                          \
    static constexpr const char* name = #Name;           \
    static constexpr int inputs = Inputs, outputs = 1;   \
    template <class V>                                   \
    static ORTDATA_INLINE void apply(const V* x, V* y) { \
      y[0] = result;                                     \
    }                                                    \
  }

OPERATION(Identity, 1, x[0]);
OPERATION(Add, 2, x[0] + x[1]);
OPERATION(Sub, 2, x[0] - x[1]);
OPERATION(Mul, 2, x[0] * x[1]);
OPERATION(Div, 2, x[0] / x[1]);
OPERATION(MulAdd, 3, madd(x[0], x[1], x[2]));
OPERATION(Square, 1, squared(x[0]));
OPERATION(Sqrt, 1, square_root(x[0]));
OPERATION(Neg, 1, -x[0]);
OPERATION(Abs, 1, magnitude(x[0]));
OPERATION(Sign, 1, sign(x[0]));
OPERATION(Max, 2, maximum(x[0], x[1]));
OPERATION(Min, 2, minimum(x[0], x[1]));
OPERATION(Pow, 2, power(x[0], x[1]));
OPERATION(Exp, 1, exponential(x[0]));
OPERATION(Log, 1, logarithm(x[0]));
OPERATION(Sin, 1, sine<0>(x[0]));
OPERATION(Cos, 1, sine<1>(x[0]));
OPERATION(Erf, 1, error_function(x[0]));
OPERATION(Tanh, 1, hyperbolic_tangent(x[0]));
OPERATION(Sigmoid, 1, sigmoid(x[0]));
OPERATION(Softplus, 1, softplus(x[0]));
OPERATION(Relu, 1, greater_of(V{}, x[0]));
OPERATION(Gelu, 1, x[0] * gelu_gate(x[0]).value);
OPERATION(GeluDerivative, 1, madd(x[0], gelu_gate(x[0]).derivative, gelu_gate(x[0]).value));
OPERATION(GeluTanh, 1, x[0] * gelu_tanh_gate(x[0]).value);
OPERATION(GeluTanhDerivative, 1,
          madd(x[0], gelu_tanh_gate(x[0]).derivative, gelu_tanh_gate(x[0]).value));
OPERATION(RoundToBfloat16, 1, round_to_bfloat16(x[0]));
OPERATION(Equal, 2, truth<V>(x[0] == x[1]));
OPERATION(Greater, 2, truth<V>(x[0] > x[1]));
OPERATION(GreaterOrEqual, 2, truth<V>(x[0] >= x[1]));
OPERATION(Where, 3, x[0] != 0 ? x[1] : x[2]);
OPERATION(DivByPowerOfTwo, 2,
          (x[0] < 0 ? x[0] + ((number<V>(1) << (x[1] & 63)) - 1) : x[0]) >> (x[1] & 63));
OPERATION(BitwiseAnd, 2, x[0] & x[1]);
OPERATION(BitwiseOr, 2, x[0] | x[1]);
OPERATION(BitwiseXor, 2, x[0] ^ x[1]);

struct Adam {
  static constexpr const char* name = "Adam";
  static constexpr int inputs = 8, outputs = 3;
  template <class V>
  static ORTDATA_INLINE void apply(const V* x, V* y) {
    const V weight = x[0], grad = x[1], epsilon = x[6], step_size = x[7];
    y[1] = madd(x[2], x[4], grad);
    y[2] = madd(x[3], x[5], squared(grad));
    y[0] = weight - y[1] / (square_root(y[2]) + epsilon) * step_size;
  }
};

template <class Op, class T>
void run(const Slot* slots, const int* operands, Int vectors) {
  constexpr int count = Op::inputs + Op::outputs;
  Slot at[count];
#pragma GCC unroll 16
  for (int i = 0; i < count; ++i) at[i] = slots[operands[i]];
  for (Int index = 0; index < vectors; ++index) {
    Vector<T> x[Op::inputs], y[Op::outputs];
#pragma GCC unroll 16
    for (int i = 0; i < Op::inputs; ++i) {
      x[i] = load(reinterpret_cast<const T*>(at[i].data));
      at[i].data += at[i].step;
    }
    Op::apply(x, y);
#pragma GCC unroll 16
    for (int i = 0; i < Op::outputs; ++i) {
      store(reinterpret_cast<T*>(at[Op::inputs + i].data) + index * kLanes<T>, y[i]);
    }
  }
}

template <class Op, class T>
void bound(Interval* slots, const int* operands) {
  Bound<T> x[Op::inputs], y[Op::outputs];
  for (int i = 0; i < Op::inputs; ++i) x[i] = slots[operands[i]];
  Op::apply(x, y);
  for (int i = 0; i < Op::outputs; ++i) slots[operands[Op::inputs + i]] = y[i];
}

template <class T, class... Ops>
constexpr std::array<Operation, sizeof...(Ops)> kBounded = {
    Operation{Ops::name, Ops::inputs, Ops::outputs, run<Ops, T>, bound<Ops, T>}...};

template <class T, class... Ops>
constexpr std::array<Operation, sizeof...(Ops)> kPlain = {
    Operation{Ops::name, Ops::inputs, Ops::outputs, run<Ops, T>, nullptr}...};

template <class... Tables>
const Operation* among(std::string_view name, const Tables&... tables) {
  const Operation* found = nullptr;
  const auto search = [&](const auto& table) {
    for (const Operation& operation : table) found = name == operation.name ? &operation : found;
  };
  (search(tables), ...);
  return found;
}

template <class T>
const Operation* of_floats(std::string_view name) {
  return among(
      name,
      kBounded<T, Identity, Add, Sub, Mul, Div, MulAdd, Square, Sqrt, Neg, Sign, Max, Min, Adam>,
      kPlain<T, Abs, Pow, Exp, Log, Sin, Cos, Erf, Tanh, Sigmoid, Softplus, Relu, Gelu,
             GeluDerivative, GeluTanh, GeluTanhDerivative, Equal, Greater, GreaterOrEqual, Where>);
}

template <class T>
const Operation* of_integers(std::string_view name) {
  return among(
      name, kPlain<T, Identity, Add, Sub, Mul, Neg, Abs, Max, Min, Equal, Greater, GreaterOrEqual,
                   Where, BitwiseAnd, BitwiseOr, BitwiseXor, DivByPowerOfTwo>);
}

}  // namespace

const Operation& Operation::find(std::string_view name, Type type) {
  const Operation* found = type == Type::kFloat    ? of_floats<float>(name)
                           : type == Type::kDouble ? of_floats<double>(name)
                           : type == Type::kInt32  ? of_integers<std::int32_t>(name)
                                                   : of_integers<std::int64_t>(name);
  if (!found && type == Type::kFloat) found = among(name, kBounded<float, RoundToBfloat16>);
  if (!found) fail("there is no operation %.*s for this type", int(name.size()), name.data());
  return *found;
}

}  // namespace ortdata
