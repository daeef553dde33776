#include "base/expr_complexity.h"

#include <algorithm>
#include <stdexcept>

#include "base/expr_parts.h"

namespace warpweld {
namespace {

constexpr int most_complex_index = 160;

int complexity(std::span<const Expr> index) {
  int total = 0;
  for (const Expr& coordinate : index) total += warpweld::complexity(coordinate);
  return total;
}

}  // namespace

int complexity(const Expr& e) {
  if (on_host(e)) return 0;
  int total = 0;
  for (const auto& [device, factor] : host_factors(e)) {
    if (device == 1) continue;
    for (const AtomPtr& atom : device.monomials().front().factors)
      total += 1 + complexity(atom->left) + complexity(atom->right);
  }
  return total;
}

std::optional<std::vector<Expr>> compose(std::span<const Expr> index, std::span<const Expr> point) {
  std::vector<Expr> composed;
  try {
    for (const Expr& coordinate : index) composed.push_back(substitute(coordinate, Role::Axis, point));
  } catch (const std::overflow_error&) {
    return {};
  }
  // One that is no larger than its parts is never refused, since keeping those apart would gain nothing.
  if (complexity(composed) > std::max(most_complex_index, complexity(index) + complexity(point))) return {};
  return composed;
}

}  // namespace warpweld
