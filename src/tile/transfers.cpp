#include "tile/transfers.h"

#include <algorithm>

#include "tile/divergence.h"
#include "tile/passes.h"
#include "tile/terms.h"

namespace warpweld::tile {
namespace {

using namespace statement;

constexpr std::size_t greatest_map_rank = 5;
constexpr int narrowest_async_bytes = 4;
constexpr int swizzle_rows = 8;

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

// Nothing orders the copy engine's accesses to an argument with the threads' own.
bool is_sole_access(const Draft& draft, BufferId argument) {
  return std::ranges::count_if(accesses(draft.function.body), [&](const Access& access) {
           return draft.may_overlap(access.buffer, argument);
         }) == 1;
}

// The region that a loop walks with these indices, if each counter steps along an axis of its own, in order.
std::optional<Region> walked_region(Indices& indices, const Parallel& loop, BufferId buffer,
                                    const std::vector<Term>& point) {
  const auto is_counter = [&](const Term& part) {
    return part->kind == TermKind::Variable && std::ranges::count(loop.counters, variable_of(part)) != 0;
  };
  Region region{buffer, {}};
  std::size_t next = 0;
  for (const Term& index : point) {
    const Term start = transform(index, [&](const Term& part) {
      return is_counter(part) ? constant(std::int64_t{0}, part->dtype) : part;
    });
    Slice& slice = region.slices.emplace_back(Slice{start});
    if (!any_part(index, is_counter)) continue;
    if (next == loop.counters.size() ||
        indices.of(index) - indices.of(start) != indices.of(read(loop.counters[next], DType::Int32)))
      return {};
    slice.end = tile::apply(ScalarOp::Add, {start, loop.extents[next++]});
  }
  return next == loop.counters.size() ? std::optional(region) : std::nullopt;
}

template <class Write>
std::optional<Copy> copy_made_by(Indices& indices, const Parallel& loop, const Write& write) {
  if (write.value->kind != TermKind::Load) return {};
  const auto source = walked_region(indices, loop, buffer_of(write.value), write.value->operands);
  const auto destination = walked_region(indices, loop, write.buffer, write.indices);
  return source && destination ? std::optional(Copy{*source, *destination}) : std::nullopt;
}

// A Copy that can be made in a better way than the loop's.
std::optional<Copy> copy_for(const Draft& draft, Indices& indices, const Parallel& loop) {
  const auto is_fixed = [](const Term& extent) { return fixed_value(extent) > 0; };
  if (loop.body.size() != 1 || !std::ranges::all_of(loop.extents, is_fixed)) return {};
  const Statement& only = loop.body.front();
  const auto* atomic = as<Atomic>(only);
  std::optional<Copy> copy;
  if (is<Store>(only)) copy = copy_made_by(indices, loop, *as<Store>(only));
  if (atomic != nullptr && !atomic->previous) copy = copy_made_by(indices, loop, *atomic);
  if (!copy) return {};
  if (atomic != nullptr) copy->atomic = atomic->combiner;
  const bool may_be_staged = draft[copy->source.buffer].scope == Scope::Fragment &&
                             draft[copy->destination.buffer].scope == Scope::Global;
  return may_be_staged || plan_transfer(draft, indices, *copy, only.location).route != Route::Registers
             ? copy
             : std::nullopt;
}

class EngineCopies {
 public:
  explicit EngineCopies(Draft& draft) : draft_(draft), indices_(draft) {}

  Block replace_in(const Block& block, bool repeats) {
    Block out;
    std::vector<Underway> underway;
    for (Statement statement : block) {
      for (Block* inner : blocks_of(statement))
        *inner = replace_in(*inner, repeats || is<For, While>(statement));
      std::erase_if(underway, [&](const Underway& copies) {
        const bool is_due =
            jumps_out(alone(statement)) || std::ranges::any_of(copies.await.tiles, [&](BufferId tile) {
              return touches(alone(statement), tile);
            });
        if (is_due) finish(copies, out);
        return is_due;
      });
      const auto* copy = as<Copy>(statement);
      if (copy == nullptr || !plan_transfer(draft_, indices_, *copy, statement.location).by_engine()) {
        out.push_back(std::move(statement));
      } else if (draft_[copy->source.buffer].scope == Scope::Shared) {
        out.push_back({Send{*copy, repeats}, statement.location});
      } else {
        // Neighbouring copies share a barrier.
        if (underway.empty() || underway.back().position + 1 != out.size())
          underway.push_back(start(statement.location, repeats, out));
        as<Fetch>(out.back())->copies.push_back(*copy);
        underway.back().await.tiles.push_back(copy->destination.buffer);
      }
    }
    for (const Underway& copies : underway) finish(copies, out);
    return out;
  }

 private:
  struct Underway {
    std::size_t position;  // Of the Fetch.
    Await await;
    std::optional<BufferId> turns;
    Location location;
  };

