// Makes the tasks of attention nodes: one for each pass, with its operands and results placed.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "fusion/attention_memory.h"
#include "fusion/residence.h"
#include "fusion/tasks.h"

namespace warpweld {

class AttentionTasks {
 public:
  AttentionTasks(const Graph& graph, const std::vector<Residence>& residences, Memory& memory,
                 const Target& target, std::vector<Task>& tasks, AttentionMemory::AddLoop add_loop)
      : graph_(graph),
        residences_(residences),
        memory_(memory),
        target_(target),
        facts_(target.facts),
        tasks_(tasks),
        tensors_(memory, target.facts, std::move(add_loop)) {}

  // Makes all uses of a Products node one term.
  void place_products(NodeId id);

  // Places the node's results too.
  void add(NodeId id, const std::vector<NodeId>& results);

  void forget_copies_of(BufferId changed) { tensors_.forget(changed); }

 private:
  using Used = std::array<std::optional<NodeId>, 4>;  // The node's results, by position.

  class Queries;

  void add_forward(const Node& node, const Used& used);
  bool add_decoding(const Node& node, NodeId out, bool is_bounded);
  void add_backward(const Node& node, const Used& used);
  void add_task(AttentionPass pass);

  bool is_given(const Node& node, op::Attention::Operand which) const;  // For any but Visible.
  Queries queries_of(const Node& node, bool folds) const;
  AttentionPass analyse(const Node& node, const Queries& queries, std::optional<DType> tile_dtype);
  std::optional<attention::Cache> find_cache(NodeId operand, std::set<int>& origins);

  void place_queries(AttentionPass& pass, const Node& node, const Queries& queries);
  void place_operands(AttentionPass& pass, const Node& node, const Queries& queries);
  Placement place_operand(const Node& node, op::Attention::Operand which, const Shape& extents,
                          const std::vector<Expr>& point);
  BufferId products();
  Placement place_heads(std::optional<NodeId> result, const Shape& shape, const Placement& like);
  Placement place_log_sum_exp(NodeId result);
  Placement settle(std::optional<NodeId> result, const Placement& placement);

  const Graph& graph_;
  const std::vector<Residence>& residences_;
  Memory& memory_;
  const Target& target_;
  Facts& facts_;
  std::vector<Task>& tasks_;
  AttentionMemory tensors_;
  std::optional<BufferId> products_;
};

}  // namespace warpweld
