// The Philox 4x32 generator (SC 2011, "Parallel random numbers: as easy as 1, 2, 3"). It has no state, so
// any thread can draw any element's bits, and a backward pass can draw them again.
#pragma once

#include "types.cuh"

namespace ww {

struct RandomWords {
  u32 word[4];
};

// In C++, the compiler would keep the rounds in 64 bits, at an addition more for each product.
struct WideProduct {
  u32 low, high;

  __device__ __forceinline__ WideProduct(u32 a, u32 b) {
    asm("{ .reg .u64 p; mul.wide.u32 p, %2, %3; mov.b64 {%0, %1}, p; }"
        : "=r"(low), "=r"(high)
        : "r"(b), "r"(a));
  }
};

// 128 random bits for each seed and each value of the 128-bit counter. Seven rounds are the fewest that
// pass its authors' statistical tests, and ten add a margin.
template <int Rounds = 10>
__device__ __forceinline__ RandomWords philox(u64 seed, u32 c0, u32 c1, u32 c2, u32 c3) {
  u32 key0 = u32(seed), key1 = u32(seed >> 32);
#pragma unroll
  for (int round = 0; round < Rounds; ++round) {
    const WideProduct first(0xd2511f53, c0), second(0xcd9e8d57, c2);
    c0 = second.high ^ c1 ^ key0;
    c1 = second.low;
    c2 = first.high ^ c3 ^ key1;
    c3 = first.low;
    key0 += 0x9e3779b9;
    key1 += 0xbb67ae85;
  }
  return {{c0, c1, c2, c3}};
}

__device__ __forceinline__ RandomWords philox(u64 seed, u64 counter) {
  return philox(seed, u32(counter), u32(counter >> 32), 0, 0);
}

}  // namespace ww
