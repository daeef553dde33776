#include "fusion/attention_tasks.h"

#include <algorithm>
#include <array>
#include <utility>

#include "schedule/access.h"

namespace warpweld {
namespace {

using attention::batch_axis;
using attention::head_axis;
using attention::Pass;
using attention::query_axis;
using attention::Result;
using op::Attention;

constexpr int last_axis = 3;
constexpr int least_summarised_heads = 4, least_summarised_length = 256;

int row_unit(DType dtype) { return is_float(dtype) ? vector_bytes / size_of(dtype) : 1; }

std::vector<Expr> padded_strides(Shape shape, DType dtype) {
  shape.back() = ceil_div(shape.back(), row_unit(dtype)) * row_unit(dtype);
  return contiguous_strides(shape);
}

// Copies a term and all that it needs. The store that this leaves in the builder is a dummy.
TermId append(SegmentBuilder& builder, Segment source, TermId value, const std::vector<Expr>& point) {
  source.stores = {{BufferId{}, source[value].dtype, 0, value, {}}};
  builder.append(source, point);
  return builder.segment().stores.back().value;
}

// With one query for each head, the heads that share their keys become the queries of one head.
class Queries {
 public:
  Queries(const Attention& op, const Shape& q, const Shape& k) : group_(q[head_axis] / k[head_axis]) {
    folds_ = op.pass == Attention::Pass::Forward && q[query_axis] == 1 && group_ != 1 &&
             op.dropped_of_65536 == 0 && op.block_queries == 0;
    extents_ = {q[batch_axis], folds_ ? k[head_axis] : q[head_axis], folds_ ? group_ : q[query_axis]};
  }

  Expr group() const { return folds_ ? 1 : group_; }
  Shape extents(const Expr& last) const { return {extents_[0], extents_[1], extents_[2], last}; }

  std::vector<Expr> point(const Expr& last) const {
    const std::vector<Expr> at = coordinates(extents(last));
    return folds_ ? std::vector<Expr>{at[0], at[1] * group_ + at[2], 0, at[3]} : at;
  }

  Placement folded(Placement result) const {
    if (!folds_) return result;
    result.shape = extents(result.shape.back());
    result.strides[query_axis] = result.strides[head_axis];
    result.strides[head_axis] *= group_;
    return result;
  }

