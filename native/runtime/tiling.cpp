#include "runtime/tiling.hpp"

namespace sonnx {

Tiling::Tiling(const Dims& shape, const Dims& order, const Dims* const* strides, int operands, int64_t most_elements)
    : operands_(operands) {
  if (shape.product() == 0) return;
  Dims merged;
  for (const int64_t axis : order) {
    if (shape[axis] == 1) continue;
    bool nested = merged.size() > 0;
    for (int i = 0; i < operands && nested; ++i) nested = strides_[i][-1] == (*strides[i])[axis] * shape[axis];
    if (!nested) merged.push(1);
    merged[-1] *= shape[axis];
    for (int i = 0; i < operands; ++i) {
      if (!nested) strides_[i].push(0);
      strides_[i][-1] = (*strides[i])[axis];
    }
  }
  const int rank = merged.size();
  if (rank > 0) width_ = merged[-1];
  if (rank > 1) height_ = merged[-2];
  for (int i = 0; i < operands; ++i) {
    if (rank > 0) column_strides_[i] = strides_[i][-1];
    if (rank > 1) row_strides_[i] = strides_[i][-2];
  }
  outer_ = merged.part(0, rank - 2);
  columns_ = std::clamp<int64_t>(most_elements, 1, width_);
  rows_ = std::clamp<int64_t>(most_elements / columns_, 1, height_);
  row_parts_ = divide_up(height_, rows_);
  column_parts_ = divide_up(width_, columns_);
  count_ = outer_.product() * row_parts_ * column_parts_;
}

Tiling::Part Tiling::part(int64_t index) const {
  const int64_t column = index % column_parts_ * columns_, band = index / column_parts_,
                row = band % row_parts_ * rows_;
  return {band / row_parts_, row, column, std::min(rows_, height_ - row), std::min(columns_, width_ - column)};
}

}  // namespace sonnx
