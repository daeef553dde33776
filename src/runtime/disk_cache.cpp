// An entry is one file, named by the digest of its key: a checksum, then the key and the value. The whole key
// is compared on loading, so two keys with one digest only displace each other.
#include "runtime/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <vector>

#include "base/text.h"
#include "runtime/fields.h"
#include "runtime/hash.h"

namespace warpweld {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view suffix = ".warpweld";
constexpr std::string_view draft_suffix = ".XXXXXX";  // After `suffix`, until the entry is complete.

struct Entry {
  fs::path path;
  std::int64_t bytes;
  fs::file_time_type last_used;
};

// Drafts count, so that those of a process that was killed are removed in time.
bool is_entry_name(std::string_view name) {
  if (name.find_first_not_of("0123456789abcdef") != digest_length) return false;
  name.remove_prefix(digest_length);
  return name == suffix ||
         (name.starts_with(concat(suffix, ".")) && name.size() == suffix.size() + draft_suffix.size());
}

std::vector<Entry> list_entries(const std::string& directory) {
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator file(directory, error), end; !error && file != end; file.increment(error)) {
    if (!is_entry_name(file->path().filename().native())) continue;
    std::error_code gone;
    const auto bytes = static_cast<std::int64_t>(file->file_size(gone));
    if (!gone) entries.push_back({file->path(), bytes, file->last_write_time(gone)});
  }
  return entries;
}

// An entry is code that will run, so one that another user could have written is not read.
bool is_private(const struct stat& file) {
  return file.st_uid == geteuid() && (file.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

std::error_code make_private_directory(const fs::path& directory) {
  if (mkdir(directory.c_str(), 0700) == 0 || errno == EEXIST) return {};
  if (errno != ENOENT || !directory.has_parent_path()) return {errno, std::generic_category()};
  if (const std::error_code error = make_private_directory(directory.parent_path())) return error;
  if (mkdir(directory.c_str(), 0700) == 0 || errno == EEXIST) return {};
  return {errno, std::generic_category()};
}

std::optional<std::string> read_file(const std::string& path, std::int64_t most_bytes) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return std::nullopt;
  std::string contents;
  struct stat status{};
  if (fstat(file, &status) == 0 && S_ISREG(status.st_mode) && is_private(status) &&
      status.st_size <= most_bytes) {
    contents.resize(static_cast<std::size_t>(status.st_size));
    contents.resize(
        static_cast<std::size_t>(std::max<ssize_t>(0, read(file, contents.data(), contents.size()))));
    futimens(file, nullptr);  // Eviction goes by this time, since many file systems keep no time of access.
  }
  close(file);
  return contents;
}

// Others see the old file or all of the new one. Nothing is flushed: the checksum catches what a crash tears.
std::error_code publish(const std::string& path, std::string_view contents) {
  std::string draft = concat(path, draft_suffix);
  const int file = mkostemp(draft.data(), O_CLOEXEC);  // For its owner alone.
  if (file < 0) return {errno, std::generic_category()};
  errno = ENOSPC;  // A short write sets none.
  const bool written = write(file, contents.data(), contents.size()) == std::ssize(contents);
  if (close(file) == 0 && written && std::rename(draft.c_str(), path.c_str()) == 0) return {};
  const std::error_code error(errno, std::generic_category());
  unlink(draft.c_str());
  return error;
}

// An entry's key and value, unless it is damaged.
std::optional<std::vector<std::string_view>> fields_of(std::string_view entry) {
  const std::string_view body = entry.substr(std::min(digest_length, entry.size()));
  return entry.starts_with(digest(body)) ? unpack_fields(body, 2) : std::nullopt;
}

}  // namespace

DiskCache::DiskCache(const Settings& settings)
    : directory_(settings.cache_directory), limit_bytes_(settings.cache_bytes), log_(settings.log) {}

std::string DiskCache::path_of(std::string_view key) const {
  return concat(directory_, "/", digest(key), suffix);
}

std::optional<std::string> DiskCache::load(std::string_view key) const {
  if (directory_.empty()) return std::nullopt;
  const std::string path = path_of(key);
  const std::optional<std::string> contents = read_file(path, limit_bytes_);
  if (!contents) return std::nullopt;

  const auto fields = fields_of(*contents);
  if (!fields) {
    if (log_) log_(concat("ignoring the cache entry ", path, ", which is damaged or not private"));
    return std::nullopt;
  }
  if (fields->front() != key) return std::nullopt;
  note_use(path);
  return std::string(fields->back());
}

void DiskCache::store(std::string_view key, std::string_view value) {
  if (directory_.empty()) return;
  const std::string body = pack_fields({key, value});
  std::error_code error = make_private_directory(directory_);
  if (!error) error = publish(path_of(key), digest(body) + body);
  if (error) {
    if (log_) log_(concat("cannot write to the cache in ", directory_, ": ", error.message()));
    return;
  }
  note_use(path_of(key));
  if ((bytes_until_eviction_ -= std::ssize(body)) < 0) evict();
}

void DiskCache::note_use(std::string path) const {
  const std::lock_guard lock(mutex_);
  used_paths_.insert(std::move(path));
}

std::string DiskCache::pack_used() const {
  std::unique_lock lock(mutex_);
  const std::set<std::string> paths = used_paths_;
  lock.unlock();
  std::string packed;
  for (const std::string& path : paths) {
    if (const auto entry = read_file(path, limit_bytes_)) packed += pack_fields({*entry});
  }
  return packed;
}

void DiskCache::adopt(std::string_view packed) {
  const auto entries = unpack_fields(packed);
  if (!entries) return;
  for (const std::string_view entry : *entries) {
    if (const auto fields = fields_of(entry)) store(fields->front(), fields->back());
  }
}

// Listing the directory is slow, so a process does it at its first store and then once in a while.
void DiskCache::evict() {
  bytes_until_eviction_ = limit_bytes_ / 16;
  std::vector<Entry> entries = list_entries(directory_);
  std::ranges::sort(entries, std::greater(), &Entry::last_used);
  std::int64_t bytes = 0;
  for (const Entry& entry : entries) {
    bytes += entry.bytes;
    if (bytes > limit_bytes_) unlink(entry.path.c_str());
  }
}

DiskCache::Usage DiskCache::usage() const {
  Usage usage;
  for (const Entry& entry : list_entries(directory_)) {
    ++usage.entries;
    usage.bytes += entry.bytes;
  }
  return usage;
}

void DiskCache::clear() {
  for (const Entry& entry : list_entries(directory_)) unlink(entry.path.c_str());
}

}  // namespace warpweld
