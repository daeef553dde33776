#include "warpweld/definition.h"

#include <algorithm>

#include "base/text.h"

namespace warpweld {
inline namespace library {
namespace {

void check_same_definition(const GraphBuilder& a, const GraphBuilder& b) {
  if (&a != &b) throw UserError("a value belongs to another definition.");
}

std::vector<Expr> strides_for(const Shape& shape, std::vector<Expr> given) {
  return given.empty() ? contiguous_strides(shape) : std::move(given);
}

NodeId constant_beside(const Value& value, Scalar number) {
  if (std::holds_alternative<double>(number) && !is_float(value.dtype())) {
    throw UserError(concat("the number ", std::get<double>(number), " meets a tensor of ", value.dtype(),
                           ". Cast the tensor to a float type, or write an integer."));
  }
  return value.builder().constant(number, value.dtype());
}

int axis_of(const Value& x, int axis) {
  const auto rank = static_cast<int>(x.shape().size());
  if (axis < -rank || axis >= rank)
    throw UserError(concat("a tensor of ", rank, " axes has no axis ", axis, "."));
  return axis < 0 ? axis + rank : axis;
}

Value widened(const Value& x) { return cast(x, computed_as(x.dtype())); }

// In the dtype that `x` is computed in.
Value reduce(const Value& x, Reducer reducer, std::vector<int> axes) {
  Shape kept = x.shape();
  for (int& axis : axes) {
    axis = axis_of(x, axis);
    kept[static_cast<std::size_t>(axis)] = 1;
  }
  std::ranges::sort(axes);
  return reshape(x.with(x.builder().reduce(widened(x).node(), reducer, axes).front()), kept);
}

// An input that is only permuted is read where it lies.
NodeId in_memory(const Value& x) {
  GraphBuilder& builder = x.builder();
  const Node node = builder[x.node()];
  if (is_resident(node)) return x.node();
  const auto* view = node.as<op::View>();
  if (view != nullptr && node.operands.size() == 1 && is_resident(builder[node.operands.front()]) &&
      std::ranges::is_permutation(view->index, coordinates(node.shape))) {
    const Expr offset = offset_of(view->index, strides_of(builder[node.operands.front()]));
    std::vector<Expr> strides;
    for (int axis = 0; axis < std::ssize(node.shape); ++axis)
      strides.push_back(stride_of(offset, Role::Axis, axis).value());
    return builder.window(node.operands.front(), node.shape, std::move(strides), 0);
  }
  return builder.store(x.node(), contiguous_strides(node.shape));
}

}  // namespace

Expr Definition::symbol(std::int64_t lowest) { return builder_->new_symbol(lowest); }

Value Definition::input(DType dtype, Shape shape, std::vector<Expr> strides) {
  strides = strides_for(shape, std::move(strides));
  return {builder_, builder_->input(dtype, std::move(shape), std::move(strides))};
}

void Definition::output(const Value& value, std::vector<Expr> strides) {
  outputs_.emplace_back(own(value), strides_for(value.shape(), std::move(strides)));
}

Value Definition::scalar(DType dtype) {
  return cast({builder_, builder_->host_scalar(is_float8(dtype) ? DType::Float32 : computed_as(dtype))},
              dtype);
}

void Definition::update(const Value& input, const Value& value) { builder_->update(own(input), own(value)); }

Graph Definition::graph() const {
  GraphBuilder builder = *builder_;
  for (const auto& [value, strides] : outputs_) {
    builder.update(builder.input(builder[value].dtype, builder[value].shape, strides), value);
  }
  return std::move(builder).finish({});
}

NodeId Definition::own(const Value& value) const {
  check_same_definition(*builder_, value.builder());
  return value.node();
}

Value elementwise(ScalarOp op, const std::vector<Operand>& operands) {
  const bool has_condition = traits(op).signature == Signature::Select && !operands.empty();
  const auto typed = std::find_if(operands.begin() + (has_condition ? 1 : 0), operands.end(),
                                  [](const Operand& operand) { return operand.value() != nullptr; });
  if (typed == operands.end())
    throw UserError(concat(traits(op).name, " needs a tensor, to give its numbers a dtype."));
  const Value& model = *typed->value();

  std::vector<NodeId> nodes;
  for (const Operand& operand : operands) {
    const Value* value = operand.value();
    if (value != nullptr) check_same_definition(model.builder(), value->builder());
    nodes.push_back(value != nullptr ? value->node() : constant_beside(model, operand.number()));
  }
  return model.with(model.builder().apply(op, nodes));
}

Value cast(const Value& x, DType dtype) { return x.with(x.builder().cast(x.node(), dtype)); }
Value reshape(const Value& x, Shape shape) { return x.with(x.builder().reshape(x.node(), std::move(shape))); }
Value permute(const Value& x, const std::vector<int>& order) {
  return x.with(x.builder().permute(x.node(), order));
}

Value sum(const Value& x, std::vector<int> axes) {
  return cast(reduce(x, Reducer::Sum, std::move(axes)), x.dtype());
}
Value amax(const Value& x, std::vector<int> axes) {
  return cast(reduce(x, Reducer::Max, std::move(axes)), x.dtype());
}
Value amin(const Value& x, std::vector<int> axes) {
  return cast(reduce(x, Reducer::Min, std::move(axes)), x.dtype());
}

Value mean(const Value& x, std::vector<int> axes) {
  Expr count = 1;
  for (const int axis : axes) count *= x.shape()[static_cast<std::size_t>(axis_of(x, axis))];
  const Value total = reduce(x, Reducer::Sum, std::move(axes));
  return cast(total / cast(x.with(x.builder().iota(count)), total.dtype()), x.dtype());
}

Value cumsum(const Value& x, int axis) {
  return cast(x.with(x.builder().scan(widened(x).node(), Reducer::Sum, axis_of(x, axis)).front()), x.dtype());
}

Value matmul(const Value& left, const Value& right, bool allows_tf32) {
  check_same_definition(left.builder(), right.builder());
  const NodeId first = in_memory(left), second = in_memory(right);
  return left.with(left.builder().matmul(first, second, std::nullopt, left.dtype(), allows_tf32));
}

}  // namespace library
}  // namespace warpweld
