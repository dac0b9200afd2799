// softmax(scale * q k' + bias) v, for a band of queries at a time, over the keys that the band can
// see. No matrix of scores is kept: the gradient computes each band's again.
//
// A query's sums run over its keys in an order that their places alone decide. So its result
// depends neither on the other queries nor on the threads.
#include "core/functions.h"
#include "core/kernel.h"
#include "kernels/copy.h"
#include "kernels/gemm.h"

namespace ortdata {
namespace {

constexpr Int kLeastBand = 24, kMostBand = 96, kKeyBlock = 256;
// A head of a long row is cut into chunks of about so many queries.
constexpr Int kChunk = 128;
// No score makes up for a bias this far below its query's largest.
constexpr double kOutOfSight = 1e8;

struct Span {
  Int first = 0, last = 0;

  Int size() const { return last - first; }
};

// The queries or the keys of one row, which lie side by side from `first` on.
struct Steps {
  Int first, count;
  // Null if every step is there.
  const Int* positions;
  Int row_start;

  Int operator[](Int index) const { return positions ? positions[index] - row_start : index; }
  bool has_holes() const { return count && (*this)[count - 1] - (*this)[0] >= count; }
};

// The positions that take part, each as `row * steps + step`. With no list, all do.
struct Listing {
  Int steps;
  View list;

  explicit Listing(Arguments& arguments)
      : steps(arguments.integer()), list(arguments.optional_view()) {
    require(steps >= 0 && (!list || (list.type == Type::kInt64 && list.is_dense())),
            "a list of positions");
  }

  Int size() const { return list ? list.size() : steps; }
  Int longest() const { return std::min(size(), steps); }

  void check(const Context& context, Int rows) const {
    const Int* positions = context.data<Int>(list);
    for (Int i = 0; list && i < list.size(); ++i) {
      const Int position = positions[i];
      if (position < 0 || !steps || position / steps >= rows)
        fail("position %lld is out of range", static_cast<long long>(position));
      require(i == 0 || positions[i - 1] < position, "positions in ascending order");
    }
  }

  Steps of(const Context& context, Int row) const {
    if (!list) return {0, steps, nullptr, 0};
    const Int *all = context.data<Int>(list), *end = all + list.size();
    const Int* first = std::lower_bound(all, end, row * steps);
    return {first - all, std::lower_bound(first, end, (row + 1) * steps) - first, first,
            row * steps};
  }
};

// q is (..., heads, queries, depth), k is (..., groups, keys, depth), and v is (..., groups, keys,
// width). The leading axes count the rows. Listed positions have one axis for all rows, so the
// leading strides are then zero.
template <class T>
struct Attention {
  View q, k, v;
  // Optional, and looked up by position in (..., heads, steps of queries, steps of keys). A score
  // is multiplied by its gate. Dropout keeps a share if its two words' product is over `threshold`.
  View bias, gate, query_words, key_words;
  Listing queries, keys;
  // With a cap, a score is cap * tanh(scale * q k').
  T scale, cap;
  // Whether a query that is masked throughout gives zeros, and not NaN.
  bool spares_masked_rows;
  std::int32_t threshold;
  T kept_scale;
  int outer;
  // A chunk takes every so many bands, which evens out the work under a causal mask.
  Int rows, heads, groups, depth, width, chunks;
  // The cycles of the forward pass.
  double work;

  explicit Attention(Arguments& arguments)
      : q(arguments.view(kTypeOf<T>)),
        k(arguments.view(q.type)),
        v(arguments.view(q.type)),
        bias(arguments.optional_view()),
        gate(arguments.optional_view()),
        query_words(arguments.optional_view()),
        key_words(arguments.optional_view()),
        queries(arguments),
        keys(arguments),
        scale(arguments.real()),
        cap(arguments.real()),
        spares_masked_rows(arguments.integer()),
        threshold(arguments.integer()),
        kept_scale(arguments.real()),
        outer(q.rank - 3) {
    require(outer >= 0 && k.rank == q.rank && v.rank == q.rank,
            "queries, keys and values of one rank");
    rows = q.size(0, outer), heads = q.shape[outer], groups = k.shape[outer];
    depth = q.shape[outer + 2], width = v.shape[outer + 2];
    require(groups ? heads >= groups && heads % groups == 0 : !heads, "heads in equal groups");
    require(fits(q, heads, queries.size(), depth) && is_plain(k, groups, keys.size(), depth) &&
                is_plain(v, groups, keys.size(), width),
            "keys and values that fit");
    for (const View* table : {&bias, &gate})
      require(!*table || fits(*table, heads, queries.steps, keys.steps), "a mask that fits");
    for (const View* words : {&query_words, &key_words}) {
      require(*words ? fits(*words, heads, queries.steps, keys.steps, Type::kInt32)
                     : !query_words && !key_words,
              "a dropout mask that fits");
    }
    chunks = std::max<Int>(queries.longest() / kChunk, 1);
    work =
        double(rows) * heads * per_row(queries) * per_row(keys) * (2 + (depth + width) / kLanes<T>);
  }

