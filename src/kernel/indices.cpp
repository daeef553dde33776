// The part of KernelBuilder that turns Exprs into code.
#include <algorithm>
#include <bit>
#include <cmath>

#include "base/error.h"
#include "base/expr_parts.h"
#include "kernel/builder.h"
#include "kernel/device_names.h"

namespace warpweld {
namespace {

constexpr DeviceName divisor_type{"index.cuh", "Divisor"};
constexpr DeviceName quotient{"index.cuh", "quotient"};
constexpr DeviceName modulo{"index.cuh", "modulo"};

// A sum as a part that the host knows, and multiples that it knows of things that it does not.
struct Sum {
  Expr host;
  std::map<Expr, Expr> factor_of;
};

Sum gather(const Expr& e) {
  std::map<Expr, Expr> factor_of = host_factors(e);
  Expr host = factor_of.extract(1).mapped();
  return {std::move(host), std::move(factor_of)};
}

bool looks_negative(const Expr& e) {
  return e.monomials().empty() ? e.constant_part() < 0 : e.monomials().back().coefficient < 0;
}

// A quotient that was rejoined with its remainder leaves terms that cancel. Each can be far larger than their
// sum.
bool may_overflow_int32(const Expr& e) {
  bool divides = false, subtracts = false;
  double magnitude = 0;
  for (const auto& [device, factor] : gather(e).factor_of) {
    for (const AtomPtr& atom : device.monomials().front().factors) {
      if (may_overflow_int32(atom->left)) return true;
      divides |= atom->kind == AtomKind::FloorDiv;
    }
    subtracts |= !provably_nonnegative(factor) || !provably_nonnegative(device);
    const auto size = [](const std::optional<Expr>& bound) {
      return bound && bound->as_constant() ? std::abs(static_cast<double>(bound->constant_part())) : HUGE_VAL;
    };
    magnitude += size(factor) * std::max({size(lowest(device)), size(highest(device)), 1.0});
  }
  return divides && subtracts && magnitude >= 0x1p31;
}

}  // namespace

Expr KernelBuilder::as_index(Value value, std::optional<Expr> lowest, std::optional<Expr> highest) {
  locals_.push_back(std::move(value));
  return warpweld::variable(
      {Role::Local, static_cast<int>(locals_.size() - 1), std::move(lowest), std::move(highest)});
}

Expr KernelBuilder::block_index(const Expr& blocks) {
  return blocks == 1 ? 0
                     : as_index(constant("block", index_type(), word("blockIdx").member("x")), 0, blocks - 1);
}

Expr KernelBuilder::define(std::string_view hint, const Expr& value) {
  const Atom* atom = value.as_atom();
  if (on_host(value) || (atom != nullptr && atom->kind == AtomKind::Variable)) return value;
  return as_index(constant(hint, index_type(), integer(value)), lowest(value), highest(value));
}

Expr KernelBuilder::name(std::string_view hint, const Expr& value) {
  const Atom* atom = value.as_atom();
  if (atom == nullptr || atom->on_host || atom->kind == AtomKind::Variable) return value;
  if (std::ranges::none_of(scopes_, [&](const Scope& scope) { return scope.named.contains(value); })) {
    const Value named = constant(hint, index_type(), integer(value));
    scopes_.back().named.emplace(value, named);
  }
  return value;
}

Value KernelBuilder::host_integer(const Expr& e, DType dtype) {
  if (const auto constant = e.as_constant()) return literal(*constant, dtype);
  if (const auto known = integers_.find({e, dtype}); known != integers_.end()) return known->second;
  const Value value = parameter("size", type_of(dtype), argument::Integer{e, dtype});
  return integers_.emplace(std::pair(e, dtype), value).first->second;
}

Value KernelBuilder::divisor(const Expr& e, DType dtype) {
  if (e.as_constant() || !on_host(e)) return integer(e, dtype);
  if (const auto known = divisors_.find({e, dtype}); known != divisors_.end()) return known->second;
  const Value value = parameter("divisor", use(divisor_type, type_of(dtype)), argument::Divisor{e, dtype});
  return divisors_.emplace(std::pair(e, dtype), value).first->second;
}

Value KernelBuilder::integer(const Expr& e, DType dtype) {
  if (on_host(e)) return host_integer(e, dtype);
  if (dtype == DType::Int32 && may_overflow_int32(e)) return word(type_of(dtype))({integer(e, DType::Int64)});
  const Sum sum = gather(e);
  std::optional<Value> total;
  for (const bool subtracted : {false, true}) {
    const auto add = [&](const Value& term) {
      total = total ? infix(*total, subtracted ? "-" : "+", term) : subtracted ? prefix("-", term) : term;
    };
    for (const auto& [device, factor] : sum.factor_of) {
      if (looks_negative(factor) != subtracted) continue;
      std::optional<Value> term;
      const auto multiply = [&](const Value& by) { term = term ? infix(*term, "*", by) : by; };
      for (const AtomPtr& atom : device.monomials().front().factors) multiply(integer(atom, dtype));
      if (const Expr magnitude = subtracted ? -factor : factor; magnitude != 1)
        multiply(host_integer(magnitude, dtype));
      add(*term);
    }
    if (sum.host != 0 && looks_negative(sum.host) == subtracted)
      add(host_integer(subtracted ? -sum.host : sum.host, dtype));
  }
  return *total;
}

Value KernelBuilder::integer(const AtomPtr& atom, DType dtype) {
  const auto converted = [&](const Value& value) {
    return dtype == index_dtype_ ? value : word(type_of(dtype))({value});
  };
  for (const Scope& scope : scopes_) {
    if (const auto named = scope.named.find(Expr(atom)); named != scope.named.end())
      return converted(named->second);
  }
  switch (atom->kind) {
    case AtomKind::Variable:
      if (atom->variable.role != Role::Local)
        throw InternalError(concat(Expr(atom), " has no value in the kernel"));
      return converted(locals_[atom->variable.id]);
    case AtomKind::FloorDiv:
    case AtomKind::Mod: return division(*atom, dtype);
    case AtomKind::Min:
    case AtomKind::Max: {
      // Indices are many, so unlike `apply` this guards only what ptxas is known to get wrong: two of a kind,
      // and a minus. See `opaque`.
      const auto operand = [&](const Expr& e) {
        if (on_host(e) || dtype != DType::Int32) return integer(e, dtype);
        const bool is_chained = e.as_atom() != nullptr && e.as_atom()->kind == atom->kind;
        const bool is_negated = (-e).as_atom() != nullptr;
        return is_chained || is_negated ? function(cuh::opaque)({integer(e, dtype)}) : integer(e, dtype);
      };
      const ScalarOp op = atom->kind == AtomKind::Min ? ScalarOp::Minimum : ScalarOp::Maximum;
      return function({"math.cuh", traits(op).name})({operand(atom->left), operand(atom->right)});
    }
    default: return word(type_of(dtype))({comparison(atom->left, dtype)});
  }
}

Value KernelBuilder::division(const Atom& atom, DType dtype) {
  const bool is_quotient = atom.kind == AtomKind::FloorDiv;
  const Value dividend = integer(atom.left, dtype);
  const auto constant = static_cast<std::uint64_t>(atom.right.as_constant().value_or(0));
  if (std::has_single_bit(constant)) {  // Rounds down for either sign.
    return is_quotient ? infix(dividend, ">>", word(concat(std::countr_zero(constant))))
                       : infix(dividend, "&", integer(atom.right - 1, dtype));
  }
  if (provably_nonnegative(atom.left) && provably_nonnegative(atom.right)) {
    return function(is_quotient ? quotient : modulo)({dividend, divisor(atom.right, dtype)});
  }
  return apply(is_quotient ? ScalarOp::FloorDiv : ScalarOp::Remainder, dtype,
               {dividend, integer(atom.right, dtype)});
}

// slack >= 0, with what varies on the left.
Value KernelBuilder::comparison(const Expr& slack, DType dtype) {
  if (may_overflow_int32(slack)) dtype = DType::Int64;
  const Sum sum = gather(slack);
  const Expr device = slack - sum.host;
  if (looks_negative(sum.factor_of.begin()->second))
    return infix(integer(-device, dtype), "<", integer(sum.host + 1, dtype));
  return infix(integer(device, dtype), ">=", integer(-sum.host, dtype));
}

Value KernelBuilder::condition(const Expr& e) {
  if (const auto constant = e.as_constant()) return literal(*constant, DType::Bool);
  if (on_host(e)) return infix(host_integer(e, DType::Int32), "!=", word("0"));
  if (const Atom* atom = e.as_atom()) {
    if (atom->kind == AtomKind::NonNegative) return comparison(atom->left, index_dtype_);
    if (atom->kind == AtomKind::Max && is_condition(atom->left) && is_condition(atom->right)) {
      return infix(condition(atom->left), "||", condition(atom->right));
    }
  } else if (e.constant_part() == 0 && e.monomials().size() == 1 && e.monomials().front().coefficient == 1) {
    const std::vector<AtomPtr>& factors = e.monomials().front().factors;
    Value all = condition(Expr(factors.front()));
    for (const AtomPtr& factor : std::span(factors).subspan(1))
      all = infix(all, "&&", condition(Expr(factor)));
    return all;
  }
  return infix(integer(e), "!=", word("0"));
}

}  // namespace warpweld
