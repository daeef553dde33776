// The elementwise operators. Each is a row here and a device function of the same name in its header.
// NaN, infinities, signed zeros and integer division follow PyTorch's CUDA kernels.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/table.h"

namespace warpweld {

// clang-format off
enum class ScalarOp : std::uint8_t {
  Add, Sub, Mul, Div, Neg, Fma, FloorDiv, TruncDiv, Remainder, Fmod, Abs, Maximum, Minimum, Fmax, Fmin,
  Equal, NotEqual, Less, LessEqual, Greater, GreaterEqual, Where,
  And, Or, Xor, Not, ShiftLeft, ShiftRight,
  Floor, Ceil, Trunc, Round, CopySign, SignBit, NextAfter,
  Sqrt, Rsqrt, Pow, Exp, Exp2, Expm1, Log, Log2, Log10, Log1p, Hypot,
  Sin, Cos, Tan, Asin, Acos, Atan, Atan2, Sinh, Cosh, Tanh, Asinh, Acosh, Atanh,
  Erf, Erfc, Erfcx, Erfinv, Lgamma, RandomWord, ToE4M3, ToE5M2, FromE4M3, FromE5M2, SameBits,
  FastDiv, FastExp, FastOnePlusErf, FastOnePlusTanh, FastOneOverOnePlusExp, FastGelu, FastGeluSlope,
  BitsAsE4M3, BitsAsE5M2, BitsAsE8M0,
};
// clang-format on

// The operands of an operator share one dtype, but for the condition of Where.
enum class Signature : std::uint8_t {
  Any,        // T -> T. On booleans, the result is whether the integer result is not zero.
  Float,      // T -> T for floats.
  Bits,       // T -> T for integers and booleans.
  Predicate,  // T -> bool.
  Select,     // bool, T, T -> T.
  Twin,       // float32 <-> int32, float64 <-> int64, and an 8-bit float -> uint8.
  Code,       // uint8 -> the 8-bit float of that name.
};

struct ScalarOpTraits {
  ScalarOp op;
  std::string_view name;
  int arity;
  Signature signature;
  int cost;                     // Roughly, instructions in float32.
  bool smooth;                  // A small error in an operand makes a small error in the result, not a jump.
  std::string_view infix = {};  // The C++ operator that means the same, if there is one.
};

// clang-format off
inline constexpr ScalarOpTraits scalar_op_table[] = {
    {ScalarOp::Add,             "add",                2, Signature::Any,        1, true,  "+"},
    {ScalarOp::Sub,             "sub",                2, Signature::Any,        1, true,  "-"},
    {ScalarOp::Mul,             "mul",                2, Signature::Any,        1, true,  "*"},
    {ScalarOp::Div,             "div",                2, Signature::Float,      8, true,  "/"},
    {ScalarOp::Neg,             "neg",                1, Signature::Any,        1, true,  "-"},
    {ScalarOp::Fma,             "fma",                3, Signature::Float,      1, true},
    {ScalarOp::FloorDiv,        "floor_div",          2, Signature::Any,       24, false},
    {ScalarOp::TruncDiv,        "trunc_div",          2, Signature::Any,       16, false},
    {ScalarOp::Remainder,       "remainder",          2, Signature::Any,       24, false},
    {ScalarOp::Fmod,            "fmod",               2, Signature::Any,       24, false},
    {ScalarOp::Abs,             "abs",                1, Signature::Any,        1, true},
    {ScalarOp::Maximum,         "maximum",            2, Signature::Any,        1, true},
    {ScalarOp::Minimum,         "minimum",            2, Signature::Any,        1, true},
    {ScalarOp::Fmax,            "fmax",               2, Signature::Float,      1, true},
    {ScalarOp::Fmin,            "fmin",               2, Signature::Float,      1, true},
    {ScalarOp::Equal,           "equal",              2, Signature::Predicate,  1, false, "=="},
    {ScalarOp::NotEqual,        "not_equal",          2, Signature::Predicate,  1, false, "!="},
    {ScalarOp::Less,            "less",               2, Signature::Predicate,  1, false, "<"},
    {ScalarOp::LessEqual,       "less_equal",         2, Signature::Predicate,  1, false, "<="},
    {ScalarOp::Greater,         "greater",            2, Signature::Predicate,  1, false, ">"},
    {ScalarOp::GreaterEqual,    "greater_equal",      2, Signature::Predicate,  1, false, ">="},
    {ScalarOp::Where,           "where",              3, Signature::Select,     1, true},
    {ScalarOp::And,             "bit_and",            2, Signature::Bits,       1, false, "&"},
    {ScalarOp::Or,              "bit_or",             2, Signature::Bits,       1, false, "|"},
    {ScalarOp::Xor,             "bit_xor",            2, Signature::Bits,       1, false, "^"},
    {ScalarOp::Not,             "bit_not",            1, Signature::Bits,       1, false},
    {ScalarOp::ShiftLeft,       "shift_left",         2, Signature::Bits,       2, false},
    {ScalarOp::ShiftRight,      "shift_right",        2, Signature::Bits,       2, false},
    {ScalarOp::Floor,           "floor",              1, Signature::Float,      2, false},
    {ScalarOp::Ceil,            "ceil",               1, Signature::Float,      2, false},
    {ScalarOp::Trunc,           "trunc",              1, Signature::Float,      2, false},
    {ScalarOp::Round,           "round",              1, Signature::Float,      2, false},
    {ScalarOp::CopySign,        "copysign",           2, Signature::Float,      1, false},
    {ScalarOp::SignBit,         "signbit",            1, Signature::Predicate,  1, false},
    {ScalarOp::NextAfter,       "nextafter",          2, Signature::Float,     12, false},
    {ScalarOp::Sqrt,            "sqrt",               1, Signature::Float,      8, true},
    {ScalarOp::Rsqrt,           "rsqrt",              1, Signature::Float,      4, true},
    {ScalarOp::Pow,             "pow",                2, Signature::Any,       48, false},
    {ScalarOp::Exp,             "exp",                1, Signature::Float,      8, true},
    {ScalarOp::Exp2,            "exp2",               1, Signature::Float,      4, true},
    {ScalarOp::Expm1,           "expm1",              1, Signature::Float,     20, true},
    {ScalarOp::Log,             "log",                1, Signature::Float,     20, true},
    {ScalarOp::Log2,            "log2",               1, Signature::Float,     20, true},
    {ScalarOp::Log10,           "log10",              1, Signature::Float,     20, true},
    {ScalarOp::Log1p,           "log1p",              1, Signature::Float,     24, true},
    {ScalarOp::Hypot,           "hypot",              2, Signature::Float,     24, true},
    {ScalarOp::Sin,             "sin",                1, Signature::Float,     32, false},
    {ScalarOp::Cos,             "cos",                1, Signature::Float,     32, false},
    {ScalarOp::Tan,             "tan",                1, Signature::Float,     32, false},
    {ScalarOp::Asin,            "asin",               1, Signature::Float,     24, false},
    {ScalarOp::Acos,            "acos",               1, Signature::Float,     24, false},
    {ScalarOp::Atan,            "atan",               1, Signature::Float,     24, true},
    {ScalarOp::Atan2,           "atan2",              2, Signature::Float,     40, false},
    {ScalarOp::Sinh,            "sinh",               1, Signature::Float,     24, true},
    {ScalarOp::Cosh,            "cosh",               1, Signature::Float,     16, true},
    {ScalarOp::Tanh,            "tanh",               1, Signature::Float,     16, true},
    {ScalarOp::Asinh,           "asinh",              1, Signature::Float,     40, true},
    {ScalarOp::Acosh,           "acosh",              1, Signature::Float,     40, false},
    {ScalarOp::Atanh,           "atanh",              1, Signature::Float,     32, false},
    {ScalarOp::Erf,             "erf",                1, Signature::Float,     24, true},
    {ScalarOp::Erfc,            "erfc",               1, Signature::Float,     40, true},
    {ScalarOp::Erfcx,           "erfcx",              1, Signature::Float,     40, true},
    {ScalarOp::Erfinv,          "erfinv",             1, Signature::Float,     32, false},
    {ScalarOp::Lgamma,          "lgamma",             1, Signature::Float,     96, false},
    {ScalarOp::RandomWord,      "random_word",        3, Signature::Bits,      16, false},
    {ScalarOp::ToE4M3,          "to_e4m3",            1, Signature::Float,     12, false},
    {ScalarOp::ToE5M2,          "to_e5m2",            1, Signature::Float,     12, false},
    {ScalarOp::FromE4M3,        "from_e4m3",          1, Signature::Float,      6, false},
    {ScalarOp::FromE5M2,        "from_e5m2",          1, Signature::Float,      3, false},
    {ScalarOp::SameBits,        "same_bits",          1, Signature::Twin,       0, false},
    // Only the pass `approximate` makes these, in float32, for results that are rounded to 16 bits.
    {ScalarOp::FastDiv,         "fast_div",           2, Signature::Float,      3, true},
    {ScalarOp::FastExp,         "fast_exp",           1, Signature::Float,      3, true},
    {ScalarOp::FastOnePlusErf,  "fast_one_plus_erf",  1, Signature::Float,     12, true},
    {ScalarOp::FastOnePlusTanh, "fast_one_plus_tanh", 1, Signature::Float,      5, true},
    {ScalarOp::FastOneOverOnePlusExp, "fast_one_over_one_plus_exp", 1, Signature::Float, 4, true},
    // Likewise, but by the lowerings of GELU, whose results are rounded at once.
    {ScalarOp::FastGelu,        "fast_gelu",          1, Signature::Float,     10, true},
    {ScalarOp::FastGeluSlope,   "fast_gelu_slope",    1, Signature::Float,     13, true},
    // The way back from SameBits.
    {ScalarOp::BitsAsE4M3,      "bits_as_e4m3",       1, Signature::Code,       0, false},
    {ScalarOp::BitsAsE5M2,      "bits_as_e5m2",       1, Signature::Code,       0, false},
    {ScalarOp::BitsAsE8M0,      "bits_as_e8m0",       1, Signature::Code,       0, false},
};
// clang-format on
static_assert(rows_follow_enum_order(scalar_op_table, &ScalarOpTraits::op));

constexpr const ScalarOpTraits& traits(ScalarOp op) { return scalar_op_table[static_cast<std::size_t>(op)]; }

}  // namespace warpweld