  double per_row(const Listing& listing) const {
    return listing.size() / (listing.list ? std::max<double>(rows, 1) : 1);
  }

  void check(const Context& context) const {
    queries.check(context, rows), keys.check(context, rows);
  }

  bool fits(const View& view, Int count, Int steps, Int columns, Type type = kTypeOf<T>) const {
    return view.type == type && view.rank == q.rank &&
           std::equal(q.shape, q.shape + outer, view.shape) && view.shape[outer] == count &&
           view.shape[outer + 1] == steps && view.shape[outer + 2] == columns;
  }

  bool is_plain(const View& view, Int count, Int steps, Int columns) const {
    return fits(view, count, steps, columns) &&
           (columns <= 1 || !view.size() || view.strides[outer + 2] == 1);
  }

  View read_result(Arguments& arguments, Int count, const Listing& listing, Int columns) const {
    const View view = arguments.view();
    require(is_plain(view, count, listing.size(), columns), "a result that fits");
    return view;
  }
};

// An odd number of vectors, so that the rows of a matrix do not compete for the cache's sets.
template <class T>
Int padded(Int length) {
  return (ceil_div(length, kLanes<T>) | 1) * kLanes<T>;
}

// Writes x transposed, with zeros up to whole vectors in both directions.
template <class T>
void pack_transposed(Matrix<T> x, Int rows, Int columns, T* to) {
  constexpr int lanes = kLanes<T>;
  const Int stride = padded<T>(rows);
  for (Int row = 0; row < rows; row += lanes) {
    along<T>(columns, [&](auto at) {
      Vector<T> block[lanes];
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i)
        block[i] = row + i < rows ? at.read(x.data + (row + i) * x.row_stride) : Vector<T>{};
      transpose(block);
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) store(to + (at.index + i) * stride + row, block[i]);
    });
  }
}

// The memory of each thread.
template <class T>
struct Scratch {
  // Copies of one head's keys or values.
  Workspace keys, values, mixed;
  // With a row for each query of a band.
  Workspace shares, kept, derivatives, gradients;
  Workspace gathered, sights, gemm;

  Scratch(Arguments& arguments, const Attention<T>& at, int threads, bool is_backward) {
    const auto of = [&](Int count) { return arguments.workspace(threads, count * sizeof(T)); };
    const Int length = padded<T>(at.keys.longest()), widest = std::max(at.depth, at.width);
    const Int matrix = length * round_up(widest, kLanes<T>);
    const Int band = length * std::min(kMostBand, at.queries.longest());
    keys = of(matrix), values = of(matrix * is_backward), mixed = of(matrix);
    shares = of(band), kept = of(band * bool(at.key_words));
    derivatives = of(band * (at.gate || at.cap)), gradients = of(band * is_backward);
    gathered = of(length);
    sights =
        arguments.workspace(threads, ceil_div(at.queries.longest(), kLeastBand) * sizeof(Span));
    const Int longest = std::max({length, widest, kMostBand});
    gemm = arguments.workspace(threads, gemm_workspace(longest, longest, sizeof(T)));
  }
};

// Some queries of one head, and the keys that any of them can see.
struct Band {
  Span queries, keys;
};

// Where the backward pass writes. That of the bias is optional, and has each score's.
struct Gradients {
  View q, k, v, bias;
};

// One thread's work, a chunk of a head of a row at a time.
template <class T>
class Worker {
 public:
  Worker(const Context& context, const Attention<T>& at, const Scratch<T>& scratch, int thread)
      : context_(context), at_(at), scratch_(scratch), thread_(thread) {}

