#include "tile/print.h"

#include <map>

#include "base/overloaded.h"
#include "base/text.h"
#include "tile/regions.h"

namespace warpweld::tile {
namespace {

using namespace statement;

constexpr std::string_view axis_names[] = {"x", "y", "z"};
constexpr std::string_view scope_names[] = {"global", "shared", "fragment", "local"};
constexpr std::string_view combiner_names[] = {"sum", "max", "min", "abssum", "absmax", "and", "or", "xor"};
constexpr std::string_view loop_names[] = {"serial", "unrolled", "vectorized", "pipelined"};
constexpr std::string_view lane_names[] = {"shuffle", "shuffle_xor", "shuffle_down", "shuffle_up"};
constexpr std::string_view policy_names[] = {"square", "full_row", "full_column"};

template <class Enum>
std::string_view name_in(std::span<const std::string_view> names, Enum value) {
  return names[static_cast<std::size_t>(value)];
}

std::string_view infix_of(const Term& term) {
  if (term->kind != TermKind::Apply || term->operands.size() != 2) return {};
  switch (term->op) {
    case ScalarOp::FloorDiv: return "//";
    case ScalarOp::Remainder: return "%";
    case ScalarOp::ShiftLeft: return "<<";
    case ScalarOp::ShiftRight: return ">>";
    default: return traits(term->op).infix;
  }
}

// An operand needs parentheses unless its operator binds tighter than the one that takes it.
int tightness(const Term& term) {
  const std::string_view infix = infix_of(term);
  if (infix.empty()) return 4;
  if (infix == "*" || infix == "/" || infix == "//" || infix == "%") return 3;
  if (infix == "+" || infix == "-") return 2;
  return 1;
}

std::string flag(std::string_view name, bool is_set) { return is_set ? std::string(name) : ""; }

// Empty arguments are left out.
std::string call(std::string_view function, std::vector<std::string> arguments = {}) {
  std::erase(arguments, "");
  return concat(function, "(", join(arguments, ", "), ")");
}

// Each run of digits as "how many steps, of what length, along which axis".
std::string show(std::span<const Digit> digits) {
  return join(merged(digits), " ", [](const Digit& digit) {
    return digit.axis == no_axis ? concat(digit.base, "*copy")
                                 : concat(digit.base, "*", digit.weight, "@", digit.axis);
  });
}

std::string show(const Layout& layout) {
  return concat("threads(", show(layout.thread), ") slots(", show(layout.slot), ")");
}

class Printer {
 public:
  explicit Printer(const Function& function) : function_(function) {
    std::map<std::string, int> uses;
    const auto unique = [&](const std::string& name) {
      const int count = ++uses[name];
      return count == 1 ? name : concat(name, ".", count);
    };
    for (const Buffer& buffer : function.buffers) buffers_.push_back(unique(buffer.name));
    for (const Variable& variable : function.variables) variables_.push_back(unique(variable.name));
  }

  // Ids that do not exist print too, so that the work of a faulty pass can be seen.
  std::string of(BufferId id) const { return index_of(id) < buffers_.size() ? buffers_[index_of(id)] : "?"; }
  std::string of(VariableId id) const {
    return index_of(id) < variables_.size() ? variables_[index_of(id)] : "?";
  }

  template <class Part>
  std::string of(const std::vector<Part>& parts) const {
    return join(parts, ", ", [&](const Part& part) { return of(part); });
  }

  std::string of(const Term& term) const {
    switch (term->kind) {
      case TermKind::Constant:
        if (term->dtype == DType::Bool) return fixed_value(term) != 0 ? "true" : "false";
        return std::visit([](auto number) { return concat(number); }, term->value);
      case TermKind::Size:
        return term->size.as_atom() != nullptr ? concat(term->size) : concat("(", term->size, ")");
      case TermKind::HostScalar: return concat("scalar", term->id);
      case TermKind::Variable: return of(variable_of(term));
      case TermKind::BlockIndex: return concat("block.", axis_names[term->id]);
      case TermKind::ThreadIndex: return concat("thread.", axis_names[term->id]);
      case TermKind::Load: return element(buffer_of(term), term->operands);
      case TermKind::Cast: return call(traits(term->dtype).name, {of(term->operands)});
      case TermKind::Reinterpret: return call(concat("bits_as_", term->dtype), {of(term->operands)});
      case TermKind::Shuffle: return call(lane_names[term->id], {of(term->operands)});
      case TermKind::Apply: break;
    }
    if (infix_of(term).empty()) return call(traits(term->op).name, {of(term->operands)});
    const auto operand = [&](std::size_t side) {
      const int inner = tightness(term->operands[side]), outer = tightness(term);
      const bool is_bare = inner > outer || (inner == outer && outer > 1 && side == 0);
      return is_bare ? of(term->operands[side]) : concat("(", of(term->operands[side]), ")");
    };
    return concat(operand(0), " ", infix_of(term), " ", operand(1));
  }

