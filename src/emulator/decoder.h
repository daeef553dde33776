// What the files in instructions/ use to turn one instruction of PTX into the emulator's own.
#pragma once

#include <initializer_list>
#include <span>
#include <string_view>
#include <vector>

#include "emulator/assembler.h"
#include "emulator/code.h"
#include "emulator/syntax.h"

namespace warpweld::emulator {

// What a name stands for.
struct Symbol {
  enum Kind : u8 { Register, Memory, DynamicShared, Target };
  Kind kind = Register;
  Space space = Space::Register;
  u64 value = 0;  // A slot, an address or a label.
  Type type;
  std::span<const syntax::Operand> targets;  // Of an indexed branch.
};

// The function that an instruction stands in.
class Surroundings {
 public:
  virtual const Symbol* find(std::string_view name) = 0;
  virtual Slot carry() = 0;

  // Where a function returns to. A kernel has no such place.
  virtual std::optional<Label> return_label() const = 0;

  // Decodes a function's body here. False if the file does not define it.
  virtual bool inline_call(std::string_view name, std::span<const Symbol> results,
                           std::span<const Symbol> arguments) = 0;

 protected:
  ~Surroundings() = default;
};

// A handler whose one result depends on its sources alone.
struct Operation {
  Handler run;
  bool wide;
};

struct Address {
  Space space;
  Slot base;  // Of 64 bits.
  u64 offset;
  bool is_fixed;  // The base is no register.
};

class Decoder {
 public:
  Decoder(const syntax::Statement& statement, Assembler& assembler, Surroundings& surroundings);

  // Emits the statement, or throws a Fault unless every modifier has been understood.
  void decode();

  [[noreturn]] void reject(std::string_view reason) const;
  [[noreturn]] void reject_form() const { reject("it does not know this form"); }

  // Modifiers. Each is taken once.
  bool has(std::string_view modifier) const;
  bool take(std::string_view modifier);
  void ignore(std::initializer_list<std::string_view> modifiers);
  void ignore_all() { modifiers_.clear(); }
  std::optional<std::string_view> take_prefixed(std::string_view prefix);  // Returns what follows it.
  std::optional<u16> take_any(std::initializer_list<std::string_view> choices);
  u16 take_one(std::initializer_list<std::string_view> choices);
  Type take_type();
  Space take_space();  // Generic if there is none.

  // Operands.
  std::size_t operand_count() const { return statement_.operands.size(); }
  const syntax::Operand& operand(std::size_t index) const;
  std::span<const syntax::Operand> elements(std::size_t index) const;  // Of a list or a pair; else itself.
  const Symbol& symbol(const syntax::Operand& operand) const;
  bool is_predicate(std::size_t index) const;
  u64 literal(std::size_t index) const;
  Label label(const syntax::Operand& operand) const;

  Slot source(const syntax::Operand& operand, Type type);
  Slot source(std::size_t index, Type type) { return source(operand(index), type); }
  Address address(std::size_t index, Space space);
  Slot full_address(std::size_t index, Space space);  // With its offset added.

  // For a handler to write to. A value of `type` is extended if the register is wider.
  Slot destination(const syntax::Operand& operand, Type type);
  Slot destination(std::size_t index, Type type) { return destination(operand(index), type); }

  // Ends the life of `value`, if it is a temporary.
  void assign(const syntax::Operand& operand, Slot value, Type type);
  void assign(Slot value, Type type) { assign(operand(0), value, type); }

  // Emitting.
  Slot constant(u64 bits, Type type = b32) { return assembler_.constant(type.is_wide(), bits); }
  Slot apply(Operation operation, std::initializer_list<Slot> sources);
  Slot extend(Slot value, Type type);             // Fills the bits above a value of 8 or 16.
  Slot resize(Slot value, Type type, bool wide);  // Between registers of 32 and 64 bits.
  void copy(Slot target, Slot value);
  void emit(Instruction instruction) { assembler_.emit(std::move(instruction)); }
  void converge(Slot members, bool orders_memory = true) {
    emit({.operands = {members}, .flow = Flow::Converge, .mode = orders_memory});
  }
  void converge() { converge(constant(all_lanes)); }

  Assembler& assembler() { return assembler_; }
  Surroundings& surroundings() { return surroundings_; }

 private:
  struct Widening {
    Slot target, value;
    Type type;
  };

  Purpose purpose() const;
  Slot named_value(const syntax::Operand& operand, Type type, bool is_address = false);
  Slot target_register(const syntax::Operand& operand);

  const syntax::Statement& statement_;
  Assembler& assembler_;
  Surroundings& surroundings_;
  std::string_view mnemonic_;
  std::vector<std::string_view> modifiers_;  // Those not yet taken.
  std::vector<Widening> widenings_;
};

// The bits of a number that is written where `type` is expected.
u64 bits_as(const syntax::Operand& number, Type type);

}  // namespace warpweld::emulator
