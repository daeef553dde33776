// A call of cuBLASLt, which a plan launches as it would a kernel.
#pragma once

#include <bit>
#include <compare>
#include <cstdint>
#include <cstring>
#include <span>

#include "base/dtype.h"

namespace warpweld {

// result = left * right + bias, for a batch of matrices. Sums are float32, and are rounded once.
struct LibraryGemm {
  DType factor_dtype, result_dtype;
  bool allows_tf32;
  bool left_is_k_major, right_is_k_major;  // The result's rows are contiguous.
  bool has_bias;                           // A vector along the columns, in the result's dtype.

  auto operator<=>(const LibraryGemm&) const = default;

  // The launch's arguments, in order. Each has 64 bits, and strides count elements.
  struct Arguments {
    struct Matrices {
      std::byte* data;
      std::int64_t pitch, batch_stride;
    };
    Matrices left, right, result;
    const std::byte* bias;
    std::int64_t batches, rows, columns, depth;
    std::byte* workspace;
    std::int64_t workspace_bytes;

    static Arguments from(std::span<void* const> values) {
      std::uint64_t words[sizeof(Arguments) / 8];
      for (std::size_t i = 0; i < std::size(words); ++i) std::memcpy(&words[i], values[i], 8);
      return std::bit_cast<Arguments>(words);
    }
  };
};

}  // namespace warpweld
