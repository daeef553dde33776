// Each of the emulator's checks, tripped by a faulty kernel.
#include <cfenv>

#include "emulator/emulator.h"
#include "emulator/machines.h"

namespace warpweld {
namespace {

using emulator::Fault;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// Runs the body of a kernel that has an input of 62 ints, an output of 256, a shared tile of 64 and a
// barrier.
class Checks : public testing::Test {
 protected:
  std::vector<std::string> run(const std::string& body, const LaunchShape& shape = grid(1, 64)) {
    return run_kernel(Machine::Emulator,
                      concat("__shared__ __align__(128) int tile[64]; __shared__ u64 barrier; ",
                             "KERNEL(const int* x, int* out) {\n", body, "\n}"),
                      shape, {input(x, x_offset), output(out)});
  }

  auto running(const std::string& body, const LaunchShape& shape = grid(1, 64)) {
    return [=, this] { run(body, shape); };
  }

  static LaunchShape clusters_of_two() {
    return {.blocks = {2, 1, 1}, .threads = {32, 1, 1}, .cluster_blocks = 2};
  }

  const std::string with_barrier = "if (t == 0) barrier_init(&barrier, 1); proxy_fence(); __syncthreads();";
  std::vector<int> x = counting(62), out = std::vector<int>(256);
  std::size_t x_offset = 0;
};

template <class... Parts>
auto one_race_with(const Parts&... parts) {
  return ElementsAre(AllOf(HasSubstr("data race"), HasSubstr(parts)...));
}

TEST_F(Checks, AReadOutOfBoundsNamesTheKernelBlockThreadArgumentAndLine) {
  EXPECT_THAT(running("\nout[t] = x[blockIdx.x * 32 + t];", grid(2, 32)),
              throws_with<Fault>("out of bounds", "kernel 'k'", "block 1, thread 30", "byte 248 of 'x'",
                                 "test.cu:3"));
}

TEST_F(Checks, InlinedCodeIsReportedWithItsCaller) {
  EXPECT_THAT(running("barrier_arrive(&barrier);"),
              throws_with<Fault>("no barrier has been initialised", "test.cu:2, in async_copy.cuh:"));
}

TEST_F(Checks, EverySpaceHasBounds) {
  EXPECT_THAT(running("out[t - 1] = 1;"), throws_with<Fault>("out of bounds", "write", "byte -4 of 'out'"));
  EXPECT_THAT(running("tile[t + 1] = 1; out[t] = tile[x[0]];"),
              throws_with<Fault>("out of bounds", "byte 256 of shared memory"));
  EXPECT_THAT(running("int a[4] = {t, x[1], x[2], x[3]}; out[t] = a[x[4]];"),
              throws_with<Fault>("out of bounds", "local memory"));
}

// `maybe` is x[t] in the first 40 threads, and unwritten in the others.
const std::string with_maybe = R"(int maybe;
    asm volatile("{ .reg .pred p; .reg .b32 r; setp.lt.s32 p, %1, 40; @p ld.global.b32 r, [%2]; mov.b32 %0, r; }"
                 : "=r"(maybe) : "r"(t), "l"(x + t));)";

TEST_F(Checks, AnUnwrittenRegisterMustNotDecideAResultAnAddressOrABranch) {
  for (const char* use :
       {"out[t] = maybe * 3 + 1;", "out[t] = x[maybe & 7];", "tile[maybe & 63] = 1; out[t] = tile[x[0]];",
        "if (maybe > 4) atomicAdd(out, 1);", "out[t] = maybe == 2 ? x[0] : x[1];",
        "((float*)out)[t] = __int_as_float(maybe) + 1;", "((long long*)out)[t] = maybe * 5ll + x[0];",
        "int sum = 0; for (int i = 0; i < x[5]; ++i) { out[t] = sum; sum += maybe; }"}) {
    SCOPED_TRACE(use);
    EXPECT_THAT(running(with_maybe + use),
                throws_with<Fault>("unwritten register", "probably r", "thread 4", "test.cu:4"));
  }
  EXPECT_THAT(running(with_maybe + "out[t] = __shfl_sync(~0u, maybe, 20);"),
              throws_with<Fault>("unwritten register", "thread 32"));
}

TEST_F(Checks, AnUnwrittenRegisterMayBeMovedPackedAndComputedWithIfItsBitsAreDropped) {
  for (const char* use :
       {"if (t < x[40]) out[t] = maybe + 1;", "out[t] = t < x[40] ? maybe + 1 : 0;",
        "out[t] = (maybe + 1) & -(t < x[40]);",
        "out[t] = __byte_perm(maybe + 1, 0, t < x[40] ? 0x3210 : 0x4444);",
        "out[t] = __shfl_sync(~0u, maybe + 1, t % 8) * x[0] + (t < 40 ? t + 1 : 0);",
        "tile[t] = maybe; __syncthreads(); if (t < 40) out[t] = tile[t ^ 1] + (t ^ 1) % 2 * -2 + 2;"}) {
    SCOPED_TRACE(use);
    std::ranges::fill(out, 0);
    run(with_maybe + use);
    EXPECT_EQ(out, tabulate(256, [](int i) { return i < 40 ? i + 1 : 0; }));
  }
}

TEST_F(Checks, AStoredVectorMayHaveAFillerButNoValueThatOnlySomeThreadsLack) {
  run(R"(asm volatile("{ .reg .b32 filler; st.global.v2.b32 [%0], {%1, filler}; st.global.b32 [%0+4], %1; }"
                      :: "l"(out + 2 * t), "r"(7) : "memory");)");
  EXPECT_EQ(out[1], 7);
  EXPECT_THAT(running(with_maybe + R"(asm volatile("st.global.v2.b32 [%0], {%1, %1};"
                                                   :: "l"(out + 2 * t), "r"(maybe) : "memory");)"),
              throws_with<Fault>("unwritten register"));
}

