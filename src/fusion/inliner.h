// Writes the value of a node as terms, down to the nodes that are in memory.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "fusion/partition.h"
#include "schedule/segment.h"

namespace warpweld {

// Where nodes are, by index.
struct Memory {
  std::vector<Buffer> buffers;
  std::vector<std::optional<Placement>> placements;

  // As terms and stores count it.
  Expr offset_at(const Placement& placement, const std::vector<Expr>& point) const;
};

class Inliner {
 public:
  Inliner(const Graph& graph, const Memory& memory, SegmentBuilder& builder)
      : graph_(graph), memory_(memory), builder_(builder) {}

  // The node at these coordinates. Where `condition` fails they may be out of range, and the value is not
  // used.
  TermId value(NodeId id, const std::vector<Expr>& point, const Expr& condition = 1);

  // What a Scatter or an Overwrite stores at a point of its values.
  Store scatter(const Node& node, const op::View& view, std::optional<Reducer> reducer,
                const Placement& target, const std::vector<Expr>& point);

  // The origins of the nodes that were computed.
  const std::set<int>& origins() const { return origins_; }

 private:
  struct Indexing {
    std::vector<Expr> point;
    std::vector<TermId> checks;
  };
  Indexing follow(const Node& node, const op::View& view, const std::vector<Expr>& point,
                  const Expr& condition);
  TermId after_checks(TermId value, DType dtype, std::vector<TermId> checks);

  TermId compute(const Node& node, const std::vector<Expr>& point, const Expr& condition);
  TermId load(const Placement& placement, const std::vector<Expr>& point, const Expr& condition);
  TermId view(const Node& node, const op::View& view, const std::vector<Expr>& point, const Expr& condition);
  TermId choose(const Node& node, const op::Choose& choose, const std::vector<Expr>& point,
                const Expr& condition);

  const Graph& graph_;
  const Memory& memory_;
  SegmentBuilder& builder_;
  std::map<std::tuple<NodeId, std::vector<Expr>, Expr>, TermId> known_;
  std::set<int> origins_;
};

}  // namespace warpweld
