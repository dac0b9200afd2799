#include "core/pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

namespace ortdata {
namespace {

using namespace std::chrono_literals;

// A thread that waits keeps its core at first, then offers it to others, and at last sleeps.
constexpr auto kYieldAfter = 5us, kSleepAfter = 200us;

// Where one thread waits until a condition holds.
class Signal {
 public:
  template <class Condition>
  void wait(Condition holds) {
    while (!spin(holds)) {
      std::unique_lock lock(mutex_);
      is_asleep_ = true;
      if (holds()) is_asleep_ = false;
      woken_.wait(lock, [&] { return !is_asleep_; });
    }
  }

  // To be called after the condition has changed.
  void notify() {
    if (!is_asleep_) return;
    {
      const std::lock_guard lock(mutex_);
      is_asleep_ = false;
    }
    woken_.notify_one();
  }

 private:
  template <class Condition>
  static bool spin(Condition holds) {
    if (holds()) return true;
    for (const auto start = std::chrono::steady_clock::now();;) {
      for (int i = 0; i < 32; ++i, spin_pause()) {
        if (holds()) return true;
      }
      const auto waited = std::chrono::steady_clock::now() - start;
      if (waited > kSleepAfter) return false;
      if (waited > kYieldAfter) std::this_thread::yield();
    }
  }

  std::atomic<bool> is_asleep_{false};
  std::mutex mutex_;
  std::condition_variable woken_;
};

// The tasks that are left of one thread's range, as one counter of where they start and end.
class Queue {
 public:
  static constexpr int kNone = -1;

  void fill(std::uint32_t first, std::uint32_t last) {
    ends_.store(first | last << 16, std::memory_order_release);
  }
  bool has_tasks() const { return has_tasks(ends_); }

  // Its owner claims from the front, and others from the back.
  int claim(bool is_owner) {
    for (std::uint32_t ends = ends_; has_tasks(ends);) {
      if (ends_.compare_exchange_weak(ends, is_owner ? ends + 1 : ends - (1 << 16))) {
        return is_owner ? ends & 0xFFFF : (ends >> 16) - 1;
      }
    }
    return kNone;
  }

 private:
  static bool has_tasks(std::uint32_t ends) { return (ends & 0xFFFF) < ends >> 16; }

  std::atomic<std::uint32_t> ends_{0};
};

}  // namespace

// One caller's workers. A team is never freed and its threads never end, so there is nothing to
// wait for as the process exits.
class Workers::Team {
 public:
  static Team* borrow() {
    // A forked child has the teams without their threads, and starts anew.
    [[maybe_unused]] static const bool is_registered = (after_fork([] { first_ = nullptr; }), true);
    for (std::atomic<Team*>* link = &first_;; link = &link->load()->next_) {
      if (!*link) {
        Team *none = nullptr, *const made = new Team;
        if (!link->compare_exchange_strong(none, made)) delete made;
      }
      if (!link->load()->is_lent_.exchange(true)) return *link;
    }
  }

  void give_back() { is_lent_ = false; }

  void run(const Job& job, bool steals) {
    job_ = job, steals_ = steals;
    job_.threads = hire(job.threads);
    const int threads = job_.threads;
    unfinished_.store(job.tasks, std::memory_order_relaxed);
    for (int thread = 0; thread < threads; ++thread) {
      seats_[thread].queue.fill(job.tasks * thread / threads, job.tasks * (thread + 1) / threads);
    }
    // Or a worker could miss its tasks as it falls asleep, and not be seen to sleep.
    unfinished_.fetch_add(1);
    for (int thread = 1; thread < threads; ++thread) seats_[thread].signal.notify();
    if ((unfinished_ -= work(0, seats_[0].queue.claim(true)) + 1) == 0) return;
    seats_[0].signal.wait([&] { return unfinished_ == 0; });
  }

 private:
  // On cache lines of its own, which Apple's cores fetch in pairs.
  struct alignas(128) Seat {
    Queue queue;
    Signal signal;
  };

  // Gives how many of the threads there are, which is fewer if the system allows no more.
  int hire(int threads) {
    try {
      for (; hired_ < threads; ++hired_) std::thread(&Team::serve, this, hired_).detach();
    } catch (const std::system_error&) {
    }
    return std::min(threads, hired_);
  }

  // A job lasts until its claimed tasks are reported, so a worker reads it only while it has one.
  void serve(int thread) {
    const FlushDenormals flush;
    for (Seat& seat = seats_[thread];;) {
      seat.signal.wait([&] { return seat.queue.has_tasks(); });
      const int task = seat.queue.claim(true);
      if (task == Queue::kNone) continue;
      if ((unfinished_ -= work(thread, task)) == 0) seats_[0].signal.notify();
    }
  }

  // Runs this task and all that it can claim, and gives their number.
  int work(int thread, int task) {
    int done = 0;
    for (int turn = 0; turn < (steals_ ? job_.threads : 1); ++turn) {
      Queue& queue = seats_[(thread + turn) % job_.threads].queue;
      if (turn > 0) task = queue.claim(false);
      for (; task != Queue::kNone; task = queue.claim(turn == 0), ++done) {
        job_.run(job_.argument, thread, task);
      }
    }
    return done;
  }

  static inline std::atomic<Team*> first_{nullptr};
  std::atomic<Team*> next_{nullptr};
  std::atomic<bool> is_lent_{false};
  int hired_ = 1;
  alignas(128) Job job_;
  bool steals_ = true;
  alignas(128) std::atomic<int> unfinished_{0};
  Seat seats_[kMaxThreads];
};

Workers::~Workers() {
  if (team_) team_->give_back();
}

void Workers::run(const Job& job, bool steals) {
  if (!team_) team_ = Team::borrow();
  team_->run(job, steals);
}

}  // namespace ortdata
