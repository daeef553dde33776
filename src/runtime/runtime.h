// All that kernels need once they are text: NVRTC, the caches, the GPUs and the emulator.
//
// A process needs one Runtime, which must outlive the programs that use it. It is thread-safe, and opens
// NVRTC and the driver only when they are first needed.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/device.h"
#include "runtime/binary.h"
#include "runtime/counters.h"
#include "runtime/executor.h"
#include "runtime/settings.h"

namespace warpweld {

class DiskCache;
class Driver;

// Which of NVIDIA's libraries was opened. The version is the CUDA release, as in "13.0".
struct LibraryInfo {
  std::string path;
  std::string version;
};

class Runtime {
 public:
  explicit Runtime(Settings settings = settings_from_environment());
  ~Runtime();

  const Settings& settings() const;
  Counters& counters();
  DiskCache& disk_cache();

  // Passes the message to the settings' handler, if there is one.
  void log(const std::string& message) const;

  // Compiles in parallel those that no cache holds. The results are valid as long as the Runtime.
  std::vector<const Binary*> compile(std::span<const CompileRequest> requests);
  const Binary& compile(const CompileRequest& request);

  // From now on, a request with this `fingerprint` (see nvrtc.h) gets this binary, and needs no NVRTC.
  void adopt(const std::string& fingerprint, Binary binary);
  std::map<std::string, const Binary*> binaries();  // All that were asked for, by their fingerprints.

  Executor& emulator(const Device& device);

  // The GPU of that ordinal, or for `cpu_ordinal` an emulator: of an H100, unless another device is given.
  Executor& executor(int ordinal, const std::optional<Device>& emulated = {});

  // These throw a SystemError that names the remedy if a library is missing or too old.
  Executor& gpu(int ordinal);
  int gpu_count();
  const Driver& driver();
  LibraryInfo driver_info();
  LibraryInfo nvrtc_info();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace warpweld
