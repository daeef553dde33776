#include "emulator/decoder.h"

#include <algorithm>
#include <functional>
#include <unordered_map>

#include "base/text.h"
#include "emulator/emulator.h"
#include "emulator/instructions/lanewise.h"
#include "emulator/instructions/opcodes.h"

namespace warpweld::emulator {
namespace {

using syntax::Operand;
using OpcodeIndex = std::unordered_map<std::string_view, const Opcode*>;

OpcodeIndex index_of(std::initializer_list<std::span<const Opcode>> tables) {
  OpcodeIndex index;
  for (const std::span<const Opcode> table : tables) {
    for (const Opcode& opcode : table) index[opcode.mnemonic] = &opcode;
  }
  return index;
}

const Opcode* find_opcode(std::string_view mnemonic, bool on_floats) {
  static const OpcodeIndex floats = index_of({float_opcodes()});
  static const OpcodeIndex others =
      index_of({integer_opcodes(), bit_opcodes(), comparison_opcodes(), conversion_opcodes(), move_opcodes(),
                control_opcodes(), call_opcodes(), load_store_opcodes(), collective_opcodes(),
                barrier_opcodes(), copy_opcodes(), matrix_opcodes()});
  const OpcodeIndex& index = on_floats && floats.contains(mnemonic) ? floats : others;
  const auto found = index.find(mnemonic);
  return found == index.end() ? nullptr : found->second;
}

}  // namespace

u64 bits_as(const Operand& number, Type type) {
  if (type == pred) return number.bits != 0;
  if (type == f32 && number.kind == Operand::Double) {
    return std::bit_cast<u32>(static_cast<float>(std::bit_cast<double>(number.bits)));
  }
  if (type == f64 && number.kind == Operand::Single) {
    return std::bit_cast<u64>(static_cast<double>(std::bit_cast<float>(static_cast<u32>(number.bits))));
  }
  return number.bits;
}

Decoder::Decoder(const syntax::Statement& statement, Assembler& assembler, Surroundings& surroundings)
    : statement_(statement), assembler_(assembler), surroundings_(surroundings) {
  std::string_view rest = statement.name;
  mnemonic_ = rest.substr(0, rest.find('.'));
  for (rest.remove_prefix(mnemonic_.size()); !rest.empty();
       rest.remove_prefix(modifiers_.back().size() + 1)) {
    modifiers_.push_back(rest.substr(1, rest.find('.', 1) - 1));
  }
}

void Decoder::decode() {
  assembler_.begin_statement({statement_.name, statement_.position});
  const std::optional<Type> last_type = modifiers_.empty() ? std::nullopt : type_named(modifiers_.back());
  const Opcode* opcode = find_opcode(mnemonic_, last_type && last_type->is_float());
  if (!opcode) reject("it does not know this instruction");

  // A branch uses its guard itself. Any other instruction is jumped over.
  if (statement_.guard) assembler_.begin_passage(Purpose::Acts);
  if (statement_.guard && mnemonic_ == "bra") {
    assembler_.jump_if(source(*statement_.guard, pred), label(operand(0)));
    return;
  }
  std::optional<Label> skip;
  if (statement_.guard) {
    Operand opposite = *statement_.guard;
    opposite.negated = !opposite.negated;
    skip = assembler_.new_label();
    assembler_.jump_if(source(opposite, pred), *skip);
  }
  assembler_.begin_passage(purpose());
  opcode->decode(*this);
  if (!modifiers_.empty()) reject(concat("it does not know the modifier .", modifiers_[0], " here"));
  for (const auto& [target, value, type] : widenings_) copy(target, resize(value, type, true));
  if (skip) assembler_.place(*skip);
}

Purpose Decoder::purpose() const {
  static const OpcodeIndex on_registers =
      index_of({float_opcodes(), integer_opcodes(), bit_opcodes(), comparison_opcodes(), conversion_opcodes(),
                move_opcodes(), collective_opcodes()});
  if (on_registers.contains(mnemonic_) || mnemonic_ == "mma" || mnemonic_ == "movmatrix")
    return Purpose::Computes;
  // The first wgmma of a chain is handed its accumulators, and ignores them.
  const bool parks = (mnemonic_ == "st" && !has("global")) || mnemonic_ == "stmatrix" || mnemonic_ == "wgmma";
  if (parks) return Purpose::Parks;
  return mnemonic_ == "st" && (has("v2") || has("v4")) ? Purpose::Stores : Purpose::Acts;
}

void Decoder::reject(std::string_view reason) const {
  throw Fault(concat("the emulator cannot run '", statement_.name, "' on line ", statement_.position.ptx_line,
                     " of the PTX: ", reason));
}

bool Decoder::has(std::string_view modifier) const {
  return std::ranges::find(modifiers_, modifier) != modifiers_.end();
}

bool Decoder::take(std::string_view modifier) {
  const auto found = std::ranges::find(modifiers_, modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

void Decoder::ignore(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view modifier : modifiers) take(modifier);
}

std::optional<std::string_view> Decoder::take_prefixed(std::string_view prefix) {
  for (const std::string_view modifier : modifiers_) {
    if (modifier.starts_with(prefix) && take(modifier)) return modifier.substr(prefix.size());
  }
  return std::nullopt;
}

std::optional<u16> Decoder::take_any(std::initializer_list<std::string_view> choices) {
  u16 index = 0;
  for (const std::string_view choice : choices) {
    if (take(choice)) return index;
    ++index;
  }
  return std::nullopt;
}

u16 Decoder::take_one(std::initializer_list<std::string_view> choices) {
  const std::optional<u16> choice = take_any(choices);
  if (!choice) reject(concat("it knows only the forms with .", join(choices, ", .")));
  return *choice;
}

Type Decoder::take_type() {
  for (const std::string_view modifier : modifiers_) {
    if (const std::optional<Type> type = type_named(modifier); type && take(modifier)) return *type;
  }
  reject("it does not know this type");
}

Space Decoder::take_space() {
  for (const std::string_view modifier : modifiers_) {
    if (const std::optional<Space> space = space_named(modifier); space && take(modifier)) return *space;
  }
  return Space::Generic;
}

const Operand& Decoder::operand(std::size_t index) const {
  if (index >= operand_count()) reject("an operand is missing");
  return statement_.operands[index];
}

std::span<const Operand> Decoder::elements(std::size_t index) const {
  const Operand& whole = operand(index);
  if (whole.kind != Operand::List && whole.kind != Operand::Pair) return {&whole, 1};
  return whole.items;
}

const Symbol& Decoder::symbol(const Operand& operand) const {
  if (operand.kind != Operand::Name) reject("an operand is not of the kind that it expects");
  const Symbol* found = surroundings_.find(operand.name);
  if (!found) reject(concat("it does not know the name '", operand.name, "'"));
  return *found;
}

bool Decoder::is_predicate(std::size_t index) const {
  return operand(index).kind == Operand::Name && symbol(operand(index)).type == pred;
}

u64 Decoder::literal(std::size_t index) const {
  if (operand(index).kind != Operand::Integer) reject("an operand must be a number");
  return operand(index).bits;
}

Label Decoder::label(const Operand& operand) const {
  const Symbol& target = symbol(operand);
  if (target.kind != Symbol::Target) reject(concat("'", operand.name, "' is not a label"));
  return static_cast<Label>(target.value);
}

Slot Decoder::named_value(const Operand& operand, Type type, bool is_address) {
  if (!surroundings_.find(operand.name)) {
    if (const SpecialFill fill = special_named(operand.name)) return assembler_.special(fill);
  }
  const Symbol& named = symbol(operand);
  switch (named.kind) {
    case Symbol::Register: return assembler_.read(static_cast<Slot>(named.value), type, is_address);
    case Symbol::Memory: return constant(named.value, type);
    case Symbol::DynamicShared: return assembler_.special(fill_dynamic_shared_start);
    default: reject("a label is not a value");
  }
}

Slot Decoder::source(const Operand& operand, Type type) {
  if (operand.kind == Operand::Integer || operand.kind == Operand::Single ||
      operand.kind == Operand::Double) {
    return constant(bits_as(operand, type), type);
  }
  const Slot value = resize(named_value(operand, type), b32, type.is_wide());
  if (operand.negated) return apply(lanewise<u32>(std::logical_not{}), {value});
  if (operand.bits != 0) return apply(on_bits<2>(type, std::plus{}), {value, constant(operand.bits, type)});
  return value;
}

Address Decoder::address(std::size_t index, Space space) {
  const Operand& brackets = operand(index);
  if (brackets.kind != Operand::Address || brackets.items.empty()) reject("an operand must be an address");
  const Operand& base = brackets.items[0];
  if (base.kind == Operand::Integer) return {space, constant(0, b64), base.bits, true};
  const Symbol& named = symbol(base);
  if (named.kind != Symbol::Register) {
    space = named.space;
  } else if (space == Space::Parameter && surroundings_.return_label()) {
    space = Space::Local;  // Where the parameters of an inlined function are.
  }
  return {space, resize(named_value(base, b64, true), b32, true), base.bits, named.kind != Symbol::Register};
}

Slot Decoder::full_address(std::size_t index, Space space) {
  const Address parts = address(index, space);
  const u64 offset = parts.offset + (space == Space::Generic ? window_of(parts.space) : 0);
  return offset == 0 ? parts.base
                     : apply(lanewise<u64, u64>(std::plus{}), {parts.base, constant(offset, b64)});
}

Slot Decoder::target_register(const Operand& operand) {
  const Symbol& named = symbol(operand);
  if (named.kind != Symbol::Register) reject(concat("'", operand.name, "' is not a register"));
  return assembler_.write(static_cast<Slot>(named.value));
}

Slot Decoder::destination(const Operand& operand, Type type) {
  if (operand.name == "_") return assembler_.temporary(type.is_wide());
  const Slot target = target_register(operand);
  if (assembler_.is_wide(target) == type.is_wide()) return target;
  if (type.is_wide()) reject(concat("'", operand.name, "' is too narrow"));
  widenings_.push_back({target, assembler_.temporary(false), type});
  return widenings_.back().value;
}

void Decoder::assign(const Operand& operand, Slot value, Type type) {
  if (operand.name == "_") return;
  const Slot target = target_register(operand);
  copy(target, resize(value, type, assembler_.is_wide(target)));
}

Slot Decoder::apply(Operation operation, std::initializer_list<Slot> sources) {
  const Slot result = assembler_.temporary(operation.wide);
  Instruction instruction{.run = operation.run};
  instruction.operands.reserve(sources.size() + 1);
  instruction.operands.push_back(result);
  for (const Slot source : sources) instruction.operands.push_back(source);
  emit(std::move(instruction));
  return result;
}

Slot Decoder::extend(Slot value, Type type) {
  if (type.bytes() >= 4) return value;
  if (!type.is_signed())
    return apply(lanewise<u32, u32>(std::bit_and{}), {value, constant((1U << type.bits) - 1)});
  const auto to_i32 = [](i32 x) { return x; };
  return apply(type.bits == 8 ? lanewise<i8>(to_i32) : lanewise<i16>(to_i32), {value});
}

Slot Decoder::resize(Slot value, Type type, bool wide) {
  if (assembler_.is_wide(value) == wide) return value;
  if (!wide) return apply(lanewise<u64>([](u64 x) { return static_cast<u32>(x); }), {value});
  const auto widen = [](i64 x) { return x; };
  return apply(type.is_signed() ? lanewise<i32>(widen) : lanewise<u32>(widen), {value});
}

void Decoder::copy(Slot target, Slot value) {
  if (assembler_.redirect(value, target)) return;
  const Operation move = on_bits<1>(assembler_.is_wide(target) ? b64 : b32, [](auto x) { return x; });
  emit({.run = move.run, .operands = {target, value}});
}

}  // namespace warpweld::emulator
