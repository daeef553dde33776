// What TMA and the tensor cores compute.
#include "emulator/machines.h"

namespace warpweld {
namespace {

using testing::ElementsAre;

class Copies : public OnEachMachine {};
INSTANTIATE_ON_EACH_MACHINE(Copies);

TEST_P(Copies, OfVectorsArriveGroupByGroupAndFillWithZeros) {
  std::vector<int> x = counting(8), out(8);
  run(R"(KERNEL(const int* x, int* out) {
        __shared__ __align__(16) int tile[8];
        vector_load_async(tile, x); vector_commit();
        vector_load_async(tile + 4, x + 4, 8); vector_commit();
        vector_wait<1>();
        for (int i = 0; i < 4; ++i) out[i] = tile[i];
        vector_wait<0>();
        for (int i = 4; i < 8; ++i) out[i] = tile[i];
      })",
      grid(1, 1), {input(x), output(out)});
  EXPECT_THAT(out, ElementsAre(0, 1, 2, 3, 4, 5, 0, 0));
}

TEST_P(Copies, OfWordsCanBeToldToIgnoreTheirSource) {
  std::vector<int> x = {1, 2, 3, 4}, out(4);
  run(R"(KERNEL(const int* x, int* out) {
        __shared__ int tile[4];
        asm volatile("{ .reg .pred p; setp.eq.s32 p, %2, 2; cp.async.ca.shared.global [%0], [%1], 4, p;"
                     "  cp.async.wait_all; }" :: "r"(SharedAddress(tile + t).bits), "l"(x + t), "r"(t) : "memory");
        out[t] = tile[t];
      })",
      grid(1, 4), {input(x), output(out)});
  EXPECT_THAT(out, ElementsAre(1, 2, 0, 4));
}

TEST_P(Copies, InBulkReachEveryBlockOfAMulticast) {
  std::vector<int> x = counting(32), out(64);
  run(R"(KERNEL(const int* x, int* out) {
        __shared__ __align__(16) int tile[32];
        __shared__ u64 barrier;
        if (t == 0) { barrier_init(&barrier, 1); barrier_expect(&barrier, 128); proxy_fence(); }
        __cluster_barrier_arrive(); __cluster_barrier_wait();
        if (blockIdx.x == 1 && t == 0) {
          asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                       " [%0], [%1], 128, [%2], 3;"
                       :: "r"(SharedAddress(tile).bits), "l"(x), "r"(SharedAddress(&barrier).bits) : "memory");
        }
        barrier_wait_for_peers(&barrier, 0);
        out[blockIdx.x * 32 + t] = blockIdx.x * 32 + tile[t];
        __cluster_barrier_arrive(); __cluster_barrier_wait();
      })",
      {.blocks = {2, 1, 1}, .threads = {32, 1, 1}, .cluster_blocks = 2}, {input(x), output(out)});
  EXPECT_EQ(out, counting(64));
}

TEST_P(Copies, InBulkRunThroughARingOfStages) {
  std::vector<int> x = counting(7 * 64), out(64);
  run(R"(KERNEL(const int* x, int* out) {
        __shared__ __align__(16) int tiles[2][64];
        __shared__ u64 full[2], empty[2];
        if (t < 2) { barrier_init(full + t, 1); barrier_init(empty + t, 2); proxy_fence(); }
        __syncthreads();
        for (int i = 0; i < 7; ++i) {
          if (t >= 64) {
            barrier_wait(empty + i % 2, i / 2 + 1 & 1);
            if (elected()) {
              barrier_expect(full + i % 2, 256);
              bulk_load(tiles[i % 2], x + 64 * i, 256, full + i % 2);
            }
          } else {
            barrier_wait(full + i % 2, i / 2 & 1);
            out[t] += tiles[i % 2][t];
            warp_proxy_fence();
            if (elected()) barrier_arrive(empty + i % 2);
          }
        }
      })",
      grid(1, 96), {input(x), output(out)});
  EXPECT_EQ(out, tabulate(64, [](int i) { return 7 * i + 21 * 64; }));
}

