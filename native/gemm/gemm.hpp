// A GEMM with packed weights, and its epilogue.
// Matrix products and convolutions differ only in where their rows lie.
#pragma once

#include "gemm/epilogue.hpp"
#include "gemm/weights.hpp"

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

// A step that holds one has these inputs: x, and optionally the epilogue's operand, the zero point of x, and the
// epilogue's scale, for all columns or for each. Its settings are the packed "weights", "quantize_a", and the
// epilogue's.
class Gemm {
 public:
  explicit Gemm(const Settings& settings);

  const Weights& weights() const { return *weights_; }
  // What a zero of x is, once `as_a` has made signed bytes unsigned.
  static int32_t zero_of(const Values& v);
  // x as the kernels read it: float32, or uint8.
  Tensor as_a(Context& context, const Tensor& x) const;
  // The same once it is laid out, and in the type that the microkernel reads.
  Tensor for_kernel(Context& context, Tensor x) const;
  // The result has `shape`, laid out in `order` as a matrix of rows and columns.
  Tensor operator()(Context& context, const Values& v, const Rows& rows, const Dims& shape, const Dims& order) const;

 private:
  std::shared_ptr<const Weights> weights_;
  Epilogue epilogue_;
  bool quantize_a_;
};

// For the makers of steps: that `run_gemm` can take these weights.
void check_weights(const Context& context, const Weights& weights, bool quantize_a);
void run_gemm(Context& context, const Weights& weights, const Rows& rows, bool quantize_a, const Epilogue& epilogue);

}  // namespace sonnx
