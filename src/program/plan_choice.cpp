#include "program/plan_choice.h"

#include <algorithm>
#include <utility>

#include "base/compiler_fault.h"
#include "base/text.h"
#include "kernel/dependent.h"
#include "runtime/hash.h"
#include "runtime/occupancy.h"

namespace warpweld {
namespace {

constexpr int tolerated_spill_bytes = 64;  // These stay in L1, and cost less than a worse plan would.
constexpr std::size_t tuned_plans = 4;

const Binary no_binary{};  // Of a library call.

// The search for one step's plans. It goes down the list until it has as many as it wants.
struct Search {
  const Schedule* schedule = nullptr;
  std::size_t wanted = 1;
  std::size_t next = 0;
  bool is_forced = false;  // Takes any plan that fits.
  std::vector<CompiledPlan> on_trial;
  std::vector<CompiledPlan> accepted;
  std::vector<CompiledPlan> flawed;    // The last resort.
  std::optional<CompilerFault> fault;  // Ends the search.
};

int spill_bytes(const CompiledPlan& plan) {
  int most = 0;
  for (const CompiledKernel& kernel : plan.kernels) most = std::max(most, kernel.binary->usage.spill_bytes);
  return most;
}

// Why the plan would run much slower than its scheduler expects, if it would.
std::optional<std::string> flaw_of(const CompiledPlan& plan) {
  if (spill_bytes(plan) > tolerated_spill_bytes) return concat("it spills ", spill_bytes(plan), " bytes");
  for (const CompiledKernel& kernel : plan.kernels) {
    // ptxas says so only in its report.
    if (kernel.binary->log.find("instructions are serialized") != std::string::npos)
      return "its wgmma would not overlap";
  }
  return std::nullopt;
}

class PlanChooser {
 public:
  PlanChooser(Partition& partition, const Target& target, Runtime& runtime, Executor& executor, Flavor flavor,
              std::string_view broken_scheduler)
      : partition_(partition),
        device_(target.device),
        facts_(target.facts),
        runtime_(runtime),
        executor_(executor),
        flavor_(flavor),
        broken_scheduler_(broken_scheduler) {}

  // All steps go through each round together, so that their kernels compile in parallel.
  void run(std::span<Search> searches) {
    while (lower_next_plans(searches)) {
      if (fault_of([&] { compile_trials(searches); })) {
        for (Search& search : searches) {
          if (!search.fault) search.fault = fault_of([&] { compile_trials({&search, 1}); });
        }
      }
      for (Search& search : searches) {
        for (CompiledPlan& plan : std::exchange(search.on_trial, {})) {
          if (!search.fault) judge(std::move(plan), search);
        }
      }
    }
  }

  CompiledStep conclude(FusedStep& fused, Search& search) const {
    CompiledStep step = {.candidates = std::move(search.accepted),
                         .origins = std::move(fused.origins),
                         .bytes_moved = fused.bytes_moved};
    for (const Plan& plan : fused.schedule.plans) step.plans.push_back(plan.description);
    for (const auto& [scheduler, reason] : fused.schedule.refusals)
      step.refusals.emplace_back(scheduler, reason);
    if (step.candidates.empty())
      step.candidates.push_back(std::move(*std::ranges::min_element(search.flawed, {}, spill_bytes)));
    if (step.candidates.size() > 1) {
      step.winner = CompiledStep::untuned;
      step.tuning_key = tuning_key(step);
    }
    return step;
  }

 private:
  bool lower_next_plans(std::span<Search> searches) {
    bool lowered_any = false;
    for (Search& search : searches) {
      const std::vector<Plan>& plans = search.schedule->plans;
      while (!search.fault && search.next < plans.size() &&
             search.accepted.size() + search.on_trial.size() < search.wanted) {
        const Plan& plan = plans[search.next++];
        if (plan.is_last_resort && !search.flawed.empty()) continue;
        search.fault = fault_of([&] {
          CompiledPlan trial = lower(plan);
          if (is_allowed(trial)) search.on_trial.push_back(std::move(trial));
        });
        lowered_any = true;
      }
    }
    return lowered_any;
  }

  CompiledPlan lower(const Plan& plan) {
    CompiledPlan trial = {std::string(plan.scheduler), plan.description};
    for (KernelSource& source : plan.lower(partition_.buffers)) {
      if (plan.scheduler == broken_scheduler_) source.source += "#error broken on purpose\n";
      trial.kernels.push_back({std::move(source)});
    }
    return trial;
  }

  // The target may allow less than the GPU holds, and less than it did when the plans were made.
  bool is_allowed(const CompiledPlan& plan) const {
    return std::ranges::all_of(plan.kernels, [&](const CompiledKernel& kernel) {
      const Grid& grid = kernel.source.grid;
      return (!grid.cooperative || device_.has_cooperative_launch) &&
             grid.cluster_blocks <= device_.max_cluster_blocks;
    });
  }

