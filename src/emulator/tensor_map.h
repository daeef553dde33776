// What the emulator keeps in a tensor map, and how a box of the tensor lies in shared memory.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "base/tensor_map.h"
#include "emulator/types.h"

namespace warpweld::emulator {

// Where the byte for a shared address lies under a swizzle of 32, 64 or 128 bytes, or under none (16).
constexpr u32 swizzled(u32 address, u32 swizzle_bytes) {
  return address ^ (address >> 3 & (swizzle_bytes - vector_bytes));
}

struct TensorLayout {
  static constexpr std::size_t max_rank = 5;

  u64 signature;
  u64 address;
  std::array<u64, max_rank> sizes, byte_strides;
  std::array<u16, max_rank> box;
  u8 rank;
  u8 swizzle_bytes;
  Type type;
  bool rounds_to_tf32;
};

// Null unless encode_tensor_map made it.
std::optional<TensorLayout> decode_tensor_map(const TensorMap& map);

// 16 bytes of a box.
struct BoxPiece {
  u32 shared;
  u32 bytes_in_range;  // They come first.
  u64 global;
};

std::vector<BoxPiece> pieces_of_box(const TensorLayout& layout, std::span<const i32> corner, u32 shared);

}  // namespace warpweld::emulator