  void forward(Int row, Int head, Int chunk, const View& y) {
    if (move_to(row, head) && queries_.count) {
      key_columns_ = as_columns(at_.k, scratch_.keys);
      choose_mixed(at_.v);
    }
    for (Int index = chunk; index * band_size_ < queries_.count; index += at_.chunks) {
      const Band band = band_at(index);
      mix(band, softmax(band), y, 1);
    }
  }

  // Unless it `starts` them, it adds to the gradients of the keys and values.
  void backward(Int row, Int head, Int chunk, bool starts, const View& grad, const Gradients& to) {
    if (move_to(row, head)) {
      key_columns_ = as_columns(at_.k, scratch_.keys);
      value_columns_ = as_columns(at_.v, scratch_.values);
      choose_mixed(at_.k);
    }
    if (starts) reached_ = 0;
    for (Int index = chunk; index * band_size_ < queries_.count; index += at_.chunks) {
      const Band band = band_at(index);
      const T* kept = softmax(band);
      T* gradients = memory(scratch_.gradients);
      compare(band, grad, value_columns_, gradients, 1);
      softmax_gradient(band, kept, gradients);
      if (to.bias) scatter(band, gradients, to.bias);
      if (at_.cap || at_.gate) undo_cap_and_gate(band, gradients);
      const T scale = at_.scale * (at_.cap ? at_.cap : 1);
      mix(band, gradients, to.q, scale);
      clear_up_to(band.keys.first, to.k, to.v);
      add_to_keys(band, kept, grad, to.v, 1);
      add_to_keys(band, gradients, at_.q, to.k, scale);
      reached_ = std::max(reached_, band.keys.last);
    }
    clear_up_to(keys_.count, to.k, to.v);
  }

 private:
  static constexpr int lanes = kLanes<T>;

  template <class U = T>
  U* memory(const Workspace& workspace) const {
    return context_.template data<U>(workspace, thread_);
  }

  template <class U = T>
  U* start(const View& view, Int head) const {
    return context_.template data<U>(view) + view.offset_of(row_, at_.outer) +
           head * view.strides[at_.outer];
  }

  Int step_of(const View& view) const { return view.strides[at_.outer + 1]; }

  T* query_in(const View& view, Int query) const {
    return start(view, head_) + (queries_.first + query) * step_of(view);
  }

  T* key_in(const View& view, Int key) const {
    return start(view, group_) + (keys_.first + key) * step_of(view);
  }

  Matrix<T> of_queries(const View& view, const Band& band) const {
    return {query_in(view, band.queries.first), step_of(view), view.strides[at_.outer + 2]};
  }

  Matrix<T> of_keys(const View& view) const { return {key_in(view, 0), step_of(view)}; }

  // Tells whether the keys and values are others than before.
  bool move_to(Int row, Int head) {
    const Int group = head / (at_.heads / at_.groups), before = head_;
    const bool is_new_row = row != row_, is_new_group = is_new_row || group != group_;
    row_ = row, head_ = head, group_ = group;
    if (is_new_row) {
      queries_ = at_.queries.of(context_, row), keys_ = at_.keys.of(context_, row);
      has_holes_ = keys_.has_holes();
      // Narrow bands follow a causal mask more closely, and wide ones make faster matmuls.
      const bool may_be_causal = at_.bias && step_of(at_.bias);
      band_size_ = std::clamp(round_up(queries_.count / 8, 12),
                              may_be_causal ? kLeastBand : kMostBand, kMostBand);
    }
    if (at_.bias && (is_new_row || (head != before && at_.bias.strides[at_.outer]))) {
      std::fill_n(memory<Span>(scratch_.sights), ceil_div(queries_.count, band_size_),
                  Span{-1, -1});
    }
    return is_new_group;
  }

  // A lone query, as in attention pooling, does not repay a transposed copy.
  bool is_pooling() const { return at_.queries.steps == 1; }

  Matrix<T> as_columns(const View& view, const Workspace& copy) const {
    if (is_pooling()) return of_keys(view).transposed();
    pack_transposed(of_keys(view), keys_.count, view.shape[at_.outer + 2], memory(copy));
    return {memory(copy), padded<T>(keys_.count)};
  }

