#include "runtime/thread_pool.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "platform/cores.hpp"
#include "platform/float_mode.hpp"
#include "runtime/tensor.hpp"

namespace sonnx {
namespace {

// Long enough to bridge the Python between two tokens, short enough not to hold a shared core.
constexpr std::chrono::microseconds kSpinTime{1000};
constexpr int kSpinsBetweenChecks = 256;
// A worker stops stealing after so many empty shares in a row, so a job's overhead is linear in its threads.
constexpr int kEmptyShares = 2;
constexpr int64_t kMostPrefetched = 512 << 10;  // it should stay in a second-level cache

// One thread's tasks. It takes them from the front, and others steal from the back.
class Share {
 public:
  void deal(int64_t first, int64_t end) { range_.store(static_cast<uint64_t>(first) << 32 | end); }
  bool has_tasks(std::memory_order order) const { return has_tasks(range_.load(order)); }

  // Calls `run(index)` for each task that it claims, and returns their number.
  template <class Run> int64_t drain(bool is_own, const Run& run) {
    int64_t done = 0;
    for (uint64_t range = range_.load(std::memory_order_acquire); has_tasks(range);) {
      const uint64_t rest = is_own ? range + (uint64_t{1} << 32) : range - 1;
      if (!range_.compare_exchange_weak(range, rest, std::memory_order_acq_rel)) continue;
      run(static_cast<int64_t>(is_own ? range >> 32 : rest & UINT32_MAX));
      ++done;
      range = rest;
    }
    return done;
  }

 private:
  static bool has_tasks(uint64_t range) { return range >> 32 < (range & UINT32_MAX); }

  std::atomic<uint64_t> range_{0};  // the first unclaimed task, above the end
};

class Prefetcher {
 public:
  // For the same weights as before, it goes on where it stopped.
  void aim(Extent weights, int thread, int threads) {
    if (std::exchange(weights_, weights.data) == weights.data) return;
    next_ = weights.bytes / threads * thread;
    end_ = next_ + std::min(weights.bytes / threads, kMostPrefetched);
  }

  void run_until(const Share& share) {
    for (; next_ < end_ && !share.has_tasks(std::memory_order_relaxed); next_ += 64) {
      // As a number, since a stale hint may point anywhere.
      const uintptr_t address = reinterpret_cast<uintptr_t>(weights_) + next_;
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(performance-no-int-to-ptr)
    }
  }

 private:
  const char* weights_ = nullptr;
  int64_t next_ = 0, end_ = 0;
};

// It lies on the caller's stack. A worker may touch it only between claiming a task and reporting it.
struct alignas(128) Job {
  const void* task;
  ThreadPool::Call call;
  Worker* const* workers;  // threads 1 and up
  int threads;
  Extent upcoming;
  std::atomic<int64_t> left;
  alignas(128) Share callers{};

  void steal_and_report(int thread, int64_t done, int empty_shares);
};

}  // namespace

class alignas(128) Worker {
 public:
  Share share;

  // Returns whether the worker had to be woken.
  bool assign(Job& job, int thread, int core, int64_t first, int64_t end) {
    job_ = &job;
    thread_ = thread;
    callers_core_.store(core, std::memory_order_relaxed);
    share.deal(first, end);
    if (!asleep_.load()) return false;
    const std::lock_guard lock(mutex_);
    wake_.notify_one();
    return true;
  }

  [[noreturn]] void serve() {
    const DefaultFloatMode mode;  // a new thread inherits its maker's
    Prefetcher prefetcher;
    for (Placement placement;;) {
      await(placement);
      placement.leave(callers_core_.load(std::memory_order_relaxed));
      const int64_t done = share.drain(true, [this](int64_t i) { job_->call(job_->task, i, thread_); });
      if (done == 0) continue;
      prefetcher.aim(job_->upcoming, thread_, job_->threads);
      job_->steal_and_report(thread_, done, kEmptyShares);
      prefetcher.run_until(share);
    }
  }

 private:
  void await(Placement& placement) {
    std::chrono::steady_clock::time_point start;
    for (int spins = 1; !share.has_tasks(std::memory_order_relaxed); ++spins) {
      relax();
      if (spins % kSpinsBetweenChecks != 0) continue;
      placement.leave(callers_core_.load(std::memory_order_relaxed));
      std::this_thread::yield();
      const auto now = std::chrono::steady_clock::now();
      if (spins == kSpinsBetweenChecks) start = now;
      if (now - start < kSpinTime) continue;
      std::unique_lock lock(mutex_);
      asleep_.store(true);
      if (!share.has_tasks(std::memory_order_seq_cst)) wake_.wait(lock);
      asleep_.store(false);
      spins = 0;  // if others took its share before it woke, it still stays up for the next
    }
  }