  std::string element(BufferId buffer, const std::vector<Term>& indices) const {
    return indices.empty() ? of(buffer) : concat(of(buffer), "[", of(indices), "]");
  }

  std::string of(const Block& block, int depth) const {
    std::string text;
    const std::string margin(2 * static_cast<std::size_t>(depth), ' ');
    for (const Statement& statement : block) {
      text += margin + std::visit([&](const auto& action) { return head(action); }, statement.action) + "\n";
      const auto* branch = as<If>(statement);
      for (const Block* inner : blocks_of(statement)) {
        const bool is_else = branch != nullptr && inner == &branch->otherwise;
        if (is_else && !inner->empty()) text += margin + "else:\n";
        text += of(*inner, depth + 1);
      }
    }
    return text;
  }

 private:
  std::string of(const Slice& slice) const {
    return slice.end ? concat(of(slice.begin), ":", of(slice.end)) : of(slice.begin);
  }
  std::string of(const Region& region) const {
    return is_whole(function_, region) ? of(region.buffer)
                                       : concat(of(region.buffer), "[", of(region.slices), "]");
  }
  std::string of(const Pointer& pointer) const {
    return concat(pointer.is_written ? "&" : "const &", element(pointer.buffer, pointer.indices));
  }
  std::string of(const std::variant<Term, Pointer>& argument) const {
    return std::visit([&](const auto& part) { return of(part); }, argument);
  }
  std::string of(const Copy& copy) const {
    return call(copy.atomic ? concat("copy_atomic_", name_in(combiner_names, *copy.atomic)) : "copy",
                {of(copy.source), of(copy.destination)});
  }

  std::string keyword(std::string_view name, const Term& term) const {
    return term ? concat(name, "=", of(term)) : "";
  }
  std::string bound_to(const std::optional<VariableId>& variable) const {
    return variable ? of(*variable) + " = " : "";
  }
  std::vector<std::string> arguments_of(const Gemm& s) const {
    return {of(s.a) + flag(".T", s.transpose_a),
            of(s.b) + flag(".T", s.transpose_b),
            of(s.c),
            keyword("clear", s.clear),
            flag(name_in(policy_names, s.policy), s.policy != WarpPolicy::Square),
            flag("tf32", s.allows_tf32)};
  }

  // A statement without its blocks.
  std::string head(const Let& s) const { return bound_to(s.variable) + of(s.value); }
  std::string head(const Store& s) const { return concat(element(s.buffer, s.indices), " = ", of(s.value)); }
  std::string head(const Atomic& s) const {
    return bound_to(s.previous) + call(concat("atomic_", name_in(combiner_names, s.combiner)),
                                       {element(s.buffer, s.indices), of(s.value)});
  }
  std::string head(const For& s) const {
    const bool is_plain = fixed_value(s.begin) == 0 && fixed_value(s.step) == 1;
    const std::string range = is_plain ? of(s.end) : of(std::vector{s.begin, s.end, s.step});
    return concat(
        "for ", of(s.counter), " in ",
        call(name_in(loop_names, s.kind), {range, flag(concat("stages=", s.stages), s.stages != 0)}), ":");
  }
  std::string head(const Parallel& s) const {
    return concat("for ", of(s.counters), " in ", call("parallel", {of(s.extents)}),
                  s.layout ? " by " + show(*s.layout) : "", ":");
  }
  std::string head(const If& s) const { return concat("if ", of(s.condition), ":"); }
  std::string head(const While& s) const { return concat("while ", of(s.condition), ":"); }
  std::string head(const Break&) const { return "break"; }
  std::string head(const Continue&) const { return "continue"; }
  std::string head(const Copy& s) const { return of(s); }
  std::string head(const Fill& s) const { return call("fill", {of(s.destination), of(s.value)}); }
  std::string head(const Reduce& s) const {
    return call(concat("reduce_", name_in(combiner_names, s.combiner)),
                {of(s.source), of(s.destination), concat("axis=", s.axis), flag("accumulates", !s.clear),
                 flag("skips_nan", s.skips_nan)});
  }
  std::string head(const CumulativeSum& s) const {
    return call("cumsum",
                {of(s.source), of(s.destination), concat("axis=", s.axis), flag("reverse", s.reverse)});
  }
  std::string head(const Gemm& s) const { return call("gemm", arguments_of(s)); }
  std::string head(const Print& s) const {
    const std::string subject = std::visit(
        Overloaded{[](std::monostate) { return std::string(); }, [&](const auto& part) { return of(part); }},
        s.subject);
    return call("print", {concat('"', s.message, '"'), of(s.position), subject});
  }
  std::string head(const Assert& s) const {
    return call("assert", {of(s.condition), concat('"', s.message, '"')});
  }
  std::string head(const Synchronize& s) const {
    return call("synchronize", {flag("publishes", s.publishes)});
  }
  std::string head(const Call& s) const { return bound_to(s.result) + call(s.function, {of(s.arguments)}); }
  std::string head(const Arrive& s) const {
    return call("arrive", {keyword("barrier", s.barrier), flag("publishes", s.publishes)});
  }
  std::string head(const Wait& s) const {
    return call("wait", {keyword("barrier", s.barrier), keyword("parity", s.parity)});
  }
  std::string head(const StartCopy& s) const {
    return call("start_copy", {of(s.copy.source), of(s.copy.destination), keyword("barrier", s.barrier)});
  }
  std::string head(const Specialised& s) const {
    return concat("crew threads ", s.crew.first, ":", s.crew.first + s.crew.count, ":");
  }
  std::string head(const Once&) const { return "once:"; }
  std::string head(const Product& s) const {
    std::vector<std::string> arguments = arguments_of(s.gemm);
    arguments.push_back(flag("not_awaited", !s.is_awaited));
    return call(s.by_warpgroups ? "wgmma" : "mma", std::move(arguments));
  }
  std::string head(const AwaitProducts& s) const {
    return call("await_wgmma", {concat("pending=", s.pending), of(s.results)});
  }
  std::string head(const Fold& s) const {
    return call(concat("fold_", name_in(combiner_names, s.combiner)),
                {of(s.source), of(s.result), concat("axis=", s.axis), flag("skips_nan", s.skips_nan),
                 s.exchange ? "exchange=" + of(*s.exchange) : ""});
  }
  std::string head(const Fetch& s) const {
    return concat(call("fetch", {concat("ring=", s.ring), keyword("turn", s.turn), keyword("if", s.condition),
                                 keyword("wanted", s.wanted)}),
                  s.counter ? concat(" with ", bound_to(s.counter), of(s.iteration)) : "", ": ",
                  of(s.copies));
  }
  std::string head(const Await& s) const {
    return call("await", {concat("ring=", s.ring), keyword("turn", s.turn), of(s.tiles)});
  }
  std::string head(const Release& s) const {
    return call("release",
                {concat("ring=", s.ring), keyword("turn", s.turn), flag("after_loads", s.after_loads)});
  }
  std::string head(const Send& s) const { return call("send", {of(s.copy.source), of(s.copy.destination)}); }

