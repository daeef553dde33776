#include "base/expr_complexity.h"

#include "base/expr_internal.h"

namespace warpweld {
namespace {

constexpr int most_complex_index = 160;

// About as many operations as a kernel needs to compute it, if it shares none.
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

int complexity(std::span<const Expr> index) {
  int total = 0;
  for (const Expr& coordinate : index) total += complexity(coordinate);
  return total;
}

}  // namespace

std::optional<std::vector<Expr>> compose(std::span<const Expr> index, std::span<const Expr> point) {
  return unless_it_overflows([&]() -> std::optional<std::vector<Expr>> {
    std::vector<Expr> composed;
    for (const Expr& coordinate : index) composed.push_back(substitute(coordinate, Role::Axis, point));
    // One that is no larger than its parts is never refused, since keeping those apart would gain nothing.
    const int size = complexity(composed);
    if (size > most_complex_index && size > complexity(index) + complexity(point)) return {};
    return composed;
  });
}

}  // namespace warpweld
