#include "program/tile_program.h"

#include <atomic>
#include <sstream>

#include "base/error.h"
#include "base/text.h"
#include "program/call_cache.h"
#include "program/launcher.h"
#include "program/stack_arena.h"
#include "runtime/occupancy.h"
#include "runtime/overlap.h"
#include "tile/emit/origins.h"
#include "tile/lower.h"
#include "tile/walk.h"

namespace warpweld {
namespace {

constexpr std::size_t most_bindings = 256;

using Overlaps = std::pmr::vector<std::size_t>;  // Positions among the contract's pairs.

// All that the checks of a call and its choice of a binding depend on.
using CallKey = std::pmr::vector<std::int64_t>;

void find_overlaps(const TileContract& contract, std::span<const TensorView> inputs, Overlaps& overlaps) {
  const std::span<const TensorPair> pairs = contract.pairs();
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    if (may_overlap(inputs[pairs[i].first], inputs[pairs[i].second])) overlaps.push_back(i);
  }
}

void fill_key(const TileContract& contract, const TileCall& call, const Overlaps& overlaps, CallKey& key) {
  key.push_back(call.ordinal);
  for (const TensorView& input : call.inputs) {
    const auto address = reinterpret_cast<std::intptr_t>(input.data);
    key.push_back(input.ordinal);
    key.push_back(static_cast<std::int64_t>(input.layout.dtype));
    key.push_back(address == 0 ? -1 : address % vector_bytes);
    key.push_back(std::ssize(input.layout.sizes));
    for (std::size_t axis = 0; axis < input.layout.sizes.size(); ++axis) {
      key.push_back(input.layout.sizes[axis]);
      key.push_back(input.layout.strides[axis]);
    }
  }
  for (std::size_t i = 0; i < call.scalars.size(); ++i) {
    if (contract.definition().scalars[i].symbol) key.push_back(std::get<std::int64_t>(call.scalars[i]));
  }
  key.insert(key.end(), overlaps.begin(), overlaps.end());
}

Buffer input_buffer(const tile::Buffer& tensor, std::size_t position) {
  Expr last = 0, has_elements = 1;
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    last += (tensor.shape[axis] - 1) * tensor.strides[axis];
    has_elements = min(has_elements, tensor.shape[axis]);
  }
  return {.kind = Buffer::Kind::Input,
          .dtype = tensor.dtype,
          .span = (last + 1) * has_elements,
          .position = static_cast<int>(position)};
}

// NVRTC's errors, without the names of generated files and without the numbered source that follows them.
std::string diagnostics_in(const std::string& report) {
  std::istringstream lines(report);
  std::string errors;
  for (std::string line; std::getline(lines, line) && !line.starts_with("1\t");) {
    if (const std::size_t start = line.find("): "); start != std::string::npos)
      errors += "\n  " + line.substr(start + 3);
  }
  return errors;
}

const std::vector<CompiledKernel>& kernels_of(const Variant& variant) {
  return std::get<CompiledStep>(variant.steps.front()).candidates.front().kernels;
}

const bound::Plan& plan_of(const Binding& binding) {
  return std::get<bound::Fused>(binding.steps.front()).candidates.front();
}

}  // namespace

const Binary& compile_tile_kernel(Runtime& runtime, const tile::Function& function,
                                  const KernelSource& kernel, const Device& device, Flavor flavor) {
  try {
    return runtime.compile(CompileRequest{
        kernel.name, flavor == Flavor::Release ? kernel.source : tile::with_users_lines(kernel.source),
        device.architecture, flavor});
  } catch (const InternalError& error) {
    if (function.prelude.empty() && !tile::contains<tile::statement::Call>(function.body)) throw;
    tile::fail(function.location,
               "the C++ that this kernel calls does not compile:" + diagnostics_in(error.what()));
  }
}

struct TileProgram::State {
  State(Runtime& runtime, TileContract contract, ProgramOptions options)
      : runtime(runtime), contract(std::move(contract)), options(std::move(options)) {}

  std::vector<KernelSource> lower(const Device& device, Facts& facts, std::vector<bool> is_restrict) const {
    std::vector<KernelSource> sources;
    for (const tile::Function& kernel : definition.kernels) {
      is_restrict.resize(kernel.buffers.size());
      const Dump dump(runtime.settings().dump_directory, kernel.name);
      sources.push_back(tile::lower(kernel, device, facts, is_restrict, dump));
    }
    return sources;
  }

  std::shared_ptr<const Variant> compile(const std::vector<std::int64_t>& symbols,
                                         const std::vector<bool>& is_restrict, Executor& executor) const {
    Facts facts(symbols);
    CompiledPlan plan = {.scheduler = "tile"};
    for (KernelSource& source : lower(options.device.value_or(executor.device()), facts, is_restrict)) {
      const Binary& binary = compile_tile_kernel(runtime, definition.kernels[plan.kernels.size()], source,
                                                 executor.device(), executor.flavor(options.debug));
      plan.kernels.push_back({std::move(source), &binary, &executor.load(binary)});
    }
    Variant variant = {.executor = executor,
                       .guards = {facts.guards().begin(), facts.guards().end()},
                       .steps = {CompiledStep{.candidates = {std::move(plan)}}},
                       .is_restrict = is_restrict};
    for (const TileTensor& tensor : definition.tensors) {
      variant.buffers.push_back(input_buffer(tensor.buffer, variant.buffers.size()));
      variant.input_names.push_back(tensor.buffer.name);
    }
    return std::make_shared<const Variant>(std::move(variant));
  }

