// Saved models: their files, and the parts of them that only the core can write or read.
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/executable.h"
#include "saved/forms.h"
#include "saved/graph_forms.h"
#include "saved/model_file.h"
#include "saved/save.h"
#include "saved/tile_forms.h"

namespace warpweld::bindings {
namespace {

using saved::ModelFile;
using Numbers = std::vector<std::int64_t>;
using Bytes = nb::ndarray<const std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using MappedBytes = nb::ndarray<nb::numpy, std::uint8_t, nb::ndim<1>>;

void save(Runtime& runtime, const std::filesystem::path& path, const std::string& release,
          const std::map<std::string, std::tuple<std::string, Numbers, Bytes>>& arrays) {
  saved::Entries entries;
  for (const auto& [name, array] : arrays) {
    const auto& [dtype, shape, bytes] = array;
    entries[name] = {dtype, shape, std::as_bytes(std::span(bytes.data(), bytes.size()))};
  }
  const nb::gil_scoped_release unlocked;
  saved::save_model(path, std::move(entries), release, runtime.settings());
}

// The array keeps the file mapped.
MappedBytes read(const ModelFile& file, const std::string& name) {
  const std::span<const std::byte> bytes = [&] {
    const nb::gil_scoped_release unlocked;
    return file.read(name).bytes;
  }();
  using Mapping = std::shared_ptr<const std::byte>;
  const nb::capsule owner(new Mapping(file.memory()),
                          [](void* held) noexcept { delete static_cast<Mapping*>(held); });
  return {const_cast<std::byte*>(bytes.data()), {bytes.size()}, owner};
}

// Each entry comes with the address and the length of its place.
void upload(const ModelFile& file, Runtime& runtime, int ordinal, std::uintptr_t stream,
            const std::vector<std::tuple<std::string, std::uintptr_t, std::size_t>>& places) {
  std::vector<saved::Upload> uploads;
  for (const auto& [entry, address, bytes] : places)
    uploads.push_back({entry, {reinterpret_cast<std::byte*>(address), bytes}});
  const nb::gil_scoped_release unlocked;
  file.upload(uploads, runtime.executor(ordinal), reinterpret_cast<Stream>(stream));
}

std::vector<std::optional<ExternalCall>> tile_calls(const ModelFile& file, Runtime& runtime,
                                                    const ProgramOptions& options) {
  std::vector<std::optional<ExternalCall>> calls;
  for (const auto& caller : file.tile_callers(runtime, options))
    calls.push_back(caller ? std::optional(ExternalCall{.tile = caller}) : std::nullopt);
  return calls;
}

}  // namespace

void bind_saved(nb::module_& module) {
  module.def("save_model", save);
  module.def("encode_graph", saved::encode_graph);
  module.def("encode_tile_kernel", saved::encode_tile_kernel);
  module.def("encode_expression", [](const Expr& e) { return saved::encode(e); });
  module.def("decode_expression", [](const std::string& text) {
    return saved::decoded<Expr>(saved::Json::parse(text, "an expression"));
  });

  nb::class_<ModelFile>(module, "ModelFile")
      .def(nb::init<const std::filesystem::path&>())
      .def_prop_ro("graph", &ModelFile::graph)
      .def_prop_ro("assumptions", [](const ModelFile& file) { return assumptions_of(file.manifest()); })
      .def_prop_ro("written_inputs", [](const ModelFile& file) { return written_inputs(file.manifest()); })
      .def("dtype", [](const ModelFile& file, const std::string& name) { return file.peek(name).dtype; })
      .def("shape", [](const ModelFile& file, const std::string& name) { return file.peek(name).shape; })
      .def("read", read)
      .def("upload", upload)
      .def("tile_calls", tile_calls)
      .def("offer_kernels", &ModelFile::offer_kernels);
}

}  // namespace warpweld::bindings
