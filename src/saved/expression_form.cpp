// An Expr in a file is an integer, or an array of an operator's name and its operands. Reading goes through
// the constructors, so a file does not depend on the canonical form of the release that wrote it.
#include <stdexcept>

#include "saved/forms.h"

#pragma GCC diagnostic error "-Wswitch"

namespace warpweld::saved {
namespace {

// Multiplying out more than this would take a crafted file, and time and memory without end.
constexpr std::size_t most_monomials = 1024, most_factors = 64;

std::string call(std::string_view name, std::vector<std::string> operands) {
  if (operands.size() == 1 && (name == "+" || name == "*")) return std::move(operands.front());
  return "[" + json_string(name) + "," + join(operands, ",", std::identity()) + "]";
}

std::string encode_variable(const Variable& v) {
  const auto as = [&](std::string_view role) {
    return call(role, {encode(v.id), encode(v.lowest), encode(v.highest)});
  };
  switch (v.role) {
    case Role::Symbol: return as("symbol");
    case Role::Axis: return as("axis");
    case Role::Datum: return as("datum");
    case Role::Local: break;
  }
  throw InternalError("a kernel's variable cannot be saved");
}

std::string encode_atom(const Atom& atom) {
  switch (atom.kind) {
    case AtomKind::Variable: break;
    case AtomKind::FloorDiv: return call("//", {encode(atom.left), encode(atom.right)});
    case AtomKind::Mod: return call("%", {encode(atom.left), encode(atom.right)});
    case AtomKind::Min: return call("min", {encode(atom.left), encode(atom.right)});
    case AtomKind::Max: return call("max", {encode(atom.left), encode(atom.right)});
    case AtomKind::NonNegative: return call("<=", {"0", encode(atom.left)});
  }
  return encode_variable(atom.variable);
}

Expr decode_variable(const Json& json, Role role, std::span<const Json> operands) {
  if (operands.size() != 3) json.fail("must have a number and two bounds");
  Variable v = {role, decoded<int>(operands[0]), decoded<std::optional<Expr>>(operands[1]),
                decoded<std::optional<Expr>>(operands[2])};
  for (const std::optional<Expr>& bound : {v.lowest, v.highest}) {
    if (bound && (role == Role::Symbol ? !bound->as_constant() : !on_host(*bound)))
      json.fail("has a bound that varies");
  }
  if (v.id < 0) json.fail("has a negative number");
  return variable(std::move(v));
}

Expr decode_call(const Json& json) {
  const std::vector<Json> items = json.items();
  if (items.size() < 2) json.fail("must have an operator and operands");
  const std::string& name = items.front().text();
  const std::span<const Json> operands = std::span(items).subspan(1);

  constexpr std::pair<std::string_view, Role> roles[] = {
      {"symbol", Role::Symbol}, {"axis", Role::Axis}, {"datum", Role::Datum}};
  for (const auto& [known, role] : roles) {
    if (name == known) return decode_variable(json, role, operands);
  }

  constexpr std::pair<std::string_view, Expr (*)(const Expr&, const Expr&)> folds[] = {
      {"+", operator+}, {"*", operator*}, {"//", operator/}, {"%", operator%},
      {"min", min},     {"max", max},     {"<=", at_most}};
  for (const auto& [known, fold] : folds) {
    if (name != known) continue;
    auto result = decoded<Expr>(operands.front());
    for (const Json& operand : operands.subspan(1)) {
      result = fold(result, decoded<Expr>(operand));
      const std::span<const Monomial> monomials = result.monomials();
      if (monomials.size() > most_monomials ||
          (!monomials.empty() && monomials.back().factors.size() > most_factors))
        json.fail("is too large an expression");
    }
    return result;
  }
  json.fail_as_unknown(name);
}

}  // namespace

std::string encode(const Expr& e) {
  std::vector<std::string> terms;
  for (const Monomial& monomial : e.monomials()) {
    std::vector<std::string> factors;
    if (monomial.coefficient != 1) factors.push_back(encode(monomial.coefficient));
    for (const AtomPtr& atom : monomial.factors) factors.push_back(encode_atom(*atom));
    terms.push_back(call("*", std::move(factors)));
  }
  if (terms.empty() || e.constant_part() != 0) terms.push_back(encode(e.constant_part()));
  return call("+", std::move(terms));
}

void decode(const Json& json, Expr& e) {
  try {
    e = json.is_array() ? decode_call(json) : json.integer();
  } catch (const std::overflow_error&) {
    json.fail("needs a constant of more than 64 bits");
  }
}

}  // namespace warpweld::saved
