// What kernels of every kind use from src/device. A skeleton's own names stand beside its emitter.
#pragma once

#include "kernel/builder.h"

namespace warpweld::cuh {

inline constexpr DeviceName widen{"types.cuh", "widen"};
inline constexpr DeviceName narrow{"types.cuh", "narrow"};
inline constexpr DeviceName opaque{"types.cuh", "opaque"};

inline constexpr DeviceName checked{"index.cuh", "checked"};

inline constexpr DeviceName pack_type{"pack.cuh", "Pack"};
inline constexpr DeviceName pack{"pack.cuh", "pack"};
inline constexpr DeviceName load{"pack.cuh", "load"};
inline constexpr DeviceName load_exactly{"pack.cuh", "load_exactly"};
inline constexpr DeviceName store{"pack.cuh", "store"};
inline constexpr DeviceName all_lanes{"pack.cuh", "all_lanes"};
inline constexpr DeviceName lanes_between{"pack.cuh", "lanes_between"};
inline constexpr DeviceName keep_packed{"pack.cuh", "keep_packed"};

inline constexpr DeviceName vector_commit{"async_copy.cuh", "vector_commit"};
inline constexpr DeviceName vector_wait{"async_copy.cuh", "vector_wait"};
inline constexpr DeviceName proxy_fence{"async_copy.cuh", "proxy_fence"};

}  // namespace warpweld::cuh
