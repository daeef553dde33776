// One call: goes down a binding's steps, and holds each buffer from its first use to its last.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "program/binding.h"
#include "program/host.h"
#include "program/invocation.h"
#include "program/references.h"
#include "runtime/runtime.h"

namespace warpweld {

// Gives a binding with the same steps and, but for workspaces, the same buffers, that has no such launch.
using StepDown = std::function<std::shared_ptr<const Binding>(const Binding&, const LaunchRefused&)>;

// `inputs` holds the references of `invocation.handles`. Temporaries come from the host for each call, so
// calls on different streams share no memory.
void execute(const Binding& binding, const Invocation& invocation, References& inputs, Host& host,
             Runtime& runtime, std::span<Handle> outputs, const StepDown& step_down);

}  // namespace warpweld
