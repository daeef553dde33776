// A node is *wide* if it follows from a huge product column by column. A *sink* uses a wide node up: it
// reduces it, or multiplies it with another matrix. Each band computes its share of the sinks and adds it to
// their totals.
#include "fusion/bands.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <utility>

#include "base/integers.h"
#include "graph/builder.h"
#include "graph/rewrite.h"
#include "schedule/matmul/operands.h"

namespace warpweld {
namespace {

constexpr int none = -1;
constexpr std::int64_t band_unit = 256, most_bands = 64, most_rows = std::int64_t{1} << 24;

// With fewer columns for each element of K, the float32 totals would be nearly as large as the product.
constexpr std::int64_t least_columns_per_depth = 6;

// The columns of each band, if the node is a product that is worth cutting.
std::optional<std::int64_t> band_columns(const Graph& graph, const Node& node, const Target& target) {
  if (!node.is<op::Matmul>() || node.shape.size() != 2) return {};
  const std::int64_t columns = node.shape[1].as_constant().value_or(0);
  const std::int64_t depth = target.facts.hint(graph[node.operands.front()].shape.back());
  if (columns < std::max(least_columns_per_depth * depth, 2 * band_unit)) return {};
  const std::int64_t column_bytes = size_of(node.dtype), limit = target.device.band_bytes;
  if (!target.facts.at_least(node.shape[0] * columns * column_bytes, 2 * limit)) return {};
  const std::int64_t fitting = limit / column_bytes / target.facts.bound(node.shape[0], 1, most_rows);
  const std::int64_t bands = std::min(divide_up(columns, std::max({fitting, depth, band_unit})), most_bands);
  return divide_up(columns, bands * band_unit) * band_unit;
}

// The axis of a plain view that is, one for one, this axis of its source.
int axis_through(const Graph& graph, const Node& node, int source_axis) {
  const auto* view = node.as<op::View>();
  if (view == nullptr || !view->extents.empty()) return none;
  const Expr& extent = graph[node.operands.front()].shape[source_axis];
  for (int own = 0; own < std::ssize(node.shape); ++own) {
    const auto has_own = [&](const Expr& coordinate) { return mentions(coordinate, Role::Axis, own); };
    if (node.shape[own] == extent && view->index[source_axis] == axis(own, extent) &&
        std::ranges::count_if(view->index, has_own) == 1)
      return own;
  }
  return none;
}

// Only contiguous rows, and the matrix that they form or its transpose.
int axis_in_memory(const Graph& graph, const Node& node, int source_axis) {
  const Node& source = graph[node.operands.front()];
  if (source_axis != std::ssize(source.shape) - 1) return none;
  if (node.is<op::Store>()) return strides_of(node) == contiguous_strides(node.shape) ? source_axis : none;
  if (node.shape.size() != 2 || node.as<op::Window>()->offset != 0 ||
      product(node.shape) != product(source.shape))
    return none;
  for (const int own : {0, 1}) {
    if (node.shape[own] == source.shape.back() && strides_of(node)[own] == 1 &&
        strides_of(node)[1 - own] == node.shape[own])
      return own;
  }
  return none;
}

struct Region {
  std::vector<int> axes;  // By node: where a wide one has the product's columns.
  std::set<NodeId> sinks;

  int axis_of(NodeId id) const { return axes[index_of(id)]; }
};

bool is_sink(const Node& node, const Region& region) {
  if (const auto* reduce = node.as<op::Reduce>())
    return reduce->reducer == Reducer::MaxAndSumExp || traits(reduce->reducer).results == 1;
  return node.is<op::Matmul>() && node.shape.size() == 2 && node.operands.size() == 2 &&
         (region.axis_of(node.operands[0]) == none) != (region.axis_of(node.operands[1]) == none);
}

// None if some use of the products needs all columns at once.
std::optional<Region> find_region(const Graph& graph, const std::set<NodeId>& products) {
  Region region;
  for (const Node& node : graph.nodes) {
    const auto id = static_cast<NodeId>(region.axes.size());
    const auto* call = node.as<op::External>();
    const bool may_change_factors = node.is<op::Overwrite>() || (call != nullptr && call->is_barrier);
    if (may_change_factors && id > *products.begin()) return {};
    std::set<int> axes;
    for (const NodeId operand : node.operands) axes.insert(region.axis_of(operand));
    axes.erase(none);
    int own = none;
    if (products.contains(id)) {
      own = axes.empty() ? 1 : none;
    } else if (axes.size() == 1) {
      own = is_arithmetic(node)                             ? *axes.begin()
            : node.is<op::Store>() || node.is<op::Window>() ? axis_in_memory(graph, node, *axes.begin())
                                                            : axis_through(graph, node, *axes.begin());
    }
    if (own == none && !axes.empty()) {
      if (!is_sink(node, region)) return {};
      region.sinks.insert(id);
    }
    region.axes.push_back(own);
  }
  const bool is_returned =
      std::ranges::any_of(graph.outputs, [&](NodeId id) { return region.axis_of(id) != none; });
  return is_returned || region.sinks.empty() ? std::nullopt : std::optional(region);
}

// The part of some nodes that lies in one band.
class Band {
 public:
  Band(const Graph& graph, const Region& region, const std::vector<NodeId>& moved, GraphBuilder& builder,
       std::int64_t first, std::int64_t count)
      : graph_(graph), region_(region), moved_(moved), b_(builder), first_(first), count_(count) {}

