// Programs that have only a part of the GPU, against the mock driver.
#include "graph/builder.h"
#include "mock_driver.h"
#include "program/heap_host.h"
#include "runtime/background.h"
#include "runtime/fixtures.h"

namespace warpweld {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;
using enum DType;

// The programs add to their first input, hand it to the host, and then work on their second, which is a row.
class Sharing : public testing::Test {
 protected:
  Sharing() {
    driver = {};
    host.on_call = [this](auto&&...) { ++external_calls; };
    const NodeId count = graph.input(Float32, {4}, {1});
    row = graph.input(Float32, {length}, {1});
    const NodeId doubled = graph.apply(ScalarOp::Add, {count, count});
    graph.update(count, doubled);
    const NodeId call = graph.external(0, {graph.store(doubled, {1})}, {}, false, false);
    row = graph.apply(ScalarOp::Add, {row, spread(total_of(graph.returned(call, 0, Float32, {4}, {1})))});
  }

  static Settings settings() {
    Settings settings = settings_with_cache();
    settings.driver_path = mock::driver_path();
    return settings;
  }

  NodeId total_of(NodeId x) { return graph.reduce(x, Reducer::Sum, {0}).front(); }
  NodeId spread(NodeId total) { return graph.expand(total, {length}); }
  NodeId running_sums() { return graph.scan(row, Reducer::Sum, 0).front(); }
  NodeId shares() { return graph.apply(ScalarOp::Div, {row, spread(total_of(row))}); }

  // Is for a device of four multiprocessors, with clusters of up to four blocks.
  Program finish(NodeId result, ProgramOptions options = {}) {
    options.device = device_named("tiny");
    return {runtime, std::move(graph).finish({graph.store(result, {1})}), options};
  }

  // A word for each launch but those that clear memory.
  std::vector<std::string> call(const Program& program, std::int64_t size) {
    driver.launches.clear();
    external_calls = 0;
    EXPECT_THAT(host.run(program, {host.counting(4), host.counting(size)}, {.ordinal = 0}).front().sizes,
                ElementsAre(size));
    EXPECT_EQ(external_calls, 1);
    std::vector<std::string> words;
    for (const auto& [kernel, shape, stream, context] : driver.launches) {
      if (kernel == "clear") continue;
      words.push_back(shape.cooperative          ? "cooperative"
                      : shape.cluster_blocks > 1 ? concat("cluster of ", shape.cluster_blocks)
                                                 : kernel);
    }
    return words;
  }

  void TearDown() override { EXPECT_EQ(host.references, 0); }

  mock::DriverState& driver = mock::driver();
  Runtime runtime{settings()};
  GraphBuilder graph;
  const Expr length = graph.new_symbol();
  NodeId row{};
  HeapHost host;
  int external_calls = 0;
};

const auto update = StartsWith("pointwise"), total = StartsWith("reduction");
const auto with_cooperative_scan = ElementsAre(update, total, "cooperative");
const auto with_ordinary_scan = ElementsAre(update, total, StartsWith("scan_totals"), StartsWith("scan"));

TEST_F(Sharing, PeersEndCooperationEvenIfTheyComeAfterCompiling) {
  const Program program = finish(running_sums());
  EXPECT_THAT(call(program, 250'000), with_cooperative_scan);
  host.peers = 1;
  EXPECT_THAT(call(program, 240'000), with_ordinary_scan);
  EXPECT_THAT(call(program, 250'000), with_ordinary_scan);
}

TEST_F(Sharing, PeersEndCooperationEvenIfTheyComeDuringACompileInTheBackground) {
  const Program program = finish(running_sums(), {.specialise = Specialisation::Background});
  call(program, 250'000);
  host.peers = 1;
  for (bool is_done = false; !is_done;) {
    is_done = background::wait_briefly();
    EXPECT_THAT(call(program, 250'000), Not(Contains("cooperative")));
  }
}

TEST_F(Sharing, TheOptionAllowsCooperationAmongPeers) {
  host.peers = 1;
  EXPECT_THAT(call(finish(running_sums(), {.cooperative = true}), 250'000), with_cooperative_scan);
}

TEST_F(Sharing, TheOptionForbidsCooperationWithoutPeers) {
  EXPECT_THAT(call(finish(running_sums(), {.cooperative = false}), 250'000), with_ordinary_scan);
}

TEST_F(Sharing, ARefusedCallGoesOnFromItsStepEvenAtOtherSizesThanItWasCompiledFor) {
  const Program program = finish(running_sums());
  EXPECT_THAT(call(program, 250'000), with_cooperative_scan);
  driver.stream_multiprocessors = 1;
  EXPECT_THAT(call(program, 240'000), with_ordinary_scan);
  driver.stream_multiprocessors = 132;
  EXPECT_THAT(call(program, 250'000), with_ordinary_scan);
}

TEST_F(Sharing, ARefusalWhileTuningStepsDownToo) {
  driver.stream_multiprocessors = 1;
  const std::vector<std::string> launches = call(finish(running_sums(), {.autotune = true}), 250'000);
  EXPECT_THAT(launches, Not(Contains("cooperative")));
  EXPECT_THAT(launches.back(), StartsWith("scan"));
}

TEST_F(Sharing, RefusedClustersAndThenARefusedGridStepDownInOneCall) {
  const Program program = finish(shares());
  EXPECT_THAT(call(program, 30'000), ElementsAre(update, total, StartsWith("cluster")));
  driver.stream_multiprocessors = driver.resident_blocks = 1;
  for (int again = 0; again < 2; ++again) {
    EXPECT_THAT(call(program, 30'000),
                ElementsAre(update, total, StartsWith("inner_persistent"), StartsWith("pointwise")));
  }
}

TEST_F(Sharing, AGreenContextIsNotEvenOfferedAGridOrALargeCluster) {
  const Program program = finish(shares());
  EXPECT_THAT(call(program, 30'000), Contains("cluster of 4"));
  driver.streams_are_green = true;
  EXPECT_THAT(call(program, 30'000), AllOf(Not(Contains("cluster of 4")), Not(Contains("cooperative"))));
}

TEST_F(Sharing, AnyOtherFailureOfALaunchIsAnError) {
  const Program program = finish(running_sums());
  driver.launch_status = 720;
  EXPECT_THAT([&] { call(program, 250'000); }, throws_with<SystemError>("launching pointwise", "720"));
}

TEST_F(Sharing, AnExportNeedsNoMoreThanTheSmallestGpuOfItsArchitectureHas) {
  const Program program = finish(shares());
  for (const auto& [size, plan] : {std::pair(1 << 18, "16 blocks in a cluster"), {1 << 24, "cooperative"}}) {
    const std::array<std::int64_t, 1> symbols = {size};
    EXPECT_THAT(program.explain(symbols, {}, device_named("sm_90")).kernels.back().plan, HasSubstr(plan));
    EXPECT_THAT(program.export_source(symbols, device_named("sm_90")).files.at("program.cu"),
                AllOf(Not(HasSubstr("cooperative")), Not(HasSubstr("cluster_blocks = 16"))));
  }
}

}  // namespace
}  // namespace warpweld
