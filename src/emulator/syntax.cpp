#include "emulator/syntax.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/text.h"
#include "emulator/emulator.h"

namespace warpweld::emulator::syntax {
namespace {

constexpr int most_nesting = 200;  // Each level takes room on the stack.

constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }
constexpr bool is_word_character(char c) {
  return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '$' || c == '%';
}

// A token is a quoted string, a directive, a word with its dots, or one other character.
class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) { next(); }

  std::string_view peek() const { return token_; }
  bool at_end() const { return token_.empty(); }
  u32 line() const { return line_; }

  std::string_view take() {
    if (at_end()) fail("the text ends too early");
    return next();
  }

  bool take(std::string_view token) {
    if (token_ != token) return false;
    next();
    return true;
  }

  void expect(std::string_view token) {
    if (!take(token)) fail(concat("expected '", token, "' but found '", token_, "'"));
  }

  [[noreturn]] void fail(std::string_view problem) const {
    throw Fault(concat("the emulator cannot read line ", line_, " of the PTX: ", problem));
  }

 private:
  std::string_view next() {
    const std::string_view previous = token_;
    skip_blanks();
    token_ = rest_.substr(0, token_length());
    rest_.remove_prefix(token_.size());
    return previous;
  }

  void skip_blanks() {
    while (!rest_.empty()) {
      std::size_t length = 1;
      if (rest_.starts_with("//")) {
        length = std::min(rest_.find('\n'), rest_.size());
      } else if (rest_.starts_with("/*")) {
        length = std::min(rest_.find("*/"), rest_.size() - 2) + 2;
      } else if (static_cast<unsigned char>(rest_[0]) > ' ') {
        return;
      }
      line_ += static_cast<u32>(std::count(rest_.begin(), rest_.begin() + length, '\n'));
      rest_.remove_prefix(length);
    }
  }

  std::size_t token_length() const {
    if (rest_.empty()) return 0;
    if (rest_[0] == '"') return std::min(rest_.find('"', 1), rest_.size() - 1) + 1;
    const bool is_directive = rest_[0] == '.';
    if (!is_directive && !is_word_character(rest_[0])) return 1;
    std::size_t length = 1;
    while (length < rest_.size()) {
      if (is_word_character(rest_[length]) || (rest_[length] == '.' && !is_directive)) {
        ++length;
      } else if (rest_.substr(length).starts_with("::")) {
        length += 2;
      } else {
        break;
      }
    }
    return length;
  }

  std::string_view rest_, token_;
  u32 line_ = 1;
};

class Parser {
 public:
  explicit Parser(std::string_view ptx) : tokens_(ptx) {}

  File file() {
    File file;
    while (!tokens_.at_end()) {
      if (tokens_.take(".version") || tokens_.take(".address_size") || tokens_.take(".target")) {
        do tokens_.take();
        while (tokens_.take(","));
      } else if (tokens_.take(".file")) {
        const u32 index = small_number();
        const std::string_view quoted = tokens_.take();
        file.source_files[index] = quoted.substr(1, quoted.size() - 2);
        while (tokens_.take(",")) tokens_.take();
      } else if (tokens_.take(".section")) {
        skip_past("}");
      } else if (tokens_.take(".pragma")) {
        skip_past(";");
      } else {
        definition(file);
      }
    }
    return file;
  }

 private:
  // One level of brackets or of prefixes, for a scope.
  class Nesting {
   public:
    explicit Nesting(Parser& parser) : depth_(parser.depth_) {
      if (++depth_ > most_nesting) parser.tokens_.fail("it nests too deeply");
    }
    Nesting(const Nesting&) = delete;
    ~Nesting() { --depth_; }

   private:
    int& depth_;
  };

  void skip_past(std::string_view token) {
    while (tokens_.take() != token) {
    }
  }

  bool at_number() const { return !tokens_.at_end() && is_digit(tokens_.peek()[0]); }
  bool at_directive() const { return tokens_.peek().starts_with('.'); }
  bool at_declaration() const { return at_directive() && space_named(tokens_.peek().substr(1)); }

