// Walks several tensors of one shape together, in small rectangles that can go to different threads.
#pragma once

#include "runtime/tensor.hpp"

namespace sonnx {

class Tiling {
 public:
  static constexpr int kMostOperands = 13;

  struct Part {
    int64_t outer, row, column;
    int64_t rows, columns;
  };

  // Visits the axes in `order`, merging those that every operand stores one inside the other.
  Tiling(const Dims& shape, const Dims& order, const Dims* const* strides, int operands, int64_t most_elements);
  Tiling(const Dims& shape, const Dims& order, std::initializer_list<const Dims*> strides, int64_t most_elements)
      : Tiling(shape, order, strides.begin(), static_cast<int>(strides.size()), most_elements) {}

  int64_t count() const { return count_; }
  int64_t part_size() const { return rows_ * columns_; }
  Part part(int64_t index) const;
  int64_t offset(const Part& part, int operand) const {
    return offset_of(part.outer, outer_, strides_[operand]) + part.row * row_stride(operand) +
           part.column * stride(operand);
  }
  int64_t row_stride(int operand) const { return row_strides_[operand]; }
  int64_t stride(int operand) const { return column_strides_[operand]; }

  // Calls `visit(offset)` for each element of a part, where `offset(operand)` is its place in that operand.
  template <class Visit> void each(int64_t index, const Visit& visit) const {
    const Part p = part(index);
    int64_t first[kMostOperands];
    for (int i = 0; i < operands_; ++i) first[i] = offset(p, i);
    for (int64_t r = 0; r < p.rows; ++r) {
      for (int64_t c = 0; c < p.columns; ++c)
        visit([&](int i) { return first[i] + r * row_stride(i) + c * stride(i); });
    }
  }

 private:
  int operands_;
  Dims outer_, strides_[kMostOperands];
  int64_t row_strides_[kMostOperands] = {}, column_strides_[kMostOperands] = {};
  int64_t height_ = 1, width_ = 1;
  int64_t rows_ = 1, columns_ = 1;
  int64_t row_parts_ = 1, column_parts_ = 1, count_ = 0;
};

}  // namespace sonnx
