#include "fusion/tasks.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "fusion/attention_tasks.h"
#include "fusion/inliner.h"
#include "fusion/products.h"
#include "fusion/residence.h"
#include "schedule/access.h"
#include "schedule/matmul/operands.h"

namespace warpweld {
namespace {

bool is_empty(const Shape& shape) { return product(shape) == 0; }

Expr span_of(const Shape& shape, const std::vector<Expr>& strides) {
  Expr span = 1;
  for (std::size_t i = 0; i < shape.size(); ++i) span += (shape[i] - 1) * strides[i];
  return span * less(0, product(shape));
}

// Strides for a value that lies along these axes of a loop, in the order of the loop's largest load that has
// them all.
std::vector<Expr> strides_like_loads(const Shape& shape, const Segment& segment, const std::vector<int>& axes,
                                     const Facts& facts) {
  std::vector<std::size_t> inner_first(axes.size());
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  for (const Access& access : accesses_of(segment, facts)) {
    const auto step = [&](std::size_t i) { return std::abs(step_along(access.offset, axes[i], facts)); };
    if (std::ranges::any_of(inner_first,
                            [&](std::size_t i) { return segment.extents[axes[i]] != 1 && step(i) == 0; }))
      continue;
    std::ranges::stable_sort(inner_first, std::less(), step);
    break;
  }
  std::vector<Expr> strides(axes.size());
  Expr stride = 1;
  for (const std::size_t i : inner_first) strides[i] = std::exchange(stride, stride * shape[i]);
  return strides;
}

class TaskMaker {
 public:
  TaskMaker(const Graph& graph, const Target& target)
      : graph_(graph),
        target_(target),
        facts_(target.facts),
        residences_(choose_residences(graph, facts_)),
        results_(graph.nodes.size()),
        attention_(graph, residences_, memory_, target, tasks_,
                   [this](const Segment& segment, std::set<int> origins) {
                     add_loop(segment, std::move(origins));
                   }) {
    memory_.placements.resize(graph.nodes.size());
    for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
      const Node& node = graph.nodes[i];
      if (node.is<op::Result>()) results_[index_of(node.operands.front())].push_back(static_cast<NodeId>(i));
      if (is_matmul(node)) product_origins_.insert(node.origin);
    }
  }

  Tasks run() && {
    std::vector<NodeId> updates;
    for (std::size_t i = 0; i < graph_.nodes.size(); ++i) {
      if (graph_.nodes[i].is<op::Update>())
        updates.push_back(static_cast<NodeId>(i));
      else
        visit(static_cast<NodeId>(i));
    }
    std::vector<Placement> outputs;
    for (const NodeId output : graph_.outputs) outputs.push_back(*placement(output));
    write_back(updates);
    link_through_buffers();
    link_through_barriers();
    return {std::move(memory_.buffers), std::move(tasks_), std::move(outputs), std::move(overwritten_)};
  }

 private:
  std::optional<Placement>& placement(NodeId id) { return memory_.placements[index_of(id)]; }

  Placement allocate(const Node& node, Buffer::Kind kind, const std::vector<Expr>& strides) {
    memory_.buffers.push_back({kind, node.dtype, span_of(node.shape, strides)});
    return {static_cast<BufferId>(memory_.buffers.size() - 1), node.dtype, node.shape, strides, 0};
  }

