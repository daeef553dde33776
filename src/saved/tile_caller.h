// Makes the external calls that are tile kernels, for any Host.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "program/host.h"
#include "program/tile_program.h"
#include "saved/manifest.h"

namespace warpweld::saved {

class TileCaller {
 public:
  TileCaller(Runtime& runtime, TileUse use, TileDefinition definition, const ProgramOptions& options);

  // For a kernel that is also called on its own. Its outputs are those of `use`. `warn` hears of overlaps.
  TileCaller(Runtime& runtime, TileUse use, std::shared_ptr<const TileProgram> program, MessageHandler warn);

  // As Host::call. `views` describe the `operands`.
  void call(Host& host, int ordinal, std::span<const Handle> operands, std::vector<TensorView> views,
            std::span<const std::int64_t> sizes, std::span<const WantedResult> wanted,
            std::span<HostTensor> results) const;

  // Compiles what such a call would launch. No memory is touched.
  void compile(std::span<const TensorView> views, std::span<const std::int64_t> sizes,
               const Device& device) const;

 private:
  Runtime& runtime_;
  TileUse use_;
  std::shared_ptr<const TileProgram> program_;
  MessageHandler warn_;  // A saved model has none, since its author has heard of them.
};

}  // namespace warpweld::saved
