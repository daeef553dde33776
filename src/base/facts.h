// The sizes and addresses of the call that is being compiled.
//
// The compiler learns about symbols only by asking here, and each answer is recorded as a guard. So what it
// builds is right for every later call whose symbols satisfy the same guards.
//
// A *general* variant is to serve smaller sizes too, whatever their remainders. So the questions that say
// which wrong answer is harmless get that answer, and leave no guard.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "base/expr.h"

namespace warpweld {

class Facts {
 public:
  Facts() = default;
  explicit Facts(std::vector<std::int64_t> symbols, bool is_general = false)
      : symbols_(std::move(symbols)), first_stand_in_(symbols_.size()), is_general_(is_general) {}

  bool holds(const Expr& condition);
  bool at_least(const Expr& e, const Expr& bound) { return holds(at_most(bound, e)); }

  // For a shortcut: "no" is harmless.
  bool is_sure(const Expr& condition);
  bool is_multiple(const Expr& e, std::int64_t divisor) { return is_sure(equal(e % divisor, 0)); }

  // For a choice that smaller sizes can run too: "yes" is harmless.
  bool is_large(const Expr& size, const Expr& threshold);

  // The class of sizes that share a kernel: a constant alone, or else from one power of two to the next. In a
  // general variant it starts at 1.
  struct Range {
    std::int64_t lowest, highest;
  };
  Range range(const Expr& size);
  std::int64_t bound(const Expr& size) { return range(size).highest; }

  // The same, for a choice that is the same for all sizes below `floor`, and for all from `ceiling` on.
  // Smaller sizes can run that choice too.
  std::int64_t bound(const Expr& size, std::int64_t floor, std::int64_t ceiling);

  // The value in this call, with no guard. For choices that are right at any value.
  std::int64_t hint(const Expr& e) const { return evaluate(e, symbols_); }

  // A new symbol for a constant. A kernel takes it as a parameter, and so can serve other constants too.
  Expr stand_in(std::int64_t value);
  Expr without_stand_ins(const Expr& e) const;

  // Goes on with another call, whose symbols satisfy the guards so far.
  void move_to(const std::vector<std::int64_t>& symbols);

  // Conditions on symbols that hold in this call.
  const std::set<Expr>& guards() const { return guards_; }

 private:
  std::vector<std::int64_t> symbols_;
  std::size_t first_stand_in_ = 0;
  bool is_general_ = false;
  std::set<Expr> guards_;
};

}  // namespace warpweld
