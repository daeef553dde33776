#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "base/error.h"
#include "base/text.h"
#include "runtime/compiler.h"
#include "runtime/cublas.h"
#include "runtime/driver.h"
#include "runtime/executors.h"
#include "runtime/occupancy.h"

namespace warpweld {
namespace {

constexpr int timed_runs = 9;
constexpr std::uint32_t green_cluster_blocks = 2;  // What a green context holds, however it was cut.

// In a CUDA graph, a memset between two kernels takes three times as long as a small kernel does.
constexpr std::size_t most_bytes_cleared_by_kernel = 8 << 20;
constexpr std::uint32_t clear_threads = 256;
constexpr const char* clear_source = R"(extern "C" __global__ void clear(char* memory, unsigned bytes) {
  unsigned at = 16 * (blockIdx.x * blockDim.x + threadIdx.x);
  if (at + 16 <= bytes) {
    *reinterpret_cast<uint4*>(memory + at) = {};
  } else {
    while (at < bytes) memory[at++] = 0;
  }
})";

int attribute_of(const Driver& driver, int gpu, cu::DeviceAttribute attribute) {
  int value = 0;
  driver(driver.device_attribute, &value, attribute, gpu);
  return value;
}

// The GPU's own figures, and the features of its family.
Device describe_gpu(const Driver& driver, int gpu) {
  using enum cu::DeviceAttribute;
  const auto ask = [&](cu::DeviceAttribute attribute) { return attribute_of(driver, gpu, attribute); };
  const int major = ask(CapabilityMajor), minor = ask(CapabilityMinor);
  if (major < 8) {
    throw SystemError(
        concat("this GPU has compute capability ", major, ".", minor, ", and warpweld needs 8.0 or later."));
  }
  Device device = device_named(major == 8    ? (minor < 9 ? "sm_80" : "sm_89")
                               : major == 9  ? "sm_90"
                               : major == 10 ? "sm_100"
                                             : "sm_120");
  device.architecture = concat("sm_", major, minor, device.has_wgmma ? "a" : "");
  device.multiprocessors = ask(Multiprocessors);
  device.threads_per_multiprocessor = ask(ThreadsPerMultiprocessor);
  device.blocks_per_multiprocessor = ask(BlocksPerMultiprocessor);
  device.registers_per_multiprocessor = ask(RegistersPerMultiprocessor);
  device.shared_bytes_per_block = ask(SharedBytesPerBlockOptIn);
  device.shared_bytes_per_multiprocessor = ask(SharedBytesPerMultiprocessor);
  device.l2_bytes = ask(L2Bytes);
  if (ask(ClusterLaunch) == 0) device.max_cluster_blocks = 1;
  device.has_cooperative_launch = ask(CooperativeLaunch) != 0;
  return device;
}

// One GPU, in the context that the CUDA runtime uses too.
struct Gpu {
  const Driver& driver;
  Device device;
  bool is_blackwell;
  cu::Context context = nullptr;

  ContextScope enter() const { return {driver, context}; }
  ContextScope enter(Stream stream) const { return {driver, context, stream}; }

  // These two need its context.
  bool is_capturing(Stream stream) const {
    cu::CaptureStatus status{};
    return driver.capture_status.address(stream, &status) != cu::Status::Success ||
           status != cu::CaptureStatus::None;
  }

  // It does not ask during a capture, which a question may spoil.
  bool is_green(Stream stream) const {
    return !is_capturing(stream) && driver.owner_of_green(stream) != nullptr;
  }
};

Gpu open_gpu(const Driver& driver, int ordinal) {
  int handle = 0;
  driver(driver.get_device, &handle, ordinal);
  const int major = attribute_of(driver, handle, cu::DeviceAttribute::CapabilityMajor);
  Gpu gpu = {driver, describe_gpu(driver, handle), major >= 10 && major <= 12};
  driver(driver.retain_primary_context, &gpu.context, handle);
  return gpu;
}