  void visit(NodeId id) {
    const Node& node = graph_[id];
    if (const auto* input = node.as<op::Input>()) {
      placement(id) = allocate(node, Buffer::Kind::Input, input->strides);
      const Expr phase = symbol(phase_symbol(graph_, input->position), 0);
      overwritten_.insert(placement(id)->buffer);
      memory_.buffers.back().position = input->position;
      memory_.buffers.back().is_donated = input->is_donated;
      memory_.buffers.back().phase = facts_.holds(equal(phase, 0)) ? 0 : phase;
    } else if (const auto* window = node.as<op::Window>()) {
      const Placement& whole = *placement(node.operands.front());
      placement(id) = {whole.buffer, node.dtype, node.shape, window->strides, whole.offset + window->offset};
    } else if (const auto* returned = node.as<op::Returned>()) {
      placement(id) = allocate(node, Buffer::Kind::Returned, returned->strides);
      Task& call = tasks_[task_of_external_.at(node.operands.front())];
      std::get<ExternalStep>(call.work).results.push_back({returned->position, *placement(id)});
      call.writes.insert(placement(id)->buffer);
    } else if (const auto* external = node.as<op::External>()) {
      call(id, *external);
    } else if (node.is<op::Store>()) {
      if (placement(id)) return;  // It is its operand's home.
      placement(id) = allocate(node, Buffer::Kind::Allocated, strides_of(node));
      copy(node.operands.front(), *placement(id),
           product_origins_.contains(node.origin) ? node.operands.front() : id);
    } else if (const auto* onto_copy = node.as<op::Scatter>()) {
      const Placement target = allocate(node, Buffer::Kind::Allocated, strides_of(node));
      copy(node.operands.back(), target, id);
      scatter(id, onto_copy->place, onto_copy->reducer, *(placement(id) = target));
    } else if (const auto* overwrite = node.as<op::Overwrite>()) {
      const Placement target = *placement(node.operands.back());
      placement(id) = {target.buffer, node.dtype, node.shape, strides_of(node), 0};
      scatter(id, overwrite->place, overwrite->reducer, target);
      overwritten_.insert(target.buffer);
      forget_copies_of(target.buffer);
    } else if (const std::optional<Combining> combining = as_combining(node)) {
      combine(id, *combining);
    } else if (is_matmul(node)) {
      multiply(id);
    } else if (node.is<op::Fence>()) {
      tasks_.push_back({.work = op::Fence{}, .is_barrier = true});
    } else if (node.is<op::Products>()) {
      attention_.place_products(id);
    } else if (node.is<op::Attention>()) {
      attention_.add(id, results_[index_of(id)]);
    } else if (residences_[index_of(id)].is_stored && !placement(id)) {
      materialize(id);
    }
  }

  void call(NodeId id, const op::External& external) {
    Task task{ExternalStep{
        .call = external.call, .sizes = external.sizes, .keeps_nothing = external.keeps_nothing}};
    for (const NodeId operand : graph_[id].operands) {
      if (graph_[operand].is<op::External>()) {
        task.after.insert(task_of_external_.at(operand));
      } else {
        std::get<ExternalStep>(task.work).operands.push_back(*placement(operand));
        task.reads.insert(placement(operand)->buffer);
      }
    }
    task.is_barrier = external.is_barrier;
    for (const BufferId operand : task.is_barrier ? task.reads : std::set<BufferId>())
      forget_copies_of(operand);
    const int index = task_of_external_[id] = static_cast<int>(tasks_.size());
    if (external.has_effects) {
      if (last_with_effects_) task.after.insert(*last_with_effects_);
      last_with_effects_ = index;
    }
    tasks_.push_back(std::move(task));
  }

  // A place for a value: that of its home, or a new one with the strides that `strides` gives.
  Placement house(NodeId id, const std::function<std::vector<Expr>()>& strides) {
    const std::optional<NodeId> home = residences_[index_of(id)].home;
    const Placement place =
        allocate(graph_[id], Buffer::Kind::Allocated, home ? strides_of(graph_[*home]) : strides());
    if (home) placement(*home) = place;
    return place;
  }

  void add_store(SegmentBuilder& builder, const Placement& target, const std::vector<Expr>& point,
                 TermId value, Axes domain, const Expr& condition = 1) {
    builder.add(
        {target.buffer, target.dtype, memory_.offset_at(target, point), value, domain, {}, condition});
  }

  void add_loop(SegmentBuilder builder, const Inliner& inliner, NodeId root) {
    std::set<int> origins = inliner.origins();
    origins.insert(graph_[root].origin);
    add_loop(std::move(builder).finish(), std::move(origins));
  }

  void add_loop(const Segment& segment, std::set<int> origins) {
    if (is_empty(segment.extents) || segment.stores.empty()) return;
    Loop loop{normalize(segment, facts_), std::move(origins)};
    Task task;
    for (const Access& access : accesses_of(loop.segment, facts_))
      (access.is_store() ? task.writes : task.reads).insert(access.buffer);
    for (const BufferId operand : loop.segment.matmul_operands()) task.reads.insert(operand);
    task.work = std::move(loop);
    tasks_.push_back(std::move(task));
  }

