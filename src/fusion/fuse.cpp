// Chooses which loops to merge: those that save the most traffic first.
#include <algorithm>
#include <cmath>

#include "fusion/merge.h"
#include "fusion/ordered_dag.h"
#include "fusion/tasks.h"
#include "schedule/access.h"
#include "schedule/matmul/cost.h"
#include "schedule/schedulers.h"

namespace warpweld {
namespace {

// Each user of a buffer is tried with this many of the next, which keeps the work linear.
constexpr std::size_t neighbours_tried = 6;

// A fused GEMM that is expected to lose by less is still made, and timed against cuBLASLt and a kernel.
constexpr double doubt_when_tuned = 1.25;

class Fuser {
 public:
  Fuser(Tasks tasks, const Target& target)
      : tasks_(std::move(tasks)),
        facts_(target.facts),
        target_{target.device, facts_, target.force_wide_offsets, target.matmul, target.is_tuned},
        readers_(tasks_.buffers.size()),
        versions_(tasks_.list.size()) {
    for (int i = 0; i < std::ssize(tasks_.list); ++i) {
      dag_.add(tasks_.list[i].after);
      for (const BufferId buffer : tasks_.list[i].reads) readers_[index_of(buffer)].push_back(i);
    }
    for (const Placement& output : tasks_.outputs) outputs_.insert(output.buffer);
  }

  std::vector<Task> run() && {
    // An elementwise loop is cheapest as an epilogue. A reduction becomes one only if no other loop wants it,
    // since a GEMM cannot use its result again.
    merge_all([](const Segment& a, const Segment& b) {
      return (a.multiplies() || b.multiplies()) && !a.reduces_or_scans() && !b.reduces_or_scans();
    });
    merge_all([](const Segment& a, const Segment& b) { return !a.multiplies() && !b.multiplies(); });
    merge_all([](const Segment& a, const Segment& b) { return a.multiplies() || b.multiplies(); });
    std::vector<Task> ordered;
    for (const int i : dag_.order()) ordered.push_back(std::move(tasks_.list[i]));
    return ordered;
  }

 private:
  struct Candidate {
    int first, second;
    std::int64_t saved_bytes;
  };

  Loop* loop(int task) { return std::get_if<Loop>(&tasks_.list[task].work); }

  using Filter = bool (*)(const Segment&, const Segment&);

  // A merge that would close a cycle may become possible once the loops on that cycle have merged.
  void merge_all(Filter is_due) {
    for (bool progressed = true; progressed;) {
      progressed = false;
      for (const Candidate& candidate : find_candidates()) progressed |= try_to_merge(candidate, is_due);
    }
  }

  // Any other merge pays if a scheduler takes it. One with a GEMM may cost that its place in cuBLASLt.
  bool pays(const Segment& merged, const Segment& first, const Segment& second) const {
    const Schedule found = schedule(merged, target_);
    if (!merged.multiplies()) return !found.plans.empty();
    const auto generated = std::ranges::find(found.plans, "matmul", &Plan::scheduler);
    if (generated == found.plans.end()) return false;
    if (target_.matmul == MatmulMode::Generated) return true;
    const auto microseconds = [&](const Segment& segment) {
      if (!segment.multiplies())
        return matmul::pass_microseconds(matmul::access_bytes(segment, target_.facts), target_.device);
      const Schedule own = schedule(segment, target_);
      return own.plans.empty() ? HUGE_VAL : own.plans.front().microseconds;
    };
    return generated->microseconds <
           (microseconds(first) + microseconds(second)) * (target_.is_tuned ? doubt_when_tuned : 1);
  }

