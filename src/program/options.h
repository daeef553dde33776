#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/device.h"
#include "schedule/matmul/mode.h"

namespace warpweld {

// When a call with dynamic sizes gets a variant that is made for their class. Until then it runs a general
// one.
enum class Specialisation : std::uint8_t { Always, Background, Never };

struct ProgramOptions {
  bool debug = false;     // Device assertions and line information.
  bool autotune = false;  // On a GPU, time each step's best few plans and keep the fastest.

  // These four are for tests and tuning.

  // What to plan for and to emulate. By default the GPU of the call, and an H100 in the emulator.
  std::optional<Device> device = {};
  bool force_wide_offsets = false;

  // Each step that has a plan at this index takes it, even if it spills. A launch that the device cannot
  // hold still steps down.
  std::optional<int> plan = {};

  std::string broken_scheduler = {};  // Its kernels do not compile.

  // Whether a kernel may need the whole GPU at once. By default it may, unless the Host `has_peers`.
  std::optional<bool> cooperative = {};
  MatmulMode matmul = MatmulMode::Auto;

  Specialisation specialise = Specialisation::Always;

  // The values that the first general variant is to serve, with 0 for a symbol that has no bound.
  std::vector<std::int64_t> largest_symbols = {};
};

}  // namespace warpweld