  // Stores the part of a value that starts at `corner`.
  void copy(NodeId value, const Placement& target, NodeId root, const Shape& extents,
            const std::vector<Expr>& corner) {
    if (is_empty(extents)) return;
    SegmentBuilder builder(extents);
    Inliner inliner(graph_, memory_, builder);
    std::vector<Expr> point = coordinates(extents);
    for (std::size_t i = 0; i < corner.size(); ++i) point[i] += corner[i];
    add_store(builder, target, point, inliner.value(value, point), builder.segment().all());
    add_loop(std::move(builder), inliner, root);
  }
  void copy(NodeId value, const Placement& target, NodeId root) {
    copy(value, target, root, target.shape, {});
  }

  void materialize(NodeId id) {
    const Node& node = graph_[id];
    const std::optional<Pieces>& pieces = residences_[index_of(id)].pieces;
    const Placement target = house(id, [&] {
      if (is_empty(node.shape)) return contiguous_strides(node.shape);
      SegmentBuilder builder(node.shape);
      Inliner(graph_, memory_, builder).value(pieces ? node.operands.front() : id, coordinates(node.shape));
      return strides_like_loads(node.shape, builder.segment(), builder.segment().all().list(), facts_);
    });
    if (!pieces) copy(id, target, id);
    for (std::size_t k = 0; pieces && k < node.operands.size(); ++k) {
      const Shape extents = pieces->shape_of(k, node.shape);
      Shape corner(node.shape.size());
      corner[pieces->axis] = pieces->boundaries[k];
      copy(node.operands[k], target, id, extents, corner);
      if (product(extents) == 1) std::get<Loop>(tasks_.back().work).collects = true;
    }
    placement(id) = target;
  }

  void scatter(NodeId id, const op::View& place, std::optional<Reducer> reducer, const Placement& target) {
    const Node& node = graph_[id];
    const Shape& extents = graph_[node.operands.front()].shape;
    if (is_empty(extents)) return;
    SegmentBuilder builder(extents);
    Inliner inliner(graph_, memory_, builder);
    builder.add(inliner.scatter(node, place, reducer, target, coordinates(extents)));
    add_loop(std::move(builder), inliner, id);
    if (reducer) tasks_.back().reads.insert(target.buffer);
  }

  void combine(NodeId id, const Combining& combining) {
    const Node& node = graph_[id];
    const Shape& extents = graph_[node.operands.front()].shape;
    const std::vector<Expr> point = coordinates(extents);
    term::Combine op{combining.reducer, combining.keeps_axes, Axes::first(extents.size())};
    for (const int axis : combining.axes) {
      op.along |= Axes::only(axis);
      if (op.is_scan || traits(op.reducer).has_position)
        op.position = op.position * extents[axis] + point[axis];
    }
    if (const auto* scan = node.as<op::Scan>()) op.combiner = scan->combiner;
    const auto* sort = node.as<op::Sort>();
    if (sort != nullptr) op.count = node.shape[sort->axis], op.is_stable = sort->is_stable;
    const Expr has_result = op.count ? less(op.position, *op.count) : 1;

    SegmentBuilder builder(extents);
    Inliner inliner(graph_, memory_, builder);
    std::vector<TermId> operands;
    for (const NodeId operand : node.operands)
      operands.push_back(inliner.value(operand, point, is_empty(extents) ? 0 : 1));
    const TermId combined = builder.add(op, sort != nullptr ? node.dtype : computed_as(node.dtype), operands);
    const Axes domain = builder.segment()[combined].axes;
    std::vector<Expr> result_point;
    for (const int axis : domain.list()) result_point.push_back(point[axis]);
    for (const NodeId result : results_[index_of(id)]) {
      placement(result) = house(
          result, [&] { return strides_like_loads(node.shape, builder.segment(), domain.list(), facts_); });
      const TermId value = builder.add(*graph_[result].as<op::Result>(), graph_[result].dtype, {combined});
      add_store(builder, *placement(result), result_point, value, domain, has_result);
    }
    add_loop(std::move(builder), inliner, id);
  }

