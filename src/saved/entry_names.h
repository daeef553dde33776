// What a saved model calls its parts. No weight's name starts with "warpweld/".
#pragma once

#include <string>
#include <string_view>

#include "base/text.h"

namespace warpweld::saved {

// In the metadata.
inline constexpr std::string_view format_key = "warpweld/format";
inline constexpr std::string_view release_key = "warpweld/release";

inline constexpr std::string_view graph_entry = "warpweld/graph";
inline constexpr std::string_view manifest_entry = "warpweld/manifest";
inline constexpr std::string_view kernels_entry = "warpweld/kernels";

inline std::string tile_entry(std::size_t number) { return concat("warpweld/tile/", number); }

inline std::string kernel_entry(std::string_view fingerprint, std::string_view suffix) {
  return concat(kernels_entry, "/", fingerprint, ".", suffix);
}

}  // namespace warpweld::saved
