// Choosing among plans and launching them, with kernels that are written for the purpose.
#include "base/compiler_fault.h"
#include "mock_driver.h"
#include "program/execution.h"
#include "program/heap_host.h"
#include "program/plan_choice.h"
#include "runtime/fixtures.h"

namespace warpweld {
namespace {

using testing::Each;
using testing::ElementsAre;

constexpr BufferId input{0}, output{1};

Plan plan_of(const std::string& name, const std::string& parameters_and_body, const Grid& grid = {},
             const std::vector<Argument>& arguments = {argument::Pointer{output, true}}) {
  const KernelSource kernel = {name, "extern \"C\" __global__ void " + name + parameters_and_body, grid,
                               arguments};
  return {"test", name, [=](std::vector<Buffer>&) { return std::vector{kernel}; }};
}

Plan plain(const std::string& name, const Grid& grid = {}) {
  return plan_of(name, "(float* out) { if (blockIdx.x == 0) *out = 1; }", grid);
}

Plan spilling(const std::string& name, int values) {
  Plan plan = plain(name);
  const std::string source = concat("extern \"C\" __global__ void __launch_bounds__(1024, 2) ", name,
                                    "(volatile float* x) { float held[", values, "]; for (int i = 0; i < ",
                                    values, "; ++i) held[i] = x[i]; for (int i = 0; i < ", values,
                                    "; ++i) x[i] = held[", values - 1, " - i]; }");
  plan.lower = [=](std::vector<Buffer>&) {
    return std::vector<KernelSource>{{name, source, {}, {argument::Pointer{output, true}}}};
  };
  return plan;
}

// Adds a zeroed counter to out[0], and leaves the counter at 1.
Plan with_workspace(const std::string& name) {
  return {"test", name, [=](std::vector<Buffer>& buffers) {
            const auto counter = static_cast<BufferId>(buffers.size());
            buffers.push_back({Buffer::Kind::Zeroed, DType::Int32, 1});
            return plan_of(name, "(float* out, int* counter) { *out = (*counter)++; }", {},
                           {argument::Pointer{output, true}, argument::Pointer{counter, true}})
                .lower(buffers);
          }};
}

// Steps from one input of eight floats to one output of eight, with one symbol.
class Plans : public testing::Test {
 protected:
  Plans() { driver = {}; }

  Settings settings() const {
    Settings settings = settings_with_cache(cache.path());
    settings.driver_path = mock::driver_path();
    return settings;
  }

  void compile(const std::vector<std::vector<Plan>>& steps, const ProgramOptions& options = {}) {
    Partition partition = {.buffers = {{Buffer::Kind::Input, DType::Float32, 8, 0, 0},
                                       {Buffer::Kind::Allocated, DType::Float32, 8}},
                           .outputs = {{output, DType::Float32, {8}, {1}, 0}}};
    for (const std::vector<Plan>& plans : steps)
      partition.steps.emplace_back(FusedStep{{plans}, {static_cast<int>(partition.steps.size())}});
    Facts facts({symbol_value});
    Executor& executor =
        ordinal == cpu_ordinal ? runtime.emulator(device_named("tiny")) : runtime.gpu(ordinal);
    variant = std::make_shared<Variant>(compile_variant(std::move(partition), {executor.device(), facts},
                                                        runtime, executor, Flavor::Release, options));
  }

  std::shared_ptr<const Binding> bind() {
    return bind_variant(variant, std::array{symbol_value}, {flat_layout(DType::Float32, 8 * sizeof(float))});
  }

  std::vector<float> run(std::span<const Scalar> scalars = {}) {
    const auto call = [&](const Invocation& invocation, std::span<Handle> outputs) {
      References inputs(host, 1);
      inputs[0].handle = invocation.handles[0];
      execute(*bind(), invocation, inputs, host, runtime, outputs, {});
    };
    return host.call_with({x}, {.ordinal = ordinal, .scalars = scalars}, 1, call).front().values();
  }

  std::string chosen(const std::vector<Plan>& plans, const ProgramOptions& options = {}) {
    compile({plans}, options);
    return std::get<CompiledStep>(variant->steps.front()).candidates.front().description;
  }

  std::vector<std::string> launches_of_a_call() {
    driver.launches.clear();
    run();
    std::vector<std::string> names;
    for (const mock::Launch& launch : driver.launches) names.push_back(launch.kernel);
    return names;
  }

