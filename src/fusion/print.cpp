#include "fusion/print.h"

#include "base/overloaded.h"
#include "base/text.h"
#include "schedule/print.h"

namespace warpweld {
namespace {

constexpr std::string_view attention_passes[] = {"forward pass", "gradient of queries", "gradient of keys"};

std::string name(BufferId id) { return concat("b", index_of(id)); }

std::string origin_of(const Buffer& buffer) {
  switch (buffer.kind) {
    case Buffer::Kind::Input: return concat("input ", buffer.position, buffer.is_donated ? ", donated" : "");
    case Buffer::Kind::Returned: return "returned";
    case Buffer::Kind::Zeroed: return "zeroed";
    default: return "allocated";
  }
}

std::string declarations(const std::vector<Buffer>& buffers) {
  std::string text;
  for (int id = 0; const Buffer& buffer : buffers)
    text += concat("b", id++, ": ", buffer.dtype, "[", buffer.span, "] ", origin_of(buffer), "\n");
  return text;
}

std::string describe(const Placement& placement) {
  return concat(name(placement.buffer), " as ", placement.dtype, "[", join(placement.shape, ", "),
                "] strides [", join(placement.strides, ", "), "] offset ", placement.offset);
}

std::string describe(const ExternalStep& step) {
  std::string text = concat("external ", step.call, "\n");
  for (const Placement& operand : step.operands) text += concat("  takes ", describe(operand), "\n");
  for (const ExternalStep::Result& result : step.results)
    text += concat("  returns ", describe(result.placement), "\n");
  return text;
}

std::string describe(const FusedStep& step) {
  std::string text = concat("kernel that moves ", step.bytes_moved, " bytes\n");
  for (const auto& [scheduler, reason] : step.schedule.refusals)
    text += concat("  not ", scheduler, ": ", reason, "\n");
  for (int rank = 0; const Plan& plan : step.schedule.plans)
    text += concat("  plan ", rank++, ": ", plan.scheduler, ", ", plan.description, "\n");
  return text;
}

std::string describe(const Task& task) {
  return std::visit(Overloaded{
                        [](const Loop& loop) { return to_string(loop.segment); },
                        [](const ExternalStep& step) { return describe(step); },
                        [](const AttentionPass& pass) {
                          return concat("attention's ", attention_passes[static_cast<int>(pass.work.pass)],
                                        ", with the scores of ", to_string(pass.work.scores.segment));
                        },
                        [](const op::Fence&) { return concat("fence\n"); },
                    },
                    task.work);
}

}  // namespace

std::string to_string(const std::vector<Buffer>& buffers, const std::vector<Task>& tasks) {
  std::string text = declarations(buffers);
  for (int position = 0; const Task& task : tasks) {
    text += concat("\ntask ", position++, " reads [", join(task.reads, ", ", name), "] writes [",
                   join(task.writes, ", ", name), "]: ", describe(task));
  }
  return text;
}

std::string to_string(const Partition& partition) {
  std::string text = declarations(partition.buffers);
  for (int position = 0; const auto& step : partition.steps)
    text += concat("\nstep ", position++, ": ",
                   std::visit([](const auto& kind) { return describe(kind); }, step));
  text += "\n";
  for (const Placement& output : partition.outputs) text += concat("return ", describe(output), "\n");
  return text;
}

}  // namespace warpweld