  [[noreturn]] void reject_directive() const {
    tokens_.fail(concat("'", tokens_.peek(), "' is not a directive that it knows"));
  }

  void definition(File& file) {
    const bool external = tokens_.take(".extern");
    while (tokens_.take(".visible") || tokens_.take(".weak") || tokens_.take(".common")) {
    }
    if (tokens_.peek() == ".entry" || tokens_.peek() == ".func") {
      Function function = function_head();
      if (tokens_.take(";")) return;
      tokens_.expect("{");
      function.body = scope();
      file.functions.push_back(std::move(function));
      return;
    }
    for (Variable& variable : declaration()) {
      variable.external = external;
      file.variables.push_back(std::move(variable));
    }
  }

  Function function_head() {
    Function function{.is_kernel = tokens_.take() == ".entry"};
    function.results = parameters();
    function.name = tokens_.take();
    function.parameters = parameters();
    while (at_directive()) {
      if (tokens_.take(".pragma")) {
        skip_past(";");
        continue;
      }
      u32& product = function.limits[tokens_.take()] = 1;
      while (at_number() || tokens_.take(",")) product *= small_number();
    }
    position_ = {};
    return function;
  }

  std::vector<Variable> parameters() {
    std::vector<Variable> variables;
    if (!tokens_.take("(")) return variables;
    while (!tokens_.take(")")) {
      variables.push_back(declarator(attributes()));
      tokens_.take(",");
    }
    return variables;
  }

  Variable attributes() {
    if (!at_declaration()) reject_directive();
    Variable variable{.space = *space_named(tokens_.take().substr(1))};
    bool describes_pointee = false;
    while (at_directive()) {
      if (tokens_.take(".align")) {
        const u32 alignment = small_number();
        if (!describes_pointee) variable.alignment = std::max(variable.alignment, alignment);
      } else if (const std::optional<Type> type = type_named(tokens_.peek().substr(1))) {
        tokens_.take();
        variable.type = *type;
        variable.bytes = type->bytes();
        variable.alignment = std::max(variable.alignment, variable.bytes);
      } else if (tokens_.peek() == ".ptr" || (describes_pointee && at_declaration())) {
        tokens_.take();
        describes_pointee = true;
      } else {
        reject_directive();
      }
    }
    return variable;
  }

  Variable declarator(Variable variable) {
    variable.name = tokens_.take();
    variable.numbered = tokens_.take("<");
    if (variable.numbered) skip_past(">");
    while (tokens_.take("[")) {
      const u64 bytes = u64{variable.bytes} * (at_number() ? small_number() : 0);
      variable.bytes = static_cast<u32>(std::min<u64>(bytes, ~u32{0}));
      tokens_.expect("]");
    }
    if (tokens_.take("=")) {
      const Operand value = operand();
      variable.initial = value.kind == Operand::List ? value.items : std::vector{value};
      const auto given_bytes = static_cast<u32>(variable.initial.size() * variable.type.bytes());
      variable.bytes = std::max(variable.bytes, given_bytes);
    }
    return variable;
  }

  std::vector<Variable> declaration() {
    const Variable common = attributes();
    std::vector<Variable> variables;
    do variables.push_back(declarator(common));
    while (tokens_.take(","));
    tokens_.expect(";");
    return variables;
  }

  // From after an opening brace.
  std::vector<Statement> scope() {
    const Nesting nesting(*this);
    std::vector<Statement> body;
    while (!tokens_.take("}")) {
      if (tokens_.take(".loc")) {
        location();
      } else if (tokens_.take(".pragma")) {
        skip_past(";");
      } else if (!tokens_.take(";")) {
        body.push_back(statement());
      }
    }
    return body;
  }

  Statement statement() {
    position_.ptx_line = tokens_.line();
    Statement statement{.position = position_};
    if (tokens_.take("{")) {
      statement.kind = Statement::Scope;
      statement.body = scope();
    } else if (at_directive()) {
      statement.kind = Statement::Declaration;
      statement.variables = declaration();
    } else {
      if (tokens_.take("@")) statement.guard = term();
      statement.name = tokens_.take();
      if (tokens_.take(":")) statement.kind = Statement::Label;
      if (statement.kind != Statement::Label || tokens_.take(".branchtargets"))
        statement.operands = operands(";");
    }
    return statement;
  }

