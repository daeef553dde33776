#include "runtime/driver.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace warpweld {
namespace {

constexpr std::string_view remedy = "To run on a GPU, install an NVIDIA driver of version 530 or later.";

CudaVersion supported_version(const SharedLibrary& library) {
  int number = 0;
  if (Imported<cu::Status(int*)>(library, "cuDriverGetVersion").address(&number) == cu::Status::StubLibrary) {
    throw SystemError(concat(
        library.path(),
        " is a toolkit's stub for linking, not the NVIDIA driver. Take its folder off the loader's path."));
  }
  const CudaVersion version = {number / 1000, number % 1000 / 10};
  if (version >= oldest_cuda) return version;
  throw SystemError(concat("the NVIDIA driver is too old: it supports CUDA ", version,
                           ", and warpweld needs ", oldest_cuda, ". ", remedy));
}

std::string_view advice_for(cu::Status status) {
  switch (status) {
    case cu::Status::OutOfMemory:
      return " Loading and launching a kernel also take memory, which an allocator's cache may be holding"
             " (torch.cuda.empty_cache() frees PyTorch's).";
    case cu::Status::NotInitialized:
      return " A process that was forked after its parent used the GPU cannot use it: spawn the process "
             "instead.";
    case cu::Status::Assert:
      return " An earlier kernel failed an assertion, such as an index out of range, and printed which."
             " The GPU is of no more use to this process.";
    default:
      if (!cu::is_crash(status)) return "";
      return " An earlier kernel, of any library, is at fault. The GPU is of no more use to this process.";
  }
}

}  // namespace

bool cu::is_crash(Status status) {
  using enum Status;
  constexpr Status crashes[] = {IllegalAddress,      LaunchTimeout,         Assert,
                                HardwareStackError,  IllegalInstruction,    MisalignedAddress,
                                InvalidAddressSpace, InvalidProgramCounter, LaunchFailed};
  return std::ranges::count(crashes, status) > 0;
}

bool cu::is_lack_of_room(Status status) {
  using enum Status;
  constexpr Status refusals[] = {InvalidValue, LaunchOutOfResources, CooperativeLaunchTooLarge, NotSupported,
                                 InvalidClusterSize};
  return std::ranges::count(refusals, status) > 0;
}

Driver::Driver(const Settings& settings)
    : library_(std::array{settings.driver_path.empty() ? "libcuda.so.1" : settings.driver_path},
               "the NVIDIA driver", remedy),
      version_(supported_version(library_)) {
  if (version_ >= CudaVersion{12, 5}) contexts_of_.emplace(library_, "cuStreamGetCtx_v2");
  const cu::Status status = init.address(0);
  if (status == cu::Status::NoDevice) return;
  if (status != cu::Status::Success) fail(status, "starting the NVIDIA driver");
  (*this)(count_devices, &gpu_count_);
}

void Driver::fail(cu::Status status, std::string_view action) const {
  throw SystemError(describe_failure(status, action));
}

std::string Driver::describe_failure(cu::Status status, std::string_view action) const {
  const char* text = nullptr;
  error_text.address(status, &text);
  return concat(action, " failed: ", text != nullptr ? text : "unknown error", " (CUDA error ",
                static_cast<int>(status), ").", advice_for(status));
}

cu::Context Driver::owner_of_green(Stream stream) const {
  cu::Context owner = nullptr;
  cu::GreenContext green = nullptr;
  if (!contexts_of_ || contexts_of_->address(stream, &owner, &green) != cu::Status::Success) return nullptr;
  return green != nullptr ? owner : nullptr;
}

ContextScope::ContextScope(const Driver& driver, cu::Context context) : driver_(driver) {
  if (is_elsewhere_than(context)) push(context);
}

ContextScope::ContextScope(const Driver& driver, cu::Context context, Stream stream) : driver_(driver) {
  if (is_elsewhere_than(context) && (stream != nullptr || driver.owner_of_green(stream) != context))
    push(context);
}

bool ContextScope::is_elsewhere_than(cu::Context context) const {
  cu::Context current = nullptr;
  driver_(driver_.current_context, &current);
  return current != context;
}

void ContextScope::push(cu::Context context) {
  driver_(driver_.push_context, context);
  pushed_ = true;
}

ContextScope::~ContextScope() {
  cu::Context popped = nullptr;
  if (pushed_) driver_.pop_context.address(&popped);
}

RelaxedCapture::RelaxedCapture(const Driver& driver) : driver_(driver) {
  driver(driver.exchange_capture_mode, &mode_);
}

RelaxedCapture::~RelaxedCapture() { driver_.exchange_capture_mode.address(&mode_); }

}  // namespace warpweld