TEST_F(Checks, AnInputIsReadOnly) {
  EXPECT_THAT(running("const_cast<int*>(x)[0] = 1;"), throws_with<Fault>("read-only", "'x'"));
}

TEST_F(Checks, AnAlignedVectorMayOverhangAnArgumentAndFindsPoisonThere) {
  x_offset = 4;
  run("((int4*)out)[t] = ((const int4*)(x - 1))[t];", grid(1, 16));
  EXPECT_EQ(std::vector(out.begin(), out.begin() + 64),
            tabulate(64, [](int i) { return i == 63 ? -1 : i - 1; }));
  EXPECT_THAT(running("((int4*)out)[t] = ((const int4*)(x - 1))[t];", grid(1, 17)),
              throws_with<Fault>("out of bounds", "thread 16"));
}

TEST_F(Checks, AStoreMayNotOverhang) {
  out.resize(6);
  EXPECT_THAT(running("((int4*)out)[t] = make_int4(t, t, t, t);", grid(1, 2)),
              throws_with<Fault>("out of bounds", "thread 1"));
}

TEST_F(Checks, AccessesAndBulkCopiesMustBeAligned) {
  EXPECT_THAT(running("*(int4*)out = *(const int4*)(x + 2);"),
              throws_with<Fault>("misaligned", "byte 8 of 'x'", "16"));
  EXPECT_THAT(running(with_barrier + "bulk_load(tile, x + 1, 16, &barrier);"),
              throws_with<Fault>("misaligned", "byte 4 of 'x'"));
  EXPECT_THAT(running(with_barrier + "bulk_load(tile, x, x[24], &barrier);"),
              throws_with<Fault>("misaligned", "24 bytes"));
}

