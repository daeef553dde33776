// The parts of a block that have roles of their own.
#include "base/text.h"
#include "tile/emit/emitter.h"

namespace warpweld::tile {
namespace {

constexpr DeviceName synchronize_crew{"tile/rings.cuh", "synchronize_crew"};

constexpr int hardware_barriers = 16;  // __syncthreads takes the first.

}  // namespace

void Emitter::synchronize() {
  if (crew == draft.function.whole_block()) return b.synchronize();
  const int id = named_barriers.try_emplace(crew, std::ssize(named_barriers) + 1).first->second;
  if (id == hardware_barriers) {
    fail(draft.function.location, concat("at most ", hardware_barriers - 1,
                                         " different sets of warpgroups can have barriers of their own."));
  }
  b.evaluate(b.function(synchronize_crew, id, crew.count)({}));
}

void emit(Emitter& e, const statement::Specialised& specialised) {
  const Crew outer = e.crew, crew = specialised.crew;
  const Expr thread = e.thread;
  const std::optional<Expr> warp = e.warp;
  const int skipped = crew.first - outer.first;
  const auto number_among = [&](std::string_view name, const Expr& number, int count) {
    return e.b.as_index(e.b.constant(name, e.b.index_type(), e.b.integer(number)), 0, count - 1);
  };
  // ptxas keeps wgmmas asynchronous only under a condition that it knows to be the same in all lanes.
  const Expr is_member = warp ? within(*warp, skipped / warp_size, (skipped + crew.count) / warp_size)
                              : within(thread, skipped, skipped + crew.count);
  e.b.when(is_member, [&] {
    e.crew = crew;
    e.thread = number_among("member", thread - skipped, crew.count);
    if (warp) e.warp = number_among("member_warp", *warp - skipped / warp_size, crew.count / warp_size);
    emit_block(e, specialised.body);
  });
  e.crew = outer;
  e.thread = thread;
  e.warp = warp;
}

}  // namespace warpweld::tile
