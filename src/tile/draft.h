// A tile function on its way to a kernel, with what has been decided about it.
#pragma once

#include <map>
#include <span>

#include "base/device.h"
#include "base/facts.h"
#include "tile/layout.h"
#include "tile/shared_layout.h"
#include "tile/walk.h"

namespace warpweld::tile {

// Indices within it get 32 bits. It leaves room for the tiles that hang over a tensor's end.
inline constexpr std::int64_t narrow_limit = (std::int64_t{1} << 31) - (1 << 24);

inline constexpr std::int64_t mbarrier_bytes = 8;

// The barriers and stages of some tiles that are copied asynchronously: see statement::Fetch.
struct Ring {
  int stages = 1;
  bool is_bulk = true;       // Filled by TMA; or else by cp.async.
  bool is_released = false;  // A Fetch waits for the Release of the stage's last turn.

  std::int64_t barrier_bytes() const { return is_bulk ? 2 * mbarrier_bytes * stages : 0; }
};

struct Draft {
  Function function;
  const Device& device;
  Facts& facts;
  std::vector<bool> is_restrict;  // These two are by BufferId, and lack the buffers that passes add.
  std::vector<Use> uses;

  DType index_dtype = DType::Int32;
  bool has_vast_argument = false;           // Then arithmetic on int32 indices must not wrap.
  std::map<BufferId, Layout> layouts = {};  // Of fragments.
  std::map<BufferId, int> stages = {};      // Of the buffers that have several.
  std::map<BufferId, SharedLayout> shared = {};
  std::vector<Ring> rings = {};
  std::int64_t barriers_start = 0;  // In shared memory, where the function's own follow those of the rings.

  const Buffer& operator[](BufferId id) const { return function[id]; }
  int threads() const { return function.whole_block().count; }
  bool has_whole_warps() const { return threads() % warp_size == 0; }
  bool in_memory(BufferId id) const { return function[id].in_memory(); }
  Shape shape(BufferId id) const;  // Unless it is Global.
  std::int64_t elements(BufferId id) const;
  int stages_of(BufferId id) const { return stages.contains(id) ? stages.at(id) : 1; }

  bool may_overlap(BufferId a, BufferId b) const;
  bool may_change(BufferId id, Statements statements) const;
  bool is_read_only(BufferId id) const;  // An argument, to which nothing in the kernel writes by any name.

  // For every value of its variables.
  bool is_multiple(const Expr& e, std::int64_t divisor) const;

  // The most elements, up to `most`, for which accesses along an axis from `point` on are aligned.
  int aligned_lanes(BufferId id, std::span<const Expr> point, int axis, int most) const;

  // Scratch for the statement at `location`.
  BufferId add_buffer(std::string name, Scope scope, DType dtype, const Shape& shape, Location location);
  VariableId add_variable(std::string name, DType dtype = DType::Int32);
  Term read(VariableId id) const;
  Term load(BufferId id, std::vector<Term> indices = {}) const;
  Region whole(BufferId id) const;
};

}  // namespace warpweld::tile
