#pragma once

#include <cstdint>
#include <ostream>
#include <string_view>
#include <variant>

#include "base/table.h"

namespace warpweld {

// Programs are compiled against these values, so a new dtype comes last.
enum class DType : std::uint8_t {
  Bool,
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  UInt16,
  UInt32,
  Float8E4M3,  // No infinity: a cast saturates at 448.
  Float8E5M2,
  Float8E8M0,  // A power of two, for scales. No sign and no zero.
};

struct DTypeTraits {
  DType dtype;
  std::string_view name;       // As PyTorch spells it.
  std::string_view cuda_name;  // The element type in generated source.
  int bytes;
  bool is_float;
  DType computed_as;  // What holds a value in a register.
};

// clang-format off
inline constexpr DTypeTraits dtype_table[] = {
    {DType::Bool,       "bool",           "bool",   1, false, DType::Bool},
    {DType::UInt8,      "uint8",          "u8",     1, false, DType::UInt8},
    {DType::Int8,       "int8",           "i8",     1, false, DType::Int8},
    {DType::Int16,      "int16",          "i16",    2, false, DType::Int16},
    {DType::Int32,      "int32",          "int",    4, false, DType::Int32},
    {DType::Int64,      "int64",          "i64",    8, false, DType::Int64},
    {DType::Float16,    "float16",        "f16",    2, true,  DType::Float32},
    {DType::BFloat16,   "bfloat16",       "bf16",   2, true,  DType::Float32},
    {DType::Float32,    "float32",        "float",  4, true,  DType::Float32},
    {DType::Float64,    "float64",        "double", 8, true,  DType::Float64},
    {DType::UInt16,     "uint16",         "u16",    2, false, DType::UInt16},
    {DType::UInt32,     "uint32",         "u32",    4, false, DType::UInt32},
    {DType::Float8E4M3, "float8_e4m3fn",  "e4m3",   1, true,  DType::Float8E4M3},
    {DType::Float8E5M2, "float8_e5m2",    "e5m2",   1, true,  DType::Float8E5M2},
    {DType::Float8E8M0, "float8_e8m0fnu", "e8m0",   1, true,  DType::Float8E8M0},
};
// clang-format on
static_assert(rows_follow_enum_order(dtype_table, &DTypeTraits::dtype));

constexpr const DTypeTraits& traits(DType dtype) { return dtype_table[static_cast<std::size_t>(dtype)]; }
constexpr int size_of(DType dtype) { return traits(dtype).bytes; }
constexpr bool is_float(DType dtype) { return traits(dtype).is_float; }
constexpr DType computed_as(DType dtype) { return traits(dtype).computed_as; }

// Narrow floats, of 16 bits, are computed in float32 and rounded after each operator.
constexpr bool is_narrow_float(DType dtype) { return computed_as(dtype) != dtype; }

// These are moved, selected and cast, and have no arithmetic. A register holds their bits.
constexpr bool is_float8(DType dtype) { return is_float(dtype) && size_of(dtype) == 1; }

constexpr bool is_unsigned(DType dtype) {
  return dtype == DType::UInt8 || dtype == DType::UInt16 || dtype == DType::UInt32;
}

inline std::ostream& operator<<(std::ostream& out, DType dtype) { return out << traits(dtype).name; }

// A number of any dtype: a double for floats, an integer for the others.
using Scalar = std::variant<std::int64_t, double>;

}  // namespace warpweld
