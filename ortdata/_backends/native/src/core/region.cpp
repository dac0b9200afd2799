#include "core/region.h"

#include <charconv>

#include "core/memory.h"
#include "core/trace.h"

namespace ortdata {
namespace {

// No length, stride or offset is larger, so that their sums do not overflow.
constexpr Int kLargest = Int(1) << 48;
// Enough that a slow or late thread holds up the others for little of a job.
constexpr Int kTasksPerThread = 8;
// The cycles that a part may waste for each grain of its work, and the most parts of one sum.
constexpr double kOverheadPerGrain = 1000, kMostParts = 128;

Int checked_product(Int a, Int b) {
  Int result;
  if (__builtin_mul_overflow(a, b, &result) || result > kLargest || result < -kLargest) {
    fail("a tensor is too large");
  }
  return result;
}

bool same_shape(const Host::Tensor& a, const Host::Tensor& b) {
  return a.type == b.type && std::equal(a.shape, a.shape + a.rank, b.shape, b.shape + b.rank);
}

std::string spelt(const Host::Tensor& tensor) {
  std::string text = "(";
  for (int axis = 0; axis < tensor.rank; ++axis) {
    text += (axis ? ", " : "") + std::to_string(tensor.shape[axis]);
  }
  return text + ")";
}

}  // namespace

// The program, read for one set of lengths.
class Region::Plan final : Arguments {
 public:
  Plan(const std::vector<Token>& tokens, const std::vector<Host::Tensor>& inputs,
       std::string_view& source)
      : tokens_(tokens), inputs_(inputs), is_paged_(inputs.size()), source_(source) {
    integer();  // The number of inputs.
    threads_ = std::clamp<Int>(integer(), 1, kMaxThreads);
    grain_ = std::max<Int>(integer(), 1);
    starts_ = integer();
    require(starts_ < Int(inputs.size()), "the starts of its batches");
    if (starts_ >= 0) is_paged_[starts_] = true;
    for (Int count = integer(); count > 0; --count) lengths_.push_back(read_length());
    for (Int count = integer(); count > 0; --count) buffers_.push_back(read_buffer());
    while (at_ < tokens_.size()) {
      kernels_.push_back(Registration::find(word())(*this));
      sources_.push_back(source_);
    }
    std::vector<Lifetime*> planned;
    for (Buffer& buffer : buffers_) {
      if (buffer.role == kScratch && buffer.life.first >= 0) planned.push_back(&buffer.life);
    }
    scratch_bytes_ = place(planned);
    addresses_.resize(buffers_.size());
  }

  // Whether the inputs have the shapes that it was made for, however many steps they hold.
  bool fits(const std::vector<Host::Tensor>& inputs) const {
    for (std::size_t port = 0; port < inputs.size(); ++port) {
      Host::Tensor given = inputs[port];
      if (is_paged_[port]) given.shape[0] = inputs_[port].shape[0];
      if (!same_shape(given, inputs_[port])) return false;
    }
    return true;
  }

  void run(Host& host, const std::vector<Host::Tensor>& inputs) {
    Int steps = 1;
    const Int* starts = starts_ < 0 ? nullptr : read_starts(inputs, steps);
    Scratch scratch(scratch_bytes_);
    for (std::size_t index = 0; index < buffers_.size(); ++index) {
      const Buffer& buffer = buffers_[index];
      require(buffer.paging == kFixed || starts_ >= 0, "the starts of its batches");
      void* address = buffer.role == kInput     ? inputs[buffer.port].data
                      : buffer.role == kScratch ? scratch.at(buffer.life)
                      : buffer.paging == kByStep
                          ? host.output(buffer.port, &steps, 1)
                          : host.output(buffer.port, buffer.shape, buffer.rank);
      addresses_[index] = static_cast<char*>(address);
      // The steps after a refused one write nothing.
      if (buffer.role == kOutput && buffer.paging == kByStep)
        std::fill_n(addresses_[index], steps * buffer.life.bytes, 0);
    }
    Context context{host, addresses_.data()};
    const bool traces_views = tracing() == Tracing::kTasks;
    for (Int step = 0; step < steps && !context.is_halted; ++step) {
      if (starts) turn_page(step > 0, starts[step] - (step ? starts[step - 1] : 0));
      for (std::size_t index = 0; index < kernels_.size(); ++index) {
        source_ = sources_[index];
        if (traces_views) trace_views(index);
        kernels_[index](context);
      }
    }
  }

 private:
  enum Role { kInput, kOutput, kScratch };
  // When several steps run in one call: a batch is some rows of its input, and a scalar one
  // element.
  enum Paging { kFixed, kByRows, kByStep };

  struct Buffer : Host::Tensor {
    Role role;
    Paging paging;
    int port;
    Int elements;
    Lifetime life;
  };

  // The bytes of a buffer that one view of an instruction reaches over.
  struct Span {
    std::size_t instruction;
    Int buffer, first, bytes;
  };

