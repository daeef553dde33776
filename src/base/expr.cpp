// Polynomial arithmetic and its canonical form.
#include "base/expr.h"

#include <algorithm>

#include "base/expr_internal.h"

namespace warpweld {
namespace {

std::strong_ordering compare(const Variable& a, const Variable& b) {
  return std::tie(a.role, a.id, a.highest, a.lowest) <=> std::tie(b.role, b.id, b.highest, b.lowest);
}

std::strong_ordering compare(const AtomPtr& a, const AtomPtr& b) {
  if (a == b) return std::strong_ordering::equal;
  if (a->on_host != b->on_host) return b->on_host <=> a->on_host;
  if (a->kind != b->kind) return a->kind <=> b->kind;
  if (a->kind == AtomKind::Variable) return compare(a->variable, b->variable);
  return std::tie(a->right, a->left) <=> std::tie(b->right, b->left);
}

bool precedes(const AtomPtr& a, const AtomPtr& b) { return compare(a, b) < 0; }

// By degree first, which makes it an order that long division can use.
std::strong_ordering compare(const std::vector<AtomPtr>& a, const std::vector<AtomPtr>& b) {
  if (a.size() != b.size()) return a.size() <=> b.size();
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (const auto order = compare(a[i], b[i]); order != 0) return order;
  }
  return std::strong_ordering::equal;
}

bool is_lower(const Monomial& a, const Monomial& b) { return compare(a.factors, b.factors) < 0; }

Monomial multiply(const Monomial& a, const Monomial& b) {
  Monomial result{checked_product(a.coefficient, b.coefficient), {}};
  std::ranges::merge(a.factors, b.factors, std::back_inserter(result.factors), precedes);
  const auto repeats = std::ranges::unique(result.factors, [](const AtomPtr& x, const AtomPtr& y) {
    return x->kind == AtomKind::NonNegative && compare(x, y) == 0;  // A condition is its own square.
  });
  result.factors.erase(repeats.begin(), repeats.end());
  return result;
}

Monomial leading_term(const Expr& e) {
  return e.monomials().empty() ? Monomial{e.constant_part(), {}} : e.monomials().back();
}

std::optional<Expr> divide(const Monomial& a, const Monomial& b) {
  if (a.coefficient % b.coefficient != 0 || !std::ranges::includes(a.factors, b.factors, precedes)) return {};
  Monomial quotient{a.coefficient / b.coefficient, {}};
  std::ranges::set_difference(a.factors, b.factors, std::back_inserter(quotient.factors), precedes);
  return to_expr(quotient);
}

}  // namespace

Expr::Expr(AtomPtr atom) : Expr(0, {Monomial{1, {std::move(atom)}}}) {}

Expr::Expr(std::int64_t constant, std::vector<Monomial> monomials) : constant_(constant) {
  if (!std::ranges::is_sorted(monomials, is_lower)) std::ranges::sort(monomials, is_lower);
  std::vector<Monomial> sums;
  sums.reserve(monomials.size());
  for (Monomial& monomial : monomials) {
    if (monomial.factors.empty()) {
      constant_ = checked_sum(constant_, monomial.coefficient);
    } else if (!sums.empty() && compare(sums.back().factors, monomial.factors) == 0) {
      sums.back().coefficient = checked_sum(sums.back().coefficient, monomial.coefficient);
    } else {
      sums.push_back(std::move(monomial));
    }
  }
  std::erase_if(sums, [](const Monomial& monomial) { return monomial.coefficient == 0; });
  if (!sums.empty()) monomials_ = std::make_shared<const std::vector<Monomial>>(std::move(sums));
}

std::span<const Monomial> Expr::monomials() const {
  return monomials_ ? std::span<const Monomial>(*monomials_) : std::span<const Monomial>();
}

std::optional<std::int64_t> Expr::as_constant() const {
  return monomials_ ? std::nullopt : std::optional(constant_);
}

const Atom* Expr::as_atom() const {
  if (constant_ != 0 || monomials().size() != 1) return nullptr;
  const Monomial& only = monomials().front();
  return only.coefficient == 1 && only.factors.size() == 1 ? only.factors.front().get() : nullptr;
}

std::strong_ordering operator<=>(const Expr& a, const Expr& b) {
  if (a.monomials_ != b.monomials_) {
    const auto left = a.monomials(), right = b.monomials();
    if (left.size() != right.size()) return left.size() <=> right.size();
    for (std::size_t i = 0; i < left.size(); ++i) {
      if (left[i].coefficient != right[i].coefficient) return left[i].coefficient <=> right[i].coefficient;
      if (const auto order = compare(left[i].factors, right[i].factors); order != 0) return order;
    }
  }
  return a.constant_ <=> b.constant_;
}

