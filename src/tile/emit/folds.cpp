// A Fold combines a thread's own values, then those of its warp by shuffles, then the rest through shared
// memory. All threads take the partial results in the same order, so their copies of a total agree to the
// bit.
#include <limits>

#include "tile/emit/emitter.h"
#include "tile/expand.h"

namespace warpweld::tile {
namespace {

constexpr DeviceName from_lane{"tile/scalars.cuh", "from_lane"};

Value neutral(Combiner combiner, DType dtype) {
  const bool is_greatest = combiner == Combiner::Min;
  if (!is_greatest && combiner != Combiner::Max)
    return literal(std::int64_t{combiner == Combiner::And ? -1 : 0}, dtype);
  if (is_float(dtype))
    return literal((is_greatest ? 1 : -1) * std::numeric_limits<double>::infinity(), dtype);
  if (dtype == DType::UInt8) return literal(std::int64_t{is_greatest ? 255 : 0}, dtype);
  const std::int64_t greatest = std::numeric_limits<std::int64_t>::max() >> (64 - 8 * size_of(dtype));
  return literal(is_greatest ? greatest : -greatest - 1, dtype);
}

}  // namespace

void emit(Emitter& e, const statement::Fold& fold) {
  KernelBuilder& b = e.b;
  const Layout &from = e.draft.layouts.at(fold.source), &to = e.draft.layouts.at(fold.result);
  const Shape shape = e.draft.shape(fold.source);
  const DType dtype = e.draft[fold.result].dtype;
  const Value totals = e.buffers.at(fold.result);
  const auto take_in = [&](const Value& total, const Value& value) {
    b.assign(total, b.apply(operator_of(fold.combiner), dtype, {total, value}));
  };

  const Expr result = b.counter("result", count_of(to.slot)), slot = b.counter("slot", count_of(from.slot));
  const Value total = totals[b.integer(result)];
  b.unroll(result, [&] { b.assign(total, neutral(fold.combiner, dtype)); });
  b.unroll(slot, [&] {
    std::vector<Expr> rest = coordinates(from, shape.size(), 0, slot);
    rest.erase(rest.begin() + fold.axis);
    b.when(less(coordinates(from, shape.size(), b.thread_index(), slot)[fold.axis], shape[fold.axis]), [&] {
      take_in(totals[b.integer(slot_of(to, rest))], e.buffers.at(fold.source)[b.integer(slot)]);
    });
  });

  // The other threads that hold parts of a total, counted by digits that each move a thread's number.
  Layout others;
  Expr first = b.thread_index();
  std::int64_t unit = 1;
  for (int position = 0; position < std::ssize(from.thread); unit *= from.thread[position++].base) {
    const Digit& digit = from.thread[position];
    if (digit.axis != fold.axis) continue;
    if (position < lane_digits && e.draft.has_whole_warps()) {
      b.unroll(result, [&] { take_in(total, b.function(from_lane, "Lane::Xor")({total, e.int32(unit)})); });
    } else {
      others.slot.push_back({digit.base, 0, unit});
      first = first - b.thread_index() / unit % digit.base * unit;
    }
  }
  if (!fold.exchange) return;

  const auto partial = [&](const Expr& thread) {
    return e.buffers.at(*fold.exchange)[e.int32(result * b.threads() + thread)];
  };
  b.unroll(result, [&] { b.assign(partial(b.thread_index()), total); });
  b.synchronize();
  first = b.define("first", first);
  const Expr other = b.counter("other", count_of(others.slot));
  b.unroll(result, [&] {
    b.assign(total, neutral(fold.combiner, dtype));
    b.unroll(other, [&] { take_in(total, partial(first + coordinates(others, 1, 0, other).front())); });
  });
}

}  // namespace warpweld::tile