TEST_F(Checks, ABoxMustBeAlignedAtBothEnds) {
  const auto loading = [&](int shared_offset, int column) {
    return [=, this] {
      run_kernel(Machine::Emulator, R"(KERNEL(const __grid_constant__ TensorMap map, int offset, int column) {
                   __shared__ __align__(128) int tile[64]; __shared__ u64 barrier;
                   barrier_init(&barrier, 1); tensor_load(tile + offset, map, &barrier, column, 0);
                 })",
                 grid(1, 1),
                 {MapArgument{input(x), {DType::Int32, nullptr, {8, 4}, {32}, {4, 4}}},
                  by_value(shared_offset), by_value(column)});
    };
  };
  EXPECT_THAT(loading(4, 0), throws_with<Fault>("misaligned", "128"));
  EXPECT_THAT(loading(0, 1), throws_with<Fault>("misaligned box", "element 1"));
}

TEST_F(Checks, ANonCoherentLoadMayNotMeetAWriteInEitherOrder) {
  EXPECT_THAT(running("out[t] = 1; __syncthreads(); out[64 + t] = __ldg(out + 63 - t);"),
              throws_with<Fault>("__restrict__", "'out'"));
  EXPECT_THAT(running("out[t] = __ldg(out + t) + 1;"), throws_with<Fault>("__restrict__", "'out'"));
  EXPECT_THAT(run("out[t] = __ldg(out + 64 + t) + 1;"), IsEmpty());
}

TEST_F(Checks, SharedMemoryStartsPoisonedInEveryBlock) {
  run("if (blockIdx.x == 0) tile[t] = 5; out[blockIdx.x] = tile[x[0]];", grid(2, 1));
  EXPECT_THAT(std::span(out).first(2), ElementsAre(5, -1));
}

TEST_F(Checks, AVectorCopyIsPoisonUntilItIsWaitedFor) {
  run("vector_load_async(tile, x); vector_commit(); out[0] = tile[1]; vector_wait(); out[1] = tile[1];",
      grid(1, 1));
  EXPECT_THAT(std::span(out).first(2), ElementsAre(-1, 1));
}

TEST_F(Checks, ABulkStoreReadsItsSourceUntilItIsWaitedFor) {
  EXPECT_THAT(run("tile[t] = 1; proxy_fence(); __syncthreads(); if (t == 0) { bulk_store(out, tile, 256); "
                  "bulk_commit(); }"
                  "__syncthreads(); if (t == 0) bulk_wait_read(); if (t == 40) tile[t] = 2;"),
              one_race_with("cp.async.bulk", "thread 40"));
}

TEST_F(Checks, APhaseTakesNoMoreArrivalsThanItExpects) {
  EXPECT_THAT(running(with_barrier + "barrier_expect(&barrier, 16);"),
              throws_with<Fault>("more arrivals", "mbarrier.arrive"));
}

TEST_F(Checks, DataMayNotOverlapABarrier) {
  EXPECT_THAT(running("barrier_init((u64*)tile, 1); tile[x[1]] = 0; barrier_arrive((u64*)tile);", grid(1, 1)),
              throws_with<Fault>("overwritten the barrier at byte 0"));
}

TEST_F(Checks, ABlockMustOutliveItsCopies) {
  EXPECT_THAT(running("if (t == 0) { bulk_store(out, tile, 16); bulk_commit(); }"),
              throws_with<Fault>("a copy from it is under way"));
  EXPECT_THAT(running(with_barrier +
                      "if (t == 0) { barrier_expect(&barrier, 16); bulk_load(tile, x, 16, &barrier); }"),
              throws_with<Fault>("a copy to it is under way"));
}

TEST_F(Checks, ABlockMustOutliveItsPeersReads) {
  EXPECT_THAT(
      running("tile[t] = t; __cluster_barrier_arrive(); __cluster_barrier_wait();"
              "out[blockIdx.x * 32 + t] = *(int*)__cluster_map_shared_rank(tile + t, blockIdx.x ^ 1);",
              clusters_of_two()),
      throws_with<Fault>("which has exited"));
}

