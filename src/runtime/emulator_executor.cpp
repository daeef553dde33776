#include <algorithm>
#include <map>
#include <mutex>
#include <new>
#include <unordered_map>

#include "base/text.h"
#include "emulator/emulator.h"
#include "emulator/library_gemm.h"
#include "runtime/executors.h"
#include "runtime/lazy.h"
#include "runtime/occupancy.h"

namespace warpweld {
namespace {

// Repeated, this byte is a number that no correct result resembles: NaN in every float type, and no bool.
constexpr std::byte poison{0xff};
constexpr std::align_val_t alignment{256};  // As on a GPU.

class EmulatedKernel final : public LoadedKernel {
 public:
  EmulatedKernel(const Binary& binary, const Device& device, const MessageHandler& on_race)
      : binary_(binary), device_(device), on_race_(on_race) {}

  bool fits(const LaunchShape& shape) const override { return device_holds(device_, shape, binary_.usage); }

  void launch(const LaunchShape& shape, std::span<void* const> arguments, std::span<const MemoryRange> memory,
              Stream) const override {
    const emulator::Module& module =
        module_.get([&] { return std::make_unique<emulator::Module>(binary_.ptx); });
    const std::vector<std::string> races = module.run(binary_.name, shape, arguments, memory, device_);
    if (!races.empty() && !on_race_) throw emulator::Fault(join(races, "\n"));
    for (const std::string& race : races) on_race_(race);
  }

 private:
  const Binary& binary_;
  const Device& device_;
  const MessageHandler& on_race_;
  mutable Lazy<emulator::Module> module_;  // A kernel that is only explained is never decoded.
};

class EmulatedGemm final : public LoadedKernel {
 public:
  explicit EmulatedGemm(const LibraryGemm& gemm) : gemm_(gemm) {}

  bool fits(const LaunchShape&) const override { return true; }

  void launch(const LaunchShape&, std::span<void* const> arguments, std::span<const MemoryRange>,
              Stream) const override {
    emulator::multiply(gemm_, LibraryGemm::Arguments::from(arguments));
  }

 private:
  const LibraryGemm gemm_;
};

class EmulatorExecutor final : public Executor {
 public:
  EmulatorExecutor(Device device, const MessageHandler& on_race)
      : device_(std::move(device)), on_race_(on_race) {}

  const Device& device() const override { return device_; }
  bool is_emulator() const override { return true; }

  const LoadedKernel& load(const Binary& binary) override {
    const std::lock_guard lock(mutex_);
    return kernels_.try_emplace(&binary, binary, device_, on_race_).first->second;
  }

  const LoadedKernel& load(const LibraryGemm& gemm) override {
    const std::lock_guard lock(mutex_);
    return gemms_.try_emplace(gemm, gemm).first->second;
  }

  TensorMap encode(const TensorMapDescription& description) override {
    return emulator::encode_tensor_map(description);
  }

  // Whole vectors, since a load may cover all of the last one.
  std::byte* allocate(std::size_t bytes, Stream) override {
    return static_cast<std::byte*>(operator new((bytes + vector_bytes - 1) / vector_bytes * vector_bytes,
                                                alignment));
  }
  void free(std::byte* memory, Stream) noexcept override { operator delete(memory, alignment); }

  void clear(std::span<std::byte> memory, Stream) override { std::ranges::fill(memory, std::byte{0}); }
  void copy(std::span<const std::byte> from, std::byte* to, Stream) override { std::ranges::copy(from, to); }
  std::shared_ptr<std::byte[]> allocate_pinned(std::size_t bytes) override {
    return std::make_unique_for_overwrite<std::byte[]>(bytes);
  }
  void upload(std::span<const std::byte> from, std::byte* to, Stream) override { copy(from, to, nullptr); }
  void download(std::span<const std::byte> from, std::byte* to, Stream) override { copy(from, to, nullptr); }
  void mark_unwritten(std::span<std::byte> memory) override { std::ranges::fill(memory, poison); }

  bool can_time(Stream) override { return false; }
  double time(const std::function<void()>&, const std::function<void()>&, Stream) override {
    throw InternalError("the emulator cannot tell how long a GPU would take");
  }

 private:
  const Device device_;
  const MessageHandler& on_race_;
  std::mutex mutex_;
  std::unordered_map<const Binary*, EmulatedKernel> kernels_;
  std::map<LibraryGemm, EmulatedGemm> gemms_;
};

}  // namespace

std::unique_ptr<Executor> make_emulator_executor(const Device& device, const MessageHandler& on_race) {
  return std::make_unique<EmulatorExecutor>(device, on_race);
}

}  // namespace warpweld
