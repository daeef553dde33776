// Values by key, in files that one user's processes share. A cache that is damaged, full or unwritable
// behaves as an empty one: nothing here throws.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "runtime/settings.h"

namespace warpweld {

class DiskCache {
 public:
  explicit DiskCache(const Settings& settings);

  std::optional<std::string> load(std::string_view key) const;
  void store(std::string_view key, std::string_view value);

  // The entries that this object has loaded or stored, and a way into another cache for them.
  std::string pack_used() const;
  void adopt(std::string_view packed);

  struct Usage {
    std::int64_t entries = 0;
    std::int64_t bytes = 0;
  };
  Usage usage() const;

  // Removes the entries, and no other file that the directory may hold.
  void clear();

 private:
  std::string path_of(std::string_view key) const;
  void note_use(std::string path) const;
  void evict();

  std::string directory_;
  std::int64_t limit_bytes_;
  MessageHandler log_;
  std::atomic<std::int64_t> bytes_until_eviction_ = 0;

  mutable std::mutex mutex_;  // Guards what follows.
  mutable std::set<std::string> used_paths_;
};

}  // namespace warpweld