TEST_F(Checks, AnIndexOutOfRangeIsAnIndexErrorAndOtherAssertionsAreFaults) {
  EXPECT_THAT(running(R"(if (t == 9) __assertfail("index out of range", "", 0, "", 1);)"),
              throws_with<IndexError>("index out of range", "thread 9"));
  EXPECT_THAT(running(R"(if (t == 9) __assertfail("n > 0", "", 0, "", 1);)"),
              throws_with<Fault>("assertion failed: n > 0"));
  EXPECT_THAT(running("if (t == 3) __trap();"), throws_with<Fault>("trapped", "thread 3"));
}

TEST_F(Checks, DivergentBarriersAreNamed) {
  EXPECT_THAT(running("if (t % 2) { __syncthreads(); out[t] = 1; }\nelse out[t] = __shfl_sync(~0u, t, 1);"),
              throws_with<Fault>("divergent", "bar.sync", "shfl.sync"));
  EXPECT_THAT(running("out[t] = __shfl_sync(0xffff, t, 0);"),
              throws_with<Fault>("missing from the mask", "thread 16"));
}

TEST_F(Checks, ADeadlockSaysWhoWaitsForWhat) {
  EXPECT_THAT(running(with_barrier + "if (t == 0) { barrier_expect(&barrier, 48); bulk_load(tile, x, 32, "
                                     "&barrier); } barrier_wait(&barrier, 0);"),
              throws_with<Fault>("deadlock", "try_wait", "lacks 0 arrivals and 16 bytes"));
  EXPECT_THAT(running(R"(asm volatile("bar.sync %0, 64;" :: "r"(t / 32));)"),
              throws_with<Fault>("deadlock", "barrier 1 of block 0 has 1 of 2 warps"));
}

TEST_F(Checks, OnlyACooperativeGridMayWaitForALaterBlock) {
  const std::string waits =
      "if (blockIdx.x == 0) { while (!atomicOr(out, 0) && !((volatile int*)out)[1]) {} } else atomicAdd(out, "
      "1);";
  LaunchShape shape = grid(2, 1);
  EXPECT_THAT(running(waits, shape), throws_with<Fault>("deadlock", "block 0"));
  shape.cooperative = true;
  EXPECT_THAT(run(waits, shape), IsEmpty());
}

