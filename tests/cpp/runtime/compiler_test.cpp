// Settings, NVRTC and the caches.
#include <csignal>
#include <fstream>
#include <thread>

#include "runtime/device_headers.h"
#include "runtime/disk_cache.h"
#include "runtime/fixtures.h"
#include "runtime/processes.h"

namespace warpweld {
namespace {

using testing::HasSubstr;
using testing::Not;

std::string only_file_in(const TemporaryDirectory& directory) {
  return std::filesystem::directory_iterator(directory.path())->path();
}

std::string contents_of(const std::string& path) {
  return concat(std::ifstream(path, std::ios::binary).rdbuf());
}

TEST(Settings, NameTheVariableThatMakesNoSense) {
  for (const char* value : {"0", "-2", "four", "3x", "99999999999999"}) {
    setenv("WARPWELD_JOBS", value, 1);
    EXPECT_THAT(settings_from_environment, throws_with<UserError>("WARPWELD_JOBS", value));
  }
  setenv("WARPWELD_JOBS", "3", 1);
  EXPECT_EQ(settings_from_environment().jobs, 3);
  unsetenv("WARPWELD_JOBS");
  EXPECT_LE(settings_from_environment().jobs, static_cast<int>(std::thread::hardware_concurrency()));
}

TEST(DiskCache, TakesAnyDamageForAMissAndRecovers) {
  const TemporaryDirectory directory;
  DiskCache cache(settings_with_cache(directory.path()));
  const std::string value("binary\0value", 12);
  cache.store("key", value);
  ASSERT_EQ(cache.load("key"), value);
  EXPECT_EQ(cache.load("another key"), std::nullopt);

  const std::string path = only_file_in(directory), intact = contents_of(path);
  for (std::size_t at = 0; at < intact.size(); ++at) {
    std::string flipped = intact;
    flipped[at] ^= 1;
    for (const std::string& damaged : {flipped, intact.substr(0, at), intact + "x"}) {
      std::ofstream(path, std::ios::binary) << damaged;
      EXPECT_EQ(cache.load("key"), std::nullopt) << "at byte " << at;
    }
  }
  cache.store("key", value);
  EXPECT_EQ(cache.load("key"), value);
}

TEST(DiskCache, HandsTheEntriesThatItUsedToAnotherUnlessTheyAreDamaged) {
  const TemporaryDirectory here, there;
  for (const char* key : {"loaded", "unused"}) DiskCache(settings_with_cache(here.path())).store(key, "old");
  DiskCache first(settings_with_cache(here.path())), second(settings_with_cache(there.path()));
  ASSERT_TRUE(first.load("loaded"));
  first.store("stored", "new");
  const std::string packed = first.pack_used();

  std::string damaged = packed;
  damaged[damaged.find("new")] = 'f';
  second.adopt(packed.substr(0, packed.size() - 1));
  EXPECT_EQ(second.usage().entries, 0);
  second.adopt(damaged);
  EXPECT_EQ(second.usage().entries, 1);
  second.adopt(packed);
  EXPECT_EQ(second.load("loaded"), "old");
  EXPECT_EQ(second.load("stored"), "new");
  EXPECT_FALSE(second.load("unused"));
}

TEST(DiskCache, EvictsWhatWasUsedLeastRecently) {
  const TemporaryDirectory directory;
  Settings settings = settings_with_cache(directory.path());
  settings.cache_bytes = 3500;
  DiskCache cache(settings);
  for (const char* key : {"a", "b", "c", "d"}) {
    cache.store(key, std::string(1000, 'x'));
    for (const auto& file : std::filesystem::directory_iterator(directory.path())) {
      last_write_time(file, file.last_write_time() - std::chrono::hours(1));
    }
    EXPECT_TRUE(cache.load("a"));
  }
  EXPECT_EQ(cache.usage().entries, 3);
  EXPECT_FALSE(cache.load("b"));
}

TEST(DiskCache, ClearsItsOwnFilesAndNoOthers) {
  const TemporaryDirectory directory;
  DiskCache cache(settings_with_cache(directory.path()));
  std::ofstream(directory.path() + "/notes.warpweld") << "mine";
  cache.store("key", "value");
  cache.clear();
  EXPECT_EQ(cache.usage().entries, 0);
  EXPECT_EQ(contents_of(only_file_in(directory)), "mine");
}

TEST(DiskCache, NeverShowsAProcessHalfOfAnothersEntry) {
  const TemporaryDirectory directory;
  std::vector<pid_t> children;
  for (const char letter : {'a', 'b', 'c'}) {
    children.push_back(start_process([&] {
      DiskCache cache(settings_with_cache(directory.path()));
      for (int round = 0; round < 50; ++round) {
        cache.store("key", std::string(100'000, letter));
        const std::optional<std::string> found = cache.load("key");
        if (!found || *found != std::string(100'000, found->front())) return false;
      }
      return true;
    }));
  }
  for (const pid_t child : children) EXPECT_TRUE(succeeded(child));
  EXPECT_EQ(DiskCache(settings_with_cache(directory.path())).usage().entries, 1);
}

// Comes before the other compiles, since NVRTC meddles with signals only in the first.
TEST(Compiler, LeavesSignalHandlersAsTheyWere) {
  struct sigaction ours{}, found{}, original{};
  ours.sa_sigaction = [](int, siginfo_t*, void*) {};
  ours.sa_flags = SA_SIGINFO;
  sigaction(SIGINT, &ours, &original);
  Runtime(settings_with_cache()).compile(store_request(1));
  sigaction(SIGINT, &original, &found);
  EXPECT_EQ(found.sa_sigaction, ours.sa_sigaction);
  EXPECT_EQ(found.sa_flags & (SA_SIGINFO | SA_RESTART), SA_SIGINFO);
}

TEST(Compiler, CompilesIdenticalKernelsOnceAcrossThreads) {
  Runtime runtime(settings_with_cache());
  const std::vector<CompileRequest> requests = {store_request(1), store_request(2), store_request(1),
                                                store_request(1, "sm_80")};
  std::vector<const Binary*> theirs;
  std::thread other([&] { theirs = runtime.compile(requests); });
  const std::vector<const Binary*> ours = runtime.compile(requests);
  other.join();
  EXPECT_EQ(ours, theirs);
  EXPECT_EQ(ours[0], ours[2]);
  EXPECT_THAT(ours[3]->ptx, HasSubstr(".target sm_80"));
  EXPECT_EQ(runtime.counters().compiles, 3);
  EXPECT_EQ(runtime.counters().cache_hits, 5);
}

TEST(Compiler, CompilesNothingThatAnotherProcessLeftOnDisk) {
  const TemporaryDirectory directory;
  const Settings settings = settings_with_cache(directory.path());
  const auto compile = [&] { return !Runtime(settings).compile(store_request(1)).cubin.empty(); };
  for (const pid_t child : {start_process(compile), start_process(compile)}) ASSERT_TRUE(succeeded(child));

  Runtime runtime(settings), uncached(settings_with_cache());
  const Binary& loaded = runtime.compile(store_request(1));
  EXPECT_EQ(runtime.counters().compiles, 0);
  EXPECT_EQ(runtime.counters().cache_hits, 1);
  EXPECT_EQ(loaded.cubin, uncached.compile(store_request(1)).cubin);
  EXPECT_GT(loaded.usage.registers, 0);
}

TEST(Compiler, TakesNoEntryThatWasMadeWithOtherOptions) {
  const TemporaryDirectory directory;
  CompileRequest debug = store_request(1);
  debug.flavor = Flavor::Debug;
  for (const CompileRequest& request : {store_request(1), store_request(1, "sm_80"), debug}) {
    Runtime runtime(settings_with_cache(directory.path()));
    runtime.compile(request);
    EXPECT_EQ(runtime.counters().compiles, 1);
  }
}

TEST(Compiler, CompilesAgainWhenItsEntryIsDamaged) {
  const TemporaryDirectory directory;
  const std::string cubin = Runtime(settings_with_cache(directory.path())).compile(store_request(1)).cubin;
  std::filesystem::resize_file(only_file_in(directory), 300);
  for (const int compiles : {1, 0}) {
    Runtime runtime(settings_with_cache(directory.path()));
    EXPECT_EQ(runtime.compile(store_request(1)).cubin, cubin);
    EXPECT_EQ(runtime.counters().compiles, compiles);
  }
}

TEST(Compiler, WorksAndSaysSoWhenTheCacheCannotBeWritten) {
  const TemporaryDirectory directory;
  std::ofstream(directory.path() + "/file") << "in the way";
  Settings settings = settings_with_cache(directory.path() + "/file/cache");
  std::string log;
  settings.log = [&](const std::string& message) { log += message; };
  EXPECT_THAT(Runtime(settings).compile(store_request(1)).ptx, HasSubstr(".entry store"));
  EXPECT_THAT(log, HasSubstr("cannot write to the cache"));
}

TEST(Compiler, ServesAProcessThatForkedDuringACompile) {
  Runtime runtime(settings_with_cache());
  const std::vector<CompileRequest> requests = {store_request(1), store_request(2), store_request(3),
                                                store_request(4)};
  const std::jthread other([&] { runtime.compile(requests); });
  while (runtime.counters().compiles == 0) std::this_thread::yield();
  EXPECT_TRUE(succeeded(start_process([&] { return runtime.compile(requests).size() == requests.size(); })));
}

TEST(Compiler, StopsBetweenKernelsWhenInterruptedAndKeepsWhatItHas) {
  bool is_interrupted = true;
  Settings settings = settings_with_cache();
  settings.jobs = 1;
  settings.check_interrupt = [&] {
    if (is_interrupted) throw std::runtime_error("interrupted");
  };
  Runtime runtime(settings);
  const std::vector<CompileRequest> requests = {store_request(1), store_request(2), store_request(3)};
  EXPECT_THAT([&] { runtime.compile(requests); }, throws_with<std::runtime_error>("interrupted"));
  EXPECT_EQ(runtime.counters().compiles, 1);
  is_interrupted = false;
  runtime.compile(requests);
  EXPECT_EQ(runtime.counters().compiles, 3);
}

TEST(Compiler, NamesAMissingNvrtcAndTheRemedy) {
  const TemporaryDirectory directory;
  Settings settings = settings_with_cache();
  settings.nvrtc_path = directory.path() + "/libnvrtc.so";
  Runtime runtime(settings);
  EXPECT_THAT(
      [&] { runtime.compile(store_request(1)); },
      throws_with<SystemError>("NVRTC could not be loaded", "nvidia-cuda-nvrtc", settings.nvrtc_path));
}

TEST(Compiler, ReportsWhyAKernelFailsAndCarriesOn) {
  Runtime runtime(settings_with_cache());
  const std::vector<CompileRequest> requests = {store_request(1), {"bad", "int x = undeclared;", "sm_80"}};
  EXPECT_THAT([&] { runtime.compile(requests); }, throws_with<InternalError>("bad.cu(1)", "undeclared"));
  EXPECT_THAT([&] { runtime.compile(store_request(1, "sm_1")); },
              throws_with<SystemError>("cannot compile for sm_1"));
  EXPECT_GT(runtime.compile(requests[0]).usage.registers, 0);
}

TEST(Compiler, ContractsNoOperatorsAndKeepsAssertionsForDebugging) {
  Runtime runtime(settings_with_cache());
  CompileRequest request = {
      "k", R"(extern "C" __global__ void k(float* x) { assert(x[3] > 0); x[0] = x[0] * x[1] + x[2]; })",
      "sm_80"};
  EXPECT_THAT(runtime.compile(request).ptx,
              Not(AnyOf(HasSubstr("fma."), HasSubstr("__assertfail"), HasSubstr(".loc"))));
  request.flavor = Flavor::Debug;
  EXPECT_THAT(runtime.compile(request).ptx, AllOf(HasSubstr("__assertfail"), HasSubstr(".loc")));
}

TEST(Compiler, ReadsSpillsAndSharedMemoryFromTheReport) {
  Runtime runtime(settings_with_cache());
  const ResourceUsage usage = runtime
                                  .compile({"k", R"(
    extern "C" __global__ void __launch_bounds__(1024, 2) k(volatile float* x) {
      __shared__ volatile float staged[100];
      float held[64];
      for (int i = 0; i < 64; ++i) held[i] = x[i];
      staged[threadIdx.x] = 1;
      for (int i = 0; i < 64; ++i) x[i] = held[63 - i] + staged[i];
    })",
                                            "sm_80"})
                                  .usage;
  EXPECT_EQ(usage.registers, 32);
  EXPECT_GT(usage.spill_bytes, 128);
  EXPECT_GT(usage.stack_bytes, 128);
  EXPECT_EQ(usage.static_shared_bytes, 400);
}

TEST(DeviceHeaders, AreFoundThroughOneAnotherAndListedOnce) {
  const auto used = headers_used_by("#include \"async_copy.cuh\"\n#include \"types.cuh\"\n");
  EXPECT_EQ(join(used, " ", [](const EmbeddedFile& header) { return header.name; }),
            "types.cuh async_copy.cuh");
}

}  // namespace
}  // namespace warpweld
