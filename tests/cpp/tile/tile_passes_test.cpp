// Each pass on a small program, which is compared as text. Nothing is compiled.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/error.h"
#include "tile/crews.h"
#include "tile/invariants.h"
#include "tile/passes/passes.h"
#include "tile/print.h"

namespace warpweld::tile {
namespace {

using namespace statement;
using testing::HasSubstr;
using testing::Not;
using testing::Optional;
using testing::ThrowsMessage;

Term operator+(const Term& a, const Term& b) { return tile::apply(ScalarOp::Add, {a, b}); }
Term operator-(const Term& a, const Term& b) { return tile::apply(ScalarOp::Sub, {a, b}); }
Term operator*(const Term& a, int b) { return tile::apply(ScalarOp::Mul, {a, integer(b)}); }
Term below(const Term& a, int b) { return tile::apply(ScalarOp::Less, {a, integer(b)}); }

const Term thread = thread_index(0), one = integer(1);

// A block of 128 threads on an H100, whose arguments are aligned and do not overlap.
class TilePasses : public testing::Test {
 protected:
  BufferId declare(Scope scope, std::string name, const Shape& shape, DType dtype = DType::Float32) {
    const BufferId id = draft.add_buffer(std::move(name), scope, dtype, shape, {});
    Buffer& buffer = draft.function.buffers.back();
    buffer.is_declared = true;
    for (std::size_t axis = 0; scope == Scope::Global && axis < shape.size(); ++axis)
      buffer.strides.push_back(product(std::span(buffer.shape).subspan(axis + 1)));
    return id;
  }

  template <class Body>
  Statement parallel(int extent, const Body& body) {
    const VariableId i = draft.add_variable("i");
    return {Parallel{{i}, {integer(extent)}, body(draft.read(i))}};
  }

  Statement assign(BufferId target, const Term& index, BufferId source, const Term& from) const {
    return {Store{target, {index}, draft.load(source, {from})}};
  }

  Statement copy(BufferId source, const Term& corner, BufferId target) const {
    return {Copy{{source, {{corner}}}, draft.whole(target)}};
  }

  // The body after these passes.
  std::string run(std::initializer_list<void (*)(Draft&)> passes, Block body) {
    draft.function.body = std::move(body);
    draft.uses = buffer_uses(draft.function);
    draft.is_restrict.resize(draft.uses.size(), true);
    for (const auto pass : passes) {
      pass(draft);
      EXPECT_EQ(find_flaw(draft), std::nullopt);
    }
    return to_string(draft.function, draft.function.body);
  }

  std::string product_of(DType dtype) {
    const BufferId a = declare(Scope::Shared, "a", {64, 64}, dtype),
                   b = declare(Scope::Shared, "b", {64, 64}, dtype);
    const Region c = draft.whole(declare(Scope::Fragment, "c", {64, 64}));
    return run({choose_products},
               {{Fill{c, integer(0)}}, {Gemm{draft.whole(a), draft.whole(b), c, false, true}}});
  }

  std::string pipeline() {
    const VariableId k = draft.add_variable("k");
    const Statement use = parallel(128, [&](const Term& i) { return Block{assign(y, i, s, i)}; });
    const Block body = {copy(x, draft.read(k) * 128, s), use};
    return run({pipeline_loops}, {{For{k, integer(0), integer(8), one, LoopKind::Pipelined, 2, body}}});
  }

