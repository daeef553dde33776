#include "library/tensors.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/text.h"

namespace warpweld {
inline namespace library {

std::vector<std::int64_t> given_or_contiguous_strides(const Tensor& tensor) {
  if (!tensor.strides.empty()) return tensor.strides;
  std::vector<std::int64_t> strides(tensor.sizes.size(), 1);
  for (std::size_t axis = strides.size(); axis > 1; --axis)
    strides[axis - 2] = strides[axis - 1] * tensor.sizes[axis - 1];
  return strides;
}

TensorView view_of(const Tensor& tensor, int ordinal) {
  return {static_cast<std::byte*>(const_cast<void*>(tensor.data)),
          {tensor.dtype, tensor.sizes, tensor.strides},
          ordinal};
}

Array allocate_array(Runtime& runtime, const Place& place, const TensorLayout& layout) {
  Executor& executor = runtime.executor(place.ordinal);
  const std::shared_ptr<std::byte> memory(
      executor.allocate(std::max<std::size_t>(1, spanned_bytes(layout)), place.stream),
      [&executor, stream = place.stream](std::byte* data) { executor.free(data, stream); });
  return {{memory.get(),
           layout.dtype,
           {layout.sizes.begin(), layout.sizes.end()},
           {layout.strides.begin(), layout.strides.end()}},
          &runtime,
          place,
          memory};
}

Array Array::upload(Runtime& runtime, const Place& place, const Tensor& on_host) {
  const std::vector<std::int64_t> strides = given_or_contiguous_strides(on_host);
  const TensorLayout layout = {on_host.dtype, on_host.sizes, strides};
  if (strides.size() != on_host.sizes.size() || has_negative_extent(layout))
    throw UserError("a tensor needs a stride for each axis, and no size or stride may be negative.");
  Array array = allocate_array(runtime, place, layout);
  runtime.executor(place.ordinal)
      .upload({static_cast<const std::byte*>(on_host.data), spanned_bytes(layout)},
              view_of(array, place.ordinal).data, place.stream);
  return array;
}

std::size_t Array::element_count() const {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies());
}

void Array::download(void* elements, std::size_t element_bytes) const {
  if (std::cmp_not_equal(element_bytes, size_of(dtype)))
    throw UserError(
        concat("an element of ", dtype, " has ", size_of(dtype), " bytes, not ", element_bytes, "."));
  const TensorView view = view_of(*this, place.ordinal);
  auto* const result = static_cast<std::byte*>(elements);
  const std::vector<std::int64_t> contiguous = given_or_contiguous_strides({.sizes = sizes});
  const bool is_contiguous = have_same_offsets(view.layout, {dtype, sizes, contiguous});

  std::vector<std::byte> strided(is_contiguous ? 0 : spanned_bytes(view.layout));
  runtime->executor(place.ordinal)
      .download({view.data, spanned_bytes(view.layout)}, is_contiguous ? result : strided.data(),
                place.stream);
  for (std::int64_t i = 0; !is_contiguous && std::cmp_less(i, element_count()); ++i) {
    std::size_t offset = 0;
    for (std::size_t axis = 0; axis < sizes.size(); ++axis)
      offset += i / contiguous[axis] % sizes[axis] * strides[axis];
    std::memcpy(result + i * element_bytes, &strided[offset * element_bytes], element_bytes);
  }
}

}  // namespace library
}  // namespace warpweld
