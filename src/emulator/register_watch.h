// Finds where a kernel acts on a register that nothing wrote.
//
// To read one is no fault: compilers move, pack and compute with undefined values, and then select others. So
// whatever may derive from such a register is computed twice, from two different starting values, and the
// fault is that the two disagree where the value matters. A kernel with no such read gains no instruction.
#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "emulator/code.h"

namespace warpweld::emulator {

// What an instruction of PTX does with the registers that it reads. An address always matters.
enum class Purpose : u8 {
  Computes,  // Other registers, and nothing else. It can run twice.
  Parks,     // Puts them out of sight, as in shared memory, from where they may never be used.
  Stores,    // As one vector, to global memory. They matter, but for fillers.
  Acts,      // They all matter.
};

class RegisterWatch {
 public:
  void declare(Slot slot, std::string_view name, Type type);  // Other registers are not watched.

  // A passage is the instructions of one statement or one guard. Each label begins one.
  void begin_passage(u32 first_instruction, Purpose purpose);
  void note_read(Slot slot, Type type, bool is_address);
  void note_write(Slot slot);

  // The kernel's jumps are resolved, and its registers have no slots yet. `twin_of` makes a register that
  // lives as long as the given one.
  void instrument(Kernel& kernel, const std::function<Slot(Slot)>& twin_of) &&;

 private:
  static constexpr u32 none = ~u32{0};

  struct Watched {
    Slot slot;
    std::string_view name;
    Type type;
    Slot twin = none;  // Holds the second computation.
  };

  struct Mention {
    u32 watched;
    bool writes = false;
    bool matters = false;
    bool may_be_filler = false;
    u32 bits = 0;      // That are read.
    u32 cause = none;  // For a read that may be undefined: a register that may be unwritten, and leads to it.
  };

  struct Passage {
    u32 first_instruction;
    u32 first_mention;
    Purpose purpose;
  };

  std::span<Mention> mentions_of(std::size_t passage);
  std::size_t passage_at(u64 instruction) const;
  void excuse_fillers();
  void find_doubtful_reads(const Kernel& kernel);
  bool runs_twice(std::size_t passage);
  bool choose_twins(const std::function<Slot(Slot)>& twin_of);
  void rewrite(Kernel& kernel);

  std::vector<Watched> watched_;
  std::vector<u32> watched_at_;  // By slot.
  std::vector<Mention> mentions_;
  std::vector<Passage> passages_;
};

}  // namespace warpweld::emulator
