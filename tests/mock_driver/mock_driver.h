// A library with the CUDA driver's entry points. It describes an H100, keeps its memory on the host, and
// records launches instead of running them.
#pragma once

#include <string>
#include <vector>

#include "base/launch.h"

namespace warpweld::mock {

struct Launch {
  std::string kernel;
  LaunchShape shape;
  void* stream;
  void* context;
};

struct DriverState {
  int version = 99'000;
  int gpus = 2;
  int capability_major = 9;
  int capability_minor = 0;
  int resident_blocks = 2;  // On one multiprocessor.
  int resident_clusters = 7;
  int launch_status = 0;
  int occupancy_status = 0;
  int stream_multiprocessors = 132;  // With fewer, launches may be refused.
  bool streams_are_green = false;
  bool is_stub = false;
  bool has_cooperative_launch = true;
  bool is_capturing = false;
  bool another_thread_captures = false;  // In the mode that forbids other threads to allocate.

  std::vector<void*> contexts;  // The thread's stack. That of GPU n is n + 1.
  char green_context = 0;       // Its address stands for a part of GPU 0.
  std::vector<Launch> launches;
  int capture_mode = 0;
  int live_allocations = 0;
  int loaded_modules = 0;
  int most_shared_bytes = 0;
  bool allows_large_clusters = false;
  int waits = 0;
  int live_events = 0;
  float clock = 0;  // A launch takes a millisecond for each block.
};

[[gnu::visibility("default")]] DriverState& driver();
[[gnu::visibility("default")]] std::string driver_path();

}  // namespace warpweld::mock