// A launch shape in the driver's terms.
class Launch {
 public:
  Launch(const LaunchShape& shape, Stream stream)
      : config_{shape.blocks, shape.threads, shape.shared_bytes, stream, attributes_.data(), 0} {
    using enum cu::LaunchAttribute::Id;
    if (shape.cluster_blocks > 1) add({ClusterDimension, {shape.cluster_blocks, 1, 1}});
    // A grid that must be resident all at once cannot start beside its predecessor.
    if (shape.cooperative) {
      add({Cooperative, {1}});
    } else if (shape.dependent) {
      add({ProgrammaticStreamSerialization, {1}});
    }
  }
  Launch(const Launch&) = delete;

  const cu::LaunchConfig* config() const { return &config_; }

 private:
  void add(const cu::LaunchAttribute& attribute) { attributes_[config_.attribute_count++] = attribute; }

  std::array<cu::LaunchAttribute, 2> attributes_;
  cu::LaunchConfig config_;
};

class GpuKernel final : public LoadedKernel {
 public:
  GpuKernel(const Gpu& gpu, const Binary& binary) : gpu_(gpu), binary_(binary) {
    using enum cu::FunctionAttribute;
    const Driver& driver = gpu.driver;
    const ContextScope scope = gpu.enter();
    const RelaxedCapture relaxed(driver);
    cu::Module module = nullptr;
    driver(driver.load_module, &module, binary.cubin.data());
    driver(driver.get_function, &function_, module, binary.name.c_str());
    // These only raise limits, so one setting serves every launch.
    driver(driver.set_function_attribute, function_, MaxDynamicSharedBytes,
           gpu.device.shared_bytes_per_block - binary.usage.static_shared_bytes);
    if (gpu.device.max_cluster_blocks > portable_cluster_blocks) {
      driver(driver.set_function_attribute, function_, NonPortableClusterSizeAllowed, 1);
    }
  }

  bool fits(const LaunchShape& shape) const override {
    if (!device_holds(gpu_.device, shape, binary_.usage)) return false;
    if (!shape.cooperative && shape.cluster_blocks == 1) return true;
    return resident_blocks(shape) >= (shape.cooperative ? block_count(shape) : 1);
  }

  void launch(const LaunchShape& shape, std::span<void* const> arguments, std::span<const MemoryRange>,
              Stream stream) const override {
    const ContextScope scope = gpu_.enter(stream);
    // The driver may accept such a launch, which would then wait for ever.
    if ((shape.cooperative || shape.cluster_blocks > green_cluster_blocks) && gpu_.is_green(stream))
      throw LaunchRefused(concat("a green context may have no room for ", binary_.name, "."), shape);
    const cu::Status status =
        gpu_.driver.launch.address(Launch(shape, stream).config(), function_, arguments.data(), nullptr);
    if (status == cu::Status::Success) return;
    const std::string message = gpu_.driver.describe_failure(status, concat("launching ", binary_.name));
    if (cu::is_lack_of_room(status) && (shape.cooperative || shape.cluster_blocks > 1))
      throw LaunchRefused(message, shape);
    throw SystemError(message);
  }

 private:
  // On the whole GPU. How many clusters fit depends on which of its multiprocessors this very card has.
  std::int64_t resident_blocks(const LaunchShape& shape) const {
    const Driver& driver = gpu_.driver;
    const ContextScope scope = gpu_.enter();
    int count = 0;
    if (shape.cluster_blocks == 1) {
      driver(driver.resident_blocks, &count, function_, thread_count(shape), shape.shared_bytes);
      return std::int64_t{count} * gpu_.device.multiprocessors;
    }
    const Launch one_cluster(
        {{shape.cluster_blocks, 1, 1}, shape.threads, shape.shared_bytes, shape.cluster_blocks}, nullptr);
    const cu::Status status = driver.resident_clusters.address(&count, function_, one_cluster.config());
    if (cu::is_crash(status)) driver.fail(status, driver.resident_clusters.name);
    return status == cu::Status::Success ? std::int64_t{count} * shape.cluster_blocks : 0;
  }

  const Gpu& gpu_;
  const Binary& binary_;
  cu::Function function_ = nullptr;
};

