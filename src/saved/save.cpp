#include "saved/save.h"

#include <deque>

#include "program/program.h"
#include "runtime/executors.h"
#include "saved/entry_names.h"
#include "saved/model_file.h"

namespace warpweld::saved {
namespace {

// A tile kernel's variant depends on its operands' alignment and overlap, so each gets a place of its own.
void compile_tile_call(const TileCaller& caller, const Graph& graph, const Node& call, Symbols symbols,
                       const Device& device) {
  constexpr std::uintptr_t distance = std::uintptr_t{1} << 44;
  std::deque<OwnedLayout> layouts;
  std::vector<TensorView> views;
  for (const NodeId id : call.operands) {
    const Node& operand = graph[id];
    if (!is_resident(operand)) continue;
    const auto* window = operand.as<op::Window>();
    const std::int64_t offset =
        window != nullptr ? evaluate(window->offset, symbols) * size_of(operand.dtype) : 0;
    views.push_back(
        {reinterpret_cast<std::byte*>((views.size() + 1) * distance + offset),
         layouts.emplace_back(operand.dtype, operand.shape, strides_of(operand), symbols).view()});
  }
  caller.compile(views, evaluate_all(call.as<op::External>()->sizes, symbols), device);
}

// All that loading the file and making its examples' calls will ask for, down to the plans that are rejected.
void compile_examples(const ModelFile& file, Runtime& runtime) {
  const Device device = device_named(file.manifest().architecture);
  const Program program(runtime, file.graph(), file.options());
  const auto callers = file.tile_callers(runtime, file.options());
  for (const std::vector<std::int64_t>& symbols : file.manifest().examples) {
    program.explain(symbols, {}, device);
    for (const Node& node : file.graph().nodes) {
      if (const auto* external = node.as<op::External>(); external != nullptr && callers[external->call])
        compile_tile_call(*callers[external->call], file.graph(), node, symbols, device);
    }
  }
  runtime.compile(clearing_kernel(device));
}

}  // namespace

void save_model(const std::filesystem::path& path, Entries entries, const std::string& release,
                const Settings& settings) {
  const Metadata metadata = {{std::string(format_key), concat(format_version)},
                             {std::string(release_key), release}};

  // Compiling what a loader reads, and not what was written, makes sure that it will find these very kernels.
  Runtime runtime(settings);
  compile_examples(ModelFile(path.native(), [&] { return Archive(entries, metadata); }), runtime);

  std::vector<std::string> kernels;
  for (const auto& [fingerprint, binary] : runtime.binaries()) {
    kernels.push_back(concat(R"({"fingerprint":)", json_string(fingerprint), R"(,"name":)",
                             json_string(binary->name), "}"));
    entries[kernel_entry(fingerprint, "cubin")] = Entry::of_text(binary->cubin);
    entries[kernel_entry(fingerprint, "ptx")] = Entry::of_text(binary->ptx);
    entries[kernel_entry(fingerprint, "log")] = Entry::of_text(binary->log);
  }
  const std::string index = concat(R"({"cuda":)", std::stoi(runtime.nvrtc_info().version), R"(,"kernels":[)",
                                   join(kernels, ","), "]}");
  entries[std::string(kernels_entry)] = Entry::of_text(index);
  replace_file(path, pack(entries, metadata));
}

}  // namespace warpweld::saved
