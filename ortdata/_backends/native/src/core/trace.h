// What a thread's regions did, and when. `Trainer.profile` and the simulator of many cores read it.
#pragma once

#include <vector>

#include "core/kernel.h"

namespace ortdata {

// `trace.py` has the same two lists.
enum class Tracing { kOff, kInstructions, kTasks };
enum class Event {
  // An instruction starts: the time, its number, and the factors of its multiplications.
  kMark,
  // The rest are only under `Tracing::kTasks`, which runs every task on the calling thread.
  // A job has run: its number of threads, and the nanoseconds of each task.
  kTasks,
  // The address and the bytes of each view of the instruction that is about to run.
  kViews,
};

// Of the calling thread, so that another trainer's steps are not mixed in.
Tracing tracing();
void trace(Event event, const std::vector<Int>& values);
void run_traced(const Job& job);
Int nanoseconds();

}  // namespace ortdata