TEST_F(Checks, WarpgroupsCannotTakeMoreRegistersThanOthersGiveUp) {
  const auto taking = [&](int registers) {
    return [=, this] {
      run_kernel(Machine::Emulator,
                 concat(R"(#include "wgmma.cuh"
                 extern "C" __global__ __launch_bounds__(384, 1) void k(int* out) {
                   if (t >= 256) { give_up_registers<24>(); } else { take_registers<)",
                        registers, ">(); out[t] = 1; } }"),
                 grid(1, 384), {output(out)});
    };
  };
  taking(240)();
  EXPECT_THAT(out, testing::Each(1));
  EXPECT_THAT(taking(248), throws_with<Fault>("deadlock", "setmaxnreg"));
}

TEST_F(Checks, AMissingBarrierIsARaceThatNamesBothAccesses) {
  EXPECT_THAT(
      run("tile[t] = t;\nout[t] = tile[t ^ 32];"),
      one_race_with("shared memory", "write by block 0", "read by block 0", "test.cu:2", "test.cu:3"));
  EXPECT_THAT(run("tile[t] = t; __syncthreads(); out[t] = tile[0]; tile[t] = 1;"),
              one_race_with("shared memory"));
  EXPECT_THAT(run("tile[t] = t; __syncthreads(); out[t] = tile[0]; __syncthreads(); tile[t] = 1;"),
              IsEmpty());
}

TEST_F(Checks, TheLanesOfAWarpRaceUnlessTheySynchronise) {
  EXPECT_THAT(run("tile[t] = t; out[t] = tile[t ^ 1];"), one_race_with("shared memory"));
  EXPECT_THAT(run("tile[t] = t; __syncwarp(); out[t] = tile[t ^ 1];"), IsEmpty());
  EXPECT_THAT(run("tile[t] = t; __syncwarp(); out[t] = tile[t ^ 32];"), one_race_with("shared memory"));
}

TEST_F(Checks, BlocksRaceInGlobalMemoryUnlessTheyWriteTheSameOrAtomically) {
  EXPECT_THAT(run("out[t] = blockIdx.x;", grid(2, 32)),
              one_race_with("byte 0 of 'out'", "block 0, thread 0", "block 1, thread 0"));
  EXPECT_THAT(run("out[t] = 7;", grid(2, 32)), IsEmpty());
  EXPECT_THAT(run("atomicAdd(out, 1);", grid(2, 32)), IsEmpty());
}

TEST_F(Checks, RacesAreExactToTheByte) {
  const std::string wide_store = "if (t == 0) *(int4*)out = make_int4(x[1], x[2], x[3], x[4]);";
  EXPECT_THAT(run(wide_store + "((char*)out)[16 + t] = 9;"), IsEmpty());
  EXPECT_THAT(run(wide_store + "((char*)out)[14 + t] = 9;"), one_race_with("byte 15 of 'out'"));
}

TEST_F(Checks, AFlagOrdersDataOnlyBetweenTwoFences) {
  const auto message = [&](const std::string& release, const std::string& acquire) {
    return run(concat("if (blockIdx.x == 0) { out[1] = 5;", release, "atomicAdd(out, 1); }",
                      "else if (atomicAdd(out, 0)) {", acquire, "out[2] = out[1]; }"),
               grid(2, 1));
  };
  EXPECT_THAT(message("__threadfence();", "__threadfence();"), IsEmpty());
  EXPECT_THAT(message("", "__threadfence();"), one_race_with("byte 4 of 'out'"));
  EXPECT_THAT(message("__threadfence();", ""), one_race_with("byte 4 of 'out'"));
}

TEST_F(Checks, AFenceForABlockOrdersItsWarpsButNoOtherBlock) {
  const auto message = [&](const std::string& release, const std::string& acquire, const LaunchShape& shape) {
    out[0] = 0;
    return run(concat("if (blockIdx.x + t == 0) { out[1] = 5;", release, "(); atomicAdd(out, 1); }",
                      "else if (t % 32 == 0 && atomicAdd(out, 0)) {", acquire, "(); out[2] = out[1]; }"),
               shape);
  };
  EXPECT_THAT(message("__threadfence_block", "__threadfence_block", grid(1, 64)), IsEmpty());
  EXPECT_THAT(message("__threadfence_block", "__threadfence", grid(2, 1)), one_race_with("byte 4 of 'out'"));
  EXPECT_THAT(message("__threadfence", "__threadfence_block", grid(2, 1)), one_race_with("byte 4 of 'out'"));
}

TEST_F(Checks, ADependentLaunchMustWaitBeforeItUsesAnArgument) {
  const LaunchShape shape = {.threads = {64, 1, 1}, .dependent = true};
  const std::string first_warp_waits = R"(if (t < 32) asm volatile("griddepcontrol.wait;" ::: "memory");)";
  EXPECT_THAT(run(first_warp_waits + "out[t] = 1;", shape),
              one_race_with("previous launch", "'out'", "thread 32"));
  EXPECT_THAT(run(first_warp_waits + "__syncthreads(); out[t] = 1;", shape), IsEmpty());
}

TEST_F(Checks, OnlyItsOwnBarrierOrdersABulkLoad) {
  const std::string load =
      with_barrier + "if (t == 0) { barrier_expect(&barrier, 64); bulk_load(tile, x, 64, &barrier); }";
  EXPECT_THAT(run(load + "__syncthreads(); out[t] = tile[3]; barrier_wait(&barrier, 0);"),
              one_race_with("an asynchronous copy"));
  EXPECT_THAT(run(load + "barrier_wait(&barrier, 0); out[t] = tile[3];"), IsEmpty());
}

TEST_F(Checks, AStageMayNotBeRefilledWhileItIsRead) {
  EXPECT_THAT(
      run(with_barrier +
          "for (int i = 0; i < x[2]; ++i) {"
          "if (t == 32) { barrier_expect(&barrier, 64); bulk_load(tile, x, 64, &barrier); } __syncthreads();"
          "if (t < 32) { barrier_wait(&barrier, i & 1); out[t] += tile[3]; } }"),
      testing::Contains(HasSubstr("an asynchronous copy")));
}

TEST_F(Checks, ABarriersInitialisationMustPrecedeItsUse) {
  EXPECT_THAT(run("if (t == 0) barrier_init(&barrier, 1); if (t == 32) barrier_arrive(&barrier);"),
              one_race_with("mbarrier.init"));
}

TEST_F(Checks, ABulkStoreNeedsAProxyFenceAfterOrdinaryWrites) {
  EXPECT_THAT(run("tile[t] = t; __syncthreads(); if (t == 0) { bulk_store(out, tile, 256); bulk_commit(); "
                  "bulk_wait(); }"),
              one_race_with("no fence.proxy.async"));
}

TEST_F(Checks, ABulkLoadNeedsAProxyFenceAfterOrdinaryReadsAndWrites) {
  const auto refill = [&](const std::string& use) {
    return run(concat(with_barrier, use, "__syncthreads();",
                      "if (t == 0) { barrier_expect(&barrier, 64); bulk_load(tile, x, 64, &barrier); }",
                      "barrier_wait(&barrier, 0);"));
  };
  EXPECT_THAT(refill("out[t] = tile[t];"), one_race_with("no fence.proxy.async", "read by block 0"));
  EXPECT_THAT(refill("tile[t] = 7;"), one_race_with("no fence.proxy.async", "write by block 0"));
  EXPECT_THAT(refill("out[t] = tile[t]; proxy_fence();"), IsEmpty());
}

TEST_F(Checks, AProxyFenceCoversOnlyTheMemoryThatItNames) {
  const auto reload = [&](const std::string& space) {
    return run(concat(with_barrier, R"(out[t] = t; asm volatile("fence.proxy.async)", space,
                      R"(;" ::: "memory"); __syncthreads();)",
                      "if (t == 0) { barrier_expect(&barrier, 64); bulk_load(tile, out, 64, &barrier); }",
                      "barrier_wait(&barrier, 0);"));
  };
  EXPECT_THAT(reload(".shared::cta"), one_race_with("no fence.proxy.async", "'out'"));
  EXPECT_THAT(reload(".global"), IsEmpty());
}

