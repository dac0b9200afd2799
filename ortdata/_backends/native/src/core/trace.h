// What a thread's regions did, and when. `Trainer.profile` and the simulator of many cores read it.
#pragma once

#include <vector>

#include "core/simd.h"

namespace ortdata {

// `trace.py` has the same two lists.
enum class Tracing { kOff, kInstructions, kTasks };
enum class Event {
  // An instruction starts: the time, its number, and the factors of its multiplications.
  kMark,
  // One parallel loop has run: the nanoseconds of each task. Only under `Tracing::kTasks`.
  kTasks,
};

// Of the calling thread, so that another trainer's steps are not mixed in.
Tracing tracing();
void trace(Event event, const std::vector<Int>& values);
Int nanoseconds();

}  // namespace ortdata
