// What befalls a cache costs time at most.
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "runtime/disk_cache.h"
#include "runtime/fixtures.h"
#include "runtime/processes.h"

namespace warpweld {
namespace {

namespace fs = std::filesystem;

constexpr uid_t nobody = 65534;

class CacheFaults : public testing::Test {
 protected:
  fs::path only_entry() const { return fs::directory_iterator(settings.cache_directory)->path(); }

  static void limit_files_to(rlim_t bytes) {
    const rlimit limit = {bytes, bytes};
    setrlimit(RLIMIT_FSIZE, &limit);
  }

  TemporaryDirectory directory;
  Settings settings = settings_with_cache(directory.path() + "/caches/warpweld");
  DiskCache cache{settings};
};

TEST_F(CacheFaults, AWriterThatIsKilledLeavesAWholeEntryAndDraftsThatAreCleared) {
  const std::size_t size = 1 << 20;
  cache.store("key", std::string(size, 'a'));
  for (int attempt = 0; attempt < 1000 && cache.usage().entries == 1; ++attempt) {
    const pid_t writer = start_process([&] {
      for (char letter = 'b';; letter ^= 1) cache.store("key", std::string(size, letter));
      return false;
    });
    for (int look = 0; look < 100'000 && cache.usage().entries == 1; ++look) std::this_thread::yield();
    kill(writer, SIGKILL);
    EXPECT_FALSE(succeeded(writer));
    const std::optional<std::string> found = cache.load("key");
    ASSERT_TRUE(found && *found == std::string(size, found->front()));
  }
  ASSERT_EQ(cache.usage().entries, 2) << "no writer was killed in the middle of a write";
  cache.clear();
  EXPECT_TRUE(fs::is_empty(settings.cache_directory));
}

TEST_F(CacheFaults, EightProcessesFillOneSmallCacheAndEvictFromUnderEachOther) {
  settings.cache_bytes = 20'000;
  std::vector<pid_t> children;
  for (int child = 0; child < 8; ++child) {
    children.push_back(start_process([&] {
      DiskCache own(settings);
      for (int round = 0; round < 100; ++round) {
        const char letter = static_cast<char>('A' + (round * 7 + child) % 40);
        const std::string key(1, letter), value(1000, letter);
        if (own.load(key).value_or(value) != value) return false;
        own.store(key, value);
      }
      return true;
    }));
  }
  for (const pid_t child : children) EXPECT_TRUE(succeeded(child));
  EXPECT_GT(cache.usage().entries, 5);
  EXPECT_LE(cache.usage().bytes, settings.cache_bytes + 8 * settings.cache_bytes / 16);
}

TEST_F(CacheFaults, AFullDiskKeepsTheOldEntryAndNoPartOfTheNew) {
  cache.store("key", "old");
  EXPECT_TRUE(succeeded(start_process([&] {
    limit_files_to(1000);  // A write then comes out short, as it does on a full disk.
    cache.store("key", std::string(5000, 'x'));
    return !Runtime(settings).compile(store_request(1)).cubin.empty();
  })));
  EXPECT_EQ(cache.load("key"), "old");
  EXPECT_EQ(cache.usage().entries, 1);
}

TEST_F(CacheFaults, AReadOnlyCacheStillServes) {
  fs::permissions(directory.path(), fs::perms::all);
  EXPECT_TRUE(succeeded(start_process([&] {
    if (geteuid() == 0 && setuid(nobody) != 0) return false;  // Nothing is read-only to root.
    cache.store("old", "value");
    chmod(settings.cache_directory.c_str(), 0500);
    cache.store("new", "value");
    const bool serves = cache.load("old") == "value" && !cache.load("new");
    chmod(settings.cache_directory.c_str(), 0700);
    return serves;
  })));
}

TEST_F(CacheFaults, WhatIsNoFileInAnEntrysPlaceIsAMiss) {
  cache.store("key", "value");
  const fs::path entry = only_entry();
  fs::remove(entry);
  mkfifo(entry.c_str(), 0600);
  EXPECT_EQ(cache.load("key"), std::nullopt);
  fs::remove(entry);
  fs::create_directory(entry);
  cache.store("key", "value");
  EXPECT_EQ(cache.load("key"), std::nullopt);
}

TEST_F(CacheFaults, ItIsPrivateWhateverTheMask) {
  const mode_t mask = umask(0);
  cache.store("key", "value");
  umask(mask);
  EXPECT_EQ(fs::status(settings.cache_directory).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(only_entry()).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(CacheFaults, AnEntryThatAnotherUserCouldHaveWrittenIsAMiss) {
  cache.store("key", "value");
  fs::permissions(only_entry(), fs::perms::group_write, fs::perm_options::add);
  EXPECT_EQ(cache.load("key"), std::nullopt);
  cache.store("key", "value");
  EXPECT_EQ(cache.load("key"), "value");
  if (geteuid() == 0 && chown(only_entry().c_str(), nobody, nobody) == 0) {
    EXPECT_EQ(cache.load("key"), std::nullopt);
  }
}

}  // namespace
}  // namespace warpweld
