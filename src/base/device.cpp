#include "base/device.h"

#include <utility>

#include "base/error.h"
#include "base/text.h"

namespace warpweld {
namespace {

constexpr int kib = 1024;
constexpr int mib = 1024 * kib;
constexpr int reserved_shared_bytes = kib;  // The system takes this much of a multiprocessor for each block.

struct KnownDevice {
  std::string_view name;
  std::string_view architecture;
  int multiprocessors;
  int threads_per_multiprocessor;
  int blocks_per_multiprocessor;
  int shared_bytes_per_multiprocessor;
  int l2_bytes;
  int max_cluster_blocks;
  bool has_bulk_copy;
  bool has_wgmma;
  bool has_dependent_launch;
  bool has_float8_mma;
  bool has_vector_atomics;
};

// clang-format off
constexpr KnownDevice known_devices[] = {
    {"sm_80",  "sm_80",  108, 2048, 32, 164 * kib,  40 * mib,  1, false, false, false, false, false},  // A100
    {"sm_86",  "sm_86",   82, 1536, 16, 100 * kib,   6 * mib,  1, false, false, false, false, false},  // RTX 3090
    {"sm_89",  "sm_89",  128, 1536, 24, 100 * kib,  72 * mib,  1, false, false, false, true,  false},  // RTX 4090
    {"sm_90",  "sm_90a", 132, 2048, 32, 228 * kib,  50 * mib, 16, true,  true,  true,  true,  true},   // H100
    {"sm_100", "sm_100", 148, 2048, 32, 228 * kib, 126 * mib, 16, true,  false, true,  true,  true},   // B200
    {"sm_120", "sm_120", 170, 1536, 24, 100 * kib,  96 * mib,  8, true,  false, true,  true,  true},   // RTX 5090
    {"tiny",   "sm_90a",   4, 2048, 32,  33 * kib,  64 * kib,  4, true,  true,  true,  true,  true},
    {"few",    "sm_90a",   4, 2048, 32, 228 * kib,  64 * kib,  4, true,  true,  true,  true,  true},
};
// clang-format on

// These have the features of a known device, and at least its room for a block.
constexpr std::pair<std::string_view, std::string_view> relatives[] = {
    {"sm_87", "sm_86"}, {"sm_103", "sm_100"}, {"sm_110", "sm_120"}, {"sm_121", "sm_120"}};

}  // namespace

Device device_named(std::string_view name) {
  for (const KnownDevice& known : known_devices) {
    if (name != known.name && name != known.architecture) continue;
    return {.architecture = std::string(known.architecture),
            .multiprocessors = known.multiprocessors,
            .threads_per_multiprocessor = known.threads_per_multiprocessor,
            .blocks_per_multiprocessor = known.blocks_per_multiprocessor,
            .shared_bytes_per_block = known.shared_bytes_per_multiprocessor - reserved_shared_bytes,
            .shared_bytes_per_multiprocessor = known.shared_bytes_per_multiprocessor,
            .l2_bytes = known.l2_bytes,
            .max_cluster_blocks = known.max_cluster_blocks,
            .has_bulk_copy = known.has_bulk_copy,
            .has_wgmma = known.has_wgmma,
            .has_dependent_launch = known.has_dependent_launch,
            .has_float8_mma = known.has_float8_mma,
            .has_vector_atomics = known.has_vector_atomics,
            .band_bytes = known.l2_bytes < mib ? known.l2_bytes : Device{}.band_bytes};
  }
  for (const auto& [relative, known] : relatives) {
    if (name != relative) continue;
    Device device = device_named(known);
    device.architecture = relative;
    return device;
  }
  throw UserError(concat("unknown architecture '", name, "'. The known ones are ",
                         join(known_devices, ", ", [](const KnownDevice& known) { return known.name; }), ", ",
                         join(relatives, ", ", [](const auto& relative) { return relative.first; }), "."));
}

}  // namespace warpweld
