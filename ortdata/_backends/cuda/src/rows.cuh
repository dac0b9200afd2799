// Softmax, cross-entropy and the norms, with a team for each row of a dense matrix.

template <class T>
struct Exponentials {
  template <class Row>
  Exponentials(const Row& row, const T* x) {
    largest = row.template largest<T>([&](int i) { return x[i]; });
    sum = row.template sum<T>([&](int i) { return exp(x[i] - largest); });
  }

  T probability(T x) const { return exp(x - largest) / sum; }
  T log_probability(T x) const { return x - largest - log(sum); }

  T largest, sum;
};

template <int kRows, int kLength, int kTeam, class T>
void softmax(int block, const T* x, T* y, bool takes_log) {
  const Team<kRows, kLength, kTeam> row(block);
  x += row.item * kLength, y += row.item * kLength;
  const Exponentials<T> found(row, x);
  row.each(
      [&](int i) { y[i] = takes_log ? found.log_probability(x[i]) : found.probability(x[i]); });
}

// Each row's loss, and its derivative in the logits.
template <int kRows, int kLength, int kTeam, class T>
void cross_entropy(int block, const T* x, const Int64* labels, T* losses, T* derivatives) {
  const Team<kRows, kLength, kTeam> row(block);
  x += row.item * kLength, derivatives += row.item * kLength;
  const Exponentials<T> found(row, x);
  row.each([&](int i) { derivatives[i] = found.probability(x[i]) - (i == labels[row.item]); });
  if (row.is_leader()) {
    losses[row.item] = -found.log_probability(x[within(labels[row.item], kLength)]);
  }
}

// Gives the rows with a mean square of one, and the factor that each took.
template <int kRows, int kLength, int kTeam, class T>
void standardise(int block, const T* x, T* unit, T* factors, double epsilon, bool centres) {
  const Team<kRows, kLength, kTeam> row(block);
  x += row.item * kLength, unit += row.item * kLength;
  const T mean = centres ? row.template sum<T>([&](int i) { return x[i]; }) / kLength : 0;
  const T squares = row.template sum<T>([&](int i) { return (x[i] - mean) * (x[i] - mean); });
  const T factor = 1 / sqrt(squares / kLength + T(epsilon));
  row.each([&](int i) { unit[i] = (x[i] - mean) * factor; });
  if (row.is_leader()) factors[row.item] = factor;
}

template <int kRows, int kLength, int kTeam, class T>
void standardise_gradient(int block, const T* grad, const T* unit, const T* factors, T* result,
                          bool centres) {
  const Team<kRows, kLength, kTeam> row(block);
  grad += row.item * kLength, unit += row.item * kLength, result += row.item * kLength;
  const T mean = centres ? row.template sum<T>([&](int i) { return grad[i]; }) / kLength : 0;
  const T outward = row.template sum<T>([&](int i) { return grad[i] * unit[i]; }) / kLength;
  row.each([&](int i) { result[i] = (grad[i] - (unit[i] * outward + mean)) * factors[row.item]; });
}
