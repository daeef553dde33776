#include "program/program.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <utility>

#include "base/compiler_fault.h"
#include "base/text.h"
#include "graph/passes.h"
#include "program/call_cache.h"
#include "program/execution.h"
#include "program/explain.h"
#include "program/export.h"
#include "program/input_contract.h"
#include "program/plan_choice.h"
#include "runtime/background.h"

namespace warpweld {
namespace {

constexpr std::size_t most_bindings = 128;

// All that selects a binding: the symbols, then each input's phase, then the ordinal.
using CallKey = std::vector<std::int64_t>;

Graph checked(Graph graph) {
  if (const auto flaw = verify(graph)) throw UserError("the graph is malformed: " + *flaw);
  return graph;
}

}  // namespace

struct Program::State {
  State(Runtime& runtime, Graph given, ProgramOptions options, std::span<const std::size_t> also_written,
        Assumptions assumptions)
      : runtime(runtime),
        options(std::move(options)),
        dump(runtime.settings().dump_directory, "graph"),
        graph(optimize(checked(std::move(given)), dump)),
        contract(graph, also_written, std::move(assumptions)),
        specialise(graph.symbol_count > 0 ? this->options.specialise : Specialisation::Always),
        may_cooperate(this->options.cooperative.value_or(true)) {}

  // Zeros for the symbols that are not given, and for the rest of the key.
  CallKey begin_key(Symbols symbols) const {
    const auto count = static_cast<std::size_t>(graph.symbol_count);
    if (!symbols.empty() && symbols.size() != count) {
      throw UserError(
          concat("the program has ", count, " symbols, but was given ", symbols.size(), " values."));
    }
    CallKey key(count + contract.inputs().size() + 1);
    std::ranges::copy(symbols, key.begin());
    return key;
  }

  CallKey key_of(const Invocation& invocation) const {
    contract.check_counts(invocation.inputs, invocation.scalars.size());
    CallKey key = begin_key(invocation.symbols);
    if (invocation.symbols.empty()) contract.read_symbols(invocation.inputs, key);
    std::ranges::transform(invocation.inputs, key.begin() + phase_symbol(graph, 0), phase_of);
    key.back() = invocation.ordinal;
    return key;
  }

  // What is left of a device once other work has its share.
  Device usable_part(Device device) const {
    device.has_cooperative_launch &= may_cooperate;
    device.max_cluster_blocks = std::min(device.max_cluster_blocks, most_cluster_blocks.load());
    return device;
  }

  // cuBLASLt takes milliseconds to choose its kernels for each new size. With wgmma, ours are about as fast.
  MatmulMode matmul_on(const Device& device) const {
    const bool avoids_stalls = specialise == Specialisation::Background && device.has_wgmma;
    return avoids_stalls && options.matmul == MatmulMode::Auto ? MatmulMode::Generated : options.matmul;
  }

  void forget(const std::function<bool(const Variant&)>& is_unfit) {
    cache.forget(is_unfit);
    stopgaps.forget(is_unfit);
  }

  void give_up_cooperation() {
    may_cooperate = false;
    forget([](const Variant& variant) { return variant.is_cooperative; });
  }

  void give_up_clusters_of(int blocks) {
    most_cluster_blocks = std::min(most_cluster_blocks.load(), blocks / 2);
    forget([&](const Variant& variant) { return variant.cluster_blocks >= blocks; });
  }

  // Cuts the graph into steps as for a call with these `hints` on that `device`, and chooses their plans for
  // the call with this `key` on the device's usable part.
  std::shared_ptr<const Binding> compile(const CallKey& key, const std::vector<OwnedLayout>& inputs,
                                         const CallKey& hints, const Device& device, MatmulMode matmul,
                                         Executor& executor, Flavor flavor, bool is_general) const {
    std::shared_ptr<const Binding> binding;
    std::optional<CompilerFault> fault = fault_of([&] {
      Facts facts(hints, is_general);
      ProgramOptions chosen = options;
      chosen.autotune &= !is_general;  // No one size could choose for all.
      Device planned = device;
      const Target target = {planned, facts, options.force_wide_offsets, matmul, chosen.autotune};
      Partition steps = partition(graph, target, dump);
      facts.move_to(key);
      planned = usable_part(device);
      const auto variant = std::make_shared<Variant>(
          compile_variant(std::move(steps), target, runtime, executor, flavor, chosen));
      variant->device = device;
      variant->hints = hints;
      variant->is_general = is_general;
      binding = bind_variant(variant, key, inputs);
      if (!binding) throw InternalError("a variant does not suit the call that it was compiled for");
    });
    if (!fault) return binding;
    const auto phases = key.begin() + phase_symbol(graph, 0);
    fault->symbols = {key.begin(), phases};
    fault->phases = {phases, key.end() - 1};
    fault->architecture = device.architecture;
    throw CompilerFault(*fault);
  }

