// What a scheduler answers.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/device.h"
#include "base/facts.h"
#include "kernel/signature.h"
#include "schedule/buffer.h"
#include "schedule/matmul/mode.h"

namespace warpweld {

// What kernels are compiled for.
struct Target {
  const Device& device;
  Facts& facts;
  bool force_wide_offsets = false;  // For tests, which cannot afford tensors that need them.
  MatmulMode matmul = MatmulMode::Auto;
  bool is_tuned = false;        // Each step's first few plans will be timed.
  bool is_one_of_many = false;  // The launch is shared with other lengths, so one plan should suit many.
};

// One way to run a segment.
struct Plan {
  std::string_view scheduler;
  std::string description;  // Its parameters; tells it from the segment's other plans.

  // Returns the kernels to launch, in order, and appends the workspaces that they need to `buffers`.
  // The Target that the plan was made for must still exist, and may gain guards.
  std::function<std::vector<KernelSource>(std::vector<Buffer>& buffers)> lower;

  bool is_last_resort = false;  // Slower than another plan that spills, so only for when none of those fits.
  double microseconds = 0;      // By the cost model of matrix products. Other plans have none.
};

struct Refusal {
  std::string reason;
};

using Verdict = std::variant<std::vector<Plan>, Refusal>;

struct Schedule {
  // Best first. Step down if a kernel spills or the device cannot hold its launch: the last always fits.
  std::vector<Plan> plans;
  std::vector<std::pair<std::string_view, std::string>> refusals;  // By the schedulers tried before.
};

}  // namespace warpweld
