// A GEMM with packed weights, and its epilogue.
// Matrix products and convolutions differ only in where their rows lie.
#pragma once

#include "gemm/epilogue.hpp"
#include "gemm/weights.hpp"
#include "runtime/concat_place.hpp"

namespace sonnx {

// Row i starts at the i-th position of `shape`. All strides and offsets are in bytes.
struct Rows {
  const char* data;
  Type type;
  Dims shape, strides;
  std::vector<int64_t> segments;
  int64_t group_stride;
  // Which rows of the output they make. Without strides, those follow each other. Columns beyond the end of an
  // output's row go on in the next.
  int64_t first_result = 0;
  Dims result_strides = {};
  int64_t result_group_stride = 0;

  void locate(int64_t first, int count, int64_t group, const char** starts) const;
};

// A step that holds one has the inputs below. Its settings are the packed "weights", "quantize_a", and those of the
// epilogue and of `ConcatPlace`.
class Gemm {
 public:
  // All but x are optional. The scale and the int32 offset are one number, or one for each column.
  enum Input : uint8_t { kX, kOperand, kZeroPoint, kScale, kOffset, kNeighbour, kWeights, kWeightZero };

  struct Output {
    Tensor y, operand;
    int64_t columns;
  };
  // The epilogue of one call, and the memory that it points to.
  struct Call {
    Epilogue epilogue;
    Tensor scale, offset;
  };

  explicit Gemm(const Settings& settings) : Gemm(settings, settings.object<Weights>("weights"), 1) {}
  // Each row makes `repeats` neighbouring rows of the output. Null `weights` are integers that come with each run.
  Gemm(const Settings& settings, std::shared_ptr<const Weights> weights, int64_t repeats);
  // For one run, with such weights.
  Gemm with(Weights weights) const;

  const Weights& weights() const { return *weights_; }
  // What a zero of x is, once `as_a` has made signed bytes unsigned.
  static int32_t zero_of(const Values& v);
  // x as the kernels read it: float32, or uint8.
  Tensor as_a(Context& context, const Tensor& x) const;
  // The same once it is laid out, and in the type that the microkernel reads.
  Tensor for_kernel(Context& context, Tensor x) const;

  // The result has `shape`, laid out in `order` as a matrix of rows and columns.
  Output output(Context& context, const Values& v, const Dims& shape, const Dims& order) const;
  Call call(Context& context, const Values& v, const Output& output) const;
  // Those two, and the product.
  Tensor operator()(Context& context, const Values& v, const Rows& rows, const Dims& shape, const Dims& order) const;

 private:
  std::shared_ptr<const Weights> weights_;
  Epilogue epilogue_;
  ConcatPlace place_;
  bool quantize_a_;
};

// For the makers of steps: that `run_gemm` can take these weights.
void check_weights(const Context& context, const Weights& weights, bool quantize_a);
void run_gemm(Context& context, const Weights& weights, const Rows& rows, bool quantize_a, const Epilogue& epilogue);

}  // namespace sonnx