  // A copy of a tensor with other strides. All who ask for the same one share it, also as its transpose.
  Placement copy_of(const Placement& source, const std::vector<Expr>& strides, NodeId root) {
    std::multiset<std::array<Expr, 3>> axes;
    for (std::size_t i = 0; i < strides.size(); ++i)
      axes.insert({source.shape[i], source.strides[i], strides[i]});
    const auto [known, is_new] = copies_.try_emplace({source.buffer, source.offset, axes});
    if (is_new)
      known->second =
          allocate({.dtype = source.dtype, .shape = source.shape}, Buffer::Kind::Allocated, strides).buffer;
    const Placement target{known->second, source.dtype, source.shape, strides, 0};
    if (is_new) {
      SegmentBuilder builder(source.shape);
      const std::vector<Expr> point = coordinates(source.shape);
      const TermId value =
          builder.add(term::Load{source.buffer, memory_.offset_at(source, point)}, source.dtype);
      add_store(builder, target, point, value, builder.segment().all());
      add_loop(std::move(builder).finish(), {graph_[root].origin});
    }
    return target;
  }

  void forget_copies_of(BufferId changed) {
    std::erase_if(copies_, [&](const auto& copy) { return std::get<BufferId>(copy.first) == changed; });
    attention_.forget_copies_of(changed);
  }

  void multiply(NodeId id) {
    const Node& node = graph_[id];
    placement(id) = house(id, [&] { return matmul::strides_for_result(node.shape, target_); });
    if (is_empty(node.shape)) return;
    term::Matmul product = product_term(
        node, memory_, target_,
        [&](const Placement& source, const auto& strides) { return copy_of(source, strides, id); });
    SegmentBuilder builder(node.shape);
    add_store(builder, *placement(id), coordinates(node.shape), builder.add(std::move(product), node.dtype),
              builder.segment().all());
    add_loop(std::move(builder).finish(), {node.origin});
  }

  // Comes last, and reads no input: every other task sees the old contents.
  void write_back(const std::vector<NodeId>& updates) {
    std::vector<Placement> targets;
    for (const NodeId update : updates) targets.push_back(*placement(graph_[update].operands[0]));
    for (const NodeId update : updates) {
      const NodeId value = graph_[update].operands[1];
      if (memory_.buffers[index_of(placement(value)->buffer)].kind == Buffer::Kind::Input) materialize(value);
    }
    for (std::size_t i = 0; i < updates.size(); ++i)
      copy(graph_[updates[i]].operands[1], targets[i], updates[i]);
  }

  // A reader follows the writers before it. Few buffers are written after they are read, or twice in one
  // place.
  void link_through_buffers() {
    std::vector<std::vector<int>> readers(memory_.buffers.size()), writers(memory_.buffers.size());
    for (int i = 0; i < std::ssize(tasks_); ++i) {
      Task& task = tasks_[i];
      const auto follow = [&](const std::vector<int>& earlier) {
        task.after.insert(earlier.begin(), earlier.end());
      };
      for (const BufferId buffer : task.reads) follow(writers[index_of(buffer)]);
      for (const BufferId buffer : task.writes) {
        follow(readers[index_of(buffer)]);
        if (overwritten_.contains(buffer)) follow(writers[index_of(buffer)]);
        writers[index_of(buffer)].push_back(i);
      }
      for (const BufferId buffer : task.reads) readers[index_of(buffer)].push_back(i);
    }
  }

  void link_through_barriers() {
    std::optional<int> last;
    for (int i = 0; i < std::ssize(tasks_); ++i) {
      if (last) tasks_[i].after.insert(*last);
      if (!tasks_[i].is_barrier) continue;
      for (int earlier = last.value_or(0); earlier < i; ++earlier) tasks_[i].after.insert(earlier);
      last = i;
    }
  }

  const Graph& graph_;
  const Target& target_;
  Facts& facts_;
  std::vector<Residence> residences_;
  std::vector<std::vector<NodeId>> results_;  // Of each node that has several.
  std::set<int> product_origins_;             // A loop that stores a factor is no part of its product.
  Memory memory_;
  std::vector<Task> tasks_;
  AttentionTasks attention_;
  std::map<std::tuple<BufferId, Expr, std::multiset<std::array<Expr, 3>>>, BufferId> copies_;
  std::map<NodeId, int> task_of_external_;
  std::optional<int> last_with_effects_;
  std::set<BufferId> overwritten_;
};

}  // namespace

std::vector<matmul::Gemm> gemms_of(const std::vector<Task>& loops) {
  std::vector<matmul::Gemm> gemms;
  for (const Task& task : loops) {
    const Loop& loop = std::get<Loop>(task.work);
    gemms.push_back({loop.segment, loop.decoders});
  }
  return gemms;
}

Tasks make_tasks(const Graph& graph, const Target& target) { return TaskMaker(graph, target).run(); }

}  // namespace warpweld
