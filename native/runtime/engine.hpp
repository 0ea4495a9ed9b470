// What all the plans of one model share: the instruction set, the number of threads, and memory.
#pragma once

#include "runtime/context.hpp"

namespace sonnx {

class Engine {
 public:
  // Runs that overlap share `cores`, or `threads` if those are more. Engines that each serve one call share an arena.
  Engine(const Kernels& kernels, int threads, int cores = 1, const std::shared_ptr<Arena>& shared = nullptr)
      : packed_weights(shared),
        kernels_(kernels),
        threads_(std::min(threads, ThreadPool::kMostThreads)),
        cores_(std::min(cores, ThreadPool::kMostThreads)),
        arena_(shared ? shared : std::make_shared<Arena>()) {
    require(threads > 0, "a positive number of threads");
  }

  Context context() const { return {kernels_, *arena_, threads_, cores_}; }
  void end_run() const { arena_->end_run(); }

  WeightStore packed_weights;

 private:
  const Kernels& kernels_;
  int threads_, cores_;
  std::shared_ptr<Arena> arena_;
};

}  // namespace sonnx
