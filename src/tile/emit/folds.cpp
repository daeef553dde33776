// A Fold combines a thread's own values, then those of its warp by shuffles, then the rest through shared
// memory. All threads take the partial results in the same order, so their copies of a total agree to the
// bit.
#include <limits>

#include "base/wrapping.h"
#include "tile/emit/emitter.h"

namespace warpweld::tile {
namespace {

constexpr DeviceName from_lane{"tile/scalars.cuh", "from_lane"};

Value neutral(Combiner combiner, DType dtype) {
  const bool is_greatest = combiner == Combiner::Min;
  if (!is_greatest && combiner != Combiner::Max)
    return literal(std::int64_t{combiner == Combiner::And ? -1 : 0}, dtype);
  if (is_float(dtype))
    return literal((is_greatest ? 1 : -1) * std::numeric_limits<double>::infinity(), dtype);
  if (is_unsigned(dtype)) return literal(is_greatest ? wrapped(-1, dtype) : 0, dtype);
  const std::int64_t greatest = std::numeric_limits<std::int64_t>::max() >> (64 - 8 * size_of(dtype));
  return literal(is_greatest ? greatest : -greatest - 1, dtype);
}

class FoldEmitter {
 public:
  FoldEmitter(Emitter& e, const statement::Fold& fold)
      : e_(e),
        b_(e.b),
        fold_(fold),
        from_(e.draft.layouts.at(fold.source)),
        to_(e.draft.layouts.at(fold.result)),
        dtype_(e.draft[fold.result].dtype),
        result_(b_.counter("result", count_of(to_.slot))),
        total_(total_at(result_)) {}

  void emit() {
    combine_own();
    Layout others;  // Its slots count the threads that shuffles do not reach, and move a thread's number.
    Expr first = e_.thread;
    std::int64_t unit = 1;
    for (int position = 0; position < std::ssize(from_.thread); unit *= from_.thread[position++].base) {
      const Digit& digit = from_.thread[position];
      if (digit.axis != fold_.axis) continue;
      if (position < lane_digits && e_.draft.has_whole_warps()) {
        b_.unroll(result_,
                  [&] { take_in(total_, b_.function(from_lane, "Lane::Xor")({total_, e_.int32(unit)})); });
      } else {
        others.slot.push_back({digit.base, 0, unit});
        first = first - e_.thread / unit % digit.base * unit;
      }
    }
    if (fold_.exchange) exchange(first, others);
  }

 private:
  Value total_at(const Expr& slot) { return e_.buffers.at(fold_.result)[b_.integer(slot)]; }

  void take_in(const Value& total, const Value& value) {
    b_.assign(total, b_.apply(operator_of(fold_.combiner, fold_.skips_nan), dtype_, {total, value}));
  }

  void combine_own() {
    const Shape shape = e_.draft.shape(fold_.source);
    const Expr slot = b_.counter("slot", count_of(from_.slot));
    std::vector<Expr> rest = coordinates(from_, shape.size(), 0, slot);
    rest.erase(rest.begin() + fold_.axis);
    const Expr along = coordinates(from_, shape.size(), e_.thread, slot)[fold_.axis];
    b_.unroll(result_, [&] { b_.assign(total_, neutral(fold_.combiner, dtype_)); });
    b_.unroll(slot, [&] {
      b_.when(less(along, shape[fold_.axis]),
              [&] { take_in(total_at(slot_of(to_, rest)), e_.buffers.at(fold_.source)[b_.integer(slot)]); });
    });
  }

  void exchange(const Expr& first_thread, const Layout& others) {
    const auto partial = [&](const Expr& thread) {
      return e_.buffers.at(*fold_.exchange)[e_.int32(result_ * e_.crew.count + thread)];
    };
    b_.unroll(result_, [&] { b_.assign(partial(e_.thread), total_); });
    e_.synchronize();
    const Expr first = b_.define("first", first_thread), other = b_.counter("other", count_of(others.slot));
    b_.unroll(result_, [&] {
      b_.assign(total_, neutral(fold_.combiner, dtype_));
      b_.unroll(other, [&] { take_in(total_, partial(first + coordinates(others, 1, 0, other).front())); });
    });
  }

  Emitter& e_;
  KernelBuilder& b_;
  const statement::Fold& fold_;
  const Layout &from_, &to_;
  DType dtype_;
  Expr result_;  // Counts a thread's totals.
  Value total_;  // The one that it is at.
};

}  // namespace

void emit(Emitter& e, const statement::Fold& fold) { FoldEmitter(e, fold).emit(); }

}  // namespace warpweld::tile
