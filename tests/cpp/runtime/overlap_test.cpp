#include "runtime/overlap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>
#include <vector>

namespace warpweld {
namespace {

struct Strided {
  DType dtype;
  std::int64_t offset;
  std::vector<std::int64_t> sizes, strides;

  TensorView view() const {
    return {reinterpret_cast<std::byte*>(4096 + offset * size_of(dtype)), {dtype, sizes, strides}};
  }

  std::multiset<std::int64_t> bytes() const {
    std::vector<std::int64_t> elements = {offset};
    for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
      std::vector<std::int64_t> more;
      for (const std::int64_t element : elements) {
        for (std::int64_t i = 0; i < sizes[axis]; ++i) more.push_back(element + i * strides[axis]);
      }
      elements = more;
    }
    std::multiset<std::int64_t> all;
    for (const std::int64_t element : elements) {
      for (int byte = 0; byte < size_of(dtype); ++byte) all.insert(element * size_of(dtype) + byte);
    }
    return all;
  }
};

Strided random_tensor(std::mt19937& random) {
  const auto below = [&](unsigned limit) { return static_cast<std::int64_t>(random() % limit); };
  constexpr DType dtypes[] = {DType::UInt8, DType::Float16, DType::Float32};
  Strided tensor = {dtypes[below(3)], below(20), {}, {}};
  for (std::int64_t rank = below(4); rank > 0; --rank) {
    tensor.sizes.push_back(below(5));
    tensor.strides.push_back(below(14));
  }
  return tensor;
}

TEST(Overlap, AgreesWithListingEveryByteOfSmallTensors) {
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  for (int trial = 0; trial < 10'000; ++trial) {
    const Strided a = random_tensor(random), b = random_tensor(random);
    const std::multiset<std::int64_t> in_a = a.bytes(), in_b = b.bytes();
    const bool overlap = std::ranges::any_of(in_a, [&](std::int64_t byte) { return in_b.contains(byte); });
    ASSERT_EQ(may_overlap(a.view(), b.view()), overlap) << "trial " << trial;
    const bool repeats = std::ranges::adjacent_find(in_a) != in_a.end();
    ASSERT_TRUE(may_overlap_itself(a.view().layout) || !repeats) << "trial " << trial;
  }
}

TEST(Overlap, NeverMissesASharedByteOfLargeSparseTensors) {
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  const auto sparse = [&] {
    Strided tensor = random_tensor(random);
    tensor.offset *= 101;
    for (std::int64_t& size : tensor.sizes) size *= 3;
    for (std::int64_t& stride : tensor.strides) stride = static_cast<std::int64_t>(random() % 5000);
    return tensor;
  };
  int overlaps = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const Strided a = sparse(), b = sparse();
    const std::multiset<std::int64_t> in_b = b.bytes();
    if (std::ranges::none_of(a.bytes(), [&](std::int64_t byte) { return in_b.contains(byte); })) continue;
    ++overlaps;
    ASSERT_TRUE(may_overlap(a.view(), b.view()) && may_overlap(b.view(), a.view())) << "trial " << trial;
  }
  EXPECT_GT(overlaps, 20);
}

TEST(Overlap, TellsApartLargeTensorsThatInterleave) {
  constexpr std::int64_t rows = 1 << 24;
  const auto columns = [](std::int64_t first) {
    return Strided{DType::Float32, first, {rows, 500}, {1000, 1}};
  };
  EXPECT_FALSE(may_overlap(columns(0).view(), columns(500).view()));
  EXPECT_TRUE(may_overlap(columns(0).view(), columns(499).view()));
  const auto alternate = [](std::int64_t first) {
    return Strided{DType::Float16, first, {rows, 64}, {128, 2}};
  };
  EXPECT_FALSE(may_overlap(alternate(0).view(), alternate(1).view()));
  EXPECT_TRUE(may_overlap(alternate(0).view(), alternate(2).view()));
}

TEST(Overlap, FindsRepeatsInExpandedTensorsButNotInPermutedOrSlicedOnes) {
  const auto repeats = [](const Strided& tensor) { return may_overlap_itself(tensor.view().layout); };
  EXPECT_TRUE(repeats({DType::UInt8, 0, {4, 3}, {0, 1}}));
  EXPECT_FALSE(repeats({DType::UInt8, 0, {1, 3}, {0, 1}}));
  EXPECT_FALSE(repeats({DType::Float32, 0, {3, 5, 4}, {1, 24, 6}}));
}

}  // namespace
}  // namespace warpweld