cu::TensorMapType tensor_map_type(DType dtype) {
  using enum cu::TensorMapType;
  switch (dtype) {
    case DType::Float16: return Float16;
    case DType::BFloat16: return BFloat16;
    case DType::Float32: return Float32;
    case DType::Float64: return Float64;
    case DType::Int16:
    case DType::UInt16: return UInt16;
    case DType::Int32:
    case DType::UInt32: return UInt32;
    case DType::Int64: return UInt64;
    default: return UInt8;
  }
}

cu::TensorMapSwizzle tensor_map_swizzle(int bytes) {
  using enum cu::TensorMapSwizzle;
  return bytes == 128 ? Bytes128 : bytes == 64 ? Bytes64 : bytes == 32 ? Bytes32 : None;
}

// For Blackwell, drivers up to release 595 at least may set bit 85 of a map although its tensor spans less
// than 128 KiB. Copies then fault now and then. Clearing it is the remedy in NVIDIA's release notes.
void mend_map_of_small_tensor(TensorMap& map, const TensorMapDescription& description) {
  std::uint64_t bytes = description.sizes.front() * static_cast<std::uint64_t>(size_of(description.dtype));
  for (std::size_t axis = 1; axis < description.sizes.size(); ++axis)
    bytes += (description.sizes[axis] - 1) * description.byte_strides[axis - 1];
  if (bytes < 128 << 10) map.opaque[1] &= ~(std::uint64_t{1} << 21);
}

class GpuExecutor final : public Executor {
 public:
  GpuExecutor(const Driver& driver, int ordinal, Compiler& compiler)
      : driver_(driver), compiler_(compiler), gpu_(open_gpu(driver, ordinal)) {}

  const Device& device() const override { return gpu_.device; }
  bool is_emulator() const override { return false; }

  const LoadedKernel& load(const Binary& binary) override {
    const std::lock_guard lock(mutex_);
    return kernels_.try_emplace(&binary, gpu_, binary).first->second;
  }

  const LoadedKernel& load(const LibraryGemm& gemm) override {
    return cublas_.get([&] { return std::make_unique<Cublas>(driver_, gpu_.context); }).load(gemm);
  }

  TensorMap encode(const TensorMapDescription& description) override {
    static constexpr std::uint32_t every_element[] = {1, 1, 1, 1, 1};
    static constexpr std::uint64_t no_strides[] = {0};  // The driver wants an array even for one axis.
    const ContextScope scope = gpu_.enter();
    TensorMap map;
    driver_(driver_.encode_tensor_map, &map,
            description.rounds_to_tf32 ? cu::TensorMapType::TFloat32 : tensor_map_type(description.dtype),
            static_cast<std::uint32_t>(description.sizes.size()), description.address,
            description.sizes.data(),
            description.byte_strides.empty() ? no_strides : description.byte_strides.data(),
            description.box.data(), every_element, 0, tensor_map_swizzle(description.swizzle_bytes),
            cu::L2Promotion::Bytes128, 0);
    if (gpu_.is_blackwell) mend_map_of_small_tensor(map, description);
    return map;
  }

  std::byte* allocate(std::size_t bytes, Stream stream) override {
    const ContextScope scope = gpu_.enter(stream);
    const RelaxedCapture relaxed(driver_);
    void* memory = nullptr;
    driver_(driver_.allocate, &memory, bytes, stream);
    return static_cast<std::byte*>(memory);
  }

  void free(std::byte* memory, Stream stream) noexcept override {
    try {
      const ContextScope scope = gpu_.enter(stream);
      const RelaxedCapture relaxed(driver_);
      driver_(driver_.free, memory, stream);
    } catch (const SystemError&) {
      // The context is lost, and its memory with it. The next launch reports why.
    }
  }

  void clear(std::span<std::byte> memory, Stream stream) override {
    if (memory.empty()) return;
    std::byte* address = memory.data();
    if (memory.size() > most_bytes_cleared_by_kernel ||
        reinterpret_cast<std::uintptr_t>(address) % vector_bytes != 0) {
      const ContextScope scope = gpu_.enter(stream);
      return driver_(driver_.fill, address, 0, memory.size(), stream);
    }
    auto bytes = static_cast<std::uint32_t>(memory.size());
    const LaunchShape shape = {{(bytes - 1) / (clear_threads * vector_bytes) + 1, 1, 1},
                               {clear_threads, 1, 1}};
    clear_kernel().launch(shape, std::array<void*, 2>{&address, &bytes}, {}, stream);
  }

