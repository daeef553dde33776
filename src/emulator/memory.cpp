#include "emulator/memory.h"

#include <algorithm>
#include <cstring>

#include "base/text.h"

namespace warpweld::emulator {
namespace {

constexpr u32 shared_offset_mask = (1U << rank_shift) - 1;

u64 address_of(const std::byte* byte) { return reinterpret_cast<u64>(byte); }

// The space that a generic address points into.
Space resolve(Space space, u64 address) {
  if (space != Space::Generic) return space;
  if (address >> window_shift == window_of(Space::Shared) >> window_shift) return Space::Cluster;
  for (const Space other : {Space::Local, Space::Constant, Space::Parameter}) {
    if (address >> window_shift == window_of(other) >> window_shift) return other;
  }
  return Space::Global;
}

// A dependent launch may start while the previous one still reads or writes any of its arguments.
void check_previous_launch_is_over(Warp& warp, const MemoryRange& argument) {
  Launch& launch = *warp.launch;
  if (!launch.shape.dependent || argument.is_settled ||
      warp.timeline.follows({warp.timeline.agent().cluster, launch.previous_launch()}, 1))
    return;
  if (!launch.racing_pairs.emplace(warp.instruction_index(), ~0U).second) return;
  launch.races.push_back(concat("data race with the previous launch: '", argument.name,
                                "' is used before griddepcontrol.wait, in ",
                                warp.describe(first_lane(warp.active))));
}

Region global_region(Warp& warp, u64 address, u64 bytes, bool for_writing) {
  Launch& launch = *warp.launch;
  for (const auto& [range, shadowed, is_argument] : launch.allocations) {
    const Region region{address_of(range.begin), range.bytes, range.begin, 0,
                        shadowed ? &launch.shadow : nullptr};
    if (for_writing && !range.written) continue;
    if (!region.holds(address, bytes)) {
      const bool is_edge = address < region.address + range.bytes && region.address < address + bytes;
      if (range.is_apart && is_edge) break;  // It is left to `read_edge`.
      continue;
    }
    if (is_argument) check_previous_launch_is_over(warp, range);
    return region;
  }
  return {};
}

Block* block_of(Warp& warp, u64 address) {
  std::vector<Block>& blocks = warp.block->cluster->blocks;
  const u64 field = address >> rank_shift;
  return field == 0 ? warp.block : field <= blocks.size() ? &blocks[field - 1] : nullptr;
}

Region shared_region(Warp& warp, Space space, u64 address) {
  Block* block = block_of(warp, address);
  if (!block || block->live_warps == 0 || (space == Space::Shared && block != warp.block)) return {};
  const u64 first = (address & ~u64{shared_offset_mask}) + shared_start;
  return {first, warp.launch->shared_bytes, block->shared_memory(), 0, &block->shadow, block};
}

Region read_only(std::vector<std::byte>& memory) { return {0, memory.size(), memory.data()}; }

std::string describe_global(const Launch& launch, u64 address) {
  const auto distance = [&](const Allocation& allocation) {
    const u64 begin = address_of(allocation.range.begin), end = begin + allocation.range.bytes;
    return address < begin ? begin - address : address < end ? 0 : address - end + 1;
  };
  const auto nearest = std::ranges::min_element(launch.allocations, {}, distance);
  if (nearest == launch.allocations.end() || address == 0) return concat("address ", address);
  const MemoryRange& range = nearest->range;
  return concat("byte ", static_cast<i64>(address - address_of(range.begin)), " of '", range.name, "' (",
                range.bytes, " bytes)");
}

std::string describe_address(Warp& warp, Space given, u64 address) {
  const Launch& launch = *warp.launch;
  const Space space = resolve(given, address);
  if (given == Space::Generic) address -= window_of(space);
  const auto inside = [](i64 offset, std::string_view memory, u64 bytes) {
    return concat("byte ", offset, " of ", memory, " (", bytes, " bytes)");
  };
  switch (space) {
    case Space::Global: return describe_global(launch, address);
    case Space::Local: return inside(static_cast<i32>(address), "local memory", launch.kernel.local_bytes);
    case Space::Constant:
      return inside(static_cast<i32>(address), "constant memory", launch.code.constant_memory.size());
    case Space::Parameter:
      return inside(static_cast<i32>(address), "the parameters", launch.parameters.size());
    default: break;
  }
  const Block* block = block_of(warp, address);
  if (!block || block == warp.block) {
    const u64 offset = block ? address & shared_offset_mask : address;
    return inside(static_cast<i32>(offset - shared_start), "shared memory", launch.shared_bytes);
  }
  return inside(static_cast<i32>((address & shared_offset_mask) - shared_start),
                concat("the shared memory of rank ", block->rank), launch.shared_bytes) +
         (block->live_warps == 0 ? ", which has exited" : "");
}

[[noreturn]] void reject_access(Warp& warp, int lane, Space space, u64 address, u64 bytes, bool for_writing) {
  const bool is_read_only = for_writing && find_region(warp, space, address, bytes, false).host;
  warp.fault(lane, concat(is_read_only ? "read-only memory: a " : "out of bounds: a ",
                          for_writing ? "write" : "read", " of ", bytes, " bytes at ",
                          describe_address(warp, space, address)));
}

// A piece that two arguments share is left out of the race checks, since either may be the one that is meant.
void read_edge(Warp& warp, const Stamp& access, Space space, u64 address, std::span<std::byte> target) {
  Launch& launch = *warp.launch;
  std::ranges::fill(target, poison);
  std::span<const std::byte> shadowed_part;
  int arguments = 0;
  for (const auto& [range, shadowed, is_argument] : launch.allocations) {
    const u64 first = std::max(address, address_of(range.begin));
    const u64 end = std::min(address + target.size(), address_of(range.begin) + range.bytes);
    if (first >= end) continue;
    if (is_argument) check_previous_launch_is_over(warp, range);
    const std::span part(range.begin + (first - address_of(range.begin)), end - first);
    std::ranges::copy(part, target.data() + (first - address));
    if (shadowed) shadowed_part = part;
    ++arguments;
  }
  if (arguments == 0) reject_access(warp, access.lane, space, address, target.size(), false);
  if (arguments == 1) launch.shadow.read(warp, access, shadowed_part.data(), shadowed_part.size());
}

}  // namespace

Region find_region(Warp& warp, Space given, u64 address, u64 bytes, bool for_writing) {
  Launch& launch = *warp.launch;
  const Space space = resolve(given, address);
  const u64 window = given == Space::Generic ? window_of(space) : 0;
  Region region;
  switch (space) {
    case Space::Global: return global_region(warp, address, bytes, for_writing);
    case Space::Local:
      region = {0, launch.kernel.local_bytes, warp.local_memory.data(), launch.kernel.local_bytes};
      break;
    case Space::Constant: region = for_writing ? Region{} : read_only(launch.code.constant_memory); break;
    case Space::Parameter: region = for_writing ? Region{} : read_only(launch.parameters); break;
    default: region = shared_region(warp, space, address - window);
  }
  region.address += window;
  return region.holds(address, bytes) ? region : Region{};
}

Region region_of(Warp& warp, int lane, Space space, u64 address, u64 bytes, bool for_writing) {
  const Region region = find_region(warp, space, address, bytes, for_writing);
  if (!region.host) reject_access(warp, lane, space, address, bytes, for_writing);
  return region;
}

void reject_misaligned(Warp& warp, int lane, Space space, u64 address, u64 alignment) {
  warp.fault(lane, concat("misaligned address: ", describe_address(warp, space, address),
                          " is not on a multiple of ", alignment, " bytes"));
}

void read_memory(Warp& warp, const Stamp& access, Space space, u64 address, std::span<std::byte> target) {
  if (target.empty()) return;
  if (const Region region = find_region(warp, space, address, target.size(), false); region.host) {
    const std::byte* source = region.at(address, access.lane);
    if (region.shadow) region.shadow->read(warp, access, source, target.size());
    std::memcpy(target.data(), source, target.size());
  } else if (resolve(space, address) != Space::Global) {
    reject_access(warp, access.lane, space, address, target.size(), false);
  } else if (target.size() <= vector_bytes) {
    read_edge(warp, access, space, address, target);
  } else {
    const std::size_t half = round_up<std::size_t>(target.size() / 2, vector_bytes);
    read_memory(warp, access, space, address, target.first(half));
    read_memory(warp, access, space, address + half, target.subspan(half));
  }
}

void write_memory(Warp& warp, const Stamp& access, Space space, u64 address,
                  std::span<const std::byte> source) {
  if (source.empty()) return;
  const Region region = region_of(warp, access.lane, space, address, source.size(), true);
  std::byte* target = region.at(address, access.lane);
  if (region.shadow) {
    const bool changes = std::memcmp(target, source.data(), source.size()) != 0;
    region.shadow->write(warp, access, target, source.size(), changes);
  }
  std::memcpy(target, source.data(), source.size());
  ++warp.launch->progress;
}

std::string describe_byte(const Warp& warp, const std::byte* byte) {
  for (Block& block : warp.block->cluster->blocks) {
    const u64 offset = address_of(byte) - address_of(block.shared_memory());
    if (offset < warp.launch->shared_bytes)
      return concat("byte ", offset, " of the shared memory of block ", block.index);
  }
  return describe_global(*warp.launch, address_of(byte));
}

}  // namespace warpweld::emulator
