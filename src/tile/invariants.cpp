#include "tile/invariants.h"

#include <algorithm>

#include "base/text.h"

namespace warpweld::tile {
namespace {

using namespace statement;

class FlawFinder {
 public:
  explicit FlawFinder(const Draft& draft) : draft_(draft), function_(draft.function) {}

  std::optional<std::string> find() && {
    check(function_.body, false);
    return std::move(flaw_);
  }

 private:
  template <class... Parts>
  bool require(bool holds, const Parts&... message) {
    if (!holds && !flaw_) flaw_ = concat("on line ", line_, ", ", message...);
    return holds;
  }

  void check(const Block& block, bool is_in_loop) {
    const std::size_t outer = bound_.size();
    for (const Statement& statement : block) {
      line_ = statement.location.line;
      require(is_in_loop || !is<Break, Continue>(statement), "a jump stands in no loop");
      check_own_parts(statement);
      const std::size_t before = bound_.size();
      if (const auto variable = variable_bound_by(statement)) bound_.push_back(*variable);
      if (const auto* loop = as<Parallel>(statement))
        bound_.insert(bound_.end(), loop->counters.begin(), loop->counters.end());
      for (const Block* inner : blocks_of(statement))
        check(*inner, is<For, While>(statement) || (is_in_loop && is<If>(statement)));
      if (is<For, Parallel>(statement)) bound_.resize(before);
    }
    bound_.resize(outer);
  }

  void check_own_parts(const Statement& statement) {
    const auto* fetch = as<Fetch>(statement);
    const bool binds_counter = fetch != nullptr && fetch->counter;
    if (binds_counter) bound_.push_back(*fetch->counter);
    for (const Term& term : terms_of(statement)) check(term);
    if (binds_counter) bound_.pop_back();

    for (const Access& access : own_accesses(statement)) {
      if (!exists(access.buffer) || access.indices == nullptr) continue;
      const Buffer& buffer = function_[access.buffer];
      require(access.indices->size() == buffer.shape.size(), "'", buffer.name, "' has ", buffer.shape.size(),
              " axes and ", access.indices->size(), " indices");
    }
    std::visit(
        [&](const auto& action) {
          if constexpr (requires { action.ring; })
            require(action.ring >= 0 && action.ring < std::ssize(draft_.rings), "there is no ring ",
                    action.ring);
        },
        statement.action);
  }

  bool exists(BufferId id) {
    return require(index_of(id) < function_.buffers.size(), "there is no buffer ", index_of(id));
  }

  void check(const Term& term) {
    for (const Term& operand : term->operands) check(operand);
    if (term->kind == TermKind::Variable &&
        require(std::ranges::count(bound_, variable_of(term)) != 0, "variable ", term->id, " is not bound")) {
      const Variable& variable = function_[variable_of(term)];
      require(term->dtype == variable.dtype, "'", variable.name, "' is read as ", term->dtype);
    }
    if (term->kind == TermKind::Load && exists(buffer_of(term))) {
      const Buffer& buffer = function_[buffer_of(term)];
      require(term->dtype == buffer.dtype, "'", buffer.name, "' is loaded as ", term->dtype);
    }
    if (term->kind == TermKind::Apply) {
      const auto alike = std::span(term->operands).subspan(term->op == ScalarOp::Where ? 1 : 0);
      const auto differs = [&](const Term& operand) { return operand->dtype != alike.front()->dtype; };
      require(std::ranges::none_of(alike, differs), "the operands of ", traits(term->op).name,
              " differ in dtype");
    }
  }

  const Draft& draft_;
  const Function& function_;
  std::vector<VariableId> bound_;
  int line_ = 0;
  std::optional<std::string> flaw_;
};

}  // namespace

std::optional<std::string> find_flaw(const Draft& draft) { return FlawFinder(draft).find(); }

}  // namespace warpweld::tile
