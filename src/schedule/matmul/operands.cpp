#include "schedule/matmul/operands.h"

#include "schedule/matmul/cost.h"

namespace warpweld::matmul {
namespace {

void swap_last_two(std::vector<Expr>& list) { std::swap(list[list.size() - 2], list.back()); }

bool is_worth_aligning(const Placement& factor, const Expr& reuse, const Target& target) {
  if (target.matmul == MatmulMode::Generated) return true;
  const auto size = [&](const Expr& extent) { return modelled(extent, target.facts); };
  const std::span shape(factor.shape);
  const Sizes sizes{size(product(shape.first(shape.size() - 2))), size(shape.last(2).front()), size(reuse),
                    size(shape.back()), size_of(factor.dtype)};
  const auto time = [&](bool is_aligned) {
    return library_microseconds(sizes, sizes.element_bytes, is_aligned, target.device);
  };
  // The other factor may well need a copy too.
  const double bytes = sizes.batches * (sizes.rows + sizes.columns) * sizes.depth * sizes.element_bytes;
  return time(false) > time(true) + 2 * pass_microseconds(bytes, target.device);
}

}  // namespace

Placement with_k_last(Placement right_factor) {
  swap_last_two(right_factor.shape);
  swap_last_two(right_factor.strides);
  return right_factor;
}

std::vector<Expr> aligned_strides(Shape shape, DType dtype) {
  shape.back() = padded(shape.back(), dtype);
  return contiguous_strides(shape);
}

std::vector<Expr> strides_for_result(const Shape& shape, const Target& target) {
  // The gaps would keep a reader from taking short rows as one.
  constexpr int shortest_padded_row = 64;
  const bool is_padded =
      !target.facts.is_multiple(shape.back(), 8) && target.facts.is_large(shape.back(), shortest_padded_row);
  return is_padded ? aligned_strides(shape) : contiguous_strides(shape);
}

std::optional<std::vector<Expr>> strides_for_copy(const Placement& factor, const Expr& phase, Need need,
                                                  const Expr& reuse, const Target& target) {
  Facts& facts = target.facts;
  const std::size_t k = factor.shape.size() - 1;
  // A batch of single vectors may become the rows of one matrix, which then has neighbours only along K.
  const bool is_batch_of_vectors = k > 1 && factor.shape[0] != 1 && factor.shape[k - 1] == 1;
  const std::optional<Storage> storage =
      is_batch_of_vectors && factor.strides[k] != 1
          ? std::nullopt
          : storage_of(factor.shape[k - 1], factor.strides[k - 1], factor.shape[k], factor.strides[k], facts);
  const int unit = vector_bytes / size_of(factor.dtype);
  bool is_strided = storage.has_value();
  bool is_aligned =
      is_strided && facts.is_multiple(factor.offset + phase, unit) && facts.is_multiple(storage->pitch, unit);
  if (k > 1 && factor.shape[0] != 1 && factor.strides[0] != 0) {
    is_strided =
        is_strided && facts.at_least(factor.strides[0], factor.shape[storage->is_k_major ? k : k - 1]);
    is_aligned = is_aligned && facts.is_multiple(factor.strides[0], unit);
  }
  // A copy that keeps the order of the elements needs no transposition.
  const bool was_k_major = !storage || storage->is_k_major;
  const bool is_k_major = need == Need::KMajor || (need != Need::MnMajor && was_k_major);
  if (is_strided && is_k_major == was_k_major &&
      (is_aligned || (need == Need::Nothing && !is_worth_aligning(factor, reuse, target))))
    return {};

  if (is_k_major) return aligned_strides(factor.shape, factor.dtype);
  std::vector<Expr> strides = aligned_strides(with_k_last(factor).shape, factor.dtype);
  swap_last_two(strides);
  return strides;
}

}  // namespace warpweld::matmul
