#include "program/input_contract.h"

#include <algorithm>

#include "base/expr_evaluation.h"
#include "base/text.h"
#include "program/invocation.h"
#include "program/stack_arena.h"
#include "runtime/overlap.h"

namespace warpweld {
namespace {

std::string describe(const TensorLayout& layout) {
  return concat(layout.dtype, "[", join(layout.sizes, ", "), "] with strides [", join(layout.strides, ", "),
                "]");
}

OwnedLayout layout_of(const Node& resident, Symbols symbols) {
  return {resident.dtype, resident.shape, strides_of(resident), symbols};
}

bool differs_in_strides_alone(const TensorLayout& given, const TensorLayout& wanted) {
  return given.dtype == wanted.dtype && std::ranges::equal(given.sizes, wanted.sizes) &&
         !have_same_offsets(given, wanted);
}

StrideError::Strides strides_to_correct(std::span<const TensorView> inputs,
                                        std::span<const OwnedLayout> expected) {
  StrideError::Strides strides;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const TensorLayout wanted = expected[i].view();
    if (differs_in_strides_alone(inputs[i].layout, wanted))
      strides[i].assign(wanted.strides.begin(), wanted.strides.end());
  }
  return strides;
}

}  // namespace

InputContract::InputContract(const Graph& graph, std::span<const std::size_t> also_written,
                             Assumptions assumptions)
    : symbol_count_(graph.symbol_count), assumptions_(std::move(assumptions)) {
  const auto note_bounds = [&](std::span<const Expr> expressions) {
    for (const Expr& e : expressions) {
      for_each_variable(e, [&](const Variable& symbol) {
        if (symbol.lowest) lowest_values_[symbol.id] = symbol.lowest->constant_part();
      });
    }
  };
  for (const Node& node : graph.nodes) {
    note_bounds(node.shape);
    if (is_resident(node)) note_bounds(strides_of(node));
    if (const auto* input = node.as<op::Input>()) {
      const auto position = static_cast<std::size_t>(input->position);
      inputs_.resize(std::max(inputs_.size(), position + 1));
      inputs_[position] = &node;
      if (input->is_donated) updates_.push_back({&node, input->position});
    } else if (const auto* scalar = node.as<op::HostScalar>()) {
      scalar_count_ = std::max(scalar_count_, static_cast<std::size_t>(scalar->position) + 1);
    } else if (node.is<op::Update>() || node.is<op::Overwrite>()) {
      const Node& target = graph[node.is<op::Update>() ? node.operands.front() : node.operands.back()];
      if (const auto* owner = owner_of_memory(graph, target).as<op::Input>())
        updates_.push_back({&target, owner->position});
    }
  }
  written_.resize(inputs_.size());
  for (const Update& update : updates_) written_[static_cast<std::size_t>(update.input)] = true;
  for (const std::size_t input : also_written) written_.at(input) = true;
  writes_any_ = !updates_.empty() || !also_written.empty();

  std::vector<DeclaredLayout> layouts;
  layouts.reserve(inputs_.size());
  for (const Node* input : inputs_) layouts.push_back({input->shape, strides_of(*input)});
  sources_ = find_symbol_sources(layouts, {});
}

void InputContract::check_counts(std::span<const TensorView> inputs, std::size_t scalars) const {
  if (inputs.size() != inputs_.size() || scalars != scalar_count_) {
    throw UserError(concat("the program takes ", inputs_.size(), " tensors and ", scalar_count_,
                           " scalars, but was given ", inputs.size(), " and ", scalars, "."));
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const TensorLayout& layout = inputs[i].layout;
    const std::size_t rank = inputs_[i]->shape.size();
    if (layout.sizes.size() == rank && layout.strides.size() == rank) continue;
    throw UserError(concat("input ", i, " is ", describe(layout), ", but must have ", rank, " axes."));
  }
}

