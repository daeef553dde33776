// The partial result of a scan whose combiner is the user's. See reducers.cuh.
#pragma once

#include "types.cuh"

namespace ww {

template <class T, class... Rest>
struct Tuple {
  T first;
  Tuple<Rest...> rest;
};

template <class T>
struct Tuple<T> {
  T first;
};

template <int K, class... T>
__device__ __forceinline__ auto element(const Tuple<T...>& tuple) {
  if constexpr (K == 0)
    return tuple.first;
  else
    return element<K - 1>(tuple.rest);
}

// `Combiner` is the type of a lambda without captures. It need not have a neutral element, so a flag stands
// in for one.
template <class Values, class Combiner>
struct Custom {
  u32 has_values = 0;
  Values values = {};

  __device__ __forceinline__ void merge(const Custom& later) {
    const Values both = Combiner()(values, later.values);
    if (!has_values) values = later.values;
    if (has_values & later.has_values) values = both;
    has_values |= later.has_values;
  }
  template <int K>
  __device__ __forceinline__ auto result() const {
    return element<K>(values);
  }
};

}  // namespace ww
