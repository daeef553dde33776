#include "schedule/emit/scan_kernel.h"

#include "base/integers.h"
#include "schedule/emit/evaluator.h"
#include "schedule/emit/states.h"
#include "schedule/emit/team_layout.h"

namespace warpweld {
namespace {

constexpr DeviceName scan_row{"scan.cuh", "scan_row"};
constexpr DeviceName scan_columns{"scan.cuh", "scan_columns"};
constexpr DeviceName letter{"scan.cuh", "Letter"};
constexpr DeviceName read_letters{"scan.cuh", "read_letters"};

class ScanKernel {
 public:
  ScanKernel(const Segment& segment, const ScanPlan& plan, const Target& target, std::vector<Buffer>& buffers)
      : plan_(plan),
        scans_(segment.find<term::Combine>()),
        state_bytes_(state_bytes(segment, scans_)),
        emitter_(segment, target, buffers, plan.team.threads(), plan.team.width),
        b_(emitter_.b),
        layout_(emitter_, plan.geometry, plan.team),
        evaluator_(emitter_),
        type_(state_type(emitter_, scans_)),
        carries_(layout_.is_rows() ? 1 : emitter_.width),
        tiles_(ceil_div(layout_.along().slots(), std::int64_t{layout_.members()} * plan.steps)),
        blocks_(layout_.tiles() * plan.team.blocks),
        block_(b_.block_index(blocks_)),
        rank_(b_.define("rank", block_ % plan.team.blocks)),
        team_(b_.define("team", block_ / plan.team.blocks)),
        home_(layout_.home(team_)),
        carry_(b_.array("carry", type_, {carries_})) {}

  BufferId make_room_for_totals() {
    const std::int64_t words = divide_up(std::int64_t{totals_per_block()} * state_bytes_, 8);
    return emitter_.workspace(Buffer::Kind::Allocated, DType::Int64, blocks_ * words);
  }

  KernelSource emit_totals(std::string_view scheduler, BufferId totals) && {
    walk_chunk({});
    b_.when(at_most(layout_.member(), 0), [&] {
      const Value all = pointer_to("totals", type_, totals, true);
      for_each_carry([&](const Expr& lane) {
        b_.assign(all[b_.integer(total_position(block_, lane))], carry_[b_.integer(lane)]);
      });
    });
    return std::move(emitter_).finish(concat(scheduler, "_totals"), {.blocks = {blocks_, 1, 1}});
  }

  KernelSource emit_chunks(std::string_view scheduler, std::optional<BufferId> totals) && {
    if (totals) carry_in(pointer_to("totals", type_, *totals, false));
    walk_chunk(emitter_.segment.stores);
    return std::move(emitter_).finish(scheduler, {.blocks = {blocks_, 1, 1}});
  }

  KernelSource emit_turns(std::string_view scheduler) && {
    const std::vector<Store>& stores = emitter_.segment.stores;
    const int blocks = plan_.team.blocks;
    emitter_.spares_l2 = true;
    hoist(stores);
    const BufferId mail =
        emitter_.workspace(Buffer::Kind::Zeroed, DType::Int64, layout_.tiles() * tiles_ * (state_bytes_ / 4));
    const Value letters =
        infix(pointer_to("letters", b_.use(letter, type_), mail, true), "+", b_.integer(team_ * tiles_));

    const auto announce = [&](const Expr& tile) {
      const Value total = b_.array("total", type_, {1});
      work_on(tile, {}, [&](const Value& items) { scan(items, total, 0); });
      b_.when(at_most(b_.thread_index(), 0),
              [&] { b_.evaluate(letters[b_.integer(tile)].member("write")({total[word("0")]})); });
    };
    const auto finish = [&](const Expr& tile) {
      work_on(tile, stores, [&](const Value& items) {
        b_.comment("Add the totals of the tiles since this block's last.");
        const Value earlier = b_.array("earlier", type_, {1, 1});
        b_.assign(earlier[word("0")][word("0")],
                  b_.function(read_letters, b_.threads(), blocks - 1)({letters, b_.integer(tile)}));
        scan(earlier, carry_, 1);
        scan(items, carry_, 2);
      });
    };
    b_.loop("next", rank_, tiles_ + blocks, blocks, [&](const Expr& next) {
      b_.when(less(next, tiles_), [&] { announce(next); });
      b_.when(
          at_most(blocks, next), [&] { finish(b_.define("tile", max(next - blocks, 0))); },
          [&] { b_.synchronize(); });
    });
    return std::move(emitter_).finish(scheduler, {.blocks = {blocks_, 1, 1}, .cooperative = true},
                                      plan_.resident_blocks);
  }

 private:
  int totals_per_block() const { return layout_.is_rows() ? 1 : plan_.team.across * emitter_.width; }
  Expr total_position(const Expr& block, const Expr& lane) const {
    return block * totals_per_block() +
           (layout_.is_rows() ? 0 : b_.thread_index() % plan_.team.across * emitter_.width + lane);
  }
  Value pointer_to(std::string_view hint, const Type& type, BufferId workspace, bool written) {
    return b_.constant(hint, "auto",
                       word(concat("reinterpret_cast<", type, "*>"))(
                           {emitter_.workspace_pointer("workspace", workspace, written)}));
  }
  void for_each_carry(const std::function<void(const Expr&)>& body) {
    const Expr lane = layout_.is_rows() ? 0 : emitter_.lane;
    b_.unroll(lane, [&] { body(lane); });
  }
  void hoist(const std::vector<Store>& stores) {
    evaluator_.hoist(Sweep{scans_, stores}.roots(emitter_.segment), home_, plan_.geometry.walked);
  }

