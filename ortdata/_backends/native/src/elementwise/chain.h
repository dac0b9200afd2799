// Element-wise operations in a row, computed over blocks that stay in the first-level cache.
#pragma once

#include "core/kernel.h"
#include "elementwise/operations.h"

namespace ortdata {

// Slots are numbered: the inputs, the constants, the outputs, and then those for values between.
class Chain {
 public:
  explicit Chain(Arguments& arguments);

  // Reads which inputs are sparse, and the shortcut for the blocks in which they are all zero.
  void read_sparse(Arguments& arguments);

  // Computes these blocks, and writes them if it `writes`. It also gives the range of each of the
  // first `measured` outputs there.
  void run(const Context& context, Range blocks, char* scratch, bool writes = true,
           int measured = 0, Interval* ranges = nullptr) const;
  // From bounds on the inputs, those on the outputs.
  void bound(const Interval* inputs, Interval* outputs) const;

  Type type() const { return type_; }
  Int blocks() const;
  // About its processor cycles.
  double work() const { return size_ * 0.25 * (steps_.size() + inputs_.size() + 1); }
  Int scratch_bytes() const;
  const std::vector<View>& inputs() const { return inputs_; }
  const std::vector<View>& outputs() const { return outputs_; }
  // The values that an input holds, but for any zeros that are left out.
  const View& stored(int input) const;

 private:
  struct Step {
    const Operation* operation;
    int operands[12];
  };

  // An input that is a table of zeros, plus these rows at these ascending numbers.
  struct Sparse {
    int input;
    View values, rows;
  };

  // Where these outputs hold zeros too, the chain only multiplies its first output by the factor.
  struct Shortcut {
    bool exists = false;
    std::vector<int> zeros;
    View factor;
  };

  template <class T>
  bool take_shortcut(const Context& context, Int first, Int count) const;
  template <class T>
  void run_as(const Context& context, Range range, char* scratch, bool writes, int measured,
              Interval* ranges) const;
  int first_output() const { return inputs_.size() + constants_.size(); }

  Type type_;
  std::vector<View> inputs_, outputs_;
  std::vector<double> constants_;
  std::vector<Step> steps_;
  std::vector<Sparse> sparse_;
  std::vector<char> is_sparse_;
  Shortcut shortcut_;
  int slots_;
  Int size_;
  mutable std::vector<Interval> bounds_;
};

}  // namespace ortdata