  NodeId of(NodeId id, int along) {
    const auto [known, is_new] = parts_.try_emplace({id, along});
    if (is_new) known->second = cut(id, along);
    return known->second;
  }

 private:
  // Any arithmetic is repeated rather than sliced, or what all bands read would be stored whole.
  NodeId cut(NodeId id, int along) {
    Node node = graph_[id];
    const bool is_wide = region_.axis_of(id) != none;
    node.shape[along] = count_;
    if (is_arithmetic(node)) {
      for (NodeId& operand : node.operands) operand = of(operand, along);
    } else if (is_wide && node.is<op::Matmul>()) {
      node.operands[0] = moved_[index_of(node.operands[0])];
      node.operands[1] = of(node.operands[1], 1);
      if (node.operands.size() > 2) node.operands[2] = of(node.operands[2], 0);
    } else if (is_wide && node.is<op::Store>()) {
      return b_.store(of(node.operands.front(), along), matmul::aligned_strides(node.shape));
    } else if (is_wide && node.is<op::Window>()) {
      std::vector<Expr> strides(2, 1);
      strides[1 - along] = matmul::aligned_strides({1, count_}).front();
      return b_.window(of(node.operands.front(), region_.axis_of(node.operands.front())), node.shape, strides,
                       0);
    } else if (is_resident(node)) {
      return b_.window(moved_[index_of(id)], node.shape, strides_of(node), first_ * strides_of(node)[along]);
    } else if (!cut_view(graph_[id], along, node)) {
      return b_.slice(moved_[index_of(id)], along, first_, count_);
    }
    return b_.add(std::move(node));
  }

  bool cut_view(const Node& whole, int along, Node& part) {
    auto* view = std::get_if<op::View>(&part.op);
    for (int source_axis = 0; view != nullptr && source_axis < std::ssize(view->index); ++source_axis) {
      if (axis_through(graph_, whole, source_axis) != along) continue;
      part.operands.front() = of(part.operands.front(), source_axis);
      for (Expr& coordinate : view->index)
        coordinate = substitute(coordinate, Role::Axis, coordinates(part.shape));
      return true;
    }
    return false;
  }

  const Graph& graph_;
  const Region& region_;
  const std::vector<NodeId>& moved_;
  GraphBuilder& b_;
  const std::int64_t first_, count_;
  std::map<std::pair<NodeId, int>, NodeId> parts_;
};

class BandCutter {
 public:
  BandCutter(const Graph& graph, Region region, std::int64_t columns, std::int64_t band_columns)
      : graph_(graph),
        region_(std::move(region)),
        columns_(columns),
        band_columns_(band_columns),
        b_(graph.symbol_count),
        moved_(graph.nodes.size()) {}

  // Sinks wait for each other, so that they can share the bands. One that needs another's total starts a new
  // sweep.
  Graph run() && {
    std::set<NodeId> waiting;
    for (std::size_t i = 0; i < graph_.nodes.size(); ++i) {
      const auto id = static_cast<NodeId>(i);
      const Node& node = graph_[id];
      const bool is_sink = region_.sinks.contains(id);
      bool waits =
          std::ranges::any_of(node.operands, [&](NodeId operand) { return waiting.contains(operand); });
      if ((waits && is_sink) || node.is<op::External>()) {
        sweep(std::exchange(waiting, {}));
        waits = false;
      }
      if (waits || is_sink) {
        waiting.insert(id);
      } else {
        move(id);
      }
      if (id == *region_.sinks.rbegin()) sweep(std::exchange(waiting, {}));
    }
    return drop_dead_nodes(simplify(std::move(b_).finish(renamed(graph_.outputs, moved_))));
  }

 private:
  // A sink's results so far: totals, or pieces to be joined along an axis.
  struct Progress {
    std::vector<std::vector<NodeId>> results;
    int joined_axis = none;
  };

  void move(NodeId id) {
    const Node& node = graph_[id];
    if (region_.axis_of(id) != none) return;
    const auto sink = node.is<op::Result>() ? results_.find(node.operands.front()) : results_.end();
    moved_[index_of(id)] = sink != results_.end() ? sink->second[node.as<op::Result>()->position]
                                                  : b_.add(with_operands(node, moved_));
  }

  void sweep(const std::set<NodeId>& waiting) {
    std::map<NodeId, Progress> sinks;
    for (const NodeId id : waiting) {
      if (region_.sinks.contains(id)) sinks[id];
    }
    for (std::int64_t first = 0; first < columns_ && !sinks.empty(); first += band_columns_) {
      Band band(graph_, region_, moved_, b_, first, std::min(band_columns_, columns_ - first));
      for (auto& [id, progress] : sinks) {
        b_.set_origin(graph_[id].origin);
        graph_[id].is<op::Reduce>() ? reduce(graph_[id], band, progress)
                                    : multiply(graph_[id], band, progress);
      }
      b_.add({op::Fence{}});
    }
    for (const auto& [id, progress] : sinks) finish(id, progress);
    for (const NodeId id : waiting) {
      if (!sinks.contains(id)) move(id);
    }
  }

