#include "tile/fitting.h"

#include <algorithm>

namespace warpweld::tile {
namespace {

// Where the digits of a loop move an access.
struct Image {
  Layout digits;           // Slots that move it nowhere, or not by fixed steps, are left out.
  std::vector<Expr> rest;  // The indices in the first thread.
};

std::optional<Image> image_of(const Layout& loop, Counters counters, const Touch& touch) {
  std::vector<Digit> digits = loop.thread;
  digits.insert(digits.end(), loop.slot.begin(), loop.slot.end());
  const auto value_of = [&](int id) { return variable({Role::Local, id, 0, digits[id].base - 1}); };
  std::vector<Expr> point(counters.size());
  for (int id = 0; id < std::ssize(digits); ++id) {
    if (digits[id].axis != no_axis) point[digits[id].axis] += value_of(id) * digits[id].weight;
  }
  Image image;
  for (const Expr& index : touch.indices) {
    image.rest.push_back(substitute(index, [&](const warpweld::Variable& v) -> std::optional<Expr> {
      const auto counter = std::ranges::find(counters, v.id, counter_axis);
      if (v.role != Role::Axis || counter == counters.end()) return {};
      return point[counter - counters.begin()];
    }));
  }

  for (int id = 0; id < std::ssize(digits); ++id) {
    Digit moved{digits[id].base};
    bool is_regular = true;
    for (int axis = 0; axis < std::ssize(image.rest); ++axis) {
      const std::int64_t step =
          stride_of(image.rest[axis], Role::Local, id).value_or(-1).as_constant().value_or(-1);
      if (step == 0) continue;
      is_regular = is_regular && step > 0 && moved.axis == no_axis;
      moved = {moved.base, axis, step};
    }
    if (id >= std::ssize(loop.thread)) {
      if (is_regular && moved.axis != no_axis) image.digits.slot.push_back(moved);
      continue;
    }
    if (!is_regular) return {};
    image.digits.thread.push_back(moved);
    if (moved.axis != no_axis) image.rest[moved.axis] = image.rest[moved.axis] - value_of(id) * moved.weight;
  }
  return image;
}

}  // namespace

Layout pull_back(const Layout& fragment, const Touch& touch, Counters counters, const Shape& extents) {
  std::vector<int> counter_of(touch.indices.size(), no_axis);
  for (std::size_t axis = 0; axis < counter_of.size(); ++axis) {
    for (int i = 0; i < std::ssize(counters); ++i) {
      if (stride_of(touch.indices[axis], Role::Axis, counter_axis(counters[i])) == Expr(1) &&
          std::ranges::count(counter_of, i) == 0)
        counter_of[axis] = i;
    }
  }
  const auto pulled = [&](const Digit& digit) {
    const int axis = digit.axis == no_axis ? no_axis : counter_of[digit.axis];
    return axis == no_axis ? Digit{digit.base} : Digit{digit.base, axis, digit.weight};
  };
  Layout loop;
  std::ranges::transform(fragment.thread, std::back_inserter(loop.thread), pulled);
  std::ranges::transform(fragment.slot, std::back_inserter(loop.slot), pulled);
  std::erase_if(loop.slot, [&](const Digit& digit) {
    return digit.axis == no_axis || digit.weight >= extents[digit.axis];
  });
  return loop;
}

std::optional<Layout> push_forward(const Layout& loop, Counters counters, const Touch& touch,
                                   const Shape& shape) {
  std::optional<Image> image = image_of(loop, counters, touch);
  if (!image || !complete(image->digits, shape)) return {};
  return std::move(image->digits);
}

bool fits(const Layout& loop, Counters counters, const Touch& touch, const Layout& fragment) {
  const std::optional<Image> image = image_of(loop, counters, touch);
  if (!image || image->digits.thread != fragment.thread) return false;
  for (std::size_t i = 0; touch.writes && i < loop.thread.size(); ++i) {
    if (fragment.thread[i].axis == no_axis && loop.thread[i].axis != no_axis) return false;
  }
  return std::ranges::all_of(merged(fragment.thread), [&](const Digit& digit) {
    return digit.axis == no_axis || image->rest[digit.axis] / digit.weight % digit.base == 0;
  });
}

}  // namespace warpweld::tile
