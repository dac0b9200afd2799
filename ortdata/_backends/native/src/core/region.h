// A run of kernels on planned memory. docs/kernels.md describes its program.
#pragma once

#include <mutex>

#include "core/kernel.h"

namespace ortdata {

class Region {
 public:
  explicit Region(std::string program);
  ~Region();
  void run(Host& host);

  struct Token {
    enum Kind { kWord, kNumber, kLength } kind;
    Int value;
    std::string_view text;
    // The comment before it, which names a layer of the user's model.
    std::string_view source;
  };

 private:
  class Plan;

  std::string text_;
  std::vector<Token> tokens_;
  std::string_view source_;
  std::mutex mutex_;
  std::vector<Host::Tensor> inputs_;
  // For the shapes of the last run.
  std::unique_ptr<Plan> plan_;
};

}  // namespace ortdata
