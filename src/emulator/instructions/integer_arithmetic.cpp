// Arithmetic on integers. Those of 16 bits are extended and computed in 32.
#include <algorithm>
#include <functional>
#include <limits>

#include "emulator/instructions/floats.h"
#include "emulator/instructions/lanewise.h"
#include "emulator/instructions/opcodes.h"

namespace warpweld::emulator {
namespace {

template <class T>
using Doubled =
    std::conditional_t<sizeof(T) == 8, std::conditional_t<std::is_signed_v<T>, __int128_t, __uint128_t>,
                       std::conditional_t<std::is_signed_v<T>, i64, u64>>;

Slot extended(Decoder& decoder, std::size_t index, Type type) {
  return decoder.extend(decoder.source(index, type), type);
}

// Some bits of a 32-bit operand, extended as `type` says.
Slot field(Decoder& decoder, std::size_t index, Type type, u32 first_bit, u32 bits) {
  const auto extract = []<class T>(T x, u32 start, u32 length) {
    return static_cast<T>(to_word(x) << (32 - start - length)) >> (32 - length);
  };
  return decoder.apply(type.is_signed() ? lanewise<i32, u32, u32>(extract) : on<3, u32>(extract),
                       {decoder.source(index, b32), decoder.constant(first_bit), decoder.constant(bits)});
}

Slot sum(Decoder& decoder, Type type, Slot a, Slot b) {
  return decoder.apply(on_bits<2>(type, std::plus{}), {a, b});
}

void assign_pair(Decoder& decoder, Type type, Operation operation) {
  const auto half = [&](u32 first_bit) {
    return decoder.apply(operation,
                         {field(decoder, 1, type, first_bit, 16), field(decoder, 2, type, first_bit, 16)});
  };
  decoder.assign(pack_halves(decoder, half(0), half(16)), type);
}

template <class Function>
void binary(Decoder& decoder, Function function) {
  const Type type = decoder.take_type();
  const Operation operation = on_integers<2>(type, function);
  if (type.paired) return assign_pair(decoder, type, operation);
  decoder.assign(decoder.apply(operation, {extended(decoder, 1, type), extended(decoder, 2, type)}), type);
}

template <class Combine>
void assign_with_carry(Decoder& decoder, Type type, Slot a, Slot b, bool takes_carry) {
  Assembler& assembler = decoder.assembler();
  const Slot flag = decoder.surroundings().carry();
  const Slot carry = takes_carry ? decoder.resize(assembler.read(flag, pred), b32, type.is_wide())
                                 : decoder.constant(0, type);
  const auto result_of = [](auto x, auto y, auto z) { return Combine{}(Combine{}(x, y), z); };
  const auto carry_of = []<class T>(T x, T y, T z) {
    return Combine{}(Combine{}(Doubled<T>{x}, y), z) > std::numeric_limits<T>::max();
  };
  const Slot result = decoder.apply(on_bits<3>(type, result_of), {a, b, carry});
  if (decoder.take("cc"))
    decoder.copy(assembler.write(flag), decoder.apply(on_bits<3>(type, carry_of), {a, b, carry}));
  decoder.assign(result, type);
}

template <class Combine, bool TakesCarry>
void decode_sum(Decoder& decoder) {
  const Type type = decoder.take_type();
  if (type.paired) return assign_pair(decoder, type, on<2, u32>(Combine{}));
  const Slot a = decoder.source(1, type), b = decoder.source(2, type);
  if (TakesCarry || decoder.has("cc")) return assign_with_carry<Combine>(decoder, type, a, b, TakesCarry);
  const auto saturated = [](i64 x, i64 y) {
    return static_cast<i32>(
        std::clamp<i64>(Combine{}(x, y), std::numeric_limits<i32>::min(), std::numeric_limits<i32>::max()));
  };
  decoder.assign(
      decoder.apply(decoder.take("sat") ? on<2, i32>(saturated) : on_bits<2>(type, Combine{}), {a, b}), type);
}

// Sets `type` to that of the product.
Slot multiply(Decoder& decoder, Type& type) {
  enum Part : u16 { Low, High, Whole };
  const u16 part = decoder.take_one({"lo", "hi", "wide"});
  const Type factor = type;
  const Slot a = extended(decoder, 1, factor), b = extended(decoder, 2, factor);
  if (part == Whole) type.bits *= 2;
  if (part == Low || factor.bits == 16) {
    const Slot product = decoder.apply(on_bits<2>(factor, std::multiplies{}), {a, b});
    return part == High ? decoder.apply(lanewise<u32>([](u32 x) { return x >> 16; }), {product}) : product;
  }
  const auto high = []<class T>(T x, T y) { return static_cast<T>(Doubled<T>{x} * y >> 8 * sizeof(T)); };
  if (part == High) return decoder.apply(on_integers<2>(factor, high), {a, b});
  if (factor.is_wide()) decoder.reject_form();
  const auto whole = []<class T>(T x, T y) { return Doubled<T>{x} * y; };
  return decoder.apply(factor.is_signed() ? on<2, i32>(whole) : on<2, u32>(whole), {a, b});
}

void decode_mul(Decoder& decoder) {
  Type type = decoder.take_type();
  const Slot product = multiply(decoder, type);
  decoder.assign(product, type);
}

template <bool TakesCarry>
void decode_mad(Decoder& decoder) {
  Type type = decoder.take_type();
  const Slot product = multiply(decoder, type), addend = decoder.source(3, type);
  if (TakesCarry || decoder.has("cc"))
    return assign_with_carry<std::plus<>>(decoder, type, product, addend, TakesCarry);
  decoder.assign(sum(decoder, type, product, addend), type);
}

template <bool Adds>
void decode_mul24(Decoder& decoder) {
  const Type type = decoder.take_type();
  const auto part = [](i64 a, i64 b, u32 shift) { return static_cast<u32>(a * b >> shift); };
  const Slot shift = decoder.constant(decoder.take_one({"lo", "hi"}) == 0 ? 0 : 16);
  const Slot product = decoder.apply(lanewise<i32, i32, u32>(part),
                                     {field(decoder, 1, type, 0, 24), field(decoder, 2, type, 0, 24), shift});
  decoder.assign(Adds ? sum(decoder, type, product, decoder.source(3, type)) : product, type);
}

// The first operand has `Terms` fields, and each meets a byte of the second.
template <u32 Terms>
void decode_dot_product(Decoder& decoder) {
  const Type left = decoder.take_type(), right = decoder.take_type();
  const u32 first_byte = Terms == 2 && decoder.take_one({"lo", "hi"}) == 1 ? 2 : 0, bits = 32 / Terms;
  Slot total = decoder.source(3, b32);
  for (u32 term = 0; term < Terms; ++term) {
    const Slot a = field(decoder, 1, left, term * bits, bits),
               b = field(decoder, 2, right, (first_byte + term) * 8, 8);
    total = sum(decoder, b32, total, decoder.apply(on<2, u32>(std::multiplies{}), {a, b}));
  }
  decoder.assign(total, b32);
}

void decode_sad(Decoder& decoder) {
  const Type type = decoder.take_type();
  const auto distance = [](auto a, auto b) {
    return a < b ? to_word(b) - to_word(a) : to_word(a) - to_word(b);
  };
  const Slot value =
      decoder.apply(on_integers<2>(type, distance), {extended(decoder, 1, type), extended(decoder, 2, type)});
  decoder.assign(sum(decoder, type, value, decoder.source(3, type)), type);
}

template <class T>
T negate(T x) {
  return static_cast<T>(-to_word(x));
}

// A GPU does not trap, and gives all ones for a division by zero.
template <class T>
T quotient(T a, T b) {
  return b == 0 ? T(-1) : std::is_signed_v<T> && b == T(-1) ? negate(a) : a / b;
}

template <class T>
T remainder(T a, T b) {
  return b == 0 ? T(-1) : std::is_signed_v<T> && b == T(-1) ? 0 : a % b;
}

template <class Function>
void unary(Decoder& decoder, Function function) {
  const Type type = decoder.take_type();
  decoder.assign(decoder.apply(on_integers<1>(type, function), {extended(decoder, 1, type)}), type);
}

template <class Function>
void extreme(Decoder& decoder, Function function) {
  if (!decoder.take("relu")) return binary(decoder, function);
  binary(decoder, []<class T>(T a, T b) { return std::max(Function{}(a, b), T{0}); });
}

constexpr Opcode opcodes[] = {
    {"add", decode_sum<std::plus<>, false>},
    {"addc", decode_sum<std::plus<>, true>},
    {"sub", decode_sum<std::minus<>, false>},
    {"subc", decode_sum<std::minus<>, true>},
    {"mul", decode_mul},
    {"mad", decode_mad<false>},
    {"madc", decode_mad<true>},
    {"mul24", decode_mul24<false>},
    {"mad24", decode_mul24<true>},
    {"dp2a", decode_dot_product<2>},
    {"dp4a", decode_dot_product<4>},
    {"sad", decode_sad},
    {"div", [](Decoder& d) { binary(d, [](auto a, auto b) { return quotient(a, b); }); }},
    {"rem", [](Decoder& d) { binary(d, [](auto a, auto b) { return remainder(a, b); }); }},
    {"min", [](Decoder& d) { extreme(d, [](auto a, auto b) { return a < b ? a : b; }); }},
    {"max", [](Decoder& d) { extreme(d, [](auto a, auto b) { return a > b ? a : b; }); }},
    {"neg", [](Decoder& d) { unary(d, [](auto x) { return negate(x); }); }},
    {"abs", [](Decoder& d) { unary(d, [](auto x) { return x > 0 ? x : negate(x); }); }},
};

}  // namespace

std::span<const Opcode> integer_opcodes() { return opcodes; }

}  // namespace warpweld::emulator
