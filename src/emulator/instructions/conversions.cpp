// cvt, between any two types.
#include <algorithm>

#include "emulator/instructions/floats.h"
#include "emulator/instructions/lanewise.h"
#include "emulator/instructions/opcodes.h"

namespace warpweld::emulator {
namespace {

u64 largest(Type type) { return ~u64{0} >> (64 - type.bits + (type.is_signed() ? 1 : 0)); }
i64 smallest(Type type) { return type.is_signed() ? static_cast<i64>(~largest(type)) : 0; }

Slot between_integers(Decoder& decoder, Type to, Type from) {
  Slot value = decoder.extend(decoder.source(1, from), from);
  if (decoder.take("sat")) {
    const auto clamp = [](auto x, i64 low, u64 high) {
      return static_cast<u64>(std::clamp<__int128_t>(x, low, high));
    };
    const Operation operation =
        from.is_signed() ? lanewise<i64, i64, u64>(clamp) : lanewise<u64, i64, u64>(clamp);
    value = decoder.apply(operation, {decoder.resize(value, from, true), decoder.constant(smallest(to), b64),
                                      decoder.constant(largest(to), b64)});
  }
  return decoder.extend(decoder.resize(value, from, to.is_wide()), to);
}

Slot round_to_integer(Decoder& decoder, Slot value, Type type, Rounding rounding) {
  const Operation operations[] = {
      on_floats<1>(type, [](auto x) { return canonical(std::nearbyint(x)); }),
      on_floats<1>(type, [](auto x) { return canonical(std::trunc(x)); }),
      on_floats<1>(type, [](auto x) { return canonical(std::floor(x)); }),
      on_floats<1>(type, [](auto x) { return canonical(std::ceil(x)); }),
  };
  return decoder.apply(operations[static_cast<int>(rounding)], {value});
}

std::optional<Rounding> take_integer_rounding(Decoder& decoder) {
  const std::optional<u16> choice = decoder.take_any({"rni", "rzi", "rmi", "rpi"});
  return choice ? std::optional(static_cast<Rounding>(*choice)) : std::nullopt;
}

Slot float_to_integer(Decoder& decoder, Type to, Type from) {
  const std::optional<Rounding> rounding = take_integer_rounding(decoder);
  if (!rounding) decoder.reject_form();
  decoder.take("sat");
  const Slot whole = round_to_integer(
      decoder, float_source(decoder, 1, from, decoder.take("ftz") && from == f32), from, *rounding);
  const auto convert = [](double x, i64 low, u64 high, u64 for_nan) {
    if (std::isnan(x)) return for_nan;
    if (x >= static_cast<double>(high)) return high;
    if (x <= static_cast<double>(low)) return static_cast<u64>(low);
    return x < 0 ? static_cast<u64>(static_cast<i64>(x)) : static_cast<u64>(x);
  };
  const Operation operation =
      from.is_wide() ? lanewise<double, i64, u64, u64>(convert) : lanewise<float, i64, u64, u64>(convert);
  const u64 for_nan = from.is_wide() || to.is_wide() ? u64{1} << (to.bits - 1) : 0;
  const Slot value =
      decoder.apply(operation, {whole, decoder.constant(smallest(to), b64),
                                decoder.constant(largest(to), b64), decoder.constant(for_nan, b64)});
  return decoder.extend(decoder.resize(value, to, to.is_wide()), to);
}

// The next two give a float64 or a float32. The latter is rounded to odd if a half is to be made of it.
Slot from_integer(Decoder& decoder, Type to, Type from, Rounding rounding) {
  const Slot value = decoder.extend(decoder.source(1, from), from);
  if (to.is_half())
    return decoder.apply(on_integers<1>(from, [](auto x) { return round_to_odd(x); }), {value});
  // Converting an unsigned integer may take a subtraction, whose zero is negative when it rounds down.
  const auto convert = []<class T>(auto x, T) { return x == 0 ? T{0} : static_cast<T>(x); };
  using Convert = decltype(convert);
  const Operation operation = to.is_wide() ? on_integers<1>(from, [](auto x) { return Convert{}(x, 0.0); })
                                           : on_integers<1>(from, [](auto x) { return Convert{}(x, 0.0F); });
  return apply_rounded(decoder, rounding, operation, {value});
}

Slot from_float(Decoder& decoder, Slot value, Type to, Type from, Rounding rounding) {
  if (to == f32 && from == f32)
    return decoder.apply(lanewise<float>([](float x) { return canonical(x); }), {value});
  if (to.is_wide() == from.is_wide()) return value;
  if (to.is_wide()) return decoder.apply(lanewise<float>([](double x) { return x; }), {value});
  if (to.is_half()) return decoder.apply(lanewise<double>([](double x) { return round_to_odd(x); }), {value});
  return apply_rounded(decoder, rounding, lanewise<double>([](double x) { return static_cast<float>(x); }),
                       {value});
}

// Unlike a float32, a float64 that is NaN passes its sign and the start of its fraction on to a half.
Slot keep_nan(Decoder& decoder, Slot half, Slot source, Type to) {
  const auto keep = [](u32 rounded, double x, u32 fraction_bits) {
    const u64 bits = to_word(x);
    const u64 nan =
        (bits >> 48 & 0x8000) | (0x7fff & ~0U << (fraction_bits - 1)) | bits << 12 >> (64 - fraction_bits);
    return std::isnan(x) ? static_cast<u32>(nan) : rounded;
  };
  return decoder.apply(lanewise<u32, double, u32>(keep),
                       {half, source, decoder.constant(to.kind == Type::Float ? 10 : 7)});
}

Slot to_float(Decoder& decoder, Type to, Type from) {
  const std::optional<Rounding> integer_rounding = take_integer_rounding(decoder);
  const Rounding rounding = take_rounding(decoder);
  const bool flushes = decoder.take("ftz"), saturates = decoder.take("sat"), rectifies = decoder.take("relu");
  const bool stays_finite = to.is_half() && decoder.take("satfinite");
  const auto convert = [&](std::size_t index) {
    Slot value = from.is_float() ? float_source(decoder, index, from, flushes && from == f32)
                                 : from_integer(decoder, to, from, rounding);
    if (integer_rounding) value = round_to_integer(decoder, value, from, *integer_rounding);
    if (from.is_float()) value = from_float(decoder, value, to, from, rounding);
    if (flushes && to == f32) value = flush(decoder, value, to);
    if (saturates) value = saturate(decoder, value, to);
    if (rectifies) value = rectify(decoder, value);
    if (stays_finite) {
      const float limit = to.kind == Type::Float ? from_f16(0x7bff) : from_bf16(0x7f7f);
      const auto clamp = [](float x, float most) { return x > most ? most : x < -most ? -most : x; };
      value = decoder.apply(on<2, float>(clamp), {value, decoder.constant(to_word(limit))});
    }
    if (to.is_half()) value = narrow_to_half(decoder, value, to, rounding);
    return to.is_half() && from == f64 ? keep_nan(decoder, value, decoder.source(index, from), to) : value;
  };
  const Slot first = convert(1);
  return to.paired ? pack_halves(decoder, convert(2), first) : first;
}

// A pair of 8-bit floats is made of two float32s, and makes two float16s.
void convert_float8_pair(Decoder& decoder, u16 format) {
  constexpr Type b16{Type::Bits, 16};
  const Type other = decoder.take_type();
  decoder.take_one({"rn"});
  if (other == f32 && decoder.take("satfinite")) {
    const auto encode = [](float high, float low, u32 which) {
      return float8_formats[which].encode(high) << 8 | float8_formats[which].encode(low);
    };
    decoder.assign(decoder.apply(lanewise<float, float, u32>(encode),
                                 {decoder.source(1, f32), decoder.source(2, f32), decoder.constant(format)}),
                   b16);
    return;
  }
  if (other != Type{Type::Float, 16, true}) decoder.reject_form();
  const auto decode = [](u32 pair, u32 which) {
    return to_f16(float8_formats[which].decode(pair >> 8)) << 16 | to_f16(float8_formats[which].decode(pair));
  };
  decoder.assign(
      decoder.apply(lanewise<u32, u32>(decode), {decoder.source(1, b16), decoder.constant(format)}), other);
}

void decode_cvt(Decoder& decoder) {
  if (const std::optional<u16> format = decoder.take_any({"e4m3x2", "e5m2x2"})) {
    convert_float8_pair(decoder, *format);
    return;
  }
  const Type to = decoder.take_type(), from = decoder.take_type();
  if (from.paired) decoder.reject_form();
  const Slot value = to.is_float()     ? to_float(decoder, to, from)
                     : from.is_float() ? float_to_integer(decoder, to, from)
                                       : between_integers(decoder, to, from);
  decoder.assign(value, to);
}

constexpr Opcode opcodes[] = {{"cvt", decode_cvt}};

}  // namespace

std::span<const Opcode> conversion_opcodes() { return opcodes; }

}  // namespace warpweld::emulator
