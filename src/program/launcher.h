// Launches the kernels of one call.
#pragma once

#include <cstdint>
#include <forward_list>
#include <span>
#include <vector>

#include "program/binding.h"
#include "program/stack_arena.h"

namespace warpweld {

class Launcher {
 public:
  Launcher(const Binding& binding, std::span<const Scalar> scalars, Stream stream)
      : binding_(binding), scalars_(scalars), stream_(stream) {}

  const Binding& binding() const { return binding_; }
  Executor& executor() const { return binding_.variant->executor; }
  Stream stream() const { return stream_; }

  // `buffers` says where each buffer is, by id. May throw LaunchRefused.
  void launch(const bound::Plan& plan, std::span<const HostTensor> buffers);

  // Something else may have launched kernels on the stream.
  void note_foreign_work() { follows_own_kernel_ = false; }

 private:
  LaunchShape next_shape(const bound::Launch& launch);
  void fill_arguments(const bound::Launch& launch, std::span<const HostTensor> buffers);
  bool has_effect(const bound::Launch& launch) const;
  TensorMap encode(const bound::Map& map, void* address) const;
  void emulate(const bound::Launch& launch, std::span<const HostTensor> buffers);

  const Binding& binding_;
  std::span<const Scalar> scalars_;
  Stream stream_;

  // Each of our kernels lets its successor start only once all earlier work has ended. Others need not.
  bool follows_own_kernel_ = false;
  std::vector<bool> was_written_;  // By buffer, and only for the emulator.

  // The current launch's parameters, and the values of those that change from call to call.
  StackArena<1024> arena_;
  std::pmr::vector<void*> parameters_{&arena_};
  std::pmr::vector<std::uint64_t> words_{&arena_};
  std::pmr::forward_list<TensorMap> maps_{&arena_};
};

}  // namespace warpweld
