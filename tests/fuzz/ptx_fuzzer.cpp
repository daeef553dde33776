// Any text either decodes or is refused with a Fault.
#include <cstddef>
#include <cstdint>

#include "emulator/emulator.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    const warpweld::emulator::Module module({reinterpret_cast<const char*>(data), size});
  } catch (const warpweld::emulator::Fault&) {
    // As it should be for most inputs.
  }
  return 0;
}
