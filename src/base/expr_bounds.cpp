// Bounds of expressions: first in terms of symbols, and from there in numbers.
#include <algorithm>

#include "base/expr.h"
#include "base/expr_internal.h"

namespace warpweld {
namespace {

enum class End : std::uint8_t { Lowest, Highest };
constexpr End opposite(End end) { return end == End::Lowest ? End::Highest : End::Lowest; }

std::optional<Expr> bound(const Expr& e, End end);

std::optional<Expr> bound(const Atom& atom, End end) {
  switch (atom.kind) {
    case AtomKind::Variable: return end == End::Lowest ? atom.variable.lowest : atom.variable.highest;
    case AtomKind::NonNegative: return end == End::Lowest ? 0 : 1;
    case AtomKind::Mod:
      if (!provably_nonnegative(atom.right)) return {};
      return end == End::Lowest ? 0 : bound(atom.right - 1, end);
    case AtomKind::FloorDiv: {
      if (!provably_nonnegative(atom.right)) return {};
      const std::optional<Expr> dividend = bound(atom.left, end);
      if (dividend && on_host(atom.right)) return *dividend / atom.right;
      if (!provably_nonnegative(atom.left)) return {};
      return end == End::Lowest ? 0 : dividend;
    }
    case AtomKind::Min:
    case AtomKind::Max: {
      const std::optional<Expr> left = bound(atom.left, end), right = bound(atom.right, end);
      if (left && right) return atom.kind == AtomKind::Min ? min(*left, *right) : max(*left, *right);
      if ((atom.kind == AtomKind::Min) == (end == End::Highest)) return left ? left : right;
      return {};
    }
  }
  return {};
}

std::optional<Expr> bound(const Monomial& monomial, End end) {
  const auto [host, device] = host_and_device_parts(monomial);
  if (device == 1) return host;
  if (!provably_nonnegative(host)) {
    if (!provably_nonnegative(-host)) return {};
    end = opposite(end);
  }
  const std::vector<AtomPtr>& factors = device.monomials().front().factors;
  Expr result = host;
  for (const AtomPtr& factor : factors) {
    const std::optional<Expr> limit = bound(*factor, end);
    if (!limit || (factors.size() > 1 && !provably_nonnegative(Expr(factor)))) return {};
    result *= *limit;
  }
  return result;
}

std::optional<Expr> bound(const Expr& e, End end) {
  if (on_host(e)) return e;
  Expr result = e.constant_part();
  for (const Monomial& monomial : e.monomials()) {
    const std::optional<Expr> part = bound(monomial, end);
    if (!part) return {};
    result += *part;
  }
  return result;
}

std::optional<std::int64_t> least_value(const Expr& host);

std::optional<std::int64_t> least_value(const Atom& host) {
  switch (host.kind) {
    case AtomKind::Variable: return host.variable.lowest ? host.variable.lowest->as_constant() : std::nullopt;
    case AtomKind::NonNegative: return 0;
    case AtomKind::Mod:
      return provably_nonnegative(host.right) ? std::optional<std::int64_t>(0) : std::nullopt;
    case AtomKind::FloorDiv: {
      const std::optional<std::int64_t> dividend = least_value(host.left);
      if (!dividend || !provably_nonnegative(host.right)) return {};
      if (const auto divisor = host.right.as_constant()) return floor_div(*dividend, *divisor);
      return std::min<std::int64_t>(*dividend, 0);
    }
    // An absent optional orders below every number, as an unknown bound must.
    case AtomKind::Min: return std::min(least_value(host.left), least_value(host.right));
    case AtomKind::Max: return std::max(least_value(host.left), least_value(host.right));
  }
  return {};
}

// Writes each atom as its least value plus a part that is not negative. If no coefficient is negative then,
// the constant term is the least value of the whole.
std::optional<std::int64_t> least_value(const Expr& host) {
  Expr shifted = host.constant_part();
  for (const Monomial& monomial : host.monomials()) {
    Expr term = monomial.coefficient;
    for (const AtomPtr& factor : monomial.factors) {
      const std::optional<std::int64_t> least = least_value(*factor);
      if (!least) return {};
      term *= Expr(factor) + *least;
    }
    shifted += term;
  }
  if (std::ranges::any_of(shifted.monomials(), [](const Monomial& m) { return m.coefficient < 0; }))
    return {};
  return shifted.constant_part();
}

// Tries again with something larger in the place of one subtracted atom.
bool nonnegative_if_relaxed(const Expr& host) {
  for (const Monomial& monomial : host.monomials()) {
    if (monomial.coefficient > 0 || monomial.factors.size() != 1) continue;
    const Atom& atom = *monomial.factors.front();
    const Expr others = host - to_expr(monomial);
    const auto holds_with = [&](const Expr& larger) {
      return provably_nonnegative(others + larger * monomial.coefficient);
    };
    if (atom.kind == AtomKind::Min) return holds_with(atom.left) || holds_with(atom.right);
    if (atom.kind == AtomKind::NonNegative) return holds_with(1);
    if (atom.kind == AtomKind::Mod && provably_nonnegative(atom.right - 1)) return holds_with(atom.right - 1);
    if (atom.kind == AtomKind::FloorDiv && atom.right.as_constant()) {
      // The whole is an integer, so it is enough that it exceeds -1.
      return provably_nonnegative(others * atom.right + atom.left * monomial.coefficient + atom.right - 1);
    }
  }
  return false;
}

}  // namespace

std::optional<Expr> lowest(const Expr& e) { return bound(e, End::Lowest); }
std::optional<Expr> highest(const Expr& e) { return bound(e, End::Highest); }

bool provably_nonnegative(const Expr& e) {
  if (const auto constant = e.as_constant()) return *constant >= 0;
  try {
    const std::optional<Expr> low = lowest(e);
    return low && (least_value(*low).value_or(-1) >= 0 || nonnegative_if_relaxed(*low));
  } catch (const std::overflow_error&) {
    return false;
  }
}

}  // namespace warpweld
