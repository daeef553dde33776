#include "runtime/compiler.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <shared_mutex>
#include <thread>

#include "base/text.h"
#include "runtime/background.h"
#include "runtime/device_headers.h"
#include "runtime/fields.h"
#include "runtime/nvrtc_worker.h"
#include "runtime/parallel.h"

namespace warpweld {
namespace {

constexpr int most_jobs_in_process = 2;

// Compiles share this lock, and a fork takes it alone.
std::shared_mutex& fork_lock() {
  static std::shared_mutex lock;
  // The child's thread is not the one that locked, so it cannot unlock: it starts afresh.
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { std::construct_at(&lock); });
  return lock;
}

}  // namespace

// Keeps NVRTC to `Settings::jobs` compiles at once, however many threads ask for kernels.
class Compiler::JobSlot {
 public:
  explicit JobSlot(Compiler& compiler) : compiler_(compiler) {
    std::unique_lock lock(compiler.mutex_);
    compiler.job_ended_.wait(lock,
                             [&] { return compiler.running_jobs_ < std::max(1, compiler.settings_.jobs); });
    rank_ = compiler.running_jobs_++;
  }
  JobSlot(const JobSlot&) = delete;
  ~JobSlot() {
    const std::lock_guard lock(compiler_.mutex_);
    --compiler_.running_jobs_;
    compiler_.job_ended_.notify_one();
  }

  int rank() const { return rank_; }  // How many jobs were running when this one began.

 private:
  Compiler& compiler_;
  int rank_;
};

Compiler::Compiler(const Settings& settings, Counters& counters, DiskCache& disk_cache)
    : settings_(settings), counters_(counters), disk_cache_(disk_cache) {
  // In this order, jobs can end before a fork locks them out.
  fork_lock();
  background::prepare_for_forks();
}

const Nvrtc& Compiler::nvrtc() {
  return nvrtc_.get([&] { return std::make_unique<Nvrtc>(settings_); });
}

std::vector<const Binary*> Compiler::compile(std::span<const CompileRequest> requests) {
  // A model repeats its kernels. Each goes to one thread, or the others would only wait for it.
  std::unordered_map<std::string_view, std::size_t> first_with_source;
  std::vector<std::size_t> distinct, repeated;
  for (std::size_t i = 0; i < requests.size(); ++i) {
    (first_with_source.try_emplace(requests[i].source, i).second ? distinct : repeated).push_back(i);
  }
  // The slowest go first. They have the most headers.
  std::vector<std::size_t> headers(requests.size());
  for (const std::size_t i : distinct) headers[i] = headers_used_by(requests[i].source).size();
  std::ranges::stable_sort(distinct, std::greater(), [&](std::size_t i) { return headers[i]; });

  std::vector<const Binary*> binaries(requests.size());
  const std::thread::id caller = std::this_thread::get_id();
  for (const std::vector<std::size_t>* batch : {&distinct, &repeated}) {
    for_each_in_parallel(batch->size(), settings_.jobs, [&](std::size_t i) {
      const bool is_caller = std::this_thread::get_id() == caller;
      const bool may_end = i > 0 && batch == &distinct && is_caller;
      if (may_end && !background::check_cancellation() && settings_.check_interrupt)
        settings_.check_interrupt();
      binaries[(*batch)[i]] = &find_or_build(requests[(*batch)[i]], !is_caller);
    });
  }
  return binaries;
}

const Binary& Compiler::find_or_build(const CompileRequest& request, bool may_delegate) {
  const std::shared_lock no_fork(fork_lock());
  std::string key = concat(request.architecture, " ", static_cast<int>(request.flavor), " ", request.name,
                           " ", request.source);
  std::unique_lock lock(mutex_);
  Lazy<Binary>& entry = binaries_[std::move(key)];
  lock.unlock();

  bool was_known = true;
  const Binary& binary = entry.get([&] {
    const std::string id = fingerprint(request);
    const Binary* adopted = find_adopted(id);
    was_known = adopted != nullptr;
    auto made = std::make_unique<Binary>(was_known ? *adopted : build(request, may_delegate));
    const std::lock_guard noting(mutex_);
    by_fingerprint_[id] = made.get();
    return made;
  });
  if (was_known) ++counters_.cache_hits;
  return binary;
}

void Compiler::adopt(const std::string& fingerprint, Binary binary) {
  const std::shared_lock no_fork(fork_lock());
  const std::lock_guard lock(mutex_);
  adopted_.try_emplace(fingerprint, std::move(binary));
}

const Binary* Compiler::find_adopted(const std::string& fingerprint) {
  const std::lock_guard lock(mutex_);
  const auto found = adopted_.find(fingerprint);
  return found != adopted_.end() ? &found->second : nullptr;
}

std::map<std::string, const Binary*> Compiler::binaries() {
  const std::shared_lock no_fork(fork_lock());
  const std::lock_guard lock(mutex_);
  return by_fingerprint_;
}

// A worker ends with its thread, so the thread that asks for a batch has none.
std::optional<Binary> Compiler::delegate(const CompileRequest& request, const JobSlot& slot) {
  thread_local std::optional<NvrtcWorker> worker;
  if (!worker && slot.rank() >= most_jobs_in_process && !settings_.worker_command.empty())
    worker.emplace(settings_, nvrtc());
  return worker ? worker->compile(request) : std::nullopt;
}

Binary Compiler::build(const CompileRequest& request, bool may_delegate) {
  const std::string key = nvrtc().cache_key(request);
  const std::string stored = disk_cache_.load(key).value_or("");
  if (const auto fields = unpack_fields(stored, 3)) {
    ++counters_.cache_hits;
    return make_binary(request.name, (*fields)[0], (*fields)[1], (*fields)[2]);
  }

  const JobSlot slot(*this);
  const auto start = std::chrono::steady_clock::now();
  std::optional<Binary> delegated = may_delegate ? delegate(request, slot) : std::nullopt;
  const std::string_view place = delegated ? " by a worker" : "";
  Binary binary = delegated ? std::move(*delegated) : nvrtc().compile(request);
  const auto milliseconds = (std::chrono::steady_clock::now() - start) / std::chrono::milliseconds(1);
  ++counters_.compiles;
  disk_cache_.store(key, pack_fields({binary.cubin, binary.ptx, binary.log}));
  if (settings_.log) {
    settings_.log(concat("compiled ", request.name, " for ", request.architecture, place, " in ",
                         milliseconds, " ms: ", binary.usage.registers, " registers, ",
                         binary.usage.spill_bytes, " bytes spilled"));
  }
  return binary;
}

}  // namespace warpweld
