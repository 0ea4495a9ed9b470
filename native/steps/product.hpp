// Rows times packed weights, with everything that is done to the sums before they are stored.
// Matrix products and convolutions differ only in where their rows lie.
#pragma once

#include "steps/weights.hpp"

namespace sonnx {

// Row i starts at the i-th position of `shape`. All strides and offsets are in bytes.
struct Rows {
  const char* data;
  Type type;
  Dims shape, strides;
  std::vector<int64_t> segments;
  int64_t group_stride;

  void locate(int64_t first, int count, int64_t group, const char** starts) const;
};

// A step that holds one has these inputs: x, and optionally the operand of `Finish`, the zero point of x,
// and a scale for all columns or for each. Its settings are those of `Weights`, and of `Finish` by name.
class Product {
 public:
  explicit Product(const Settings& settings);

  const Weights& weights() const { return weights_; }
  // What a zero of x is, once `as_operand` has made signed bytes unsigned.
  static int32_t zero_of(const Values& v);
  // x as the kernels read it: float32, or uint8.
  Tensor as_operand(Context& context, const Tensor& x) const;
  // The same once it is laid out, and as wide as this target wants its integers.
  Tensor for_kernel(Context& context, Tensor x) const;
  // The result has `shape`, laid out in `order` as a matrix of rows and columns.
  Tensor operator()(Context& context, const Values& v, const Rows& rows, const Dims& shape, const Dims& order) const;

 private:
  Weights weights_;
  Finish finish_{};
  bool round_rows_;
};

void multiply(Context& context, const Weights& weights, const Rows& rows, int32_t zero, bool round_rows,
              const Finish& finish);

}  // namespace sonnx
