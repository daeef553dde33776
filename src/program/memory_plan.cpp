#include "program/memory_plan.h"

#include <algorithm>
#include <cstdint>
#include <numeric>

namespace warpweld {
namespace {

// A kernel takes longer over a larger buffer than the host takes to allocate it, and a huge block could
// fragment the host's memory.
constexpr std::size_t largest_tenant = 8 << 20;
constexpr std::size_t most_tenants = 256;  // Packing takes quadratic time.

using Bytes = std::int64_t;
using Ids = std::vector<std::size_t>;

std::size_t rounded(std::size_t bytes) {
  return (bytes + block_alignment - 1) / block_alignment * block_alignment;
}

// Plans one stretch of steps between opaque ones.
class Planner {
 public:
  // `born` and `freed` are by step, from `begin`: the buffers that start there, and the bytes of older ones
  // that end.
  Planner(std::span<const Lifetime> buffers, int begin, std::span<const Ids> born,
          std::span<const Bytes> freed, std::vector<Block>& blocks)
      : buffers_(buffers), begin_(begin), end_(begin + static_cast<int>(born.size())), blocks_(blocks) {
    Ids all, temporaries;
    for (const Ids& ids : born) all.insert(all.end(), ids.begin(), ids.end());
    std::ranges::copy_if(all, std::back_inserter(temporaries), [&](std::size_t id) {
      const Lifetime& buffer = buffers[id];
      return buffer.is_temporary && buffer.last < end_ && buffer.bytes > 0 && buffer.bytes <= largest_tenant;
    });
    find_headroom(usage_of(all, begin_, end_), freed);
    plan(temporaries);
  }

 private:
  std::vector<Bytes> usage_of(const Ids& ids, int begin, int end) const {
    std::vector<Bytes> usage(end - begin + 1);
    for (const std::size_t id : ids) {
      const auto bytes = static_cast<Bytes>(rounded(buffers_[id].bytes));
      usage[buffers_[id].first - begin] += bytes;
      usage[std::min(buffers_[id].last + 1, end) - begin] -= bytes;
    }
    usage.pop_back();
    std::partial_sum(usage.begin(), usage.end(), usage.begin());
    return usage;
  }

  // A step may use as much as an earlier one did, or as a later one will, less what may be freed in between.
  void find_headroom(const std::vector<Bytes>& usage, std::span<const Bytes> freed) {
    headroom_.resize(usage.size());
    Bytes ceiling = 0;
    for (std::size_t step = 0; step < usage.size(); ++step) {
      ceiling = std::max(ceiling, usage[step]);
      headroom_[step] = ceiling - usage[step];
    }
    ceiling = 0;
    for (std::size_t step = usage.size(); step-- > 0;) {
      ceiling = std::max(ceiling - freed[step], usage[step]);
      headroom_[step] = std::max(headroom_[step], ceiling - usage[step]);
    }
  }

  // The largest first, each as low as it fits.
  Block pack(Ids ids) const {
    std::ranges::stable_sort(ids, std::greater(),
                             [&](std::size_t id) { return rounded(buffers_[id].bytes); });
    Block block;  // Its tenants ascend.
    for (const std::size_t id : ids) {
      const Lifetime& buffer = buffers_[id];
      std::size_t offset = 0;
      for (const Block::Tenant& tenant : block.tenants) {
        const Lifetime& other = buffers_[tenant.buffer];
        if (tenant.offset >= offset + buffer.bytes) break;
        if (other.first <= buffer.last && buffer.first <= other.last)
          offset = std::max(offset, tenant.offset + rounded(other.bytes));
      }
      seat(block, id, offset);
    }
    return block;
  }

  // Cuts a block wherever no tenant lies across. Each part is held only from its first tenant to its last.
  std::vector<Block> parts_of(const Block& whole) const {
    std::vector<Block> parts;
    std::size_t start = 0;
    for (const auto& [id, offset] : whole.tenants) {
      if (parts.empty() || offset >= start + parts.back().bytes) {
        parts.emplace_back();
        start = offset;
      }
      seat(parts.back(), id, offset - start);
    }
    return parts;
  }