  void copy(std::span<const std::byte> from, std::byte* to, Stream stream) override {
    const ContextScope scope = gpu_.enter(stream);
    if (!from.empty()) driver_(driver_.copy, to, from.data(), from.size(), stream);
  }

  std::shared_ptr<std::byte[]> allocate_pinned(std::size_t bytes) override {
    const ContextScope scope = gpu_.enter();
    const RelaxedCapture relaxed(driver_);
    void* memory = nullptr;
    driver_(driver_.allocate_pinned, &memory, bytes);
    return {static_cast<std::byte*>(memory), [this](std::byte* pinned) { free_pinned(pinned); }};
  }

  void upload(std::span<const std::byte> from, std::byte* to, Stream stream) override {
    const ContextScope scope = gpu_.enter(stream);
    if (!from.empty()) driver_(driver_.upload, to, from.data(), from.size(), stream);
    driver_(driver_.wait_for_stream, stream);
  }

  void download(std::span<const std::byte> from, std::byte* to, Stream stream) override {
    const ContextScope scope = gpu_.enter(stream);
    if (!from.empty()) driver_(driver_.download, to, from.data(), from.size(), stream);
    driver_(driver_.wait_for_stream, stream);
  }

  void mark_unwritten(std::span<std::byte>) override {}

  bool can_time(Stream stream) override {
    const ContextScope scope = gpu_.enter(stream);
    return !gpu_.is_capturing(stream);
  }

  double time(const std::function<void()>& prepare, const std::function<void()>& enqueue,
              Stream stream) override {
    const ContextScope scope = gpu_.enter(stream);
    const RelaxedCapture relaxed(driver_);
    std::vector<Event> events;
    for (int run = 0; run < timed_runs; ++run) {
      prepare();
      events.push_back(record(stream));
      enqueue();
      events.push_back(record(stream));
    }
    driver_(driver_.wait_for_event, events.back().get());
    std::array<float, timed_runs> milliseconds{};
    for (std::size_t run = 0; run < milliseconds.size(); ++run) {
      driver_(driver_.milliseconds_between, &milliseconds[run], events[2 * run].get(),
              events[2 * run + 1].get());
    }
    std::ranges::sort(milliseconds);
    return 1e3 * milliseconds[timed_runs / 2];
  }

 private:
  using Event = std::unique_ptr<cu::EventObject, cu::Status (*)(cu::Event)>;

  void free_pinned(std::byte* memory) const noexcept {
    try {
      const ContextScope scope = gpu_.enter();
      const RelaxedCapture relaxed(driver_);
      driver_(driver_.free_pinned, memory);
    } catch (const SystemError&) {
      // As in `free`.
    }
  }

  const GpuKernel& clear_kernel() {
    return clear_kernel_.get([&] {
      const CompileRequest request = clearing_kernel(gpu_.device);
      return std::make_unique<GpuKernel>(gpu_, *compiler_.compile({&request, 1}).front());
    });
  }

  Event record(Stream stream) const {
    cu::Event created = nullptr;
    driver_(driver_.create_event, &created, 0);
    Event event(created, driver_.destroy_event.address);
    driver_(driver_.record_event, created, stream);
    return event;
  }

  const Driver& driver_;
  Compiler& compiler_;
  const Gpu gpu_;
  Lazy<GpuKernel> clear_kernel_;
  Lazy<Cublas> cublas_;
  std::mutex mutex_;
  std::unordered_map<const Binary*, GpuKernel> kernels_;
};

}  // namespace

CompileRequest clearing_kernel(const Device& device) { return {"clear", clear_source, device.architecture}; }

std::unique_ptr<Executor> make_gpu_executor(const Driver& driver, int ordinal, Compiler& compiler) {
  return std::make_unique<GpuExecutor>(driver, ordinal, compiler);
}

}  // namespace warpweld
