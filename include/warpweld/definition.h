// Writing down a computation on tensors. A misuse throws a UserError at once.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "base/error.h"
#include "graph/builder.h"

namespace warpweld {
inline namespace library {  // Keeps these short names apart from the compiler's own.

// A tensor that a definition computes. It has no memory unless the compiler finds that it needs some.
class Value {
 public:
  Value(std::shared_ptr<GraphBuilder> builder, NodeId node) : builder_(std::move(builder)), node_(node) {}

  DType dtype() const { return (*builder_)[node_].dtype; }
  Shape shape() const { return (*builder_)[node_].shape; }

  // For all that has no function below: `x.with(x.builder().flip(x.node(), {0}))`.
  GraphBuilder& builder() const { return *builder_; }
  NodeId node() const { return node_; }
  Value with(NodeId node) const { return {builder_, node}; }

 private:
  std::shared_ptr<GraphBuilder> builder_;
  NodeId node_;
};

class Definition {
 public:
  Definition() = default;
  Definition(const Definition&) = delete;
  Definition(Definition&&) = default;

  // A size or a stride that is read from each call's tensors.
  Expr symbol(std::int64_t lowest = 1);

  // Strides count elements. Without them, a tensor is contiguous.
  Value input(DType dtype, Shape shape, std::vector<Expr> strides = {});
  void output(const Value& value, std::vector<Expr> strides = {});

  // A number that each call passes by value.
  Value scalar(DType dtype);

  // Overwrites an input when the call ends. Every value is computed from its old contents.
  void update(const Value& input, const Value& value);

  // Each output becomes one more input, after the others, which the graph overwrites.
  Graph graph() const;
  std::size_t output_count() const { return outputs_.size(); }

 private:
  NodeId own(const Value& value) const;

  std::shared_ptr<GraphBuilder> builder_ = std::make_shared<GraphBuilder>();
  std::vector<std::pair<NodeId, std::vector<Expr>>> outputs_;
};

// A Value, or a number that takes the dtype of the values beside it.
class Operand {
 public:
  Operand(Value value) : held_(std::move(value)) {}  // NOLINT(google-explicit-constructor)

  template <class Number>
    requires std::is_arithmetic_v<Number>
  Operand(Number number)  // NOLINT(google-explicit-constructor)
      : held_(static_cast<std::conditional_t<std::is_integral_v<Number>, std::int64_t, double>>(number)) {}

  const Value* value() const { return std::get_if<Value>(&held_); }
  Scalar number() const { return std::get<Scalar>(held_); }

 private:
  std::variant<Value, Scalar> held_;
};

// Any elementwise operator. Operands are broadcast against each other, and must have one dtype.
Value elementwise(ScalarOp op, const std::vector<Operand>& operands);

inline Value operator+(const Operand& a, const Operand& b) { return elementwise(ScalarOp::Add, {a, b}); }
inline Value operator-(const Operand& a, const Operand& b) { return elementwise(ScalarOp::Sub, {a, b}); }
inline Value operator*(const Operand& a, const Operand& b) { return elementwise(ScalarOp::Mul, {a, b}); }
inline Value operator/(const Operand& a, const Operand& b) { return elementwise(ScalarOp::Div, {a, b}); }
inline Value operator<(const Operand& a, const Operand& b) { return elementwise(ScalarOp::Less, {a, b}); }
inline Value operator>(const Operand& a, const Operand& b) { return elementwise(ScalarOp::Greater, {a, b}); }
inline Value operator-(const Value& x) { return elementwise(ScalarOp::Neg, {x}); }
inline Value exp(const Value& x) { return elementwise(ScalarOp::Exp, {x}); }
inline Value log(const Value& x) { return elementwise(ScalarOp::Log, {x}); }
inline Value sqrt(const Value& x) { return elementwise(ScalarOp::Sqrt, {x}); }
inline Value rsqrt(const Value& x) { return elementwise(ScalarOp::Rsqrt, {x}); }
inline Value tanh(const Value& x) { return elementwise(ScalarOp::Tanh, {x}); }
inline Value maximum(const Operand& a, const Operand& b) { return elementwise(ScalarOp::Maximum, {a, b}); }
inline Value minimum(const Operand& a, const Operand& b) { return elementwise(ScalarOp::Minimum, {a, b}); }
inline Value where(const Value& condition, const Operand& a, const Operand& b) {
  return elementwise(ScalarOp::Where, {condition, a, b});
}

Value cast(const Value& x, DType dtype);
Value reshape(const Value& x, Shape shape);
Value permute(const Value& x, const std::vector<int>& order);

// Negative axes count from the last. A reduced axis stays, with size 1, and 16-bit floats accumulate in
// float32.
Value sum(const Value& x, std::vector<int> axes);
Value mean(const Value& x, std::vector<int> axes);
Value amax(const Value& x, std::vector<int> axes);
Value amin(const Value& x, std::vector<int> axes);
Value cumsum(const Value& x, int axis);

// Of two matrices, or of two batches of them. Sums are float32. The tensor cores take float32 factors only as
// TF32, so without `allows_tf32` those are left to cuBLASLt.
Value matmul(const Value& left, const Value& right, bool allows_tf32 = false);

}  // namespace library
}  // namespace warpweld
