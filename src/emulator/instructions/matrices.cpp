// The matrix units, for 16-bit floats, TF32 and FP8 that are summed in float32, and for int8.
//
// A wgmma gives its result at once, since ptxas keeps its registers from being used early. Its reads of
// shared memory last until it is waited for.
#include <algorithm>
#include <charconv>
#include <cstring>

#include "emulator/instructions/floats.h"
#include "emulator/instructions/lanewise.h"
#include "emulator/instructions/opcodes.h"
#include "emulator/instructions/transfers.h"
#include "emulator/memory.h"
#include "emulator/tensor_map.h"

namespace warpweld::emulator {
namespace {

constexpr u32 side = 8;  // Of the small matrices that all others are made of.
constexpr u32 max_depth = 16, max_columns = 256;
constexpr u32 warps_per_group = 4;

using SmallMatrix = std::array<std::array<u16, side>, side>;

// A register holds a small matrix row by row, two elements to a lane.
SmallMatrix gather(const Lanes<u32>& lanes) { return std::bit_cast<SmallMatrix>(lanes); }
Lanes<u32> scatter(const SmallMatrix& matrix) { return std::bit_cast<Lanes<u32>>(matrix); }

SmallMatrix transpose(const SmallMatrix& matrix) {
  SmallMatrix result;
  for (u32 row = 0; row < side; ++row) {
    for (u32 column = 0; column < side; ++column) result[row][column] = matrix[column][row];
  }
  return result;
}

void require_whole_warp(const Warp& warp) {
  if (warp.active != all_lanes)
    warp.fault(first_lane(warp.active), "a matrix instruction needs all 32 lanes");
}

// Its operands are the matrices and the addresses of their rows. `mode` is 1 to transpose.
template <bool Stores>
void run_move_matrices(Warp& warp, const Instruction& instruction) {
  require_whole_warp(warp);
  const Lanes<u64>& addresses = warp.wide[instruction.operands.back()];
  const auto oriented = [&](const SmallMatrix& matrix) {
    return instruction.mode == 1 ? transpose(matrix) : matrix;
  };
  for (u32 index = 0; index + 1 < instruction.operands.size(); ++index) {
    Lanes<u32>& lanes = warp.narrow[instruction.operands[index]];
    SmallMatrix matrix = Stores ? oriented(gather(lanes)) : SmallMatrix{};
    for (u32 row = 0; row < side; ++row) {
      const int lane = static_cast<int>(index * side + row);
      const u64 address = addresses[lane] & address_mask(instruction.space);
      const auto bytes = std::as_writable_bytes(std::span(matrix[row]));
      check_alignment(warp, lane, instruction.space, address, bytes.size());
      if (Stores) {
        write_memory(warp, warp.stamp(lane, Stamp::Write), instruction.space, address, bytes);
      } else {
        read_memory(warp, warp.stamp(lane, 0), instruction.space, address, bytes);
      }
    }
    if (!Stores) lanes = scatter(oriented(matrix));
  }
  warp.timeline.synchronise_lanes();
}

template <bool Stores>
void decode_move_matrices(Decoder& decoder) {
  decoder.ignore({"sync", "aligned", "m8n8", "b16"});
  Instruction move{
      .run = run_move_matrices<Stores>, .space = decoder.take_space(), .mode = decoder.take("trans")};
  const auto matrices = decoder.elements(Stores ? 1 : 0);
  if (matrices.size() != 1U << decoder.take_one({"x1", "x2", "x4"}))
    decoder.reject("its vector has the wrong length");
  for (const syntax::Operand& matrix : matrices) {
    move.operands.push_back(Stores ? decoder.source(matrix, b32) : decoder.destination(matrix, b32));
  }
  move.operands.push_back(decoder.full_address(Stores ? 0 : 1, move.space));
  decoder.converge();
  decoder.emit(std::move(move));
}

void run_transpose(Warp& warp, const Instruction& instruction) {
  require_whole_warp(warp);
  warp.narrow[instruction.operands[0]] = scatter(transpose(gather(warp.narrow[instruction.operands[1]])));
}

void decode_movmatrix(Decoder& decoder) {
  decoder.ignore({"sync", "aligned", "m8n8", "trans", "b16"});
  decoder.converge();
  decoder.emit({.run = run_transpose, .operands = {decoder.destination(0, b32), decoder.source(1, b32)}});
}

using FloatMatrix = std::array<std::array<float, side>, side>;

FloatMatrix widen(const SmallMatrix& matrix, Type type) {
  const auto halves = std::bit_cast<std::array<u16, side * side>>(matrix);
  std::array<float, side * side> values;
  if (type.kind == Type::BrainFloat) {
    for (u32 i = 0; i < values.size(); ++i) values[i] = from_bf16(halves[i]);
  } else {
    for (u32 i = 0; i < values.size(); ++i) values[i] = from_f16(halves[i]);
  }
  return std::bit_cast<FloatMatrix>(values);
}

// A warp's 16 rows of the left operand. As in its registers, the small matrices go down and then across.
using LeftOperand = std::array<FloatMatrix, 4>;

// Eight columns of the right operand, with a row for each step of the sum.
using RightOperand = std::array<FloatMatrix, 2>;

LeftOperand left_from_registers(const Warp& warp, std::span<const Slot> slots, Type type) {
  LeftOperand left{};
  for (std::size_t i = 0; i < slots.size(); ++i) left[i] = widen(gather(warp.narrow[slots[i]]), type);
  return left;
}

using Row [[gnu::vector_size(side * sizeof(float))]] = float;

// Sets four registers to sign * left * right, plus four others unless `addends` is null.
WARPWELD_WIDE_VECTORS void multiply(Warp& warp, const LeftOperand& left, const RightOperand& right,
                                    float sign, const Slot* results, const Slot* addends) {
  for (u32 half = 0; half < 2; ++half) {
    Row sums[side] = {};
    for (u32 step = 0; step < max_depth; ++step) {
      const FloatMatrix& factors = left[step / side * 2 + half];
      Row others;
      std::memcpy(&others, &right[step / side][step % side], sizeof(Row));
      for (u32 row = 0; row < side; ++row) sums[row] += factors[row][step % side] * others;
    }
    const auto products = std::bit_cast<std::array<float, side * side>>(sums);
    for (u32 neighbour = 0; neighbour < 2; ++neighbour) {
      Lanes<u32> values = addends ? warp.narrow[addends[2 * half + neighbour]] : Lanes<u32>{};
      for (u32 lane = 0; lane < warp_size; ++lane) {
        values[lane] =
            to_word(canonical(from_word<float>(values[lane]) + sign * products[2 * lane + neighbour]));
      }
      warp.narrow[results[2 * half + neighbour]] = values;
    }
  }
}

// Its operands are d, c, b and a. `mode` is the number of registers of b.
void run_mma(Warp& warp, const Instruction& instruction) {
  require_whole_warp(warp);
  const std::span<const Slot> slots = instruction.operands;
  RightOperand right{};
  for (u32 i = 0; i < instruction.mode; ++i)
    right[i] = widen(transpose(gather(warp.narrow[slots[8 + i]])), instruction.type);
  multiply(warp, left_from_registers(warp, slots.subspan(8 + instruction.mode), instruction.type), right, 1,
           &slots[0], &slots[4]);
}

// These add the products of the elements in two registers to a sum.
u32 add_tf32_product(u32 sum, u32 a, u32 b) {
  constexpr u32 kept_bits = 0xffffe000;
  return to_word(
      canonical(from_word<float>(sum) + from_word<float>(a & kept_bits) * from_word<float>(b & kept_bits)));
}

u32 add_int8_products(u32 sum, u32 a, u32 b) {
  for (int shift = 0; shift < 32; shift += 8)
    sum += static_cast<u32>(static_cast<i8>(a >> shift) * static_cast<i8>(b >> shift));
  return sum;
}

// `A` and `B` are places in `float8_formats`.
template <int A, int B>
u32 add_float8_products(u32 sum, u32 a, u32 b) {
  static const auto values = [] {
    std::array<std::array<float, 256>, 2> table{};
    for (u32 code = 0; code < 256; ++code) {
      table[0][code] = float8_formats[A].decode(code);
      table[1][code] = float8_formats[B].decode(code);
    }
    return table;
  }();
  auto total = from_word<float>(sum);
  for (int shift = 0; shift < 32; shift += 8)
    total += values[0][a >> shift & 0xff] * values[1][b >> shift & 0xff];
  return to_word(canonical(total));
}

using AddProducts = u32 (*)(u32 sum, u32 a, u32 b);
template <std::size_t Count>
using Registers = std::array<Lanes<u32>, Count>;

// Adds a * b, for a warp's 16 x 8 sums. Four lanes hold 16 bytes of a row of a, or of a column of b.
template <AddProducts Add>
void multiply_words(Registers<4>& sums, const Registers<4>& a, const Registers<2>& b) {
  for (u32 i = 0; i < sums.size(); ++i) {
    for (u32 word = 0; word < 8; ++word) {
      const Lanes<u32>&rows = a[word / 4 * 2 + i / 2], &columns = b[word / 4];
      for (u32 lane = 0; lane < warp_size; ++lane) {
        const u32 row = lane / 4, column = lane % 4 * 2 + i % 2;
        sums[i][lane] = Add(sums[i][lane], rows[4 * row + word % 4], columns[4 * column + word % 4]);
      }
    }
  }
}

template <std::size_t Count>
Registers<Count> registers_at(const Warp& warp, const Slot* slots) {
  Registers<Count> values;
  for (std::size_t i = 0; i < Count; ++i) values[i] = warp.narrow[slots[i]];
  return values;
}

// With the operands of run_mma.
template <AddProducts Add>
void run_mma_by_words(Warp& warp, const Instruction& instruction) {
  require_whole_warp(warp);
  const std::span<const Slot> slots = instruction.operands;
  Registers<4> sums = registers_at<4>(warp, &slots[4]);
  multiply_words<Add>(sums, registers_at<4>(warp, &slots[10]), registers_at<2>(warp, &slots[8]));
  for (u32 i = 0; i < sums.size(); ++i) warp.narrow[slots[i]] = sums[i];
}

Type take_matrix_types(Decoder& decoder) {
  const Type sum = decoder.take_type(), element = decoder.take_type();
  if (sum != f32 || !element.is_half() || decoder.take_type() != element) {
    decoder.reject("it does not know products of these types");
  }
  return element;
}

void add_sources(Decoder& decoder, Instruction& instruction, std::size_t index, std::size_t count) {
  if (decoder.elements(index).size() != count) decoder.reject("its vector has the wrong length");
  for (const syntax::Operand& operand : decoder.elements(index))
    instruction.operands.push_back(decoder.source(operand, b32));
}

// The next of an instruction's two, as a place in `float8_formats`.
int take_float8_format(Decoder& decoder) {
  const std::optional<std::string_view> fields = decoder.take_prefixed("e");
  if (fields != "4m3" && fields != "5m2") decoder.reject("it does not know products of these types");
  return fields == "4m3" ? 0 : 1;
}

bool takes_all(Decoder& decoder, std::initializer_list<std::string_view> modifiers) {
  return std::ranges::all_of(modifiers, [&](std::string_view modifier) { return decoder.take(modifier); });
}

// Its `mode` is the number of registers of b.
Instruction take_product(Decoder& decoder) {
  if (takes_all(decoder, {"tf32", "tf32", "m16n8k8", "f32", "f32"}))
    return {.run = run_mma_by_words<add_tf32_product>, .mode = 2};
  if (takes_all(decoder, {"s8", "s8", "m16n8k32", "s32", "s32"}))
    return {.run = run_mma_by_words<add_int8_products>, .mode = 2};
  if (takes_all(decoder, {"m16n8k32", "f32", "f32"})) {
    static constexpr decltype(Instruction::run) handlers[2][2] = {
        {run_mma_by_words<add_float8_products<0, 0>>, run_mma_by_words<add_float8_products<0, 1>>},
        {run_mma_by_words<add_float8_products<1, 0>>, run_mma_by_words<add_float8_products<1, 1>>}};
    const int left = take_float8_format(decoder), right = take_float8_format(decoder);
    return {.run = handlers[left][right], .mode = 2};
  }
  const u16 right_registers = decoder.take_one({"m16n8k8", "m16n8k16"}) + 1;
  const Type element = take_matrix_types(decoder);
  if (decoder.take_type() != f32) decoder.reject_form();
  return {.run = run_mma, .type = element, .mode = right_registers};
}

void decode_mma(Decoder& decoder) {
  decoder.ignore({"sync", "aligned", "row", "col"});
  Instruction product = take_product(decoder);
  const std::size_t right_registers = product.mode;
  if (decoder.elements(0).size() != 4) decoder.reject_form();
  for (const syntax::Operand& result : decoder.elements(0))
    product.operands.push_back(decoder.destination(result, b32));
  add_sources(decoder, product, 3, 4);
  add_sources(decoder, product, 2, right_registers);
  add_sources(decoder, product, 1, 2 * right_registers);
  decoder.converge();
  decoder.emit(std::move(product));
}

// An operand of wgmma in shared memory. Its outer index is the one that is not summed over.
class SharedOperand {
 public:
  SharedOperand(Warp& warp, Slot descriptor_slot, bool outer_is_contiguous)
      : warp_(warp), outer_is_contiguous_(outer_is_contiguous) {
    const u64 descriptor = warp.wide[descriptor_slot][0];
    const auto field = [&](int first_bit) {
      return static_cast<u32>(descriptor >> first_bit & 0x3fff) * vector_bytes;
    };
    constexpr u32 widths[] = {16, 128, 64, 32};
    start_ = field(0);
    leading_offset_ = field(16);
    stride_offset_ = field(32);
    width_ = widths[descriptor >> 62];
    if ((descriptor >> 49 & 7) != 0)
      warp.fault(0, "the emulator does not know descriptors with a base offset");
  }

