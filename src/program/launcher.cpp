#include "program/launcher.h"

#include <algorithm>
#include <bit>
#include <map>

#include "base/overloaded.h"
#include "base/text.h"
#include "runtime/occupancy.h"
#include "runtime/overlap.h"

namespace warpweld {
namespace {

static_assert(std::endian::native == std::endian::little, "a narrow argument is the start of its word");

std::uint64_t word_of(Scalar value, DType dtype) {
  const std::int64_t bits = make_constant(value, dtype).bits;
  if (dtype != DType::Float32) return static_cast<std::uint64_t>(bits);
  return std::bit_cast<std::uint32_t>(static_cast<float>(std::bit_cast<double>(bits)));
}

// A pointer argument may lie before its buffer, where pointer arithmetic would be undefined.
std::uintptr_t locate(const bound::Address& address, std::span<const HostTensor> buffers) {
  return reinterpret_cast<std::uintptr_t>(buffers[index_of(address.buffer)].data) +
         static_cast<std::uintptr_t>(address.byte_offset);
}

std::string name_of(const Variant& variant, std::size_t id) {
  const Buffer& buffer = variant.buffers[id];
  if (buffer.kind != Buffer::Kind::Input) return concat("buffer ", id);
  return variant.input_names.empty() ? concat("input ", buffer.position)
                                     : variant.input_names[static_cast<std::size_t>(buffer.position)];
}

// Whether two buffers have no byte in common. Only inputs may interleave.
bool lie_apart(const Binding& binding, std::span<const HostTensor> buffers, std::size_t a, std::size_t b) {
  const auto precedes = [&](std::size_t first, std::size_t second) {
    return std::less_equal()(buffers[first].data + binding.buffers[first].bytes, buffers[second].data);
  };
  if (precedes(a, b) || precedes(b, a)) return true;
  const std::vector<Buffer>& declared = binding.variant->buffers;
  if (declared[a].kind != Buffer::Kind::Input || declared[b].kind != Buffer::Kind::Input) return false;
  const auto view = [&](std::size_t id) {
    return TensorView{buffers[id].data,
                      binding.inputs[static_cast<std::size_t>(declared[id].position)].view()};
  };
  return !may_overlap(view(a), view(b));
}

}  // namespace

void Launcher::launch(const bound::Plan& plan, std::span<const HostTensor> buffers) {
  for (const bound::Launch& launch : plan.launches) {
    fill_arguments(launch, buffers);
    if (executor().is_emulator()) {
      emulate(launch, buffers);
      continue;
    }
    try {
      launch.kernel->loaded->launch(next_shape(launch), parameters_, {}, stream_);
    } catch (LaunchRefused& refusal) {
      refusal.follows_an_effect = std::any_of(
          plan.launches.data(), &launch, [&](const bound::Launch& earlier) { return has_effect(earlier); });
      throw;
    }
  }
}

LaunchShape Launcher::next_shape(const bound::Launch& launch) {
  const KernelSource& source = launch.kernel->source;
  LaunchShape shape = launch.shape;
  if (source.grid.loads_early && !follows_own_kernel_) shape.dependent = false;
  follows_own_kernel_ |= !source.library && block_count(shape) > 0;
  return shape;
}

bool Launcher::has_effect(const bound::Launch& launch) const {
  return std::ranges::any_of(launch.kernel->source.arguments, [&](const Argument& argument) {
    const std::optional<BufferUse> use = buffer_use(argument);
    return use && use->written && index_of(use->buffer) < binding_.variant->first_workspace;
  });
}

void Launcher::fill_arguments(const bound::Launch& launch, std::span<const HostTensor> buffers) {
  parameters_.resize(launch.arguments.size());
  words_.resize(launch.arguments.size());
  maps_.clear();
  for (std::size_t i = 0; i < launch.arguments.size(); ++i) {
    const auto hold = [&](std::uint64_t word) -> void* { return &(words_[i] = word); };
    parameters_[i] = std::visit(
        Overloaded{
            [&](const bound::Value& value) -> void* { return const_cast<bound::Value*>(&value); },
            [&](const bound::Address& address) { return hold(locate(address, buffers)); },
            [&](const argument::HostScalar& scalar) {
              return hold(word_of(scalars_[static_cast<std::size_t>(scalar.position)], scalar.dtype));
            },
            [&](const bound::Map& map) -> void* {
              return &maps_.emplace_front(encode(map, reinterpret_cast<void*>(locate(map.address, buffers))));
            },
        },
        launch.arguments[i]);
  }
}

TensorMap Launcher::encode(const bound::Map& map, void* address) const {
  bound::Map::Encoding& last = *map.last;
  const std::lock_guard lock(last.mutex);
  if (last.address != address || address == nullptr) {
    TensorMapDescription description = map.description;
    description.address = address;
    last.map = executor().encode(description);
    last.address = address;
  }
  return last.map;
}

// The emulator holds the kernel to the buffers that it was given, and to writing only those that it declared.
void Launcher::emulate(const bound::Launch& launch, std::span<const HostTensor> buffers) {
  was_written_.resize(buffers.size());
  std::map<std::size_t, bool> is_written;
  for (const Argument& argument : launch.kernel->source.arguments) {
    if (const auto use = buffer_use(argument)) is_written[index_of(use->buffer)] |= use->written;
  }
  std::forward_list<std::string> names;
  std::vector<MemoryRange> memory;
  for (const auto& [id, written] : is_written) {
    const bool is_apart = !written && std::ranges::all_of(is_written, [&, id = id](const auto& other) {
      return !other.second || lie_apart(binding_, buffers, id, other.first);
    });
    names.push_front(name_of(*binding_.variant, id));
    memory.push_back({names.front(), buffers[id].data, binding_.buffers[id].bytes, written, is_apart,
                      follows_own_kernel_ && !written && !was_written_[id] &&
                          binding_.variant->buffers[id].kind == Buffer::Kind::Input});
    if (written) was_written_[id] = true;
  }
  launch.kernel->loaded->launch(next_shape(launch), parameters_, memory, stream_);
}

}  // namespace warpweld