  // For a call that is not made. The emulator tells what fits from the device's description, and runs
  // nothing.
  std::shared_ptr<const Binding> rehearse(Symbols symbols, std::span<const std::int64_t> phases,
                                          const Device& device, MatmulMode matmul) const {
    if (std::ssize(symbols) != graph.symbol_count ||
        (!phases.empty() && phases.size() != contract.inputs().size())) {
      throw UserError(concat("the program needs the values of its ", graph.symbol_count,
                             " symbols, and a phase for each input or none."));
    }
    CallKey key = begin_key(symbols);
    std::ranges::copy(phases, key.begin() + phase_symbol(graph, 0));
    return compile(key, contract.expected_layouts(key), key, usable_part(device), matmul,
                   runtime.emulator(device), options.debug ? Flavor::Debug : Flavor::Release,
                   specialise == Specialisation::Never);
  }

  std::shared_ptr<const Binding> find_or_compile(CallCache& kept, const CallKey& key,
                                                 const std::vector<OwnedLayout>& inputs, Executor& executor,
                                                 bool is_general) const {
    if (const auto binding = kept.bind(executor, key, inputs)) return kept.remember(key, binding);
    if (kept.variant_count() > 0)
      runtime.log(concat("no variant suits the symbols, phases and GPU [", join(key, ", "), "]"));
    const Device device = usable_part(options.device.value_or(executor.device()));
    return kept.remember(key, compile(key, inputs, key, device, matmul_on(device), executor,
                                      executor.flavor(options.debug), is_general));
  }

  std::shared_ptr<const Binding> bind_general(CallCache& kept, const CallKey& key,
                                              const std::vector<OwnedLayout>& inputs,
                                              Executor& executor) const {
    CallKey largest = key;
    for (std::size_t i = 0; i < options.largest_symbols.size(); ++i) {
      if (options.largest_symbols[i] > 0) largest.at(i) = std::max(key.at(i), options.largest_symbols[i]);
    }
    // Each symbol has its own bound, so together they need not make a call that is possible.
    if (kept.variant_count() == 0 && largest != key) {
      const auto give_up = [&](const std::exception& error) {
        runtime.log(concat("no variant is made for the largest sizes: ", error.what()));
      };
      try {
        const auto fault = fault_of(
            [&] { find_or_compile(kept, largest, contract.expected_layouts(largest), executor, true); });
        if (fault) give_up(*fault);
      } catch (const UserError& error) {
        give_up(error);
      }
    }
    return find_or_compile(kept, key, inputs, executor, true);
  }

  // Another thread may still be compiling what it planned before cooperation was given up.
  std::shared_ptr<const Binding> bind(const CallKey& key, const std::vector<OwnedLayout>& inputs,
                                      int ordinal) {
    while (true) {
      auto binding = bind_any(key, inputs, ordinal);
      if (may_cooperate || !binding->variant->is_cooperative) return binding;
      give_up_cooperation();
    }
  }

  std::shared_ptr<const Binding> bind_any(const CallKey& key, const std::vector<OwnedLayout>& inputs,
                                          int ordinal) {
    Executor& executor = runtime.executor(ordinal, options.device);
    if (specialise == Specialisation::Always) return find_or_compile(cache, key, inputs, executor, false);
    if (specialise == Specialisation::Never) return bind_general(cache, key, inputs, executor);

    if (const auto binding = cache.bind(executor, key, inputs)) return cache.remember(key, binding);
    if (auto binding = stopgaps.recall(key)) return binding;
    auto binding = bind_general(stopgaps, key, inputs, executor);
    background::submit(this, [this, key, inputs, &executor] {
      if (const auto fault = fault_of([&] { find_or_compile(cache, key, inputs, executor, false); }))
        runtime.log(concat("a general variant stays in use, since ", fault->what()));
    });
    return binding;
  }

  // With symbols, a variant depends on the call that it was planned for. So then only its kernels are kept.
  void anticipate(const CallKey& key, int ordinal) {
    Executor& executor = runtime.executor(ordinal, options.device);
    const std::vector<OwnedLayout> inputs = contract.expected_layouts(key);
    CallCache unkept(most_bindings);
    if (specialise == Specialisation::Always) {
      find_or_compile(graph.symbol_count == 0 ? cache : unkept, key, inputs, executor, false);
    } else {
      bind_general(unkept, key, inputs, executor);
    }
  }

