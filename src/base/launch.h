// One launch of a kernel, as the GPU and the emulator both see it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace warpweld {

struct LaunchShape {
  std::array<std::uint32_t, 3> blocks = {1, 1, 1};
  std::array<std::uint32_t, 3> threads = {1, 1, 1};
  std::uint32_t shared_bytes = 0;    // Dynamic shared memory.
  std::uint32_t cluster_blocks = 1;  // Along x.
  bool cooperative = false;          // All blocks are resident together.
  bool dependent = false;            // May start early; the kernel waits for its predecessor itself.
};

// The bytes that one argument spans, from its lowest element to its highest.
struct MemoryRange {
  std::string_view name;
  std::byte* begin = nullptr;
  std::size_t bytes = 0;
  bool written = false;
  // It is only read, and none of its elements is written, even if others between them are.
  bool is_apart = false;
  bool is_settled = false;  // No launch that may still run writes it.
};

}  // namespace warpweld
