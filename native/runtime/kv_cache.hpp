// A tensor with room to grow along one axis. It is state: it belongs to whoever runs the plan, who passes a prefix of
// it in as `past` and gets a longer one back as `present`. A prefix is an ordinary strided view:
//
//   head 0: [ token 0 | token 1 | ... | token length-1 | spare ...... ]
//   head 1: [ token 0 | token 1 | ... | token length-1 | spare ...... ]
//
// A narrow cache keeps float32 as float16, for as long as all values are within that type's range. `Storage` says so,
// and `make_step` widens it for every step that does not ask to read it as it is.
#pragma once

#include <optional>

#include "runtime/context.hpp"

namespace sonnx {

class KvCache : public std::enable_shared_from_this<KvCache> {
 public:
  // A cache that starts as a copy of `contents`. Its prefixes keep their memory alive, but grow only while it lives.
  static std::shared_ptr<KvCache> from(Context& context, const Tensor& contents, int axis, bool narrow);
  // The cache of which `x` is a prefix, if there is one.
  static std::shared_ptr<KvCache> holding(const Tensor& x);
  // The cache that grows along `axis`, and of which `x` is all, if there is one.
  static std::shared_ptr<KvCache> ending_with(const Tensor& x, int axis);
  // For any view of a cache of floats: at least the size of its largest value, or NaN.
  static std::optional<float> absmax_of(const Tensor& x);

  int axis() const { return axis_; }
  Tensor prefix(int64_t length) const;
  // The next append overwrites whatever follows this many tokens.
  void rewind_to(int64_t length) { length_ = length; }

  // These give the longer prefix. Only `tail` is copied, unless the cache is full.
  Tensor append(Context& context, const Tensor& tail);
  // Entry b of the first axis keeps starts[b] tokens, then has the new ones, and then zeros up to `length`.
  Tensor append_at(Context& context, const Tensor& tail, const Tensor& starts, int64_t length);

 private:
  struct Pages;

  Pages& pages() const;
  void move_to(Context& context, Type type, bool narrow, Dims shape);
  // Makes room for `length` tokens, in a type that holds `tail`, and gives that in this type.
  Tensor admit(Context& context, const Tensor& tail, int64_t length);

  Tensor whole_;  // at its capacity
  int axis_ = 0;
  int64_t length_ = 0;
  // From `zeros_from_[b]` to `zeros_to_`, entry b is known to be zeros, so a short sequence is not cleared anew.
  std::vector<int64_t> zeros_from_;
  int64_t zeros_to_ = 0;
};

}  // namespace sonnx
