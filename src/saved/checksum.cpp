#include "saved/checksum.h"

#include <cstring>

#include "base/text.h"

namespace warpweld::saved {

Checksum::Checksum(std::span<const std::byte> bytes) : words_((bytes.size() + 3) / 4) {
  std::uint64_t sum = 0, sum_of_sums = 0;  // The bytes could alias the members.
  const auto add = [&](const std::byte* first, std::size_t count) {
    std::uint32_t word = 0;
    std::memcpy(&word, first, count);
    sum_of_sums += sum += word;
  };
  const std::size_t whole = bytes.size() / 4 * 4;
  for (std::size_t at = 0; at < whole; at += 4) add(&bytes[at], 4);
  if (whole < bytes.size()) add(&bytes[whole], bytes.size() - whole);
  sum_ = sum;
  sum_of_sums_ = sum_of_sums;
}

void Checksum::append(const Checksum& next) {
  sum_of_sums_ += next.words_ * sum_ + next.sum_of_sums_;
  sum_ += next.sum_;
  words_ += next.words_;
}

std::string Checksum::text() const { return concat(sum_, " ", sum_of_sums_); }

}  // namespace warpweld::saved
