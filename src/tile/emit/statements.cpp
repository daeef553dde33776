// Scalar statements and control flow.
#include <algorithm>

#include "base/error.h"
#include "kernel/device_names.h"
#include "tile/emit/emitter.h"
#include "tile/emit/origins.h"

namespace warpweld::tile {
namespace {

using namespace statement;

constexpr std::int64_t most_unrolled_steps = 256;

DeviceName atomic_function(Combiner combiner) {
  return {"tile/atomics.cuh", combiner == Combiner::Sum   ? "atomic_add"
                              : combiner == Combiner::Max ? "atomic_max"
                                                          : "atomic_min"};
}

// Any text, as a string literal.
Value quoted(std::string_view text) {
  std::string literal = "\"";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool is_plain = byte >= ' ' && byte <= '~' && c != '"' && c != '\\' && c != '?';
    literal += is_plain ? std::string(1, c) : concat('\\', byte / 64, byte / 8 % 8, byte % 8);
  }
  return word(literal + "\"");
}

// Registers cannot be indexed at run time.
bool indexes_registers(const Draft& draft, const For& loop) {
  return std::ranges::any_of(accesses(loop.body), [&](const Access& access) {
    return !draft.in_memory(access.buffer) && access.indices != nullptr &&
           std::ranges::any_of(*access.indices,
                               [&](const Term& index) { return reads(index, loop.counter); });
  });
}

Unrolling unrolling_of(const Draft& draft, const For& loop, const Expr& count) {
  const bool is_short = count.as_constant().value_or(most_unrolled_steps + 1) <= most_unrolled_steps;
  if (is_short && (loop.kind == LoopKind::Unrolled || indexes_registers(draft, loop)))
    return Unrolling::Whole;
  return contains<Product, Fetch, Fold, Synchronize>(loop.body) ? Unrolling::None : Unrolling::Automatic;
}

class StatementEmitter {
 public:
  StatementEmitter(Emitter& e, const Location& location) : e_(e), b_(e.b), location_(location) {}

  void operator()(const Let& s) const {
    const DType dtype = e_.draft.function[s.variable].dtype;
    e_.variables.insert_or_assign(
        s.variable, b_.constant(name_of(s.variable), type_of(computed_as(dtype)), rounded(s.value, dtype)));
  }

  void operator()(const Store& s) const {
    const Buffer& buffer = e_.draft[s.buffer];
    const std::vector<Expr> point = e_.indices.of(s.indices);
    if (buffer.scope == Scope::Local)
      return b_.assign(e_.element(s.buffer, point), rounded(s.value, buffer.dtype));
    const Value value = e_.unrounded(s.value, buffer.dtype);
    if (buffer.scope == Scope::Fragment) return b_.assign(e_.element(s.buffer, point), value);
    if (const auto later = e_.deferred.find(&s); later != e_.deferred.end()) return later->second(value);
    b_.when(e_.changes_memory * e_.is_inside(s.buffer, point), [&] {
      b_.assign(e_.element(s.buffer, point), is_narrow_float(buffer.dtype)
                                                 ? b_.function(cuh::narrow, type_of(buffer.dtype))({value})
                                                 : value);
    });
  }

  void operator()(const Atomic& s) const {
    const DType dtype = e_.draft[s.buffer].dtype;
    const std::vector<Expr> point = e_.indices.of(s.indices);
    const Value update = b_.function(atomic_function(s.combiner))(
        {e_.address(s.buffer, e_.in_kernel(point)), rounded(s.value, dtype)});
    const Expr happens = e_.changes_memory * e_.is_inside(s.buffer, point);
    if (!s.previous) return b_.when(happens, [&] { b_.evaluate(update); });
    const Value previous = b_.variable(name_of(*s.previous),
                                       type_of(computed_as(e_.draft.function[*s.previous].dtype)), braces());
    b_.when(happens, [&] { b_.assign(previous, update); });
    e_.variables.insert_or_assign(*s.previous, previous);
  }

  void operator()(const For& s) const {
    if (s.kind == LoopKind::Vectorized && emit_as_vectors(e_, s)) return;
    const Expr count = e_.index(s.end);
    if (count.as_constant().value_or(1) <= 0) return;
    b_.repeat(name_of(s.counter), b_.define("count", count), unrolling_of(e_.draft, s, count),
              [&](const Expr& counter) {
                e_.axes[counter_axis(s.counter)] = counter;
                emit_loop_body(s.body);
              });
  }

  void operator()(const While& s) const {
    b_.forever([&] { emit_loop_body(s.body); });
  }

  void operator()(const If& s) const {
    e_.when(s.condition, [&] { emit_block(e_, s.then); }, [&] { emit_block(e_, s.otherwise); });
  }

  void operator()(const Break&) const { b_.evaluate(word("break")); }
  void operator()(const Continue&) const { b_.evaluate(word("continue")); }

  void operator()(const Once& s) const {
    b_.when(less(e_.thread, 1), [&] { emit_block(e_, s.body); });
  }

  void operator()(const Synchronize& s) const {
    if (s.publishes) b_.evaluate(b_.function(cuh::proxy_fence)({}));
    e_.synchronize();
  }

  void operator()(const Print& s) const {
    std::string format = "%s";
    std::vector<Value> arguments = {quoted(s.message)};
    const auto add = [&](const Term& term) {
      arguments.push_back(b_.cast(e_.value(term), is_float(term->dtype) ? DType::Float64 : DType::Int64));
      return std::string(!is_float(term->dtype) ? "%lld" : term->dtype == DType::Float64 ? "%.17g" : "%.9g");
    };
    if (!s.position.empty()) format += concat("[", join(s.position, ", ", add), "]");
    if (const auto* term = std::get_if<Term>(&s.subject))
      format += (s.message.empty() && s.position.empty() ? "" : " ") + add(*term);
    arguments.insert(arguments.begin(), quoted(format + "\n"));
    b_.when(e_.changes_memory, [&] { b_.evaluate(word("printf")(arguments)); });
  }

  void operator()(const Assert& s) const {
    const std::string message =
        concat(location_.file, ":", location_.line, ": ", s.message.empty() ? location_.text : s.message);
    b_.when(prefix("!", e_.condition(s.condition)), [&] {
      b_.evaluate(word("__assertfail")({quoted(message), quoted(location_.file), word(concat(location_.line)),
                                        quoted(e_.draft.function.name), word("1")}));
    });
  }

  template <class Action>
  void operator()(const Action& action) const {
    if constexpr (requires { emit(e_, action); }) {
      emit(e_, action);
    } else {
      throw InternalError("an operation on tiles was not expanded");
    }
  }

 private:
  std::string name_of(VariableId id) const { return identifier(e_.draft.function[id].name); }

  Value rounded(const Term& term, DType dtype) const {
    return term->dtype == dtype ? e_.value(term) : e_.convert(e_.value(term), dtype);
  }

  void emit_loop_body(const Block& body) const {
    e_.loops.push_back(&body);
    emit_block(e_, body);
    e_.loops.pop_back();
  }

  Emitter& e_;
  KernelBuilder& b_;
  const Location& location_;
};

}  // namespace

void emit_block(Emitter& e, const Block& block) {
  const std::map<BufferId, Expr> stages = e.stages;
  int line = 0;
  for (const Statement& statement : block) {
    if (!is<Once>(statement) && statement.location.line != 0 && statement.location.line != line) {
      line = statement.location.line;
      e.b.comment(origin_text(statement.location));
    }
    std::visit(StatementEmitter(e, statement.location), statement.action);
  }
  e.stages = stages;
}

}  // namespace warpweld::tile
