// Tensor maps: how TMA is told to move boxes of a strided tensor.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "base/dtype.h"

namespace warpweld {

// The arguments of cuTensorMapEncodeTiled, innermost axis first. Elements out of range load as zero.
struct TensorMapDescription {
  DType dtype = DType::Float16;
  void* address = nullptr;                  // A multiple of 16.
  std::vector<std::uint64_t> sizes;         // One to five axes.
  std::vector<std::uint64_t> byte_strides;  // Of every axis but the innermost, which is contiguous.
  std::vector<std::uint32_t> box;           // The elements that one copy moves along each axis.
  int swizzle_bytes = 0;                    // 0, 32, 64 or 128.
  bool rounds_to_tf32 = false;              // Of float32, as it is loaded. The tensor cores would truncate.
};

// The encoded map, which a kernel takes as a __grid_constant__ parameter.
struct alignas(64) TensorMap {
  std::array<std::uint64_t, 16> opaque{};
};

}  // namespace warpweld
