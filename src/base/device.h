// What the compiler and the emulator know about a GPU. Features are asked of this record, never of a
// version number.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace warpweld {

inline constexpr int warp_size = 32;
inline constexpr int vector_bytes = 16;            // The widest access of one thread.
inline constexpr int portable_cluster_blocks = 8;  // Every GPU that has clusters holds one of so many.

struct Device {
  std::string architecture;  // As NVRTC spells it: "sm_80", "sm_90a".
  int multiprocessors = 0;
  int max_block_threads = 1024;
  int threads_per_multiprocessor = 0;
  int blocks_per_multiprocessor = 0;
  int registers_per_multiprocessor = 65536;
  int shared_bytes_per_block = 0;  // The most that a kernel can opt in to.
  int shared_bytes_per_multiprocessor = 0;
  std::int64_t l2_bytes = 0;
  int max_cluster_blocks = 1;  // 1 where there are no clusters.
  bool has_bulk_copy = false;  // cp.async.bulk, transaction barriers and elect.sync.
  bool has_wgmma = false;
  bool has_dependent_launch = false;
  bool has_float8_mma = false;
  bool has_vector_atomics = false;     // One instruction adds four floats to global memory.
  bool has_cooperative_launch = true;  // Whether a kernel's blocks may wait for all the others.
  std::int64_t band_bytes = 1 << 30;   // The most that a band of logits should take.

  bool operator==(const Device&) const = default;
};

// A typical GPU of an architecture: "sm_80", "sm_86", "sm_89", "sm_90" (an H100), "sm_100" or "sm_120".
// "tiny" has an H100's features on so few resources that small tensors reach the plans of large ones. "few"
// is like it, but has the shared memory that a GEMM's tiles need. Throws a UserError that lists the known
// names.
Device device_named(std::string_view name);

}  // namespace warpweld
