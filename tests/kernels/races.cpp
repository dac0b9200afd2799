// Kernels that only the replay has, for `test_threads.py`.
#include <atomic>
#include <random>
#include <thread>

#include "core/pool.h"

namespace ortdata {
namespace {

// Counts its tiles in each thread's scratch memory or, if told to race, all in one thread's.
Kernel count_tiles(Arguments& arguments) {
  const bool races = arguments.integer();
  const Schedule schedule = arguments.schedule(64, 1e6);
  const Workspace counts = arguments.workspace(schedule.threads, sizeof(Int));
  return [=](Context& context) {
    context.parallel(schedule, [&](Tiles tiles) {
      *context.data<Int>(counts, races ? 0 : tiles.thread) += tiles.last - tiles.first;
    });
  };
}
ORTDATA_KERNEL(count_tiles);

// Whether each task of many random jobs ran once, on one of the job's threads.
bool runs_random_jobs(int seed) {
  struct Counts {
    std::vector<int> of_tasks, of_threads;
  };
  std::mt19937 random(seed);
  for (int loan = 0; loan < 100; ++loan) {
    // Long enough for the workers to fall asleep, or about to.
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 400));
    Workers workers;
    for (int job = 0; job < 5; ++job) {
      const int threads = 2 + random() % 7, tasks = threads + random() % 40;
      Counts counts{std::vector<int>(tasks), std::vector<int>(threads)};
      const auto run = [](void* argument, int thread, int task) {
        Counts& counts = *static_cast<Counts*>(argument);
        ++counts.of_tasks.at(task), ++counts.of_threads.at(thread);
        if (task % 16 == 0) std::this_thread::yield();
      };
      // A job that none may steal from hangs if a worker misses its call.
      workers.run({run, &counts, threads, tasks}, random() % 4);
      if (counts.of_tasks != std::vector<int>(tasks, 1)) return false;
    }
  }
  return true;
}

Kernel stress_pool(Arguments&) {
  return [](Context&) {
    std::atomic<int> failures{0};
    std::vector<std::thread> callers;
    for (int seed = 0; seed < 3; ++seed) {
      callers.emplace_back([&, seed] { failures += !runs_random_jobs(seed); });
    }
    for (std::thread& caller : callers) caller.join();
    require(failures == 0, "each task to run once");
  };
}
ORTDATA_KERNEL(stress_pool);

}  // namespace
}  // namespace ortdata
