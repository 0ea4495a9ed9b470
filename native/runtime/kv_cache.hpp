// A tensor with room to grow along one axis. It is state: it belongs to whoever runs the plan, who passes it in
// as `past` and gets it back as `present`. To every step but those that append, it is an ordinary strided view:
//
//   head 0: [ token 0 | token 1 | ... | token length-1 | spare ...... ]
//   head 1: [ token 0 | token 1 | ... | token length-1 | spare ...... ]
#pragma once

#include <optional>

#include "runtime/context.hpp"

namespace sonnx {

class KvCache final : public Storage {
 public:
  // A cache that starts as a copy of `contents`.
  static Tensor from(Context& context, const Tensor& contents, int axis, int64_t capacity);
  // The cache of which `x` is a prefix, if there is one.
  static KvCache* holding(const Tensor& x);
  // `past` followed by `tail`, if `past` is all that a cache holds and it grows along `axis`. Only `tail` is
  // copied, unless the cache is full.
  static std::optional<Tensor> appended(Context& context, const Tensor& past, const Tensor& tail, int axis);

  int axis() const { return axis_; }
  // The next append overwrites whatever follows this prefix.
  void rewind_to(const Tensor& prefix) { length_ = prefix.shape[axis_]; }

 private:
  std::shared_ptr<void> memory_;  // spare capacity costs nothing until it is written
  Tensor whole_;                  // at its capacity, and without a storage
  int axis_ = 0;
  int64_t length_ = 0;
};

}  // namespace sonnx
