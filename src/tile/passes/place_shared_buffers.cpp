// Lays shared buffers out, and finds them room.
#include <algorithm>
#include <set>

#include "base/integers.h"
#include "base/text.h"
#include "tile/divergence.h"
#include "tile/passes/passes.h"
#include "tile/runs.h"

namespace warpweld::tile {
namespace {

using namespace statement;

constexpr std::int64_t swizzle_period = 1024;
constexpr std::size_t phase_digits = 3;  // Eight lanes with 16 bytes each cover all banks.

// Whether the threads that access memory together may be in different rows.
bool goes_down_columns(const Draft& draft, Indices& indices, const Parallel& loop, const Access& access) {
  std::vector<int> axes;
  if (loop.layout) {
    for (const Digit& digit : loop.layout->thread) axes.push_back(digit.axis);
    axes.resize(std::min(axes.size(), phase_digits));
  } else {
    axes.push_back(grain_of(draft, indices, loop).axis);
  }
  const Term& row = (*access.indices)[access.indices->size() - 2];
  return std::ranges::any_of(axes,
                             [&](int axis) { return axis != no_axis && reads(row, loop.counters[axis]); });
}

struct Demands {
  std::set<BufferId> swizzled, copied_by_tma;
};

Demands find_demands(const Draft& draft) {
  Demands demands;
  Indices indices(draft);
  for_each_statement(draft.function.body, [&](const Statement& statement) {
    if (const auto* product = as<Product>(statement))
      demands.swizzled.insert({product->gemm.a.buffer, product->gemm.b.buffer});
    if (const auto* send = as<Send>(statement)) demands.copied_by_tma.insert(send->copy.source.buffer);
    if (const auto* start = as<StartCopy>(statement))
      demands.copied_by_tma.insert(start->copy.destination.buffer);
    if (const auto* await = as<Await>(statement); await != nullptr && draft.rings[await->ring].is_bulk)
      demands.copied_by_tma.insert(await->tiles.begin(), await->tiles.end());
    if (!is<Parallel>(statement)) return;
    const Parallel& loop = *as<Parallel>(statement);
    for (const Access& access : accesses(loop.body)) {
      const Buffer& tile = draft[access.buffer];
      if (tile.scope == Scope::Shared && access.indices != nullptr &&
          widest_swizzle(draft.shape(access.buffer), tile.dtype) != 0 &&
          goes_down_columns(draft, indices, loop, access))
        demands.swizzled.insert(access.buffer);
    }
  });
  std::erase_if(demands.swizzled, [&](BufferId id) { return is_addressed(draft.function, id); });
  return demands;
}

std::int64_t alignment_of(const SharedLayout& layout) {
  return layout.swizzle_bytes != 0 ? swizzle_period : box_alignment;
}

SharedLayout lay_out(const Draft& draft, BufferId id, const Demands& demands) {
  const Shape shape = draft.shape(id);
  const DType dtype = draft[id].dtype;
  SharedLayout layout;
  if (shape.size() > 1) layout.rows = shape[shape.size() - 2];
  if (!shape.empty()) layout.columns = layout.panel_columns = shape.back();
  if (demands.swizzled.contains(id)) layout.swizzle_bytes = widest_swizzle(shape, dtype);

  const bool is_boxed = demands.copied_by_tma.contains(id);
  if (layout.swizzle_bytes != 0) {
    layout.panel_columns = layout.swizzle_bytes / size_of(dtype);
  } else if (is_boxed && layout.rows > 1) {
    layout.panel_columns = box_columns(layout.columns, dtype);
  }
  layout.panel_elements =
      round_up(layout.rows * layout.panel_columns, is_boxed ? box_alignment / size_of(dtype) : 1);
  const std::int64_t panels = draft.elements(id) / (layout.rows * layout.panel_columns);
  layout.stage_elements = round_up(panels * layout.panel_elements, alignment_of(layout) / size_of(dtype));
  layout.bytes = layout.stage_elements * size_of(dtype) * draft.stages_of(id);
  return layout;
}

// From a buffer's first use to its last, counted in statements. All of a loop is one, and so is a branch in
// which no barrier can stand.
struct Lifetime {
  int first, last;
  bool is_brief = false;  // Within that time it is used by one statement, which uses no other such buffer.