  // What `mix` sums. If many queries read it, then from a copy whose rows lie side by side.
  void choose_mixed(const View& view) {
    mixed_ = of_keys(view);
    if (queries_.count * (at_.heads / at_.groups) <= kLeastBand) return;
    const Int columns = view.shape[at_.outer + 2], stride = round_up(columns, lanes);
    T* const copy = memory(scratch_.mixed);
    for (Int key = 0; key < keys_.count; ++key) {
      const T* from = mixed_.from(key, 0).data;
      along<T>(columns, [&](auto at) { store(copy + key * stride + at.index, at.read(from)); });
    }
    mixed_ = {copy, stride};
  }

  // A table's values for one query and these keys, side by side until the next call.
  template <class U>
  const U* look_up(const View& table, const U* head, Int query, Span keys) const {
    const U* values = head + queries_[query] * step_of(table);
    const Int stride = table.strides[at_.outer + 2];
    if (stride == 1 && !has_holes_ && keys.size()) return values + keys_[keys.first];
    U* gathered = memory<U>(scratch_.gathered);
    for (Int i = 0; i < keys.size(); ++i) gathered[i] = values[keys_[keys.first + i] * stride];
    return gathered;
  }

  // A query that is masked from every key sees them all.
  Span seen_by(Span queries) const {
    const T* head = start(at_.bias, head_);
    Span seen{keys_.count, 0};
    const Int first = queries.first, last = step_of(at_.bias) ? queries.last : first + 1;
    // From the last, which under a causal mask sees all that the others do.
    for (Int query = last - 1; query >= first && seen.size() < keys_.count; --query) {
      const T* bias = look_up(at_.bias, head, query, {0, keys_.count});
      Vector<T> most = splat(-kInfinity<T>);
      along<T>(keys_.count,
               [&](auto at) { most = greater_of(at.only(at.read(bias), -kInfinity<T>), most); });
      const T least = largest_of(most) - T(kOutOfSight);
      const auto visible = [&](Int key) {
        const Place<T, false> at{key, std::min<Int>(lanes, keys_.count - key)};
        return nonzero_lanes(at.only(at.read(bias) < least ? Vector<T>{} : splat<T>(1)));
      };
      for (Int key = 0; key < seen.first; key += lanes) {
        if (visible(key)) seen.first = key;
      }
      for (Int key = (keys_.count - 1) / lanes * lanes; key + lanes > seen.last; key -= lanes) {
        if (const auto found = visible(key)) {
          seen.last = std::max(seen.last, key + 64 - __builtin_clzll(found));
          break;
        }
      }
    }
    return seen;
  }

  // What a band sees is kept for the heads that share its bias.
  Band band_at(Int index) const {
    const Span queries{index * band_size_, std::min((index + 1) * band_size_, queries_.count)};
    if (!at_.bias) return {queries, {0, keys_.count}};
    Span& sight = memory<Span>(scratch_.sights)[index];
    if (sight.first < 0) sight = seen_by(queries);
    return {queries, sight};
  }

  static T largest_of(Vector<T> x) {
    return across(x, [](auto a, auto b) { return greater_of(a, b); });
  }

  void run(Matmul<T> matmul, bool is_cached) const {
    matmul.reads_b_in_place = is_cached;
    multiply(matmul, memory(scratch_.gemm));
  }

  // The dot products of the band's rows of x with its keys or values, up to a whole vector.
  void compare(const Band& band, const View& x, Matrix<T> columns, T* to, T alpha) const {
    const Int count = band.keys.size(), whole = round_up(count, lanes);
    if (is_pooling()) std::fill(to + count, to + whole, 0);
    run({band.queries.size(),
         is_pooling() ? count : whole,
         x.shape[at_.outer + 2],
         of_queries(x, band),
         columns.from(0, band.keys.first),
         to,
         padded<T>(count),
         {},
         alpha},
        true);
  }

  // Each query's weighted sum of the keys or values.
  void mix(const Band& band, const T* weights, const View& result, T alpha) const {
    const Int columns = result.shape[at_.outer + 2];
    Int key = band.keys.first;
    do {
      const Int last = std::min(round_up(key + 1, kKeyBlock), band.keys.last);
      const Matrix<T> some{weights + key - band.keys.first, padded<T>(band.keys.size())};
      Matmul<T> matmul{band.queries.size(),
                       columns,
                       last - key,
                       some,
                       mixed_.from(key, 0),
                       query_in(result, band.queries.first),
                       step_of(result),
                       {},
                       alpha};
      run(key == band.keys.first ? matmul : matmul.accumulating(), true);
      key = last;
    } while (key < band.keys.last);
  }

