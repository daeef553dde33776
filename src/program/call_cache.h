// What a program keeps from call to call: its variants, and a binding for each key that it has seen lately.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "program/binding.h"

namespace warpweld {

// Thread-safe. Compiling holds no lock: threads that need the same variant at once each make it, and share
// its kernels.
class CallCache {
 public:
  using Key = std::span<const std::int64_t>;  // All that selects a binding.

  explicit CallCache(std::size_t most_bindings) : most_bindings_(most_bindings) {}

  std::shared_ptr<const Binding> recall(Key key) const;  // Null if there is none.

  // A new binding, of the oldest variant that suits the call. Null if none does.
  std::shared_ptr<const Binding> bind(const Executor& executor, Symbols symbols,
                                      const std::vector<OwnedLayout>& inputs,
                                      const std::vector<bool>& is_restrict = {}) const;

  // Keeps the binding and its variant. Returns the key's binding, which may be one that another thread kept
  // first.
  std::shared_ptr<const Binding> remember(Key key, const std::shared_ptr<const Binding>& binding);

  // Drops these variants and their bindings.
  void forget(const std::function<bool(const Variant&)>& is_unfit);

  std::size_t variant_count() const;

 private:
  struct HashBytes : std::hash<std::string_view> {
    using is_transparent = void;
  };

  struct Kept {
    std::shared_ptr<const Binding> binding;
    mutable std::uint64_t last_use;
  };

  const std::size_t most_bindings_;

  mutable std::mutex mutex_;                              // Guards what follows.
  std::vector<std::shared_ptr<const Variant>> variants_;  // Oldest first.
  std::unordered_map<std::string, Kept, HashBytes, std::equal_to<>> bindings_;
  mutable std::uint64_t uses_ = 0;
};

}  // namespace warpweld
