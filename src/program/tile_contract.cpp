#include "program/tile_contract.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/device.h"
#include "base/text.h"
#include "base/wrapping.h"
#include "tile/walk.h"

namespace warpweld {
namespace {

constexpr std::int64_t typical_size = 1024;

std::string quoted(const std::string& name) { return concat("'", name, "'"); }

std::string tuple_text(std::span<const std::int64_t> numbers) {
  return concat("(", join(numbers, ", "), numbers.size() == 1 ? ",)" : ")");
}

std::size_t phase_symbol_of(const tile::Buffer& buffer) {
  return static_cast<std::size_t>(buffer.phase.as_atom()->variable.id);
}

bool holds_integer(DType dtype, std::int64_t value) {
  return dtype == DType::Bool || wrapped(value, dtype) == value;
}

bool is_same_view(const TensorView& a, const TensorView& b) {
  return a.data == b.data && size_of(a.layout.dtype) == size_of(b.layout.dtype) &&
         have_same_offsets(a.layout, b.layout);
}

}  // namespace

TileContract::TileContract(TileDefinition definition, std::vector<std::size_t> outputs)
    : definition_(std::move(definition)), outputs_(std::move(outputs)), written_(definition_.tensors.size()) {
  for (const tile::Function& kernel : definition_.kernels) {
    const std::vector<tile::Use> uses = tile::buffer_uses(kernel);
    for (std::size_t i = 0; i < written_.size(); ++i)
      written_[i] = written_[i] || uses[i] == tile::Use::Written;
  }

  std::vector<DeclaredLayout> declared;
  for (std::size_t i = 0; i < definition_.tensors.size(); ++i) {
    if (std::ranges::count(outputs_, i) > 0) continue;
    for (std::size_t earlier = 0; earlier < inputs_.size(); ++earlier) {
      if (written_[i] || written_[inputs_[earlier]]) pairs_.push_back({earlier, inputs_.size()});
    }
    inputs_.push_back(i);
    declared.push_back({definition_.tensors[i].buffer.shape, definition_.tensors[i].buffer.strides});
  }

  std::set<int> given;
  for (const TileScalar& scalar : definition_.scalars) {
    if (scalar.symbol) given.insert(*scalar.symbol);
  }
  sources_ = find_symbol_sources(declared, given);
  check_symbols_are_determined();
}

void TileContract::check_symbols_are_determined() const {
  std::vector<bool> known(definition_.symbols.size());
  for (const SymbolSource& source : sources_) known[static_cast<std::size_t>(source.symbol)] = true;
  for (const TileTensor& tensor : definition_.tensors) known[phase_symbol_of(tensor.buffer)] = true;
  for (const TileScalar& scalar : definition_.scalars) {
    if (scalar.symbol) known[static_cast<std::size_t>(*scalar.symbol)] = true;
  }
  for (std::size_t id = 0; id < known.size(); ++id) {
    if (known[id]) continue;
    tile::fail(definition_.location,
               concat("no argument of a call tells the symbolic size ", quoted(definition_.symbols[id].name),
                      ". Make it a size of an input, or add an integer parameter of that name."));
  }
}

std::vector<std::int64_t> TileContract::check(std::span<const TensorView> inputs,
                                              std::span<const Scalar> scalars) const {
  std::vector<std::int64_t> symbols(definition_.symbols.size());
  for (std::size_t i = 0; i < scalars.size(); ++i) {
    if (const auto symbol = definition_.scalars[i].symbol)
      symbols[static_cast<std::size_t>(*symbol)] = std::get<std::int64_t>(scalars[i]);
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    check_form(i, inputs);
    symbols[phase_symbol_of(input(i).buffer)] =
        static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(inputs[i].data) % vector_bytes);
  }
  read_symbols(sources_, inputs, symbols);
  for (std::size_t i = 0; i < inputs.size(); ++i) check_layout(i, inputs[i].layout, symbols);
  check_values(symbols);
  return symbols;
}

