// A Concat of channels, some of whose parts were written in their place. See runtime/concat_place.hpp.
#include "runtime/concat_place.hpp"

namespace sonnx {
namespace {

Step join_channels(const Settings&) {
  return [](Context& context, Values& v) {
    require(v[0].rank() > 2, "channels, and axes after them");
    Dims shape = v[0].shape;
    shape[1] = 0;
    for (int i = 0; i < v.size(); ++i) {
      require(v[i].type == v[0].type && v[i].rank() == shape.size(), "inputs of one type and rank");
      Dims others = v[i].shape;
      others[1] = shape[1] += others[1];
      require(others == shape, "inputs that differ only along the axis");
    }
    const Tensor* whole = nullptr;
    for (int i = v.size() - 1; i >= 0 && !whole; --i) whole = ConcatPlace::whole_around(v[i], v[0].type, shape);
    const Dims channels_last = Dims{0} + Dims::counting(shape.size()).part(2, shape.size()) + Dims{1};
    const Tensor y = whole ? *whole : context.allocate(v[0].type, shape, channels_last);
    for (int64_t i = 0, first = 0; i < v.size(); ++i) {
      const Tensor &part = v[static_cast<int>(i)], place = y.sliced(1, first, part.shape[1]);
      if (part.data != place.data) context.copy(part, place);
      first += part.shape[1];
    }
    v.set(y);
  };
}

const StepKind kind{"join_channels", join_channels};

}  // namespace
}  // namespace sonnx