  bool meets(const Lifetime& other) const {
    return first <= other.last && other.first <= last && !(is_brief && other.is_brief);
  }
};
using Lifetimes = std::map<BufferId, Lifetime>;

void find_lifetimes(const Draft& draft, const Divergence& divergence, const Block& block, int& time,
                    Lifetimes& lifetimes) {
  for (const Statement& statement : block) {
    ++time;
    const bool is_entered = is<If>(statement) && !divergence.splits(statement);
    for (const Access& access : is_entered ? own_accesses(statement) : accesses(alone(statement))) {
      if (draft[access.buffer].scope == Scope::Shared)
        lifetimes.try_emplace(access.buffer, Lifetime{time, time}).first->second.last = time;
    }
    if (!is_entered) continue;
    for (const Block* inner : blocks_of(statement))
      find_lifetimes(draft, divergence, *inner, time, lifetimes);
  }
}

// Returns where the last buffer ends.
std::int64_t find_room(Draft& draft, const std::vector<BufferId>& by_size, const Lifetimes& lifetimes) {
  std::int64_t end = 0;
  for (auto next = by_size.begin(); next != by_size.end(); ++next) {
    SharedLayout& layout = draft.shared.at(*next);
    layout.start = 0;
    const auto is_in_the_way = [&](BufferId placed) {
      return lifetimes.at(placed).meets(lifetimes.at(*next)) && draft.may_overlap(placed, *next);
    };
    for (auto other = by_size.begin(); (other = std::find_if(by_size.begin(), next, is_in_the_way)) != next;)
      layout.start =
          round_up(draft.shared.at(*other).start + draft.shared.at(*other).bytes, alignment_of(layout));
    end = std::max(end, layout.start + layout.bytes);
  }
  return end;
}

std::int64_t barrier_bytes(const Draft& draft) {
  std::int64_t bytes = mbarrier_bytes * std::ssize(draft.function.barriers);
  for (const Ring& ring : draft.rings) bytes += ring.barrier_bytes();
  return bytes;
}

[[noreturn]] void refuse(const Draft& draft, const std::vector<BufferId>& by_size, std::int64_t bytes) {
  struct Share {
    std::string owner;
    std::int64_t bytes;
    int stages;
  };
  std::vector<Share> shares;  // All the scratch for one line is one.
  for (const BufferId id : by_size) {
    const Share share{describe(draft[id]), draft.shared.at(id).bytes, draft.stages_of(id)};
    const auto known = std::ranges::find(shares, share.owner, &Share::owner);
    if (known != shares.end() && !draft[id].is_declared) {
      known->bytes += share.bytes;
    } else {
      shares.push_back(share);
    }
  }
  const auto show = [](const Share& share) {
    return concat(share.owner, " takes ", share.bytes,
                  share.stages > 1 ? concat(" in ", share.stages, " stages") : "");
  };
  fail(by_size.empty() ? draft.function.location : draft[by_size.front()].location,
       concat("the kernel needs ", bytes, " bytes of shared memory, and a block of this GPU has ",
              draft.device.shared_bytes_per_block, ": ", join(shares, ", ", show),
              ". Use smaller tiles or fewer stages."));
}

}  // namespace

void place_shared_buffers(Draft& draft) {
  const Demands demands = find_demands(draft);
  Lifetimes lifetimes;
  int time = 0;
  find_lifetimes(draft, Divergence(draft.function), draft.function.body, time, lifetimes);
  std::vector<BufferId> by_size;
  for (auto& [id, lifetime] : lifetimes) {
    if (draft.function.is_specialised) lifetime = {0, time};  // Crews run side by side.
    draft.shared.emplace(id, lay_out(draft, id, demands));
    by_size.push_back(id);
  }
  std::ranges::stable_sort(by_size, std::greater(), [&](BufferId id) { return draft.shared.at(id).bytes; });

  const auto bytes = [&] { return draft.barriers_start + barrier_bytes(draft); };
  const auto fits = [&] { return round_up(bytes(), box_alignment) <= draft.device.shared_bytes_per_block; };
  draft.barriers_start = find_room(draft, by_size, lifetimes);
  if (!fits() && !draft.function.is_specialised) {
    // The Folds of one loop can take turns at one place, for the price of more barriers.
    for_each_statement(draft.function.body, [&](const Statement& statement) {
      if (const auto* fold = as<Fold>(statement); fold != nullptr && fold->exchange)
        lifetimes.at(*fold->exchange).is_brief = true;
    });
    draft.barriers_start = find_room(draft, by_size, lifetimes);
  }
  if (!fits()) refuse(draft, by_size, bytes());
}

}  // namespace warpweld::tile
