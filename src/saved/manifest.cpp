#include "saved/manifest.h"

#include <algorithm>

#include "saved/forms.h"

#pragma GCC diagnostic error "-Wswitch"

namespace warpweld::saved {

// clang-format off
template <> constexpr auto form<Input> = form_of<Input>("", Field{"name", &Input::name}, Field{"is_tensor", &Input::is_tensor});
template <> constexpr auto form<Weight> = form_of<Weight>("", Field{"names", &Weight::names}, Field{"order", &Weight::order});
template <> constexpr auto form<Symbol> = form_of<Symbol>("",
    Field{"source", &Symbol::source}, Field{"argument", &Symbol::argument}, Field{"axis", &Symbol::axis});
template <> constexpr auto form<Condition> = form_of<Condition>("", Field{"holds", &Condition::holds}, Field{"text", &Condition::text});
template <> constexpr auto form<TileUse::Window> = form_of<TileUse::Window>("",
    Field{"shape", &TileUse::Window::shape}, Field{"strides", &TileUse::Window::strides}, Field{"offset", &TileUse::Window::offset});
template <> constexpr auto form<TileUse::Tensor> = form_of<TileUse::Tensor>("",
    Field{"operand", &TileUse::Tensor::operand}, Field{"window", &TileUse::Tensor::window});
template <> constexpr auto form<TileUse::Number> = form_of<TileUse::Number>("",
    Field{"integer", &TileUse::Number::integer}, Field{"real_bits", &TileUse::Number::real_bits});
template <> constexpr auto form<TileUse::Written> = form_of<TileUse::Written>("",
    Field{"operand", &TileUse::Written::operand}, Field{"is_copied", &TileUse::Written::is_copied},
    Field{"result", &TileUse::Written::result});
template <> constexpr auto form<TileUse> = form_of<TileUse>("",
    Field{"kernel", &TileUse::kernel}, Field{"outputs", &TileUse::outputs}, Field{"tensors", &TileUse::tensors},
    Field{"scalars", &TileUse::scalars}, Field{"written", &TileUse::written});
template <> constexpr auto form<Manifest> = form_of<Manifest>("",
    Field{"inputs", &Manifest::inputs}, Field{"weights", &Manifest::weights}, Field{"tensors", &Manifest::tensors},
    Field{"written", &Manifest::written}, Field{"symbols", &Manifest::symbols},
    Field{"conditions", &Manifest::conditions}, Field{"integers", &Manifest::integers},
    Field{"calls", &Manifest::calls}, Field{"needs_pytorch", &Manifest::needs_pytorch}, Field{"matmul", &Manifest::matmul},
    Field{"cooperative", &Manifest::cooperative}, Field{"architecture", &Manifest::architecture},
    Field{"examples", &Manifest::examples});
// clang-format on

template <>
std::string_view name_in_files(Symbol::Source source) {
  switch (source) {
    case Symbol::Source::Number: return "number";
    case Symbol::Source::Size: return "size";
    case Symbol::Source::Stride: return "stride";
  }
  return "";
}

template <>
std::string_view name_in_files(MatmulMode mode) {
  switch (mode) {
    case MatmulMode::Auto: return "auto";
    case MatmulMode::Generated: return "generated";
    case MatmulMode::Library: return "library";
  }
  return "";
}

Manifest decode_manifest(const Json& json) { return decoded<Manifest>(json); }

TileUse decode_tile_use(const Json& json) { return decoded<TileUse>(json); }

Assumptions assumptions_of(const Manifest& manifest) {
  Assumptions assumptions = {.integers = manifest.integers};
  for (const auto& [holds, text] : manifest.conditions)
    assumptions.conditions.push_back({holds, concat("the model was saved for calls where ", text, ".")});
  return assumptions;
}

std::vector<std::size_t> written_inputs(const Manifest& manifest) {
  std::vector<std::size_t> positions;
  for (std::size_t i = 0; i < manifest.tensors.size(); ++i) {
    if (std::ranges::count(manifest.written, manifest.tensors[i]) > 0) positions.push_back(i);
  }
  return positions;
}

}  // namespace warpweld::saved