  mock::DriverState& driver = mock::driver();
  TemporaryDirectory cache;
  Runtime runtime{settings()};
  HeapHost host;
  HeapHost::Tensor x = host.counting(8);
  int ordinal = cpu_ordinal;
  std::int64_t symbol_value = 5;
  std::shared_ptr<const Variant> variant;
};

TEST_F(Plans, CompileOnlyTheFirstIfItServes) {
  EXPECT_EQ(chosen({plain("first"), plain("second")}), "first");
  EXPECT_EQ(runtime.counters().compiles, 1);
}

TEST_F(Plans, StepDownFromSpillsUnlessTheyAreFewOrForced) {
  EXPECT_EQ(chosen({spilling("many", 64), plain("none")}), "none");
  EXPECT_EQ(chosen({spilling("many", 64), plain("none")}, {.plan = 0}), "many");
  EXPECT_EQ(chosen({spilling("few", 32), plain("none")}), "few");
  EXPECT_GT(std::get<CompiledStep>(variant->steps[0]).candidates[0].kernels[0].binary->usage.spill_bytes, 0);
}

TEST_F(Plans, TakeTheLeastSpillWhenAllSpill) {
  EXPECT_EQ(chosen({spilling("most", 80), spilling("many", 64), spilling("more", 72)}), "many");
}

TEST_F(Plans, StepDownFromLaunchesThatTheDeviceCannotHoldEvenIfForced) {
  const std::vector<Plan> plans = {plain("grid", {.blocks = {1000, 1, 1}, .cooperative = true}),
                                   plain("cluster", {.blocks = {8, 1, 1}, .cluster_blocks = 8}),
                                   plain("memory", {.shared_bytes = 40'000}), plain("small")};
  EXPECT_EQ(chosen(plans), "small");
  EXPECT_EQ(chosen(plans, {.plan = 1}), "small");
  EXPECT_THAT([&] { chosen({plans[0]}); }, throws_with<InternalError>("can hold none", "grid"));
}

TEST_F(Plans, StepDownFromGridsAndBlocksPastTheDriversLimits) {
  EXPECT_EQ(
      chosen({plain("x", {.blocks = {std::int64_t{1} << 32, 1, 1}}), plain("y", {.blocks = {1, 65536, 1}}),
              plain("z", {.threads = {1, 1, 65}}), plain("most", {.blocks = {0x7fffffff, 65535, 65535}})}),
      "most");
}

TEST_F(Plans, NameEveryStepThatIsAtFaultAndNoOther) {
  const Plan throwing = {"test", "throwing",
                         [](auto&) -> std::vector<KernelSource> { throw std::out_of_range("at"); }};
  EXPECT_THAT(
      [&] {
        compile({{plain("a")},
                 {plan_of("b", "() { undeclared; }"), plain("c")},
                 {throwing},
                 {plain("d")},
                 {plain("e", {.shared_bytes = 40'000})}});
      },
      AllOf(throws_with<CompilerFault>("undeclared"),
            testing::Throws<CompilerFault>(testing::Field(&CompilerFault::origins, ElementsAre(1, 2, 4)))));
}

TEST_F(Plans, DoNotServeALaterCallWhoseCooperativeGridIsTooLarge) {
  compile({{plain("grid", {.blocks = {symbol(0), 1, 1}, .cooperative = true})}});
  EXPECT_TRUE(bind());
  symbol_value = 1000;
  EXPECT_FALSE(bind());
}

TEST_F(Plans, PassEveryKindOfArgument) {
  compile({{plan_of(
      "k",
      R"((float* out, const float* in, int narrow, long long wide, const uint3 divisor, float f, double d, bool b) {
                      const float values[] = {in[3], float(narrow), float(wide >> 32), float(divisor.x), float(divisor.z), f, float(d), float(b)};
                      for (int i = 0; i < 8; ++i) out[i] = values[i];
                    })",
      {},
      {argument::Pointer{output, true}, argument::Pointer{input, false, 1},
       argument::Integer{-symbol(0), DType::Int32},
       argument::Integer{symbol(0) * (std::int64_t{1} << 32), DType::Int64},
       argument::Divisor{symbol(0) + 2, DType::Int32}, argument::HostScalar{0, DType::Float32},
       argument::HostScalar{1, DType::Float64}, argument::HostScalar{0, DType::Bool}})}});
  EXPECT_THAT(run(std::array<Scalar, 2>{0.5, std::int64_t{-9}}), ElementsAre(2, -5, 5, 7, 3, 0.5, -9, 1));
}

TEST_F(Plans, LaunchNoEmptyGridAndLeaveUnwrittenMemoryPoisoned) {
  compile({{plain("k", {.blocks = {symbol(0) / 8, 1, 1}})}});
  EXPECT_THAT(run(), Each(testing::IsNan()));
  EXPECT_EQ(runtime.counters().launches, 0);
}

TEST_F(Plans, GetFreshZeroedWorkspacesOnEveryCall) {
  compile({{with_workspace("k")}, {with_workspace("k")}});
  for (int call = 0; call < 2; ++call) EXPECT_EQ(run().front(), 0);
  EXPECT_EQ(host.references, 0);
}

TEST_F(Plans, ClearAllSmallWorkspacesAtOnceAndNeverWaitForTheGpu) {
  ordinal = 0;
  compile({{with_workspace("k")}, {with_workspace("k")}, {with_workspace("k")}});
  EXPECT_THAT(launches_of_a_call(), ElementsAre("clear", "k", "k", "k"));
  EXPECT_EQ(driver.waits, 0);
  EXPECT_THAT(driver.launches, Each(testing::Field(&mock::Launch::stream, host.stream())));
  EXPECT_EQ(runtime.counters().launches, 3);
}

class Autotuning : public Plans {
 protected:
  // The mock driver takes longer the more blocks there are.
  void compile_three_plans() {
    ordinal = 0;
    compile({{plain("slow", {.blocks = {9, 1, 1}}), plain("fast", {.blocks = {2, 1, 1}}),
              plain("fair", {.blocks = {4, 1, 1}})}},
            {.autotune = true});
  }
};

TEST_F(Autotuning, TimesOnceAndRemembersTheWinnerOnDisk) {
  compile_three_plans();
  EXPECT_EQ(launches_of_a_call().back(), "fast");
  EXPECT_EQ(runtime.counters().launches, 1);
  EXPECT_THAT(launches_of_a_call(), ElementsAre("fast"));
  compile_three_plans();
  EXPECT_THAT(launches_of_a_call(), ElementsAre("fast"));
  EXPECT_EQ(host.references, 0);
}

TEST_F(Autotuning, WaitsUntilNoGraphIsBeingCaptured) {
  compile_three_plans();
  driver.is_capturing = true;
  EXPECT_THAT(launches_of_a_call(), ElementsAre("slow"));
  driver.is_capturing = false;
  EXPECT_EQ(launches_of_a_call().back(), "fast");
}

}  // namespace
}  // namespace warpweld
