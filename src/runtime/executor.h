// Where kernels run: on a GPU, or in the emulator. Every function may be called from any thread, and none
// but `time`, `upload`, `download` and the freeing of pinned memory waits for a GPU.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "base/device.h"
#include "base/error.h"
#include "base/launch.h"
#include "base/library_gemm.h"
#include "base/tensor_map.h"
#include "runtime/binary.h"

namespace warpweld {

using Stream = void*;  // A CUstream. The emulator has none, and finishes each launch before it returns.

// The stream has only a part of the GPU, as that of a green context has, and no room there for a cooperative
// grid or a cluster that `fits`. The kernel has not run.
class LaunchRefused : public SystemError {
 public:
  LaunchRefused(const std::string& message, const LaunchShape& shape) : SystemError(message), shape(shape) {}

  LaunchShape shape;
  bool follows_an_effect = false;  // An earlier kernel of its plan has written more than workspaces.
};

// Valid as long as its executor, since a CUDA graph may hold on to it unseen.
class LoadedKernel {
 public:
  virtual ~LoadedKernel() = default;

  // Whether the device has room for a block, a cluster or a cooperative grid of this shape.
  virtual bool fits(const LaunchShape& shape) const = 0;

  // `arguments` point to the values of the kernel's parameters. `memory` is all that the kernel may touch;
  // it can be left empty unless the executor `is_emulator`. May throw LaunchRefused.
  virtual void launch(const LaunchShape& shape, std::span<void* const> arguments,
                      std::span<const MemoryRange> memory, Stream stream) const = 0;
};

class Executor {
 public:
  virtual ~Executor() = default;

  virtual const Device& device() const = 0;
  virtual bool is_emulator() const = 0;

  // `binary` comes from the Runtime's compiler, and is loaded once however often this is called.
  virtual const LoadedKernel& load(const Binary& binary) = 0;
  virtual const LoadedKernel& load(const LibraryGemm& gemm) = 0;

  virtual TensorMap encode(const TensorMapDescription& description) = 0;

  // In the order of `stream`, for callers that have no allocator of their own. `bytes` is not 0.
  virtual std::byte* allocate(std::size_t bytes, Stream stream) = 0;
  virtual void free(std::byte* memory, Stream stream) noexcept = 0;

  virtual void clear(std::span<std::byte> memory, Stream stream) = 0;
  virtual void copy(std::span<const std::byte> from, std::byte* to, Stream stream) = 0;

  // Memory of the host that the GPU reads without the driver's help, and so several times as fast.
  virtual std::shared_ptr<std::byte[]> allocate_pinned(std::size_t bytes) = 0;

  // From and to the host's memory.
  virtual void upload(std::span<const std::byte> from, std::byte* to, Stream stream) = 0;
  virtual void download(std::span<const std::byte> from, std::byte* to, Stream stream) = 0;

  // For memory that was just allocated. The emulator poisons it, so that a missing store shows.
  virtual void mark_unwritten(std::span<std::byte> memory) = 0;

  // False in the emulator, and while the stream is being captured into a CUDA graph.
  virtual bool can_time(Stream stream) = 0;

  // The median of the microseconds that the work of `enqueue` takes on `stream`. The work of `prepare` comes
  // before each run, and is not timed.
  virtual double time(const std::function<void()>& prepare, const std::function<void()>& enqueue,
                      Stream stream) = 0;

  Flavor flavor(bool debug) const {
    if (debug) return Flavor::Debug;
    return is_emulator() ? Flavor::Emulated : Flavor::Release;
  }
};

}  // namespace warpweld