  // The substitute serves this call alone. Later ones are planned afresh, and may fuse otherwise.
  std::shared_ptr<const Binding> step_down(const Binding& refused, const LaunchRefused& refusal) {
    runtime.log(concat("stepping down, since ", refusal.what()));
    if (refusal.shape.cooperative) {
      give_up_cooperation();
    } else {
      give_up_clusters_of(static_cast<int>(refusal.shape.cluster_blocks));
    }
    const auto give_up_call = [&](std::string_view cause) {
      return SystemError(concat(refusal.what(), " The call has run in part, and cannot go on: ", cause));
    };
    if (refusal.follows_an_effect)
      throw give_up_call("the step has written results. Later calls avoid this launch.");
    const Variant& first = *refused.variant;
    try {
      return compile(refused.symbols, refused.inputs, first.hints, first.device, matmul_on(first.device),
                     first.executor, first.executor.flavor(options.debug), first.is_general);
    } catch (const CompilerFault& fault) {  // The caller would take this to mean that nothing has run.
      throw give_up_call(fault.what());
    }
  }

  Runtime& runtime;
  const ProgramOptions options;
  const Dump dump;
  const Graph graph;
  const InputContract contract;
  const Specialisation specialise;
  CallCache cache{most_bindings};
  CallCache stopgaps{most_bindings};  // General variants, for the calls whose own are being compiled.

  // These only ever fall.
  std::atomic<bool> may_cooperate;
  std::atomic<int> most_cluster_blocks = std::numeric_limits<int>::max();
};

Program::Program(Runtime& runtime, Graph graph, ProgramOptions options,
                 std::span<const std::size_t> also_written, Assumptions assumptions)
    : state_(std::make_unique<State>(runtime, std::move(graph), std::move(options), also_written,
                                     std::move(assumptions))) {}

Program::~Program() { background::cancel(state_.get()); }

std::size_t Program::output_count() const { return state_->graph.outputs.size(); }

bool Program::is_written(std::size_t input) const { return state_->contract.is_written(input); }

std::size_t Program::variant_count() const { return state_->cache.variant_count(); }

void Program::run(Host& host, const Invocation& invocation, std::span<Handle> outputs) const {
  References inputs(host, invocation.handles.size());
  for (std::size_t i = 0; i < invocation.handles.size(); ++i) inputs[i].handle = invocation.handles[i];
  if (invocation.handles.size() != invocation.inputs.size() || outputs.size() != output_count()) {
    throw UserError(
        concat("a call needs a handle for each input, and room for ", output_count(), " outputs."));
  }

  const CallKey key = state_->key_of(invocation);
  std::shared_ptr<const Binding> binding = state_->cache.recall(key);
  if ((!binding || binding->variant->is_cooperative) && !state_->options.cooperative && host.has_peers()) {
    state_->give_up_cooperation();
    binding = nullptr;
  }
  std::vector<OwnedLayout> fresh_layouts;
  if (!binding) {
    state_->contract.check_assumptions(key);
    fresh_layouts = state_->contract.expected_layouts(key);
  }
  check_layouts(invocation.inputs, binding ? binding->inputs : fresh_layouts);
  state_->contract.check_overlap(invocation.inputs);
  if (!binding) host.wait_for([&] { binding = state_->bind(key, fresh_layouts, invocation.ordinal); });

  host.begin();
  execute(*binding, invocation, inputs, host, state_->runtime, outputs,
          [&](const Binding& refused, const LaunchRefused& refusal) {
            std::shared_ptr<const Binding> substitute;
            host.wait_for([&] { substitute = state_->step_down(refused, refusal); });
            return substitute;
          });
}

void Program::anticipate(std::span<const std::int64_t> symbols, int ordinal, bool has_peers) const {
  if (!state_->runtime.settings().dump_directory.empty()) return;  // It would dump each stage twice.
  if (has_peers && !state_->options.cooperative) state_->give_up_cooperation();
  CallKey key = state_->begin_key(symbols);
  key.back() = ordinal;
  background::start(state_.get(), [state = state_.get(), key, ordinal] { state->anticipate(key, ordinal); });
}

ProgramReport Program::explain(std::span<const std::int64_t> symbols, std::span<const std::int64_t> phases,
                               const Device& device, bool has_peers) const {
  Device usable = device;
  usable.has_cooperative_launch &= state_->options.cooperative.value_or(!has_peers);
  return explain_binding(*state_->rehearse(symbols, phases, usable, state_->matmul_on(usable)));
}

ExportedProgram Program::export_source(std::span<const std::int64_t> symbols, const Device& device) const {
  // GPUs of one architecture differ in how many multiprocessors they have, and in how those are grouped.
  Device smallest = device;
  smallest.has_cooperative_launch = false;
  smallest.max_cluster_blocks = std::min(device.max_cluster_blocks, portable_cluster_blocks);
  return export_binding(*state_->rehearse(symbols, {}, smallest, MatmulMode::Generated), state_->contract);
}

}  // namespace warpweld