  // Inlined code names the place of its call, which an earlier directive has described in turn.
  void location() {
    const auto place = [&] { return std::array{small_number(), small_number(), small_number()}; };
    const std::array here = place();
    position_.innermost = position_.outermost = {here[0], here[1]};
    if (tokens_.take(",")) {
      skip_past("inlined_at");
      const std::array call = place();
      const auto known = outermost_.find(call);
      position_.outermost = known == outermost_.end() ? SourceLine{call[0], call[1]} : known->second;
    }
    outermost_[here] = position_.outermost;
  }

  std::vector<Operand> operands(std::string_view closer) {
    const Nesting nesting(*this);
    std::vector<Operand> items;
    if (tokens_.take(closer)) return items;
    do items.push_back(operand());
    while (tokens_.take(","));
    tokens_.expect(closer);
    return items;
  }

  Operand operand() {
    if (tokens_.take("{")) return {.kind = Operand::List, .items = operands("}")};
    if (tokens_.take("(")) return {.kind = Operand::List, .items = operands(")")};
    if (tokens_.take("[")) return {.kind = Operand::Address, .items = operands("]")};
    Operand first = term();
    if (tokens_.take("|")) return {.kind = Operand::Pair, .items = {first, term()}};
    while (tokens_.peek() == "+" || tokens_.peek() == "-") {
      tokens_.take("+");
      first.bits += term().bits;
    }
    return first;
  }

  Operand term() {
    const Nesting nesting(*this);
    if (tokens_.take("!")) return {.negated = true, .name = tokens_.take()};
    if (tokens_.take("~")) return {.kind = Operand::Integer, .bits = ~term().bits};
    if (tokens_.take("-")) {
      Operand value = term();
      const u64 sign = u64{1} << (value.kind == Operand::Single ? 31 : 63);
      value.bits = value.kind == Operand::Integer ? -value.bits : value.bits ^ sign;
      return value;
    }
    if (at_number()) return number();
    const std::string_view name = tokens_.take();
    if (!is_word_character(name[0])) tokens_.fail(concat("expected an operand but found '", name, "'"));
    if (name == "WARP_SZ") return {.kind = Operand::Integer, .bits = warp_size};
    if (name != "generic" || !tokens_.take("(")) return {.name = name};
    Operand address{.kind = Operand::Generic, .name = tokens_.take()};
    tokens_.expect(")");
    return address;
  }

  Operand number() {
    const std::string_view token = tokens_.take();
    const char* const end = token.data() + token.size() - (token.ends_with('U') ? 1 : 0);
    const auto check = [&](std::from_chars_result result) {
      if (result.ec != std::errc{} || result.ptr != end)
        tokens_.fail(concat("'", token, "' is not a number"));
    };
    const auto digits = [&](Operand::Kind kind, int prefix, int base) {
      Operand value{.kind = kind};
      check(std::from_chars(token.data() + prefix, end, value.bits, base));
      return value;
    };
    if (token.find('.') != std::string_view::npos) {
      double value = 0;
      check(std::from_chars(token.data(), end, value));
      return {.kind = Operand::Double, .bits = std::bit_cast<u64>(value)};
    }
    if (token.size() < 2 || token[0] != '0') return digits(Operand::Integer, 0, 10);
    switch (token[1] | ' ') {
      case 'f': return digits(Operand::Single, 2, 16);
      case 'd': return digits(Operand::Double, 2, 16);
      case 'x': return digits(Operand::Integer, 2, 16);
      case 'b': return digits(Operand::Integer, 2, 2);
      default: return digits(Operand::Integer, 0, 8);
    }
  }

  u32 small_number() { return static_cast<u32>(number().bits); }

  Tokens tokens_;
  int depth_ = 0;
  Position position_;
  std::map<std::array<u32, 3>, SourceLine> outermost_;
};

}  // namespace

File parse(std::string_view ptx) { return Parser(ptx).file(); }

}  // namespace warpweld::emulator::syntax
