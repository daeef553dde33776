#include "fusion/residence.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"
#include "base/expr_complexity.h"
#include "graph/rewrite.h"
#include "schedule/segment.h"

namespace warpweld {
namespace {

constexpr std::size_t most_inlined_pieces = 6;   // Each costs every element a select.
constexpr std::size_t most_packed_weights = 16;  // In a word.
constexpr std::size_t most_inlined_terms = 160;
constexpr int load_cost = 2;
constexpr int spare_cost = 24;  // Instructions for an element that hide behind its traffic.
constexpr int byte_cost = 10;   // Instructions that a GPU runs in the time that it moves a byte.
constexpr std::int64_t launch_cost = 1 << 26;  // Instructions that a GPU runs in the time of a launch.

// A path of views is known by its hash. A collision only makes a cost look lower.
std::uint64_t extend_view_path(std::uint64_t path, NodeId view) { return path * 1000003 + index_of(view); }

// What computing a value inline takes: the nodes behind it, each once for each path of views that reaches it.
class Recipe {
 public:
  void add(NodeId id, int cost, int element_bytes, std::int64_t elements) {
    steps_.try_emplace({id, 0}, Step{cost, element_bytes, elements});
  }
  void add(const Recipe& other) {
    steps_.insert(other.steps_.begin(), other.steps_.end());
    indices_.insert(other.indices_.begin(), other.indices_.end());
    note_reduction(other.reduced_elements_);
  }
  void add_index(std::vector<Expr> index) { indices_.insert(std::move(index)); }
  // Adds nothing, and says so, if one of the source's indices would grow too large.
  bool add_indices_through(const op::View& view, const Recipe& source) {
    std::set<std::vector<Expr>> all;
    for (const std::vector<Expr>& index : source.indices_) {
      std::optional<std::vector<Expr>> composed = compose(index, view.index);
      if (!composed) return false;
      all.insert(*std::move(composed));
    }
    indices_.merge(all);
    return true;
  }
  void note_reduction(std::int64_t elements) { reduced_elements_ = std::max(reduced_elements_, elements); }
  void add_through(NodeId view, std::int64_t elements, const Recipe& source) {
    note_reduction(source.reduced_elements_);
    // A statistic that is spread over its data again is computed once for a row, in the kernel that reduces
    // it.
    const bool is_statistic = elements == source.reduced_elements_ && source.most_elements() * 16 <= elements;
    for (auto [key, step] : source.steps_) {
      step.elements = std::min(step.elements, elements);
      if (is_statistic && step.element_bytes == 0) step.cost = 0;
      steps_.try_emplace({key.first, extend_view_path(key.second, view)}, step);
    }
  }

  std::size_t size() const { return steps_.size(); }
  std::int64_t reduced_elements() const {
    return reduced_elements_;
  }  // By the largest reduction whose result it loads.
  int cost() const {
    int total = 0;
    for (const auto& [key, step] : steps_) total += step.cost;
    return total;
  }
  std::int64_t bytes_loaded() const {
    std::int64_t total = 0;
    for (const auto& [key, step] : steps_) total += step.element_bytes * step.elements;
    return total;
  }

 private:
  struct Step {
    int cost;
    int element_bytes;  // 0 unless it is a load.
    std::int64_t elements;
  };
  std::int64_t most_elements() const {
    std::int64_t most = 0;
    for (const auto& [key, step] : steps_) most = std::max(most, step.elements);
    return most;
  }