  // Adds each key's weighted sum of the band's rows of x.
  void add_to_keys(const Band& band, const T* weights, const View& x, const View& result,
                   T alpha) const {
    const Int count = band.keys.size(), columns = result.shape[at_.outer + 2];
    const Int written = std::min(reached_ - band.keys.first, count);
    const Matmul<T> whole{count,
                          columns,
                          band.queries.size(),
                          {weights, 1, padded<T>(count)},
                          of_queries(x, band),
                          key_in(result, band.keys.first),
                          step_of(result),
                          {},
                          alpha};
    if (written) run(part_of(whole, 0, written, 0, columns).accumulating(), false);
    if (written < count) run(part_of(whole, written, count, 0, columns), false);
  }

  void clear_up_to(Int key, const View& grad_k, const View& grad_v) {
    for (; reached_ < key; ++reached_) {
      std::fill_n(key_in(grad_k, reached_), at_.depth, 0);
      std::fill_n(key_in(grad_v, reached_), at_.width, 0);
    }
  }

  // Leaves the shares in the scratch, and gives them after dropout. Each pass takes all the
  // queries, so that the processor need not wait for one short row's maximum or sum.
  const T* softmax(const Band& band) const {
    const Int rows = band.queries.size(), count = band.keys.size(), stride = padded<T>(count);
    T *const shares = memory(scratch_.shares), largest[kMostBand], factors[kMostBand];
    compare(band, at_.q, key_columns_, shares, at_.scale);
    if (at_.cap || at_.gate) cap_and_gate(band);
    const T* head = at_.bias ? start(at_.bias, head_) : nullptr;
    for (Int i = 0; i < rows; ++i) {
      const T* bias = head ? look_up(at_.bias, head, band.queries.first + i, band.keys) : nullptr;
      T* row = shares + i * stride;
      Vector<T> most = splat(-kInfinity<T>);
      along<T>(count, [&](auto at) {
        Vector<T> score = load(row + at.index);
        if (bias) score += at.read(bias);
        store(row + at.index, score = at.only(score, -kInfinity<T>));
        most = greater_of(score, most);
      });
      largest[i] = largest_of(most);
    }
    for (Int i = 0; i < rows; ++i) {
      const bool is_spared = at_.spares_masked_rows && largest[i] == -kInfinity<T>;
      const Vector<T> shift = splat<T>(is_spared ? 0 : largest[i]);
      Vector<T> sums{};
      for (T *at = shares + i * stride, *end = at + count; at < end; at += lanes) {
        const Vector<T> value = exp_of_negative(load(at) - shift);
        store(at, value);
        sums += value;
      }
      factors[i] = is_spared ? 0 : 1 / total(sums);
    }
    for (Int i = 0; i < rows; ++i) {
      for (T *at = shares + i * stride, *end = at + count; at < end; at += lanes)
        store(at, load(at) * factors[i]);
    }
    return at_.key_words ? dropped_out(band) : shares;
  }

  // Leaves the derivatives of the new scores in the scratch, but for the factor `cap`.
  void cap_and_gate(const Band& band) const {
    const T cap = at_.cap, *head = at_.gate ? start(at_.gate, head_) : nullptr;
    const Int count = band.keys.size(), stride = padded<T>(count);
    T *row = memory(scratch_.shares), *derivatives = memory(scratch_.derivatives);
    for (Int query = band.queries.first; query < band.queries.last; ++query) {
      const T* gates = head ? look_up(at_.gate, head, query, band.keys) : nullptr;
      along<T>(count, [&](auto at) {
        Vector<T> score = load(row + at.index), gate = gates ? at.read(gates) : splat<T>(1);
        if (cap) score = hyperbolic_tangent(score);
        store(row + at.index, (cap ? score * cap : score) * gate);
        store(derivatives + at.index, cap ? (1 - score * score) * gate : gate);
      });
      row += stride, derivatives += stride;
    }
  }

