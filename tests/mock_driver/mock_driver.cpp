#include "mock_driver.h"

#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <set>
#include <utility>

#include "runtime/driver.h"

namespace warpweld::mock {

DriverState& driver() {
  static DriverState state;
  return state;
}

std::string driver_path() {
  Dl_info library;
  dladdr(&driver(), &library);
  return library.dli_fname;
}

namespace {

template <class T>
int answer(T* place, T value) {
  *place = value;
  return 0;
}

void* current_context() { return driver().contexts.empty() ? nullptr : driver().contexts.back(); }

constexpr int unsupported_during_capture = 900;

bool may_allocate() {
  return !driver().another_thread_captures ||
         driver().capture_mode == static_cast<int>(cu::CaptureMode::Relaxed);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Enough of NVRTC to be refused as too old.
int nvrtcVersion(int* major, int* minor) { return answer(major, 11) + answer(minor, 8); }

int cuDriverGetVersion(int* version) {
  return driver().is_stub ? static_cast<int>(cu::Status::StubLibrary) : answer(version, driver().version);
}
int cuInit(unsigned) { return driver().gpus > 0 ? 0 : static_cast<int>(cu::Status::NoDevice); }
int cuGetErrorString(int, const char** text) { return answer<const char*>(text, "a mock failure"); }
int cuDeviceGetCount(int* count) { return answer(count, driver().gpus); }
int cuDeviceGet(int* device, int ordinal) { return answer(device, ordinal); }

int cuDeviceGetAttribute(int* value, cu::DeviceAttribute attribute, int) {
  using enum cu::DeviceAttribute;
  switch (attribute) {
    case Multiprocessors: return answer(value, 132);
    case L2Bytes: return answer(value, 64 << 10);
    case ThreadsPerMultiprocessor: return answer(value, 2048);
    case CapabilityMajor: return answer(value, driver().capability_major);
    case CapabilityMinor: return answer(value, driver().capability_minor);
    case SharedBytesPerMultiprocessor: return answer(value, 228 << 10);
    case RegistersPerMultiprocessor: return answer(value, 65536);
    case CooperativeLaunch: return answer(value, driver().has_cooperative_launch ? 1 : 0);
    case SharedBytesPerBlockOptIn: return answer(value, 227 << 10);
    case BlocksPerMultiprocessor: return answer(value, 32);
    case ClusterLaunch: return answer(value, driver().capability_major >= 9 ? 1 : 0);
  }
  return 1;
}

int cuDevicePrimaryCtxRetain(std::intptr_t* context, int device) {
  return answer<std::intptr_t>(context, device + 1);
}
int cuCtxGetCurrent(void** context) { return answer(context, current_context()); }
int cuCtxPushCurrent_v2(void* context) {
  driver().contexts.push_back(context);
  return 0;
}
int cuCtxPopCurrent_v2(void**) {
  driver().contexts.pop_back();
  return 0;
}

int cuModuleLoadData(void**, const void*) {
  return answer(&driver().loaded_modules, driver().loaded_modules + 1);
}
int cuModuleGetFunction(const char** function, void*, const char* name) {
  static std::set<std::string> names;
  return answer(function, names.emplace(name).first->c_str());
}
int cuFuncSetAttribute(void*, cu::FunctionAttribute attribute, int value) {
  if (attribute == cu::FunctionAttribute::MaxDynamicSharedBytes)
    return answer(&driver().most_shared_bytes, value);
  return answer(&driver().allows_large_clusters, value != 0);
}
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* count, void*, int, std::size_t) {
  return answer(count, driver().resident_blocks);
}
int cuOccupancyMaxActiveClusters(int* count, void*, const void*) {
  return answer(count, driver().resident_clusters) + driver().occupancy_status;
}

int cuLaunchKernelEx(const cu::LaunchConfig* config, const char* function, void**, void**) {
  using enum cu::LaunchAttribute::Id;
  LaunchShape shape = {config->blocks, config->threads, config->shared_bytes};
  for (const cu::LaunchAttribute& attribute : std::span(config->attributes, config->attribute_count)) {
    if (attribute.id == ClusterDimension) shape.cluster_blocks = attribute.value[0];
    if (attribute.id == Cooperative) shape.cooperative = attribute.value[0] != 0;
    if (attribute.id == ProgrammaticStreamSerialization) shape.dependent = attribute.value[0] != 0;
  }
  const auto room = static_cast<std::uint32_t>(driver().stream_multiprocessors);
  if (shape.cooperative && shape.blocks[0] > room * static_cast<std::uint32_t>(driver().resident_blocks))
    return static_cast<int>(cu::Status::CooperativeLaunchTooLarge);
  if (shape.cluster_blocks > room) return static_cast<int>(cu::Status::InvalidClusterSize);
  driver().launches.push_back({function, shape, config->stream, current_context()});
  driver().clock += static_cast<float>(shape.blocks[0]);
  return driver().launch_status;
}

int cuTensorMapEncodeTiled(TensorMap* map) {
  map->opaque.fill(~std::uint64_t{0});
  return 0;
}

int cuMemAllocAsync(void** memory, std::size_t bytes, void*) {
  if (!may_allocate()) return unsupported_during_capture;
  ++driver().live_allocations;
  return answer(memory, std::malloc(bytes));
}
int cuMemFreeAsync(void* memory, void*) {
  if (!may_allocate()) return unsupported_during_capture;
  --driver().live_allocations;
  std::free(memory);
  return 0;
}
int cuMemAllocHost_v2(void** memory, std::size_t bytes) { return cuMemAllocAsync(memory, bytes, nullptr); }
int cuMemFreeHost(void* memory) { return cuMemFreeAsync(memory, nullptr); }
int cuMemsetD8Async(void* memory, unsigned char byte, std::size_t bytes, void*) {
  std::memset(memory, byte, bytes);
  return 0;
}
int cuMemcpyDtoDAsync_v2(void* to, const void* from, std::size_t bytes, void*) {
  std::memcpy(to, from, bytes);
  return 0;
}
int cuMemcpyHtoDAsync_v2(void* to, const void* from, std::size_t bytes, void* stream) {
  return cuMemcpyDtoDAsync_v2(to, from, bytes, stream);
}
int cuMemcpyDtoHAsync_v2(void* to, const void* from, std::size_t bytes, void* stream) {
  return cuMemcpyDtoDAsync_v2(to, from, bytes, stream);
}
int cuStreamSynchronize(void*) { return answer(&driver().waits, driver().waits + 1); }

int cuStreamIsCapturing(void*, int* status) { return answer(status, driver().is_capturing ? 1 : 0); }
int cuStreamGetCtx_v2(void* stream, std::intptr_t* context, void** green) {
  if (stream != nullptr)
    return answer<std::intptr_t>(context, 1) + answer(green, driver().streams_are_green ? stream : nullptr);
  const bool is_green = current_context() == &driver().green_context;
  return answer<std::intptr_t>(context, is_green ? 1 : reinterpret_cast<std::intptr_t>(current_context())) +
         answer(green, is_green ? current_context() : nullptr);
}
int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, driver().capture_mode);
  return 0;
}

int cuEventCreate(float** event, unsigned) {
  ++driver().live_events;
  return answer(event, new float);
}
int cuEventRecord(float* event, void*) { return answer(event, driver().clock); }
int cuEventSynchronize(float*) { return answer(&driver().waits, driver().waits + 1); }
int cuEventElapsedTime(float* elapsed, const float* start, const float* end) {
  return answer(elapsed, *end - *start);
}
int cuEventDestroy_v2(const float* event) {
  --driver().live_events;
  delete event;
  return 0;
}
}
#pragma GCC visibility pop

}  // namespace warpweld::mock
