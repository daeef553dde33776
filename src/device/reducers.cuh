// The reducers of base/reducer.h. Each struct is a partial result that starts out empty, with:
//
//   add(values, mask)   takes in those of a few values that have a bit in the mask
//   merge(later)        takes in another partial result
//   result<k>()         the k-th result
//   commutes            whether the order of a merge never changes a bit
#pragma once

#include "math.cuh"
#include "pack.cuh"

namespace ww {

template <class T>
__device__ __forceinline__ T least() {
  if constexpr (is_float<T>)
    return -infinity<T>();
  else if constexpr (same<T, bool> || is_unsigned<T>)
    return 0;
  else
    return T(Unsigned<T>(1) << (8 * sizeof(T) - 1));
}

template <class T>
__device__ __forceinline__ T greatest() {
  if constexpr (is_float<T>)
    return infinity<T>();
  else
    return bit_not(least<T>());
}

// A reducer whose partial result is one value. `Rule` has its neutral value and its operator.
template <class T, class Rule>
struct alignas(sizeof(Unsigned<T>)) Fold {
  static constexpr bool commutes = true;
  T value = Rule::template neutral<T>();

  template <int N>
  __device__ __forceinline__ void add(const T (&values)[N], u32 mask) {
    T own = has_lane(mask, 0) ? values[0] : Fold().value;
#pragma unroll
    for (int k = 1; k < N; ++k) {
      if (has_lane(mask, k)) own = Rule::apply(own, values[k]);
    }
    value = Rule::apply(value, own);  // Summing in two levels loses less to rounding.
  }
  __device__ __forceinline__ void merge(const Fold& later) { value = Rule::apply(value, later.value); }
  template <int>
  __device__ __forceinline__ T result() const {
    return value;
  }
};

struct Adding {
  template <class T>
  static __device__ __forceinline__ T neutral() {
    return 0;
  }
  static __device__ __forceinline__ auto apply(auto a, auto b) { return add(a, b); }
};

struct Multiplying {
  template <class T>
  static __device__ __forceinline__ T neutral() {
    return 1;
  }
  static __device__ __forceinline__ auto apply(auto a, auto b) { return mul(a, b); }
};

// A running maximum of integers is a chain that ptxas would fuse: see `opaque`.
template <class T>
__device__ __forceinline__ T unfused(T extreme) {
  if constexpr (is_float<T> || same<T, bool> || sizeof(T) == 8)
    return extreme;
  else
    return opaque(extreme);
}

struct Greatest {
  template <class T>
  static __device__ __forceinline__ T neutral() {
    return least<T>();
  }
  static __device__ __forceinline__ auto apply(auto a, auto b) { return unfused(maximum(a, b)); }
  static __device__ __forceinline__ bool beats(auto a, auto b) { return !(a <= b) && b == b; }
  static __device__ __forceinline__ bool is_better(auto a, auto b) { return a > b; }
};

struct Least {
  template <class T>
  static __device__ __forceinline__ T neutral() {
    return greatest<T>();
  }
  static __device__ __forceinline__ auto apply(auto a, auto b) { return unfused(minimum(a, b)); }
  static __device__ __forceinline__ bool beats(auto a, auto b) { return !(a >= b) && b == b; }
  static __device__ __forceinline__ bool is_better(auto a, auto b) { return a < b; }
};

struct AddingExponentials {
  template <class T>
  static __device__ __forceinline__ T neutral() {
    return least<T>();
  }
  static __device__ __forceinline__ auto apply(auto a, auto b) {
    const auto high = maximum(a, b), low = minimum(a, b);
    return low == high && ::isinf(high) ? high : high + ::log1p(::exp(low - high));
  }
};

template <class T>
using Sum = Fold<T, Adding>;
template <class T>
using Product = Fold<T, Multiplying>;
template <class T>
using Max = Fold<T, Greatest>;
template <class T>
using Min = Fold<T, Least>;
template <class T>
using LogSumExp = Fold<T, AddingExponentials>;

// The winning element itself, with its sign of zero and its NaN's payload, and its position. Of equals the
// first wins, or the last.
template <class T, class Int, class Rule, bool LastWins>
struct Extreme {
  static constexpr bool commutes = true;
  T value = Rule::template neutral<T>();
  Int position = LastWins ? -1 : greatest<Int>();

