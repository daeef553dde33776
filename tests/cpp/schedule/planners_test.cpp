// Which kernels a graph becomes, and under which plans. Nothing is compiled.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>

#include "fusion/partition.h"
#include "fusion/print.h"
#include "graph/builder.h"
#include "graph/passes.h"

namespace warpweld {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

class Planners : public testing::Test {
 protected:
  NodeId input(const Shape& shape, DType dtype = DType::Float32) {
    return builder.input(dtype, shape, contiguous_strides(shape));
  }

  NodeId sum(NodeId x, int axis) { return builder.reduce(x, Reducer::Sum, {axis}).front(); }

  NodeId normalised(NodeId x, int axis) {
    const Shape shape = builder[x].shape;
    Shape kept = shape;
    kept[axis] = 1;
    return builder.apply(ScalarOp::Div, {x, builder.expand(builder.reshape(sum(x, axis), kept), shape)});
  }

  // The scheduler of each kernel's best plan.
  std::vector<std::string_view> plan(NodeId result) {
    const NodeId stored = builder.store(result, contiguous_strides(builder[result].shape));
    graph = optimize(std::move(builder).finish({stored}));
    steps = partition(graph, target);
    std::vector<std::string_view> chosen;
    for (const auto& step : steps.steps)
      chosen.push_back(std::get<FusedStep>(step).schedule.plans.at(0).scheduler);
    return chosen;
  }

  const Schedule& schedule() const { return std::get<FusedStep>(steps.steps.at(0)).schedule; }

  std::vector<std::string> descriptions() const {
    std::vector<std::string> all;
    for (const Plan& each : schedule().plans) all.push_back(each.description);
    return all;
  }

  GraphBuilder builder;
  Device device = device_named("sm_90");
  Facts facts{{0, 0}};  // Each input starts on a 16-byte boundary.
  Target target{device, facts};
  Graph graph;
  Partition steps;
};

TEST_F(Planners, AChainOfElementwiseOperatorsIsOneKernelThatMovesEachTensorOnce) {
  const NodeId x = input({1000}), y = input({1000});
  EXPECT_THAT(plan(builder.apply(ScalarOp::Mul, {builder.apply(ScalarOp::Exp, {x}), y})),
              ElementsAre("pointwise"));
  EXPECT_EQ(std::get<FusedStep>(steps.steps[0]).bytes_moved, 3 * 4000);
}

TEST_F(Planners, LoadsThatRunAcrossTheStoresAreATranspose) {
  EXPECT_THAT(plan(builder.permute(input({1024, 1024}), {1, 0})), ElementsAre("transpose"));
}

TEST_F(Planners, AFinalSumIsAReductionAndEarlierSchedulersSayWhyNot) {
  EXPECT_THAT(plan(sum(input({1024, 1024}), 1)), ElementsAre("reduction"));
  EXPECT_THAT(to_string(steps), HasSubstr("not inner_persistent: "));
}

TEST_F(Planners, NormalisedRowsArePersistent) {
  EXPECT_THAT(plan(normalised(input({4096, 1024}), 1)), ElementsAre("inner_persistent"));
}

TEST_F(Planners, NormalisedColumnsArePersistentAndTheirPlansCanBeToldApart) {
  EXPECT_THAT(plan(normalised(input({1024, 4096}), 0)), ElementsAre("outer_persistent"));
  const std::vector<std::string> all = descriptions();
  EXPECT_GT(all.size(), 1U);
  EXPECT_EQ(std::set(all.begin(), all.end()).size(), all.size());
}

TEST_F(Planners, ALongRowIsSharedByAClusterOnAnH100) {
  plan(normalised(input({256, 131072}), 1));
  EXPECT_THAT(descriptions().front(), HasSubstr("cluster"));
}

TEST_F(Planners, NoPlanHasAClusterOnAnA100) {
  device = device_named("sm_80");
  plan(normalised(input({256, 131072}), 1));
  EXPECT_THAT(descriptions(), Each(Not(HasSubstr("cluster"))));
}

TEST_F(Planners, AGemmTakesItsEpilogue) {
  target.matmul = MatmulMode::Generated;
  const NodeId a = input({512, 256}, DType::Float16), b = input({256, 512}, DType::Float16);
  const NodeId product = builder.matmul(a, b, {}, DType::Float16, false);
  EXPECT_THAT(plan(builder.apply(ScalarOp::Abs, {product})), ElementsAre("matmul"));
}

}  // namespace
}  // namespace warpweld