  const Function& function_;
  std::vector<std::string> buffers_, variables_;
};

std::string declaration(const Draft& draft, const Printer& printer, BufferId id) {
  const Buffer& buffer = draft[id];
  std::string text = concat(name_in(scope_names, buffer.scope), " ", printer.of(id), ": ", buffer.dtype, "[",
                            join(buffer.shape, ", "), "]");
  if (buffer.scope == Scope::Global) text += concat(" strides(", join(buffer.strides, ", "), ")");
  if (buffer.viewed) text += " in " + printer.of(*buffer.viewed);
  if (buffer.scope == Scope::Global && draft.is_restrict[index_of(id)]) text += " restrict";
  if (draft.layouts.contains(id)) text += " by " + show(draft.layouts.at(id));
  if (draft.stages_of(id) > 1) text += concat(" in ", draft.stages_of(id), " stages");
  if (draft.shared.contains(id)) {
    const SharedLayout& layout = draft.shared.at(id);
    text += concat(" at bytes ", layout.start, ":", layout.start + layout.bytes);
    if (layout.swizzle_bytes != 0) text += concat(" swizzled by ", layout.swizzle_bytes);
  }
  return text + "\n";
}

}  // namespace

std::string to_string(const Function& function, const Block& block) { return Printer(function).of(block, 0); }

std::string to_string(const Draft& draft) {
  const Function& function = draft.function;
  const Printer printer(function);
  std::string text = concat("kernel ", function.name, ": grid(", printer.of(function.grid), ") threads(",
                            join(function.threads, ", "), ")\nindices: ", draft.index_dtype, "\n");
  for (std::size_t id = 0; id < function.buffers.size(); ++id)
    text += declaration(draft, printer, static_cast<BufferId>(id));
  for (const Arrangement& each : function.arrangements) {
    text += concat("layout ", printer.of(each.buffer), "[", printer.of(each.point), "] -> ",
                   printer.element(each.buffer, each.place), "\n");
  }
  for (int id = 0; const Ring& ring : draft.rings)
    text += concat("ring ", id++, ": ", ring.stages, " stages by ", ring.is_bulk ? "TMA" : "cp.async", "\n");
  for (int id = 0; const int arrivals : function.barriers)
    text += concat("barrier ", id++, ": ", arrivals, " arrivals\n");
  return concat(text, "\n", printer.of(function.body, 0));
}

}  // namespace warpweld::tile
