// Bounds of expressions: first in terms of symbols, and from there in numbers.
#include <algorithm>

#include "base/expr.h"
#include "base/expr_internal.h"

namespace warpweld {
namespace {

enum class End : std::uint8_t { Lowest, Highest };
constexpr End opposite(End end) { return end == End::Lowest ? End::Highest : End::Lowest; }

// A proof that would take more work than these allow is given up, which costs a simplification at most.
constexpr std::size_t most_shifted_factors = 10;
constexpr int most_relaxations = 16;

const BoundedAtom& bounded(const AtomPtr& atom) { return static_cast<const BoundedAtom&>(*atom); }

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

// Of `host` times the product `device`.
std::optional<Expr> bound(const Expr& host, const Expr& device, End end) {
  if (device == 1) return host;
  if (!provably_nonnegative(host)) {
    if (provably_nonnegative(-host)) {
      end = opposite(end);
    } else {  // Each of its terms may still have a sign.
      if (host.monomials().size() + (host.constant_part() != 0 ? 1 : 0) < 2) return {};
      std::optional<Expr> total = bound(host.constant_part(), device, end);
      for (const Monomial& term : host.monomials()) {
        const std::optional<Expr> part = total ? bound(to_expr(term), device, end) : std::nullopt;
        if (!part) return {};
        *total += *part;
      }
      return total;
    }
  }
  const std::vector<AtomPtr>& factors = device.monomials().front().factors;
  Expr result = host;
  for (const AtomPtr& factor : factors) {
    const std::optional<Expr>& limit = end == End::Lowest ? bounded(factor).lowest : bounded(factor).highest;
    if (!limit || (factors.size() > 1 && !provably_nonnegative(Expr(factor)))) return {};
    result *= *limit;
  }
  return result;
}

// Terms are gathered first: (n - 2) * i is not negative, though one of its monomials is.
std::optional<Expr> bound(const Expr& e, End end) {
  if (on_host(e)) return e;
  Summation sum;
  for (const auto& [device, host] : host_factors(e)) {
    const std::optional<Expr> part = bound(host, device, end);
    if (!part) return {};
    sum.add(*part);
  }
  return std::move(sum).total();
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

// The least value of a sum in which nothing is negative.
std::optional<std::int64_t> least_of_rising(const Expr& host) {
  std::int64_t total = host.constant_part();
  for (const Monomial& monomial : host.monomials()) {
    std::int64_t term = monomial.coefficient;
    if (term < 0) return {};
    for (const AtomPtr& factor : monomial.factors) {
      const std::int64_t least = bounded(factor).least.value_or(-1);
      if (least < 0) return {};
      term = checked_product(term, least);
    }
    total = checked_sum(total, term);
  }
  return total;
}

// Writes each atom as its least value plus a part that is not negative. If no coefficient is negative then,
// the constant term is the least value of the whole.
std::optional<std::int64_t> least_value(const Expr& host) {
  if (const auto least = least_of_rising(host)) return least;
  const std::size_t degree = host.monomials().back().factors.size();
  const auto falls_for_ever = [&](const Monomial& m) {
    return m.factors.size() == degree && m.coefficient < 0;
  };
  if (degree > most_shifted_factors || std::ranges::any_of(host.monomials(), falls_for_ever)) return {};

  std::vector<Monomial> terms;
  for (const Monomial& monomial : host.monomials()) {
    const std::size_t first = terms.size();
    terms.push_back({monomial.coefficient, {}});
    for (const AtomPtr& factor : monomial.factors) {
      const std::optional<std::int64_t> least = bounded(factor).least;
      if (!least) return {};
      for (std::size_t i = first, end = terms.size(); i < end; ++i) {
        if (*least != 0) terms.push_back({checked_product(terms[i].coefficient, *least), terms[i].factors});
        terms[i].factors.push_back(factor);
      }
    }
  }
  const Expr shifted(host.constant_part(), std::move(terms));
  if (std::ranges::any_of(shifted.monomials(), [](const Monomial& m) { return m.coefficient < 0; }))
    return {};
  return shifted.constant_part();
}

// Failing that, tries again with something larger in the place of one subtracted atom.
bool is_nonnegative(const Expr& host, int& relaxations_left) {
  if (least_value(host).value_or(-1) >= 0) return true;
  if (relaxations_left-- <= 0) return false;
  for (const Monomial& monomial : host.monomials()) {
    if (monomial.coefficient > 0 || monomial.factors.size() != 1) continue;
    const Atom& atom = *monomial.factors.front();
    if (atom.kind == AtomKind::Variable) continue;
    const Expr others = host - to_expr(monomial);
    const auto holds_with = [&](const Expr& larger) {
      return is_nonnegative(others + larger * monomial.coefficient, relaxations_left);
    };
    if (atom.kind == AtomKind::Min) return holds_with(atom.left) || holds_with(atom.right);
    if (atom.kind == AtomKind::NonNegative) return holds_with(1);
    if (atom.kind == AtomKind::Mod && least_value(atom.right).value_or(0) > 0)
      return holds_with(atom.right - 1);
    if (atom.kind == AtomKind::FloorDiv && atom.right.as_constant()) {
      // The whole is an integer, so it is enough that it exceeds -1.
      return is_nonnegative(others * atom.right + atom.left * monomial.coefficient + atom.right - 1,
                            relaxations_left);
    }
  }
  return false;
}

}  // namespace

AtomPtr with_bounds(Atom atom) {
  BoundedAtom result{std::move(atom)};
  if (result.on_host) {
    result.least = unless_it_overflows([&] { return least_value(result); });
  } else {
    result.lowest = unless_it_overflows([&] { return bound(result, End::Lowest); });
    result.highest = unless_it_overflows([&] { return bound(result, End::Highest); });
  }
  return std::make_shared<const BoundedAtom>(std::move(result));
}

std::optional<Expr> lowest(const Expr& e) {
  return unless_it_overflows([&] { return bound(e, End::Lowest); });
}

std::optional<Expr> highest(const Expr& e) {
  return unless_it_overflows([&] { return bound(e, End::Highest); });
}

bool provably_nonnegative(const Expr& e) {
  if (const auto constant = e.as_constant()) return *constant >= 0;
  const std::optional<Expr> low = lowest(e);
  int relaxations_left = most_relaxations;
  return low && unless_it_overflows([&] { return is_nonnegative(*low, relaxations_left); });
}

}  // namespace warpweld
