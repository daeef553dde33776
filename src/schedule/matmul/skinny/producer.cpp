#include "schedule/matmul/skinny/producer.h"

#include <algorithm>

#include "schedule/access.h"

namespace warpweld::matmul::skinny {

std::optional<std::vector<Expr>> point_that_stores(const Segment& producer, const Expr& offset,
                                                   const Facts& facts) {
  const Store& store = producer.stores.front();
  if (producer.stores.size() > 1 || producer.multiplies() || store.scatters || store.condition != 1 ||
      store.domain != producer.all())
    return {};
  std::vector<int> inner_first = producer.all().list();
  std::ranges::stable_sort(inner_first, {}, [&](int id) { return step_along(store.offset, id, facts); });

  std::vector<Expr> point(producer.extents.size());
  Expr dense, stride = 1;
  for (const int id : inner_first) {
    const Expr& extent = producer.extents[id];
    point[id] = id == inner_first.back() ? offset / stride : offset / stride % extent;
    dense += axis(id, extent) * stride;
    stride *= extent;
  }
  return dense == store.offset ? std::optional(std::move(point)) : std::nullopt;
}

}  // namespace warpweld::matmul::skinny