  std::map<std::pair<NodeId, std::uint64_t>, Step> steps_;
  std::set<std::vector<Expr>> indices_;  // Of its views, iotas and conditions, in the value's coordinates.
  std::int64_t reduced_elements_ = 0;
};

bool is_computed(const Node& node) {
  return node.is<op::Elementwise>() || node.is<op::Cast>() || node.is<op::Choose>() ||
         node.is<op::Result>() || (node.is<op::View>() && !is_plain_view(node));
}

// If many use such a node, it is its operand that should be stored.
bool adds_nothing(const Graph& graph, const Node& node) {
  return is_plain_view(node) ||
         (node.is<op::Cast>() && size_of(node.dtype) > size_of(graph[node.operands.front()].dtype));
}

// How the rest of the graph uses a node.
struct Demand {
  std::optional<NodeId> context;  // The loop or the view in which it is evaluated, if there is only one.
  bool is_shared = false;
  std::int64_t evaluations = 0;  // By the largest view of it.
  bool is_written_back = false;  // To an input, which must wait for all who read the old contents.
  bool makes_factor = false;     // Of a matrix product.
  std::optional<NodeId> home;
};

std::vector<Demand> find_demands(const Graph& graph, const Facts& facts) {
  std::vector<Demand> demands(graph.nodes.size());
  std::vector<bool> may_be_overwritten(graph.nodes.size());
  for (std::size_t i = graph.nodes.size(); i-- > 0;) {
    const Node& node = graph.nodes[i];
    const auto id = static_cast<NodeId>(i);
    Demand& own = demands[i];
    // Memory that is written again can be the home only of a value that nothing else reads.
    if (own.context && !own.is_shared && graph[*own.context].is<op::Store>() &&
        graph[*own.context].operands.front() == id)
      own.home = own.context;
    const auto* external = node.as<op::External>();
    for (std::size_t k = 0; k < node.operands.size(); ++k) {
      const std::size_t operand = index_of(node.operands[k]);
      Demand& demand = demands[operand];
      const bool inherits = is_computed(node) && !own.is_shared && !(node.is<op::View>() && k == 0);
      const NodeId context = inherits ? own.context.value_or(id) : id;
      demand.is_shared |=
          demand.context.value_or(context) != context || (adds_nothing(graph, node) && own.is_shared);
      demand.context = context;
      if (node.is<op::View>() && k == 0) {
        demand.evaluations = std::max({demand.evaluations, own.evaluations, facts.hint(product(node.shape))});
      }
      const bool passes_on =
          is_computed(node) || is_plain_view(node) || node.is<op::Store>() || node.is<op::Window>();
      demand.makes_factor |= is_matmul(node) || (passes_on && own.makes_factor);
      demand.is_written_back |= node.is<op::Update>() && k == 1;
      if ((external != nullptr && external->has_effects) ||
          (node.is<op::Overwrite>() && k + 1 == node.operands.size()) ||
          (node.is<op::Window>() && may_be_overwritten[i])) {
        may_be_overwritten[operand] = true;
      }
      if (node.is<op::Store>() && !may_be_overwritten[i]) demand.home = id;
    }
  }
  return demands;
}

std::optional<Pieces> as_pieces(const Node& node) {
  const auto* choose = node.as<op::Choose>();
  if (choose == nullptr) return {};
  Pieces pieces{axes_in(choose->conditions.front()).last(), {0}};
  if (pieces.axis < 0) return {};
  for (const Expr& condition : choose->conditions) {
    const Atom* test = condition.as_atom();
    if (test == nullptr || test->kind != AtomKind::NonNegative) return {};
    const Expr end = test->left + axis(pieces.axis, node.shape[pieces.axis]) + 1;
    if (!on_host(end)) return {};
    pieces.boundaries.push_back(end);
  }
  pieces.boundaries.push_back(node.shape[pieces.axis]);
  return pieces;
}

// A loop for each piece pays if there are many. Or if the whole is stored anyway, and the pieces, but for
// one, can then be stored by the kernels that normalise them.
std::optional<Pieces> choose_pieces(const Node& node, const Demand& demand,
                                    const std::vector<Recipe>& recipes, const Facts& facts) {
  // The codes of a packed word, stacked again. Each lane of a vector has its own, so no select is left.
  const bool is_unpacking = demand.makes_factor && !is_float(node.dtype) &&
                            node.operands.size() <= most_packed_weights && !node.shape.empty() &&
                            node.shape.back() == std::ssize(node.operands);
  const bool has_many = node.operands.size() > most_inlined_pieces && !is_unpacking;
  std::optional<Pieces> pieces = has_many || demand.home ? as_pieces(node) : std::nullopt;
  if (!pieces || has_many) return pieces;
  std::size_t others = 0;
  for (std::size_t k = 0; k < node.operands.size(); ++k) {
    // Padding looks like a concatenation, but an amount that is dynamic may turn out to crop.
    if (!provably_nonnegative(pieces->boundaries[k + 1] - pieces->boundaries[k])) return {};
    const std::int64_t reduced = recipes[index_of(node.operands[k])].reduced_elements();
    others += reduced > 0 && reduced == facts.hint(product(pieces->shape_of(k, node.shape))) ? 0 : 1;
  }
  return others <= 1 ? pieces : std::nullopt;
}

bool is_worth_storing(const Node& node, const Demand& demand, const Recipe& recipe, std::int64_t elements) {
  if (node.is<op::Result>() || recipe.size() > most_inlined_terms) return true;
  const int cost = recipe.cost();
  const bool is_broadcast = demand.evaluations >= 2 * elements;
  // The pieces of a concatenation are evaluated only a few times each, which may cost less than a round trip
  // through memory. The margin is for costs that are counted for each element, but shared by a vector.
  const std::int64_t saved = (cost - spare_cost) * demand.evaluations,
                     round_trip = 2 * elements * size_of(node.dtype) * byte_cost;
  if (is_broadcast && saved > 2 * round_trip && cost * demand.evaluations > launch_cost) return true;
  // Loading the stored value would move as many bytes as loading what it is made of.
  const bool is_cheap = cost <= spare_cost && recipe.bytes_loaded() * 4 <= elements * size_of(node.dtype) * 5;
  return demand.is_shared && !is_cheap;
}

Recipe recipe_of_load(const Graph& graph, NodeId id, const Facts& facts) {
  const Node& node = graph[id];
  Recipe recipe;
  recipe.add(id, load_cost, size_of(node.dtype), facts.hint(product(node.shape)));
  if (node.is<op::Result>() && graph[node.operands.front()].is<op::Reduce>())
    recipe.note_reduction(facts.hint(product(graph[graph[node.operands.front()].operands.front()].shape)));
  return recipe;
}

bool can_inline(const Node& node) {
  return (is_computed(node) && !node.is<op::Result>()) || is_plain_view(node);
}

// The parts of attention's scores that its kernels must compute themselves: all that depends on the products,
// and of a formula all that would take memory in proportion to queries times keys.
std::vector<bool> find_inline_scores(const Graph& graph, const Facts& facts) {
  std::vector<bool> is_inline(graph.nodes.size());
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    const bool inherits = !node.is<op::Attention>() && std::ranges::any_of(node.operands, [&](NodeId id) {
      return is_inline[index_of(id)];
    });
    if (inherits && !can_inline(node)) throw InternalError("the products of attention are used outside it");
    is_inline[i] = node.is<op::Products>() || inherits;
  }
  std::vector<std::int64_t> table_size(graph.nodes.size());  // Of the formula that a node is part of.
  for (std::size_t i = graph.nodes.size(); i-- > 0;) {
    const Node& node = graph.nodes[i];
    if (const auto* attention = node.as<op::Attention>(); attention != nullptr && attention->is_formula) {
      const Shape& shape = graph[node.operands[op::Attention::Score]].shape;
      for (const auto part : {op::Attention::Score, op::Attention::Visible, op::Attention::Slope})
        table_size[index_of(node.operands[part])] = facts.hint(shape[2] * shape[3]);
    }
    if (table_size[i] == 0 || !can_inline(node) || facts.hint(product(node.shape)) < table_size[i]) continue;
    is_inline[i] = true;
    for (const NodeId operand : node.operands) table_size[index_of(operand)] = table_size[i];
  }
  return is_inline;
}

}  // namespace

