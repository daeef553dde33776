// Asynchronous copies, and the rings of barriers that track them.
#include "tile/transfers.h"

#include "base/integers.h"
#include "kernel/device_names.h"
#include "tile/emit/emitter.h"

namespace warpweld::tile {
namespace {

using namespace statement;

constexpr DeviceName elected{"async_copy.cuh", "elected"};
constexpr DeviceName barrier_arrive{"async_copy.cuh", "barrier_arrive"};
constexpr DeviceName barrier_expect{"async_copy.cuh", "barrier_expect"};
constexpr DeviceName barrier_wait{"async_copy.cuh", "barrier_wait"};
constexpr DeviceName barrier_init{"async_copy.cuh", "barrier_init"};
constexpr DeviceName bulk_load{"async_copy.cuh", "bulk_load"};
constexpr DeviceName bulk_store{"async_copy.cuh", "bulk_store"};
constexpr DeviceName bulk_commit{"async_copy.cuh", "bulk_commit"};
constexpr DeviceName bulk_wait{"async_copy.cuh", "bulk_wait"};
constexpr DeviceName bulk_wait_read{"async_copy.cuh", "bulk_wait_read"};
constexpr DeviceName tensor_map_type{"tensor_copy.cuh", "TensorMap"};
constexpr DeviceName tensor_load{"tensor_copy.cuh", "tensor_load"};
constexpr DeviceName tensor_store{"tensor_copy.cuh", "tensor_store"};
constexpr DeviceName ring_type{"tile/rings.cuh", "TileRing"};
constexpr DeviceName barrier_add_bytes{"tile/rings.cuh", "barrier_add_bytes"};
constexpr DeviceName copy_async{"tile/rings.cuh", "copy_async"};

Expr turn_of(Emitter& e, const Term& turn) {
  const Expr value = e.index(turn);
  return provably_nonnegative(value)
             ? value
             : e.b.as_index(e.b.constant("turn", e.b.index_type(), e.b.integer(value)), 0, {});
}

std::vector<Expr> point_in(Emitter& e, const Box& box, std::span<const Expr> offsets) {
  std::vector<Expr> point = e.in_kernel(e.indices.of(box.corner));
  for (std::size_t i = 0; i < offsets.size(); ++i) point[box.axes[i]] += offsets[i];
  return point;
}

std::int64_t bytes_of(const Draft& draft, const Box& box) {
  std::int64_t bytes = size_of(draft[box.buffer].dtype);
  for (const std::int64_t extent : box.fixed_extents()) bytes *= extent;
  return bytes;
}

// The argument's axes as its tensor map has them: the one that rows lie along, and then from the last.
std::vector<int> map_axes(const Box& argument) {
  std::vector<int> axes = {argument.axes.back()};
  for (int axis = static_cast<int>(argument.corner.size()) - 1; axis >= 0; --axis) {
    if (axis != axes.front()) axes.push_back(axis);
  }
  return axes;
}

// The extents of one box, along the axes of the transfer.
Shape box_sides(const Draft& draft, const Transfer& transfer) {
  const SharedLayout& layout = draft.shared.at(transfer.tile.buffer);
  Shape sides(transfer.tile.axes.size(), 1);
  sides.back() = box_columns(layout.panel_columns, draft[transfer.tile.buffer].dtype);
  if (layout.rows > 1) sides[sides.size() - 2] = box_rows(layout.rows);
  return sides;
}

Value tensor_map(Emitter& e, const Copy& copy, const Transfer& transfer) {
  const Box& box = transfer.argument;
  const auto key = std::tuple(box.buffer, transfer.tile.buffer, box.axes);
  if (const auto known = e.maps.find(key); known != e.maps.end()) return known->second;
  const Buffer& buffer = e.draft[box.buffer];
  Shape sides(box.corner.size(), 1);
  for (std::size_t i = 0; const std::int64_t side : box_sides(e.draft, transfer)) sides[box.axes[i++]] = side;
  argument::TensorMap map{.buffer = e.draft.function.owner_of(box.buffer),
                          .written = copy.destination.buffer == box.buffer,
                          .dtype = buffer.dtype,
                          .swizzle_bytes = e.draft.shared.at(transfer.tile.buffer).swizzle_bytes};
  for (const int axis : map_axes(box)) {
    if (!map.sizes.empty()) map.byte_strides.push_back(buffer.strides[axis] * size_of(buffer.dtype));
    map.sizes.push_back(buffer.shape[axis]);
    map.box.push_back(static_cast<std::uint32_t>(sides[axis]));
  }
  const Value parameter = e.b.parameter(
      identifier(buffer.name) + "map", "const __grid_constant__ " + e.b.use(tensor_map_type), std::move(map));
  return e.maps.emplace(key, parameter).first->second;
}

// A tensor map takes 32 bits. What lies outside the tensor must stay there.
Value coordinate(Emitter& e, const Expr& index) {
  if (e.b.index_dtype() == DType::Int32) return e.int32(index);
  return e.b.cast(e.b.integer(max(min(index, greatest_coordinate), -greatest_coordinate)), DType::Int32);
}

// Calls `copy_box` with each box's address in shared memory and its coordinates in the map.
void for_each_box(Emitter& e, const Transfer& transfer,
                  const std::function<void(const Value&, const std::vector<Value>&)>& copy_box) {
  const Shape sides = box_sides(e.draft, transfer), extents = transfer.tile.fixed_extents();
  std::vector<Expr> counts;
  for (std::size_t i = 0; i < sides.size(); ++i) counts.emplace_back(extents[i] / sides[i]);
  const Expr box = e.b.counter("box", static_cast<int>(product(counts).constant_part()));
  std::vector<Expr> offsets = point_of_group(box, counts, no_axis, 1);
  for (std::size_t i = 0; i < sides.size(); ++i) offsets[i] *= sides[i];
  e.b.unroll(box, [&] {
    const std::vector<Expr> corner = point_in(e, transfer.argument, offsets);
    std::vector<Value> coordinates;
    for (const int axis : map_axes(transfer.argument)) coordinates.push_back(coordinate(e, corner[axis]));
    const BufferId tile = transfer.tile.buffer;
    copy_box(infix(e.buffers.at(tile), "+",
                   e.int32(e.unswizzled_offset(tile, point_in(e, transfer.tile, offsets)))),
             coordinates);
  });
}

Value start_of(Emitter& e, const Box& box) { return e.address(box.buffer, point_in(e, box, {})); }

void call(Emitter& e, DeviceName function, std::vector<Value> arguments = {},
          const std::vector<Value>& more = {}) {
  arguments.insert(arguments.end(), more.begin(), more.end());
  e.b.evaluate(e.b.function(function)(std::move(arguments)));
}

void when_elected(Emitter& e, const KernelBuilder::Body& body) { e.b.when(e.b.function(elected)({}), body); }

// `announce` tells the barrier how many bytes are coming.
void start_tma(Emitter& e, const std::vector<Copy>& copies, DeviceName announce, const Value& full) {
  std::vector<Transfer> transfers;
  std::int64_t bytes = 0;
  for (const Copy& copy : copies) {
    transfers.push_back(plan_transfer(e.draft, e.indices, copy));
    bytes += bytes_of(e.draft, transfers.back().tile);
  }
  call(e, announce, {full, e.int32(bytes)});
  for (std::size_t i = 0; i < transfers.size(); ++i) {
    const Transfer& transfer = transfers[i];
    if (transfer.route == Route::Bulk) {
      call(e, bulk_load,
           {start_of(e, transfer.tile), start_of(e, transfer.argument),
            e.int32(bytes_of(e.draft, transfer.tile)), full});
      continue;
    }
    const Value map = tensor_map(e, copies[i], transfer);
    for_each_box(e, transfer, [&](const Value& target, const std::vector<Value>& corner) {
      call(e, tensor_load, {target, map, full}, corner);
    });
  }
}

void fetch_by_tma(Emitter& e, const Fetch& fetch, const Expr& turn) {
  const Value& ring = e.rings.at(fetch.ring);
  if (e.draft.rings[fetch.ring].is_released) e.b.evaluate(ring.member("await_release")({e.int32(turn)}));
  when_elected(e, [&] {
    const Value full = e.b.constant("full", "Barrier", ring.member("full")({e.int32(turn)}));
    e.when(
        fetch.wanted, [&] { start_tma(e, fetch.copies, barrier_expect, full); },
        [&] { call(e, barrier_arrive, {full}); });
  });
}

void fetch_by_threads(Emitter& e, const Transfer& transfer) {
  KernelBuilder& b = e.b;
  const Buffer& argument = e.draft[transfer.argument.buffer];
  const Shape shape = transfer.tile.fixed_extents();
  const std::vector<Expr> extents(shape.begin(), shape.end());
  const std::int64_t groups = product(extents).constant_part() / transfer.lanes;
  const Expr step = b.counter("step", static_cast<int>(divide_up(groups, e.crew.count))),
             group = step * e.crew.count + e.thread;
  const std::vector<Expr> offsets =
      point_of_group(group, extents, static_cast<int>(extents.size()) - 1, transfer.lanes);
  b.unroll(step, [&] {
    b.when(less(group, groups), [&] {
      const std::vector<Expr> source = point_in(e, transfer.argument, offsets);
      Expr inside = 1;
      for (std::size_t axis = 0; axis < source.size(); ++axis)
        inside *= within(source[axis], 0, argument.shape[axis]);
      const int along = transfer.argument.axes.back();
      const Expr lanes = e.draft.is_multiple(argument.shape[along], transfer.lanes)
                             ? transfer.lanes
                             : min(argument.shape[along] - source[along], transfer.lanes);
      b.evaluate(b.function(copy_async, transfer.lanes)(
          {e.address(transfer.tile.buffer, point_in(e, transfer.tile, offsets)),
           e.buffers.at(transfer.argument.buffer), e.offset(transfer.argument.buffer, source),
           b.condition(inside), e.int32(lanes)}));
    });
  });
}

Value barrier_at(Emitter& e, const Term& index) {
  return infix(e.barriers.value(), "+", e.int32(e.index(index)));
}

}  // namespace

void emit_rings(Emitter& e) {
  std::int64_t start = e.draft.barriers_start;
  for (int id = 0; id < std::ssize(e.draft.rings); ++id) {
    const Ring& ring = e.draft.rings[id];
    if (!ring.is_bulk) continue;
    const Value barriers = e.b.shared_at("barriers", "u64", start, ring.barrier_bytes());
    e.rings.emplace(id, e.b.constant("ring", e.b.use(ring_type, ring.stages), braces({barriers})));
    start += ring.barrier_bytes();
  }
  const std::vector<int>& counts = e.draft.function.barriers;
  if (!counts.empty())
    e.barriers = e.b.shared_at("mbarriers", "u64", start, mbarrier_bytes * std::ssize(counts));
  if (e.rings.empty() && counts.empty()) return;
  e.b.when(less(e.thread, 1), [&] {
    for (const auto& [id, ring] : e.rings) {
      const int releasing_warps = e.draft.rings[id].is_released ? e.crew.count / warp_size : 0;
      e.b.evaluate(ring.member("initialise")({e.int32(releasing_warps)}));
    }
    for (int id = 0; const int count : counts)
      call(e, barrier_init, {barrier_at(e, integer(id++)), e.int32(count)});
    call(e, cuh::proxy_fence);
  });
  e.synchronize();
}

void emit(Emitter& e, const Fetch& fetch) {
  const Ring& ring = e.draft.rings[fetch.ring];
  const auto start = [&] {
    const std::map<int, Expr> axes = e.axes;
    const std::map<BufferId, Expr> stages = e.stages;
    const Expr turn = turn_of(e, fetch.turn);
    if (fetch.counter) e.axes[counter_axis(*fetch.counter)] = e.index(fetch.iteration);
    for (const Copy& copy : fetch.copies) e.stages[copy.destination.buffer] = turn % ring.stages;
    if (ring.is_bulk) {
      fetch_by_tma(e, fetch, turn);
    } else {
      e.when(fetch.wanted, [&] {
        for (const Copy& copy : fetch.copies) fetch_by_threads(e, plan_transfer(e.draft, e.indices, copy));
      });
    }
    e.axes = axes;
    e.stages = stages;
  };
  e.b.when(ring.is_bulk ? less(*e.warp, 1) : 1, [&] { e.when(fetch.condition, start); });
  if (!ring.is_bulk) call(e, cuh::vector_commit);
}

void emit(Emitter& e, const Await& await) {
  const Ring& ring = e.draft.rings[await.ring];
  const Expr turn = turn_of(e, await.turn), stage = e.b.define("stage", turn % ring.stages);
  for (const BufferId tile : await.tiles) e.stages[tile] = stage;
  if (ring.is_bulk) return e.b.evaluate(e.rings.at(await.ring).member("await")({e.int32(turn)}));
  e.b.evaluate(e.b.function(cuh::vector_wait, ring.stages - 2)({}));
  if (e.draft.device.has_bulk_copy) call(e, cuh::proxy_fence);
  e.synchronize();
}

void emit(Emitter& e, const Release& release) {
  // An arrival does not wait for the loads before it, and the next copy could overtake them.
  if (release.after_loads) call(e, cuh::proxy_fence);
  e.b.evaluate(e.rings.at(release.ring).member("release")({e.int32(turn_of(e, release.turn))}));
}

void emit(Emitter& e, const Send& send) {
  const Transfer transfer = plan_transfer(e.draft, e.indices, send.copy);
  e.b.when(less(*e.warp, 1), [&] {
    when_elected(e, [&] {
      if (transfer.route == Route::Bulk) {
        call(e, bulk_store,
             {start_of(e, transfer.argument), start_of(e, transfer.tile),
              e.int32(bytes_of(e.draft, transfer.tile))});
      } else {
        const Value map = tensor_map(e, send.copy, transfer);
        for_each_box(e, transfer, [&](const Value& source, const std::vector<Value>& corner) {
          call(e, tensor_store, {map, source}, corner);
        });
      }
      call(e, bulk_commit);
      call(e, send.repeats ? bulk_wait : bulk_wait_read);  // A later turn may write the same place.
    });
  });
}

void emit(Emitter& e, const StartCopy& start) {
  e.b.when(less(*e.warp, 1), [&] {
    when_elected(e, [&] {
      const Value barrier = e.b.constant("full", "Barrier", barrier_at(e, start.barrier));
      start_tma(e, {start.copy}, barrier_add_bytes, barrier);
    });
    e.b.evaluate(word("__syncwarp")({}));  // No other lane's arrival may end the phase before that.
  });
}

void emit(Emitter& e, const Arrive& arrival) {
  if (arrival.publishes) call(e, cuh::proxy_fence);
  call(e, barrier_arrive, {barrier_at(e, arrival.barrier)});
}

void emit(Emitter& e, const Wait& wait) {
  const Term parity = tile::apply(ScalarOp::And, {cast(wait.parity, DType::Int32), integer(1)});
  call(e, barrier_wait, {barrier_at(e, wait.barrier), e.value(parity)});
}

}  // namespace warpweld::tile