  Device device = device_named("sm_90");
  Facts facts;
  Draft draft{.function = {.name = "test", .grid = {one}}, .device = device, .facts = facts};
  const BufferId x = declare(Scope::Global, "x", {1024}), y = declare(Scope::Global, "y", {1024});
  const BufferId s = declare(Scope::Shared, "s", {128});
};

TEST_F(TilePasses, NormalisedLoopsCountFromZeroAndIndicesStandWhereTheyAreUsed) {
  const VariableId k = draft.add_variable("k"), at = draft.add_variable("at");
  const Block body = {{Let{at, draft.read(k) * 64}}, {Store{y, {draft.read(at)}, one}}};
  EXPECT_EQ(run({normalise}, {{For{k, integer(2), integer(10), integer(4), LoopKind::Serial, 0, body}}}),
            "for k in serial((10 - 2 - 1) // 4 + 1):\n"
            "  y[(2 + k * 4) * 64] = 1\n");
}

TEST_F(TilePasses, ACopyIntoAThreadsOwnArrayIsItsOwnLoop) {
  const BufferId own = declare(Scope::Local, "own", {4});
  EXPECT_EQ(run({expand_private_copies}, {copy(x, thread * 4, own)}),
            "for i in vectorized(4):\n"
            "  own[i] = x[thread.x * 4 + i]\n");
}

TEST_F(TilePasses, IndicesAreWideOnlyIfOneNeedsIt) {
  run({choose_index_width}, {{Store{y, {thread}, one}}});
  EXPECT_EQ(draft.index_dtype, DType::Int32);
  run({choose_index_width}, {{Store{declare(Scope::Global, "vast", {1LL << 32}), {thread}, one}}});
  EXPECT_EQ(draft.index_dtype, DType::Int64);
}

TEST_F(TilePasses, OnlyAnIndexThatIsSureToBeNegativeWrapsAndOnlyByTheRule) {
  const Block body = {assign(y, thread - one, x, integer(-1) - thread)};
  EXPECT_EQ(run({wrap_negative_indices}, body), "y[thread.x - 1] = x[-1 - thread.x]\n");
  draft.function.rules.wraps_negative_indices = true;
  EXPECT_EQ(run({wrap_negative_indices}, body), "y[thread.x - 1] = x[-1 - thread.x + 1024]\n");
}

TEST_F(TilePasses, TheThreadsMakeAStartedCopyThatIsNotAligned) {
  draft.function.barriers = {1};
  const auto from = [&](int start) {
    return run({settle_started_copies}, {{StartCopy{*as<Copy>(copy(x, integer(start), s)), integer(0)}}});
  };
  EXPECT_EQ(from(4), "start_copy(x[4], s, barrier=0)\n");
  EXPECT_EQ(from(1), "copy(x[1], s)\nsynchronize()\n");
}

TEST_F(TilePasses, ALoopThatOnlyCopiesBecomesACopy) {
  const Statement loop =
      parallel(128, [&](const Term& i) { return Block{assign(s, i, x, integer(512) + i)}; });
  EXPECT_EQ(run({recognise_copies}, {loop}), "copy(x[512 + 0:512 + 0 + 128], s)\n");
}

TEST_F(TilePasses, AGemmIsAWgmmaThatTakesOverTheClearing) {
  EXPECT_EQ(product_of(DType::Float16), "wgmma(a, b.T, c, clear=true)\n");
}

TEST_F(TilePasses, AGemmIsAnMmaOnAnA100) {
  device = device_named("sm_80");
  EXPECT_EQ(product_of(DType::Float16), "mma(a, b.T, c, clear=true)\n");
}

TEST_F(TilePasses, AGemmOfFloat32StaysOffTheTensorCores) {
  EXPECT_THAT(product_of(DType::Float32), HasSubstr("fma("));
}

TEST_F(TilePasses, APipelineFetchesAheadByTma) {
  EXPECT_EQ(pipeline(),
            "fetch(ring=0, turn=0, if=0 < 8) with k = 0: copy(x[k * 128], s)\n"
            "for k in pipelined(8, stages=2):\n"
            "  fetch(ring=0, turn=k + 1, if=k + 1 < 8) with k = k + 1: copy(x[k * 128], s)\n"
            "  await(ring=0, turn=k, s)\n"
            "  for i in parallel(128):\n"
            "    y[i] = s[i]\n"
            "  release(ring=0, turn=k, after_loads)\n");
  EXPECT_TRUE(draft.rings.at(0).is_bulk);
  EXPECT_EQ(draft.stages_of(s), 2);
}

TEST_F(TilePasses, APipelineUsesCpAsyncOnAnA100) {
  device = device_named("sm_80");
  pipeline();
  EXPECT_FALSE(draft.rings.at(0).is_bulk);
}

TEST_F(TilePasses, ACopyByTmaIsAwaitedAtItsFirstUse) {
  EXPECT_EQ(run({use_tma}, {copy(x, integer(0), s), {Store{y, {one}, one}}, assign(y, thread, s, thread)}),
            "fetch(ring=0, turn=0): copy(x[0], s)\n"
            "y[1] = 1\n"
            "await(ring=0, turn=0, s)\n"
            "y[thread.x] = s[thread.x]\n");
}

TEST_F(TilePasses, AnAccessThatIsSureToLeaveATileIsAnError) {
  const Statement loop = parallel(128, [&](const Term& i) { return Block{assign(s, i + one, x, i)}; });
  EXPECT_THAT([&] { run({check_bounds}, {loop}); },
              ThrowsMessage<UserError>(HasSubstr("index 128 is outside")));
}

TEST_F(TilePasses, AFragmentThatIsReadInTwoOrdersMovesToSharedMemory) {
  const BufferId kept = declare(Scope::Fragment, "kept", {128}),
                 moved = declare(Scope::Fragment, "moved", {128});
  const auto fill = [&](const Term& i) { return Block{assign(kept, i, x, i), assign(moved, i, x, i)}; };
  const auto use = [&](const Term& i) {
    const Term both = draft.load(moved, {i}) + draft.load(moved, {integer(127) - i});
    return Block{{Store{y, {i}, draft.load(kept, {i}) + both}}};
  };
  run({infer_layouts}, {parallel(128, fill), parallel(128, use)});
  EXPECT_EQ(draft[kept].scope, Scope::Fragment);
  EXPECT_EQ(draft[moved].scope, Scope::Shared);
}

TEST_F(TilePasses, ABranchOfSomeThreadsIsCutWhereItNeedsABarrier) {
  const Block then = {assign(s, thread, x, thread), assign(y, thread, s, integer(63) - thread)};
  EXPECT_EQ(run({open_branches, place_shared_buffers, insert_barriers}, {{If{below(thread, 64), then}}}),
            "taken = thread.x < 64\n"
            "if taken:\n"
            "  s[thread.x] = x[thread.x]\n"
            "synchronize()\n"
            "if taken:\n"
            "  y[thread.x] = s[63 - thread.x]\n");
}

TEST_F(TilePasses, AnAtomicOfNoThreadHappensOnceUnlessTheRulesRepeatIt) {
  const Block body = {{Atomic{Combiner::Sum, y, {one}, one}}};
  EXPECT_EQ(run({single_out_effects}, body), "once:\n  atomic_sum(y[1], 1)\n");
  draft.function.rules.repeats_atomics = true;
  EXPECT_EQ(run({single_out_effects}, body), "atomic_sum(y[1], 1)\n");
}

TEST_F(TilePasses, TilesThatAreNotInUseTogetherShareMemory) {
  const BufferId beside = declare(Scope::Shared, "beside", {128}),
                 later = declare(Scope::Shared, "later", {128});
  run({place_shared_buffers}, {assign(s, thread, beside, thread), assign(y, thread, later, thread)});
  EXPECT_FALSE(draft.may_overlap(s, beside));
  EXPECT_TRUE(draft.may_overlap(s, later));
}

TEST_F(TilePasses, ABarrierStandsOnlyWhereAnElementChangesThreads) {
  EXPECT_EQ(run({place_shared_buffers, insert_barriers},
                {assign(s, thread, x, thread), assign(y, thread, s, thread),
                 assign(y, thread, s, integer(127) - thread)}),
            "s[thread.x] = x[thread.x]\n"
            "y[thread.x] = s[thread.x]\n"
            "synchronize()\n"
            "y[thread.x] = s[127 - thread.x]\n");
}

TEST_F(TilePasses, OnlyWholeWarpgroupsAreACrew) {
  draft.function.threads = {384, 1, 1};
  draft.function.is_specialised = true;
  const auto split_at = [&](int first) {
    const Block work = {{Store{y, {thread}, one}}};
    return run({[](Draft& each) { each.function = with_crews(each.function); }},
               {{If{below(thread, first), work, work}}});
  };
  EXPECT_EQ(split_at(128),
            "crew threads 0:128:\n  y[thread.x] = 1\ncrew threads 128:384:\n  y[thread.x] = 1\n");
  EXPECT_THAT(split_at(96), Not(HasSubstr("crew")));
}

TEST_F(TilePasses, TheVerifierFindsWhatAFaultyPassWouldLeave) {
  const auto flaw_of = [&](Statement statement) {
    run({}, {std::move(statement)});
    return find_flaw(draft);
  };
  EXPECT_THAT(flaw_of({Store{y, {draft.read(draft.add_variable("i"))}, one}}),
              Optional(HasSubstr("not bound")));
  EXPECT_THAT(flaw_of({Store{y, {one, one}, one}}), Optional(HasSubstr("1 axes and 2 indices")));
  EXPECT_THAT(flaw_of({Break{}}), Optional(HasSubstr("in no loop")));
  EXPECT_THAT(flaw_of({Release{.ring = 3, .turn = one}}), Optional(HasSubstr("no ring 3")));
}

}  // namespace
}  // namespace warpweld::tile
