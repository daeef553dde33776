#include "schedule/emit/accumulator.h"

#include "schedule/emit/pairs.h"
#include "schedule/emit/states.h"

namespace warpweld {
namespace {

constexpr DeviceName combine_lanes{"combine.cuh", "combine_lanes"};
constexpr DeviceName combine_block{"combine.cuh", "combine_block"};
constexpr DeviceName combine_row{"combine.cuh", "combine_row"};
constexpr DeviceName combine_columns_function{"combine.cuh", "combine_columns"};
constexpr DeviceName no_post{"combine.cuh", "NoPost"};

// A column takes in this many values at once: more share the reducer's overhead, fewer need fewer registers.
constexpr int column_chunk = 4;

}  // namespace

Accumulator::Accumulator(Emitter& emitter, const TeamLayout& layout, const Sweep& sweep)
    : emitter_(emitter), b_(emitter.b), layout_(layout), sweep_(sweep) {
  if (sweep.reductions.empty()) return;
  type_ = state_type(emitter, sweep.reductions);
  bytes_ = state_bytes(emitter.segment, sweep.reductions);
  state_ = layout.is_rows() ? b_.variable("state", type_) : b_.array("states", type_, {emitter.width});
}

int Accumulator::group() const {
  const Axes innermost = emitter_.segment.combine(sweep_.reductions.front()).along - layout_.along().axes();
  return static_cast<int>(emitter_.segment.points(innermost).constant_part());
}

int Accumulator::results_per_block() const {
  return layout_.is_rows() ? 1 : layout_.team().across * emitter_.width / group();
}

std::vector<Accumulator::Operands> Accumulator::declare_operands(const std::vector<int>& extents) {
  std::vector<Operands> operands;
  for (const TermId id : sweep_.reductions) {
    operands.push_back({b_.array("operands", type_of(emitter_.segment[id].dtype), extents, braces())});
    if (traits(emitter_.segment.combine(id).reducer).has_position) {
      operands.back().positions = b_.array("positions", b_.index_type(), extents, braces());
    }
  }
  return operands;
}

Evaluator::Work Accumulator::gather(const std::vector<Operands>& operands,
                                    const std::function<Value(const Value&)>& element,
                                    const Evaluator::Work& also) {
  Evaluator::Work work{sweep_.stores, Sweep{sweep_.reductions}.roots(emitter_.segment)};
  work.roots.insert(work.roots.end(), also.roots.begin(), also.roots.end());
  work.uses_pairs = rounds_often(emitter_.segment);
  work.visit = [=, this](Evaluator& lane, const Place& place) {
    for (std::size_t k = 0; k < operands.size(); ++k) {
      const TermId id = sweep_.reductions[k];
      b_.assign(element(operands[k].values), lane[emitter_.segment[id].operands.front()]);
      if (operands[k].positions)
        b_.assign(element(*operands[k].positions),
                  b_.integer(lane.at(place, emitter_.segment.combine(id).position)));
    }
    if (also.visit) also.visit(lane, place);
  };
  return work;
}

void Accumulator::add(const Value& state, const std::vector<Operands>& operands,
                      const std::function<Value(const Value&)>& chunk, const Value& mask) {
  for (std::size_t k = 0; k < operands.size(); ++k) {
    std::vector<Value> arguments = {chunk(operands[k].values), mask};
    if (operands[k].positions) arguments.push_back(chunk(*operands[k].positions));
    b_.evaluate(state_part(state, k, operands.size()).member("add")(arguments));
  }
}

void Accumulator::run(const Evaluator& evaluator, const Place& place, const Expr& step,
                      const Evaluator::Work& also) {
  layout_.is_rows() || !state_ ? run_rows(evaluator, place, step, also)
                               : run_columns(evaluator, place, step, also);
}

void Accumulator::run_rows(const Evaluator& evaluator, const Place& place, const Expr& step,
                           const Evaluator::Work& also) {
  b_.unroll(step, [&] {
    const std::vector<Operands> operands = declare_operands({emitter_.width});
    Evaluator::Work work =
        gather(operands, [&](const Value& array) { return array[b_.integer(place.lane)]; }, also);
    if (state_)
      work.after = [&](Evaluator& inner, const Place& inside) {
        add(*state_, operands, std::identity(), inner.mask_of(inside));
      };
    evaluator.run(place, work);
  });
}

void Accumulator::run_columns(const Evaluator& evaluator, const Place& place, const Expr& step,
                              const Evaluator::Work& also) {
  const int steps = count_of(step), chunk = std::min(steps, column_chunk);
  const std::vector<Operands> operands = declare_operands({emitter_.width, chunk});
  const Value gathered = b_.variable("gathered", "u32", word("0"));
  const Value lane = b_.integer(emitter_.lane), position = b_.integer(step % chunk);
  b_.unroll(step, [&] {
    Evaluator::Work work = gather(operands, [&](const Value& array) { return array[lane][position]; }, also);
    work.after = [&](Evaluator&, const Place&) {
      b_.assign(gathered, infix(gathered, "|", infix(word("1u"), "<<", position)));
    };
    evaluator.run(place, work);
    b_.when(max(at_most(chunk - 1, step % chunk), at_most(steps - 1, step)), [&] {
      b_.unroll(emitter_.lane, [&] {
        add((*state_)[lane], operands, [&](const Value& array) { return array[lane]; }, gathered);
      });
      b_.assign(gathered, word("0"));
    });
  });
}

// Each returns the call, if there is anything to merge.
std::optional<Value> Accumulator::combine_rows(const std::optional<Value>& post, const Expr& round) {
  // A group's rows fill the block, and each has its part in its first thread.
  const int sharers = sweep_.is_local ? layout_.team().threads() : layout_.team().across;
  if (sharers == 1) return {};
  if (sharers <= warp_size && !post) return b_.function(combine_lanes, sharers)({*state_});
  const int warps = layout_.team().threads() / warp_size;
  const Value scratch = b_.shared("scratch", type_, std::int64_t{2} * warps * bytes_);
  if (post) return b_.function(combine_row, sharers)({*state_, scratch, *post});
  const int lines = layout_.team().threads() / sharers;
  return (lines > 1 ? b_.function(combine_block, sharers, lines) : b_.function(combine_block, sharers))(
      {*state_, round == 0 ? scratch : infix(scratch, "+", b_.integer(round % 2 * warps))});
}

std::optional<Value> Accumulator::combine_columns(const std::optional<Value>& post) {
  const Team& team = layout_.team();
  if (team.down == 1 && group() == 1 && !post) return {};
  const Value scratch = emitter_.scratch(std::int64_t{team.threads() + 1} * team.width * bytes_);
  const Value totals = b_.shared("totals", type_, std::int64_t{results_per_block()} * bytes_);
  return b_.function(combine_columns_function, team.threads(), team.across, team.down, group())(
      {*state_, b_.integer(layout_.position()), scratch, totals, post ? *post : b_.function(no_post)({})});
}

void Accumulator::combine(Evaluator& evaluator, const Place& home, const std::optional<Value>& post,
                          const Expr& round) {
  if (!state_) return;
  if (const std::optional<Value> call =
          layout_.is_rows() ? combine_rows(post, round) : combine_columns(post)) {
    post ? b_.when(prefix("!", *call), [&] { b_.exit(); }) : b_.evaluate(*call);
  }
  for (std::size_t k = 0; k < sweep_.reductions.size(); ++k) {
    const TermId id = sweep_.reductions[k];
    const Expr lane = emitter_.segment[id].axes.meets(home.lane_axes()) ? home.lane : 0;
    evaluator.bind(id, state_part(layout_.is_rows() ? *state_ : (*state_)[b_.integer(lane)], k,
                                  sweep_.reductions.size()));
  }
}

}  // namespace warpweld
