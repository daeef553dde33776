// The part of the CUDA driver's interface that warpweld uses. It is declared here, since building must need
// no toolkit; NVIDIA keeps these names, numbers and layouts fixed from release to release.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "base/tensor_map.h"
#include "runtime/cuda_version.h"
#include "runtime/executor.h"
#include "runtime/settings.h"
#include "runtime/shared_library.h"

namespace warpweld {
namespace cu {

using Context = struct ContextObject*;
using GreenContext = struct GreenContextObject*;
using Module = struct ModuleObject*;
using Function = struct FunctionObject*;
using Event = struct EventObject*;

enum class Status : int {
  Success = 0,
  InvalidValue = 1,
  OutOfMemory = 2,
  NotInitialized = 3,
  StubLibrary = 34,
  NoDevice = 100,
  IllegalAddress = 700,
  LaunchOutOfResources = 701,
  LaunchTimeout = 702,
  Assert = 710,
  HardwareStackError = 714,
  IllegalInstruction = 715,
  MisalignedAddress = 716,
  InvalidAddressSpace = 717,
  InvalidProgramCounter = 718,
  LaunchFailed = 719,
  CooperativeLaunchTooLarge = 720,
  NotSupported = 801,
  InvalidClusterSize = 912,
};

// Whether a kernel has crashed. Any later call may report that, and the process cannot use the GPU again.
bool is_crash(Status status);

// Whether a launch may have failed for what it wants resident at once.
bool is_lack_of_room(Status status);

enum class DeviceAttribute : int {
  Multiprocessors = 16,
  L2Bytes = 38,
  ThreadsPerMultiprocessor = 39,
  CapabilityMajor = 75,
  CapabilityMinor = 76,
  SharedBytesPerMultiprocessor = 81,
  RegistersPerMultiprocessor = 82,
  CooperativeLaunch = 95,
  SharedBytesPerBlockOptIn = 97,
  BlocksPerMultiprocessor = 106,
  ClusterLaunch = 120,
};

enum class FunctionAttribute : int { MaxDynamicSharedBytes = 8, NonPortableClusterSizeAllowed = 14 };
enum class CaptureStatus : int { None = 0 };
enum class CaptureMode : int { Relaxed = 2 };
enum class TensorMapType : int {
  UInt8 = 0,
  UInt16 = 1,
  UInt32 = 2,
  UInt64 = 4,
  Float16 = 6,
  Float32 = 7,
  Float64 = 8,
  BFloat16 = 9,
  TFloat32 = 11
};
enum class TensorMapSwizzle : int { None = 0, Bytes32 = 1, Bytes64 = 2, Bytes128 = 3 };
enum class L2Promotion : int { Bytes128 = 2 };

struct LaunchAttribute {
  enum class Id : int { Cooperative = 2, ClusterDimension = 4, ProgrammaticStreamSerialization = 6 };
  Id id;
  alignas(8) std::array<std::uint32_t, 16> value;
};

struct LaunchConfig {
  std::array<std::uint32_t, 3> blocks;
  std::array<std::uint32_t, 3> threads;
  std::uint32_t shared_bytes;
  Stream stream;
  const LaunchAttribute* attributes;
  std::uint32_t attribute_count;
};

}  // namespace cu

class Driver {
  SharedLibrary library_;
  CudaVersion version_;  // Checked before the functions are looked up, which an old driver would lack.

  template <class... Parameters>
  using Call = Imported<cu::Status(Parameters...)>;

 public:
  explicit Driver(const Settings& settings);  // Throws a SystemError if the library is missing or too old.

  const std::string& path() const { return library_.path(); }
  CudaVersion version() const { return version_; }  // The newest release whose kernels it can run.
  int gpu_count() const { return gpu_count_; }

  // Calls one of the functions below, and throws a SystemError if it fails.
  template <class Function, class... Arguments>
  void operator()(const Function& function, Arguments... arguments) const {
    const cu::Status status = function.address(arguments...);
    if (status != cu::Status::Success) fail(status, function.name);
  }
  [[noreturn]] void fail(cu::Status status, std::string_view action) const;
  std::string describe_failure(cu::Status status, std::string_view action) const;

  // If the stream is of a green context, the primary context of which that is a part. Otherwise null.
  cu::Context owner_of_green(Stream stream) const;