  template <int N>
  __device__ __forceinline__ void add(const T (&values)[N], u32 mask, const Int (&positions)[N]) {
    Fold<T, Rule> best;
    best.add(values, all_lanes<N>);
    if (N > 1 && Rule::is_better(value, best.value)) return;  // The usual case once many values are seen.
    bool is_simple = N > 1 && !LastWins && mask == all_lanes<N>;
    if constexpr (is_float<T>) is_simple &= ::fabs(best.value) > 0;  // Zeros and NaNs can tie and yet differ.
#pragma unroll
    for (int k = 1; k < N; ++k) is_simple &= positions[k - 1] < positions[k];
    if (!is_simple) {
#pragma unroll
      for (int k = 0; k < N; ++k) {
        if (has_lane(mask, k)) merge({values[k], positions[k]});
      }
      return;
    }
    Int distance = positions[N - 1] - positions[0];
#pragma unroll
    for (int k = N - 2; k >= 0; --k)
      distance = values[k] == best.value ? positions[k] - positions[0] : distance;
    const Extreme own = {best.value, positions[0] + distance};
    merge(own);
  }
  __device__ __forceinline__ void merge(const Extreme& other) {
    const bool wins_ties = LastWins ? other.position > position : other.position < position;
    const bool wins = Rule::beats(other.value, value) | (wins_ties & !Rule::beats(value, other.value));
    value = wins ? other.value : value;
    position = wins ? other.position : position;
  }
  template <int K>
  __device__ __forceinline__ auto result() const {
    if constexpr (K == 0)
      return value;
    else
      return i64(position);
  }
};

template <class T, class Int, bool LastWins>
using ArgMax = Extreme<T, Int, Greatest, LastWins>;
template <class T, class Int, bool LastWins>
using ArgMin = Extreme<T, Int, Least, LastWins>;

// Welford's method, a few values at a time.
template <class T>
struct Moments {
  static constexpr bool commutes = false;
  T mean = 0, squares = 0, count = 0;

  template <int N>
  __device__ __forceinline__ void add(const T (&values)[N], u32 mask) {
    T first = 0;
#pragma unroll
    for (int k = N - 1; k >= 0; --k) first = has_lane(mask, k) ? values[k] : first;
    // Measuring from a point among the values keeps the sums small, however large the mean.
    const T pivot = count == 0 ? first : mean;
    T distances = 0, squared = 0;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const T distance = values[k] - pivot;
      if (has_lane(mask, k)) distances += distance, squared = ::fma(distance, distance, squared);
    }
    count += T(__popc(mask));
    const T step = distances * inverse_count();
    mean = pivot + step;
    squares += ::fma(-step, distances, squared);
  }
  __device__ __forceinline__ void merge(const Moments& later) {
    const T earlier_count = count, distance = later.mean - mean;
    count += later.count;
    const T step = distance * (later.count * inverse_count());
    mean = earlier_count == 0 ? later.mean : mean + step;
    squares += ::fma(distance, step * earlier_count, later.squares);
  }
  template <int K>
  __device__ __forceinline__ T result() const {
    return K == 1 ? squares : count == 0 ? not_a_number<T>() : mean;
  }

  __device__ __forceinline__ T inverse_count() const {
    if constexpr (same<T, float>)
      return flushed_reciprocal(fmaxf(count, 1));
    else
      return 1 / ::fmax(count, T(1));
  }
};

// `sum` is of exp(x - peak). An infinite peak counts as 0 there, as it does in logsumexp.
template <class T>
struct MaxAndSumExp {
  static constexpr bool commutes = true;
  T peak = least<T>(), sum = 0;

  template <int N>
  __device__ __forceinline__ void add(const T (&values)[N], u32 mask) {
    Max<T> highest = {peak};
    highest.add(values, mask);
    const T shift = finite(highest.value);
    T own = sum * decay(finite(peak) - shift);
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (has_lane(mask, k)) own += decay(values[k] - shift);
    }
    *this = {highest.value, own};
  }
  __device__ __forceinline__ void merge(const MaxAndSumExp& other) {
    const T scale = decay(-::fabs(finite(peak) - finite(other.peak)));
    sum = peak > other.peak ? sum + other.sum * scale : other.sum + sum * scale;
    peak = maximum(peak, other.peak);
  }
  template <int K>
  __device__ __forceinline__ T result() const {
    return K == 0 ? peak : peak == infinity<T>() ? peak : sum;
  }

  // Keeps an empty or all -inf part from making NaN.
  static __device__ __forceinline__ T finite(T x) {
    return ::fmax(x, same<T, float> ? T(-3.402823466e38f) : T(-1.7976931348623157e308));
  }
  // Each term is at most 1 and the sum at least 1, so approximate terms leave it within a few ulps.
  static __device__ __forceinline__ T decay(T x) {
    if constexpr (same<T, float>)
      return flushed_exp2(x * log2_e);
    else
      return ::exp(x);
  }
};

// Two reducers whose partial results travel together.
template <class First, class Second>
struct Both {
  static constexpr bool commutes = First::commutes && Second::commutes;
  First first;
  Second second;

  __device__ __forceinline__ void merge(const Both& later) {
    first.merge(later.first);
    second.merge(later.second);
  }
};

}  // namespace ww