  const T* dropped_out(const Band& band) const {
    using Word = std::int32_t;
    const Word *of_queries = start<Word>(at_.query_words, head_), threshold = at_.threshold;
    const Word* of_keys = start<Word>(at_.key_words, head_);
    const Int count = band.keys.size(), stride = padded<T>(count);
    const T scale = at_.kept_scale, *row = memory(scratch_.shares);
    T* kept = memory(scratch_.kept);
    for (Int query = band.queries.first; query < band.queries.last; ++query) {
      const Word own = of_queries[queries_[query] * step_of(at_.query_words)];
      const Word* words = look_up(at_.key_words, of_keys, query, band.keys);
      if constexpr (sizeof(T) == sizeof(Word)) {
        along<Word>(count, [&](auto at) {
          const Vector<T> factor = at.read(words) * own > threshold ? splat(scale) : Vector<T>{};
          store(kept + at.index, load(row + at.index) * factor);
        });
      } else {
        for (Int i = 0; i < round_up(count, lanes); ++i)
          kept[i] = row[i] * (i < count && words[i] * own > threshold ? scale : 0);
      }
      row += stride, kept += stride;
    }
    return memory(scratch_.kept);
  }

  // Turns the gradients of the kept shares into those of the scores.
  void softmax_gradient(const Band& band, const T* kept, T* gradients) const {
    const Int rows = band.queries.size(), count = band.keys.size(), stride = padded<T>(count);
    const T* shares = memory(scratch_.shares);
    T means[kMostBand];
    for (Int i = 0; i < rows; ++i) {
      Vector<T> sums{};
      for (Int at = i * stride, end = at + count; at < end; at += lanes)
        sums = madd(load(kept + at), load(gradients + at), sums);
      means[i] = total(sums);
    }
    for (Int i = 0; i < rows; ++i) {
      for (Int at = i * stride, end = at + count; at < end; at += lanes) {
        // Without dropout, in the form that is exactly zero where one key has the whole share.
        const Vector<T> share = load(shares + at), gradient = load(gradients + at);
        const Vector<T> value = kept == shares ? (gradient - means[i]) * share
                                               : gradient * load(kept + at) - means[i] * share;
        store(gradients + at, value);
      }
    }
  }

  void undo_cap_and_gate(const Band& band, T* gradients) const {
    const Int count = band.keys.size(), stride = padded<T>(count);
    const T* derivatives = memory(scratch_.derivatives);
    for (Int i = 0; i < band.queries.size(); ++i) {
      for (Int at = i * stride, end = at + count; at < end; at += lanes)
        store(gradients + at, load(gradients + at) * load(derivatives + at));
    }
  }

  // Writes the band's numbers into a table, by their positions.
  void scatter(const Band& band, const T* from, const View& table) const {
    const Int count = band.keys.size();
    for (Int query = band.queries.first; query < band.queries.last && count; ++query) {
      T* const row = start(table, head_) + queries_[query] * step_of(table);
      if (!has_holes_) copy_row(from, row + keys_[band.keys.first], count);
      for (Int i = 0; has_holes_ && i < count; ++i) row[keys_[band.keys.first + i]] = from[i];
      from += padded<T>(count);
    }
  }

  const Context& context_;
  const Attention<T>& at_;
  const Scratch<T>& scratch_;
  const int thread_;
  Int row_ = -1, head_ = 0, group_ = 0, band_size_ = 0;
  // The keys before this one have a gradient to add to.
  Int reached_ = 0;
  Steps queries_{}, keys_{};
  Matrix<T> key_columns_, value_columns_, mixed_;
  bool has_holes_ = false;
};

template <class T>
Kernel attention(Arguments& arguments) {
  const Attention<T> at(arguments);
  const View y = at.read_result(arguments, at.heads, at.queries, at.width);
  const Schedule schedule = arguments.schedule(at.rows * at.heads * at.chunks, at.work);
  const Scratch<T> scratch(arguments, at, schedule.threads, false);
  return [=](Context& context) {
    at.check(context);
    context.parallel(schedule, [&](Tiles tiles) {
      Worker<T> worker(context, at, scratch, tiles.thread);
      for (Int tile = tiles.first; tile < tiles.last; ++tile) {
        const Int head = tile / at.chunks;
        worker.forward(head / at.heads, head % at.heads, tile % at.chunks, y);
      }
    });
  };
}
ORTDATA_FLOAT_KERNEL(attention);