void TileContract::check_form(std::size_t position, std::span<const TensorView> inputs) const {
  const tile::Buffer& declared = input(position).buffer;
  const TensorView& given = inputs[position];
  const auto refuse = [&](const auto&... parts) {
    tile::fail(declared.location, concat("argument ", quoted(declared.name), parts...));
  };
  if (given.ordinal != inputs.front().ordinal) {
    refuse(" is on ", place_name(given.ordinal), ", but ", quoted(input(0).buffer.name), " is on ",
           place_name(inputs.front().ordinal), ". All must be on one device.");
  }
  if (given.layout.dtype != declared.dtype)
    refuse(" has dtype ", given.layout.dtype, ", but is declared as ", declared.dtype, ".");
  if (given.layout.sizes.size() != declared.shape.size()) {
    refuse(" has shape ", tuple_text(given.layout.sizes), ", but is declared with shape ",
           input(position).shape_text, ".");
  }
  if (!starts_on_multiple(given, size_of(declared.dtype)))
    refuse(" is ", declared.dtype, ", but its address is not a multiple of ", size_of(declared.dtype), ".");
  if (given.data == nullptr && spanned_bytes(given.layout) != 0) refuse(" has elements, but no memory.");
}

void TileContract::check_layout(std::size_t position, const TensorLayout& given, Symbols symbols) const {
  const tile::Buffer& declared = input(position).buffer;
  const OwnedLayout owned(declared.dtype, declared.shape, declared.strides, symbols);
  const TensorLayout expected = owned.view();
  for (std::size_t axis = 0; axis < given.sizes.size(); ++axis) {
    if (given.sizes[axis] == expected.sizes[axis]) continue;
    tile::fail(declared.location,
               concat("argument ", quoted(declared.name), " has shape ", tuple_text(given.sizes),
                      ", but is declared with shape ", input(position).shape_text,
                      origins({&declared.shape[axis], 1}, symbols), "."));
  }
  if (have_same_offsets(given, expected)) return;
  tile::fail(declared.location,
             concat("argument ", quoted(declared.name), " has strides ", tuple_text(given.strides),
                    ", but is declared with strides ", tuple_text(expected.strides),
                    ". Pass a contiguous copy, or declare a T.StridedTensor with symbolic strides."));
}

// Where the symbols of these expressions got their values.
std::string TileContract::origins(std::span<const Expr> expressions, Symbols symbols) const {
  std::set<int> ids;
  for (const Expr& e : expressions)
    for_each_variable(e, [&](const Variable& symbol) { ids.insert(symbol.id); });
  if (ids.empty()) return "";
  return ", and " + join(ids, ", and ", [&](int id) {
           const auto at = static_cast<std::size_t>(id);
           const auto source = std::ranges::find(sources_, id, &SymbolSource::symbol);
           std::string value = concat(quoted(definition_.symbols[at].name), " is ", symbols[at]);
           if (source == sources_.end()) return value;
           return concat(value, source->is_stride ? " by stride " : " by axis ", source->axis, " of ",
                         quoted(input(source->input).buffer.name));
         });
}

