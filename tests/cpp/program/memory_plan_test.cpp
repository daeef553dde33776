#include "program/memory_plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace warpweld {
namespace {

std::size_t rounded(std::size_t bytes) {
  return (bytes + block_alignment - 1) / block_alignment * block_alignment;
}

// Each step has needs of its own, if it is opaque.
std::size_t peak_of(const std::vector<Lifetime>& allocations, std::vector<std::size_t> usage) {
  for (const Lifetime& each : allocations) {
    for (int step = std::max(each.first, 0); step <= each.last && step < std::ssize(usage); ++step)
      usage[step] += rounded(each.bytes);
  }
  return std::ranges::max(usage);
}

std::vector<Lifetime> allocations_of(std::vector<Lifetime> buffers, const std::vector<Block>& blocks) {
  for (const Block& block : blocks) {
    Lifetime whole = {block.bytes, block.last, block.last};
    for (const Block::Tenant& tenant : block.tenants) {
      whole.first = std::min(whole.first, buffers[tenant.buffer].first);
      buffers[tenant.buffer].bytes = 0;
    }
    buffers.push_back(whole);
  }
  std::erase_if(buffers, [](const Lifetime& each) { return each.bytes == 0; });
  return buffers;
}

void expect_apart(const std::vector<Lifetime>& buffers, const Block& block) {
  for (const auto& [id, offset] : block.tenants) {
    const Lifetime& a = buffers[id];
    EXPECT_TRUE(a.is_temporary && a.last <= block.last);
    EXPECT_TRUE(offset % block_alignment == 0 && offset + a.bytes <= block.bytes);
    for (const auto& [other, start] : block.tenants) {
      const Lifetime& b = buffers[other];
      EXPECT_TRUE(id == other || a.last < b.first || b.last < a.first || offset + a.bytes <= start ||
                  start + b.bytes <= offset);
    }
  }
}

TEST(MemoryPlan, NeverOverlapsTenantsOrRaisesThePeak) {
  std::size_t tenants = 0;
  for (unsigned seed = 0; seed < 1000; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
    const int steps = 1 + below(30);
    std::vector<bool> is_opaque;
    std::vector<std::size_t> needs;
    for (int step = 0; step < steps; ++step) {
      is_opaque.push_back(below(12) == 0);
      needs.push_back(is_opaque.back() ? below(40'000) : 0);
    }
    std::vector<Lifetime> buffers;
    for (int count = below(40); count > 0; --count) {
      const int first = std::max(below(steps + 4) - 4, Lifetime::before_the_call);
      const int last = std::min(first + below(first < 0 || below(6) == 0 ? steps + 2 : 3), steps);
      buffers.push_back(
          {std::size_t{300} << below(6), first, last, first >= 0 && last < steps && below(8) > 0});
    }

    const std::vector<Block> blocks = plan_blocks(buffers, is_opaque);
    for (const Block& block : blocks) {
      expect_apart(buffers, block);
      tenants += block.tenants.size();
    }
    for (Lifetime& input : buffers) {
      if (input.first == Lifetime::before_the_call && below(2) == 0)
        input.last = steps;  // The caller keeps it.
    }
    EXPECT_LE(peak_of(allocations_of(buffers, blocks), needs), peak_of(buffers, needs));
  }
  EXPECT_GT(tenants, 2000U);
}

TEST(MemoryPlan, PutsRepeatedLayersIntoAFewBlocks) {
  constexpr std::size_t unit = 4096;
  constexpr int layers = 24;
  std::vector<Lifetime> buffers;
  for (int step = 0; step < 4 * layers; step += 4) {
    buffers.push_back({3 * unit, step, step + 1, true});
    buffers.push_back({unit, step + 1, step + 3, true});
    buffers.push_back({4 * unit, step + 2, step + 3, true});
    buffers.push_back({unit, step + 3, step + 5, true});
  }
  const std::vector<Block> blocks = plan_blocks(buffers, std::vector<bool>(4 * layers + 2));
  EXPECT_LE(allocations_of(buffers, blocks).size(), 4U);
}

}  // namespace
}  // namespace warpweld
