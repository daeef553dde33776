#include "runtime/settings.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "base/error.h"
#include "base/text.h"

namespace warpweld {
namespace {

constexpr std::int64_t bytes_per_job = std::int64_t{512} << 20;

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// A container's share can be far less than the machine has. Its files say "max" where there is no limit.
std::int64_t usable_cores() {
  cpu_set_t allowed;
  const std::int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                                 ? CPU_COUNT(&allowed)
                                 : sysconf(_SC_NPROCESSORS_ONLN);
  std::int64_t quota = 0, period = 0;
  std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period;
  return quota > 0 && period > 0 ? std::min(cores, (quota + period - 1) / period) : cores;
}

std::int64_t usable_bytes() {
  const std::int64_t installed = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  std::int64_t limit = 0;
  std::ifstream("/sys/fs/cgroup/memory.max") >> limit;
  return limit > 0 ? std::min(installed, limit) : installed;
}

int jobs() {
  const std::string text = environment("WARPWELD_JOBS");
  if (text.empty()) {
    const std::int64_t affordable = usable_bytes() / 2 / bytes_per_job;  // The other half is the program's.
    return static_cast<int>(std::max<std::int64_t>(1, std::min(usable_cores(), affordable)));
  }
  int count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error == std::errc() && *end == '\0' && count > 0) return count;
  throw UserError(concat("WARPWELD_JOBS is '", text, "', but must be a number of threads, 1 or more."));
}

std::string cache_directory() {
  if (const std::string chosen = environment("WARPWELD_CACHE_DIR"); !chosen.empty()) {
    std::error_code ignored;
    return std::filesystem::absolute(chosen, ignored);  // The program may change its directory later.
  }
  if (const std::string caches = environment("XDG_CACHE_HOME"); caches.starts_with('/')) {
    return caches + "/warpweld";
  }
  const std::string home = environment("HOME");
  return home.empty() ? "" : home + "/.cache/warpweld";
}

void print_line(const std::string& message) { std::fputs(("warpweld: " + message + "\n").c_str(), stderr); }

}  // namespace

Settings settings_from_environment() {
  const std::string toolkit = environment("CUDA_HOME"), log = environment("WARPWELD_LOG");
  return {.nvrtc_path = environment("WARPWELD_NVRTC"),
          .toolkit_directory = toolkit.empty() ? "/usr/local/cuda" : toolkit,
          .cache_directory = cache_directory(),
          .jobs = jobs(),
          .unoptimised_emulation = environment("WARPWELD_UNOPTIMISED") == "1",
          .dump_directory = environment("WARPWELD_DUMP"),
          .log = log.empty() || log == "0" ? MessageHandler() : print_line};
}

}  // namespace warpweld