  void compile_trials(std::span<Search> searches) {
    std::vector<CompiledKernel*> kernels;
    std::vector<CompileRequest> requests;
    for (Search& search : searches) {
      for (CompiledPlan& plan : search.on_trial) {
        for (CompiledKernel& kernel : plan.kernels) {
          if (kernel.source.library) {
            kernel.binary = &no_binary;
            kernel.loaded = &executor_.load(*kernel.source.library);
            continue;
          }
          kernels.push_back(&kernel);
          requests.push_back(
              {kernel.source.name, kernel.source.source, executor_.device().architecture, flavor_});
        }
      }
    }
    const std::vector<const Binary*> binaries = runtime_.compile(requests);
    for (std::size_t i = 0; i < kernels.size(); ++i) {
      kernels[i]->binary = binaries[i];
      kernels[i]->source.grid.dependent &= can_start_early(binaries[i]->ptx);
      kernels[i]->loaded = &executor_.load(*binaries[i]);
    }
  }

  void judge(CompiledPlan plan, Search& search) const {
    const auto fits = [&](const CompiledKernel& kernel) {
      const LaunchShape shape = shape_of(kernel);
      return block_count(shape) == 0 || kernel.loaded->fits(shape);
    };
    const auto step_down = [&](const std::string& reason) {
      runtime_.log(concat("stepping down from ", plan.scheduler, " (", plan.description, "): ", reason));
    };
    if (!std::ranges::all_of(plan.kernels, fits)) return step_down("the device cannot hold it");
    const std::optional<std::string> flaw = search.is_forced ? std::nullopt : flaw_of(plan);
    if (flaw) step_down(*flaw);
    (flaw ? search.flawed : search.accepted).push_back(std::move(plan));
  }

  LaunchShape shape_of(const CompiledKernel& kernel) const {
    return launch_shape(kernel.source.grid, [&](const Expr& e) { return facts_.hint(e); });
  }

  // Equal for steps that must have the same winner, such as those of a model's repeated layers.
  std::string tuning_key(const CompiledStep& step) const {
    const Device& device = executor_.device();
    std::string key =
        concat("winner ", device.multiprocessors, " ", device.l2_bytes, " ", facts_.hint(step.bytes_moved));
    for (const CompiledPlan& plan : step.candidates) {
      key += "\n" + plan.description;
      for (const CompiledKernel& kernel : plan.kernels) {
        key += concat(" ", digest(kernel.binary->ptx), " ", join(shape_of(kernel).blocks, "x"));
      }
    }
    return key;
  }

  Partition& partition_;
  const Device& device_;
  Facts& facts_;
  Runtime& runtime_;
  Executor& executor_;
  Flavor flavor_;
  std::string_view broken_scheduler_;
};

// Throws the first fault, in the name of all the steps that have one or are left without a plan.
void require_plans(const Partition& partition, std::span<Search> searches) {
  std::optional<CompilerFault> first;
  auto search = searches.begin();
  for (const auto& step : partition.steps) {
    const auto* fused = std::get_if<FusedStep>(&step);
    if (fused == nullptr) continue;
    const Search& own = *search++;
    if (!own.fault && !(own.accepted.empty() && own.flawed.empty())) continue;
    const std::string plans =
        join(fused->schedule.plans, "; ", [](const Plan& plan) { return plan.description; });
    if (!first)
      first = own.fault.value_or(CompilerFault("the device can hold none of these plans: " + plans));
    first->origins.insert(first->origins.end(), fused->origins.begin(), fused->origins.end());
  }
  if (first) throw CompilerFault(*first);
}

Search begin_search(const Schedule& schedule, const ProgramOptions& options, const Executor& executor) {
  if (options.plan && *options.plan >= 0 && *options.plan < std::ssize(schedule.plans)) {
    return {.schedule = &schedule, .next = static_cast<std::size_t>(*options.plan), .is_forced = true};
  }
  return {.schedule = &schedule, .wanted = options.autotune && !executor.is_emulator() ? tuned_plans : 1};
}

void note_residency(const CompiledStep& step, Variant& variant) {
  for (const CompiledPlan& plan : step.candidates) {
    for (const CompiledKernel& kernel : plan.kernels) {
      variant.is_cooperative |= kernel.source.grid.cooperative;
      variant.cluster_blocks = std::max(variant.cluster_blocks, kernel.source.grid.cluster_blocks);
    }
  }
}

}  // namespace

Variant compile_variant(Partition partition, const Target& target, Runtime& runtime, Executor& executor,
                        Flavor flavor, const ProgramOptions& options) {
  std::vector<Search> searches;
  for (const auto& step : partition.steps) {
    if (const auto* fused = std::get_if<FusedStep>(&step))
      searches.push_back(begin_search(fused->schedule, options, executor));
  }
  const std::size_t first_workspace = partition.buffers.size();
  PlanChooser chooser(partition, target, runtime, executor, flavor, options.broken_scheduler);
  chooser.run(searches);
  require_plans(partition, searches);

  Variant variant = {.executor = executor,
                     .guards = {target.facts.guards().begin(), target.facts.guards().end()},
                     .buffers = std::move(partition.buffers),
                     .outputs = std::move(partition.outputs),
                     .first_workspace = first_workspace};
  auto search = searches.begin();
  for (auto& step : partition.steps) {
    if (auto* fused = std::get_if<FusedStep>(&step)) {
      variant.steps.emplace_back(chooser.conclude(*fused, *search++));
      note_residency(std::get<CompiledStep>(variant.steps.back()), variant);
    } else {
      variant.steps.emplace_back(std::move(std::get<ExternalStep>(step)));
    }
  }
  variant.dead_after = find_deaths(variant);
  return variant;
}

}  // namespace warpweld
