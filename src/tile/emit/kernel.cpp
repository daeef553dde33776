// A kernel's parameters, block indices and buffers.
#include "tile/emit/kernel.h"

#include <algorithm>

#include "tile/emit/emitter.h"

namespace warpweld::tile {
namespace {

using namespace statement;

constexpr std::size_t longest_name = 48;
constexpr std::int64_t most_held_elements = 8192;

std::string letters_of(std::string_view name) {
  std::string letters;
  for (const char c : name.substr(0, longest_name)) {
    const bool is_letter = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
    if (is_letter || (!letters.empty() && ((c >= '0' && c <= '9') || c == '_'))) letters += c;
  }
  return letters.empty() ? "unnamed" : letters;
}

// A block's first two indices, given its number among those that share the third.
std::pair<Expr, Expr> place_in_panels(KernelBuilder& b, const BlockOrder& order,
                                      std::span<const Expr> extents, const Expr& in_plane) {
  const Expr &across = extents[order.by_rows ? 1 : 0], &along = extents[order.by_rows ? 0 : 1];
  const Expr per_panel = along * order.panel;
  const Expr first = b.define("panel", in_plane / per_panel * order.panel);
  const Expr rest = b.define("in_panel", in_plane % per_panel);
  Expr width = order.panel;
  if (across % order.panel != 0) {
    const Value remaining = b.integer(min(across - first, order.panel));
    width = b.as_index(b.constant("panel_width", b.index_type(), remaining), 1, order.panel);
  }
  const Expr place_across = first + rest % width, place_along = rest / width;
  return order.by_rows ? std::pair(place_along, place_across) : std::pair(place_across, place_along);
}

// The grid has one axis, which no size outgrows. Returns its extent.
Expr bind_blocks(Emitter& e) {
  const Function& function = e.draft.function;
  std::array<Expr, 3> extents = {1, 1, 1};
  for (std::size_t axis = 0; axis < function.grid.size(); ++axis)
    extents[axis] = max(as_expr(function.grid[axis]).value(), 0);
  const Expr blocks = product(extents), plane = extents[0] * extents[1];
  const Expr block = e.b.block_index(max(blocks, 1));
  const Expr in_plane = extents[2] == 1 ? block : e.b.define("in_plane", block % plane);
  std::array<Expr, 3> place = {extents[1] == 1 ? in_plane : in_plane % extents[0], in_plane / extents[0],
                               block / plane};

  if (function.order.panel > 1 && extents[0] != 1 && extents[1] != 1)
    std::tie(place[0], place[1]) = place_in_panels(e.b, function.order, extents, in_plane);
  constexpr std::string_view names[] = {"block_x", "block_y", "block_z"};
  for (int axis = 0; axis < 3; ++axis) {
    const bool is_trivial = extents[axis].as_constant().value_or(2) <= 1;
    e.axes[block_axis(axis)] =
        is_trivial ? 0
                   : e.b.as_index(e.b.constant(names[axis], e.b.index_type(), e.b.integer(place[axis])), 0,
                                  extents[axis] - 1);
  }
  return blocks;
}

void bind_threads(Emitter& e) {
  Expr rest = e.b.thread_index();
  for (int axis = 0; axis < 3; ++axis) {
    e.axes[thread_axis(axis)] = rest % e.draft.function.threads[axis];
    rest = rest / e.draft.function.threads[axis];
  }
  if (contains<Product, Fetch, Send, StartCopy>(e.draft.function.body) && e.draft.has_whole_warps()) {
    const Value warp =
        e.b.constant("warp", e.b.index_type(), e.b.function({"tile/scalars.cuh", "warp_index"})({}));
    e.warp = e.b.as_index(warp, 0, e.draft.threads() / warp_size - 1);
  }
}

// What does not fit in registers lies in local memory, which the driver sets aside for every possible thread.
int checked_count(const Buffer& buffer, std::int64_t count) {
  if (count > most_held_elements) {
    fail(buffer.location,
         concat("each thread would hold ", count, " elements of ", describe(buffer), ", and can hold ",
                most_held_elements, ". Use a smaller tile or more threads."));
  }
  return static_cast<int>(count);
}

Value declare(Emitter& e, BufferId id, Use use) {
  const Buffer& buffer = e.draft[id];
  const std::string name = identifier(buffer.name);
  const Type held = type_of(computed_as(buffer.dtype));
  switch (buffer.scope) {
    case Scope::Global: {
      const bool is_written = use == Use::Written;
      const Type type = concat(is_written ? "" : "const ", type_of(buffer.dtype), "*");
      if (buffer.viewed)
        return e.b.variable(name, type,
                            word("reinterpret_cast<" + type + ">")({e.buffers.at(*buffer.viewed)}));
      return e.b.parameter(name, type + (e.draft.is_restrict[index_of(id)] ? " __restrict__" : ""),
                           argument::Pointer{id, is_written});
    }
    case Scope::Shared:
      return e.b.shared_at(name, type_of(buffer.dtype), e.draft.shared.at(id).start,
                           e.draft.shared.at(id).bytes);
    case Scope::Fragment:
      return e.b.array(name, held, {checked_count(buffer, count_of(e.draft.layouts.at(id).slot))}, braces());
    default:
      return buffer.shape.empty()
                 ? e.b.variable(name, held, braces())
                 : e.b.array(name, held, {checked_count(buffer, e.draft.elements(id))}, braces());
  }
}

std::set<BufferId> find_unrounded_fragments(const Draft& draft) {
  std::set<BufferId> found;
  for_each_statement(draft.function.body, [&](const Statement& statement) {
    if (const auto* product = as<Product>(statement)) found.insert(product->gemm.c.buffer);
    const auto* store = as<Store>(statement);
    if (store == nullptr || draft[store->buffer].scope != Scope::Fragment) return;
    const Term& value = store->value;
    if (value->kind != TermKind::Load || value->dtype != draft[store->buffer].dtype ||
        !draft.in_memory(buffer_of(value)))
      found.insert(store->buffer);
  });
  return found;
}

}  // namespace

// No keyword and no name of src/device is one letter, or ends in an underscore.
std::string identifier(std::string_view name) {
  const std::string letters = letters_of(name);
  return letters.size() == 1 ? letters : letters.substr(0, letters.find_last_not_of('_') + 1) + "_";
}

Emitter::Emitter(const Draft& draft)
    : draft(draft),
      indices(draft),
      b(draft.index_dtype, draft.threads()),
      crew(draft.function.whole_block()),
      thread(b.thread_index()),
      unrounded_fragments(find_unrounded_fragments(draft)) {}

KernelSource emit_kernel(const Draft& draft) {
  const Function& function = draft.function;
  Emitter e(draft);
  const std::vector<Use> uses = buffer_uses(function);
  for (std::size_t id = 0; id < uses.size(); ++id) {
    if (uses[id] != Use::None)
      e.buffers.emplace(static_cast<BufferId>(id), declare(e, static_cast<BufferId>(id), uses[id]));
  }
  const Expr blocks = bind_blocks(e);
  bind_threads(e);
  emit_rings(e);
  emit_block(e, function.body);
  const std::string name = letters_of(function.name);
  KernelSource kernel = std::move(e.b).finish(name.ends_with("kernel") ? name : name + "_kernel",
                                              {.blocks = {blocks, 1, 1}}, function.resident_blocks);
  if (!function.prelude.empty())
    kernel.source = concat("#include \"tile/prelude.cuh\"\n", function.prelude, "\n", kernel.source);
  return kernel;
}

}  // namespace warpweld::tile