void TileContract::check_values(Symbols symbols) const {
  for (const TileScalar& scalar : definition_.scalars) {
    if (!scalar.symbol) continue;
    const std::int64_t value = symbols[static_cast<std::size_t>(*scalar.symbol)];
    if (holds_integer(scalar.dtype, value)) continue;
    tile::fail(scalar.location, concat("argument ", quoted(scalar.name), " is ", value, ", which ",
                                       scalar.dtype, " cannot hold."));
  }
  for (const SymbolSource& source : sources_) {
    const auto id = static_cast<std::size_t>(source.symbol);
    const TileSymbol& symbol = definition_.symbols[id];
    if (symbols[id] >= 0 && holds_integer(symbol.dtype, symbols[id])) continue;
    const tile::Buffer& declared = input(source.input).buffer;
    tile::fail(
        declared.location,
        concat("argument ", quoted(declared.name), " makes ", quoted(symbol.name), " ", symbols[id],
               symbols[id] < 0 ? ", but no size or stride may be negative."
                               : concat(", which ", symbol.dtype, " cannot hold. Declare it as int64.")));
  }
  for (const TileTensor& tensor : definition_.tensors) {
    const tile::Buffer& declared = tensor.buffer;
    const OwnedLayout owned(declared.dtype, declared.shape, declared.strides, symbols);
    const TensorLayout layout = owned.view();
    if (!has_negative_extent(layout)) continue;
    tile::fail(declared.location,
               concat(quoted(declared.name), " would have shape ", tuple_text(layout.sizes), " and strides ",
                      tuple_text(layout.strides), ", but none may be negative."));
  }
  for (const TileRequirement& requirement : definition_.requirements) {
    if (evaluate(requirement.condition, symbols) != 0) continue;
    tile::fail(requirement.location,
               concat(requirement.message, origins({&requirement.condition, 1}, symbols), "."));
  }
}

std::vector<std::int64_t> TileContract::typical_symbols() const {
  std::vector<std::int64_t> symbols(definition_.symbols.size(), typical_size);
  for (const TileTensor& tensor : definition_.tensors) symbols[phase_symbol_of(tensor.buffer)] = 0;
  for (const SymbolSource& source : sources_) {
    if (!source.is_stride) continue;
    const std::span<const Expr> shape = input(source.input).buffer.shape;
    symbols[static_cast<std::size_t>(source.symbol)] =
        evaluate(product(shape.subspan(source.axis + 1)), symbols);
  }
  return symbols;
}

std::vector<OwnedLayout> TileContract::layouts(Symbols symbols) const {
  std::vector<OwnedLayout> result;
  result.reserve(definition_.tensors.size());
  for (const TileTensor& tensor : definition_.tensors)
    result.emplace_back(tensor.buffer.dtype, tensor.buffer.shape, tensor.buffer.strides, symbols);
  return result;
}

std::vector<bool> TileContract::restricted(std::span<const std::size_t> overlaps) const {
  std::vector<bool> result;
  result.reserve(definition_.tensors.size());
  for (const TileTensor& tensor : definition_.tensors)
    result.push_back(tensor.aliasing != Aliasing::Expected);
  for (const std::size_t pair : overlaps) {
    result[inputs_[pairs_[pair].first]] = false;
    result[inputs_[pairs_[pair].second]] = false;
  }
  return result;
}

void TileContract::check_promises(std::span<const std::size_t> overlaps) const {
  for (const std::size_t pair : overlaps) {
    const TileTensor *promised = &input(pairs_[pair].first), *other = &input(pairs_[pair].second);
    if (promised->aliasing != Aliasing::Excluded) std::swap(promised, other);
    if (promised->aliasing != Aliasing::Excluded) continue;
    tile::fail(promised->buffer.location,
               concat("T.annotate_restrict_buffers promises that ", quoted(promised->buffer.name),
                      " overlaps no other argument, but it overlaps ", quoted(other->buffer.name),
                      ". Nothing has run."));
  }
}

std::optional<std::string> TileContract::warning(TensorPair pair, std::span<const TensorView> inputs) const {
  const TileTensor &first = input(pair.first), &second = input(pair.second);
  if (first.aliasing == Aliasing::Expected || second.aliasing == Aliasing::Expected ||
      is_same_view(inputs[pair.first], inputs[pair.second]))
    return std::nullopt;
  return concat(
      "the arguments ", quoted(first.buffer.name), " and ", quoted(second.buffer.name), " of ",
      quoted(definition_.name), " (", definition_.location.file, ":", definition_.location.line,
      ") partly overlap, so it runs without __restrict__, and its result may depend on the order of "
      "its threads. If the overlap is meant, declare one of them with restrict=False.");
}

}  // namespace warpweld
