#include "runtime/kv_cache.hpp"

#include "platform/pages.hpp"

namespace sonnx {
namespace {

constexpr int64_t kLeastCapacity = 256, kSlackBytes = 64;

}  // namespace

Tensor KvCache::from(Context& context, const Tensor& contents, int axis, int64_t capacity) {
  require(contents.type != Type::opaque, "a tensor of numbers");
  const auto cache = std::make_shared<KvCache>();
  cache->axis_ = contents.axis(axis);
  cache->length_ = contents.shape[cache->axis_];
  Dims shape = contents.shape;
  shape[cache->axis_] = std::max({capacity, cache->length_, kLeastCapacity});
  const Dims strides = dense_strides(shape, Dims::counting(shape.size()));
  cache->memory_ = map_pages(times(shape.product(), size_of(contents.type)) + kSlackBytes);
  char* data = static_cast<char*>(cache->memory_.get());
  cache->whole_ = {contents.type, shape, strides, data, nullptr};
  Tensor prefix{contents.type, contents.shape, strides, data, cache};
  context.copy(contents, prefix);
  return prefix;
}

KvCache* KvCache::holding(const Tensor& x) {
  auto* cache = x.storage && x.storage->own_bytes == 0 ? dynamic_cast<KvCache*>(x.storage.get()) : nullptr;
  if (!cache || x.data != cache->whole_.data || !(x.strides == cache->whole_.strides)) return nullptr;
  Dims shape = x.shape;
  shape[cache->axis_] = cache->whole_.shape[cache->axis_];
  return shape == cache->whole_.shape ? cache : nullptr;
}

std::optional<Tensor> KvCache::appended(Context& context, const Tensor& past, const Tensor& tail, int axis) {
  KvCache* cache = holding(past);
  if (!cache || cache->axis_ != axis || cache->length_ != past.shape[axis]) return {};
  const int64_t start = past.shape[axis], length = start + tail.shape[axis];
  Tensor present = length <= cache->whole_.shape[axis] ? past : from(context, past, axis, 2 * length);
  present.shape[axis] = length;
  context.copy(tail, present.sliced(axis, start, length - start));
  holding(present)->length_ = length;
  return present;
}

}  // namespace sonnx
