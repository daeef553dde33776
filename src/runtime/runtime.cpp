#include "runtime/runtime.h"

#include <map>
#include <mutex>

#include "base/error.h"
#include "base/text.h"
#include "runtime/compiler.h"
#include "runtime/disk_cache.h"
#include "runtime/driver.h"
#include "runtime/executors.h"
#include "runtime/lazy.h"
#include "runtime/tensor_view.h"

namespace warpweld {
namespace {

// A driver runs the kernels of any release with its major number, or an older one.
void check_compatible(const Driver& driver, const Nvrtc& nvrtc) {
  if (driver.version().major >= nvrtc.version().major) return;
  throw SystemError(concat("the NVIDIA driver is too old: it supports CUDA ", driver.version(),
                           ", but NVRTC at ", nvrtc.path(), " is release ", nvrtc.version(),
                           ". Update the driver, or install PyTorch and NVRTC for CUDA ",
                           driver.version().major, "."));
}

// A saved model may need none. Whatever does will report that it is missing.
const Nvrtc* nvrtc_if_any(Compiler& compiler) {
  try {
    return &compiler.nvrtc();
  } catch (const SystemError&) {
    return nullptr;
  }
}

}  // namespace

struct Runtime::State {
  explicit State(Settings chosen) : settings(std::move(chosen)) {}

  const Settings settings;
  Counters counters;
  DiskCache disk_cache{settings};
  Compiler compiler{settings, counters, disk_cache};
  Lazy<Driver> driver;

  std::mutex mutex;  // Guards the executors.
  std::map<int, std::unique_ptr<Executor>> gpus;
  std::vector<std::unique_ptr<Executor>> emulators;
};

Runtime::Runtime(Settings settings) : state_(std::make_unique<State>(std::move(settings))) {}
Runtime::~Runtime() = default;

const Settings& Runtime::settings() const { return state_->settings; }
Counters& Runtime::counters() { return state_->counters; }
DiskCache& Runtime::disk_cache() { return state_->disk_cache; }

void Runtime::log(const std::string& message) const {
  if (settings().log) settings().log(message);
}

std::vector<const Binary*> Runtime::compile(std::span<const CompileRequest> requests) {
  return state_->compiler.compile(requests);
}

const Binary& Runtime::compile(const CompileRequest& request) { return *compile({&request, 1}).front(); }

void Runtime::adopt(const std::string& fingerprint, Binary binary) {
  state_->compiler.adopt(fingerprint, std::move(binary));
}

std::map<std::string, const Binary*> Runtime::binaries() { return state_->compiler.binaries(); }

Executor& Runtime::emulator(const Device& device) {
  const std::lock_guard lock(state_->mutex);
  for (const auto& emulator : state_->emulators) {
    if (emulator->device() == device) return *emulator;
  }
  return *state_->emulators.emplace_back(make_emulator_executor(device, settings().on_race));
}

Executor& Runtime::gpu(int ordinal) {
  const std::lock_guard lock(state_->mutex);
  if (const auto known = state_->gpus.find(ordinal); known != state_->gpus.end()) return *known->second;
  if (ordinal < 0 || ordinal >= gpu_count()) {
    throw UserError(concat("there is no GPU ", ordinal, ": this process sees ", gpu_count(), "."));
  }
  if (const Nvrtc* nvrtc = nvrtc_if_any(state_->compiler)) check_compatible(driver(), *nvrtc);
  return *state_->gpus.emplace(ordinal, make_gpu_executor(driver(), ordinal, state_->compiler)).first->second;
}

Executor& Runtime::executor(int ordinal, const std::optional<Device>& emulated) {
  return ordinal == cpu_ordinal ? emulator(emulated.value_or(device_named("sm_90"))) : gpu(ordinal);
}

int Runtime::gpu_count() { return driver().gpu_count(); }

const Driver& Runtime::driver() {
  return state_->driver.get([&] { return std::make_unique<Driver>(settings()); });
}

LibraryInfo Runtime::driver_info() { return {driver().path(), concat(driver().version())}; }

LibraryInfo Runtime::nvrtc_info() {
  const Nvrtc& nvrtc = state_->compiler.nvrtc();
  return {nvrtc.path(), concat(nvrtc.version())};
}

}  // namespace warpweld
