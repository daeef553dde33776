// Walks over expressions: queries, substitution and printing.
#include <algorithm>

#include "base/error.h"
#include "base/expr.h"
#include "base/expr_internal.h"
#include "base/text.h"

namespace warpweld {
namespace {

int weight(const Expr& e) {
  int total = 0;
  for (const Monomial& monomial : e.monomials()) {
    for (const AtomPtr& atom : monomial.factors) {
      if (atom->kind == AtomKind::Variable) {
        total += atom->on_host ? 0 : 1;
      } else {
        total += 4 + weight(atom->left);
      }
    }
  }
  return total;
}

struct Remainder {
  Expr scale;
  AtomPtr atom;
};

std::vector<Remainder> remainders_in(const Expr& e) {
  std::vector<Remainder> found;
  for (const Monomial& monomial : e.monomials()) {
    for (const AtomPtr& atom : monomial.factors) {
      if (atom->kind != AtomKind::Mod || atom->on_host || !provably_nonnegative(atom->right)) continue;
      if (const auto scale = exact_quotient(to_expr(monomial), Expr(atom))) found.push_back({*scale, atom});
    }
  }
  return found;
}

// Whether a number is, or may become, part of nested divisions: a coordinate may be replaced by anything.
bool may_be_divided_again(const Expr& e) {
  return std::ranges::any_of(e.monomials(), [](const Monomial& monomial) {
    const Atom& last = *monomial.factors.back();
    return !last.on_host && (last.kind != AtomKind::Variable || last.variable.role == Role::Axis);
  });
}

// 6 * (i % 35) + i / 35 is 6 * i - 209 * (i / 35), which is less work, but has far looser bounds. If that
// were divided and rejoined again and again, its coefficients would overflow.
bool loosens_bounds(const Expr& e, const Expr& joined) {
  const auto is_looser = [](const std::optional<Expr>& before, const std::optional<Expr>& after) {
    return before && (!after || provably_nonnegative(*after - *before - 1));
  };
  return is_looser(highest(e), highest(joined)) && is_looser(highest(-e), highest(-joined));
}

// Both rewrites add a multiple of something that is zero.
std::optional<Expr> with_digits_joined(const Expr& e) {
  const std::vector<Remainder> remainders = remainders_in(e);
  const int present = remainders.empty() ? 0 : weight(e);
  for (const auto& [scale, atom] : remainders) {
    const Expr &whole = atom->left, &base = atom->right;
    const Expr low(atom), high = whole / base;
    Expr unwrapped = e + scale * (whole - high * base - low);
    if (weight(unwrapped) < present && !(may_be_divided_again(whole) && loosens_bounds(e, unwrapped)))
      return unwrapped;
    for (const Remainder& next : remainders) {
      if (next.scale != scale * base) continue;
      const Expr& digits = next.atom->right;
      Expr joined = e + scale * (whole % (base * digits) - high % digits * base - low);
      if (weight(joined) < present) return joined;
    }
  }
  return {};
}

// Puts a number that was taken apart into digits together again, where that is simpler.
Expr rejoin(Expr e) {
  while (auto joined = unless_it_overflows([&] { return with_digits_joined(e); })) e = *std::move(joined);
  return e;
}

// An atom that occurs several times is rebuilt once.
class Substitution {
 public:
  explicit Substitution(const Replacement& replacement) : replacement_(replacement) {}

  Expr in(const Expr& e) {
    if (e.as_constant()) return e;
    Summation sum;
    sum.add(e.constant_part());
    for (const Monomial& monomial : e.monomials()) {
      Monomial kept{monomial.coefficient, {}};
      Expr replaced = 1;
      for (const AtomPtr& atom : monomial.factors) {
        if (const std::optional<Expr> value = new_value(*atom))
          replaced *= *value;
        else
          kept.factors.push_back(atom);
      }
      sum.add(to_expr(kept) * replaced);
    }
    return rejoin(std::move(sum).total());
  }

