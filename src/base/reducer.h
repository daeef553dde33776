// The ways to combine values along axes. Each is a row here and, but for sorts, a struct in
// device/reducers.cuh.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/dtype.h"
#include "base/table.h"

namespace warpweld {

enum class Reducer : std::uint8_t {
  Sum,
  Product,
  Max,
  Min,
  ArgMax,
  ArgMin,
  Moments,
  MaxAndSumExp,
  LogSumExp,
  Ascending,
  Descending,
  Custom
};

// Results have the operand's dtype, but for positions. Max and Min of booleans are `any` and `all`.
//   ArgMax, ArgMin   the extreme, and its int64 position; NaN wins, and then the first of equals
//                    (in a scan the last, as cummax has it)
//   Moments          the mean, and the sum of squared distances from it
//   MaxAndSumExp     the maximum, and the sum of exp(x - maximum); made by the pass `pair_softmax_sums`
//   LogSumExp        for scans
//   Ascending, Descending
//                    for sorts: a value and the int64 position that it came from. NaN is the greatest, and
//                    of equals the first comes first
//   Custom           for scans: one result for each operand, by an op::Combiner. It is in custom_reducer.cuh
struct ReducerTraits {
  Reducer reducer;
  std::string_view name;
  std::string_view cuda_name;
  int results;
  bool has_position;
  int state_values;  // How many values a partial result holds.
};

// clang-format off
inline constexpr ReducerTraits reducer_table[] = {
    {Reducer::Sum,          "sum",             "Sum",          1, false, 1},
    {Reducer::Product,      "product",         "Product",      1, false, 1},
    {Reducer::Max,          "max",             "Max",          1, false, 1},
    {Reducer::Min,          "min",             "Min",          1, false, 1},
    {Reducer::ArgMax,       "argmax",          "ArgMax",       2, true,  2},
    {Reducer::ArgMin,       "argmin",          "ArgMin",       2, true,  2},
    {Reducer::Moments,      "moments",         "Moments",      2, false, 3},
    {Reducer::MaxAndSumExp, "max_and_sum_exp", "MaxAndSumExp", 2, false, 2},
    {Reducer::LogSumExp,    "log_sum_exp",     "LogSumExp",    1, false, 1},
    {Reducer::Ascending,    "ascending",       "",             2, true,  2},
    {Reducer::Descending,   "descending",      "",             2, true,  2},
    {Reducer::Custom,       "custom",          "Custom",       0, false, 0},
};
// clang-format on
static_assert(rows_follow_enum_order(reducer_table, &ReducerTraits::reducer));

constexpr const ReducerTraits& traits(Reducer reducer) {
  return reducer_table[static_cast<std::size_t>(reducer)];
}

constexpr bool sorts(Reducer reducer) {
  return reducer == Reducer::Ascending || reducer == Reducer::Descending;
}

constexpr DType result_dtype(Reducer reducer, int position, DType operand) {
  return traits(reducer).has_position && position == 1 ? DType::Int64 : operand;
}

}  // namespace warpweld