TEST_P(Copies, InBulkStoreAndAdd) {
  std::vector<float> stored(3 * 64), sums(64, 1);
  run(R"(KERNEL(float* stored, float* sums) {
        __shared__ __align__(16) float tile[64];
        tile[t] = t;
        proxy_fence(); __syncthreads();
        if (t != 0) return;
        bulk_store(stored + 64 * blockIdx.x, tile, 256);
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], 256;"
                     :: "l"(sums), "r"(SharedAddress(tile).bits) : "memory");
        bulk_commit(); bulk_wait_read();
      })",
      grid(3, 64), {output(stored), output(sums)});
  EXPECT_EQ(stored, tabulate(3 * 64, [](int i) { return static_cast<float>(i % 64); }));
  EXPECT_EQ(sums, tabulate(64, [](int i) { return static_cast<float>(3 * i + 1); }));
}

TEST_P(Copies, OfBoxesSwizzleFillWithZerosAndLeaveTheRestOfARowAlone) {
  for (const auto& [swizzle, columns] : {std::pair{0, 12}, {32, 8}, {64, 16}, {128, 32}, {128, 20}}) {
    SCOPED_TRACE(concat("swizzle ", swizzle, ", ", columns, " columns"));
    const int pitch = std::max(swizzle / 4, columns);
    std::vector<int> x = counting(16 * 9), out(512), expected(512, -2);
    for (int row = 0; row < 12; ++row) {
      for (int column = 0; column < columns; ++column) {
        const int plain = row * pitch + column,
                  place = swizzle == 0 ? plain : plain ^ plain / 32 % (swizzle / 16) * 4;
        expected[place] = row >= 2 && row < 11 && column + 4 < 14 ? (row - 2) * 16 + column + 4 : 0;
      }
    }
    const TensorMapDescription map{
        DType::Int32, nullptr, {14, 9}, {64}, {static_cast<std::uint32_t>(columns), 12}, swizzle};
    run(R"(KERNEL(const __grid_constant__ TensorMap map, int bytes, int* out) {
          __shared__ __align__(1024) int tile[512];
          __shared__ u64 barrier;
          tile[t] = -2;
          if (t == 0) { prefetch(map); barrier_init(&barrier, 1); }
          proxy_fence(); __syncthreads();
          if (t == 0) { barrier_expect(&barrier, bytes); tensor_load(tile, map, &barrier, 4, -2); }
          barrier_wait(&barrier, 0);
          out[t] = tile[t];
        })",
        grid(1, 512), {MapArgument{input(x), map}, by_value(12 * columns * 4), output(out)});
    EXPECT_EQ(out, expected);
  }
}

TEST_P(Copies, OfBoxesAreClippedWhenStored) {
  std::vector<int> out(3 * 12, -1);
  run(R"(KERNEL(const __grid_constant__ TensorMap map) {
        __shared__ __align__(128) int tile[32];
        tile[t] = t;
        proxy_fence(); __syncthreads();
        if (t == 0) { tensor_store(map, tile, 4, 1); bulk_commit(); bulk_wait(); }
      })",
      grid(1, 32), {MapArgument{output(out), {DType::Int32, nullptr, {8, 3}, {48}, {8, 4}}}});
  EXPECT_EQ(out,
            tabulate(36, [](int i) { return i >= 12 && i % 12 / 4 == 1 ? (i / 12 - 1) * 8 + i % 4 : -1; }));
}

