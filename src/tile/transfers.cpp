#include "tile/transfers.h"

#include <algorithm>

namespace warpweld::tile {
namespace {

using namespace statement;

constexpr std::size_t greatest_map_rank = 5;
constexpr int narrowest_async_bytes = 4;

// A tile's matrices are copied whole.
bool has_whole_matrices(const Draft& draft, const Box& tile) {
  const int rank = static_cast<int>(tile.corner.size());
  return !tile.axes.empty() && tile.axes.back() == rank - 1 && covers(draft.function, tile, rank - 1) &&
         (rank == 1 || covers(draft.function, tile, rank - 2));
}

bool lies_inside(const Draft& draft, const Box& row, std::span<const Expr> corner) {
  const std::int64_t length = row.fixed_extents().front();
  for (int axis = 0; axis < std::ssize(corner); ++axis) {
    const Expr& extent = draft[row.buffer].shape[axis];
    if (within(corner[axis], 0, extent) != 1) return false;
    const bool ends_inside = axis != row.axes.front() || at_most(corner[axis] + length, extent) == 1 ||
                             (draft.is_multiple(corner[axis], length) && draft.is_multiple(extent, length));
    if (!ends_inside) return false;
  }
  return true;
}

bool fits_map(const Draft& draft, const Transfer& transfer) {
  const Buffer& argument = draft[transfer.argument.buffer];
  const Shape tile = draft.shape(transfer.tile.buffer);
  if (argument.shape.size() > greatest_map_rank || box_columns(tile.back(), argument.dtype) == 0)
    return false;
  if (tile.size() > 1 && box_rows(tile[tile.size() - 2]) == 0) return false;
  for (int axis = 0; axis < std::ssize(argument.shape); ++axis) {
    if (!draft.facts.holds(within(argument.shape[axis], 1, greatest_coordinate))) return false;
    const Expr bytes = argument.strides[axis] * size_of(argument.dtype);
    if (axis != transfer.argument.axes.back() &&
        !(draft.facts.is_multiple(bytes, vector_bytes) &&
          draft.facts.holds(within(bytes, 1, std::int64_t{1} << 40)))) {
      return false;
    }
  }
  return true;
}

// Nothing orders TMA's accesses to an argument with the threads' own.
bool is_sole_access(const Draft& draft, BufferId argument) {
  return std::ranges::count_if(accesses(draft.function.body), [&](const Access& access) {
           return draft.may_overlap(access.buffer, argument);
         }) == 1;
}

}  // namespace

Transfer plan_transfer(const Draft& draft, Indices& indices, const Copy& copy) {
  const Buffer &source = draft[copy.source.buffer], &destination = draft[copy.destination.buffer];
  const bool loads = source.scope == Scope::Global && destination.scope == Scope::Shared;
  const bool stores = source.scope == Scope::Shared && destination.scope == Scope::Global;
  if (!(loads || stores) || copy.atomic || source.dtype != destination.dtype) return {};
  const Match both = match(copy.source, copy.destination);
  Transfer transfer{Route::Registers, loads ? both.source : both.destination,
                    loads ? both.destination : both.source};
  const Box& box = transfer.argument;
  if (!box.is_fixed() || !has_whole_matrices(draft, transfer.tile) || !transfer.tile.is_fixed()) return {};
  if (draft.function.arrangement_of(box.buffer) != nullptr ||
      is_addressed(draft.function, transfer.tile.buffer))
    return {};
  if (loads ? !draft.is_read_only(box.buffer) : !is_sole_access(draft, box.buffer)) return {};

  const std::vector<Expr> corner = indices.of(box.corner);
  std::vector<Expr> row = corner;
  for (const int axis : std::span(box.axes).first(box.axes.size() - 1))
    row[axis] += variable({Role::Local, axis});
  const std::int64_t columns = box.fixed_extents().back();
  transfer.lanes =
      draft.aligned_lanes(box.buffer, row, box.axes.back(), static_cast<int>(columns & -columns));
  const int bytes = transfer.lanes * size_of(source.dtype);
  if (loads && transfer.lanes > 1 && bytes >= narrowest_async_bytes) transfer.route = Route::Vectors;

  if (!draft.device.has_bulk_copy || !draft.has_whole_warps() || bytes != vector_bytes) return transfer;
  if (box.axes.size() == 1 && lies_inside(draft, box, corner)) {
    transfer.route = Route::Bulk;
  } else if ((loads || std::ranges::all_of(corner, provably_nonnegative)) && fits_map(draft, transfer)) {
    transfer.route = Route::Boxes;
  }
  return transfer;
}

}  // namespace warpweld::tile
