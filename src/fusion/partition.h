// From a graph to the list of kernels and external calls that computes it.
#pragma once

#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "base/device.h"
#include "base/dump.h"
#include "base/facts.h"
#include "graph/graph.h"
#include "schedule/buffer.h"
#include "schedule/plan.h"

namespace warpweld {

// One segment of the graph, and the ways to run it.
struct FusedStep {
  Schedule schedule;
  std::vector<int> origins;  // Of the nodes that it computes; ascending.
  Expr bytes_moved;          // Each operand once.
};

struct ExternalStep {
  int call = 0;
  std::vector<Placement> operands;  // For the node's resident operands, in order.
  std::vector<Expr> sizes;
  struct Result {
    int position;
    Placement placement;
  };
  std::vector<Result> results;  // Those that are used.
  bool keeps_nothing = false;
};

struct Partition {
  std::vector<Buffer> buffers;
  std::vector<std::variant<FusedStep, ExternalStep>> steps;  // In the order to run them.
  std::vector<Placement> outputs;
};

// The symbol that says by how many elements a tensor argument is past a 16-byte boundary. These symbols
// follow the graph's own, and `Facts` has values for both.
inline int phase_symbol(const Graph& graph, int input_position) {
  return graph.symbol_count + input_position;
}

// `graph` has been through `optimize`. The result is right wherever the guards in `target.facts` hold.
Partition partition(const Graph& graph, const Target& target, const Dump& dump = {});

}  // namespace warpweld