  Call<unsigned> init{library_, "cuInit"};
  Call<cu::Status, const char**> error_text{library_, "cuGetErrorString"};
  Call<int*> count_devices{library_, "cuDeviceGetCount"};
  Call<int*, int> get_device{library_, "cuDeviceGet"};
  Call<int*, cu::DeviceAttribute, int> device_attribute{library_, "cuDeviceGetAttribute"};

  Call<cu::Context*, int> retain_primary_context{library_, "cuDevicePrimaryCtxRetain"};
  Call<cu::Context*> current_context{library_, "cuCtxGetCurrent"};
  Call<cu::Context> push_context{library_, "cuCtxPushCurrent_v2"};
  Call<cu::Context*> pop_context{library_, "cuCtxPopCurrent_v2"};

  Call<cu::Module*, const void*> load_module{library_, "cuModuleLoadData"};
  Call<cu::Function*, cu::Module, const char*> get_function{library_, "cuModuleGetFunction"};
  Call<cu::Function, cu::FunctionAttribute, int> set_function_attribute{library_, "cuFuncSetAttribute"};
  Call<int*, cu::Function, int, std::size_t> resident_blocks{library_,
                                                             "cuOccupancyMaxActiveBlocksPerMultiprocessor"};
  Call<int*, cu::Function, const cu::LaunchConfig*> resident_clusters{library_,
                                                                      "cuOccupancyMaxActiveClusters"};
  Call<const cu::LaunchConfig*, cu::Function, void* const*, void**> launch{library_, "cuLaunchKernelEx"};

  Call<TensorMap*, cu::TensorMapType, std::uint32_t /*rank*/, void*, const std::uint64_t* /*sizes*/,
       const std::uint64_t* /*strides*/, const std::uint32_t* /*box*/, const std::uint32_t* /*steps*/,
       int /*interleave*/, cu::TensorMapSwizzle, cu::L2Promotion, int /*fill*/>
      encode_tensor_map{library_, "cuTensorMapEncodeTiled"};

  Call<void**, std::size_t, Stream> allocate{library_, "cuMemAllocAsync"};
  Call<void*, Stream> free{library_, "cuMemFreeAsync"};
  Call<void**, std::size_t> allocate_pinned{library_, "cuMemAllocHost_v2"};
  Call<void*> free_pinned{library_, "cuMemFreeHost"};
  Call<void*, unsigned char, std::size_t, Stream> fill{library_, "cuMemsetD8Async"};
  Call<void*, const void*, std::size_t, Stream> copy{library_, "cuMemcpyDtoDAsync_v2"};
  Call<void*, const void*, std::size_t, Stream> upload{library_, "cuMemcpyHtoDAsync_v2"};
  Call<void*, const void*, std::size_t, Stream> download{library_, "cuMemcpyDtoHAsync_v2"};
  Call<Stream> wait_for_stream{library_, "cuStreamSynchronize"};

  Call<Stream, cu::CaptureStatus*> capture_status{library_, "cuStreamIsCapturing"};
  Call<cu::CaptureMode*> exchange_capture_mode{library_, "cuThreadExchangeStreamCaptureMode"};

  Call<cu::Event*, unsigned> create_event{library_, "cuEventCreate"};
  Call<cu::Event, Stream> record_event{library_, "cuEventRecord"};
  Call<cu::Event> wait_for_event{library_, "cuEventSynchronize"};
  Call<float*, cu::Event, cu::Event> milliseconds_between{library_, "cuEventElapsedTime"};
  Call<cu::Event> destroy_event{library_, "cuEventDestroy_v2"};

 private:
  std::optional<Call<Stream, cu::Context*, cu::GreenContext*>> contexts_of_;  // From CUDA 12.5 on.
  int gpu_count_ = 0;
};

// Makes a context the thread's current one for a scope, and then restores the caller's.
class ContextScope {
 public:
  ContextScope(const Driver& driver, cu::Context context);

  // For work on a stream. The null stream is that of the current context, so a green part of `context` stays.
  ContextScope(const Driver& driver, cu::Context context, Stream stream);

  ContextScope(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool is_elsewhere_than(cu::Context context) const;
  void push(cu::Context context);

  const Driver& driver_;
  bool pushed_ = false;
};

// For a scope, lets this thread make calls that would otherwise fail, and spoil the capture of a CUDA graph
// on any thread.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(const Driver& driver);
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture();

 private:
  const Driver& driver_;
  cu::CaptureMode mode_ = cu::CaptureMode::Relaxed;
};

}  // namespace warpweld
