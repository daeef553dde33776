#include "saved/manifest_checks.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/text.h"
#include "saved/graph_checks.h"

namespace warpweld::saved {
namespace {

void require(bool holds, std::string_view subject) {
  if (!holds) throw FormatError(concat("its manifest and its graph disagree on ", subject));
}

void check_weight(const Weight& weight, const Archive& archive) {
  require(!weight.names.empty(), "the name of a weight");
  std::vector<std::size_t> axes(archive.peek(weight.names.front()).shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  require(std::ranges::is_permutation(weight.order, axes), "the axes of " + weight.names.front());
}

void check_layout(const Weight& weight, const Entry& entry, const Node& input) {
  bool agrees = entry.dtype == traits(input.dtype).name && entry.shape.size() == input.shape.size();
  std::int64_t stride = 1;
  for (std::size_t i = entry.shape.size(); agrees && i-- > 0;) {
    const std::size_t axis = weight.order[i];
    const std::optional<std::int64_t> declared = strides_of(input)[axis].as_constant();
    agrees = input.shape[axis] == entry.shape[i] && declared &&
             (declared == stride || entry.shape[i] == 1 || entry.bytes.empty());
    if (!entry.bytes.empty()) stride *= entry.shape[i];
  }
  require(agrees, "the dtype or layout of " + weight.names.front());
}

void check_arguments(const Manifest& manifest, const Graph& graph, const Archive& archive) {
  for (const Weight& weight : manifest.weights) check_weight(weight, archive);
  const std::vector<const Node*> inputs = inputs_of(graph);
  require(manifest.tensors.size() == inputs.size(), "the number of tensors");
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const std::size_t argument = manifest.tensors[i];
    if (argument < manifest.inputs.size()) {
      require(manifest.inputs[argument].is_tensor, "which inputs are tensors");
    } else if (argument - manifest.inputs.size() < manifest.weights.size()) {
      const Weight& weight = manifest.weights[argument - manifest.inputs.size()];
      check_layout(weight, archive.peek(weight.names.front()), *inputs[i]);
    } else {
      require(!manifest.needs_pytorch.empty(), "the number of arguments");
    }
  }
}

void check_symbols(const Manifest& manifest, const Graph& graph) {
  require(std::ssize(manifest.symbols) == graph.symbol_count, "the number of symbols");
  for (const Symbol& symbol : manifest.symbols) {
    require(symbol.argument < manifest.inputs.size()
                ? manifest.inputs[symbol.argument].is_tensor == (symbol.source != Symbol::Source::Number)
                : !manifest.needs_pytorch.empty(),
            "where a symbol comes from");
  }
  for (const Condition& condition : manifest.conditions)
    require(is_of_symbols(condition.holds, graph.symbol_count), "a condition");
  for (const Expr& integer : manifest.integers)
    require(is_of_symbols(integer, graph.symbol_count), "an integer");
  require(!manifest.examples.empty(), "its examples");
  for (const auto& example : manifest.examples)
    require(std::ssize(example) == graph.symbol_count, "an example");
}

void check_tile_use(const TileUse& use, const Graph& graph, const Node& call) {
  const auto operands = static_cast<std::size_t>(
      std::ranges::count_if(call.operands, [&](NodeId id) { return is_resident(graph[id]); }));
  const auto is_known = [&](const Expr& e) {
    return is_of_symbols(e, static_cast<int>(call.as<op::External>()->sizes.size()));
  };
  bool agrees = true;
  for (const auto& [operand, window] : use.tensors) {
    agrees &= operand < operands;
    agrees &= !window || (window->shape.size() == window->strides.size() && is_known(window->offset) &&
                          std::ranges::all_of(window->shape, is_known) &&
                          std::ranges::all_of(window->strides, is_known));
  }
  for (const TileUse::Number& number : use.scalars) agrees &= is_known(number.integer.value_or(0));
  for (const TileUse::Written& written : use.written)
    agrees &= written.operand < operands && written.result >= 0 && written.result <= std::ssize(use.written);
  const std::size_t results = use.written.empty() ? use.outputs.size() : use.written.size() + 1;
  for (const Node& node : graph.nodes) {
    if (const auto* returned = node.as<op::Returned>();
        returned != nullptr && &graph[node.operands[0]] == &call)
      agrees &= std::cmp_less(returned->position, results);
  }
  require(agrees, "the arguments of a tile kernel");
}

void check_calls(const Manifest& manifest, const Graph& graph) {
  for (const Node& node : graph.nodes) {
    require(!node.is<op::HostScalar>() || !manifest.needs_pytorch.empty(), "the host's scalars");
    const auto* external = node.as<op::External>();
    if (external == nullptr) continue;
    require(external->call >= 0 && external->call < std::ssize(manifest.calls), "the number of calls");
    if (const std::optional<TileUse>& use = manifest.calls[external->call]) {
      check_tile_use(*use, graph, node);
    } else {
      require(!manifest.needs_pytorch.empty(), "whether it needs PyTorch");
    }
  }
}

}  // namespace

std::vector<const Node*> inputs_of(const Graph& graph) {
  std::vector<const Node*> inputs;
  for (const Node& node : graph.nodes) {
    if (node.is<op::Input>()) inputs.push_back(&node);
  }
  return inputs;
}

void check_manifest(const Manifest& manifest, const Graph& graph, const Archive& archive) {
  check_arguments(manifest, graph, archive);
  check_symbols(manifest, graph);
  check_calls(manifest, graph);
}

}  // namespace warpweld::saved
