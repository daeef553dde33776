// The only code that knows about parentheses, punctuation and indentation.
#include <span>

#include "base/text.h"
#include "kernel/ir.h"

namespace warpweld {
namespace {

using Form = Expression::Form;

// How tightly an expression holds together. Operators whose order few remember share a level, and are
// parenthesised inside each other.
enum class Binding : std::uint8_t { Select, Logical, Comparison, Additive, Multiplicative, Prefix, Postfix };

Binding binding_of(const Expression& e) {
  if (e.form == Form::Select) return Binding::Select;
  if (e.form == Form::Prefix) return Binding::Prefix;
  if (e.form != Form::Infix) return Binding::Postfix;
  if (e.text == "*" || e.text == "/" || e.text == "%") return Binding::Multiplicative;
  if (e.text == "+" || e.text == "-") return Binding::Additive;
  return e.text == "&&" || e.text == "||" ? Binding::Logical : Binding::Comparison;
}

std::string print(const Value& value);

std::string print_list(std::span<const Value> values) {
  return join(values, ", ", [](const Value& value) { return print(value); });
}

std::string print_above(const Value& value, Binding level) {
  return binding_of(value.expression()) > level ? print(value) : "(" + print(value) + ")";
}

std::string print_infix(const Expression& e) {
  const Binding level = binding_of(e);
  const Expression& left = e.operands[0].expression();
  const bool chains = binding_of(left) == level &&
                      (level >= Binding::Additive || (level == Binding::Logical && left.text == e.text));
  return (chains ? print(e.operands[0]) : print_above(e.operands[0], level)) + " " + e.text + " " +
         print_above(e.operands[1], level);
}

std::string print(const Value& value) {
  const Expression& e = value.expression();
  const auto operand = [&](std::size_t i, Binding level) { return print_above(e.operands[i], level); };
  switch (e.form) {
    case Form::Word: return e.text;
    case Form::Prefix: return e.text + operand(0, Binding::Prefix);
    case Form::Infix: return print_infix(e);
    case Form::Select:
      return operand(0, Binding::Select) + " ? " + operand(1, Binding::Select) + " : " + print(e.operands[2]);
    case Form::Call:
      return operand(0, Binding::Prefix) + "(" + print_list(std::span(e.operands).subspan(1)) + ")";
    case Form::Subscript: return operand(0, Binding::Prefix) + "[" + print(e.operands[1]) + "]";
    case Form::Member: return operand(0, Binding::Prefix) + "." + e.text;
    case Form::Braces: return "{" + print_list(e.operands) + "}";
  }
  return {};
}

class Printer {
 public:
  std::string take() && { return std::move(text_); }

  template <class... Parts>
  void line(const Parts&... parts) {
    text_.append(2 * depth_, ' ');
    (text_ += ... += parts);
    text_ += '\n';
  }

  void indented(const Block& block) {
    ++depth_;
    for (const Statement& statement : block)
      std::visit(*this, static_cast<const Statement::variant&>(statement));
    --depth_;
  }

  void operator()(const statement::Declare& s) {
    const std::string extents = join(s.extents, "", [](int extent) { return concat("[", extent, "]"); });
    line(s.is_constant ? "const " : "", s.type, " ", s.name, extents,
         s.initial ? " = " + print(*s.initial) : "", ";");
  }
  void operator()(const statement::Assign& s) { line(print(s.target), " = ", print(s.value), ";"); }
  void operator()(const statement::Evaluate& s) { line(print(s.value), ";"); }
  void operator()(const statement::Return& s) { line("return", s.value ? " " + print(*s.value) : "", ";"); }
  void operator()(const statement::Lambda& s) {
    line("const auto ", s.name, s.is_pure ? " = [](" : " = [&](",
         join(s.parameters, ", ", [](const Parameter& p) { return p.type + " " + p.name; }), ") {");
    indented(s.body);
    line("};");
  }
  void operator()(const statement::Comment& s) {
    if (!text_.ends_with("{\n")) text_ += '\n';
    line("// ", s.text);
  }

  void operator()(const statement::For& s) {
    const std::string step = print(s.step);
    if (s.unrolling != Unrolling::Automatic)
      line("#pragma unroll", s.unrolling == Unrolling::None ? " 1" : "");
    line("for (", s.type, " ", s.counter, " = ", print(s.begin), "; ",
         print(infix(word(s.counter), "<", s.end)), "; ",
         step == "1" ? "++" + s.counter : s.counter + " += " + step, ") {");
    indented(s.body);
    line("}");
  }

  void operator()(const statement::Forever& s) {
    line("while (true) {");
    indented(s.body);
    line("}");
  }

  void operator()(const statement::If& s) {
    line("if (", print(s.condition), ") {");
    indented(s.then);
    if (!s.otherwise.empty()) {
      line("} else {");
      indented(s.otherwise);
    }
    line("}");
  }

 private:
  std::string text_;
  std::size_t depth_ = 0;
};

}  // namespace

std::string print_cuda(const Kernel& kernel) {
  Printer out;
  for (const std::string& header : kernel.headers) out.line("#include \"", header, "\"");
  out.line("\nnamespace ww {\n");
  out.line(concat("extern \"C\" __global__ void __launch_bounds__(", kernel.threads, ", ",
                  kernel.resident_blocks, ") "),
           kernel.name, "(");
  out.line(join(kernel.parameters, ",\n", [](const Parameter& p) { return "    " + p.type + " " + p.name; }),
           ") {");
  out.indented(kernel.body);
  out.line("}\n\n}  // namespace ww");
  return std::move(out).take();
}

}  // namespace warpweld
