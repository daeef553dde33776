#pragma once

#include <compare>
#include <ostream>

namespace warpweld {

struct CudaVersion {
  int major = 0;
  int minor = 0;
  auto operator<=>(const CudaVersion&) const = default;
};

// The first release with clusters, tensor maps, C++20 and 32 kB of parameters.
inline constexpr CudaVersion oldest_cuda = {12, 1};

inline std::ostream& operator<<(std::ostream& out, CudaVersion version) {
  return out << version.major << '.' << version.minor;
}

}  // namespace warpweld
