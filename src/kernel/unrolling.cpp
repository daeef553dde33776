#include "kernel/unrolling.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <tuple>

#include "base/overloaded.h"
#include "base/scalar_op.h"
#include "kernel/ir.h"

namespace warpweld {
namespace {

// Roughly, in instructions.
constexpr std::int64_t largest_unrolled_loop = 8192;
constexpr std::int64_t smallest_rolled_iteration = 512;

int cost_of(const Expression& e) {
  if (e.form == Expression::Form::Word) return 0;
  if (e.form == Expression::Form::Infix && e.text == "/") return traits(ScalarOp::Div).cost;
  if (e.form != Expression::Form::Call) return 1;
  const auto* row =
      std::ranges::find(scalar_op_table, e.operands.front().expression().text, &ScalarOpTraits::name);
  return row != std::end(scalar_op_table) ? row->cost : 1;
}

class Roller {
 public:
  bool has_rolled() const { return has_rolled_; }

  // Returns the size that is left.
  std::int64_t roll(Block& block) {
    std::int64_t size = 0;
    for (Statement& each : block) {
      size += std::visit(
          Overloaded{
              [&](statement::Declare& s) { return s.initial ? added_by(*s.initial) : 0; },
              [&](statement::Assign& s) { return added_by(s.target) + added_by(s.value); },
              [&](statement::Evaluate& s) { return added_by(s.value); },
              [&](statement::For& s) { return roll(s); },
              [&](statement::Forever& s) { return roll(s.body); },
              [&](statement::If& s) { return added_by(s.condition) + roll(s.then) + roll(s.otherwise); },
              [](auto&) { return std::int64_t{0}; },
          },
          static_cast<Statement::variant&>(each));
    }
    return size;
  }

 private:
  std::int64_t roll(statement::For& loop) {
    const std::int64_t iteration = roll(loop.body);
    if (loop.unrolling != Unrolling::Whole) return iteration;
    const std::int64_t unrolled = iteration * std::strtoll(loop.end.expression().text.c_str(), nullptr, 10);
    if (unrolled <= largest_unrolled_loop || iteration < smallest_rolled_iteration) return unrolled;
    loop.unrolling = Unrolling::None;
    has_rolled_ = true;
    return iteration;
  }

  // Indices repeat their parts many times, and NVRTC computes each once.
  std::int64_t added_by(const Value& value) {
    std::int64_t size = 0;
    number(value.expression(), size);
    return size;
  }

  std::size_t number(const Expression& e, std::int64_t& size) {
    std::vector<std::size_t> operands;
    for (const Value& operand : e.operands) operands.push_back(number(operand.expression(), size));
    const auto [entry, is_new] = numbers_.try_emplace({e.form, e.text, std::move(operands)}, numbers_.size());
    if (is_new) size += cost_of(e);
    return entry->second;
  }

  std::map<std::tuple<Expression::Form, std::string, std::vector<std::size_t>>, std::size_t> numbers_;
  bool has_rolled_ = false;
};

}  // namespace

KernelSource with_large_loops_rolled(KernelSource launch) {
  Kernel kernel = *launch.kernel;
  Roller roller;
  roller.roll(kernel.body);
  if (!roller.has_rolled()) return launch;
  launch.source = print_cuda(kernel);
  launch.kernel = std::make_shared<const Kernel>(std::move(kernel));
  return launch;
}

}  // namespace warpweld
