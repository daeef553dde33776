#include "base/facts.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace warpweld {

bool Facts::holds(const Expr& condition) {
  const bool answer = hint(condition) != 0;
  if (const Expr guard = without_stand_ins(condition); !guard.as_constant())
    guards_.insert(answer ? guard : 1 - guard);
  return answer;
}

bool Facts::is_sure(const Expr& condition) {
  return (!is_general_ || without_stand_ins(condition).as_constant()) && holds(condition);
}

bool Facts::is_large(const Expr& size, const Expr& threshold) {
  return (is_general_ && hint(size) >= hint(threshold)) || at_least(size, threshold);
}

Expr Facts::stand_in(std::int64_t value) {
  symbols_.push_back(value);
  return symbol(static_cast<int>(symbols_.size()) - 1);
}

Expr Facts::without_stand_ins(const Expr& e) const {
  if (first_stand_in_ == symbols_.size()) return e;
  return substitute(e, [&](const Variable& v) -> std::optional<Expr> {
    if (v.role != Role::Symbol || std::cmp_less(v.id, first_stand_in_)) return {};
    return symbols_[v.id];
  });
}

void Facts::move_to(const std::vector<std::int64_t>& symbols) {
  std::ranges::copy(symbols, symbols_.begin());
}

Facts::Range Facts::range(const Expr& size) {
  const std::int64_t value = hint(size);
  Range range{value, value};
  if (!size.as_constant() && value > 1) {
    range.highest = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(value)));
    range.lowest = is_general_ ? 1 : range.highest / 2 + 1;
  }
  holds(within(size, range.lowest, range.highest + 1));
  return range;
}

std::int64_t Facts::bound(const Expr& size, std::int64_t floor, std::int64_t ceiling) {
  if (is_large(size, ceiling)) return ceiling;
  return is_large(size, floor + 1) ? std::min(bound(size), ceiling) : floor;
}

}  // namespace warpweld
