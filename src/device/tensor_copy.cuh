// Bulk copies of boxes of a tensor. They need Device::has_bulk_copy.
//
// Coordinates count elements, innermost first. Elements out of range load as zero and count towards the
// barrier's bytes; they are not stored. The box in shared memory starts on a multiple of 128 bytes.
#pragma once

#include "async_copy.cuh"

namespace ww {

// Encoded by the host. A kernel takes it as a `const __grid_constant__` parameter.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Fetches the map ahead of its first copy.
__device__ __forceinline__ void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// clang-format off
// The copies for a rank. Inline PTX numbers its operands, so those from the coordinates on are spelled out.
#define WW_TENSOR_COPIES(RANK, COORDINATES, MASK, PARAMETERS, ...)                                        \
  __device__ __forceinline__ void tensor_load(SharedAddress target, const TensorMap& map, Barrier barrier, \
                                              WW_LIST PARAMETERS) {                                       \
    asm volatile("cp.async.bulk.tensor." RANK WW_OWN_SHARED ".global.mbarrier::complete_tx::bytes"        \
                 " [%0], [%1, {" COORDINATES "}], [%2];"                                                  \
                 :: "r"(target.bits), "l"(&map), "r"(barrier.address.bits), __VA_ARGS__ : "memory");      \
  }                                                                                                       \
  /* To the same place, and the same barrier, in each block of the cluster that has a bit in `blocks`. */  \
  __device__ __forceinline__ void tensor_multicast(SharedAddress target, const TensorMap& map,            \
                                                   Barrier barrier, u16 blocks, WW_LIST PARAMETERS) {     \
    asm volatile("cp.async.bulk.tensor." RANK ".shared::cluster.global.mbarrier::complete_tx::bytes"      \
                 ".multicast::cluster [%0], [%1, {" COORDINATES "}], [%2], " MASK ";"                     \
                 :: "r"(target.bits), "l"(&map), "r"(barrier.address.bits), __VA_ARGS__, "h"(blocks)      \
                 : "memory");                                                                             \
  }                                                                                                       \
  /* Joins this thread's current group of bulk stores. */                                                 \
  __device__ __forceinline__ void tensor_store(const TensorMap& map, SharedAddress source,                \
                                               WW_LIST PARAMETERS) {                                      \
    asm volatile("cp.async.bulk.tensor." RANK ".global.shared::cta.bulk_group"                            \
                 " [%1, {" COORDINATES "}], [%0];"                                                        \
                 :: "r"(source.bits), "l"(&map), "n"(0), __VA_ARGS__ : "memory");                         \
  }
#define WW_LIST(...) __VA_ARGS__

WW_TENSOR_COPIES("1d", "%3", "%4", (int x), "r"(x))
WW_TENSOR_COPIES("2d", "%3, %4", "%5", (int x, int y), "r"(x), "r"(y))
WW_TENSOR_COPIES("3d", "%3, %4, %5", "%6", (int x, int y, int z), "r"(x), "r"(y), "r"(z))
WW_TENSOR_COPIES("4d", "%3, %4, %5, %6", "%7", (int x, int y, int z, int w),
                 "r"(x), "r"(y), "r"(z), "r"(w))
WW_TENSOR_COPIES("5d", "%3, %4, %5, %6, %7", "%8", (int x, int y, int z, int w, int v),
                 "r"(x), "r"(y), "r"(z), "r"(w), "r"(v))
// clang-format on

// Adds to the tensor, each element atomically.
__device__ __forceinline__ void tensor_add(const TensorMap& map, SharedAddress source, int x, int y, int z,
                                           int w) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(
          &map),
      "r"(source.bits), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

}  // namespace ww