  Job* job_ = nullptr;
  int thread_ = 0;
  std::atomic<int> callers_core_{-1};
  std::atomic<bool> asleep_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

void Job::steal_and_report(int thread, int64_t done, int empty_shares) {
  for (int step = 1, empty = 0; step < threads && empty < empty_shares; ++step) {
    const int other = (thread + step) % threads;
    Share& share = other ? workers[other - 1]->share : callers;
    const int64_t stolen = share.drain(false, [&](int64_t i) { call(task, i, thread); });
    empty = stolen ? 0 : empty + 1;
    done += stolen;
  }
  left.fetch_sub(done, std::memory_order_release);
}

class Workers {
 public:
  static Workers& of_process() {
    // A child inherits the parent's pool without its threads, so it is left behind as it is.
    static const int registered = pthread_atfork(nullptr, nullptr, [] { current.store(nullptr); });
    static_cast<void>(registered);
    Workers* pool = current.load();
    if (pool) return *pool;
    auto fresh = std::make_unique<Workers>();
    return current.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
  }

  // Gives back or takes workers until `leased` has `count`, or `most` exist and all are taken. The last one given
  // back is the first taken, so a lone caller's threads keep their numbers from call to call.
  void resize(std::vector<Worker*>& leased, size_t count, size_t most) {
    const std::lock_guard lock(mutex_);
    for (; leased.size() > count; leased.pop_back()) idle_.push_back(leased.back());
    for (; leased.size() < count && (!idle_.empty() || start_one(most)); idle_.pop_back())
      leased.push_back(idle_.back());
  }

  std::atomic<int> demand{0};  // the threads that all present callers want

 private:
  bool start_one(size_t most) {
    if (all_.size() >= most) return false;
    idle_.reserve(all_.size() + 1);  // giving back must not throw
    Worker& worker = all_.emplace_back();
    try {
      std::thread([&worker] { worker.serve(); }).detach();
    } catch (const std::system_error&) {
      all_.pop_back();
      return false;
    }
    idle_.push_back(&worker);
    return true;
  }

  static inline std::atomic<Workers*> current{nullptr};
  std::mutex mutex_;
  std::deque<Worker> all_;
  std::vector<Worker*> idle_;
};

void ThreadPool::release() {
  if (!workers_) return;
  workers_->demand -= wanted_;
  workers_->resize(leased_, 0, 0);
  workers_ = nullptr;
}

bool ThreadPool::lease() {
  if (!workers_) {
    workers_ = &Workers::of_process();
    workers_->demand += wanted_;
  }
  const int demand = workers_->demand.load(std::memory_order_relaxed);
  const auto count = static_cast<size_t>(std::clamp(wanted_ * cores_ / demand, 1, wanted_) - 1);
  if (leased_.size() != count) workers_->resize(leased_, count, cores_ - 1);
  return !leased_.empty();
}

void ThreadPool::share(int64_t count, const void* task, Call call) {
  require(count <= INT32_MAX, "fewer tasks");
  const int threads = static_cast<int>(std::min(static_cast<int64_t>(leased_.size()) + 1, count));
  Job job{task, call, leased_.data(), threads, streamed_ ? streamed_->next() : Extent{}, {count}};
  job.callers.deal(0, count / threads);
  const int core = Placement::core();
  bool woke = false;
  for (int t = threads - 1; t > 0; --t)
    woke |= leased_[t - 1]->assign(job, t, core, count * t / threads, count * (t + 1) / threads);
  if (woke) std::this_thread::yield();  // so that a worker that was put on this core can leave it
  // The caller looks at every share, so a job ends even if no worker gets a core.
  job.steal_and_report(0, job.callers.drain(true, [&](int64_t i) { call(task, i, 0); }), threads);
  for (int spins = 1; job.left.load(std::memory_order_acquire) != 0; ++spins) {
    relax();
    if (spins % kSpinsBetweenChecks == 0) std::this_thread::yield();
  }
}

}  // namespace sonnx
