// The constructors of atoms. Each makes the simplest form that the bounds of its operands allow.
#include <algorithm>
#include <numeric>
#include <set>

#include "base/expr.h"
#include "base/expr_internal.h"

namespace warpweld {
namespace {

struct Split {
  Expr quotient, rest;  // The whole is quotient * divisor + rest.
};

// Moves into the quotient what is visibly a multiple of the divisor.
Split split(const Expr& e, const Expr& divisor) {
  Summation quotient;
  if (const auto constant = divisor.as_constant()) quotient.add(floor_div(e.constant_part(), *constant));

  // A divisor such as n - 1 divides no single monomial of (n - 1) * i, but it does divide their sum.
  if (divisor.monomials().size() + (divisor.constant_part() != 0 ? 1 : 0) > 1) {
    for (const auto& [device, host] : host_factors(e)) {
      if (const auto part = exact_quotient(host, divisor)) quotient.add(*part * device);
    }
  } else {
    for (const Monomial& monomial : e.monomials()) {
      if (const auto part = exact_quotient(to_expr(monomial), divisor)) quotient.add(*part);
    }
  }
  const Expr total = std::move(quotient).total();
  return {total, e - total * divisor};
}

bool is_digit(const Expr& e, const Expr& base) {
  return provably_nonnegative(e) && provably_nonnegative(base - 1 - e);
}

struct LowDigit {
  Expr base, high, low;  // The whole is high * base + low, with 0 <= low < base.
};

// Finds a low digit of `e` whose base divides `divisor`, if that is not zero.
std::optional<LowDigit> low_digit(const Expr& e, const Expr& divisor) {
  const auto monomials = e.monomials();
  std::set<Expr> tried;
  for (auto monomial = monomials.rbegin(); monomial != monomials.rend(); ++monomial) {
    Monomial magnitude = *monomial;
    magnitude.coefficient = std::abs(magnitude.coefficient);
    Expr base = host_and_device_parts(magnitude).first;
    if (!exact_quotient(divisor, base)) {
      std::int64_t shared = std::gcd(magnitude.coefficient, divisor.constant_part());
      for (const Monomial& m : divisor.monomials()) shared = std::gcd(shared, m.coefficient);
      base = shared;
    }
    if (base == 1 || !tried.insert(base).second || !provably_nonnegative(base - 1)) continue;
    const auto [high, low] = split(e, base);
    if (is_digit(low, base)) return LowDigit{base, high, low};
  }
  return {};
}

// The quotient, if the bounds of `e` leave only one.
std::optional<Expr> only_quotient(const Expr& e, const Expr& divisor) {
  if (is_digit(e, divisor)) return 0;
  if (is_digit(e + divisor, divisor)) return -1;
  return {};
}

bool are_constants(const Expr& a, const Expr& b) { return a.as_constant() && b.as_constant(); }

bool is_negative_constant(const Expr& e) { return e.as_constant().value_or(0) < 0; }

}  // namespace

Expr operator/(const Expr& a, const Expr& b) {
  if (b == 0 || b == 1 || b == -1) return a * b;
  if (are_constants(a, b)) return floor_div(a.constant_part(), b.constant_part());
  if (is_negative_constant(b)) return -a / -b;

  const auto [quotient, rest] = split(a, b);
  if (rest == 0) return quotient;
  if (provably_nonnegative(b)) {
    if (const auto only = only_quotient(rest, b)) return quotient + *only;
    if (const auto digit = low_digit(rest, b)) return quotient + digit->high / (b / digit->base);
    if (const Atom* atom = rest.as_atom(); atom != nullptr && provably_nonnegative(atom->right)) {
      if (atom->kind == AtomKind::FloorDiv) return quotient + atom->left / (atom->right * b);
      if (const auto digits = exact_quotient(atom->right, b); digits && atom->kind == AtomKind::Mod) {
        return quotient + atom->left / b % *digits;
      }
    }
  }
  return quotient + make_atom(AtomKind::FloorDiv, rest, b);
}

Expr operator%(const Expr& a, const Expr& b) {
  if (b == 0 || b == 1) return 0;
  if (are_constants(a, b)) return floor_mod(a.constant_part(), b.constant_part());
  if (is_negative_constant(b)) return -(-a % -b);

  const Expr rest = split(a, b).rest;
  if (rest == 0) return 0;
  if (provably_nonnegative(b)) {
    if (const auto only = only_quotient(rest, b)) return rest - *only * b;
    if (const auto digit = low_digit(rest, b))
      return digit->high % (b / digit->base) * digit->base + digit->low;
    if (const Atom* atom = rest.as_atom();
        atom != nullptr && atom->kind == AtomKind::Mod && exact_quotient(atom->right, b)) {
      return atom->left % b;
    }
  }
  return make_atom(AtomKind::Mod, rest, b);
}

Expr ceil_div(const Expr& a, const Expr& b) { return (a + b - 1) / b; }

Expr min(const Expr& a, const Expr& b) {
  if (provably_nonnegative(b - a)) return a;
  if (provably_nonnegative(a - b)) return b;
  return a < b ? make_atom(AtomKind::Min, b, a) : make_atom(AtomKind::Min, a, b);
}

Expr max(const Expr& a, const Expr& b) {
  if (provably_nonnegative(a - b)) return a;
  if (provably_nonnegative(b - a)) return b;
  return a < b ? make_atom(AtomKind::Max, b, a) : make_atom(AtomKind::Max, a, b);
}

Expr at_most(const Expr& a, const Expr& b) {
  if (are_constants(a, b)) return a.constant_part() <= b.constant_part() ? 1 : 0;
  const Expr slack = b - a;
  if (provably_nonnegative(slack)) return 1;
  if (provably_nonnegative(-slack - 1)) return 0;
  if (const auto digit = low_digit(slack, 0)) return at_most(0, digit->high);  // It cannot change the sign.
  return make_atom(AtomKind::NonNegative, slack);
}

Expr less(const Expr& a, const Expr& b) {
  return are_constants(a, b) ? 1 - at_most(b, a) : at_most(a + 1, b);
}
Expr equal(const Expr& a, const Expr& b) { return at_most(a, b) * at_most(b, a); }
Expr within(const Expr& a, const Expr& begin, const Expr& end) { return at_most(begin, a) * less(a, end); }

}  // namespace warpweld
