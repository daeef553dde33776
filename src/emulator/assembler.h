// Collects a kernel's instructions, and lets short-lived registers share slots. PTX names a new register for
// each value, and thousands of them would not stay in the CPU's cache.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "emulator/code.h"
#include "emulator/register_watch.h"

namespace warpweld::emulator {

enum class Label : u32 {};

class Assembler {
 public:
  explicit Assembler(Kernel& kernel) : kernel_(kernel) {}

  // What is emitted from here on belongs to one instruction of PTX.
  void begin_statement(const Origin& origin);

  // Then what the registers that are read from here on are for.
  void begin_passage(Purpose purpose);

  Slot named_register(std::string_view name, Type type);
  Slot temporary(bool wide);  // For this statement alone.
  Slot constant(bool wide, u64 bits);
  Slot special(void (*fill)(const Warp&, Lanes<u32>&));
  bool is_wide(Slot slot) const { return registers_[slot].wide; }

  // Every use of a named register must be announced.
  Slot read(Slot slot, Type type, bool is_address = false);
  Slot write(Slot slot);

  void emit(Instruction instruction);

  // If the last instruction computed the temporary `value`, makes it write to `target` instead.
  bool redirect(Slot value, Slot target);

  Label new_label();
  void place(Label label);
  void jump(Label label);
  void jump_if(Slot condition, Label label);

  void finish();

 private:
  struct Register {
    bool wide = false;
    bool temporary = false;
    bool lasting = false;  // Its value may come from beyond a label, so it has a slot to itself.
    u32 first_statement = 0, last_statement = 0;
  };

  Slot new_register(Register like);
  void mention(Slot slot);
  std::vector<Slot> assign_slots();

  Kernel& kernel_;
  Origin origin_;
  u32 statement_ = 0;
  u32 last_labelled_ = 0;  // The last statement that a label follows.
  std::vector<Register> registers_;
  std::map<std::pair<bool, u64>, Slot> constants_;
  std::vector<u32> labels_;
  RegisterWatch watch_;
};

}  // namespace warpweld::emulator
