// From a partition to a variant: each step takes the best of its plans that compile well and fit the device.
#pragma once

#include "fusion/partition.h"
#include "program/options.h"
#include "program/variant.h"
#include "runtime/runtime.h"

namespace warpweld {

// Loads the kernels into `executor`. `target` is what `partition` was made with.
Variant compile_variant(Partition partition, const Target& target, Runtime& runtime, Executor& executor,
                        Flavor flavor, const ProgramOptions& options);

}  // namespace warpweld
