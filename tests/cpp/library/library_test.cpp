// The public library: in the emulator, and on a GPU where there is one.
#include <cmath>

#include "runtime/fixtures.h"
#include "runtime/real_gpu.h"
#include "warpweld/warpweld.h"

namespace warpweld {
namespace {

using testing::Each;
using testing::ElementsAre;
using enum DType;

class Library : public testing::Test {
 protected:
  Runtime runtime{settings_with_cache()};
  Definition definition;
};

TEST_F(Library, RunsASoftmaxForAnyNumberOfRows) {
  const Value x = definition.input(Float32, {definition.symbol(), 2});
  const Value weights = exp(x - amax(x, {-1}));
  definition.output(weights / sum(weights, {-1}));
  const Function softmax(runtime, definition);
  std::vector<float> in = {0, 0, 1000, 0, 0, std::log(3.0F)}, out(6, -1);
  softmax(on_emulator(), {{in.data(), Float32, {2, 2}}}, {{out.data(), Float32, {2, 2}}});
  EXPECT_THAT(out, ElementsAre(0.5, 0.5, 1, 0, -1, -1));
  softmax(on_emulator(), {{in.data(), Float32, {3, 2}}}, {{out.data(), Float32, {3, 2}}});
  EXPECT_FLOAT_EQ(out[5], 0.75);
}

TEST_F(Library, TakesScalarsUpdatesInputsAndWritesStridedOutputs) {
  const Value x = definition.input(Float32, {3});
  definition.update(x, x * definition.scalar(Float32));
  definition.output(where(x > 1, -x, 10), {2});
  std::vector<float> in = {1, 2, 3}, out(6);
  Function(runtime, definition)(on_emulator(), {{in.data(), Float32, {3}}},
                                {{out.data() + 1, Float32, {3}, {2}}}, {0.5});
  EXPECT_THAT(in, ElementsAre(0.5, 1, 1.5));
  EXPECT_THAT(out, ElementsAre(0, 10, 0, -2, 0, -3));
}

TEST_F(Library, MultipliesInAGeneratedKernelOrInTheLibrary) {
  const Value x = definition.input(Float32, {2, 4}), weight = definition.input(Float32, {3, 4});
  definition.output(maximum(matmul(x, permute(weight, {1, 0}), true), 0));
  std::vector<float> rows = {1, 2, 3, 4, -1, 0, 0, 1}, weights = {1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 2};
  for (const MatmulMode mode : {MatmulMode::Generated, MatmulMode::Library}) {
    std::vector<float> out(6, -1);
    const Function layer(runtime, definition, {.matmul = mode});
    layer(on_emulator(), {{rows.data(), Float32, {2, 4}}, {weights.data(), Float32, {3, 4}}},
          {{out.data(), Float32, {2, 3}}});
    EXPECT_THAT(out, ElementsAre(10, 1, 8, 0, 0, 2));
    const ProgramReport report = layer.explain(device_named("sm_90"));
    EXPECT_EQ(report.kernels.size(), 1U);
    EXPECT_EQ(report.library_calls.size(), mode == MatmulMode::Library ? 1U : 0U);
  }
  EXPECT_THAT([&] { matmul(x, x); }, throws_with<UserError>("cannot multiply", "(2, 4)"));
}

TEST_F(Library, NamesEachMisuse) {
  const Value x = definition.input(Int32, {4}), foreign = Definition().input(Int32, {4});
  EXPECT_THAT([&] { x * 0.5; }, throws_with<UserError>("0.5", "int32"));
  EXPECT_THAT([&] { x + foreign; }, throws_with<UserError>("another definition"));
  EXPECT_THAT([&] { sum(x, {1}); }, throws_with<UserError>("no axis 1"));
  EXPECT_THROW(x + cast(x, Float32), UserError);

  definition.output(x + 1);
  const Function function(runtime, definition);
  std::vector<int> memory(5);
  const Tensor front = {memory.data(), Int32, {4}}, back = {memory.data() + 1, Int32, {4}};
  EXPECT_THAT([&] { function(on_emulator(), {front}, {}); }, throws_with<UserError>("has 1 outputs"));
  EXPECT_THAT([&] { function(on_emulator(), {front}, {back}); }, throws_with<UserError>("share memory"));
  EXPECT_THAT([&] { function(on_emulator(), {front}, {{nullptr, Int32, {4}}}); },
              throws_with<UserError>("no memory"));
  EXPECT_THAT(memory, Each(0));
}

using LibraryOnGpu = RealGpu;

TEST_F(LibraryOnGpu, AutotunesAnUpdateInPlaceWithoutRepeatingIt) {
  constexpr int rows = 512, columns = 2048;
  Definition definition;
  const Value x = definition.input(Int32, {rows, columns});
  definition.update(x, x + sum(x + 1, {1}));
  const Function function(runtime, definition, {.autotune = true});
  std::byte* memory = zeros(rows * columns);
  function(on_gpu(0, stream), {{memory, Int32, {rows, columns}}}, {});
  EXPECT_THAT(read(memory, rows * columns), Each(columns));
}

TEST_F(LibraryOnGpu, SharesNoWorkspaceBetweenStreams) {
  constexpr int size = 1 << 22, calls = 200;
  Definition definition;
  definition.output(sum(definition.input(Int32, {size}) + definition.scalar(Int32), {0}));
  const Function function(runtime, definition);
  std::byte *in = zeros(size), *out = zeros(calls);
  Stream streams[] = {stream, nullptr};
  call("cuStreamCreate", &streams[1], 1U);
  call("cuCtxSynchronize");
  for (std::int64_t i = 0; i < calls; ++i) {
    function(on_gpu(0, streams[i % 2]), {{in, Int32, {size}}}, {{out + i * sizeof(int), Int32, {1}}}, {i});
  }
  call("cuCtxSynchronize");
  const std::vector<int> sums = read(out, calls);
  for (int i = 0; i < calls; ++i) ASSERT_EQ(sums[i], i * size);
}

}  // namespace
}  // namespace warpweld