void InputContract::read_symbols(std::span<const TensorView> inputs,
                                 std::span<std::int64_t> zeroed_symbols) const {
  if (std::ssize(sources_) < symbol_count_) {
    throw UserError(
        "the inputs' sizes and strides do not determine every symbol, so the call must give their values.");
  }
  warpweld::read_symbols(sources_, inputs, zeroed_symbols);
}

void InputContract::check_assumptions(Symbols symbols) const {
  for (const auto& [holds, complaint] : assumptions_.conditions) {
    if (exact_value(holds, symbols).value_or(0) == 0) throw AssumptionError(complaint);
  }
  for (const Expr& integer : assumptions_.integers) {
    if (!exact_value(integer, symbols)) throw AssumptionError("an integer does not fit 64 bits");
  }
}

std::vector<OwnedLayout> InputContract::expected_layouts(Symbols symbols) const {
  for (const auto& [symbol, lowest] : lowest_values_) {
    const std::int64_t value = symbols[static_cast<std::size_t>(symbol)];
    if (value >= lowest) continue;
    throw UserError(concat("the symbol s", symbol, " is ", value,
                           " in this call, but was declared to be at least ", lowest, "."));
  }
  std::vector<OwnedLayout> layouts;
  layouts.reserve(inputs_.size());
  for (const Node* input : inputs_) {
    const TensorLayout layout = layouts.emplace_back(layout_of(*input, symbols)).view();
    if (has_negative_extent(layout)) {
      throw UserError(concat("input ", layouts.size() - 1, " is ", describe(layout),
                             ", but no size or stride may be negative."));
    }
  }
  for (const Update& update : updates_) {
    const OwnedLayout target = layout_of(*update.target, symbols);
    if (!may_overlap_itself(target.view())) continue;
    throw OverlapError(concat("input ", update.input, " is written as ", describe(target.view()),
                              ", where several elements may share one address. Pass a contiguous copy."));
  }
  return layouts;
}

// An optimizer has hundreds of inputs, so only neighbours in memory are compared.
void InputContract::check_overlap(std::span<const TensorView> inputs) const {
  if (!writes_any_) return;
  StackArena<1024> arena;
  std::pmr::vector<std::pair<std::uintptr_t, std::size_t>> starts(&arena);
  starts.reserve(inputs.size());
  for (const TensorView& input : inputs)
    starts.emplace_back(reinterpret_cast<std::uintptr_t>(input.data), starts.size());
  std::ranges::sort(starts);

  for (auto first = starts.begin(); first != starts.end(); ++first) {
    const std::uintptr_t end = first->first + spanned_bytes(inputs[first->second].layout);
    for (auto later = first + 1; later != starts.end() && later->first < end; ++later) {
      std::size_t written = first->second, other = later->second;
      if (!written_[written]) std::swap(written, other);
      if (!written_[written] || !may_overlap(inputs[written], inputs[other])) continue;
      throw OverlapError(concat("input ", written, " is written, and may share memory with input ", other,
                                ", but the program was built for separate tensors."));
    }
  }
}

void check_layouts(std::span<const TensorView> inputs, std::span<const OwnedLayout> expected) {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const TensorView& input = inputs[i];
    const TensorLayout wanted = expected[i].view();
    if (input.layout.dtype != wanted.dtype || !have_same_offsets(input.layout, wanted)) {
      const std::string message = concat("input ", i, " is ", describe(input.layout),
                                         ", but the program was built for ", describe(wanted), ".");
      if (differs_in_strides_alone(input.layout, wanted))
        throw StrideError(message, strides_to_correct(inputs, expected));
      throw UserError(message);
    }
    if (const int bytes = size_of(input.layout.dtype); !starts_on_multiple(input, bytes)) {
      throw UserError(concat("input ", i, " is ", input.layout.dtype,
                             ", but its address is not a multiple of ", bytes, "."));
    }
  }
}

}  // namespace warpweld
