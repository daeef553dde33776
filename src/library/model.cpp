#include "warpweld/model.h"

#include <algorithm>
#include <deque>

#include "base/expr_evaluation.h"
#include "base/text.h"
#include "library/tensors.h"
#include "program/program.h"
#include "saved/manifest_checks.h"
#include "saved/model_file.h"

namespace warpweld {
inline namespace library {
namespace {

using TileCallers = std::vector<std::shared_ptr<const saved::TileCaller>>;

// What a Handle points to.
struct Slot {
  Array array;
  int references = 0;  // Not counted for an argument's, which calls may share.
};

Slot& slot_of(Handle handle) { return *static_cast<Slot*>(handle); }

class ModelHost final : public Host {
 public:
  ModelHost(Runtime& runtime, const Place& place, const TileCallers& tile_callers)
      : runtime_(runtime), place_(place), tile_callers_(tile_callers) {}

  HostTensor allocate(const TensorLayout& layout) override {
    Slot& slot = slots_.emplace_back(Slot{allocate_array(runtime_, place_, layout), 1});
    return {&slot, view_of(slot.array, place_.ordinal).data};
  }

  Handle view(Handle base, const TensorLayout& layout, std::int64_t offset) override {
    Array array = slot_of(base).array;
    array.data = static_cast<const std::byte*>(array.data) + offset * size_of(layout.dtype);
    array.sizes.assign(layout.sizes.begin(), layout.sizes.end());
    array.strides.assign(layout.strides.begin(), layout.strides.end());
    return &slots_.emplace_back(Slot{std::move(array), 1});
  }

  Handle share(Handle tensor) override {
    if (slot_of(tensor).references > 0) ++slot_of(tensor).references;
    return tensor;
  }

  void release(Handle tensor) noexcept override {
    Slot& slot = slot_of(tensor);
    if (slot.references > 0 && --slot.references == 0) slot.array.memory.reset();
  }

  void call(int call, std::span<const Handle> operands, std::span<const std::int64_t> sizes,
            std::span<const WantedResult> wanted, std::span<HostTensor> results) override {
    std::vector<TensorView> views;
    for (Handle operand : operands) views.push_back(view_of(slot_of(operand).array, place_.ordinal));
    tile_callers_[call]->call(*this, place_.ordinal, operands, std::move(views), sizes, wanted, results);
  }

  Stream stream() override { return place_.stream; }

 private:
  Runtime& runtime_;
  Place place_;
  const TileCallers& tile_callers_;
  std::deque<Slot> slots_;
};

Array borrowed(Runtime& runtime, const Place& place, const Tensor& tensor) {
  return {{tensor.data, tensor.dtype, tensor.sizes, given_or_contiguous_strides(tensor)}, &runtime, place};
}

std::string describe(const Tensor& tensor) {
  return concat(tensor.dtype, "[", join(tensor.sizes, ", "), "] with strides [", join(tensor.strides, ", "),
                "]");
}

// With no address yet.
Tensor declared_by(const Node& input) {
  return {nullptr, input.dtype, evaluate_all(input.shape, {}), evaluate_all(strides_of(input), {})};
}

Array as_replacement(Array given, const std::string& name, const Tensor& declared) {
  if (given.dtype == declared.dtype && given.strides.size() == given.sizes.size() &&
      have_same_offsets(view_of(given, cpu_ordinal).layout, view_of(declared, cpu_ordinal).layout))
    return given;
  throw UserError(concat("the weight '", name, "' is ", describe(declared), ", but its replacement is ",
                         describe(given), "."));
}

// The emulator works on the mapped file itself. Any other array is yet to be filled, by an upload that this
// adds.
Array from_file(Runtime& runtime, const Place& place, const saved::ModelFile& file, const std::string& name,
                Tensor declared, std::vector<saved::Upload>& uploads) {
  declared.data = file.peek(name).bytes.data();
  const TensorView mapped = view_of(declared, cpu_ordinal);
  if (place.ordinal == cpu_ordinal && starts_on_multiple(mapped, vector_bytes)) {
    file.read(name);
    return {std::move(declared), &runtime, place, file.memory()};
  }
  Array array = allocate_array(runtime, place, mapped.layout);
  uploads.push_back({name, {view_of(array, place.ordinal).data, spanned_bytes(mapped.layout)}});
  return array;
}

}  // namespace

struct Model::State {
  State(Runtime& runtime, const Place& place, const saved::ModelFile& file)
      : runtime(runtime),
        place(place),
        manifest(file.manifest()),
        program(runtime, file.graph(), file.options(), written_inputs(manifest), assumptions_of(manifest)),
        tile_callers(file.tile_callers(runtime, file.options())),
        weight_slots(manifest.weights.size()) {}

  void load_weights(const saved::ModelFile& file, const std::map<std::string, Tensor>& replaced) {
    for (const auto& [name, tensor] : replaced) {
      const auto has_name = [&](const saved::Weight& weight) {
        return std::ranges::count(weight.names, name) > 0;
      };
      if (std::ranges::none_of(manifest.weights, has_name))
        throw UserError(concat("the model has no weight named '", name, "'."));
    }
    const std::vector<const Node*> inputs = saved::inputs_of(file.graph());
    std::vector<saved::Upload> uploads;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (manifest.tensors[i] < manifest.inputs.size()) continue;
      const std::size_t number = manifest.tensors[i] - manifest.inputs.size();
      const std::vector<std::string>& names = manifest.weights[number].names;
      const auto given =
          std::ranges::find_if(names, [&](const std::string& name) { return replaced.contains(name); });
      Array& array = weight_slots[number].array;
      array =
          given != names.end()
              ? as_replacement(borrowed(runtime, place, replaced.at(*given)), *given, declared_by(*inputs[i]))
              : from_file(runtime, place, file, names.front(), declared_by(*inputs[i]), uploads);
      for (const std::string& name : names) {
        if (replaced.contains(name) && replaced.at(name).data != array.data)
          throw UserError(
              concat("'", *given, "' and '", name, "' are one weight, but have two replacements."));
        weights[name] = array;
      }
    }
    file.upload(uploads, runtime.executor(place.ordinal), place.stream);
  }

  void check_kinds(const std::vector<Input>& inputs) const {
    if (inputs.size() != manifest.inputs.size()) {
      throw UserError(
          concat("the model takes ", manifest.inputs.size(), " inputs (",
                 join(manifest.inputs, ", ", [](const saved::Input& input) { return input.name; }),
                 "), but was given ", inputs.size(), "."));
    }
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const auto& [name, is_tensor] = manifest.inputs[i];
      if (std::holds_alternative<Tensor>(inputs[i]) != is_tensor)
        throw UserError(concat("the input '", name, "' must be ", is_tensor ? "a tensor." : "an integer."));
    }
  }

