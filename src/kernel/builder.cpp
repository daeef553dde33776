#include "kernel/builder.h"

#include "base/integers.h"
#include "kernel/device_names.h"

namespace warpweld {
namespace {

constexpr std::int64_t shared_alignment = 128;

// ptxas would fuse such a result with its user, wrongly: see `opaque` in device/types.cuh.
bool selects_integer(ScalarOp op, DType dtype) {
  using enum ScalarOp;
  const bool selects = op == Where || op == Maximum || op == Minimum || op == Abs;
  return selects && !is_float(dtype) && dtype != DType::Bool && dtype != DType::Int64;
}

}  // namespace

KernelBuilder::KernelBuilder(DType index_dtype, int threads) : index_dtype_(index_dtype), scopes_(1) {
  kernel_.threads = threads;
  kernel_.headers.emplace("types.cuh");
  thread_index_ = as_index(constant("thread", index_type(), word("threadIdx").member("x")), 0, threads - 1);
}

std::string KernelBuilder::unique(std::string_view hint) {
  const int earlier = uses_of_hint_[std::string(hint)]++;
  return earlier == 0 ? std::string(hint) : concat(hint, earlier);
}

Block KernelBuilder::collect(const Body& body) {
  scopes_.emplace_back();
  if (body) body();
  Block block = std::move(scopes_.back().block);
  scopes_.pop_back();
  return block;
}

Value KernelBuilder::parameter(std::string_view hint, Type type, Argument argument) {
  kernel_.parameters.push_back({std::move(type), unique(hint)});
  arguments_.push_back(std::move(argument));
  return word(kernel_.parameters.back().name);
}

Value KernelBuilder::host_scalar(int position, DType dtype) {
  if (const auto known = host_scalars_.find({position, dtype}); known != host_scalars_.end())
    return known->second;
  const Value value = parameter("scalar", type_of(dtype), argument::HostScalar{position, dtype});
  return host_scalars_.emplace(std::pair(position, dtype), value).first->second;
}

Value KernelBuilder::constant(std::string_view hint, Type type, Value value) {
  const std::string name = unique(hint);
  emit(statement::Declare{std::move(type), name, {}, std::move(value), true});
  return word(name);
}

Value KernelBuilder::variable(std::string_view hint, Type type, std::optional<Value> initial) {
  return array(hint, std::move(type), {}, std::move(initial));
}

Value KernelBuilder::array(std::string_view hint, Type type, std::vector<int> extents,
                           std::optional<Value> initial) {
  const std::string name = unique(hint);
  emit(statement::Declare{std::move(type), name, std::move(extents), std::move(initial)});
  return word(name);
}

Value KernelBuilder::shared(std::string_view hint, const Type& type, std::int64_t bytes) {
  return shared_at(hint, type, shared_bytes_, bytes);
}

Value KernelBuilder::shared_at(std::string_view hint, const Type& type, std::int64_t offset,
                               std::int64_t bytes) {
  const std::string name = unique(hint);
  const Value address =
      function({"shared_memory.cuh", "shared_memory"}, type)({literal(offset, DType::Int32)});
  shared_declarations_.emplace_back(statement::Declare{"auto*", name, {}, address});
  shared_bytes_ = std::max(shared_bytes_, round_up(offset + bytes, shared_alignment));
  return word(name);
}

Value KernelBuilder::lambda(std::string_view hint, std::vector<Parameter> parameters,
                            const std::function<Value()>& result) {
  return procedure(hint, std::move(parameters), [&] { emit(statement::Return{result()}); });
}

Value KernelBuilder::pure_lambda(std::string_view hint, std::vector<Parameter> parameters,
                                 const std::function<Value()>& result) {
  const std::string name = unique(hint);
  Block body = collect([&] { emit(statement::Return{result()}); });
  // At the top, since the type of something in shared memory may name it.
  shared_declarations_.emplace_back(statement::Lambda{name, std::move(parameters), std::move(body), true});
  return word(name);
}

Value KernelBuilder::procedure(std::string_view hint, std::vector<Parameter> parameters, const Body& body) {
  const std::string name = unique(hint);
  emit(statement::Lambda{name, std::move(parameters), collect(body)});
  return word(name);
}

void KernelBuilder::assign(Value target, Value value) {
  emit(statement::Assign{std::move(target), std::move(value)});
}
void KernelBuilder::evaluate(Value value) { emit(statement::Evaluate{std::move(value)}); }
void KernelBuilder::comment(std::string text) { emit(statement::Comment{std::move(text)}); }
void KernelBuilder::exit() { emit(statement::Return{}); }
void KernelBuilder::synchronize() { evaluate(word("__syncthreads")({})); }

void KernelBuilder::when(const Value& condition, const Body& then, const Body& otherwise) {
  Block first = collect(then), second = collect(otherwise);
  if (!first.empty() || !second.empty()) emit(statement::If{condition, std::move(first), std::move(second)});
}

void KernelBuilder::when(const Expr& condition, const Body& then, const Body& otherwise) {
  if (!condition.as_constant()) return when(this->condition(condition), then, otherwise);
  if (const Body& taken = condition != 0 ? then : otherwise) taken();
}

void KernelBuilder::loop(std::string_view hint, const Expr& begin, const Expr& end, const Expr& step,
                         const std::function<void(const Expr&)>& body) {
  if (at_most(end, begin + step) == 1) return when(less(begin, end), [&] { body(begin); });
  const std::string name = unique(hint);
  const Expr counter = as_index(word(name), lowest(begin), highest(end - 1));
  Block block = collect([&] { body(counter); });
  emit(statement::For{index_type(), name, integer(begin), integer(end), integer(step), Unrolling::None,
                      std::move(block)});
}

void KernelBuilder::repeat(std::string_view hint, const Expr& count, Unrolling unrolling,
                           const std::function<void(const Expr&)>& body) {
  const std::string name = unique(hint);
  const Expr counter = as_index(word(name), 0, highest(count - 1));
  Block block = collect([&] { body(counter); });
  emit(statement::For{index_type(), name, word("0"), integer(count), word("1"), unrolling, std::move(block)});
}

void KernelBuilder::forever(const Body& body) { emit(statement::Forever{collect(body)}); }

Expr KernelBuilder::counter(std::string_view hint, int count) {
  return as_index(word(unique(hint)), 0, count - 1);
}

void KernelBuilder::unroll(const Expr& counter, const Body& body) {
  const Atom* atom = counter.as_atom();
  if (atom == nullptr) return body();
  Block block = collect(body);
  if (block.empty()) return;
  const Value end = integer(*atom->variable.highest + 1, DType::Int32);
  emit(statement::For{index_type(), integer(counter).expression().text, word("0"), end, word("1"),
                      Unrolling::Whole, std::move(block)});
}

Value KernelBuilder::apply(ScalarOp op, DType dtype, std::vector<Value> operands) {
  const ScalarOpTraits& row = traits(op);
  const auto guarded = [&](const Value& result) {
    return selects_integer(op, dtype) ? function(cuh::opaque)({result}) : result;
  };
  if (op == ScalarOp::Where) return guarded(select(operands[0], operands[1], operands[2]));
  // Signed integers must wrap, which C++'s operators do not promise.
  const bool needs_function = row.infix.empty() || (row.signature == Signature::Any && !is_float(dtype));
  if (needs_function) return guarded(function({"math.cuh", row.name})(std::move(operands)));
  return row.arity == 1 ? prefix(row.infix, operands[0]) : infix(operands[0], row.infix, operands[1]);
}

Value KernelBuilder::cast(Value value, DType dtype) {
  return function({"types.cuh", "cast"}, type_of(dtype))({std::move(value)});
}

KernelSource KernelBuilder::finish(std::string name, Grid grid, int resident_blocks) && {
  kernel_.name = name;
  kernel_.resident_blocks = resident_blocks;
  kernel_.body = std::move(shared_declarations_);
  std::ranges::move(scopes_.front().block, std::back_inserter(kernel_.body));
  grid.threads = {kernel_.threads, 1, 1};
  grid.shared_bytes = static_cast<int>(shared_bytes_);
  const auto kernel = std::make_shared<const Kernel>(std::move(kernel_));
  return {std::move(name), print_cuda(*kernel), std::move(grid), std::move(arguments_), kernel};
}

}  // namespace warpweld