TEST_P(Copies, OfBoxesAddInTheTypeOfTheirMap) {
  std::vector<float> out(8, 0.5F);
  run(R"(KERNEL(const __grid_constant__ TensorMap map) {
        __shared__ __align__(128) float tile[4];
        tile[t] = t;
        proxy_fence(); __syncthreads();
        if (t != 0) return;
        asm volatile("cp.reduce.async.bulk.tensor.1d.global.shared::cta.add.tile.bulk_group [%0, {4}], [%1];"
                     :: "l"(&map), "r"(SharedAddress(tile).bits) : "memory");
        bulk_commit(); bulk_wait();
      })",
      grid(2, 4), {MapArgument{output(out), {DType::Float32, nullptr, {8}, {}, {4}}}});
  EXPECT_THAT(out, ElementsAre(0.5, 0.5, 0.5, 0.5, 0.5, 2.5, 4.5, 6.5));
}

class Matrices : public OnEachMachine {
 protected:
  // Small integers, so that every sum is exact. The kernels compute the same.
  static constexpr char operands[] = R"(#include "wgmma.cuh"
      __device__ int a_at(int m, int k) { return (m * 5 + k * 3 + m * k) % 11 - 5; }
      __device__ int b_at(int k, int n) { return (n * 7 + k * 2 + n * k) % 13 - 6; }
      template <class T> __device__ void put(SharedAddress at, int value) {
        asm volatile("st.shared.b16 [%0], %1;" :: "r"(at.bits), "h"(narrow<T>(value).bits) : "memory");
      }
      template <int Count> __device__ void store(float* out, const float (&d)[Count]) {
        const int row = t / 32 * 16 + t % 32 / 4, column = t % 4 * 2;
        for (int i = 0; i < Count; ++i) {
          out[(row + fragment_row(i)) * 2 * Count + column + fragment_column(i)] = d[i];
        }
      }
  )";

  static std::vector<float> product(int rows, int columns, int depth) {
    return tabulate(rows * columns, [&](int i) {
      const int m = i / columns, n = i % columns;
      int sum = 0;
      for (int k = 0; k < depth; ++k)
        sum += ((m * 5 + k * 3 + m * k) % 11 - 5) * ((n * 7 + k * 2 + n * k) % 13 - 6);
      return static_cast<float>(sum);
    });
  }
};
INSTANTIATE_ON_EACH_MACHINE(Matrices);

TEST_P(Matrices, OfAWarpAreLoadedTransposedStoredAndMultiplied) {
  for (const std::string type : {"f16", "bf16"}) {
    std::vector<float> out(16 * 16);
    run(concat(operands, "using T = ", type, R"(;
        KERNEL(float* out) {
          __shared__ __align__(16) u16 left[16][16], right[16][16];
          for (int i = t; i < 256; i += 32) {
            put<T>(&left[i / 16][i % 16], a_at(i / 16, i % 16));
            put<T>(&right[i / 16][i % 16], b_at(i / 16, i % 16));
          }
          __syncwarp();
          u32 a[4], b[4];
          load_matrices(a, &left[t % 16][t / 16 * 8]);
          load_matrices_transposed(b, &right[t % 16][t / 16 * 8]);
          store_matrices(&left[t % 16][t / 16 * 8], b);
          __syncwarp();
          load_matrices_transposed(b, &left[t % 16][t / 16 * 8]);
          for (u32& matrix : b) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
          float d[8] = {};
          mma<T>(d, a, b); mma<T>(d + 4, a, b + 2);
          store(out, d);
        })"),
        grid(1, 32), {output(out)});
    EXPECT_EQ(out, product(16, 16, 16)) << type;
  }
}

TEST_P(Matrices, OfAWarpMayBeEightDeep) {
  std::vector<float> out(16 * 8);
  run(concat(operands, R"(KERNEL(float* out) {
        __shared__ __align__(16) u16 left[16][8], right[8][8];
        for (int i = t; i < 128; i += 32) put<f16>(&left[i / 8][i % 8], a_at(i / 8, i % 8));
        for (int i = t; i < 64; i += 32) put<f16>(&right[i % 8][i / 8], b_at(i / 8, i % 8));
        __syncwarp();
        float d[4] = {};
        asm volatile("{ .reg .b32 a0, a1, b; ldmatrix.sync.aligned.m8n8.x2.shared.b16 {a0, a1}, [%4];"
                     "  ldmatrix.sync.aligned.m8n8.x1.shared.b16 {b}, [%5];"
                     "  mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
                     "  {%0, %1, %2, %3}, {a0, a1}, {b}, {%0, %1, %2, %3}; }"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                     : "r"(SharedAddress(left[t % 16]).bits), "r"(SharedAddress(right[t % 8]).bits) : "memory");
        store(out, d);
      })"),
      grid(1, 32), {output(out)});
  EXPECT_EQ(out, product(16, 8, 8));
}