  std::vector<std::int64_t> read_symbols(const std::vector<Input>& inputs,
                                         const std::vector<Slot>& slots) const {
    std::vector<std::int64_t> symbols;
    for (const auto& [source, argument, axis] : manifest.symbols) {
      if (source == saved::Symbol::Source::Number) {
        symbols.push_back(std::get<std::int64_t>(inputs[argument]));
        continue;
      }
      const Array& array = slots[argument].array;
      const std::vector<std::int64_t>& numbers =
          source == saved::Symbol::Source::Size ? array.sizes : array.strides;
      if (axis >= numbers.size())
        throw UserError(concat("the input '", manifest.inputs[argument].name, "' has too few axes."));
      symbols.push_back(numbers[axis]);
    }
    return symbols;
  }

  Runtime& runtime;
  const Place place;
  const saved::Manifest manifest;
  const Program program;
  const TileCallers tile_callers;
  std::vector<Slot> weight_slots;
  std::map<std::string, Array> weights;
};

Model Model::load(Runtime& runtime, const std::filesystem::path& path, const Place& place,
                  const std::map<std::string, Tensor>& replaced) {
  const saved::ModelFile file(path);
  if (!file.manifest().needs_pytorch.empty()) {
    throw UserError(concat(path.native(), " loads only in Python, since it needs PyTorch for ",
                           join(file.manifest().needs_pytorch, ", "), "."));
  }
  file.offer_kernels(runtime, place.ordinal);
  const auto state = std::make_shared<State>(runtime, place, file);
  state->load_weights(file, replaced);
  return Model(state);
}

std::vector<Array> Model::operator()(const std::vector<Input>& inputs, std::optional<Stream> stream) const {
  const State& state = *state_;
  const Place place = {state.place.ordinal, stream.value_or(state.place.stream)};
  state.check_kinds(inputs);
  std::vector<Slot> given(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (const auto* tensor = std::get_if<Tensor>(&inputs[i]))
      given[i].array = borrowed(state.runtime, place, *tensor);
  }
  const std::vector<std::int64_t> symbols = state.read_symbols(inputs, given);

  std::vector<TensorView> views;
  std::vector<Handle> handles, outputs(state.program.output_count());
  for (const std::size_t argument : state.manifest.tensors) {
    const Slot& slot =
        argument < given.size() ? given[argument] : state.weight_slots[argument - given.size()];
    views.push_back(view_of(slot.array, place.ordinal));
    handles.push_back(const_cast<Slot*>(&slot));
  }
  ModelHost host(state.runtime, place, state.tile_callers);
  state.program.run(host, {place.ordinal, views, handles, symbols}, outputs);

  std::vector<Array> results;
  for (Handle output : outputs) results.emplace_back(slot_of(output).array).place = place;
  return results;
}

std::vector<std::string> Model::input_names() const {
  std::vector<std::string> names;
  for (const saved::Input& input : state_->manifest.inputs) names.push_back(input.name);
  return names;
}

const std::map<std::string, Array>& Model::weights() const { return state_->weights; }

}  // namespace library
}  // namespace warpweld
