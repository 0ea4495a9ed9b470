#include "runtime/thread_pool.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "platform/cores.hpp"
#include "runtime/tensor.hpp"

namespace sonnx {
namespace {

// Long enough to bridge the Python between two tokens, short enough not to hold a shared core.
constexpr std::chrono::microseconds kSpinTime{1000};
constexpr int kSpinsBetweenChecks = 256;

}  // namespace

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

  // How many threads the caller now leads, itself included; 1 if it did not get the pool.
  int acquire(int threads) {
    if (acquired_.exchange(true, std::memory_order_acquire)) return 1;
    try {
      for (; started_ < threads; ++started_) std::thread([this, thread = started_] { serve(thread); }).detach();
    } catch (const std::system_error&) {
      threads = started_;
    }
    if (threads == 1) release();
    return threads;
  }

  void release() { acquired_.store(false, std::memory_order_release); }

  void run(int threads, int64_t count, const void* task, ThreadPool::Call call) {
    require(count <= INT32_MAX, "fewer tasks");
    threads = static_cast<int>(std::min<int64_t>(threads, count));
    job_.task = task;
    job_.call = call;
    job_.core.store(Placement::core(), std::memory_order_relaxed);
    job_.threads.store(threads, std::memory_order_relaxed);
    job_.left.store(count, std::memory_order_relaxed);
    bool woke = false;
    for (int t = threads - 1; t >= 0; --t) {
      slots_[t].range.store(static_cast<uint64_t>(count * t / threads) << 32 | count * (t + 1) / threads);
      if (slots_[t].asleep.load()) {
        const std::lock_guard lock(slots_[t].mutex);
        slots_[t].wake.notify_one();
        woke = true;
      }
    }
    if (woke) std::this_thread::yield();  // so that a worker that was put on this core can leave it
    work(0);
    for (int spins = 1; job_.left.load(std::memory_order_acquire) != 0; ++spins) {
      relax();
      if (spins % kSpinsBetweenChecks == 0) std::this_thread::yield();
    }
  }

 private:
  struct alignas(128) Slot {
    std::atomic<uint64_t> range{0};  // the first unclaimed task, above the end of the share
    std::atomic<bool> asleep{false};
    std::mutex mutex;
    std::condition_variable wake;
  };

  struct alignas(128) Job {
    const void* task = nullptr;
    ThreadPool::Call call = nullptr;
    std::atomic<int> threads{0}, core{-1};
    std::atomic<int64_t> left{0};
  };

  static bool has_tasks(uint64_t range) { return range >> 32 < (range & UINT32_MAX); }

  // The job is read only with one of its tasks claimed, so it cannot have ended or changed.
  int64_t drain(int slot, int thread) {
    std::atomic<uint64_t>& shared = slots_[slot].range;
    int64_t done = 0;
    for (uint64_t range = shared.load(std::memory_order_acquire); has_tasks(range);) {
      const bool own = slot == thread;
      const uint64_t rest = own ? range + (uint64_t{1} << 32) : range - 1;
      if (!shared.compare_exchange_weak(range, rest, std::memory_order_acq_rel)) continue;
      job_.call(job_.task, static_cast<int64_t>(own ? range >> 32 : rest & UINT32_MAX), thread);
      ++done;
      range = rest;
    }
    return done;
  }

  // A worker steals only while it has unreported tasks, which pins the job, and with it the bound on `thread`.
  void work(int thread) {
    int64_t done = drain(thread, thread);
    if (done == 0 && thread != 0) return;
    const int threads = job_.threads.load(std::memory_order_relaxed);
    for (int step = 1; step < threads; ++step) done += drain((thread + step) % threads, thread);
    job_.left.fetch_sub(done, std::memory_order_release);
  }

  void await(Slot& slot, Placement& placement) const {
    std::chrono::steady_clock::time_point start;
    for (int spins = 1; !has_tasks(slot.range.load(std::memory_order_relaxed)); ++spins) {
      relax();
      if (spins % kSpinsBetweenChecks != 0) continue;
      placement.leave(job_.core.load(std::memory_order_relaxed));
      std::this_thread::yield();
      const auto now = std::chrono::steady_clock::now();
      if (spins == kSpinsBetweenChecks) start = now;
      if (now - start < kSpinTime) continue;
      std::unique_lock lock(slot.mutex);
      slot.asleep.store(true);
      if (!has_tasks(slot.range.load())) slot.wake.wait(lock);
      slot.asleep.store(false);
      spins = 0;  // if others took its share before it woke, it still stays up for the next
    }
  }

  [[noreturn]] void serve(int thread) {
    for (Placement placement;;) {
      await(slots_[thread], placement);
      placement.leave(job_.core.load(std::memory_order_relaxed));
      work(thread);
    }
  }

  static inline std::atomic<Workers*> current{nullptr};
  Slot slots_[ThreadPool::kMostThreads];
  Job job_;
  std::atomic<bool> acquired_{false};
  int started_ = 1;
};

void ThreadPool::release() {
  if (present_ > 1) workers_->release();
  present_ = 0;
}

bool ThreadPool::acquire() {
  if (present_ == 0 && wanted_ > 1) {
    workers_ = &Workers::of_process();
    present_ = workers_->acquire(wanted_);
  }
  return present_ > 1;
}

void ThreadPool::share(int64_t count, const void* task, Call call) { workers_->run(present_, count, task, call); }

}  // namespace sonnx
