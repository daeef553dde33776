// PTX, decoded. A kernel is one flat array of simple instructions: calls are inlined, a guard is a branch,
// and every operand is a register. One instruction of PTX may become several of these.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "emulator/syntax.h"
#include "emulator/types.h"

namespace warpweld::emulator {

struct Warp;
struct Instruction;

// A register. Those of 64 bits are numbered apart from the others. A predicate is 0 or 1, and the bits
// above a value of 8 or 16 bits mean nothing.
using Slot = u32;

// Carries an instruction out in the warp's active lanes.
using Handler = void (*)(Warp&, const Instruction&);

enum class Flow : u8 {
  Plain,
  Pausing,   // The handler may ask its lanes to pause.
  Jump,      // To `immediate`.
  JumpIf,    // The same, in the lanes where operand 0 is true.
  Converge,  // Waits for the lanes that operand 0 names, unless they have exited. `mode` 1 orders them.
  Exit,
};

struct Instruction {
  Handler run = nullptr;
  std::vector<Slot> operands;  // Results first.
  Flow flow = Flow::Plain;
  Space space = Space::Generic;
  Type type;
  u16 mode = 0;  // The handler says what this and `immediate` mean.
  u64 immediate = 0;

  bool jumps() const { return flow == Flow::Jump || flow == Flow::JumpIf; }
};

// Where an instruction came from.
struct Origin {
  std::string_view opcode;
  syntax::Position position;
};

struct Constant {
  Slot slot;
  bool wide;
  u64 bits;
};

// A register such as %tid.x, which is set when a warp starts.
struct Special {
  Slot slot;
  void (*fill)(const Warp&, Lanes<u32>&);
};

struct Extent {
  u32 offset = 0;
  u32 bytes = 0;
};

// Shared addresses start here, as on an H100.
inline constexpr u32 shared_start = 1024;

struct Kernel {
  std::string_view name;
  std::vector<Instruction> instructions;
  std::vector<Origin> origins;          // One for each instruction.
  std::vector<std::string> complaints;  // Of the instructions that RegisterWatch has added.
  std::vector<Constant> constants;
  std::vector<Special> specials;
  u32 narrow_slots = 0, wide_slots = 0;
  std::vector<Extent> parameters;
  u32 parameter_bytes = 0;
  u32 local_bytes = 0;                      // Of one thread.
  u32 dynamic_shared_start = shared_start;  // Static variables lie below.
  std::map<std::string_view, u32> limits;
};

// A variable of the file, in global or constant memory.
struct Datum {
  std::string_view name;
  Space space;
  u64 address;
  u32 bytes;
};

struct Code {
  std::string text;  // What all names are views of.
  std::map<u32, std::string_view> source_files;
  std::vector<Datum> data;
  mutable std::vector<std::byte> global_memory, constant_memory;
  std::vector<Kernel> kernels;
};

// Fills in all of `code` from its text.
void decode(Code& code);

// As in "softmax.cu:12, ld.global.f32 on line 80 of the PTX".
std::string describe(const Code& code, const Origin& origin);

}  // namespace warpweld::emulator
