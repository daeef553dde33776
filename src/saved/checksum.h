#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace warpweld::saved {

// Fletcher's two sums, of 32-bit words. They keep up with the memory, and can be taken piece by piece.
class Checksum {
 public:
  Checksum() = default;
  explicit Checksum(std::span<const std::byte> bytes);

  // Every piece but the last must consist of whole words.
  void append(const Checksum& next);

  std::string text() const;

 private:
  std::uint64_t words_ = 0, sum_ = 0, sum_of_sums_ = 0;
};

}  // namespace warpweld::saved
