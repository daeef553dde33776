// From a tile function to a kernel.
#pragma once

#include <vector>

#include "base/device.h"
#include "base/dump.h"
#include "base/facts.h"
#include "kernel/signature.h"
#include "tile/ir.h"

namespace warpweld::tile {

// The kernel for all calls that satisfy the guards which this leaves in `facts`: it asks there about
// alignment, divisibility and whether offsets fit 32 bits. `is_restrict` says, by BufferId, which arguments
// overlap no other that is written, nor any other if they are written themselves.
//
// The kernel's Pointers and TensorMaps name Global buffers. What the device cannot do is a UserError.
KernelSource lower(const Function& function, const Device& device, Facts& facts,
                   const std::vector<bool>& is_restrict, const Dump& dump = {});

}  // namespace warpweld::tile
