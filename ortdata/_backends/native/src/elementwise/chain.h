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

  void run(const Context& context) const { execute(context, true, 0, nullptr); }
  // Also gives the range of each of the first `measured` outputs. It writes only if it `writes`.
  void execute(const Context& context, bool writes, int measured, Interval* ranges) const;
  // From bounds on the inputs, those on the outputs.
  void bound(const Interval* inputs, Interval* outputs) const;

  Type type() const { return type_; }
  int tasks() const { return tasks_; }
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
  void run_share(const Context& context, Share share, bool writes, int measured) const;
  int first_output() const { return inputs_.size() + constants_.size(); }

  Type type_;
  std::vector<View> inputs_, outputs_;
  std::vector<double> constants_;
  std::vector<Step> steps_;
  std::vector<Sparse> sparse_;
  std::vector<char> is_sparse_;
  Shortcut shortcut_;
  int slots_, tasks_;
  Int size_;
  Workspace blocks_, table_, ranges_, cursors_;
  mutable std::vector<Interval> bounds_;
};

}  // namespace ortdata