TEST_F(Checks, AnElectionDoesNotOrderTheLanesAccesses) {
  const auto send = [&](const std::string& fence) {
    return run(concat("tile[t] = t;", fence,
                      "(); if (elected()) { bulk_store(out, tile, 128); bulk_commit(); bulk_wait(); }"),
               grid(1, 32));
  };
  EXPECT_THAT(send("proxy_fence"), one_race_with("no synchronisation"));
  EXPECT_THAT(send("warp_proxy_fence"), IsEmpty());
}

TEST_F(Checks, OnlyAnAcquisitionForTheClusterSeesAPeersStore) {
  const auto receive = [&](const std::string& wait) {
    return run(concat(R"(if (t == 0) { barrier_init(&barrier, 1); barrier_expect(&barrier, 4); }
      __cluster_barrier_arrive(); __cluster_barrier_wait();
      const auto peer = [](void* own) { return SharedAddress(__cluster_map_shared_rank(own, blockIdx.x ^ 1)).bits; };
      if (t == 0) asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], 5, [%1];"
                               :: "r"(peer(tile)), "r"(peer(&barrier)) : "memory");)",
                      wait, "; out[blockIdx.x * 32 + t] = tile[0];"),
               clusters_of_two());
  };
  EXPECT_THAT(receive("barrier_wait(&barrier, 0)"), one_race_with("st.async"));
  EXPECT_THAT(receive(R"ptx(WW_SPIN_ON(".relaxed.cluster", Barrier(&barrier), 0))ptx"),
              one_race_with("st.async"));
  EXPECT_THAT(receive(R"ptx(WW_SPIN_ON(".acquire.cluster", Barrier(&barrier), 0))ptx"), IsEmpty());
  EXPECT_THAT(receive("barrier_wait_for_peers(&barrier, 0)"), IsEmpty());
}

