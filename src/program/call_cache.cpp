#include "program/call_cache.h"

#include <algorithm>

namespace warpweld {
namespace {

constexpr std::size_t most_variants = 256;

std::string_view bytes_of(CallCache::Key key) {
  return {reinterpret_cast<const char*>(key.data()), key.size_bytes()};
}

}  // namespace

std::shared_ptr<const Binding> CallCache::recall(Key key) const {
  const std::lock_guard lock(mutex_);
  const auto known = bindings_.find(bytes_of(key));
  if (known == bindings_.end()) return nullptr;
  known->second.last_use = ++uses_;
  return known->second.binding;
}

std::shared_ptr<const Binding> CallCache::bind(const Executor& executor, Symbols symbols,
                                               const std::vector<OwnedLayout>& inputs,
                                               const std::vector<bool>& is_restrict) const {
  std::unique_lock lock(mutex_);
  const std::vector<std::shared_ptr<const Variant>> variants = variants_;
  lock.unlock();
  for (const auto& variant : variants) {
    if (&variant->executor != &executor || variant->is_restrict != is_restrict) continue;
    if (auto binding = bind_variant(variant, symbols, inputs)) return binding;
  }
  return nullptr;
}

std::shared_ptr<const Binding> CallCache::remember(Key key, const std::shared_ptr<const Binding>& binding) {
  const std::lock_guard lock(mutex_);
  if (std::ranges::count(variants_, binding->variant) == 0) variants_.push_back(binding->variant);
  if (variants_.size() > most_variants) variants_.erase(variants_.begin());
  if (bindings_.size() == most_bindings_) {  // Freeing them all would take as long as many calls.
    bindings_.erase(
        std::ranges::min_element(bindings_, {}, [](const auto& entry) { return entry.second.last_use; }));
  }
  return bindings_.try_emplace(std::string(bytes_of(key)), Kept{binding, ++uses_}).first->second.binding;
}

void CallCache::forget(const std::function<bool(const Variant&)>& is_unfit) {
  const std::lock_guard lock(mutex_);
  std::erase_if(variants_, [&](const auto& variant) { return is_unfit(*variant); });
  std::erase_if(bindings_, [&](const auto& entry) { return is_unfit(*entry.second.binding->variant); });
}

std::size_t CallCache::variant_count() const {
  const std::lock_guard lock(mutex_);
  return variants_.size();
}

}  // namespace warpweld
