#include "emulator/library_gemm.h"

#include <vector>

#include "emulator/emulator.h"
#include "emulator/instructions/floats.h"

namespace warpweld::emulator {
namespace {

using Matrices = LibraryGemm::Arguments::Matrices;

float load(const std::byte* data, i64 offset, DType dtype) {
  u32 bits = 0;
  std::memcpy(&bits, data + offset * size_of(dtype), size_of(dtype));
  return dtype == DType::Float32   ? std::bit_cast<float>(bits)
         : dtype == DType::Float16 ? from_f16(bits)
                                   : from_bf16(bits);
}

void store(std::byte* data, i64 offset, DType dtype, float value) {
  const u32 bits = dtype == DType::Float32   ? std::bit_cast<u32>(value)
                   : dtype == DType::Float16 ? to_f16(value)
                                             : to_bf16(value);
  std::memcpy(data + offset * size_of(dtype), &bits, size_of(dtype));
}

void check_pitch(const Matrices& matrices, i64 length) {
  if (matrices.pitch < length) throw Fault("the lines of a matrix that is given to cuBLASLt overlap");
}

// As float32, with a row for each k.
std::vector<float> unpack(const Matrices& factor, DType dtype, bool is_k_major, i64 batch, i64 extent,
                          i64 depth) {
  check_pitch(factor, is_k_major ? depth : extent);
  std::vector<float> values;
  for (i64 k = 0; k < depth; ++k) {
    for (i64 i = 0; i < extent; ++i) {
      const i64 in_matrix = is_k_major ? i * factor.pitch + k : k * factor.pitch + i;
      values.push_back(load(factor.data, batch * factor.batch_stride + in_matrix, dtype));
    }
  }
  return values;
}

}  // namespace

void multiply(const LibraryGemm& gemm, const LibraryGemm::Arguments& call) {
  check_pitch(call.result, call.columns);
  for (i64 batch = 0; batch < call.batches; ++batch) {
    const std::vector<float> left =
        unpack(call.left, gemm.factor_dtype, gemm.left_is_k_major, batch, call.rows, call.depth);
    const std::vector<float> right =
        unpack(call.right, gemm.factor_dtype, gemm.right_is_k_major, batch, call.columns, call.depth);
    for (i64 row = 0; row < call.rows; ++row) {
      std::vector<float> sums(call.columns);
      for (i64 k = 0; k < call.depth; ++k) {
        for (i64 column = 0; column < call.columns; ++column)
          sums[column] += left[k * call.rows + row] * right[k * call.columns + column];
      }
      for (i64 column = 0; column < call.columns; ++column) {
        const float bias = gemm.has_bias ? load(call.bias, column, gemm.result_dtype) : 0;
        store(call.result.data, batch * call.result.batch_stride + row * call.result.pitch + column,
              gemm.result_dtype, sums[column] + bias);
      }
    }
  }
}

}  // namespace warpweld::emulator
