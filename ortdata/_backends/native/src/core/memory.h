// Where a region's intermediate values lie.
#pragma once

#include <vector>

#include "core/view.h"

namespace ortdata {

// A buffer that lives from instruction `first` to `last`.
struct Lifetime {
  Int bytes = 0, first = -1, last = -1, offset = 0;
};

// Sets each offset, so that buffers which live at once do not overlap. Gives the bytes for all.
Int place(std::vector<Lifetime*> buffers);

// Memory for one run. The last block is kept for the next run of any region, so that all of a
// process's programs need only as much as the largest.
class Scratch {
 public:
  explicit Scratch(Int bytes);
  Scratch(const Scratch&) = delete;
  ~Scratch();
  char* at(const Lifetime& buffer);
  static void release_idle();

 private:
  struct Block;
  Block* block_;
  std::vector<std::vector<char>> apart_;
};

}  // namespace ortdata
