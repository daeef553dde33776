#include "emulator/assembler.h"

namespace warpweld::emulator {

void Assembler::begin_statement(const Origin& origin) {
  origin_ = origin;
  ++statement_;
}

void Assembler::begin_passage(Purpose purpose) {
  watch_.begin_passage(static_cast<u32>(kernel_.instructions.size()), purpose);
}

Slot Assembler::new_register(Register like) {
  registers_.push_back(like);
  return static_cast<Slot>(registers_.size() - 1);
}

Slot Assembler::named_register(std::string_view name, Type type) {
  const Slot slot = new_register({.wide = type.is_wide()});
  watch_.declare(slot, name, type);
  return slot;
}

Slot Assembler::temporary(bool wide) {
  const Slot slot = new_register({.wide = wide, .temporary = true});
  mention(slot);
  return slot;
}

Slot Assembler::constant(bool wide, u64 bits) {
  const auto [entry, is_new] = constants_.try_emplace({wide, wide ? bits : static_cast<u32>(bits)});
  if (is_new) {
    entry->second = new_register({.wide = wide, .lasting = true});
    kernel_.constants.push_back({entry->second, wide, bits});
  }
  return entry->second;
}

Slot Assembler::special(void (*fill)(const Warp&, Lanes<u32>&)) {
  for (const Special& known : kernel_.specials) {
    if (known.fill == fill) return known.slot;
  }
  kernel_.specials.push_back({new_register({.lasting = true}), fill});
  return kernel_.specials.back().slot;
}

void Assembler::mention(Slot slot) {
  Register& used = registers_[slot];
  if (used.first_statement == 0) used.first_statement = statement_;
  if (used.first_statement <= last_labelled_) used.lasting = true;
  used.last_statement = statement_;
}

Slot Assembler::read(Slot slot, Type type, bool is_address) {
  watch_.note_read(slot, type, is_address);
  mention(slot);
  if (registers_[slot].first_statement == statement_) registers_[slot].lasting = true;
  return slot;
}

Slot Assembler::write(Slot slot) {
  watch_.note_write(slot);
  mention(slot);
  return slot;
}

void Assembler::emit(Instruction instruction) {
  kernel_.instructions.push_back(std::move(instruction));
  kernel_.origins.push_back(origin_);
}

bool Assembler::redirect(Slot value, Slot target) {
  if (!registers_[value].temporary) return false;
  std::vector<Slot>& operands = kernel_.instructions.back().operands;
  if (operands.empty() || operands[0] != value) return false;
  operands[0] = target;
  return true;
}

Label Assembler::new_label() {
  labels_.push_back(0);
  return static_cast<Label>(labels_.size() - 1);
}

void Assembler::place(Label label) {
  labels_[static_cast<u32>(label)] = static_cast<u32>(kernel_.instructions.size());
  last_labelled_ = statement_;
  begin_passage(Purpose::Acts);
}

void Assembler::jump(Label label) { emit({.flow = Flow::Jump, .immediate = static_cast<u32>(label)}); }

void Assembler::jump_if(Slot condition, Label label) {
  emit({.operands = {condition}, .flow = Flow::JumpIf, .immediate = static_cast<u32>(label)});
}

std::vector<Slot> Assembler::assign_slots() {
  std::vector<Slot> slots(registers_.size());
  const auto fresh_slot = [&](bool wide) { return wide ? kernel_.wide_slots++ : kernel_.narrow_slots++; };
  std::vector<std::vector<Slot>> born(statement_ + 1), dying(statement_ + 1);
  for (Slot id = 0; id < registers_.size(); ++id) {
    const Register& used = registers_[id];
    if (used.lasting) {
      slots[id] = fresh_slot(used.wide);
    } else {
      born[used.first_statement].push_back(id);
      dying[used.last_statement].push_back(id);
    }
  }
  std::vector<Slot> vacant[2];
  for (u32 statement = 1; statement <= statement_; ++statement) {
    for (const Slot id : born[statement]) {
      std::vector<Slot>& pool = vacant[is_wide(id)];
      if (pool.empty()) pool.push_back(fresh_slot(is_wide(id)));
      slots[id] = pool.back();
      pool.pop_back();
    }
    for (const Slot id : dying[statement]) vacant[is_wide(id)].push_back(slots[id]);
  }
  return slots;
}

void Assembler::finish() {
  begin_passage(Purpose::Acts);
  emit({.flow = Flow::Exit});
  for (Instruction& instruction : kernel_.instructions) {
    if (instruction.jumps()) instruction.immediate = labels_[instruction.immediate];
  }
  std::move(watch_).instrument(kernel_, [&](Slot slot) { return new_register(registers_[slot]); });

  const std::vector<Slot> slots = assign_slots();
  for (Constant& constant : kernel_.constants) constant.slot = slots[constant.slot];
  for (Special& special : kernel_.specials) special.slot = slots[special.slot];
  for (Instruction& instruction : kernel_.instructions) {
    for (Slot& operand : instruction.operands) operand = slots[operand];
  }
}

}  // namespace warpweld::emulator
