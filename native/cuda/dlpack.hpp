// The binary layout of DLPack 1.x, as far as it is used here.
#pragma once

#include <cstdint>

namespace sonnx::dlpack {

constexpr int32_t kCuda = 2, kCudaManaged = 13;
constexpr uint64_t kIsCopied = 2, kIsPadded = 4;  // padded: an element narrower than a byte takes a whole one

struct Tensor {
  void* data;
  int32_t device_type, device;
  int32_t rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;  // in elements; null for row-major order
  uint64_t byte_offset;
};

struct Legacy {
  static constexpr const char *kName = "dltensor", *kUsedName = "used_dltensor";
  Tensor tensor;
  void* context;
  void (*deleter)(Legacy*);
};

struct Versioned {
  static constexpr const char *kName = "dltensor_versioned", *kUsedName = "used_dltensor_versioned";
  uint32_t major, minor;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;
  Tensor tensor;
};

static_assert(sizeof(Tensor) == 48 && sizeof(Legacy) == 64 && sizeof(Versioned) == 80);

}  // namespace sonnx::dlpack
