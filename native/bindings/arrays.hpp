// Python objects as tensors and back. Both need the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include "runtime/tensor.hpp"

namespace sonnx {

// An array of a known type is viewed in place. Anything else becomes an opaque tensor that carries the object.
Tensor tensor_from(const pybind11::object& given);
pybind11::object object_from(const Tensor& tensor);

}  // namespace sonnx
