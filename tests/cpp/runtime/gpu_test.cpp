// The GPU's executor on a real GPU. Skipped where there is none.
#include <numeric>

#include "runtime/real_gpu.h"

namespace warpweld {
namespace {

using testing::Each;

class GpuExecutor : public RealGpu {
 protected:
  const LoadedKernel& load(const std::string& source) {
    return gpu->load(runtime.compile({"k", source, gpu->device().architecture}));
  }

  void launch(const LoadedKernel& kernel, const LaunchShape& shape, std::byte* memory) {
    kernel.launch(shape, std::array<void*, 1>{&memory}, {}, stream);
  }

  // Would lose counts if it began before its predecessor ended.
  const LoadedKernel& increment() {
    return load(R"(extern "C" __global__ void k(volatile int* x) {
      #if __CUDA_ARCH__ >= 900
      asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
      #endif
      const int old = *x;
      __nanosleep(5000);
      *x = old + 1;
    })");
  }
};

TEST_F(GpuExecutor, RunsAKernelWithAllTheSharedMemory) {
  const LoadedKernel& kernel = load(R"(extern "C" __global__ void k(int* out) {
    __shared__ volatile int fixed[64];
    extern __shared__ volatile int dynamic[];
    fixed[threadIdx.x] = 3, dynamic[20000] = 4;
    *out = fixed[0] + dynamic[20000];
  })");
  const auto room = static_cast<std::uint32_t>(gpu->device().shared_bytes_per_block - 256);
  EXPECT_TRUE(kernel.fits({.shared_bytes = room}));
  EXPECT_FALSE(kernel.fits({.shared_bytes = room + 1}));
  std::byte* out = zeros(1);
  launch(kernel, {.shared_bytes = room}, out);
  EXPECT_THAT(read(out, 1), Each(7));
}

TEST_F(GpuExecutor, ClearsExactlyTheBytesThatItIsGiven) {
  for (const std::size_t start : {4, 5}) {
    for (const std::size_t ints : {1, 1024, 1027, 500'001, 3'000'000}) {
      std::vector<int> expected(start + ints + 1, -1);
      std::byte* memory = zeros(expected.size());
      call("cuMemsetD8Async", memory, std::uint8_t{0xff}, expected.size() * sizeof(int), stream);
      gpu->clear({memory + start * sizeof(int), ints * sizeof(int)}, stream);
      std::fill_n(&expected[start], ints, 0);
      EXPECT_TRUE(read(memory, expected.size()) == expected) << ints << " from " << start;
    }
  }
}

TEST_F(GpuExecutor, RunsClustersOfEverySize) {
  if (gpu->device().max_cluster_blocks == 1) GTEST_SKIP() << "this GPU has no clusters";
  const LoadedKernel& kernel =
      load(R"(extern "C" __global__ void k(int* out) { out[blockIdx.x] = __clusterSizeInBlocks(); })");
  std::byte* out = zeros(32);
  for (std::uint32_t size = 2; static_cast<int>(size) <= gpu->device().max_cluster_blocks; size *= 2) {
    const LaunchShape shape = {
        .blocks = {32, 1, 1}, .shared_bytes = 90'000, .cluster_blocks = size, .dependent = true};
    ASSERT_TRUE(kernel.fits(shape));
    launch(kernel, shape, out);
    EXPECT_THAT(read(out, 32), Each(size));
  }
}

TEST_F(GpuExecutor, HoldsExactlyTheCooperativeGridsThatFit) {
  const LoadedKernel& kernel = load(R"(extern "C" __global__ void k(int* arrived) {
    if (threadIdx.x == 0) atomicAdd(arrived, 1);
    while (*(volatile int*)arrived < gridDim.x) {}
  })");
  LaunchShape shape = {.threads = {96, 1, 1}, .shared_bytes = 30'000, .cooperative = true, .dependent = true};
  while (kernel.fits(shape)) ++shape.blocks[0];
  std::byte* arrived = zeros(1);
  EXPECT_THROW(launch(kernel, shape, arrived), SystemError);
  --shape.blocks[0];
  launch(kernel, shape, arrived);
  EXPECT_THAT(read(arrived, 1), Each(shape.blocks[0]));
}

TEST_F(GpuExecutor, LoadsClearsAndLaunchesInsideACudaGraph) {
  std::byte* count = zeros(1);
  call("cuStreamBeginCapture_v2", stream, 0);
  EXPECT_FALSE(gpu->can_time(stream));
  gpu->clear({count, sizeof(int)}, stream);
  for (int i = 0; i < 5; ++i) launch(increment(), {.dependent = gpu->device().has_dependent_launch}, count);
  void *graph = nullptr, *executable = nullptr;
  call("cuStreamEndCapture", stream, &graph);
  call("cuGraphInstantiateWithFlags", &executable, graph, 0ULL);
  EXPECT_THAT(read(count, 1), Each(0));
  for (int replay = 0; replay < 2; ++replay) {
    call("cuGraphLaunch", executable, stream);
    EXPECT_THAT(read(count, 1), Each(5));
  }
}

TEST_F(GpuExecutor, TimesWorkAndLaunchesFromAThreadWithNoContext) {
  std::byte* count = zeros(1);
  scope.reset();
  ASSERT_TRUE(gpu->can_time(stream));
  const auto time = [&](int launches) {
    return gpu->time([] {},
                     [&] {
                       for (int i = 0; i < launches; ++i) launch(increment(), {}, count);
                     },
                     stream);
  };
  EXPECT_GT(time(40), 2 * time(4));
}

TEST_F(GpuExecutor, EncodesATensorMapThatTheCopyEngineReads) {
  if (!gpu->device().has_bulk_copy) GTEST_SKIP() << "this GPU has no TMA";
  std::vector<int> matrix(64);
  std::iota(matrix.begin(), matrix.end(), 0);
  std::byte* memory = zeros(matrix.size());
  call("cuMemcpyHtoDAsync_v2", memory, matrix.data(), matrix.size() * sizeof(int), stream);
  TensorMap map = gpu->encode({DType::Int32, memory, {8, 8}, {32}, {4, 2}});
  load(R"(#include "async_copy.cuh"
    struct alignas(64) Map { char opaque[128]; };
    extern "C" __global__ void k(const __grid_constant__ Map map, int* out) {
      __shared__ alignas(128) int box[8];
      __shared__ ww::u64 full;
      ww::barrier_init(&full, 1);
      ww::proxy_fence();
      ww::barrier_expect(&full, sizeof box);
      asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {4, 7}], [%2];"
                   :: "r"(ww::SharedAddress(box).bits), "l"(&map), "r"(ww::SharedAddress(&full).bits) : "memory");
      ww::barrier_wait(&full, 0);
      for (int i = 0; i < 8; ++i) out[i] = box[i];
    })")
      .launch({}, std::array<void*, 2>{&map, &memory}, {}, stream);
  EXPECT_THAT(read(memory, 8), testing::ElementsAre(60, 61, 62, 63, 0, 0, 0, 0));
}

}  // namespace
}  // namespace warpweld
