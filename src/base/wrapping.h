#pragma once

#include <cstdint>

#include "base/dtype.h"

namespace warpweld {

// What an integer becomes when it is converted to an integer dtype, or to bool.
constexpr std::int64_t wrapped(std::int64_t value, DType dtype) {
  switch (dtype) {
    case DType::Bool: return value != 0 ? 1 : 0;
    case DType::UInt8: return static_cast<std::uint8_t>(value);
    case DType::Int8: return static_cast<std::int8_t>(value);
    case DType::Int16: return static_cast<std::int16_t>(value);
    case DType::Int32: return static_cast<std::int32_t>(value);
    case DType::UInt16: return static_cast<std::uint16_t>(value);
    case DType::UInt32: return static_cast<std::uint32_t>(value);
    default: return value;
  }
}

}  // namespace warpweld
