// Random expressions against plain arithmetic at every point of their variables. --gtest_random_seed draws
// others.
#include "base/expr.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <random>

#include "base/divisor.h"
#include "base/expr_evaluation.h"
#include "base/expr_internal.h"
#include "base/text.h"

namespace warpweld {
namespace {

using Int = std::int64_t;

// A size n, and coordinates below n, 4 and 6.
using Point = std::array<Int, 4>;

const std::vector<Point>& points() {
  static const std::vector<Point> all = [] {
    std::vector<Point> made;
    for (const Int n : {1, 2, 5}) {
      for (Int k = 0; k < n * 24; ++k) made.push_back({n, k / 24, k / 6 % 4, k % 6});
    }
    return made;
  }();
  return all;
}

Int value_at(const Expr& e, const Point& point) {
  const Replacement replacement = [&](const Variable& v) {
    return Expr(point[v.role == Role::Axis ? v.id + 1 : 0]);
  };
  return substitute(e, replacement).as_constant().value();
}

Int floor_div(Int a, Int b) { return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0); }

// An expression, with the value that it should have at each point.
struct Sample {
  Expr expr;
  std::string text;
  std::vector<Int> values;
};

Sample constant(Int value) { return {value, concat(value), std::vector<Int>(points().size(), value)}; }

Sample coordinate(int which) {
  const Expr variables[] = {symbol(0), axis(0, symbol(0)), axis(1, 4), axis(2, 6)};
  Sample sample{variables[which], concat("nijk"[which])};
  for (const Point& point : points()) sample.values.push_back(point[which]);
  return sample;
}

struct Operator {
  const char* name;
  Expr (*symbolic)(const Expr&, const Expr&);
  Int (*plain)(Int, Int);
  bool divides = false;
};

const Operator operators[] = {
    {"+", operator+, [](Int a, Int b) { return a + b; }},
    {"+", operator+, [](Int a, Int b) { return a + b; }},
    {"-", operator-, [](Int a, Int b) { return a - b; }},
    {"*", operator*, [](Int a, Int b) { return a * b; }},
    {"/", operator/, floor_div, true},
    {"%", operator%, [](Int a, Int b) { return a - floor_div(a, b) * b; }, true},
    {"min", min, [](Int a, Int b) { return std::min(a, b); }},
    {"max", max, [](Int a, Int b) { return std::max(a, b); }},
    {"<", less, [](Int a, Int b) { return Int{a < b}; }},
    {"==", equal, [](Int a, Int b) { return Int{a == b}; }},
};

Sample random_sample(std::mt19937& random, int depth) {
  if (depth == 0)
    return random() % 3 == 0 ? constant(static_cast<Int>(random() % 13) - 4)
                             : coordinate(static_cast<int>(random() % 4));
  const Operator& op = operators[random() % std::size(operators)];
  const Sample a = random_sample(random, depth - 1);
  Sample b = random_sample(random, static_cast<int>(random() % depth));
  if (op.divides && std::ranges::count(b.values, 0) > 0) b = constant(static_cast<Int>(random() % 8) + 1);
  Sample result{op.symbolic(a.expr, b.expr), concat("(", a.text, " ", op.name, " ", b.text, ")")};
  for (std::size_t i = 0; i < points().size(); ++i)
    result.values.push_back(op.plain(a.values[i], b.values[i]));
  return result;
}

TEST(Expr, KeepsItsValueWhenSimplifiedAndStaysWithinItsBounds) {
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  for (int trial = 0; trial < 3000; ++trial) {
    const Sample sample = random_sample(random, 1 + trial % 4);
    const std::optional<Expr> low = lowest(sample.expr), high = highest(sample.expr);
    const bool nonnegative = provably_nonnegative(sample.expr);
    SCOPED_TRACE(concat(sample.text, " became ", sample.expr));
    for (std::size_t i = 0; i < points().size(); ++i) {
      const Point& point = points()[i];
      const Int value = sample.values[i];
      ASSERT_EQ(value_at(sample.expr, point), value) << join(point, ", ");
      ASSERT_LE(low ? evaluate(*low, point) : value, value) << join(point, ", ");
      ASSERT_GE(high ? evaluate(*high, point) : value, value) << join(point, ", ");
      ASSERT_TRUE(!nonnegative || value >= 0) << join(point, ", ");
    }
  }
}

// The offsets of a tensor's elements, as an expression of its coordinates and listed in order. Sizes may hold
// two symbols.
class Viewed {
 public:
  Viewed(std::vector<Expr> shape, std::array<Int, 2> symbols) : shape_(std::move(shape)), symbols_(symbols) {
    offset_ = flatten(coordinates(shape_), shape_);
    for (Int i = 0; i < number(product(shape_)); ++i) listed_.push_back(i);
  }

  void apply_random_view(std::mt19937& random) {
    const std::size_t along = random() % shape_.size(), other = random() % shape_.size();
    const Expr size = shape_[along];
    const Int amount = 1 + static_cast<Int>(random() % 4);
    std::vector<Expr> shape = shape_;
    const auto moved = [&](const std::function<Expr(const Expr&)>& source) {
      view(shape, [&](std::vector<Expr> at) { return at[along] = source(at[along]), at; });
    };
    switch (random() % 8) {
      case 0: return moved([&](const Expr& at) { return size - 1 - at; });
      case 1: return moved([&](const Expr& at) { return (at + amount) % size; });
      case 2: return moved([&](const Expr& at) { return max(min(at + 2 - amount, size - 1), 0); });
      case 3:
        shape[along] = ceil_div(size, amount);
        return moved([&](const Expr& at) { return at * amount; });
      case 4:
        std::swap(shape[along], shape[other]);
        return view(shape, [&](std::vector<Expr> at) { return std::swap(at[along], at[other]), at; });
      default:
        if (const auto rest = exact_quotient(size, amount)) {
          shape[along] = *rest;
          shape[other] *= amount;
        }
        std::ranges::shuffle(shape, random);
        return view(shape,
                    [&](const std::vector<Expr>& at) { return unflatten(flatten(at, shape), shape_); });
    }
  }

