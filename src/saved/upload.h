// The way of weights from a file to the GPU.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "runtime/executor.h"
#include "saved/archive.h"

namespace warpweld::saved {

struct Upload {
  std::string entry;
  std::span<std::byte> to;  // In the executor's memory, and as long as the entry.
};

// Copies the entries in the order of `stream`, waits for that, and compares them with their checksums.
void upload(const Archive& archive, std::span<const Upload> uploads, Executor& executor, Stream stream);

}  // namespace warpweld::saved
