#include "fusion/prologues.h"

#include <algorithm>
#include <set>

#include "schedule/access.h"

namespace warpweld {
namespace {

constexpr std::size_t most_batches_passed = 8;

const Loop* loop_of(const Task& task) { return std::get_if<Loop>(&task.work); }

// An external call may write whatever it is given.
bool disturbs(const Task& task, const Task& producer) {
  const bool is_external = std::holds_alternative<ExternalStep>(task.work);
  return task.is_barrier || std::ranges::any_of(producer.reads, [&](BufferId id) {
           return task.writes.contains(id) || (is_external && task.reads.contains(id));
         });
}

// Whether the task is a GEMM that uses the buffer as a factor and in no other way.
bool only_multiplies(const Task& task, BufferId buffer) {
  const Loop* loop = loop_of(task);
  if (loop == nullptr || !loop->segment.multiplies() || loop->segment.reads(buffer) ||
      task.writes.contains(buffer))
    return false;
  const auto uses_otherwise = [&](TermId id) {
    const auto& product = std::get<term::Matmul>(loop->segment[id].op);
    return (product.left.buffer == buffer) == (product.right.buffer == buffer) ||
           (product.bias && product.bias->buffer == buffer);
  };
  return std::ranges::none_of(loop->segment.find<term::Matmul>(), uses_otherwise) &&
         std::ranges::none_of(loop->decoders, [&](const Segment& decoder) { return decoder.reads(buffer); });
}

}  // namespace

std::vector<std::vector<Prologue>> find_prologues(const std::vector<std::vector<Task>>& batches,
                                                  const Partition& partition) {
  std::vector<std::set<std::size_t>> users(partition.buffers.size());
  for (const Placement& output : partition.outputs) users[index_of(output.buffer)].insert(batches.size());
  for (std::size_t i = 0; i < batches.size(); ++i) {
    for (const Task& task : batches[i]) {
      for (const auto* ids : {&task.reads, &task.writes}) {
        for (const BufferId id : *ids) users[index_of(id)].insert(i);
      }
    }
  }

  std::vector<std::vector<Prologue>> prologues(batches.size());
  for (std::size_t i = 0; i < batches.size(); ++i) {
    const Task& producer = batches[i].front();
    const Loop* loop = loop_of(producer);
    if (batches[i].size() > 1 || loop == nullptr || loop->segment.multiplies() ||
        loop->segment.stores.size() > 1)
      continue;
    const BufferId factor = loop->segment.stores.front().buffer;
    const std::set<std::size_t>& own = users[index_of(factor)];
    if (*own.rbegin() == i) continue;
    const std::size_t user = *own.upper_bound(i);
    const bool is_shared = partition.buffers[index_of(factor)].kind != Buffer::Kind::Allocated ||
                           own.size() > 2 || loop->segment.reads(factor);
    if (user >= std::min(batches.size(), i + most_batches_passed) ||
        !std::ranges::all_of(batches[user], [&](const Task& task) { return only_multiplies(task, factor); }))
      continue;
    const auto is_quiet = [&](const std::vector<Task>& batch) {
      return std::ranges::none_of(batch, [&](const Task& task) { return disturbs(task, producer); });
    };
    if (std::ranges::all_of(std::span(batches).subspan(i + 1, user - i), is_quiet))
      prologues[user].insert(prologues[user].begin(), {i, is_shared});
  }
  return prologues;
}

std::optional<FusedStep> with_prologue(const Task& producer, bool is_shared, const std::vector<Task>& gemms,
                                       const std::vector<FusedStep>& apart,
                                       const std::vector<Buffer>& buffers, const Target& target) {
  const Loop& loop = std::get<Loop>(producer.work);
  std::vector<Schedule> schedules;
  std::set<int> origins = loop.origins;
  Expr bytes = bytes_moved(loop.segment, buffers) - (is_shared ? 1 : 2) * bytes_stored(loop.segment);
  for (const FusedStep& step : apart) {
    schedules.push_back(step.schedule);
    origins.insert(step.origins.begin(), step.origins.end());
    bytes += step.bytes_moved;
  }
  std::optional<Schedule> schedule =
      matmul::schedule_with_prologue(loop.segment, is_shared, gemms_of(gemms), schedules, target);
  if (!schedule) return {};
  origins.erase(-1);
  return FusedStep{*std::move(schedule), {origins.begin(), origins.end()}, bytes};
}

}  // namespace warpweld
