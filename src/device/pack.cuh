// Moving N consecutive elements, called lanes, between memory and registers with the widest accesses.
//
// An address is a base on a 16-byte boundary plus an offset in elements, so that the compiler sees the
// alignment. A mask has a bit for each lane that exists. Stores touch those lanes alone.
#pragma once

#include "types.cuh"

namespace ww {

enum class From {
  Stream,  // Global memory that the kernel does not write, and reads once.
  Cached,  // The same, but read again soon.

  Plain,  // Global or shared memory that may be written.
};

template <int N>
inline constexpr u32 all_lanes = ~0u >> (32 - N);

// The mask of lanes from `first` up to `end`. Either may lie outside the pack. The shifts clamp their own
// distances: see `opaque` for why nothing here is clamped from both sides.
template <int N, class Int>
__device__ __forceinline__ u32 lanes_between(Int first, Int end) {
  const auto distance = [](Int lanes) {
    return lanes < 0 ? 0u : sizeof(Int) == 8 && lanes > N ? u32(N) : u32(lanes);
  };
  u32 from, below;
  asm("shl.b32 %0, %1, %2;" : "=r"(from) : "r"(all_lanes<N>), "r"(distance(first)));
  asm("shr.u32 %0, %1, %2;" : "=r"(below) : "r"(all_lanes<N>), "r"(distance(N - end)));
  return from & below;
}

__device__ __forceinline__ bool has_lane(u32 mask, int lane) { return (mask >> lane & 1) != 0; }

// The lane at `position` in a pack that starts at `first`, or else a number that is no lane.
__device__ __forceinline__ u32 lane_at(i64 position, i64 first) {
  const u64 distance = u64(position) - u64(first);
  return opaque(distance >> 32 == 0 ? u32(distance) : ~0u);
}

template <int N>
__device__ __forceinline__ u32 reverse_lanes(u32 mask) {
  return __brev(mask) >> (32 - N);
}

// Elements as they lie in memory.
template <class T, int N>
struct Pack {
  static constexpr int bytes = N * sizeof(T);
  static constexpr int word_count = (bytes + 3) / 4;
  static constexpr int access_bytes = bytes < 16 ? bytes : 16;
  static constexpr int access_lanes = access_bytes / sizeof(T);
  static constexpr int access_words = (access_bytes + 3) / 4;
  static constexpr int accesses = N / access_lanes;

  u32 words[word_count];