  void check() const {
    const std::optional<Expr> low = lowest(offset_), high = highest(offset_);
    for (Int i = 0; i < std::ssize(listed_); ++i) {
      ASSERT_EQ(number(offset_, unflatten(i, shape_)), listed_[i]) << offset_ << " at element " << i;
      ASSERT_LE(low ? number(*low) : 0, listed_[i]) << offset_;
      ASSERT_GE(high ? number(*high) : listed_[i], listed_[i]) << offset_;
    }
  }

 private:
  static std::vector<Expr> coordinates(const std::vector<Expr>& shape) {
    std::vector<Expr> at;
    at.reserve(shape.size());
    for (const Expr& size : shape) at.push_back(axis(static_cast<int>(at.size()), size));
    return at;
  }
  static Expr flatten(const std::vector<Expr>& at, const std::vector<Expr>& shape) {
    Expr position;
    for (std::size_t i = 0; i < shape.size(); ++i) position = position * shape[i] + at[i];
    return position;
  }
  static std::vector<Expr> unflatten(Expr position, const std::vector<Expr>& shape) {
    std::vector<Expr> at(shape.size());
    for (std::size_t i = shape.size(); i-- > 0; position = position / shape[i]) at[i] = position % shape[i];
    return at;
  }

  // Plain arithmetic, so that nothing is simplified on the way.
  Int number(const Expr& e, const std::vector<Expr>& point = {}) const {
    Int total = e.constant_part();
    for (const Monomial& monomial : e.monomials()) {
      Int term = monomial.coefficient;
      for (const AtomPtr& atom : monomial.factors) {
        if (atom->on_host) {
          term *= evaluate(Expr(atom), symbols_);
        } else if (atom->kind == AtomKind::Variable) {
          term *= number(point[atom->variable.id]);
        } else {
          term *= evaluate(make_atom(atom->kind, number(atom->left, point), number(atom->right, point)), {});
        }
      }
      total += term;
    }
    return total;
  }

  void view(const std::vector<Expr>& shape,
            const std::function<std::vector<Expr>(std::vector<Expr>)>& source) {
    std::vector<Int> listed(number(product(shape)));
    std::vector<Expr> sizes = shape;
    for (Expr& size : sizes) size = number(size);
    for (Int i = 0; i < std::ssize(listed); ++i)
      listed[i] = listed_.at(number(flatten(source(unflatten(i, sizes)), shape_)));
    offset_ = substitute(offset_, Role::Axis, source(coordinates(shape)));
    listed_ = std::move(listed);
    shape_ = shape;
  }

  std::vector<Expr> shape_;
  std::array<Int, 2> symbols_;
  Expr offset_;
  std::vector<Int> listed_;
};

TEST(Expr, FollowsChainsOfViewsToTheRightElements) {
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  const Expr sizes[] = {1, 2, 3, 4, 4, 6, 8, 12, symbol(0), symbol(1), symbol(0) * 2, symbol(1) + 1};
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<Expr> shape(2 + trial % 2);
    for (Expr& size : shape) size = sizes[random() % std::size(sizes)];
    Viewed tensor(shape, {1 + trial % 3, 1 + trial % 5});
    for (int step = 0; step < 4; ++step) tensor.apply_random_view(random);
    ASSERT_NO_FATAL_FAILURE(tensor.check()) << "trial " << trial;
  }
}

TEST(Expr, UsesTheBoundsOfCoordinatesToUndoAReshape) {
  const Expr n = symbol(0), row = axis(0, 7), column = axis(1, n);
  EXPECT_EQ((row * n + column) / n, row);
  EXPECT_EQ((row * n + column) % n, column);
}

TEST(Expr, IsExactBeyond64BitsOrSaysThatItIsNot) {
  constexpr Int most = std::numeric_limits<Int>::max();
  const Expr n = symbol(0);
  const Int values[] = {3'000'000};
  EXPECT_EQ(exact_value(n * n * n / 1'000'000'000'000, values), 27'000'000);
  EXPECT_EQ(exact_value(n * n * n, values), std::nullopt);
  EXPECT_EQ(at_most(most, axis(0, 6) - axis(1, 5)), 0);
  EXPECT_THROW(n * most * 2, std::overflow_error);
}

TEST(Divisor, DividesExactlyAtTheEdgesOfItsRange) {
  constexpr Int most = 0x7fffffff;
  for (const Int value : std::initializer_list<Int>{1, 2, 3, 7, 77, 4095, 4096, 50257, (1 << 30) + 1, most}) {
    const Divisor<int> divisor = make_divisor(static_cast<int>(value));
    for (const Int n : {Int{0}, value - 1, value, most / value * value - 1, most / value * value, most}) {
      EXPECT_EQ(((n * divisor.multiplier >> 32) + n) >> divisor.shift, n / value) << n << " / " << value;
    }
  }
}

}  // namespace
}  // namespace warpweld