  // A small matrix with a row for each outer index, or else for each step of the sum.
  SmallMatrix read(u32 outer_block, u32 step_block, bool by_outer) const {
    const u32 first = start_ + offset_of(outer_block, step_block);
    SmallMatrix matrix;
    for (u32 row = 0; row < side; ++row) {
      const u32 address = swizzled(first + row * width_, width_);
      const Transfer transfer{.kind = Transfer::Read, .shared = address, .bytes = vector_bytes};
      start_transfer(warp_, warp_.matrix_reads, transfer);
      std::memcpy(matrix[row].data(), warp_.block->shared_memory() + (address - shared_start), vector_bytes);
    }
    return by_outer == outer_is_contiguous_ ? transpose(matrix) : matrix;
  }

 private:
  u32 offset_of(u32 outer_block, u32 step_block) const {
    if (width_ == vector_bytes) return outer_block * stride_offset_ + step_block * leading_offset_;
    if (!outer_is_contiguous_) return outer_block * stride_offset_ + step_block * vector_bytes;
    const u32 along_row = outer_block * vector_bytes;
    return along_row / width_ * leading_offset_ + along_row % width_ + step_block * stride_offset_;
  }

  Warp& warp_;
  bool outer_is_contiguous_;
  u32 start_, leading_offset_, stride_offset_, width_;
};

enum ProductFlag : u16 { Negated = 1, LeftTransposed = 2, RightTransposed = 4 };

LeftOperand left_from_memory(Warp& warp, const Instruction& instruction) {
  const SharedOperand operand(warp, instruction.operands.back(), (instruction.mode & LeftTransposed) != 0);
  LeftOperand left;
  for (u32 i = 0; i < left.size(); ++i) {
    left[i] = widen(operand.read(warp.index % warps_per_group * 2 + i % 2, i / 2, true), instruction.type);
  }
  return left;
}

void require_whole_group(const Warp& warp) {
  require_whole_warp(warp);
  if (round_up(warp.index + 1, warps_per_group) > warp.launch->warps_per_block)
    warp.fault(0, "wgmma needs four warps");
}

// Its operands are d, whether to add to it, b and a. `immediate` is the number of registers of d.
void run_wgmma(Warp& warp, const Instruction& instruction) {
  require_whole_group(warp);
  const std::span<const Slot> slots = instruction.operands, rest = slots.subspan(instruction.immediate);
  const bool adds = warp.uniform(rest[0]) != 0;
  const LeftOperand left = rest.size() == 3 ? left_from_memory(warp, instruction)
                                            : left_from_registers(warp, rest.subspan(2), instruction.type);
  const SharedOperand operand(warp, rest[1], (instruction.mode & RightTransposed) != 0);
  for (u32 block = 0; block < instruction.immediate / 4; ++block) {
    const RightOperand right = {widen(operand.read(block, 0, false), instruction.type),
                                widen(operand.read(block, 1, false), instruction.type)};
    const Slot* sums = &slots[std::size_t{4} * block];
    multiply(warp, left, right, (instruction.mode & Negated) != 0 ? -1 : 1, sums, adds ? sums : nullptr);
  }
}

// With the operands of run_wgmma, both of which are K-major in shared memory.
template <AddProducts Add>
void run_wgmma_by_words(Warp& warp, const Instruction& instruction) {
  require_whole_group(warp);
  const std::span<const Slot> slots = instruction.operands, rest = slots.subspan(instruction.immediate);
  const bool adds = warp.uniform(rest[0]) != 0;
  const SharedOperand right(warp, rest[1], false), left(warp, rest[2], false);
  Registers<4> a;
  for (u32 i = 0; i < a.size(); ++i)
    a[i] = scatter(left.read(warp.index % warps_per_group * 2 + i % 2, i / 2, true));
  for (u32 block = 0; block < instruction.immediate / 4; ++block) {
    const Slot* own = &slots[std::size_t{4} * block];
    Registers<4> sums = adds ? registers_at<4>(warp, own) : Registers<4>{};
    multiply_words<Add>(sums, a, {scatter(right.read(block, 0, true)), scatter(right.read(block, 1, true))});
    for (u32 i = 0; i < sums.size(); ++i) warp.narrow[own[i]] = sums[i];
  }
}

// Null if the shape is for 16-bit floats.
decltype(Instruction::run) take_types_of_words(Decoder& decoder, std::string_view shape) {
  if (shape.ends_with("k16")) return nullptr;
  if (shape.ends_with("k8") && takes_all(decoder, {"f32", "tf32", "tf32"}))
    return run_wgmma_by_words<add_tf32_product>;
  if (shape.ends_with("k32") && takes_all(decoder, {"s32", "s8", "s8"}))
    return run_wgmma_by_words<add_int8_products>;
  if (!shape.ends_with("k32") || !decoder.take("f32")) decoder.reject_form();
  static constexpr decltype(Instruction::run) handlers[2][2] = {
      {run_wgmma_by_words<add_float8_products<0, 0>>, run_wgmma_by_words<add_float8_products<0, 1>>},
      {run_wgmma_by_words<add_float8_products<1, 0>>, run_wgmma_by_words<add_float8_products<1, 1>>}};
  const int left = take_float8_format(decoder), right = take_float8_format(decoder);
  return handlers[left][right];
}

void decode_product(Decoder& decoder) {
  const std::string_view shape = decoder.take_prefixed("m64n").value_or("");
  u32 columns = 0;
  std::from_chars(shape.data(), shape.data() + shape.size(), columns);
  if (columns % side != 0 || columns > max_columns) decoder.reject_form();
  Instruction product{.run = take_types_of_words(decoder, shape), .immediate = columns / 2};
  add_sources(decoder, product, 0, columns / 2);
  for (const syntax::Operand& sum : decoder.elements(0)) decoder.destination(sum, b32);  // Written in place.
  product.operands.push_back(decoder.source(3, pred));
  product.operands.push_back(decoder.source(2, b64));
  const bool left_is_in_registers = decoder.operand(1).kind == syntax::Operand::List;
  if (left_is_in_registers) {
    add_sources(decoder, product, 1, 4);
  } else {
    product.operands.push_back(decoder.source(1, b64));
  }
  const bool is_negated = decoder.operand_count() > 4 && decoder.literal(4) != decoder.literal(5);
  if (product.run != nullptr) {
    if (left_is_in_registers || is_negated) decoder.reject_form();
    return decoder.emit(std::move(product));
  }
  product.run = run_wgmma, product.type = take_matrix_types(decoder);
  if (is_negated) product.mode |= Negated;
  if (!left_is_in_registers && decoder.literal(6) != 0) product.mode |= LeftTransposed;
  if (decoder.literal(decoder.operand_count() - 1) != 0) product.mode |= RightTransposed;
  decoder.emit(std::move(product));
}

void decode_wgmma(Decoder& decoder) {
  decoder.ignore({"sync", "aligned"});
  decoder.converge();
  if (decoder.take("commit_group")) {
    decoder.emit({.run = run_commit<&Warp::matrix_reads>});
  } else if (decoder.take("wait_group")) {
    decoder.emit({.run = run_wait_for_groups<&Warp::matrix_reads>, .immediate = decoder.literal(0)});
    decoder.converge();
  } else if (decoder.take_one({"fence", "mma_async"}) == 1) {
    decode_product(decoder);
  }
}

constexpr Opcode opcodes[] = {
    {"ldmatrix", decode_move_matrices<false>},
    {"stmatrix", decode_move_matrices<true>},
    {"movmatrix", decode_movmatrix},
    {"mma", decode_mma},
    {"wgmma", decode_wgmma},
};

}  // namespace

std::span<const Opcode> matrix_opcodes() { return opcodes; }

}  // namespace warpweld::emulator