TEST_F(Checks, ABarrierIsInitialisedOnce) {
  EXPECT_THAT(running("barrier_init(&barrier, 1); barrier_init(&barrier, 2);", grid(1, 1)),
              throws_with<Fault>("initialised again"));
}

TEST_F(Checks, ARelaxedClusterBarrierOrdersNothing) {
  const auto exchange = [&](const std::string& arrive) {
    return run(
        concat("tile[t] = t;", arrive, "(); __cluster_barrier_wait();",
               "out[blockIdx.x * 32 + t] = *(int*)__cluster_map_shared_rank(tile + t, blockIdx.x ^ 1);",
               "__cluster_barrier_arrive(); __cluster_barrier_wait();"),
        clusters_of_two());
  };
  EXPECT_THAT(exchange("__cluster_barrier_arrive"), IsEmpty());
  EXPECT_THAT(exchange("__cluster_barrier_arrive_relaxed"), one_race_with("shared memory of block"));
}

TEST_F(Checks, AProductReadsItsOperandsUntilItIsWaitedFor) {
  const auto overwriting = [&](const std::string& order) {
    return run_kernel(Machine::Emulator,
                      concat(R"(#include "wgmma.cuh"
        KERNEL(float* out) {
          __shared__ __align__(1024) int tile[256];
          float d[4] = {}; u32 a[4] = {};
          wgmma_fence(d);
          wgmma<f16, Major::K>(d, a, MatrixDescriptor(SharedTile<8>{tile}), true);
          wgmma_commit();)",
                             order, "if (t == 0) tile[0] = 1; out[t] = d[0]; }"),
                      grid(1, 128), {output(out)});
  };
  EXPECT_THAT(overwriting("wgmma_wait<0>(d); __syncthreads();"), IsEmpty());
  EXPECT_THAT(overwriting("__syncthreads(); wgmma_wait<0>(d);"), one_race_with("wgmma.mma_async"));
}

emulator::Module module_of(const std::string& body, const std::string& directives = "") {
  return emulator::Module(concat(".version 8.0\n.target sm_90\n.entry k(.param .u64 out) ", directives,
                                 "{\n.reg .b32 %r<4>; .reg .b64 address; ld.param.u64 address, [out];\n",
                                 body, "\n}"));
}

TEST(Ptx, ThatIsUnknownIsNamedWithItsLine) {
  const auto decoding = [](const std::string& body) { return [=] { module_of(body); }; };
  EXPECT_THAT(decoding("tex.1d.v4.s32.s32 %r0, %r1;"), throws_with<Fault>("'tex.1d.v4.s32.s32'", "line 5"));
  EXPECT_THAT(decoding("add.novel.s32 %r0, %r1, %r2;"), throws_with<Fault>("modifier .novel"));
  EXPECT_THAT(decoding("cvt.rn.e2m3x2.f32 %r0, %r1, %r2;"),
              throws_with<Fault>("'cvt.rn.e2m3x2.f32'", "type"));
  EXPECT_THAT(decoding("mov.u32 %r0, %clock;"), throws_with<Fault>("'%clock'"));
  EXPECT_THAT(decoding("call malloc;"), throws_with<Fault>("function 'malloc'"));
  EXPECT_THAT(decoding("call k;"), throws_with<Fault>("recursive"));
  EXPECT_THAT(decoding(".novel 3;"), throws_with<Fault>("'.novel'", "line 5"));
  EXPECT_THAT(decoding("add.s32 %r0, %r1;"), throws_with<Fault>("operand is missing"));
}

