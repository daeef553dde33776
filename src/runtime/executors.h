// The two kinds of Executor. The Runtime makes and owns them.
#pragma once

#include <memory>

#include "runtime/executor.h"
#include "runtime/settings.h"

namespace warpweld {

class Compiler;
class Driver;

std::unique_ptr<Executor> make_gpu_executor(const Driver& driver, int ordinal, Compiler& compiler);
std::unique_ptr<Executor> make_emulator_executor(const Device& device, const MessageHandler& on_race);

CompileRequest clearing_kernel(const Device& device);  // What `Executor::clear` launches on a GPU.

}  // namespace warpweld
