// Writes a pass's inline arithmetic as the Rules of device/attention/problem.cuh, and each Cache of
// cache.cuh.
#pragma once

#include <optional>
#include <vector>

#include "kernel/builder.h"
#include "schedule/attention/work.h"

namespace warpweld::attention {

struct EmittedRules {
  Value rules;
  std::optional<Value> faulted;  // A variable that they set when an index is out of range.
  std::vector<Value> caches;
};

EmittedRules emit_rules(KernelBuilder& b, const Work& work, const Target& target,
                        const std::vector<Buffer>& buffers);

}  // namespace warpweld::attention