 private:
  // None if it stays as it is.
  std::optional<Expr> new_value(const Atom& atom) {
    if (atom.kind == AtomKind::Variable) return replacement_(atom.variable);
    if (const auto known = known_.find(&atom); known != known_.end()) return known->second;
    return known_.emplace(&atom, rebuilt(atom)).first->second;
  }

  std::optional<Expr> rebuilt(const Atom& atom) {
    const Expr left = in(atom.left), right = in(atom.right);
    if (left == atom.left && right == atom.right) return {};
    switch (atom.kind) {
      case AtomKind::FloorDiv: return left / right;
      case AtomKind::Mod: return left % right;
      case AtomKind::Min: return min(left, right);
      case AtomKind::Max: return max(left, right);
      default: return at_most(0, left);
    }
  }

  const Replacement& replacement_;
  std::map<const Atom*, std::optional<Expr>> known_;
};

std::string show(const AtomPtr& atom) {
  const auto operand = [](const Expr& e) {
    return e.as_atom() || e.as_constant() ? concat(e) : concat("(", e, ")");
  };
  switch (atom->kind) {
    case AtomKind::Variable: return concat("sidv"[static_cast<int>(atom->variable.role)], atom->variable.id);
    case AtomKind::FloorDiv: return concat("(", operand(atom->left), " / ", operand(atom->right), ")");
    case AtomKind::Mod: return concat("(", operand(atom->left), " % ", operand(atom->right), ")");
    case AtomKind::Min: return concat("min(", atom->left, ", ", atom->right, ")");
    case AtomKind::Max: return concat("max(", atom->left, ", ", atom->right, ")");
    default: return concat("(", atom->left, " >= 0)");
  }
}

}  // namespace

void for_each_variable(const Expr& e, const std::function<void(const Variable&)>& visit) {
  for (const Monomial& monomial : e.monomials()) {
    for (const AtomPtr& atom : monomial.factors) {
      if (atom->kind == AtomKind::Variable) visit(atom->variable);
      for_each_variable(atom->left, visit);
      for_each_variable(atom->right, visit);
    }
  }
}

bool mentions(const Expr& e, Role role, int id) {
  bool found = false;
  for_each_variable(e, [&](const Variable& v) { found = found || (v.role == role && v.id == id); });
  return found;
}

std::optional<Expr> stride_of(const Expr& e, Role role, int id) {
  Expr stride;
  for (const Monomial& monomial : e.monomials()) {
    Monomial others{monomial.coefficient, {}};
    for (const AtomPtr& atom : monomial.factors) {
      if (!mentions(Expr(atom), role, id)) {
        others.factors.push_back(atom);
      } else if (atom->kind != AtomKind::Variable) {
        return {};
      }
    }
    const std::size_t power = monomial.factors.size() - others.factors.size();
    if (power > 1) return {};
    if (power == 1) stride += to_expr(others);
  }
  return stride;
}

Expr substitute(const Expr& e, const Replacement& replacement) { return Substitution(replacement).in(e); }

Expr substitute(const Expr& e, Role role, std::span<const Expr> values) {
  return substitute(e, [&](const Variable& v) -> std::optional<Expr> {
    if (v.role != role) return {};
    if (static_cast<std::size_t>(v.id) >= values.size())
      throw InternalError(concat("no value for a variable of ", e));
    return values[static_cast<std::size_t>(v.id)];
  });
}

std::ostream& operator<<(std::ostream& out, const Expr& e) {
  bool first = true;
  const auto add_term = [&](std::int64_t coefficient, const std::string& factors) {
    if (coefficient < 0) out << (first ? "-" : " - ");
    if (coefficient >= 0 && !first) out << " + ";
    if (factors.empty() || std::abs(coefficient) != 1)
      out << std::abs(coefficient) << (factors.empty() ? "" : "*");
    out << factors;
    first = false;
  };
  for (const Monomial& monomial : e.monomials())
    add_term(monomial.coefficient, join(monomial.factors, "*", show));
  if (first || e.constant_part() != 0) add_term(e.constant_part(), "");
  return out;
}

}  // namespace warpweld
