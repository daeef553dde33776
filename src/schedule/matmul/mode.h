#pragma once

#include <cstdint>

namespace warpweld {

// Who computes matrix products.
enum class MatmulMode : std::uint8_t {
  Auto,       // Whichever the cost model expects to be faster.
  Generated,  // A generated kernel wherever one can, however small the product.
  Library,    // cuBLASLt, with no epilogue but the bias.
};

}  // namespace warpweld