  void seat(Block& block, std::size_t id, std::size_t offset) const {
    block.tenants.insert(std::ranges::upper_bound(block.tenants, offset, {}, &Block::Tenant::offset),
                         {id, offset});
    block.bytes = std::max(block.bytes, offset + rounded(buffers_[id].bytes));
    block.last = std::max(block.last, buffers_[id].last);
  }

  Ids by_birth(const Block& block) const {
    Ids ids;
    for (const Block::Tenant& tenant : block.tenants) ids.push_back(tenant.buffer);
    std::ranges::stable_sort(ids, {}, [&](std::size_t id) { return buffers_[id].first; });
    return ids;
  }

  // Only if the bytes that it leaves unused fit the headroom at every step.
  bool adopt(const Block& block) {
    const Ids ids = by_birth(block);
    const int first = buffers_[ids.front()].first;
    const std::vector<Bytes> usage = usage_of(ids, first, block.last + 1);
    const std::span<Bytes> headroom = std::span(headroom_).subspan(first - begin_, usage.size());
    const auto waste = [&](std::size_t step) { return static_cast<Bytes>(block.bytes) - usage[step]; };
    for (std::size_t step = 0; step < usage.size(); ++step) {
      if (waste(step) > headroom[step]) return false;
    }
    for (std::size_t step = 0; step < usage.size(); ++step) headroom[step] -= waste(step);
    blocks_.push_back(block);
    return true;
  }

  // One block if that fits, or else its parts, or else the earlier and the later tenants of each part.
  void plan(const Ids& ids) {
    if (ids.size() < 2) return;
    if (ids.size() > most_tenants) return plan_halves(ids);
    const Block whole = pack(ids);
    if (adopt(whole)) return;
    for (const Block& part : parts_of(whole)) {
      if (part.tenants.size() > 1 && !adopt(part)) plan_halves(by_birth(part));
    }
  }

  // `ids` are in the order of their births. Those that live across the cut stay by themselves, or the blocks
  // on its two sides would be held at once.
  void plan_halves(const Ids& ids) {
    const int cut = std::max(buffers_[ids[ids.size() / 2]].first, buffers_[ids.front()].first + 1);
    Ids before, after;
    for (const std::size_t id : ids) {
      if (buffers_[id].last < cut) before.push_back(id);
      if (buffers_[id].first >= cut) after.push_back(id);
    }
    if (before.size() < ids.size()) plan(before);
    plan(after);
  }

  std::span<const Lifetime> buffers_;
  int begin_, end_;
  std::vector<Block>& blocks_;
  std::vector<Bytes> headroom_;  // By step, from `begin_`.
};

}  // namespace

std::vector<Block> plan_blocks(std::span<const Lifetime> buffers, const std::vector<bool>& is_opaque) {
  const auto steps = static_cast<int>(is_opaque.size());
  std::vector<int> start_of_stretch(steps);
  for (int step = 1; step < steps; ++step)
    start_of_stretch[step] = is_opaque[step - 1] ? step : start_of_stretch[step - 1];

  std::vector<Ids> born(steps);
  std::vector<Bytes> freed(steps);
  for (std::size_t id = 0; id < buffers.size(); ++id) {
    const Lifetime& buffer = buffers[id];
    if (buffer.first != Lifetime::before_the_call) born[buffer.first].push_back(id);
    if (buffer.last >= 0 && buffer.last < steps && buffer.first < start_of_stretch[buffer.last])
      freed[buffer.last] += static_cast<Bytes>(rounded(buffer.bytes));
  }

  std::vector<Block> blocks;
  for (int step = 0; step < steps; ++step) {
    if (is_opaque[step] || (step + 1 < steps && !is_opaque[step + 1])) continue;
    const int begin = start_of_stretch[step], count = step + 1 - begin;
    const Planner planner(buffers, begin, std::span(born).subspan(begin, count),
                          std::span(freed).subspan(begin, count), blocks);
  }
  return blocks;
}

}  // namespace warpweld
