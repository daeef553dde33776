#include "fusion/partition.h"

#include "base/compiler_fault.h"
#include "base/text.h"
#include "fusion/bands.h"
#include "fusion/batches.h"
#include "fusion/print.h"
#include "fusion/prologues.h"
#include "fusion/reuse.h"
#include "fusion/tasks.h"
#include "kernel/dependent.h"
#include "schedule/access.h"
#include "schedule/schedulers.h"

namespace warpweld {
namespace {

constexpr std::int64_t most_bytes_when_dependent = 256 << 20;

std::vector<int> known(std::set<int> origins) {
  origins.erase(-1);
  return {origins.begin(), origins.end()};
}

FusedStep step_for(const Loop& loop, const std::vector<Buffer>& buffers, const Target& target) {
  FusedStep step{loop.decoders.empty() ? schedule(loop.segment, target)
                                       : matmul::schedule_gemm({loop.segment, loop.decoders}, target),
                 known(loop.origins), bytes_moved(loop.segment, buffers)};
  for (const Segment& decoder : loop.decoders)
    step.bytes_moved += bytes_moved(decoder, buffers) - 2 * bytes_stored(decoder);
  if (step.schedule.plans.empty()) throw CompilerFault(describe_refusals(step.schedule), step.origins);
  return step;
}

std::vector<FusedStep> steps_for(std::vector<Task>& alike, const std::vector<Buffer>& buffers,
                                 Target target) {
  if (auto* pass = std::get_if<AttentionPass>(&alike.front().work)) {
    const Expr bytes = attention::bytes_moved(pass->work);
    return {{attention::schedule(pass->work, target), known(pass->origins), bytes}};
  }
  const bool multiplies = std::get<Loop>(alike.front().work).segment.multiplies();
  target.is_one_of_many = !multiplies && hide_lengths(alike, target.facts);
  std::vector<FusedStep> steps;
  for (const Task& task : alike) steps.push_back(step_for(std::get<Loop>(task.work), buffers, target));
  if (multiplies) return sharing_launch(std::move(steps), alike, target);
  return {together(std::move(steps), target.facts)};
}

// A dependent launch gives up non-coherent loads, and saves a microsecond or two. Only a short kernel gains.
// Attention with few queries is short if its cache is nearly empty, and loads it by cp.async anyway.
void overlap_if_short(FusedStep& step, bool decodes, const Target& target) {
  const bool is_short = decodes || target.facts.hint(step.bytes_moved) <= most_bytes_when_dependent;
  if (!target.device.has_dependent_launch || !is_short) return;
  for (Plan& plan : step.schedule.plans) {
    plan.lower = [lower = std::move(plan.lower)](std::vector<Buffer>& buffers) {
      std::vector<KernelSource> kernels = lower(buffers);
      for (KernelSource& kernel : kernels) kernel = as_dependent(std::move(kernel));
      return kernels;
    };
  }
}

void mark_constant_inputs(const std::vector<Task>& tasks, std::vector<Buffer>& buffers) {
  for (Buffer& buffer : buffers) buffer.is_constant = buffer.kind == Buffer::Kind::Input;
  for (const Task& task : tasks) {
    for (const BufferId id : task.writes) buffers[index_of(id)].is_constant = false;
  }
}

// By batch. A loop that becomes a prologue is left with none.
std::vector<std::vector<FusedStep>> steps_for(std::vector<std::vector<Task>>& batches,
                                              const Partition& partition, const Target& target) {
  const std::vector<std::vector<Prologue>> prologues = find_prologues(batches, partition);
  std::vector<std::vector<FusedStep>> steps(batches.size());
  for (std::size_t i = 0; i < batches.size(); ++i) {
    const auto& work = batches[i].front().work;
    if (std::holds_alternative<ExternalStep>(work) || std::holds_alternative<op::Fence>(work)) continue;
    steps[i] = steps_for(batches[i], partition.buffers, target);
    for (const auto& [producer, is_shared] : prologues[i]) {
      std::optional<FusedStep> joint = with_prologue(batches[producer].front(), is_shared, batches[i],
                                                     steps[i], partition.buffers, target);
      if (!joint) continue;
      steps[i] = {*std::move(joint)};
      steps[producer].clear();
      break;
    }
  }
  return steps;
}

void dump_kernels_when_lowered(Partition& partition, const Dump& dump) {
  for (std::size_t position = 0; position < partition.steps.size(); ++position) {
    auto* step = std::get_if<FusedStep>(&partition.steps[position]);
    for (std::size_t rank = 0; step != nullptr && rank < step->schedule.plans.size(); ++rank) {
      auto& lower = step->schedule.plans[rank].lower;
      lower = [lower, dump,
               name = concat("step_", position, "_plan_", rank, ".cu")](std::vector<Buffer>& buffers) {
        std::vector<KernelSource> kernels = lower(buffers);
        for (const KernelSource& kernel : kernels) {
          if (!kernel.library) dump.write(name, [&] { return kernel.source; });
        }
        return kernels;
      };
    }
  }
}

}  // namespace

Partition partition(const Graph& graph, const Target& target, const Dump& dump) {
  const std::optional<Graph> banded = in_bands(graph, target);
  if (banded) dump.write("bands.txt", [&] { return to_string(*banded); });
  Tasks tasks = make_tasks(banded ? *banded : graph, target);
  dump.write("segments.txt", [&] { return to_string(tasks.buffers, tasks.list); });
  Partition result{tasks.buffers, {}, tasks.outputs};
  std::vector<Task> fused = fuse(std::move(tasks), target);
  dump.write("fuse.txt", [&] { return to_string(result.buffers, fused); });
  reuse_buffers(fused, result.buffers, result.outputs, target);
  mark_constant_inputs(fused, result.buffers);
  dump.write("reuse_buffers.txt", [&] { return to_string(result.buffers, fused); });
  std::vector<std::vector<Task>> batches = batch(std::move(fused), result.buffers, target.facts);
  std::vector<std::vector<FusedStep>> steps = steps_for(batches, result, target);
  for (std::size_t i = 0; i < batches.size(); ++i) {
    if (auto* call = std::get_if<ExternalStep>(&batches[i].front().work))
      result.steps.emplace_back(std::move(*call));
    const auto* pass = std::get_if<AttentionPass>(&batches[i].front().work);
    const bool decodes = pass != nullptr && pass->work.caches;
    for (FusedStep& step : steps[i]) {
      if (!result.steps.empty()) overlap_if_short(step, decodes, target);
      result.steps.emplace_back(std::move(step));
    }
  }
  dump.write("plans.txt", [&] { return to_string(result); });
  if (dump) dump_kernels_when_lowered(result, dump);
  return result;
}

}  // namespace warpweld
