#include "kernel/ir.h"

#include <array>
#include <charconv>
#include <cmath>
#include <limits>

#include "base/text.h"

namespace warpweld {
namespace {

using Form = Expression::Form;

// The fewest digits that read back as the same number.
template <class Float>
std::string shortest_digits(Float value) {
  std::array<char, 32> digits{};
  const std::string text(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

Value float_literal(double value, DType dtype) {
  const std::string_view type = traits(dtype).cuda_name;
  if (std::isnan(value)) return word(concat("not_a_number<", type, ">"))({});
  if (std::signbit(value)) return prefix("-", float_literal(-value, dtype));
  if (std::isinf(value)) return word(concat("infinity<", type, ">"))({});
  return word(dtype == DType::Float64 ? shortest_digits(value)
                                      : shortest_digits(static_cast<float>(value)) + "f");
}

Value integer_literal(std::int64_t value, DType dtype) {
  if (dtype == DType::Bool) return word(value != 0 ? "true" : "false");
  if (size_of(dtype) < 4) return word(Type(traits(dtype).cuda_name))({integer_literal(value, DType::Int32)});
  if (dtype == DType::UInt32) return word(concat(static_cast<std::uint32_t>(value), "u"));
  const bool wide = dtype == DType::Int64;
  // The magnitude of the least integer is no literal of its type.
  if (value == (wide ? std::numeric_limits<std::int64_t>::min() : std::numeric_limits<std::int32_t>::min())) {
    return infix(integer_literal(value + 1, dtype), "-", word("1"));
  }
  return value < 0 ? prefix("-", integer_literal(-value, dtype)) : word(concat(value, wide ? "LL" : ""));
}

}  // namespace

Value::Value(Expression expression)
    : expression_(std::make_shared<const Expression>(std::move(expression))) {}

Value Value::operator[](const Value& position) const {
  return Value({Form::Subscript, {}, {*this, position}});
}
Value Value::member(std::string_view name) const { return Value({Form::Member, std::string(name), {*this}}); }

Value Value::operator()(std::vector<Value> arguments) const {
  arguments.insert(arguments.begin(), *this);
  return Value({Form::Call, {}, std::move(arguments)});
}

Value word(std::string text) { return Value({Form::Word, std::move(text), {}}); }

Value literal(Scalar value, DType dtype) {
  if (!is_float(dtype)) return integer_literal(std::get<std::int64_t>(value), dtype);
  const double real = std::visit([](auto number) { return static_cast<double>(number); }, value);
  if (!is_float8(dtype)) return float_literal(real, computed_as(dtype));
  const std::string_view type = traits(dtype).cuda_name;
  if (real == 0 && !std::signbit(real)) return word(Type(type))({});
  return word(concat("cast<", type, ">"))({float_literal(real, DType::Float32)});
}

Value prefix(std::string_view op, Value a) { return Value({Form::Prefix, std::string(op), {std::move(a)}}); }

Value infix(Value a, std::string_view op, Value b) {
  return Value({Form::Infix, std::string(op), {std::move(a), std::move(b)}});
}

Value select(Value condition, Value chosen, Value otherwise) {
  return Value({Form::Select, {}, {std::move(condition), std::move(chosen), std::move(otherwise)}});
}

Value braces(std::vector<Value> items) { return Value({Form::Braces, {}, std::move(items)}); }

}  // namespace warpweld
