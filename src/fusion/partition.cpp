#include "fusion/partition.h"

#include "base/compiler_fault.h"
#include "base/text.h"
#include "fusion/batches.h"
#include "fusion/tasks.h"
#include "schedule/access.h"
#include "schedule/schedulers.h"

namespace warpweld {
namespace {

std::vector<int> known(std::set<int> origins) {
  origins.erase(-1);
  return {origins.begin(), origins.end()};
}

FusedStep step_for(const Loop& loop, const std::vector<Buffer>& buffers, const Target& target) {
  FusedStep step{schedule(loop.segment, target), known(loop.origins), bytes_moved(loop.segment, buffers)};
  if (step.schedule.plans.empty()) {
    const auto show = [](const auto& refusal) { return concat(refusal.first, ": ", refusal.second); };
    throw CompilerFault(
        concat("no scheduler takes a segment (", join(step.schedule.refusals, "; ", show), ")"),
        step.origins);
  }
  return step;
}

}  // namespace

Partition partition(const Graph& graph, const Target& target) {
  Tasks tasks = make_tasks(graph, target);
  Partition result{tasks.buffers, {}, tasks.outputs};
  for (std::vector<Task>& alike : batch(fuse(std::move(tasks), target), result.buffers, target.facts)) {
    if (auto* pass = std::get_if<AttentionPass>(&alike.front().work)) {
      const Expr bytes = attention::bytes_moved(pass->work);
      result.steps.emplace_back(
          FusedStep{attention::schedule(std::move(pass->work), target), known(pass->origins), bytes});
    } else if (auto* call = std::get_if<ExternalStep>(&alike.front().work)) {
      result.steps.emplace_back(std::move(*call));
    } else {
      std::vector<FusedStep> steps;
      for (const Task& task : alike)
        steps.push_back(step_for(std::get<Loop>(task.work), result.buffers, target));
      result.steps.emplace_back(together(std::move(steps)));
    }
  }
  return result;
}

}  // namespace warpweld