TEST(Ptx, ThatIsCutShortIsAFault) {
  const std::string whole =
      ".entry k(.param .u64 out) { .reg .b32 a; /* comment */ mov.b32 a, 0x10; @!a bra end; end: ret; }";
  for (std::size_t length = 1; length < whole.size(); ++length) {
    EXPECT_THROW(emulator::Module(whole.substr(0, length)), Fault) << length;
  }
}

TEST(Launches, ThatTheDeviceCouldNotHoldAreRefused) {
  const emulator::Module module = module_of("ret;", ".maxntid 256, 1, 1");
  void* pointer = nullptr;
  const std::array<void*, 1> parameters = {&pointer};
  const auto launching = [&](const LaunchShape& shape) {
    return [&, shape] { module.run("k", shape, parameters, {}, device_named("tiny")); };
  };
  EXPECT_THAT(launching(grid(0, 32)), throws_with<Fault>("empty"));
  EXPECT_THAT(launching(grid(1, 257)), throws_with<Fault>("257", "256"));
  EXPECT_THAT(launching({.blocks = {1, 65536, 1}}), throws_with<Fault>("too large"));
  EXPECT_THAT(launching({.shared_bytes = 40000}), throws_with<Fault>("40000 bytes of shared memory"));
  EXPECT_THAT(launching({.blocks = {8, 1, 1}, .cluster_blocks = 8}), throws_with<Fault>("allows 4"));
  EXPECT_THAT(launching({.blocks = {3, 1, 1}, .cluster_blocks = 2}), throws_with<Fault>("do not divide"));
  EXPECT_THAT(launching({.blocks = {33, 1, 1}, .threads = {256, 1, 1}, .cooperative = true}),
              throws_with<Fault>("holds 32"));
  EXPECT_THAT([&] { module.run("other", {}, parameters, {}, device_named("tiny")); },
              throws_with<Fault>("'other'"));
  EXPECT_THAT([&] { module.run("k", {}, {}, {}, device_named("tiny")); },
              throws_with<Fault>("takes 1 parameters"));
}

TEST(Launches, NeitherFollowNorChangeTheHostsRounding) {
  const emulator::Module module =
      module_of("add.f32 %r0, 0f3F800000, 0f30000000; st.global.f32 [address], %r0;");
  float sum = 0;
  void* pointer = &sum;
  std::fesetround(FE_UPWARD);
  module.run("k", {}, std::array<void*, 1>{&pointer},
             std::array{MemoryRange{"out", static_cast<std::byte*>(pointer), sizeof(sum), true}},
             device_named("tiny"));
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(sum, 1);
}

TEST(TensorMaps, ThatTheDriverRejectsAreRejected) {
  alignas(16) std::byte memory[32];
  const auto encoding = [](const TensorMapDescription& description) {
    return [=] { emulator::encode_tensor_map(description); };
  };
  EXPECT_THAT(encoding({DType::Float16, memory + 8, {8, 8}, {16}, {8, 8}}),
              throws_with<UserError>("address"));
  EXPECT_THAT(encoding({DType::Float16, memory, {8, 8}, {24}, {8, 8}}),
              throws_with<UserError>("stride of 24"));
  EXPECT_THAT(encoding({DType::Float16, memory, {8, 0}, {16}, {8, 8}}), throws_with<UserError>("size of 0"));
  EXPECT_THAT(encoding({DType::Float16, memory, {8, 8}, {16}, {8, 257}}), throws_with<UserError>("257"));
  EXPECT_THAT(encoding({DType::Float16, memory, {8, 8}, {16}, {4, 8}}), throws_with<UserError>("8 bytes"));
  EXPECT_THAT(encoding({DType::Float16, memory, {8, 8}, {16}, {32, 8}, 32}),
              throws_with<UserError>("wider than its swizzle"));
}

}  // namespace
}  // namespace warpweld
