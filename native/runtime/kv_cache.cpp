#include "runtime/kv_cache.hpp"

#include <cmath>

#include "platform/pages.hpp"

namespace sonnx {
namespace {

constexpr int64_t kLeastCapacity = 1024, kGrowth = 4, kSlackBytes = 64;

// Below 2^-13, float16's subnormals are coarser than its 11 bits are for the largest value.
bool suits_float16(float absmax) { return absmax == 0 || (absmax >= 0x1p-13F && absmax <= 65504); }

}  // namespace

// Spare capacity costs nothing until it is written.
struct KvCache::Pages final : Storage {
  std::shared_ptr<void> memory;
  std::weak_ptr<KvCache> owner;
  float absmax = 0;  // of all that was ever appended
};

KvCache::Pages& KvCache::pages() const { return static_cast<Pages&>(*whole_.storage); }

std::shared_ptr<KvCache> KvCache::from(Context& context, const Tensor& contents, int axis, bool narrow) {
  require(contents.type != Type::opaque, "a tensor of numbers");
  auto cache = std::make_shared<KvCache>();
  cache->axis_ = contents.axis(axis);
  Dims shape = contents.shape;
  shape[cache->axis_] = std::max(2 * shape[cache->axis_], kLeastCapacity);
  narrow &= contents.type == Type::f32;
  cache->move_to(context, narrow ? Type::f16 : contents.type, narrow, shape);
  cache->append(context, contents);
  return cache;
}

std::shared_ptr<KvCache> KvCache::holding(const Tensor& x) {
  const auto* pages = x.storage && x.storage->own_bytes == 0 ? dynamic_cast<Pages*>(x.storage.get()) : nullptr;
  auto cache = pages ? pages->owner.lock() : nullptr;
  if (!cache || x.data != cache->whole_.data || !(x.strides == cache->whole_.strides)) return nullptr;
  Dims shape = x.shape;
  shape[cache->axis_] = cache->whole_.shape[cache->axis_];
  return shape == cache->whole_.shape ? cache : nullptr;
}

std::shared_ptr<KvCache> KvCache::ending_with(const Tensor& x, int axis) {
  auto cache = holding(x);
  return cache && cache->axis_ == axis && cache->length_ == x.shape[axis] ? cache : nullptr;
}

std::optional<float> KvCache::absmax_of(const Tensor& x) {
  const auto* pages = dynamic_cast<Pages*>(x.storage.get());
  return pages ? std::optional(pages->absmax) : std::nullopt;
}

Tensor KvCache::prefix(int64_t length) const { return whole_.sliced(axis_, 0, length); }

// The old pages go as soon as no step reads them, so a model's caches are never all held twice.
void KvCache::move_to(Context& context, Type type, bool narrow, Dims shape) {
  auto fresh = std::make_shared<Pages>();
  const int64_t bytes = times(shape.product(), size_of(type)) + kSlackBytes;
  fresh->memory = map_pages(bytes);
  avoid_huge_pages(fresh->memory.get(), bytes);
  fresh->owner = weak_from_this();
  fresh->is_narrowed = narrow;
  Tensor moved{type, shape, dense_strides(shape, Dims::counting(shape.size())), static_cast<char*>(fresh->memory.get()),
               fresh};
  if (whole_.storage) {
    fresh->absmax = pages().absmax;
    context.copy(type == whole_.type ? prefix(length_) : context.floats(prefix(length_)),
                 moved.sliced(axis_, 0, length_));
  }
  whole_ = std::move(moved);
}

Tensor KvCache::admit(Context& context, const Tensor& tail, int64_t length) {
  float absmax = pages().absmax;
  Tensor dense = is_float(tail.type) ? context.dense(context.as_declared(tail)) : tail;
  if (is_float(tail.type)) {
    const float own = context.kernels.absmax_of_rows(dense.data, dense.type, 1, 0, dense.count());
    absmax = std::isnan(own) ? own : std::max(absmax, own);
  }
  const bool narrow = pages().is_narrowed && suits_float16(absmax);
  Dims shape = whole_.shape;
  if (length > shape[axis_]) shape[axis_] = times(kGrowth, length);
  if (narrow != pages().is_narrowed || !(shape == whole_.shape))
    move_to(context, narrow ? Type::f16 : dense.type, narrow, shape);
  pages().absmax = absmax;
  return narrow ? context.narrowed(dense, Type::f16) : dense;
}

Tensor KvCache::append(Context& context, const Tensor& tail) {
  const int64_t tokens = tail.shape[axis_];
  const Tensor stored = admit(context, tail, length_ + tokens);
  context.copy(stored, whole_.sliced(axis_, length_, tokens));
  zeros_to_ = 0;
  return prefix(length_ += tokens);
}

Tensor KvCache::append_at(Context& context, const Tensor& tail, const Tensor& starts, int64_t length) {
  const int64_t tokens = tail.shape[axis_], batch = whole_.shape[0];
  const Tensor stored = admit(context, tail, length);
  int64_t no_bits = 0;
  const Tensor zero{whole_.type, {}, {}, reinterpret_cast<char*>(&no_bits), nullptr};
  zeros_from_.resize(batch);
  for (int64_t b = 0; b < batch; ++b) {
    const Tensor entry = whole_.sliced(0, b, 1);
    const auto clear = [&](int64_t first, int64_t end) {
      if (first >= end) return;
      const Tensor part = entry.sliced(axis_, first, end - first);
      context.copy(zero.broadcast(part.shape), part);
    };
    const int64_t start = starts.integer(b), end = start + tokens;
    clear(length_, start);
    context.copy(stored.sliced(0, b, 1), entry.sliced(axis_, start, tokens));
    clear(end, std::min(zeros_from_[b], length));
    clear(std::max({end, zeros_from_[b], zeros_to_}), length);
    zeros_from_[b] = end;
  }
  zeros_to_ = length;
  return prefix(length_ = length);
}

}  // namespace sonnx
