#include "emulator/tensor_map.h"

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "emulator/emulator.h"

namespace warpweld::emulator {
namespace {

constexpr u64 layout_signature = 0x70616d726f736e74;
constexpr u32 max_box_side = 256;

static_assert(sizeof(TensorLayout) <= sizeof(TensorMap));

void check(const TensorMapDescription& description) {
  const auto require = [](bool holds, const auto&... problem) {
    if (!holds) throw UserError(concat("cannot make a tensor map: ", problem...));
  };
  const auto& [dtype, address, sizes, byte_strides, box, swizzle, rounds_to_tf32] = description;
  require(!sizes.empty() && sizes.size() <= TensorLayout::max_rank, "it has ", sizes.size(),
          " axes, and needs 1 to 5");
  require(box.size() == sizes.size() && byte_strides.size() + 1 == sizes.size(),
          "each axis needs a side of the box, and each but the first a stride");
  require(address && reinterpret_cast<u64>(address) % vector_bytes == 0,
          "its address is not a multiple of 16");
  for (const u64 size : sizes)
    require(size >= 1 && size <= u64{1} << 32, "a size of ", size, " is not from 1 to 2^32");
  for (const u64 stride : byte_strides) {
    require(stride % vector_bytes == 0 && stride < u64{1} << 40, "a stride of ", stride,
            " bytes is not a multiple of 16 below 2^40");
  }
  for (const u32 side : box)
    require(side >= 1 && side <= max_box_side, "a box's side of ", side, " is not from 1 to 256");
  require(swizzle == 0 || swizzle == 32 || swizzle == 64 || swizzle == 128, "there is no swizzle of ",
          swizzle, " bytes");
  const int row_bytes = static_cast<int>(box[0]) * size_of(dtype);
  require(row_bytes % vector_bytes == 0, "a box's row of ", row_bytes, " bytes is not a multiple of 16");
  require(swizzle == 0 || row_bytes <= swizzle, "a box's row of ", row_bytes,
          " bytes is wider than its swizzle");
}

Type type_of(DType dtype) {
  const Type::Kind kind = dtype == DType::BFloat16 ? Type::BrainFloat
                          : is_float(dtype)        ? Type::Float
                                                   : Type::Signed;
  return {kind, static_cast<u8>(8 * size_of(dtype))};
}

}  // namespace

TensorMap encode_tensor_map(const TensorMapDescription& description) {
  check(description);
  TensorLayout layout{.signature = layout_signature,
                      .address = reinterpret_cast<u64>(description.address),
                      .byte_strides = {static_cast<u64>(size_of(description.dtype))},
                      .rank = static_cast<u8>(description.sizes.size()),
                      .swizzle_bytes = static_cast<u8>(std::max(description.swizzle_bytes, vector_bytes)),
                      .type = type_of(description.dtype),
                      .rounds_to_tf32 = description.rounds_to_tf32};
  std::ranges::copy(description.sizes, layout.sizes.begin());
  std::ranges::copy(description.byte_strides, layout.byte_strides.begin() + 1);
  std::ranges::copy(description.box, layout.box.begin());
  TensorMap map;
  std::memcpy(map.opaque.data(), &layout, sizeof(layout));
  return map;
}

std::optional<TensorLayout> decode_tensor_map(const TensorMap& map) {
  TensorLayout layout;
  std::memcpy(static_cast<void*>(&layout), map.opaque.data(), sizeof(layout));
  return layout.signature == layout_signature ? std::optional(layout) : std::nullopt;
}

std::vector<BoxPiece> pieces_of_box(const TensorLayout& layout, std::span<const i32> corner, u32 shared) {
  const u32 element_bytes = layout.type.bytes(), row_bytes = layout.box[0] * element_bytes;
  const u32 row_pitch = std::max<u32>(row_bytes, layout.swizzle_bytes);
  const auto tensor_row_bytes = static_cast<i64>(layout.sizes[0] * element_bytes);
  u32 rows = 1;
  for (std::size_t axis = 1; axis < layout.rank; ++axis) rows *= layout.box[axis];

  std::vector<BoxPiece> pieces;
  for (u32 row = 0; row < rows; ++row) {
    u64 row_address = layout.address;
    bool is_in_range = true;
    for (u32 axis = 1, rest = row; axis < layout.rank; rest /= layout.box[axis++]) {
      const auto index = static_cast<u64>(i64{corner[axis]} + rest % layout.box[axis]);
      is_in_range = is_in_range && index < layout.sizes[axis];
      row_address += index * layout.byte_strides[axis];
    }
    for (u32 offset = 0; offset < row_bytes; offset += vector_bytes) {
      const i64 start = i64{corner[0]} * element_bytes + offset;
      const i64 bytes =
          is_in_range && start >= 0 ? std::clamp<i64>(tensor_row_bytes - start, 0, vector_bytes) : 0;
      pieces.push_back({swizzled(shared + row * row_pitch + offset, layout.swizzle_bytes),
                        static_cast<u32>(bytes), row_address + start});
    }
  }
  return pieces;
}

}  // namespace warpweld::emulator
