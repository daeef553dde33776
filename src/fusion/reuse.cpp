#include "fusion/reuse.h"

#include <algorithm>
#include <map>
#include <utility>

#include "schedule/access.h"

namespace warpweld {
namespace {

struct Use {
  std::size_t last = 0;  // Task.
  int writers = 0;
  bool is_seen_outside = false;  // By the caller, or by a call that may keep a view of it.
  bool is_used_by_attention = false;
};

std::vector<Use> find_uses(const std::vector<Task>& tasks, const std::vector<Buffer>& buffers) {
  std::vector<Use> uses(buffers.size());
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    const auto* call = std::get_if<ExternalStep>(&tasks[i].work);
    for (const BufferId id : tasks[i].writes) ++uses[index_of(id)].writers;
    for (const auto* ids : {&tasks[i].reads, &tasks[i].writes}) {
      for (const BufferId id : *ids) {
        Use& use = uses[index_of(id)];
        use.last = i;
        use.is_seen_outside |= call != nullptr && !call->keeps_nothing;
        use.is_used_by_attention |= std::holds_alternative<AttentionPass>(tasks[i].work);
      }
    }
  }
  return uses;
}

class Reuser {
 public:
  Reuser(const std::vector<Task>& tasks, const std::vector<Buffer>& buffers,
         const std::vector<Placement>& outputs, const Target& target)
      : buffers_(buffers),
        facts_(target.facts),
        least_bytes_(target.device.l2_bytes / 16),
        uses_(find_uses(tasks, buffers)) {
    for (const Placement& output : outputs) uses_[index_of(output.buffer)].is_seen_outside = true;
  }

  void visit(Task& task, std::size_t position) {
    if (const auto* loop = std::get_if<Loop>(&task.work)) find_homes(loop->segment, position);
    rename_in(task);
  }

  void rename(BufferId& id) const {
    if (const auto home = homes_.find(id); home != homes_.end()) id = home->second;
  }

 private:
  void find_homes(const Segment& segment, std::size_t position) {
    if (segment.reduces_or_scans() || segment.scatters() || segment.multiplies()) return;
    const std::vector<Access> accesses = accesses_of(segment, facts_);
    const auto is_alone = [&](const Access& access) {
      return access.bytes >= least_bytes_ &&
             std::ranges::count(accesses, access.buffer, &Access::buffer) == 1;
    };
    for (const Access& store : accesses) {
      const Buffer& result = buffers_[index_of(store.buffer)];
      const Use& use = uses_[index_of(store.buffer)];
      if (!store.is_store() || !is_alone(store) || result.kind != Buffer::Kind::Allocated) continue;
      if (use.writers != 1 || use.is_used_by_attention) continue;
      const auto is_home = [&](const Access& load) {
        const Buffer& operand = buffers_[index_of(load.buffer)];
        const Use& old = uses_[index_of(load.buffer)];
        return !load.is_store() && is_alone(load) && load.offset == store.offset &&
               (operand.kind != Buffer::Kind::Input || operand.is_donated) && operand.dtype == result.dtype &&
               operand.span == result.span && old.last == position && !old.is_seen_outside;
      };
      const auto load = std::ranges::find_if(accesses, is_home);
      if (load == accesses.end()) continue;
      uses_[index_of(load->buffer)].is_seen_outside = true;  // It is taken.
      BufferId home = load->buffer;
      rename(home);
      homes_.emplace(store.buffer, home);
    }
  }

  void rename_in(Task& task) const {
    for (std::set<BufferId>* ids : {&task.reads, &task.writes}) {
      for (BufferId id : std::exchange(*ids, {})) {
        rename(id);
        ids->insert(id);
      }
    }
    if (auto* call = std::get_if<ExternalStep>(&task.work)) {
      for (Placement& operand : call->operands) rename(operand.buffer);
    } else if (auto* loop = std::get_if<Loop>(&task.work)) {
      rename_in(loop->segment);
      for (Segment& decoder : loop->decoders) rename_in(decoder);
    }
  }

  void rename_in(Segment& segment) const {
    for (Store& store : segment.stores) rename(store.buffer);
    for (Term& term : segment.terms) {
      if (auto* load = std::get_if<term::Load>(&term.op)) rename(load->buffer);
      if (auto* product = std::get_if<term::Matmul>(&term.op))
        term::for_each_operand(*product, [&](BufferId& id, const Expr&) { rename(id); });
    }
  }

  const std::vector<Buffer>& buffers_;
  const Facts& facts_;
  std::int64_t least_bytes_;  // Smaller loops may share launches, and are left independent.
  std::vector<Use> uses_;
  std::map<BufferId, BufferId> homes_;
};

}  // namespace

void reuse_buffers(std::vector<Task>& tasks, const std::vector<Buffer>& buffers,
                   std::vector<Placement>& outputs, const Target& target) {
  Reuser reuser(tasks, buffers, outputs, target);
  for (std::size_t i = 0; i < tasks.size(); ++i) reuser.visit(tasks[i], i);
  for (Placement& output : outputs) reuser.rename(output.buffer);
}

}  // namespace warpweld