TEST_P(Matrices, OfAWarpgroupMayBeNegatedAndLackASwizzle) {
  std::vector<float> out(64 * 8);
  run(concat(operands, R"(KERNEL(float* out) {
        __shared__ __align__(128) u16 left[2][64][8], right[16][8];
        for (int i = t; i < 1024; i += 128) put<f16>(&left[i / 512][i % 64][i / 64 % 8], -a_at(i % 64, i / 64));
        put<f16>(&right[t / 8][t % 8], b_at(t / 8, t % 8));
        proxy_fence(); __syncthreads();
        const u64 a = SharedAddress(left).bits / 16 | 64 << 16 | 8ull << 32;
        const u64 b = SharedAddress(right).bits / 16 | 8 << 16 | 16ull << 32;
        float d[4] = {};
        wgmma_fence(d);
        asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, -1, 1, 0, 1;"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(a), "l"(b));
        wgmma_commit(); wgmma_wait<0>(d);
        store(out, d);
      })"),
      grid(1, 128), {output(out)});
  EXPECT_EQ(out, product(64, 8, 16));
}

TEST_P(Matrices, OfAWarpgroupAreMultipliedInEveryLayout) {
  for (const std::string layout :
       {"f16, 128, false, Major::K, Major::K", "bf16, 64, false, Major::MN, Major::K",
        "f16, 32, false, Major::K, Major::MN", "bf16, 128, false, Major::MN, Major::MN",
        "f16, 64, true, Major::K, Major::MN", "bf16, 32, true, Major::K, Major::K"}) {
    std::vector<float> out(64 * 80);
    run(concat(operands, R"(
        template <class T, int Width, bool InRegisters, Major A, Major B>
        __device__ void multiply(float* out) {
          __shared__ __align__(1024) char memory[2][20480];
          const SharedTile<A == Major::K ? 64 : 32, Width> left{memory[0]};
          const SharedTile<B == Major::K ? 80 : 32, Width> right{memory[1]};
          for (int i = t; i < 80 * 32; i += 128) {
            const int outer = i / 32, k = i % 32;
            if (outer < 64) put<T>(A == Major::K ? left.at(outer, k) : left.at(k, outer), a_at(outer, k));
            put<T>(B == Major::K ? right.at(outer, k) : right.at(k, outer), b_at(k, outer));
          }
          proxy_fence(); __syncthreads();
          u32 a[8] = {};
          for (int k = 0; InRegisters && k < 32; k += 16) {
            load_matrices(a + k / 4, left.at(t / 32 * 16 + t % 16, k + t % 32 / 16 * 8));
          }
          float d[40] = {1};
          wgmma_fence(d, a);
          #pragma unroll
          for (int k = 0; k < 32; k += 16) {
            const auto step = [&](auto tile, Major major) {
              return major == Major::K ? MatrixDescriptor(tile).from(0, k) : MatrixDescriptor(tile).from(k, 0);
            };
            if constexpr (InRegisters) wgmma<T, B>(d, a + k / 4, step(right, B), k > 0);
            else wgmma<T, A, B>(d, step(left, A), step(right, B), k > 0);
          }
          wgmma_commit(); wgmma_wait<0>(d);
          store(out, d);
        }
        KERNEL(float* out) { multiply<)",
               layout, ">(out); }"),
        grid(1, 128), {output(out)});
    EXPECT_EQ(out, product(64, 80, 32)) << layout;
  }
}

}  // namespace
}  // namespace warpweld
