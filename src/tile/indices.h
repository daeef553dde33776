// Integer terms as Exprs, which know their bounds and can be asked about strides and divisibility.
//
// Block indices, thread indices and loop counters are variables of Role::Axis. Whatever is not arithmetic on
// those and on symbols is a Role::Datum.
#pragma once

#include <map>

#include "tile/draft.h"

namespace warpweld::tile {

constexpr int block_axis(int axis) { return axis; }
constexpr int thread_axis(int axis) { return 3 + axis; }
constexpr int counter_axis(VariableId counter) { return 6 + static_cast<int>(counter); }

// Of a draft whose loops count from 0 in steps of 1.
class Indices {
 public:
  explicit Indices(const Draft& draft);

  Expr of(const Term& term);
  std::vector<Expr> of(std::span<const Term> terms);

  // None if it needs a datum, or might wrap.
  std::optional<Expr> exactly(const Term& term) const;

  Term datum(int id) const { return data_[id]; }

 private:
  void add_axis(int id, const Term& extent);
  std::optional<bool> stays_in_range(const Expr& e, DType dtype) const;  // None if it has no bounds.

  const Draft& draft_;
  std::map<int, Expr> axes_;
  std::vector<Term> data_;
};

Expr with_counter(const Expr& e, VariableId counter, const Expr& value);
inline bool mentions(const Expr& e, VariableId counter) {
  return mentions(e, Role::Axis, counter_axis(counter));
}
using warpweld::mentions;

// The greatest value, if that is a number.
std::optional<std::int64_t> fixed_highest(const Expr& e);

}  // namespace warpweld::tile