 private:
  Expr group_;
  bool folds_;
  Shape extents_;
};

bool is_inlined(Attention::Operand which) {
  return which == Attention::Score || which == Attention::Visible || which == Attention::Slope;
}

}  // namespace

// A buffer that no kernel sees.
BufferId AttentionTasks::products() {
  if (!products_) products_ = allocate(Buffer::Kind::Allocated, DType::Float32, {}, {}).buffer;
  return *products_;
}

void AttentionTasks::place_products(NodeId id) {
  const Node& node = graph_[id];
  memory_.placements[index_of(id)] = {products(), node.dtype, node.shape,
                                      std::vector<Expr>(node.shape.size()), 0};
}

void AttentionTasks::add(NodeId id, const std::vector<NodeId>& results) {
  const Node& node = graph_[id];
  Used used;
  for (const NodeId result : results) used.at(graph_[result].as<op::Result>()->position) = result;
  if (node.as<Attention>()->pass == Attention::Pass::Forward)
    add_forward(gather(node), node, used);
  else
    add_backward(gather(node), node, used);
}

// All but the results. The backward pass comes out as its kernel for keys.
AttentionPass AttentionTasks::gather(const Node& node) {
  const auto& op = std::get<Attention>(node.op);
  const Shape &q = graph_[node.operands[Attention::Query]].shape,
              &k = graph_[node.operands[Attention::Key]].shape;
  const Queries queries(op, q, k);

  SegmentBuilder builder(queries.extents(k[query_axis]));
  Inliner inliner(graph_, memory_, builder);
  const auto inlined = [&](Attention::Operand which) {
    return inliner.value(node.operands[which], queries.point(k[query_axis]));
  };
  attention::ScoreTerms terms = {{},
                                 builder.add(term::Load{products(), 0}, DType::Float32),
                                 inlined(Attention::Score),
                                 inlined(Attention::Visible),
                                 {}};
  const Pass first = op.pass == Attention::Pass::Forward ? Pass::Forward : Pass::KeyGradient;
  if (first != Pass::Forward) terms.slope = inlined(Attention::Slope);
  terms.segment = std::move(builder).finish();

  AttentionPass pass = {
      {first, op, attention::analyse_scores(terms, op, node.dtype, facts_), queries.group()},
      inliner.origins()};
  pass.origins.insert(node.origin);
  attention::Work& work = pass.work;
  work.operands[Attention::Query] =
      in_memory(operand(node, Attention::Query, queries.extents(q.back()), queries.point(q.back())));
  for (int position = Attention::Key; position < Attention::operand_count; ++position) {
    const auto which = static_cast<Attention::Operand>(position);
    const Node& given = graph_[node.operands[which]];
    if (is_inlined(which) || given.dtype == DType::Bool) continue;
    work.operands[which] = in_memory(operand(node, which, given.shape, coordinates(given.shape)));
  }
  if (work.scores.bias)
    work.bias =
        in_memory({work.scores.segment, *work.scores.bias, node.dtype, Axes::first(last_axis), pass.origins});
  work.summary = summarise(work, pass.origins);
  return pass;
}

void AttentionTasks::add_forward(AttentionPass pass, const Node& node, const Used& used) {
  attention::Work& work = pass.work;
  Shape shape = graph_[node.operands[Attention::Query]].shape;
  const Queries queries(work.op, shape, graph_[node.operands[Attention::Key]].shape);
  shape.back() = work.value_size();
  work.results[Result::Out] =
      queries.folded(settle(used[0], place_heads(used[0], shape, work.operands.at(Attention::Query))));
  if (used[1]) work.results[Result::LogSumExp] = queries.folded(settle(used[1], place_log_sum_exp(*used[1])));
  add_task(std::move(pass));
}

void AttentionTasks::add_backward(AttentionPass pass, const Node& node, const Used& used) {
  attention::Work& work = pass.work;
  const auto gradient = [&](Attention::Operand of) {
    return settle(used[of], place_heads(used[of], graph_[node.operands[of]].shape, work.operands.at(of)));
  };
  const Shape& scores = work.scores.segment.extents;
  const Shape statistics = {scores[batch_axis], scores[head_axis], work.statistic_count(),
                            scores[query_axis]};
  work.statistics = allocate(Buffer::Kind::Allocated, DType::Float32, statistics,
                             padded_strides(statistics, DType::Float32));

  const bool needs_keys = used[Attention::Key] || used[Attention::Value];
  const std::optional<NodeId> of_scores = used.back();
  if (used[Attention::Query] && needs_keys && !of_scores && attention::prefers_one_kernel(work, target_)) {
    Placement like = work.operands.at(Attention::Query);
    like.dtype = DType::Float32;
    work.results[Result::QuerySums] =
        settle(used[Attention::Query], place_heads({}, graph_[node.operands[Attention::Query]].shape, like));
  } else if (used[Attention::Query] || of_scores) {
    AttentionPass for_queries = pass;
    for_queries.work.pass = Pass::QueryGradient;
    for_queries.work.results[Result::OfQueries] = gradient(Attention::Query);
    if (of_scores) {
      const bool skips_tiles = work.scores.earliest || work.scores.latest || work.op.block_queries != 0;
      const Buffer::Kind kind = skips_tiles ? Buffer::Kind::Zeroed : Buffer::Kind::Allocated;
      for_queries.work.results[Result::OfScores] =
          settle(of_scores, allocate(kind, node.dtype, scores, padded_strides(scores, node.dtype)));
    }
    add_task(std::move(for_queries));
    for (const auto which : {Attention::Out, Attention::LogSumExp, Attention::LogSumExpGradient})
      work.operands.erase(which);
  }
  if (!needs_keys) return;
  work.results[Result::OfKeys] = gradient(Attention::Key);
  work.results[Result::OfValues] = gradient(Attention::Value);
  add_task(std::move(pass));
}

void AttentionTasks::add_task(AttentionPass pass) {
  const attention::Work& work = pass.work;
  Task task;
  for (const auto& [which, result] : work.results) task.writes.insert(result.buffer);
  if (work.statistics) (work.finds_statistics() ? task.writes : task.reads).insert(work.statistics->buffer);
  for (const auto& [which, placement] : work.operands) task.reads.insert(placement.buffer);
  for (const std::optional<Placement>& table : {work.bias, work.summary}) {
    if (table) task.reads.insert(table->buffer);
  }
  for (const TermId term : work.scores.inlined()) {
    if (const auto* load = work.scores.segment[term].as<term::Load>()) task.reads.insert(load->buffer);
  }
  task.work = std::move(pass);
  tasks_.push_back(std::move(task));
}

AttentionTasks::Wanted AttentionTasks::operand(const Node& node, Attention::Operand which,
                                               const Shape& extents, const std::vector<Expr>& point) const {
  SegmentBuilder builder(extents);
  Inliner inliner(graph_, memory_, builder);
  const TermId value = inliner.value(node.operands[which], point);
  const bool is_read_alone = which == Attention::LogSumExp || which == Attention::LogSumExpGradient;
  return {
      std::move(builder).finish(), value,        graph_[node.operands[which]].dtype, Axes::first(query_axis),
      inliner.origins(),           is_read_alone};
}

Placement AttentionTasks::in_memory(const Wanted& wanted) {
  Shape shape = wanted.segment.extents;
  for (const int axis : (wanted.may_broadcast - wanted.segment[wanted.value].axes).list()) shape[axis] = 1;
  const std::optional<Placement> found = in_place(wanted, shape);
  return found ? *found : copy_of(wanted, shape);
}

std::optional<Placement> AttentionTasks::in_place(const Wanted& wanted, const Shape& shape) {
  const Term& term = wanted.segment[wanted.value];
  const auto* load = term.as<term::Load>();
  if (load == nullptr || load->condition != 1 || term.dtype != wanted.dtype) return {};
  Placement placement = {
      load->buffer, wanted.dtype, shape, {}, load->offset - memory_.buffers[index_of(load->buffer)].phase};
  for (int axis = 0; axis <= last_axis; ++axis) {
    const std::optional<Expr> stride = stride_of(load->offset, Role::Axis, axis);
    if (!stride || !on_host(*stride)) return {};
    placement.strides.push_back(*stride);
  }
  placement.offset = placement.offset - offset_of(coordinates(shape), placement.strides);
  const bool has_rows = shape.back() == 1 || placement.strides.back() == 1;
  return on_host(placement.offset) && (wanted.is_read_alone ? has_rows : has_aligned_rows(placement))
             ? std::optional(placement)
             : std::nullopt;
}

Placement AttentionTasks::copy_of(const Wanted& wanted, const Shape& shape) {
  SegmentBuilder builder(shape);
  const TermId value = append(builder, wanted.segment, wanted.value, coordinates(shape));
  return store(std::move(builder).finish(), value, wanted.dtype, shape, wanted.origins);
}

// A mask that reads tensors is costly to ask for every score. If heads share it, it is asked once beforehand.
std::optional<Placement> AttentionTasks::summarise(const attention::Work& work,
                                                   const std::set<int>& origins) {
  const attention::ScoreRules& scores = work.scores;
  if (!scores.visible || work.op.block_queries != 0) return {};
  const Axes axes = scores.segment[*scores.visible].axes;
  const auto is_load = [&](TermId id) { return scores.segment[id].as<term::Load>() != nullptr; };
  if (axes.contains(head_axis) ||
      std::ranges::none_of(needed_for(scores.segment, {*scores.visible}, {}), is_load) ||
      !facts_.holds(at_most(least_summarised_heads, work.extent(head_axis)) *
                    at_most(least_summarised_length, min(work.rows(), work.columns()))))
    return {};

  constexpr int side = attention::summary_square;
  const Expr &queries = work.extent(query_axis), &keys = work.extent(attention::key_axis);
  const Shape shape = {axes.contains(batch_axis) ? work.extent(batch_axis) : 1, 1, ceil_div(queries, side),
                       ceil_div(keys, side)};
  SegmentBuilder builder({shape[0], shape[1], shape[2], shape[3], side, side});
  const std::vector<Expr> at = coordinates(builder.segment().extents);
  const TermId visible =
      append(builder, scores.segment, *scores.visible,
             {at[0], 0, min(at[2] * side + at[4], queries - 1), min(at[3] * side + at[5], keys - 1)});
  const term::Combine all = {Reducer::Min, false, builder.segment().all(),
                             builder.segment().all() - Axes::first(shape.size())};
  const TermId value = builder.add(term::Result{0}, DType::Bool, {builder.add(all, DType::Bool, {visible})});
  return store(std::move(builder).finish(), value, DType::Bool, shape, origins);
}

// Runs a loop that stores a term, whose axes are the loop's first, unless an earlier one has done the same.
Placement AttentionTasks::store(Segment loop, TermId value, DType dtype, const Shape& shape,
                                const std::set<int>& origins) {
  Contents contents = {loop.extents, dtype, {}};
  for (const Term& term : loop.terms) std::get<2>(contents).emplace_back(term.op, term.dtype, term.operands);
  if (const auto known = copies_.find(contents); known != copies_.end()) return known->second;

  const Placement target = allocate(Buffer::Kind::Allocated, dtype, shape, padded_strides(shape, dtype));
  loop.stores = {{target.buffer, dtype, offset_of(coordinates(shape), target.strides), value,
                  Axes::first(shape.size())}};
  add_loop_(loop, origins);
  return copies_.emplace(std::move(contents), target).first->second;
}

bool AttentionTasks::has_aligned_rows(const Placement& placement) {
  const int unit = row_unit(placement.dtype);
  Expr fine = equal((placement.offset + memory_.buffers[index_of(placement.buffer)].phase) % unit, 0);
  for (int axis = 0; axis <= last_axis; ++axis) {
    const Expr& stride = placement.strides[axis];
    if (placement.shape[axis] != 1)
      fine *= axis == last_axis ? equal(stride, 1) : less(0, stride) * equal(stride % unit, 0);
  }
  return facts_.holds(fine);
}

Placement AttentionTasks::allocate(Buffer::Kind kind, DType dtype, const Shape& shape,
                                   const std::vector<Expr>& strides) {
  Expr span = shape.empty() ? 1 : ceil_div(shape.back(), row_unit(dtype)) * row_unit(dtype);
  for (std::size_t axis = 0; axis + 1 < shape.size(); ++axis) span += (shape[axis] - 1) * strides[axis];
  memory_.buffers.push_back({kind, dtype, span});
  return {static_cast<BufferId>(memory_.buffers.size() - 1), dtype, shape, strides, 0};
}

// In its home if the kernel can write there, and else with its axes in the order of an operand's.
Placement AttentionTasks::place_heads(std::optional<NodeId> result, const Shape& shape,
                                      const Placement& like) {
  const std::optional<NodeId> home = result ? residences_[index_of(*result)].home : std::nullopt;
  if (home && has_aligned_rows({products(), like.dtype, shape, strides_of(graph_[*home]), 0}))
    return *(memory_.placements[index_of(*home)] =
                 allocate(Buffer::Kind::Allocated, like.dtype, shape, strides_of(graph_[*home])));

  std::array<int, 4> inner_first = {last_axis, query_axis, head_axis, batch_axis};
  if (like.shape[head_axis] != 1 &&
      facts_.hint(like.strides[head_axis]) < facts_.hint(like.strides[query_axis]))
    std::swap(inner_first[1], inner_first[2]);
  std::vector<Expr> strides(shape.size());
  Expr stride = 1;
  for (const int axis : inner_first) strides[axis] = std::exchange(stride, stride * shape[axis]);
  return allocate(Buffer::Kind::Allocated, like.dtype, shape, strides);
}

// Tells the result's users, if it has any, where it is.
Placement AttentionTasks::settle(std::optional<NodeId> result, const Placement& placement) {
  if (!result) return placement;
  memory_.placements[index_of(*result)] = placement;
  return placement;
}

Placement AttentionTasks::place_log_sum_exp(NodeId result) {
  const Shape& shape = graph_[result].shape;
  memory_.buffers.push_back({Buffer::Kind::Allocated, DType::Float32, product(shape)});
  Placement placement = {static_cast<BufferId>(memory_.buffers.size() - 1), DType::Float32, shape,
                         contiguous_strides(shape), 0};
  const std::optional<NodeId> home = residences_[index_of(result)].home;
  if (home && strides_of(graph_[*home]) == placement.strides) memory_.placements[index_of(*home)] = placement;
  return placement;
}

}  // namespace warpweld