  std::vector<Candidate> find_candidates() {
    struct Use {
      int task;
      std::int64_t bytes;
      bool writes, is_major;
    };
    std::vector<std::vector<Use>> uses(tasks_.buffers.size());
    for (const int task : dag_.order()) {
      if (loop(task) == nullptr) continue;
      const std::vector<Access> accesses = accesses_of(loop(task)->segment, facts_);
      for (const Access& access : accesses) {
        std::vector<Use>& users = uses[index_of(access.buffer)];
        if (!users.empty() && users.back().task == task) continue;
        users.push_back({task, access.bytes, tasks_.list[task].writes.contains(access.buffer),
                         access.bytes * 8 >= accesses.front().bytes});
      }
    }

    std::map<std::pair<int, int>, std::int64_t> savings;
    for (const std::vector<Use>& users : uses) {
      for (std::size_t i = 0; i < users.size(); ++i) {
        for (std::size_t j = i + 1; j < std::min(users.size(), i + 1 + neighbours_tried); ++j) {
          const Use &a = users[i], &b = users[j];
          // Two loops that share only a small operand are not worth moving together.
          if (!a.writes && !b.writes && !(a.is_major && b.is_major)) continue;
          savings[{a.task, b.task}] += std::min(a.bytes, b.bytes) * (a.writes && !b.writes ? 2 : 1);
        }
      }
    }
    std::vector<Candidate> candidates;
    for (const auto& [pair, bytes] : savings) candidates.push_back({pair.first, pair.second, bytes});
    std::ranges::stable_sort(candidates, std::greater(), &Candidate::saved_bytes);
    return candidates;
  }

  // The buffers that `first` writes for no one but `second`.
  std::set<BufferId> private_buffers(int first, int second) {
    std::set<BufferId> buffers;
    for (const BufferId buffer : tasks_.list[first].writes) {
      if (tasks_.buffers[index_of(buffer)].kind != Buffer::Kind::Allocated || outputs_.contains(buffer))
        continue;
      const auto is_inside = [&](int reader) {
        return dag_.representative(reader) == first || dag_.representative(reader) == second;
      };
      if (std::ranges::all_of(readers_[index_of(buffer)], is_inside)) buffers.insert(buffer);
    }
    return buffers;
  }

  // Two updates of one input may overlap, and then their order counts.
  bool update_same_input(const Task& a, const Task& b) const {
    return std::ranges::any_of(a.writes, [&](BufferId buffer) {
      return b.writes.contains(buffer) && tasks_.buffers[index_of(buffer)].kind == Buffer::Kind::Input;
    });
  }

  bool try_to_merge(const Candidate& candidate, Filter is_due) {
    int first = dag_.representative(candidate.first), second = dag_.representative(candidate.second);
    if (dag_.precedes(second, first)) std::swap(first, second);
    Task &kept = tasks_.list[first], &gone = tasks_.list[second];
    if (first == second || update_same_input(kept, gone) || loop(first)->collects != loop(second)->collects)
      return false;
    if (!is_due(loop(first)->segment, loop(second)->segment)) return false;
    const std::optional<OrderedDag::Join> join = dag_.plan_join(first, second);
    if (!join || !tried_.insert({first, versions_[first], second, versions_[second]}).second) return false;

    std::optional<Segment> merged =
        merge(loop(first)->segment, loop(second)->segment, private_buffers(first, second), facts_);
    if (!merged || !pays(*merged, loop(first)->segment, loop(second)->segment)) return false;
    dag_.apply(*join);
    ++versions_[first];
    loop(first)->segment = *std::move(merged);
    loop(first)->origins.merge(loop(second)->origins);
    kept.writes.merge(gone.writes);
    kept.reads.merge(gone.reads);
    return true;
  }

  Tasks tasks_;
  Facts facts_;  // A copy: what is asked about a merge that is not kept must leave no guard.
  Target target_;
  OrderedDag dag_;
  std::vector<std::vector<int>> readers_;
  std::set<BufferId> outputs_;
  std::vector<int> versions_;
  std::set<std::array<int, 4>> tried_;
};

}  // namespace

std::vector<Task> fuse(Tasks tasks, const Target& target) { return Fuser(std::move(tasks), target).run(); }

}  // namespace warpweld