  void trace_views(std::size_t instruction) const {
    std::vector<Int> values;
    auto span = std::partition_point(spans_.begin(), spans_.end(), [&](const Span& each) {
      return each.instruction < instruction;
    });
    for (; span != spans_.end() && span->instruction == instruction; ++span) {
      values.push_back(reinterpret_cast<std::intptr_t>(addresses_[span->buffer] + span->first));
      values.push_back(span->bytes);
    }
    trace(Event::kViews, values);
  }

  const Host::Tensor& input(Int port) const {
    require(0 <= port && port < Int(inputs_.size()), "an input that it is not given");
    return inputs_[port];
  }

  Int read_length() {
    const std::string_view op = word();
    const Int a = integer(), b = integer();
    if (op == "Shape") {
      require(0 <= b && b < input(a).rank, "an input of another rank");
      return input(a).shape[b];
    }
    if (op == "Add") return a + b;
    if (op == "Mul") return checked_product(a, b);
    if (op == "Max") return std::max(a, b);
    if (op == "Div") {
      if (b == 0) fail("a tensor has no elements, so its shape cannot be inferred");
      return a / b;
    }
    // The stride b, on an axis of length a that may be broadcast.
    if (op == "Stride") return a == 1 ? 0 : b;
    require(op == "Equal" || op == "Broadcast", "a known operation on lengths");
    if (a != b && (op == "Equal" || (a != 1 && b != 1))) {
      fail("a length of %lld does not fit one of %lld", (long long)a, (long long)b);
    }
    return a == 1 ? b : a;
  }

  Buffer read_buffer() {
    Buffer buffer{};
    const std::string_view role = word(), paging = word();
    buffer.role = role == "input" ? kInput : role == "output" ? kOutput : kScratch;
    buffer.paging = paging == "rows" ? kByRows : paging == "step" ? kByStep : kFixed;
    buffer.port = integer();
    buffer.type = Type(integer());
    buffer.rank = read_rank();
    buffer.elements = 1;
    for (int axis = 0; axis < buffer.rank; ++axis) {
      buffer.shape[axis] = read_dimension();
      buffer.elements = checked_product(buffer.elements, buffer.shape[axis]);
    }
    buffer.life.bytes = buffer.elements * size_of(buffer.type);
    require(buffer.paging != kByStep || buffer.rank == 0, "a scalar for each step");
    require(buffer.paging != kByRows || (buffer.rank && buffer.elements), "rows for each step");
    if (buffer.role == kInput) {
      Host::Tensor given = input(buffer.port);
      if (buffer.paging == kByRows) given.shape[0] = buffer.shape[0];
      if (buffer.paging == kByStep) --given.rank;
      if (given.rank < 0 || !same_shape(given, buffer)) {
        fail("input %d has shape %s and type %d, but %s and type %d are expected", buffer.port,
             spelt(given).c_str(), int(given.type), spelt(buffer).c_str(), int(buffer.type));
      }
      is_paged_[buffer.port] = buffer.paging != kFixed;
    }
    return buffer;
  }

  const Int* read_starts(const std::vector<Host::Tensor>& inputs, Int& steps) const {
    const Host::Tensor& given = inputs[starts_];
    require(given.type == Type::kInt64 && given.rank == 1, "a vector of starts");
    const Int* starts = static_cast<const Int*>(given.data);
    steps = given.shape[0];
    for (const Buffer& buffer : buffers_) {
      if (buffer.role != kInput || buffer.paging == kFixed) continue;
      const Int length = inputs[buffer.port].shape[0];
      require(buffer.paging == kByRows || steps <= length, "a scalar for each step");
      for (Int step = 0; buffer.paging == kByRows && step < steps; ++step) {
        require(0 <= starts[step] && starts[step] <= length - buffer.shape[0], "more rows");
      }
    }
    return starts;
  }

  void turn_page(Int steps, Int rows) {
    for (std::size_t index = 0; index < buffers_.size(); ++index) {
      const Buffer& buffer = buffers_[index];
      if (buffer.paging == kByStep) addresses_[index] += steps * buffer.life.bytes;
      if (buffer.paging == kByRows)
        addresses_[index] += rows * (buffer.life.bytes / buffer.shape[0]);
    }
  }

  int read_rank() {
    const Int rank = integer();
    require(0 <= rank && rank <= kMaxRank, "fewer axes");
    return rank;
  }

  Int read_dimension() {
    const Int length = integer();
    if (length < 0) fail("an axis would have a length of %lld", (long long)length);
    return checked_product(length, 1);
  }

  const Token& next() {
    require(at_ < tokens_.size(), "more arguments");
    source_ = tokens_[at_].source;
    return tokens_[at_++];
  }

  Int integer() override {
    const Token& token = next();
    if (token.kind == Token::kNumber) return token.value;
    require(token.kind == Token::kLength && std::size_t(token.value) < lengths_.size(), "a number");
    return lengths_[token.value];
  }

  std::string_view word() override { return next().text; }

  Type next_type() const override {
    const std::size_t index = at_ < tokens_.size() ? tokens_[at_].value : -1;
    require(index < buffers_.size(), "a tensor");
    return buffers_[index].type;
  }

