#include "runtime/background.h"

#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

namespace warpweld::background {
namespace {

constexpr int niceness = 10;  // Calls come first. NVRTC's threads inherit it.

struct Job {
  const void* owner;
  std::function<void()> run;
};

struct Cancelled : std::exception {};

struct Queue {
  std::mutex mutex;  // Guards what follows.
  std::condition_variable changed;
  std::deque<Job> jobs;
  const void* running = nullptr;  // The owner of the job in progress.
  bool is_cancelled = false;      // That job.
  bool has_thread = false;
  int waiting_forks = 0;
};

thread_local bool is_queues_thread = false;

// Never destroyed, since its thread is detached.
Queue& queue() {
  static Queue& only = *new Queue;
  return only;
}

void pause_for_fork() {
  std::unique_lock lock(queue().mutex);
  ++queue().waiting_forks;
  queue().changed.wait(lock, [] { return queue().running == nullptr; });
  static_cast<void>(lock.release());
}

void resume_after_fork() {
  const std::lock_guard lock(queue().mutex, std::adopt_lock);
  --queue().waiting_forks;
  queue().changed.notify_all();
}

void work() {
  is_queues_thread = true;
  setpriority(PRIO_PROCESS, static_cast<id_t>(gettid()), niceness);
  Queue& q = queue();
  std::unique_lock lock(q.mutex);
  while (q.changed.wait(lock, [&] { return q.waiting_forks == 0; }), !q.jobs.empty()) {
    const Job job = std::move(q.jobs.front());
    q.jobs.pop_front();
    q.running = job.owner;
    q.is_cancelled = false;
    lock.unlock();
    try {
      job.run();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    }
    lock.lock();
    q.running = nullptr;
    q.changed.notify_all();
  }
  q.has_thread = false;
  q.changed.notify_all();
}

void cancel_where(const std::function<bool(const void*)>& is_unwanted) {
  Queue& q = queue();
  std::unique_lock lock(q.mutex);
  std::erase_if(q.jobs, [&](const Job& job) { return is_unwanted(job.owner); });
  const auto is_over = [&] { return q.running == nullptr || !is_unwanted(q.running); };
  q.is_cancelled |= !is_over();
  q.changed.wait(lock, is_over);
}

}  // namespace

void submit(const void* owner, std::function<void()> job) {
  // The latest handler is the first to prepare. So the job can end before the Compiler's handler locks it
  // out.
  [[maybe_unused]] static const int registered =
      pthread_atfork(pause_for_fork, resume_after_fork, [] { std::construct_at(&queue()); });
  Queue& q = queue();
  const std::lock_guard lock(q.mutex);
  try {
    if (!q.has_thread) std::thread(work).detach();
  } catch (const std::system_error&) {
    return;  // The system allows no more threads.
  }
  q.has_thread = true;
  q.jobs.push_back({owner, std::move(job)});
}

void cancel(const void* owner) {
  cancel_where([&](const void* each) { return each == owner; });
}

void cancel_all() {
  cancel_where([](const void*) { return true; });
}

bool wait_briefly() {
  std::unique_lock lock(queue().mutex);
  return queue().changed.wait_for(lock, std::chrono::milliseconds(50), [] { return !queue().has_thread; });
}

bool check_cancellation() {
  if (!is_queues_thread) return false;
  const std::lock_guard lock(queue().mutex);
  if (queue().is_cancelled) throw Cancelled();
  return true;
}

}  // namespace warpweld::background