  // Two scans with no barrier between them must use different areas of shared memory.
  void scan(const Value& items, const Value& carry, const Expr& area) {
    const Team& team = plan_.team;
    const int states = layout_.is_rows() ? warp_size : team.threads() * team.width;
    const bool shares = layout_.is_rows() ? team.across > warp_size : team.down > 1;
    const std::int64_t areas = plan_.sharing == Sharing::Turns ? 3 : 2;
    if (!scratch_) scratch_ = b_.shared("scratch", type_, shares ? areas * states * state_bytes_ : 0);
    const Value function = layout_.is_rows() ? b_.function(scan_row, team.across)
                                             : b_.function(scan_columns, team.across, team.down);
    b_.evaluate(function({items, carry, infix(*scratch_, "+", b_.integer(area * states))}));
  }

  void carry_in(const Value& totals) {
    b_.comment("Start from the total of the chunks before.");
    const Value earlier = b_.array("earlier", type_, {1, carries_});
    b_.when(less(layout_.member(), layout_.members()), [&] {
      b_.loop("other", layout_.member(), rank_, layout_.members(), [&](const Expr& other) {
        for_each_carry([&](const Expr& lane) {
          const Value total = totals[b_.integer(total_position(block_ - rank_ + other, lane))];
          b_.evaluate(earlier[word("0")][b_.integer(lane)].member("merge")({total}));
        });
      });
    });
    scan(earlier, carry_, 1);
  }

  void walk_chunk(const std::vector<Store>& stores) {
    hoist(stores);
    const Expr turns = ceil_div(tiles_, plan_.team.blocks);
    b_.loop("turn", 0, turns, 1, [&](const Expr& turn) {
      work_on(b_.define("tile", rank_ * turns + turn), stores,
              [&](const Value& items) { scan(items, carry_, turn % 2); });
    });
  }

  // Without stores, the tile will be read again.
  void work_on(const Expr& tile, const std::vector<Store>& stores,
               const std::function<void(const Value&)>& scan_items) {
    const Segment& segment = emitter_.segment;
    const int members = layout_.members();
    const Expr step = b_.counter("step", plan_.steps);
    const Expr own =
        layout_.is_rows() ? step * members + layout_.member() : layout_.member() * plan_.steps + step;
    const Place place = layout_.place(home_, tile * members * plan_.steps + own);
    Evaluator inner = evaluator_;
    inner.fetch(inner.fetchable(Sweep{scans_, stores}.roots(segment), place), place, step, stores.empty());

    const Value items = b_.array("items", type_, {plan_.steps, emitter_.width});
    const auto item = [&](std::size_t k) {
      return state_part(items[b_.integer(step)][b_.integer(emitter_.lane)], k, scans_.size());
    };
    const auto make_items = [&](Evaluator& lane, const Place& inside) {
      const auto assign = [&] {
        for (std::size_t k = 0; k < scans_.size(); ++k) {
          const term::Combine& combine = segment.combine(scans_[k]);
          std::vector<Value> fields;
          for (const TermId operand : segment[scans_[k]].operands) fields.push_back(lane[operand]);
          if (combine.reducer == Reducer::Custom) fields = {word("1"), braces(fields)};
          if (traits(combine.reducer).has_position)
            fields.push_back(b_.integer(lane.at(inside, combine.position)));
          b_.assign(item(k), braces(fields));
        }
      };
      inside.mask ? b_.when(lane.lane_is_live(inside, 1), assign) : assign();
    };
    b_.unroll(step, [&] { inner.run(place, {{}, Sweep{scans_}.roots(segment), make_items}); });
    scan_items(items);
    for (std::size_t k = 0; k < scans_.size(); ++k) inner.bind(scans_[k], item(k));
    if (!stores.empty()) b_.unroll(step, [&] { inner.run(place, {stores}); });
  }

  const ScanPlan& plan_;
  std::vector<TermId> scans_;
  int state_bytes_;
  Emitter emitter_;
  KernelBuilder& b_;
  TeamLayout layout_;
  Evaluator evaluator_;
  Type type_;
  int carries_;
  Expr tiles_;  // Along one walk.
  Expr blocks_, block_, rank_, team_;
  Place home_;
  Value carry_;
  std::optional<Value> scratch_;
};

}  // namespace

std::vector<KernelSource> lower_scan_plan(std::string_view scheduler, const Segment& segment,
                                          const ScanPlan& plan, const Target& target,
                                          std::vector<Buffer>& buffers) {
  const auto kernel = [&] { return ScanKernel(segment, plan, target, buffers); };
  if (plan.sharing == Sharing::Turns) return {kernel().emit_turns(scheduler)};
  if (plan.team.blocks == 1) return {kernel().emit_chunks(scheduler, {})};
  ScanKernel first = kernel();
  const BufferId totals = first.make_room_for_totals();
  return {std::move(first).emit_totals(scheduler, totals), kernel().emit_chunks(scheduler, totals)};
}

}  // namespace warpweld
