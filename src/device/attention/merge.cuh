// Merges the results of blocks that split the keys among them.
#pragma once

#include "attention/results.cuh"

namespace ww::attention {

// A block for each query, and a thread for each pair of columns.
template <class T>
__device__ __forceinline__ void merge_splits(const Problem& problem, const Results<float>& parts,
                                             const Results<T>& results) {
  const int query = blockIdx.x % problem.queries, head = blockIdx.x / problem.queries % problem.heads;
  const int batch = blockIdx.x / problem.queries / problem.heads, first = batch * problem.splits;

  float base = -infinity<float>();
#pragma unroll 8
  for (int i = 0; i < problem.splits; ++i) base = fmaxf(base, *parts.log_sum_exp.at(first + i, head, query));

  float total = 0, low = 0, high = 0;
#pragma unroll 8
  for (int i = 0; i < problem.splits; ++i) {
    const LogSumExp part = LogSumExp::load(parts.log_sum_exp.at(first + i, head, query));
    const float weight = approximate_exp2((part.base - base + part.rest) * log2_e);
    const float2 pair = reinterpret_cast<const float2*>(parts.values.at(first + i, head, query))[threadIdx.x];
    total += weight;
    low = fmaf(weight, pair.x, low);
    high = fmaf(weight, pair.y, high);
  }
  const float factor = total == 0 ? problem.blind_result : __fdividef(1, total);
  reinterpret_cast<u32*>(results.values.at(batch, head, query))[threadIdx.x] =
      narrow_pair<T>(low * factor, high * factor);
  if (results.log_sum_exp.data && threadIdx.x == 0)
    LogSumExp{base, __log2f(total) * ln_2}.store(results.log_sum_exp.at(batch, head, query));
}

}  // namespace ww::attention
