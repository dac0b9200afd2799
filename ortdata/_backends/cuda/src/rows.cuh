// Softmax, cross-entropy and the norms, with a team for each row of a dense matrix.
// An input is a function of an element's position.

template <class T>
struct Exponentials {
  template <class Row, class Load>
  Exponentials(const Row& row, const Load& x) {
    largest = row.template largest<T>(x);
    sum = row.template sum<T>([&](int i) { return exp(x(i) - largest); });
  }

  T probability(T x) const { return exp(x - largest) / sum; }
  T log_probability(T x) const { return x - largest - log(sum); }

  T largest, sum;
};

template <int kRows, int kLength, int kTeam, class Load, class T>
void softmax(int block, Load input, T* y, bool takes_log) {
  const Team<kRows, kLength, kTeam> row(block);
  const auto x = row.hold(input);
  const Exponentials<T> found(row, x);
  y += row.item * kLength;
  row.each(
      [&](int i) { y[i] = takes_log ? found.log_probability(x(i)) : found.probability(x(i)); });
}

// Each row's loss, and its derivative in the logits.
template <int kRows, int kLength, int kTeam, class Load, class Labels, class T>
void cross_entropy(int block, Load logits, Labels labels, T* losses, T* derivatives) {
  const Team<kRows, kLength, kTeam> row(block);
  const Int64 label = row.item < kRows ? labels(row.item) : 0;
  const auto x = row.hold(logits);
  const Exponentials<T> found(row, x);
  derivatives += row.item * kLength;
  row.each([&](int i) {
    derivatives[i] = found.probability(x(i)) - (i == label);
    if (i == within(label, kLength)) losses[row.item] = -found.log_probability(x(i));
  });
}

// Gives the rows with a mean square of one, and the factor that each took.
template <int kRows, int kLength, int kTeam, class Load, class T>
void standardise(int block, Load input, T* unit, T* factors, double epsilon, bool centres) {
  const Team<kRows, kLength, kTeam> row(block);
  const auto x = row.hold(input);
  const T mean = centres ? row.template sum<T>(x) / kLength : 0;
  const T squares = row.template sum<T>([&](int i) { return (x(i) - mean) * (x(i) - mean); });
  const T factor = 1 / sqrt(squares / kLength + T(epsilon));
  unit += row.item * kLength;
  row.each([&](int i) { unit[i] = (x(i) - mean) * factor; });
  if (row.is_leader()) factors[row.item] = factor;
}

template <int kRows, int kLength, int kTeam, class Grads, class Units, class Factors, class T>
void standardise_gradient(int block, Grads grads, Units units, Factors factors, T* result,
                          bool centres) {
  const Team<kRows, kLength, kTeam> row(block);
  const T factor = row.item < kRows ? factors(row.item) : 0;
  const auto grad = row.hold(grads);
  const auto unit = row.hold(units);
  const T mean = centres ? row.template sum<T>(grad) / kLength : 0;
  const T outward = row.template sum<T>([&](int i) { return grad(i) * unit(i); }) / kLength;
  result += row.item * kLength;
  row.each([&](int i) { result[i] = (grad(i) - (unit(i) * outward + mean)) * factor; });
}
