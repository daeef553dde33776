#include "program/call_cache.h"

#include "runtime/fixtures.h"

namespace warpweld {
namespace {

TEST(CallCache, DropsOnlyTheBindingThatWasUsedLongestAgo) {
  Runtime runtime(settings_with_cache());
  const auto variant = std::make_shared<Variant>(Variant{.executor = runtime.executor(cpu_ordinal)});
  const auto key = [](std::int64_t size) { return std::array{size}; };
  CallCache cache(3);
  const auto remember = [&](std::int64_t size) {
    cache.remember(key(size), std::make_shared<Binding>(Binding{.variant = variant}));
  };
  for (const std::int64_t size : {1, 2, 3}) remember(size);
  cache.recall(key(1));
  remember(4);
  EXPECT_FALSE(cache.recall(key(2)));
  for (const std::int64_t size : {1, 3, 4}) EXPECT_TRUE(cache.recall(key(size))) << size;
}

}  // namespace
}  // namespace warpweld