  View optional_view() override {
    View view;
    const Int index = integer();
    if (index < 0) return view;
    require(index < Int(buffers_.size()), "a buffer that exists");
    Buffer& buffer = buffers_[index];
    view.buffer = index, view.type = buffer.type;
    view.offset = checked_product(integer(), 1), view.rank = read_rank();
    Int lowest = view.offset, highest = view.offset, size = 1;
    for (int axis = 0; axis < view.rank; ++axis) {
      view.shape[axis] = read_dimension(), view.strides[axis] = integer();
      const Int reach = checked_product(view.shape[axis] - 1, view.strides[axis]);
      (reach < 0 ? lowest : highest) += reach;
      size = checked_product(size, view.shape[axis]);
    }
    if (size == 0) view.offset = 0;
    require(size == 0 || (0 <= lowest && highest < buffer.elements), "a view inside its tensor");
    use(buffer);
    if (size > 0 && tracing() == Tracing::kTasks) {
      const Int each = size_of(view.type);
      spans_.push_back({kernels_.size(), index, lowest * each, (highest + 1 - lowest) * each});
    }
    return view;
  }

  Workspace workspace(Int count, Int bytes_each) override {
    Buffer& buffer = buffers_.emplace_back();
    buffer.role = kScratch;
    bytes_each = round_up(bytes_each, 64);
    buffer.life.bytes = checked_product(count, bytes_each);
    use(buffer);
    return {int(buffers_.size()) - 1, bytes_each};
  }

  // The first two tasks need a grain each. Once threads must meet anyway, more cost less.
  double tasks_worth(double work) const { return 2 * (work / grain_ - 1); }

  Schedule schedule(Int tiles, double work) const override {
    const Int worth = std::max(1.0, std::min<double>(tiles, tasks_worth(work)));
    const Int threads = std::min(worth, threads_);
    if (threads == 1) return {tiles, 1, 1};
    const Int most = kTasksPerThread * threads;
    const Int tasks = worth >= most ? most : worth == tiles ? tiles : worth - worth % threads;
    return {tiles, int(threads), int(tasks)};
  }

  Int parts(Int count, double work, double overhead) const override {
    const double worth =
        std::min(tasks_worth(work), work / grain_ * kOverheadPerGrain / std::max(overhead, 1.0));
    // A power of two divides evenly among the usual numbers of cores.
    Int parts = 1;
    while (2 * parts <= std::min<double>(worth, kMostParts)) parts *= 2;
    return std::clamp<Int>(count, 1, parts);
  }

  void use(Buffer& buffer) {
    buffer.life.last = kernels_.size();
    if (buffer.life.first < 0) buffer.life.first = buffer.life.last;
  }

  const std::vector<Token>& tokens_;
  const std::vector<Host::Tensor> inputs_;
  std::vector<char> is_paged_;
  // Where the user's model has what is being read or run.
  std::string_view& source_;
  std::size_t at_ = 0;
  Int threads_ = 1, grain_ = 1, starts_ = -1, scratch_bytes_ = 0;
  std::vector<Int> lengths_;
  std::vector<Buffer> buffers_;
  std::vector<Kernel> kernels_;
  std::vector<std::string_view> sources_;
  std::vector<char*> addresses_;
  // Only in a plan that was made while tasks were traced.
  std::vector<Span> spans_;
};

Region::Region(std::string program) : text_(std::move(program)) {
  const std::string_view text = text_;
  std::string_view source;
  for (std::size_t first = 0, last; first < text.size(); first = last + 1) {
    const bool is_comment = text[first] == '#';
    last = std::min(text.find_first_of(is_comment ? "\n" : " \n", first), text.size());
    if (is_comment) {
      source = text.substr(first + 1, last - first - 1);
      continue;
    }
    Token token{Token::kWord, 0, text.substr(first, last - first), source};
    const bool is_length = text[first] == '$';
    const char* end = text.data() + last;
    if (std::from_chars(text.data() + first + is_length, end, token.value).ptr == end) {
      token.kind = is_length ? Token::kLength : Token::kNumber;
    }
    if (last > first) tokens_.push_back(token);
  }
  require(!tokens_.empty() && std::size_t(tokens_[0].value) < tokens_.size(), "a program");
  inputs_.resize(tokens_[0].value);
}

Region::~Region() { Scratch::release_idle(); }

void Region::run(Host& host) {
  const std::lock_guard<std::mutex> lock(mutex_);
  const FlushDenormals flush;
  for (std::size_t port = 0; port < inputs_.size(); ++port) inputs_[port] = host.input(port);
  try {
    if (!plan_ || !plan_->fits(inputs_)) plan_ = std::make_unique<Plan>(tokens_, inputs_, source_);
    source_ = {};
    plan_->run(host, inputs_);
  } catch (Error& error) {
    if (!source_.empty()) error.message.append(", at ").append(source_);
    throw;
  }
}

}  // namespace ortdata
