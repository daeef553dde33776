// Tile kernels as something that can be called. Every function may be called from any thread.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "program/options.h"
#include "program/tile_contract.h"
#include "runtime/runtime.h"

namespace warpweld {

// What one call needs from its caller. It is asked on the calling thread, and never under a lock.
class TileHost {
 public:
  virtual ~TileHost() = default;

  // Asked once, before the others. False refuses a call on the CPU, which would run in the emulator.
  virtual bool enter(int ordinal) = 0;

  virtual std::byte* allocate_output(const TensorLayout& layout) = 0;  // On a 16-byte boundary.
  virtual Stream stream() = 0;
  virtual void warn(const std::string& message) = 0;

  // Runs work that takes long and makes no use of the host.
  virtual void wait_for(const std::function<void()>& work) = 0;
};

struct TileCall {
  int ordinal = cpu_ordinal;  // Of the inputs, if there are any.
  std::span<const TensorView> inputs;
  std::span<const Scalar> scalars;  // An integer parameter's is an integer.
};

// Where there is line information, it names the user's lines. A fault in the user's own C++ is a UserError.
const Binary& compile_tile_kernel(Runtime& runtime, const tile::Function& function,
                                  const KernelSource& kernel, const Device& device, Flavor flavor);

class TileProgram {
 public:
  TileProgram(Runtime& runtime, TileContract contract, ProgramOptions options);
  ~TileProgram();

  const TileContract& contract() const;

  void run(const TileCall& call, TileHost& host) const;

  // The kernels that a call would launch on this device. With no call, those for round sizes and for aligned
  // tensors that do not overlap.
  std::vector<KernelSource> sources(const TileCall* call, const Device& device) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace warpweld
