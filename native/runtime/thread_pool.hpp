// The thread pool, as one call sees it. Workers belong to the process, spin briefly between jobs and then sleep.
// Calls that overlap lease them in proportion to the threads that each wants, and a forked child starts its own.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/read_ahead.hpp"

namespace sonnx {

class Worker;
class Workers;

class ThreadPool {
 public:
  static constexpr int kMostThreads = 256;

  // Calls that overlap keep to `cores` threads between them.
  ThreadPool(int threads, int cores) : wanted_(threads), cores_(threads > cores ? threads : cores) {}
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() { release(); }

  // Lets other calls have the workers until there is more to share.
  void release();

  // An upper bound on the `thread` that a task is given.
  int size() const { return wanted_; }

  // Calls `task(index, thread)` for every index below `count`. Each thread starts on a contiguous share, so
  // that it tends to meet the data it wrote in the step before. Tasks must not throw.
  template <class Task> void run(int64_t count, const Task& task) {
    if (count > 1 && wanted_ > 1 && lease()) {
      return share(count, &task,
                   [](const void* f, int64_t i, int thread) { (*static_cast<const Task*>(f))(i, thread); });
    }
    for (int64_t i = 0; i < count; ++i) task(i, 0);
  }

  // For a step whose threads each read their share of its weights once. `weights` must outlive the call.
  void streams(ReadAhead& weights) {
    if (streamed_) streamed_->precedes(weights);
    streamed_ = &weights;
  }

  using Call = void (*)(const void*, int64_t, int);

 private:
  bool lease();
  void share(int64_t count, const void* task, Call call);

  int wanted_, cores_;
  Workers* workers_ = nullptr;  // null until there is work to share
  std::vector<Worker*> leased_;
  ReadAhead* streamed_ = nullptr;
};

}  // namespace sonnx
