#include "core/trace.h"

#include <chrono>

#include "core/pool.h"
#include "core/system.h"

namespace ortdata {
namespace {

thread_local Tracing level = Tracing::kOff;
// Each event, the count of its values, and those.
thread_local std::vector<Int> events;

// Only a program that was compiled for a profile has this instruction.
Kernel mark(Arguments& arguments) {
  std::vector<Int> values{0, arguments.integer()};
  for (Int count = arguments.integer(); count > 0; --count) values.push_back(arguments.integer());
  return [values](Context&) mutable {
    values[0] = nanoseconds();
    trace(Event::kMark, values);
  };
}
ORTDATA_KERNEL(mark);

}  // namespace

Tracing tracing() { return level; }

void trace(Event event, const std::vector<Int>& values) {
  if (level == Tracing::kOff) return;
  events.insert(events.end(), {Int(event), Int(values.size())});
  events.insert(events.end(), values.begin(), values.end());
}

void run_traced(const Job& job) {
  std::vector<Int> values(1 + job.tasks, job.threads);
  // One task's end is the next one's start, or reading the clock would count as serial work.
  Int start = nanoseconds();
  for (int task = 0; task < job.tasks; ++task) {
    job.run(job.argument, task * job.threads / job.tasks, task);
    start += values[1 + task] = nanoseconds() - start;
  }
  trace(Event::kTasks, values);
}

Int nanoseconds() {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(now).count();
}

ORTDATA_EXPORT void ortdata_start_trace(int wanted) { level = Tracing(wanted), events.clear(); }

// The events stay where they are until the next start.
ORTDATA_EXPORT const Int* ortdata_end_trace(Int* size) {
  level = Tracing::kOff;
  *size = events.size();
  return events.data();
}

// The seconds of an empty job, for which this thread must wait for one other.
ORTDATA_EXPORT double ortdata_barrier() {
  Workers workers;
  const Int start = nanoseconds();
  workers.run({[](void*, int, int) {}, nullptr, 2, 2}, false);
  return 1e-9 * (nanoseconds() - start);
}

// The most float32 multiplications, each with an addition, that this core makes in a second.
ORTDATA_EXPORT double ortdata_peak() {
  // Enough independent sums to hide the latency, in bursts too short for most interruptions.
  constexpr int kSums = kRegisters - 4, kTurns = 5000, kBursts = 100;
  volatile float opaque = 0.5f;
  double peak = 0;
  for (int burst = 0; burst < kBursts; ++burst) {
    const Int start = nanoseconds();
    const Vector<float> factor = splat<float>(opaque);
    Vector<float> sums[kSums], total{};
#pragma GCC unroll 32
    for (int at = 0; at < kSums; ++at) sums[at] = splat<float>(opaque);
    for (int turn = 0; turn < kTurns; ++turn) {
#pragma GCC unroll 32
      for (int at = 0; at < kSums; ++at) sums[at] = madd(sums[at], factor, factor);
    }
#pragma GCC unroll 32
    for (int at = 0; at < kSums; ++at) total += sums[at];
    opaque = total[0] / (2 * kSums);
    const double seconds = 1e-9 * std::max<Int>(nanoseconds() - start, 1);
    peak = std::max(peak, kSums * kTurns * kLanes<float> / seconds);
  }
  return peak;
}

}  // namespace ortdata