  // For a variant whose guards hold, and that the device still cannot launch.
  [[noreturn]] void refuse_launch(const Variant& variant, Symbols symbols) const {
    for (std::size_t i = 0; const CompiledKernel& kernel : kernels_of(variant)) {
      const tile::Location& location = definition.kernels[i++].location;
      LaunchShape shape =
          launch_shape(kernel.source.grid, [&](const Expr& e) { return evaluate(e, symbols); });
      if (block_count(shape) == 0 || kernel.loaded->fits(shape)) continue;
      shape.blocks = {1, 1, 1};
      if (kernel.loaded->fits(shape)) {
        tile::fail(location, concat("the grid has ", evaluate(product(kernel.source.grid.blocks), symbols),
                                    " blocks, but a GPU takes fewer than 2^31."));
      }
      tile::fail(location, concat("the GPU cannot hold a block of ", thread_count(shape), " threads with ",
                                  kernel.binary->usage.registers, " registers each and ", shape.shared_bytes,
                                  " bytes of shared memory. Use smaller tiles or fewer threads."));
    }
    throw InternalError("a variant does not suit the call that it was compiled for");
  }

  std::shared_ptr<const Binding> bind(const TileCall& call, const Overlaps& overlaps, TileHost& host) {
    const std::vector<std::int64_t> symbols = contract.check(call.inputs, call.scalars);
    contract.check_promises(overlaps);
    enter(call, host);
    const std::vector<bool> is_restrict = contract.restricted(overlaps);
    const std::vector<OwnedLayout> layouts = contract.layouts(symbols);
    Executor& executor = runtime.executor(call.ordinal, options.device);
    if (auto binding = cache.bind(executor, symbols, layouts, is_restrict)) return binding;
    std::shared_ptr<const Variant> variant;
    host.wait_for([&] { variant = compile(symbols, is_restrict, executor); });
    if (auto binding = bind_variant(variant, symbols, layouts)) return binding;
    refuse_launch(*variant, symbols);
  }

  void enter(const TileCall& call, TileHost& host) const {
    if (host.enter(call.ordinal)) return;
    const tile::Buffer& first = contract.input(0).buffer;
    tile::fail(first.location, concat("argument '", first.name,
                                      "' is on the CPU. Move the arguments to a GPU, or "
                                      "set WARPWELD_DEVICE=emulator to run the kernel in the emulator."));
  }

  // A warning that the host turns into an error is given again.
  void warn_once(const TileCall& call, const Overlaps& overlaps, TileHost& host) {
    for (const std::size_t pair : overlaps) {
      if (has_warned[pair]) continue;
      if (const auto warning = contract.warning(contract.pairs()[pair], call.inputs)) {
        host.warn(*warning);
        has_warned[pair] = true;
      }
    }
  }

  Runtime& runtime;
  const TileContract contract;
  const ProgramOptions options;
  const TileDefinition& definition = contract.definition();
  std::vector<std::atomic<bool>> has_warned = std::vector<std::atomic<bool>>(contract.pairs().size());
  CallCache cache{most_bindings};
};

TileProgram::TileProgram(Runtime& runtime, TileContract contract, ProgramOptions options)
    : state_(std::make_unique<State>(runtime, std::move(contract), std::move(options))) {}

TileProgram::~TileProgram() = default;

const TileContract& TileProgram::contract() const { return state_->contract; }

void TileProgram::run(const TileCall& call, TileHost& host) const {
  const TileContract& contract = state_->contract;
  StackArena<2048> arena;
  Overlaps overlaps(&arena);
  CallKey key(&arena);
  key.reserve(128);
  find_overlaps(contract, call.inputs, overlaps);
  fill_key(contract, call, overlaps, key);

  std::shared_ptr<const Binding> binding = state_->cache.recall(key);
  if (binding) {
    state_->enter(call, host);
  } else {
    binding = state_->cache.remember(key, state_->bind(call, overlaps, host));
  }
  state_->warn_once(call, overlaps, host);

  Executor& executor = binding->variant->executor;
  std::pmr::vector<HostTensor> tensors(binding->inputs.size(), &arena);
  for (std::size_t i = 0; i < call.inputs.size(); ++i)
    tensors[contract.inputs()[i]].data = call.inputs[i].data;
  for (const std::size_t output : contract.outputs()) {
    tensors[output].data = host.allocate_output(binding->inputs[output].view());
    executor.mark_unwritten({tensors[output].data, binding->buffers[output].bytes});
  }

  const bound::Plan& plan = plan_of(*binding);
  state_->runtime.counters().launches += std::ssize(plan.launches);
  if (executor.is_emulator()) {
    host.wait_for([&] { Launcher(*binding, call.scalars, nullptr).launch(plan, tensors); });
  } else {
    Launcher(*binding, call.scalars, host.stream()).launch(plan, tensors);
  }
}

std::vector<KernelSource> TileProgram::sources(const TileCall* call, const Device& device) const {
  const TileContract& contract = state_->contract;
  Facts facts(call != nullptr ? contract.check(call->inputs, call->scalars) : contract.typical_symbols());
  Overlaps overlaps;
  if (call != nullptr) find_overlaps(contract, call->inputs, overlaps);
  contract.check_promises(overlaps);
  return state_->lower(device, facts, contract.restricted(overlaps));
}

}  // namespace warpweld
