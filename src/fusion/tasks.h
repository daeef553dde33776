// A graph as loops that each store one value, and external calls.
#pragma once

#include <set>
#include <variant>
#include <vector>

#include "fusion/partition.h"
#include "schedule/attention/work.h"
#include "schedule/matmul/gemm.h"
#include "schedule/segment.h"

namespace warpweld {

struct Loop {
  Segment segment;
  std::set<int> origins;

  // It places single numbers in a long concatenation. Left apart from it, their producers stay alike and can
  // be batched.
  bool collects = false;

  std::vector<Segment> decoders = {};  // Of a GEMM: see schedule/matmul/gemm.h.
};

struct AttentionPass {
  attention::Work work;
  std::set<int> origins;
};

struct Task {
  std::variant<Loop, ExternalStep, AttentionPass, op::Fence> work;
  std::set<BufferId> reads, writes;
  std::set<int> after;      // The tasks that must run first.
  bool is_barrier = false;  // No other task may pass it.
};

struct Tasks {
  std::vector<Buffer> buffers;
  std::vector<Task> list;  // In an order that can run.
  std::vector<Placement> outputs;
  std::set<BufferId> overwritten;  // The inputs, and the temporaries that an Overwrite changes.
};

std::vector<matmul::Gemm> gemms_of(const std::vector<Task>& loops);

Tasks make_tasks(const Graph& graph, const Target& target);

// Fuses loops for as long as that saves traffic and a scheduler takes the result. Fills in no `after`.
std::vector<Task> fuse(Tasks tasks, const Target& target);

}  // namespace warpweld