  void finish(NodeId sink, const Progress& progress) {
    b_.set_origin(graph_[sink].origin);
    std::vector<NodeId>& results = results_[sink];
    for (const std::vector<NodeId>& pieces : progress.results)
      results.push_back(progress.joined_axis == none ? pieces.back()
                                                     : b_.concatenate(pieces, progress.joined_axis));
    moved_[index_of(sink)] = b_.cast(results.front(), graph_[sink].dtype);
  }

  void keep(const std::vector<NodeId>& results, Progress& progress) {
    progress.results.resize(results.size());
    for (std::size_t k = 0; k < results.size(); ++k)
      progress.results[k].push_back(b_.store(results[k], contiguous_strides(b_[results[k]].shape)));
  }

  void reduce(const Node& node, Band& band, Progress& progress) {
    const op::Reduce& op = *node.as<op::Reduce>();
    const int along = region_.axis_of(node.operands.front());
    std::vector<NodeId> results = b_.reduce(band.of(node.operands.front(), along), op.reducer, op.axes);
    if (!std::ranges::binary_search(op.axes, along)) {
      progress.joined_axis =
          along - static_cast<int>(std::ranges::lower_bound(op.axes, along) - op.axes.begin());
    } else if (!progress.results.empty()) {
      results = merged(op.reducer, progress, results);
    }
    keep(results, progress);
  }

  std::vector<NodeId> merged(Reducer reducer, const Progress& earlier, const std::vector<NodeId>& own) {
    const NodeId before = earlier.results.front().back();
    const ScalarOp op = reducer == Reducer::Sum       ? ScalarOp::Add
                        : reducer == Reducer::Product ? ScalarOp::Mul
                        : reducer == Reducer::Min     ? ScalarOp::Minimum
                                                      : ScalarOp::Maximum;
    const NodeId first = b_.apply(op, {before, own.front()});
    if (reducer != Reducer::MaxAndSumExp) return {first};
    const auto rescaled = [&](NodeId peak, NodeId sum) {
      return b_.apply(
          ScalarOp::Mul,
          {sum, b_.apply(ScalarOp::Exp, {b_.apply(ScalarOp::Sub, {finite(peak), finite(first)})})});
    };
    const NodeId earlier_sum = rescaled(before, earlier.results.back().back());
    return {first, b_.apply(ScalarOp::Add, {earlier_sum, rescaled(own.front(), own.back())})};
  }

  // An infinite peak counts as the largest number, as it does in device/reducers.cuh.
  NodeId finite(NodeId peak) {
    const DType dtype = b_[peak].dtype;
    const double largest =
        dtype == DType::Float32 ? std::numeric_limits<float>::max() : std::numeric_limits<double>::max();
    const NodeId above = b_.apply(ScalarOp::Fmax, {peak, b_.constant(-largest, dtype)});
    return b_.apply(ScalarOp::Fmin, {above, b_.constant(largest, dtype)});
  }

  void multiply(const Node& node, Band& band, Progress& progress) {
    const int side = region_.axis_of(node.operands[0]) != none ? 0 : 1;
    const int along = region_.axis_of(node.operands[side]);
    const bool sums_columns = along != side;
    std::array<NodeId, 2> factors{};
    factors[side] = band.of(node.operands[side], along);
    factors[1 - side] =
        sums_columns ? band.of(node.operands[1 - side], side) : moved_[index_of(node.operands[1 - side])];
    NodeId result = b_.matmul(factors[0], factors[1], {}, sums_columns ? DType::Float32 : node.dtype,
                              node.as<op::Matmul>()->allows_tf32);
    if (!sums_columns) {
      progress.joined_axis = side;
    } else if (!progress.results.empty()) {
      result = b_.apply(ScalarOp::Add, {progress.results.front().back(), result});
    }
    keep({result}, progress);
  }

  const Graph& graph_;
  const Region region_;
  const std::int64_t columns_, band_columns_;
  GraphBuilder b_;
  std::vector<NodeId> moved_;
  std::map<NodeId, std::vector<NodeId>> results_;  // Of sinks.
};

}  // namespace

std::optional<Graph> in_bands(const Graph& graph, const Target& target) {
  struct Alike {
    std::set<NodeId> products;
    std::int64_t band_columns = 0;
  };
  std::map<std::int64_t, Alike, std::greater<>> by_columns;
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    const std::optional<std::int64_t> band = band_columns(graph, graph.nodes[i], target);
    if (!band) continue;
    Alike& alike = by_columns[graph.nodes[i].shape[1].constant_part()];
    alike.products.insert(static_cast<NodeId>(i));
    alike.band_columns = *band;
  }
  for (const auto& [columns, alike] : by_columns) {
    if (std::optional<Region> region = find_region(graph, alike.products))
      return BandCutter(graph, *std::move(region), columns, alike.band_columns).run();
  }
  return {};
}

}  // namespace warpweld
