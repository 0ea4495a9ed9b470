// Where activations and packed weights live. Every allocation is aligned to, and followed by, 64 readable bytes.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "runtime/tensor.hpp"

namespace sonnx {

// Recycles the blocks of one model, or of all eager calls, most recently freed first, so that they are still in the
// cache. Results stay in their blocks, which come back when the caller drops them.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  // It keeps no more than `most_spare` bytes that are not in use, and none that `runs_kept` runs have not used.
  explicit Arena(int64_t most_spare = INT64_MAX, uint64_t runs_kept = 8) : room_(most_spare), runs_kept_(runs_kept) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  std::shared_ptr<Storage> take(int64_t bytes, char*& data);
  // Frees what recent runs have not used, which keeps memory flat while shapes change.
  void end_run();

 private:
  struct Block;
  struct Spare {
    char* data;
    uint64_t last_run;
  };
  static constexpr int kClasses = 4 * 48;

  // Nobody waits for this lock (a fork could leave it held): whoever finds it taken uses the heap.
  std::atomic_flag busy_ = ATOMIC_FLAG_INIT;
  std::vector<Spare> spares_[kClasses];
  int64_t room_;
  uint64_t runs_kept_, runs_ = 0;
};

// Lays packed weights end to end in huge pages, in the order in which they are read. It starts as zeros.
class WeightStore {
 public:
  // Weights that serve one run are better taken from an arena, whose pages are there already.
  explicit WeightStore(std::shared_ptr<Arena> arena = nullptr) : arena_(std::move(arena)) {}

  char* take(int64_t bytes);

 private:
  std::shared_ptr<Arena> arena_;
  std::vector<std::shared_ptr<void>> mappings_;
  char *next_ = nullptr, *end_ = nullptr;
  int64_t total_ = 0;
};

}  // namespace sonnx