// The gradient of the keys or the values, as a sum of parts. The first lies in the result.
template <class T>
class PartialSums {
 public:
  PartialSums(Arguments& arguments, const View& result, Int parts, bool is_listed)
      : result_(result), parts_(parts) {
    const int outer = result.rank - 3;
    // A list's rows share one axis.
    if (is_listed) std::fill_n(result_.shape, outer, 1);
    other_ = result_, other_.offset = 0;
    for (int axis = 0; axis < result.rank; ++axis) {
      other_.strides[axis] = is_listed && axis < outer ? 0 : result_.size(axis + 1);
    }
    other_.buffer = arguments.workspace(1, (parts - 1) * result_.size() * sizeof(T)).buffer;
  }

  View operator[](Int part) const {
    View view = part ? other_ : result_;
    if (part) view.offset = (part - 1) * result_.size();
    return view;
  }

  Int lines() const { return result_.size(0, result_.rank - 1); }

  void add_up(const Context& context, Int line) const {
    const Int length = result_.shape[result_.rank - 1];
    T* const to = context.data<T>(result_) + result_.offset_of(line, result_.rank - 1);
    const T* from = context.data<T>(other_) + line * length;
    for (Int part = 1, size = result_.size(); part < parts_; ++part, from += size)
      add_row(from, to, length);
  }

 private:
  View result_, other_;
  Int parts_;
};

// The chunks of all a group's heads add to the same keys and values. With few rows and groups, they
// are cut into parts that have sums of their own.
template <class T>
Kernel attention_gradient(Arguments& arguments) {
  const Attention<T> at(arguments);
  const View grad = arguments.view();
  require(at.fits(grad, at.heads, at.queries.size(), at.width), "a gradient that fits");
  const View of_q = at.read_result(arguments, at.heads, at.queries, at.depth);
  const View of_k = at.read_result(arguments, at.groups, at.keys, at.depth);
  const View of_v = at.read_result(arguments, at.groups, at.keys, at.width);
  const View of_bias = arguments.optional_view();
  require(!of_bias ||
              (at.fits(of_bias, at.heads, at.queries.steps, at.keys.steps) && of_bias.is_dense()),
          "a gradient for each score");
  if (at.rows * at.groups == 0) return [=](Context& context) { at.check(context); };
  const Int sums = at.rows * at.groups, together = at.heads / at.groups,
            chunks = together * at.chunks;
  const double work = 2.5 * at.work,
               each = 16 * at.per_row(at.keys) * (at.depth + at.width) / kLanes<T>;
  const Int parts = ceil_div(arguments.parts(sums * chunks, work, each), sums);
  const Schedule schedule = arguments.schedule(sums * parts, work);
  const Scratch<T> scratch(arguments, at, schedule.threads, true);
  const PartialSums<T> keys(arguments, of_k, parts, bool(at.keys.list)),
      values(arguments, of_v, parts, bool(at.keys.list));
  const Schedule adding = arguments.schedule(keys.lines(), sums * (parts - 1) * each);
  const Schedule clearing = arguments.schedule(of_bias.size(), 0.25 * of_bias.size());
  return [=](Context& context) {
    at.check(context);
    if (T* const scores = context.data<T>(of_bias)) {
      context.parallel(
          clearing, [&](Tiles tiles) { std::fill(scores + tiles.first, scores + tiles.last, 0); });
    }
    context.parallel(schedule, [&](Tiles tiles) {
      Worker<T> worker(context, at, scratch, tiles.thread);
      for (Int tile = tiles.first; tile < tiles.last; ++tile) {
        const Int row = tile / parts / at.groups, group = tile / parts % at.groups,
                  part = tile % parts;
        const Gradients to{of_q, keys[part], values[part], of_bias};
        const Range own = part_of(chunks, parts, part);
        for (Int chunk = own.first; chunk < own.last; ++chunk) {
          worker.backward(row, group * together + chunk / at.chunks, chunk % at.chunks,
                          chunk == own.first, grad, to);
        }
      }
    });
    if (parts == 1) return;
    context.parallel(adding, [&](Tiles lines) {
      for (Int line = lines.first; line < lines.last; ++line) {
        keys.add_up(context, line), values.add_up(context, line);
      }
    });
  };
}
ORTDATA_FLOAT_KERNEL(attention_gradient);

}  // namespace
}  // namespace ortdata