  Underway start(const Location& location, bool repeats, Block& out) {
    const int ring = static_cast<int>(draft_.rings.size());
    draft_.rings.emplace_back();
    std::optional<BufferId> turns;
    if (repeats) turns = draft_.add_buffer("turns", Scope::Local, DType::Int32, {}, location);
    const Term turn = turns ? draft_.load(*turns) : size(0);
    out.push_back({Fetch{ring, turn, {}}, location});
    return {out.size() - 1, {ring, turn, {}}, turns, location};
  }

  static void finish(const Underway& copies, Block& out) {
    out.push_back({copies.await, copies.location});
    if (copies.turns)
      out.push_back({Store{*copies.turns, {}, tile::apply(ScalarOp::Add, {copies.await.turn, size(1)})},
                     copies.location});
  }

  Draft& draft_;
  Indices indices_;
};

}  // namespace

int widest_swizzle(const Draft& draft, BufferId tile) {
  const Shape shape = draft.shape(tile);
  if (shape.size() < 2 || shape[shape.size() - 2] % swizzle_rows != 0) return 0;
  for (const int bytes : {128, 64, 32}) {
    if (shape.back() * size_of(draft[tile].dtype) % bytes == 0) return bytes;
  }
  return 0;
}

std::int64_t box_columns(std::int64_t columns, DType dtype) {
  if (columns <= greatest_box_side) return columns * size_of(dtype) % vector_bytes == 0 ? columns : 0;
  const std::int64_t unit = box_alignment / size_of(dtype);
  std::int64_t side = greatest_box_side;
  while (side > 0 && columns % side != 0) side -= unit;
  return side;
}

std::int64_t box_rows(std::int64_t rows) {
  if (rows <= greatest_box_side) return rows;
  std::int64_t side = greatest_box_side;
  while (side > 0 && rows % side != 0) side -= swizzle_rows;
  return side;
}

int aligned_lanes(const Draft& draft, BufferId id, std::span<const Expr> indices, int axis, int most) {
  const Buffer& buffer = draft[id];
  const bool is_argument = buffer.scope == Scope::Global;
  if (is_argument ? !draft.facts.holds(equal(buffer.strides[axis], 1)) : axis + 1 != std::ssize(indices))
    return 1;
  Expr others = 0;
  for (int other = 0; other < std::ssize(indices); ++other) {
    if (other != axis) others += indices[other] * (is_argument ? buffer.strides[other] : buffer.shape.back());
  }
  int lanes = std::min(most, vector_bytes / size_of(buffer.dtype));
  while (lanes > 1 &&
         !(draft.is_multiple(indices[axis], lanes) && draft.is_multiple(others, lanes) &&
           draft.is_multiple(is_argument ? buffer.phase : buffer.shape.back() * size_of(buffer.dtype),
                             std::int64_t{lanes} * size_of(buffer.dtype)))) {
    lanes /= 2;
  }
  return lanes;
}

Transfer plan_transfer(const Draft& draft, Indices& indices, const Copy& copy, const Location& location) {
  const Buffer &source = draft[copy.source.buffer], &destination = draft[copy.destination.buffer];
  const bool loads = source.scope == Scope::Global && destination.scope == Scope::Shared;
  const bool stores = source.scope == Scope::Shared && destination.scope == Scope::Global;
  if (!(loads || stores) || copy.atomic || source.dtype != destination.dtype) return {};
  const Match both = match(draft.function, copy.source, copy.destination, location);
  Transfer transfer{Route::Registers, loads ? both.source : both.destination,
                    loads ? both.destination : both.source};
  const Box& box = transfer.argument;
  if (!box.is_fixed() || !has_whole_matrices(draft, transfer.tile) || !transfer.tile.is_fixed()) return {};
  if (loads ? !draft.is_read_only(box.buffer) : !is_sole_access(draft, box.buffer)) return {};

  const std::vector<Expr> corner = indices.of(box.corner);
  std::vector<Expr> row = corner;
  for (const int axis : std::span(box.axes).first(box.axes.size() - 1))
    row[axis] += variable({Role::Local, axis});
  const std::int64_t columns = box.fixed_extents().back();
  transfer.lanes =
      aligned_lanes(draft, box.buffer, row, box.axes.back(), static_cast<int>(columns & -columns));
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

void recognise_copies(Draft& draft) {
  Indices indices(draft);
  const Divergence divergence(draft.function);
  edit_statements(draft.function.body, [&](Statement& statement) {
    const auto copy =
        is<Parallel>(statement) ? copy_for(draft, indices, *as<Parallel>(statement)) : std::nullopt;
    if (copy && !divergence.varies(Statement{*copy})) statement.action = *copy;
  });
}

void use_copy_engine(Draft& draft) {
  draft.function.body = EngineCopies(draft).replace_in(draft.function.body, false);
}

}  // namespace warpweld::tile