Shape Pieces::shape_of(std::size_t piece, Shape whole) const {
  whole[axis] = boundaries[piece + 1] - boundaries[piece];
  return whole;
}

std::vector<Residence> choose_residences(const Graph& graph, const Facts& facts) {
  const std::vector<Demand> demands = find_demands(graph, facts);
  const std::vector<bool> is_inline = find_inline_scores(graph, facts);
  std::vector<Residence> residences(graph.nodes.size());
  std::vector<Recipe> recipes(graph.nodes.size());
  const auto keep_in_memory = [&](std::size_t i, const std::optional<Pieces>& pieces) {
    if (!is_resident(graph.nodes[i])) residences[i] = {true, demands[i].home, pieces};
    recipes[i] = recipe_of_load(graph, static_cast<NodeId>(i), facts);
  };
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    const auto id = static_cast<NodeId>(i);
    const std::int64_t elements = facts.hint(product(node.shape));
    Recipe& recipe = recipes[i];
    if (const auto* view = node.as<op::View>()) {
      const std::size_t source = index_of(node.operands.front());
      if (!recipe.add_indices_through(*view, recipes[source]) && !is_inline[source])
        keep_in_memory(source, {});
      recipe.add_through(id, elements, recipes[source]);
      recipe.add_index(view->index);
    }
    if (const auto* iota = node.as<op::Iota>()) recipe.add_index({iota->value});
    if (const auto* choose = node.as<op::Choose>()) recipe.add_index(choose->conditions);
    if (is_computed(node)) {
      for (const NodeId operand : std::span(node.operands).subspan(node.is<op::View>() ? 1 : 0)) {
        recipe.add(recipes[index_of(operand)]);
      }
      const auto* elementwise = node.as<op::Elementwise>();
      recipe.add(id, elementwise != nullptr ? traits(elementwise->op).cost : 1, 0, elements);
    }

    const Demand& demand = demands[i];
    const std::optional<Pieces> pieces = choose_pieces(node, demand, recipes, facts);
    if (is_resident(node) || is_matmul(node) || demand.is_written_back ||
        (is_computed(node) && !is_inline[i] && (pieces || is_worth_storing(node, demand, recipe, elements))))
      keep_in_memory(i, pieces);
  }
  return residences;
}

}  // namespace warpweld
