// What the parts of the library share about the caller's tensors.
#pragma once

#include <cstdint>
#include <vector>

#include "warpweld/model.h"

namespace warpweld {
inline namespace library {

std::vector<std::int64_t> given_or_contiguous_strides(const Tensor& tensor);

// It borrows the sizes and the strides, which the tensor must have.
TensorView view_of(const Tensor& tensor, int ordinal);

Array allocate_array(Runtime& runtime, const Place& place, const TensorLayout& layout);

}  // namespace library
}  // namespace warpweld
