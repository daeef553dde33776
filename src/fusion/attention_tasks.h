// Brings the operands of attention into memory as its kernels need them, by loops of their own where they
// do not lie so already.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <set>
#include <vector>

#include "fusion/inliner.h"
#include "fusion/residence.h"
#include "fusion/tasks.h"

namespace warpweld {

class AttentionTasks {
 public:
  using AddLoop = std::function<void(const Segment& segment, std::set<int> origins)>;

  AttentionTasks(const Graph& graph, const std::vector<Residence>& residences, Memory& memory,
                 const Target& target, std::vector<Task>& tasks, AddLoop add_loop)
      : graph_(graph),
        residences_(residences),
        memory_(memory),
        target_(target),
        facts_(target.facts),
        tasks_(tasks),
        add_loop_(std::move(add_loop)) {}

  // Makes all uses of a Products node one term.
  void place_products(NodeId id);

  // Places the node's results too.
  void add(NodeId id, const std::vector<NodeId>& results);

 private:
  // A term that is wanted as a tensor of the segment's extents.
  struct Wanted {
    Segment segment;
    TermId value;
    DType dtype;
    Axes may_broadcast;
    std::set<int> origins;
    bool is_read_alone = false;  // Element by element, so that rows need not be aligned.
  };
  using Contents = std::tuple<Shape, DType, std::vector<std::tuple<TermOp, DType, std::vector<TermId>>>>;

  using Used = std::array<std::optional<NodeId>, 4>;  // The node's results, by position.

  AttentionPass gather(const Node& node);
  void add_forward(AttentionPass pass, const Node& node, const Used& used);
  void add_backward(AttentionPass pass, const Node& node, const Used& used);
  void add_task(AttentionPass pass);

  Wanted operand(const Node& node, op::Attention::Operand which, const Shape& extents,
                 const std::vector<Expr>& point) const;
  Placement in_memory(const Wanted& wanted);
  std::optional<Placement> in_place(const Wanted& wanted, const Shape& shape);
  Placement copy_of(const Wanted& wanted, const Shape& shape);

  std::optional<Placement> summarise(const attention::Work& work, const std::set<int>& origins);
  Placement store(Segment loop, TermId value, DType dtype, const Shape& shape, const std::set<int>& origins);

  BufferId products();
  bool has_aligned_rows(const Placement& placement);
  Placement allocate(Buffer::Kind kind, DType dtype, const Shape& shape, const std::vector<Expr>& strides);
  Placement place_heads(std::optional<NodeId> result, const Shape& shape, const Placement& like);
  Placement place_log_sum_exp(NodeId result);
  Placement settle(std::optional<NodeId> result, const Placement& placement);

  const Graph& graph_;
  const std::vector<Residence>& residences_;
  Memory& memory_;
  const Target& target_;
  Facts& facts_;
  std::vector<Task>& tasks_;
  AddLoop add_loop_;
  std::optional<BufferId> products_;
  std::map<Contents, Placement> copies_;  // Layers share their masks, and passes their operands.
};

}  // namespace warpweld
