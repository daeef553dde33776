// A graph's kernels for one class of calls: those whose symbols satisfy the guards.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "fusion/partition.h"
#include "program/layout.h"
#include "runtime/executor.h"

namespace warpweld {

struct CompiledKernel {
  KernelSource source;
  const Binary* binary = nullptr;
  const LoadedKernel* loaded = nullptr;
};

struct CompiledPlan {
  std::string scheduler;
  std::string description;
  std::vector<CompiledKernel> kernels;
};

struct CompiledStep {
  std::vector<CompiledPlan> candidates;  // One, unless autotuning is to choose among them.

  // The candidate to run, or `untuned`. Calls set it through std::atomic_ref.
  static constexpr int untuned = -1;
  mutable int winner = 0;
  std::string tuning_key;  // Under which the disk cache holds the winner.

  // For reports.
  std::vector<std::string> plans;
  std::vector<std::pair<std::string, std::string>> refusals;
  std::vector<int> origins;
  Expr bytes_moved;
};

struct Variant {
  Executor& executor;
  std::vector<Expr> guards;
  std::vector<Buffer> buffers;  // With the plans' workspaces.
  std::vector<std::variant<CompiledStep, ExternalStep>> steps;
  std::vector<Placement> outputs;

  // The buffers that nothing needs once so many steps have run, from none to all of them.
  std::vector<std::vector<BufferId>> dead_after;

  // With these, the graph is cut into the same steps and buffers again.
  Device device = {};
  std::vector<std::int64_t> hints = {};
  bool is_general = false;          // See Facts.
  std::size_t first_workspace = 0;  // Among the buffers.

  // The most that any launch needs to be resident at once.
  bool is_cooperative = false;
  int cluster_blocks = 1;

  // Only a tile program has these. They are by position.
  std::vector<std::string> input_names = {};  // For the emulator's reports.
  std::vector<bool> is_restrict = {};

  bool admits(Symbols symbols) const;
};

std::vector<std::vector<BufferId>> find_deaths(const Variant& variant);  // For its `dead_after`.

LaunchShape launch_shape(const Grid& grid, const std::function<std::int64_t(const Expr&)>& value_of);

// The buffer that an argument points into, if any.
struct BufferUse {
  BufferId buffer;
  bool written;
};
std::optional<BufferUse> buffer_use(const Argument& argument);

}  // namespace warpweld