Expr to_expr(const Monomial& monomial) { return {0, {monomial}}; }

Expr make_atom(AtomKind kind, const Expr& left, const Expr& right) {
  return Expr(with_bounds({kind, {}, left, right, on_host(left) && on_host(right)}));
}

std::pair<Expr, Expr> host_and_device_parts(const Monomial& monomial) {
  const auto boundary =
      std::ranges::find_if(monomial.factors, [](const AtomPtr& atom) { return !atom->on_host; });
  return {to_expr({monomial.coefficient, {monomial.factors.begin(), boundary}}),
          to_expr({1, {boundary, monomial.factors.end()}})};
}

std::map<Expr, Expr> host_factors(const Expr& e) {
  std::map<Expr, Summation> sums;
  sums[1].add(e.constant_part());
  for (const Monomial& monomial : e.monomials()) {
    const auto [host, device] = host_and_device_parts(monomial);
    sums[device].add(host);
  }
  std::map<Expr, Expr> factor_of;
  for (auto& [device, sum] : sums) factor_of.emplace_hint(factor_of.end(), device, std::move(sum).total());
  return factor_of;
}

void Summation::add(const Expr& term) {
  constant_ = checked_sum(constant_, term.constant_part());
  monomials_.insert(monomials_.end(), term.monomials().begin(), term.monomials().end());
}

Expr variable(Variable description) {
  if (description.lowest && description.lowest == description.highest) return *description.lowest;
  const bool is_symbol = description.role == Role::Symbol;
  return Expr(with_bounds({AtomKind::Variable, std::move(description), {}, {}, is_symbol}));
}

Expr symbol(int id, std::optional<std::int64_t> lowest) { return variable({Role::Symbol, id, lowest, {}}); }
Expr axis(int id, const Expr& extent) { return variable({Role::Axis, id, 0, extent - 1}); }
Expr datum(int id, const Expr& extent) { return variable({Role::Datum, id, 0, extent - 1}); }

Expr operator+(const Expr& a, const Expr& b) {
  if (a == 0) return b;
  if (b == 0) return a;
  std::vector<Monomial> monomials;
  monomials.reserve(a.monomials().size() + b.monomials().size());
  std::ranges::merge(a.monomials(), b.monomials(), std::back_inserter(monomials), is_lower);
  return {checked_sum(a.constant_part(), b.constant_part()), std::move(monomials)};
}

Expr operator-(const Expr& a) { return a * -1; }
Expr operator-(const Expr& a, const Expr& b) { return a + -b; }

Expr operator*(const Expr& a, const Expr& b) {
  if (a == 1) return b;
  if (b == 1) return a;
  std::vector<Monomial> monomials;
  const auto add_scaled = [&](const Expr& e, std::int64_t scale) {
    if (scale == 0) return;
    for (const Monomial& m : e.monomials())
      monomials.push_back({checked_product(m.coefficient, scale), m.factors});
  };
  add_scaled(a, b.constant_part());
  add_scaled(b, a.constant_part());
  for (const Monomial& x : a.monomials()) {
    for (const Monomial& y : b.monomials()) monomials.push_back(multiply(x, y));
  }
  return {checked_product(a.constant_part(), b.constant_part()), std::move(monomials)};
}

Expr product(std::span<const Expr> factors) {
  Expr result = 1;
  for (const Expr& factor : factors) result *= factor;
  return result;
}

std::optional<Expr> exact_quotient(const Expr& a, const Expr& b) {
  if (b == 0) return {};
  if (b == 1) return a;
  const Monomial divisor = leading_term(b);
  Expr quotient, rest = a;
  while (rest != 0) {
    const Monomial leading = leading_term(rest);
    const std::optional<Expr> part = divide(leading, divisor);
    if (!part) return {};
    quotient += *part;
    rest = rest - *part * b;
    // Conditions absorb their own powers, and can keep the division from making progress.
    if (rest != 0 && compare(leading_term(rest).factors, leading.factors) >= 0) return {};
  }
  return quotient;
}

bool on_host(const Expr& e) {
  return std::ranges::all_of(e.monomials(), [](const Monomial& m) { return m.factors.back()->on_host; });
}

}  // namespace warpweld
