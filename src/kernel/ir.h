// The kernel IR: structured statements over expression trees, one step above CUDA C++.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/dtype.h"

namespace warpweld {

struct Expression;

// An immutable expression. Making one emits nothing.
class Value {
 public:
  explicit Value(Expression expression);

  const Expression& expression() const { return *expression_; }
  Value operator[](const Value& position) const;
  Value member(std::string_view name) const;
  Value operator()(std::vector<Value> arguments) const;

 private:
  std::shared_ptr<const Expression> expression_;
};

struct Expression {
  enum class Form : std::uint8_t {
    Word,       // text: a name or a literal
    Prefix,     // text a
    Infix,      // a text b
    Select,     // a ? b : c
    Call,       // a(b, ...)
    Subscript,  // a[b]
    Member,     // a.text
    Braces,     // {a, ...}
  };
  Form form;
  std::string text;
  std::vector<Value> operands;
};

Value word(std::string text);
Value literal(Scalar value, DType dtype);  // Exact, and of the type that `dtype` is computed as.
Value prefix(std::string_view op, Value a);
Value infix(Value a, std::string_view op, Value b);
Value select(Value condition, Value chosen, Value otherwise);
Value braces(std::vector<Value> items = {});

using Type = std::string;  // As C++ spells it.

struct Parameter {
  Type type;
  std::string name;
};

enum class Unrolling : std::uint8_t { None, Whole, Automatic };

struct Statement;
using Block = std::vector<Statement>;

namespace statement {

struct Declare {
  Type type;
  std::string name;
  std::vector<int> extents;  // Of an array.
  std::optional<Value> initial;
  bool is_constant = false;
};

struct Assign {
  Value target, value;
};

struct Evaluate {
  Value value;
};

struct For {
  Type type;
  std::string counter;
  Value begin, end, step;
  Unrolling unrolling;
  Block body;
};

// Runs until a `break`.
struct Forever {
  Block body;
};

struct If {
  Value condition;
  Block then, otherwise;
};

struct Return {
  std::optional<Value> value = {};
};

// A local function that sees the variables around it.
struct Lambda {
  std::string name;
  std::vector<Parameter> parameters;
  Block body;
  bool is_pure = false;  // It sees none of them, so its type alone says what it does.
};

struct Comment {
  std::string text;
};

}  // namespace statement

struct Statement : std::variant<statement::Declare, statement::Assign, statement::Evaluate, statement::For,
                                statement::Forever, statement::If, statement::Return, statement::Lambda,
                                statement::Comment> {
  using variant::variant;
};

struct Kernel {
  std::string name;
  std::set<std::string> headers;  // Of src/device.
  std::vector<Parameter> parameters;
  int threads = 1;
  int resident_blocks = 0;  // Unless 0, registers are limited so that a multiprocessor can hold this many.
  Block body;
};

std::string print_cuda(const Kernel& kernel);

}  // namespace warpweld
