#include "schedule/attention/cache.h"

#include <algorithm>

#include "base/device.h"
#include "schedule/access.h"

namespace warpweld::attention {
namespace {

constexpr int size_axis = 3;

class Matcher {
 public:
  explicit Matcher(const Segment& segment) : segment_(segment) {}

  TermId without_checks(TermId id) {
    for (; segment_[id].as<term::AfterChecks>() != nullptr; id = segment_[id].operands.front())
      checks.insert(checks.end(), segment_[id].operands.begin() + 1, segment_[id].operands.end());
    return id;
  }

  // The load of an e4m3 or an e5m2 that the term is. Every wider float holds all their values.
  std::optional<TermId> float8_behind(TermId id) {
    id = without_checks(id);
    const Term& term = segment_[id];
    if (term.as<term::Cast>() != nullptr && is_float(term.dtype) && !is_float8(term.dtype))
      return float8_behind(term.operands.front());
    const bool is_signed_float8 = term.dtype == DType::Float8E4M3 || term.dtype == DType::Float8E5M2;
    return term.as<term::Load>() != nullptr && is_signed_float8 ? std::optional(id) : std::nullopt;
  }

  // The two factors of a float32 product that the term rounds: first the one that differs along a row.
  std::optional<std::pair<TermId, TermId>> rounded_product(TermId id) {
    if (segment_[id].as<term::Cast>() == nullptr) return {};
    const Term& product = segment_[without_checks(segment_[id].operands.front())];
    const auto* elementwise = product.as<term::Elementwise>();
    if (elementwise == nullptr || elementwise->op != ScalarOp::Mul || product.dtype != DType::Float32)
      return {};
    const TermId a = product.operands.front(), b = product.operands.back();
    return segment_[a].axes.contains(size_axis) ? std::pair(a, b) : std::pair(b, a);
  }

  std::vector<TermId> checks;

 private:
  const Segment& segment_;
};

Expr start_of_row(const Cache& cache) {
  return at_start_of(Axes::only(size_axis), cache.segment[cache.element].as<term::Load>()->offset);
}

}  // namespace

std::vector<TermId> Cache::needed() const {
  std::vector<TermId> roots = checks;
  roots.push_back(element);
  if (scale) roots.push_back(*scale);
  return needed_for(segment, roots, {});
}

std::optional<Cache> as_cache(Segment segment, TermId value, DType dtype) {
  Matcher matcher(segment);
  value = matcher.without_checks(value);
  if (segment[value].dtype != dtype) return {};
  std::optional<TermId> element = value, scale;
  if (const auto factors = matcher.rounded_product(value)) {
    element = matcher.float8_behind(factors->first);
    scale = factors->second;
  } else if (segment[value].as<term::Load>() == nullptr) {
    element = matcher.float8_behind(value);
  }
  if (!element) return {};

  const term::Load& load = *segment[*element].as<term::Load>();
  const auto varies_along_rows = [&](TermId id) { return segment[id].axes.contains(size_axis); };
  if (load.condition != 1 || stride_of(load.offset, Role::Axis, size_axis) != 1 ||
      (scale && varies_along_rows(*scale)) || std::ranges::any_of(matcher.checks, varies_along_rows))
    return {};
  return Cache{std::move(segment), *element, scale, std::move(matcher.checks)};
}

bool has_aligned_rows(const Cache& cache, Facts& facts) {
  const int unit = vector_bytes / size_of(cache.dtype());
  return cache.size() % unit == 0 && is_aligned(start_of_row(cache), unit, facts);
}

}  // namespace warpweld::attention
