// Puts a call's temporaries into a few blocks, so that it asks its host for memory a few times.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace warpweld {

// A buffer is held from before its first step until after its last.
struct Lifetime {
  static constexpr int before_the_call = -1;

  std::size_t bytes = 0;
  int first = before_the_call;
  int last = before_the_call;  // Past all steps, if it outlives the call.
  bool is_temporary = false;   // Only kernels see it, so it needs no tensor of the host's.
};

struct Block {
  struct Tenant {
    std::size_t buffer, offset;
  };
  std::size_t bytes = 0;
  int last = 0;  // The step after which none of its tenants lives.
  std::vector<Tenant> tenants;
};

// PyTorch's allocator rounds sizes to this, and it suits every kernel.
inline constexpr std::size_t block_alignment = 512;

// The call's peak is no higher than if each buffer were allocated by itself, whichever of the older buffers
// are really freed when they are released. No block is held during an *opaque* step, whose needs are unknown.
std::vector<Block> plan_blocks(std::span<const Lifetime> buffers, const std::vector<bool>& is_opaque);

}  // namespace warpweld
