// The part of Evaluator that finds the widest way to make an access.
#include <algorithm>

#include "base/device.h"
#include "kernel/device_names.h"
#include "schedule/access.h"
#include "schedule/emit/evaluator.h"

namespace warpweld {
namespace {

constexpr DeviceName cover_type{"pack.cuh", "Cover"};
constexpr DeviceName has_lane{"pack.cuh", "has_lane"};
constexpr DeviceName reverse_lanes{"pack.cuh", "reverse_lanes"};
constexpr DeviceName load_cover{"pack.cuh", "load_cover"};

constexpr DeviceName uncover{"pack.cuh", "uncover"};
constexpr DeviceName stash_pack{"staging.cuh", "stash"};

constexpr int word_bytes = 4;

}  // namespace

void Evaluator::redirect(BufferId buffer, const Expr& offset, Value tile, Expr tile_offset) {
  redirections_.insert_or_assign({buffer, offset}, Redirection{std::move(tile), std::move(tile_offset)});
}

Evaluator::Location Evaluator::locate(BufferId buffer, DType dtype, const Expr& offset, const Place& place) {
  const auto redirection = redirections_.find({buffer, offset});
  const bool is_global = redirection == redirections_.end();
  Location location{is_global ? emitter_->pointer(buffer) : redirection->second.tile,
                    at(place, is_global ? offset : redirection->second.offset),
                    0,
                    place.lane,
                    Pattern::Scattered,
                    is_global && !segment().writes(buffer)};

  const int width = place.width();
  location.first = place.at_lane(location.offset, 0);
  if (width > 1 && location.offset == location.first - place.lane) {
    location.first += 1 - width;
    location.order = width - 1 - place.lane;
  }
  if (location.offset != location.first + location.order) return location;
  if (is_aligned(location.first, std::min(width, vector_bytes / size_of(dtype)), emitter_->facts)) {
    location.pattern = Pattern::Aligned;
  } else if (location.is_read_only && width * size_of(dtype) >= word_bytes) {
    location.pattern = Pattern::Shifted;
  }
  return location;
}

// Any indices that it takes from tensors are known, and the same in all lanes.
bool Evaluator::is_settled_load(TermId id, const Place& place) const {
  return segment()[id].as<term::Load>() != nullptr &&
         std::ranges::all_of(segment()[id].inputs, [&](TermId index) {
           return knows(index) && !segment()[index].axes.meets(place.lane_axes());
         });
}

std::optional<Evaluator::Location> Evaluator::locate_vector(TermId id, const Place& place) {
  if (!is_settled_load(id, place)) return {};
  const term::Load& load = *segment()[id].as<term::Load>();
  Location location = locate(load.buffer, segment()[id].dtype, load.offset, place);
  return location.pattern == Pattern::Scattered ? std::nullopt : std::optional(std::move(location));
}

Value Evaluator::lane_is_live(const Place& place, const Expr& condition) {
  const Expr holds = place.exists * condition;
  if (!place.mask) return b().condition(holds);
  const Value is_inside = b().function(has_lane)({*place.mask, b().integer(place.lane)});
  return holds == 1 ? is_inside : infix(b().condition(holds), "&&", is_inside);
}

Value Evaluator::lane_is_live(const Place& place, const Expr& condition, int lane) {
  return lane_is_live({{}, lane, place.at_lane(place.exists, lane), place.mask},
                      place.at_lane(condition, lane));
}

Value Evaluator::load_element(const Value& base, const Expr& offset, DType dtype, const Value& is_live) {
  Value element = base[b().integer(offset)];
  if (is_narrow_float(dtype)) element = b().function(cuh::widen)({element});
  return is_true(is_live) ? element : select(is_live, element, literal(std::int64_t{0}, dtype));
}

Value Evaluator::mask_of(const Place& place, const Expr& condition) {
  if (place.varies_by_lane(condition)) {
    const Value mask = b().variable("mask", "u32", word("0"));
    b().unroll(place.lane, [&] {
      b().assign(mask,
                 infix(mask, "|",
                       infix(word("u32")({lane_is_live(place, condition)}), "<<", b().integer(place.lane))));
    });
    return mask;
  }
  const Value mask = place.mask.value_or(b().function(cuh::all_lanes, place.width()));
  const Expr holds = place.exists * condition;
  return holds == 1 ? mask : select(b().condition(holds), mask, word("0u"));
}

Value Evaluator::memory_mask(const Location& location, const Place& place, const Expr& condition) {
  const Value mask = mask_of(place, at(place, condition));
  return location.order == place.lane ? mask : b().function(reverse_lanes, place.width())({mask});
}

Value Evaluator::load_vector(TermId id, const Location& location, const Place& place, bool read_again) {
  const term::Load& load = *segment()[id].as<term::Load>();
  const int width = place.width();
  // One aligned access is made if any lane exists, whichever it is.
  const bool is_one_access = location.pattern == Pattern::Aligned && location.is_read_only &&
                             width * size_of(segment()[id].dtype) <= vector_bytes;
  const Place reach =
      is_one_access && load.condition == 1 ? Place{place.coordinates, place.lane, place.exists} : place;
  const std::vector<Value> arguments = {location.base, b().integer(location.first),
                                        memory_mask(location, reach, load.condition)};
  if (location.pattern == Pattern::Shifted) return b().function(load_cover, width)(arguments);
  if (location.is_read_only) {
    // Two accesses of one thread share their sectors with its neighbour's. And a kernel that writes as much
    // as it reads is 2% slower if its loads go past L1.
    const bool writes_much = segment().whole_stores() > 0;
    const bool is_cached = read_again || (writes_much && !emitter_->spares_l2) ||
                           width * size_of(segment()[id].dtype) > vector_bytes;
    return b().function(cuh::load, width, is_cached ? "From::Cached" : "From::Stream")(arguments);
  }
  return b().function(cuh::load_exactly, width)(arguments);
}

std::vector<TermId> Evaluator::fetchable(const std::vector<TermId>& roots, const Place& place) {
  std::vector<TermId> loads = missing(roots);
  std::erase_if(loads, [&](TermId id) {
    const auto* load = segment()[id].as<term::Load>();
    return load == nullptr || !is_major(segment(), id) ||
           redirections_.contains({load->buffer, load->offset}) || !locate_vector(id, place);
  });
  return loads;
}

std::vector<Value> Evaluator::fetch(const std::vector<TermId>& loads, const Place& place, const Expr& step,
                                    bool read_again) {
  std::vector<Location> locations;
  std::vector<Value> arrays, receivers;
  const Value which = b().integer(step);
  for (const TermId id : loads) {
    const auto declare = [&](std::string_view hint, DeviceName type) {
      return b().array(hint, b().use(type, type_of(segment()[id].dtype), place.width()), {count_of(step)});
    };
    locations.push_back(locate_vector(id, place).value());
    arrays.push_back(declare("packs", cuh::pack_type));
    receivers.push_back(locations.back().pattern == Pattern::Shifted ? declare("covers", cover_type)
                                                                     : arrays.back());
  }
  b().unroll(step, [&] {
    for (std::size_t k = 0; k < loads.size(); ++k)
      b().assign(receivers[k][which], load_vector(loads[k], locations[k], place, read_again));
  });
  b().unroll(step, [&] {
    for (std::size_t k = 0; k < loads.size(); ++k) {
      if (locations[k].pattern != Pattern::Shifted) continue;
      b().assign(arrays[k][which],
                 b().function(uncover)({receivers[k][which], b().integer(locations[k].first)}));
    }
  });
  for (std::size_t k = 0; k < loads.size(); ++k) {
    if (locations[k].order == place.lane) {
      bind_pack(loads[k], arrays[k][which], place.lane);
    } else {
      bind(loads[k], arrays[k][which][b().integer(locations[k].order)]);
    }
  }
  return arrays;
}

bool Evaluator::can_stash(TermId id, const Place& place) {
  const std::optional<Location> location = locate_vector(id, place);
  return location && location->pattern == Pattern::Aligned && location->is_read_only &&
         location->order == place.lane && segment()[id].as<term::Load>()->condition == 1 &&
         place.width() * size_of(segment()[id].dtype) >= word_bytes;
}

void Evaluator::stash(TermId id, const Place& place, const Value& store, const Expr& position) {
  const term::Load& load = *segment()[id].as<term::Load>();
  const Location location = locate(load.buffer, segment()[id].dtype, load.offset, place);
  b().evaluate(
      b().function(stash_pack, place.width())({infix(store, "+", b().integer(position * place.width())),
                                               location.base, b().integer(location.first), mask_of(place)}));
}

Value Evaluator::unstash(TermId id, const Place& place, const Expr& step, const Value& store,
                         const Expr& position) {
  const int width = place.width();
  const Value array =
      b().array("packs", b().use(cuh::pack_type, type_of(segment()[id].dtype), width), {count_of(step)});
  b().unroll(step, [&] {
    b().assign(array[b().integer(step)], b().function(cuh::load, width, "From::Plain")(
                                             {store, b().integer(position * width), mask_of(place)}));
  });
  bind_pack(id, array[b().integer(step)], place.lane);
  return array;
}

}  // namespace warpweld