  __device__ __forceinline__ Wide<T> operator[](int lane) const {
    const u32 word = words[lane * sizeof(T) / 4];
    if constexpr (sizeof(T) == 8) {
      const i64 bits = i64(u64(words[2 * lane + 1]) << 32 | word);
      if constexpr (same<T, double>)
        return __longlong_as_double(bits);
      else
        return bits;
    } else if constexpr (same<T, float>) {
      return __uint_as_float(word);
    } else if constexpr (same<T, bf16>) {
      return __uint_as_float(lane % 2 ? word & 0xffff0000 : word << 16);
    } else if constexpr (same<T, f16>) {
      return widen(f16{u16(word >> lane % 2 * 16)});
    } else if constexpr (same<T, bool>) {
      return (word >> lane % 4 * 8 & 0xff) != 0;
    } else if constexpr (is_float8<T>) {
      return T(u8(word >> lane % 4 * 8));
    } else {
      return T(word >> lane * sizeof(T) % 4 * 8);
    }
  }
};

template <class T, int N>
__device__ __forceinline__ Pack<T, N> pack(const Wide<T> (&values)[N]) {
  Pack<T, N> packed = {};
#pragma unroll
  for (int lane = 0; lane < N; ++lane) {
    u32& word = packed.words[lane * sizeof(T) / 4];
    if constexpr (sizeof(T) == 8) {
      const u64 bits = same<T, double> ? __double_as_longlong(values[lane]) : i64(values[lane]);
      word = u32(bits);
      packed.words[2 * lane + 1] = u32(bits >> 32);
    } else if constexpr (same<T, float>) {
      word = __float_as_uint(values[lane]);
    } else if constexpr (is_narrow<T>) {
      if (lane % 2 == 0) word = narrow_pair<T>(values[lane], values[(lane + 1) % N]);
    } else {
      word |= (u32(values[lane]) & all_lanes<8 * sizeof(T)>) << lane * sizeof(T) % 4 * 8;
    }
  }
  return packed;
}

// Without this between two passes over a pack, ptxas keeps the first pass's float32 values alive, and spills.
template <class T, int N>
__device__ __forceinline__ void keep_packed(Pack<T, N>& held) {
#pragma unroll
  for (u32& word : held.words) word = opaque(word);
}

template <int Bytes>
struct alignas(Bytes) Access {
  Choose<Bytes == 1, u8, Choose<Bytes == 2, u16, u32>> parts[(Bytes + 3) / 4];
};

// What a dependent launch reads may be written after it has started, so its loads must be coherent.
#ifdef WW_DEPENDENT
#define WW_LOAD "ld.global"
#else
#define WW_LOAD "ld.global.nc"
#endif

// The assembly is volatile so that loads are issued where they stand, long before their use.
template <From Source, int Bytes>
__device__ __forceinline__ void read(u32* words, const void* address) {
  if constexpr (Bytes == 16 && Source == From::Stream) {
    asm volatile(WW_LOAD ".L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(address));
  } else if constexpr (Bytes == 16 && Source == From::Cached) {
    asm volatile(WW_LOAD ".v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(address));
  } else {
    const Access<Bytes> access = *static_cast<const Access<Bytes>*>(address);
#pragma unroll
    for (int k = 0; k < (Bytes + 3) / 4; ++k) words[k] = access.parts[k];
  }
}

template <int Bytes, bool Passing = false>
__device__ __forceinline__ void write(void* address, const u32* words) {
  if constexpr (Bytes == 16 && Passing) {
    asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words[0]), "r"(words[1]),
                 "r"(words[2]), "r"(words[3])
                 : "memory");
    return;
  }
  Access<Bytes> access;
#pragma unroll
  for (int k = 0; k < (Bytes + 3) / 4; ++k) access.parts[k] = words[k];
  *static_cast<Access<Bytes>*>(address) = access;
}

// `offset` is a multiple of Pack::access_lanes. An access is made if any of its lanes exists.
template <int N, From Source, class T, class Int>
__device__ __forceinline__ Pack<T, N> load(const T* base, Int offset, u32 mask = all_lanes<N>) {
  using P = Pack<T, N>;
  P loaded = {};
#pragma unroll
  for (int k = 0; k < P::accesses; ++k) {
    if (mask >> k * P::access_lanes & all_lanes<P::access_lanes>) {
      read<Source, P::access_bytes>(loaded.words + k * P::access_words, base + offset + k * P::access_lanes);
    }
  }
  return loaded;
}

// The aligned accesses that cover N lanes at any offset. Shifting them into place is a step of its own, so
// that many loads can be issued before the first is waited for.
template <class T, int N>
struct Cover {
  u32 words[Pack<T, N>::word_count + Pack<T, N>::access_words];
};

template <int N, class T, class Int>
__device__ __forceinline__ Cover<T, N> load_cover(const T* base, Int offset, u32 mask = all_lanes<N>) {
  using P = Pack<T, N>;
  static_assert(P::access_bytes >= 4);
  const int shift = int(offset) & (P::access_lanes - 1);
  Cover<T, N> cover = {};
#pragma unroll
  for (int k = 0; k <= P::accesses; ++k) {
    if (mask << shift >> k * P::access_lanes & all_lanes<P::access_lanes>) {
      read<From::Cached, P::access_bytes>(cover.words + k * P::access_words,
                                          base + (offset - shift) + k * P::access_lanes);
    }
  }
  return cover;
}

// `Count` is a constant so that this loop is unrolled early. Otherwise a long cover ends up in local memory.
template <int Count, class T, int N>
__device__ __forceinline__ void drop_words(Cover<T, N>& cover, u32 shift_bytes) {
#pragma unroll
  for (int k = 0; k < Pack<T, N>::word_count + Count; ++k) {
    const u32 stays = cover.words[k], moves = cover.words[k + Count];
    cover.words[k] = shift_bytes & 4 * Count ? moves : stays;
  }
}

template <class T, int N, class Int>
__device__ __forceinline__ Pack<T, N> uncover(Cover<T, N> cover, Int offset) {
  using P = Pack<T, N>;
  const u32 bytes = u32(offset) % P::access_lanes * sizeof(T);
  if constexpr (P::access_words >= 4) drop_words<2>(cover, bytes);
  if constexpr (P::access_words >= 2) drop_words<1>(cover, bytes);
  P shifted;
#pragma unroll
  for (int k = 0; k < P::word_count; ++k) {
    shifted.words[k] =
        sizeof(T) < 4 ? __funnelshift_r(cover.words[k], cover.words[k + 1], bytes % 4 * 8) : cover.words[k];
  }
  return shifted;
}

// For memory that is being written, where a load must not stray into another thread's elements.
template <int N, class T, class Int>
__device__ __forceinline__ Pack<T, N> load_exactly(const T* base, Int offset, u32 mask) {
  if (mask == all_lanes<N>) return load<N, From::Plain>(base, offset);
  Wide<T> values[N];
#pragma unroll
  for (int lane = 0; lane < N; ++lane)
    values[lane] = has_lane(mask, lane) ? widen(base[offset + lane]) : Wide<T>();
  return pack<T>(values);
}

// `offset` is a multiple of Pack::access_lanes. A Passing store, to global memory, is the first to leave L2.
template <bool Passing = false, class T, int N, class Int>
__device__ __forceinline__ void store(T* base, Int offset, const Pack<T, N>& packed,
                                      u32 mask = all_lanes<N>) {
  using P = Pack<T, N>;
  if (mask == all_lanes<N>) {
#pragma unroll
    for (int k = 0; k < P::accesses; ++k) {
      write<P::access_bytes, Passing>(base + offset + k * P::access_lanes,
                                      packed.words + k * P::access_words);
    }
    return;
  }
#pragma unroll
  for (int lane = 0; lane < N; ++lane) {
    const u32* words = packed.words + lane * sizeof(T) / 4;
    const u32 low = words[0] >> lane * sizeof(T) % 4 * 8;
    if (has_lane(mask, lane)) write<sizeof(T)>(base + offset + lane, sizeof(T) < 4 ? &low : words);
  }
}

}  // namespace ww
