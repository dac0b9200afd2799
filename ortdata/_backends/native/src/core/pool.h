// The process's threads, which every session shares.
#pragma once

#include "core/kernel.h"

namespace ortdata {

// Lends workers to the calling thread for as long as it lives. Callers that take turns get the
// same workers, and callers that run at once get different ones.
class Workers {
 public:
  Workers() = default;
  Workers(const Workers&) = delete;
  ~Workers();

  // Returns when every task is done, with the caller as thread 0. Each thread starts on a range of
  // its own, which keeps the same data in its cache from job to job, and then takes from the
  // others. Tests turn `steals` off, so that every thread takes part in even the smallest job.
  void run(const Job& job, bool steals = true);

 private:
  class Team;
  Team* team_ = nullptr;
};

}  // namespace ortdata
