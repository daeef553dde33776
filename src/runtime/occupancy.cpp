#include "runtime/occupancy.h"

#include <algorithm>
#include <utility>

namespace warpweld {
namespace {

constexpr std::array<std::uint32_t, 3> most_blocks = {0x7fffffff, 0xffff, 0xffff};
constexpr std::array<std::uint32_t, 3> most_threads = {1024, 1024, 64};
constexpr int register_files = 4;    // Of a multiprocessor. Each warp lives in one.
constexpr int register_granule = 8;  // For a thread.
constexpr int shared_granule = 128;  // For a block.

constexpr int round_up(int value, int granule) { return (value + granule - 1) / granule * granule; }

// On one multiprocessor.
int resident_blocks(const Device& device, const LaunchShape& shape, const ResourceUsage& usage) {
  const int threads = round_up(thread_count(shape), warp_size);
  const int shared_bytes = static_cast<int>(shape.shared_bytes) + usage.static_shared_bytes;
  if (threads > device.max_block_threads || shared_bytes > device.shared_bytes_per_block) return 0;

  const int warp_registers = warp_size * round_up(std::max(1, usage.registers), register_granule);
  const int warps = device.registers_per_multiprocessor / register_files / warp_registers * register_files;
  const int reserved_bytes = device.shared_bytes_per_multiprocessor - device.shared_bytes_per_block;
  const int block_bytes = round_up(std::max(1, shared_bytes + reserved_bytes), shared_granule);
  return std::min({device.blocks_per_multiprocessor, device.threads_per_multiprocessor / threads,
                   warps * warp_size / threads, device.shared_bytes_per_multiprocessor / block_bytes});
}

}  // namespace

std::int64_t block_count(const LaunchShape& shape) {
  return std::int64_t{shape.blocks[0]} * shape.blocks[1] * shape.blocks[2];
}

int thread_count(const LaunchShape& shape) {
  return static_cast<int>(shape.threads[0] * shape.threads[1] * shape.threads[2]);
}

bool device_holds(const Device& device, const LaunchShape& shape, const ResourceUsage& usage) {
  if (!std::ranges::equal(shape.blocks, most_blocks, std::less_equal())) return false;
  if (!std::ranges::equal(shape.threads, most_threads, std::less_equal()) || thread_count(shape) == 0)
    return false;
  if (std::cmp_greater(shape.shared_bytes, device.shared_bytes_per_block)) return false;
  if (std::cmp_greater(shape.cluster_blocks, device.max_cluster_blocks)) return false;
  if (shape.cooperative && !device.has_cooperative_launch) return false;
  const std::int64_t room = std::int64_t{resident_blocks(device, shape, usage)} * device.multiprocessors;
  return room >= std::max<std::int64_t>(shape.cluster_blocks, shape.cooperative ? block_count(shape) : 1);
}

}  // namespace warpweld
