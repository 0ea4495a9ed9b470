// What a step works with during one call: kernels, threads and memory.
#pragma once

#include "kernels/kernels.hpp"
#include "platform/float_mode.hpp"
#include "runtime/memory.hpp"
#include "runtime/tensor.hpp"
#include "runtime/thread_pool.hpp"

namespace sonnx {

struct Monitor;

// Working memory for each thread.
class Scratch {
 public:
  Scratch(Tensor memory, int64_t each) : memory_(std::move(memory)), each_(each) {}
  float* of(int thread) const { return memory_.as<float>() + thread * each_; }

 private:
  Tensor memory_;
  int64_t each_;
};

class Context {
 public:
  Context(const Kernels& target, Arena& arena, int threads, int cores)
      : kernels(target), pool(threads, cores), arena_(arena) {}

  Tensor allocate(Type type, const Dims& shape, const Dims& order);
  Tensor allocate(Type type, const Dims& shape) { return allocate(type, shape, Dims::counting(shape.size())); }
  Scratch scratch(int64_t floats);

  // Of the same shape and type.
  void copy(const Tensor& from, const Tensor& to);
  Tensor copied(const Tensor& from);
  // These return their argument where it already is what is asked for.
  Tensor dense(const Tensor& from) { return from.is_dense() ? from : copied(from); }
  Tensor reshaped(Tensor from, const Dims& shape);
  Tensor floats(const Tensor& from);
  Tensor float_rows(const Tensor& from);
  Tensor dense_floats(const Tensor& from) { return dense(floats(from)); }
  Tensor as_declared(const Tensor& from) { return from.is_narrowed() ? floats(from) : from; }
  // From floats that are contiguous in some order of their axes.
  Tensor narrowed(const Tensor& from, Type type);

  // Calls `body(first, last, thread)` over [0, count), on several threads if that pays. `cost` is an item's,
  // in about the time that copying a float takes.
  template <class Body> void ranges(int64_t count, int64_t cost, const Body& body) {
    constexpr int64_t kWorthATask = 8192;
    const int64_t least = std::max<int64_t>(1, kWorthATask / std::max<int64_t>(cost, 1));
    const int64_t tasks = std::clamp<int64_t>(count / least, 1, int64_t{4} * pool.size());
    if (count > 0)
      pool.run(tasks, [&](int64_t i, int thread) { body(count * i / tasks, count * (i + 1) / tasks, thread); });
  }

  // The same, calling `body(index, thread)`.
  template <class Body> void each(int64_t count, int64_t cost, const Body& body) {
    ranges(count, cost, [&](int64_t first, int64_t last, int thread) {
      for (int64_t i = first; i < last; ++i) body(i, thread);
    });
  }

  const Kernels& kernels;
  ThreadPool pool;
  Monitor* monitor = nullptr;  // set while a plan runs

 private:
  Arena& arena_;
  DefaultFloatMode float_mode_;
};

}  // namespace sonnx
