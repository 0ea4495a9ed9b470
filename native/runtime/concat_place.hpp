// Lets a step write its result where a Concat of channels will want it. The first such step allocates the Concat's
// result, channels last, and the others and the Concat find it through a result that they are given.
#pragma once

#include "runtime/step.hpp"

namespace sonnx {

class ConcatPlace {
 public:
  // The setting "place" is the result's first channel among the Concat's, and the number of those.
  explicit ConcatPlace(const Settings& settings) : place_(settings.integers("place")) {
    require(!is_given() || (place_.size() == 2 && place_[0] >= 0 && place_[1] > place_[0]), "a place among channels");
  }

  bool is_given() const { return place_.size() > 0; }

  // The result's innermost axis is the last of `order`, and its rows are evenly spaced.
  Tensor allocate(Context& context, const Values& v, int neighbour, Type type, const Dims& shape,
                  const Dims& order) const {
    if (!is_given()) return context.allocate(type, shape, order);
    require(shape.size() > 2 && order[-1] == 1 && shape[1] <= place_[1] - place_[0], "channels that fit their place");
    Dims joined = shape;
    joined[1] = place_[1];
    const Tensor* whole = v.has(neighbour) ? whole_around(v.any(neighbour), type, joined) : nullptr;
    const auto room = std::make_shared<Room>();
    room->whole = whole ? *whole : context.allocate(type, joined, order);
    Tensor part = room->whole.sliced(1, place_[0], shape[1]);
    part.storage = room;
    return part;
  }

  // The elements from one row of such a result to the next.
  int64_t stride(int64_t columns) const { return is_given() ? place_[1] : columns; }

  // The Concat's result that `part` lies in, if it does and that is as expected. A fallback's result lies in none.
  static const Tensor* whole_around(const Tensor& part, Type type, const Dims& shape) {
    const auto* room = dynamic_cast<const Room*>(part.storage.get());
    return room && room->whole.type == type && room->whole.shape == shape ? &room->whole : nullptr;
  }

 private:
  struct Room final : Storage {
    Tensor whole;
  };

  Dims place_;
};

}  // namespace sonnx
