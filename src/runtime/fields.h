// Several strings of any bytes as one, for the disk cache.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace warpweld {

inline std::string pack_fields(std::initializer_list<std::string_view> fields) {
  std::string packed;
  for (const std::string_view field : fields) {
    const std::uint64_t length = field.size();
    packed.append(reinterpret_cast<const char*>(&length), sizeof length).append(field);
  }
  return packed;
}

// Nothing, unless `packed` is whole fields, and `count` of them if that is given.
inline std::optional<std::vector<std::string_view>> unpack_fields(std::string_view packed,
                                                                  std::optional<std::size_t> count = {}) {
  std::vector<std::string_view> fields;
  for (std::uint64_t length = 0; packed.size() >= sizeof length; packed.remove_prefix(length)) {
    std::memcpy(&length, packed.data(), sizeof length);
    packed.remove_prefix(sizeof length);
    if (length > packed.size()) return std::nullopt;
    fields.push_back(packed.substr(0, length));
  }
  if (!packed.empty() || fields.size() != count.value_or(fields.size())) return std::nullopt;
  return fields;
}

}  // namespace warpweld
