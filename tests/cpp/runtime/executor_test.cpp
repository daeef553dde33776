// The emulator's executor, and the GPU's against a mock driver.
#include "emulator/emulator.h"
#include "mock_driver.h"
#include "runtime/fixtures.h"
#include "runtime/occupancy.h"

namespace warpweld {
namespace {

class MockGpu : public testing::Test {
 protected:
  MockGpu() { driver = {}; }

  static Settings settings() {
    Settings settings = settings_with_cache();
    settings.driver_path = mock::driver_path();
    return settings;
  }
  const LoadedKernel& kernel(int ordinal = 0) {
    return runtime.gpu(ordinal).load(runtime.compile(store_request(1)));
  }

  mock::DriverState& driver = mock::driver();
  Runtime runtime{settings()};
};

TEST(Driver, IsNamedWhenItIsMissing) {
  const TemporaryDirectory directory;
  Settings settings = settings_with_cache();
  settings.driver_path = directory.path() + "/libcuda.so.1";
  EXPECT_THAT([&] { Runtime(settings).gpu(0); },
              throws_with<SystemError>("the NVIDIA driver could not be loaded", "install"));
}

TEST(Nvrtc, IsRefusedWhenItIsOldOrIsAnotherLibrary) {
  Settings settings = settings_with_cache();
  const auto open = [&] { Runtime(settings).nvrtc_info(); };
  settings.nvrtc_path = mock::driver_path();
  EXPECT_THAT(open, throws_with<SystemError>("release 11.8, which is too old", "nvidia-cuda-nvrtc", "12.6"));
  settings.nvrtc_path = "libm.so.6";
  EXPECT_THAT(open, throws_with<SystemError>("libm.so.6 has no function nvrtcVersion"));
}

TEST_F(MockGpu, RefusesAnOldDriver) {
  driver.version = 11'040;
  EXPECT_THAT([&] { runtime.gpu(0); }, throws_with<SystemError>("driver is too old", "CUDA 11.4", "530"));
}

TEST_F(MockGpu, RefusesADriverThatIsOlderThanNvrtc) {
  if (runtime.nvrtc_info().version.starts_with("12."))
    GTEST_SKIP() << "every supported driver suits this NVRTC";
  driver.version = 12'080;
  EXPECT_THAT([&] { runtime.gpu(0); }, throws_with<SystemError>("driver is too old", "CUDA 12.8", "NVRTC"));
}

TEST_F(MockGpu, TellsAToolkitsStubFromAnOldDriver) {
  driver.is_stub = true;
  EXPECT_THAT([&] { runtime.gpu(0); }, throws_with<SystemError>("stub", mock::driver_path()));
}

TEST_F(MockGpu, RefusesAnOldGpu) {
  driver.capability_major = 7;
  EXPECT_THAT([&] { runtime.gpu(0); }, throws_with<SystemError>("compute capability 7.0"));
}

TEST_F(MockGpu, CountsNoGpusWithoutFailing) {
  driver.gpus = 0;
  EXPECT_EQ(runtime.gpu_count(), 0);
  EXPECT_THAT([&] { runtime.gpu(0); }, throws_with<UserError>("there is no GPU 0"));
}

TEST_F(MockGpu, DescribesEachGenerationByItsFeatures) {
  Device h100 = device_named("sm_90");
  h100.l2_bytes = 64 << 10;
  EXPECT_EQ(runtime.gpu(0).device(), h100);
  driver.capability_major = 12;
  EXPECT_EQ(runtime.gpu(1).device().architecture, "sm_120");
  EXPECT_FALSE(runtime.gpu(1).device().has_wgmma);
}

TEST_F(MockGpu, ThatIsNewerThanNvrtcGetsTheCubinOfItsFamily) {
  driver.capability_major = 8;
  driver.capability_minor = 5;  // No release knows this one.
  const std::string& architecture = runtime.gpu(0).device().architecture;
  EXPECT_EQ(architecture, "sm_85");
  EXPECT_THAT(runtime.compile(store_request(1, architecture)).ptx, testing::HasSubstr(".target sm_80"));
  EXPECT_THAT(runtime.compile(store_request(1, "sm_86")).ptx, testing::HasSubstr(".target sm_86"));
  EXPECT_THAT([&] { runtime.compile(store_request(1, "sm_990")); },
              throws_with<SystemError>("sm_990", "WARPWELD_NVRTC"));
}

TEST_F(MockGpu, OfBlackwellClearsOneBitOfASmallTensorsMap) {
  const auto cleared_bits = [&](int ordinal, std::uint64_t rows) {
    const TensorMap map =
        runtime.gpu(ordinal).encode({.sizes = {64, rows}, .byte_strides = {1024}, .box = {64, 8}});
    return ~map.opaque[1];
  };
  EXPECT_EQ(cleared_bits(0, 128), 0U);
  driver.capability_major = 10;
  EXPECT_EQ(cleared_bits(1, 128), 1U << 21);
  EXPECT_EQ(cleared_bits(1, 129), 0U);
}

TEST_F(MockGpu, LaunchesInItsOwnContextAndRestoresTheCallers) {
  int stream = 0;
  driver.contexts = {reinterpret_cast<void*>(1)};
  kernel(1).launch({.blocks = {32, 2, 1}, .shared_bytes = 100'000, .cluster_blocks = 16, .dependent = true},
                   {}, {}, &stream);
  const mock::Launch& launch = driver.launches.at(0);
  EXPECT_EQ(launch.context, reinterpret_cast<void*>(2));
  EXPECT_EQ(launch.stream, &stream);
  EXPECT_EQ(launch.shape.cluster_blocks, 16U);
  EXPECT_TRUE(launch.shape.dependent && !launch.shape.cooperative);
  EXPECT_TRUE(driver.allows_large_clusters);
  EXPECT_EQ(driver.most_shared_bytes, 227 << 10);
  EXPECT_THAT(driver.contexts, testing::ElementsAre(reinterpret_cast<void*>(1)));
  EXPECT_EQ(driver.waits, 0);
}

TEST_F(MockGpu, StaysInAGreenContextOfItsOwnForTheNullStream) {
  driver.contexts = {&driver.green_context};
  kernel(0).launch({}, {}, {}, nullptr);
  kernel(1).launch({}, {}, {}, nullptr);
  EXPECT_EQ(driver.launches.at(0).context, &driver.green_context);
  EXPECT_EQ(driver.launches.at(1).context, reinterpret_cast<void*>(2));
  EXPECT_THROW(kernel(0).launch({.cooperative = true}, {}, {}, nullptr), LaunchRefused);
}

TEST_F(MockGpu, LoadsAKernelOncePerGpu) {
  EXPECT_EQ(&kernel(0), &kernel(0));
  EXPECT_NE(&kernel(0), &kernel(1));
  EXPECT_EQ(driver.loaded_modules, 2);
}

TEST_F(MockGpu, AsksTheDriverWhatIsResident) {
  EXPECT_TRUE(kernel().fits({.blocks = {264, 1, 1}, .cooperative = true}));
  EXPECT_FALSE(kernel().fits({.blocks = {265, 1, 1}, .cooperative = true}));
  EXPECT_TRUE(kernel().fits({.blocks = {1600, 1, 1}, .cluster_blocks = 16}));
  EXPECT_FALSE(kernel().fits({.blocks = {128, 1, 1}, .cluster_blocks = 16, .cooperative = true}));
  driver.resident_clusters = 0;
  EXPECT_FALSE(kernel().fits({.blocks = {16, 1, 1}, .cluster_blocks = 16}));
}

TEST_F(MockGpu, HoldsNoCooperativeGridWhereThereIsNoSuchLaunch) {
  driver.has_cooperative_launch = false;
  EXPECT_FALSE(kernel().fits({.cooperative = true}));
  EXPECT_TRUE(kernel().fits({}));
}

TEST_F(MockGpu, TakesNoEarlierCrashForALackOfRoom) {
  const auto fits = [&] { return kernel().fits({.blocks = {16, 1, 1}, .cluster_blocks = 16}); };
  driver.occupancy_status = 912;  // The cluster's size is invalid.
  EXPECT_FALSE(fits());
  for (const int crash : {700, 702, 714, 715, 716, 717, 718, 719}) {
    driver.occupancy_status = crash;
    EXPECT_THAT(fits, throws_with<SystemError>("An earlier kernel", "no more use"));
  }
}

TEST_F(MockGpu, AllocatesAndFreesWhileAnotherThreadCaptures) {
  driver.another_thread_captures = true;
  runtime.gpu(0).free(runtime.gpu(0).allocate(8, nullptr), nullptr);
  EXPECT_EQ(driver.live_allocations, 0);
  EXPECT_EQ(driver.capture_mode, 0);
}

TEST_F(MockGpu, ExplainsALaunchThatFailsAfterAnAssertion) {
  driver.launch_status = 710;
  EXPECT_THAT([&] { kernel().launch({}, {}, {}, nullptr); },
              throws_with<SystemError>("launching store", "index out of range"));
  EXPECT_TRUE(driver.contexts.empty());
}

TEST_F(MockGpu, TimesTheWorkWithoutItsPreparation) {
  const auto blocks = [&](std::uint32_t count) {
    return [=, this] { kernel().launch({.blocks = {count, 1, 1}}, {}, {}, nullptr); };
  };
  EXPECT_EQ(runtime.gpu(0).time(blocks(50), blocks(3), nullptr), 3000);
  EXPECT_EQ(driver.live_events, 0);
}

TEST(Occupancy, IsBoundByThreadsRegistersAndSharedMemory) {
  const Device h100 = device_named("sm_90");
  const auto resident = [&](std::uint32_t threads, int registers, std::uint32_t shared_bytes) {
    LaunchShape shape = {
        .blocks = {132, 1, 1}, .threads = {threads, 1, 1}, .shared_bytes = shared_bytes, .cooperative = true};
    while (device_holds(h100, shape, {.registers = registers})) ++shape.blocks[1];
    return shape.blocks[1] - 1;
  };
  EXPECT_EQ(resident(1024, 32, 0), 2U);
  EXPECT_EQ(resident(1024, 65, 0), 0U);
  EXPECT_EQ(resident(384, 168, 0), 1U);
  EXPECT_EQ(resident(128, 32, 113 << 10), 2U);
  EXPECT_EQ(resident(128, 32, 114 << 10), 1U);
  EXPECT_EQ(resident(128, 32, 228 << 10), 0U);
  EXPECT_FALSE(device_holds(h100, {.blocks = {1, 65536, 1}}, {}));
  EXPECT_FALSE(device_holds(device_named("sm_80"), {.blocks = {2, 1, 1}, .cluster_blocks = 2}, {}));
}

TEST(EmulatorExecutor, MakesARaceAnErrorUnlessAHandlerHearsOfIt) {
  int value = 0;
  const auto launch_racing_blocks = [&](const Settings& settings) {
    Runtime runtime(settings);
    int* address = &value;
    const Binary& binary =
        runtime.compile({"k", R"(extern "C" __global__ void k(int* x) { *x += blockIdx.x; })", "sm_90a"});
    const MemoryRange memory = {"value", reinterpret_cast<std::byte*>(address), sizeof value, true};
    runtime.emulator(device_named("sm_90"))
        .load(binary)
        .launch({.blocks = {2, 1, 1}}, std::array<void*, 1>{&address}, {&memory, 1}, nullptr);
  };
  Settings settings = settings_with_cache();
  EXPECT_THROW(launch_racing_blocks(settings), emulator::Fault);
  int races = 0;
  settings.on_race = [&](const std::string&) { ++races; };
  launch_racing_blocks(settings);
  EXPECT_GT(races, 0);
}

}  // namespace
}  // namespace warpweld
