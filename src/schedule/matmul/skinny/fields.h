// The terms of a decoder that are small integers: bit fields of staged words, plus a constant.
#pragma once

#include <optional>
#include <vector>

#include "schedule/matmul/skinny/decoder.h"

namespace warpweld::matmul::skinny {

struct Field {
  std::optional<TermId> load;  // In whose element it lies. If that is unknown, only its range is of use.
  int shift, bits;
  bool is_signed;
  std::int64_t addend = 0;

  std::int64_t lowest() const { return addend - (is_signed ? std::int64_t{1} << (bits - 1) : 0); }
  std::int64_t highest() const { return lowest() + (std::int64_t{1} << bits) - 1; }
};

// By term. A float is one too while it holds such an integer exactly.
std::vector<std::optional<Field>> find_fields(const Decoder& decoder);

// Whether the dtype has each integer of this range.
bool holds_integers(DType dtype, std::int64_t lowest, std::int64_t highest);

}  // namespace warpweld::matmul::skinny
