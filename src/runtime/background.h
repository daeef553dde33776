// Compiles that no call waits for. The process has one queue, and a thread for it while it is not empty.
//
// A fork waits for the job in progress, and the child starts with an empty queue.
#pragma once

#include <functional>

namespace warpweld::background {

// Jobs run in order. One that throws is over, and nobody hears of it.
void submit(const void* owner, std::function<void()> job);

// These drop jobs, and return once none of them runs.
void cancel(const void* owner);
void cancel_all();

// Returns whether all jobs are done, after waiting for that a moment at most.
bool wait_briefly();

// On the queue's thread, it throws if the job was cancelled and otherwise returns true. Elsewhere it returns
// false.
bool check_cancellation();

}  // namespace warpweld::background
