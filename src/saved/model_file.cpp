#include "saved/model_file.h"

#include <charconv>

#include "runtime/driver.h"
#include "runtime/nvrtc.h"
#include "saved/entry_names.h"
#include "saved/forms.h"
#include "saved/graph_forms.h"
#include "saved/manifest_checks.h"
#include "saved/tile_forms.h"

namespace warpweld::saved {
namespace {

Json parse(const Archive& archive, std::string_view entry) {
  return Json::parse(archive.read(entry).text(), entry);
}

}  // namespace

ModelFile::ModelFile(const std::filesystem::path& path)
    : ModelFile(path.native(), [&] { return Archive::open(path); }) {}

ModelFile::ModelFile(std::string name, const std::function<Archive()>& open) : name_(std::move(name)) {
  blaming_file([&] {
    archive_ = open();
    if (const auto release = archive_.metadata().find(release_key); release != archive_.metadata().end())
      release_ = release->second;
    check_format();
    graph_ = decode_graph(parse(archive_, graph_entry));
    manifest_ = decode_manifest(parse(archive_, manifest_entry));
    check_manifest(manifest_, graph_, archive_);
  });
}

void ModelFile::check_format() const {
  const auto found = archive_.metadata().find(format_key);
  if (found == archive_.metadata().end())
    throw FormatError("it is a safetensors file, but holds no model that warpweld.save wrote");
  const std::string& text = found->second;
  int version = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), version).ptr != text.data() + text.size() ||
      version < 1)
    throw FormatError(concat("its format is ", json_string(text), ", which is no version"));
  if (version > format_version)
    throw UnknownName(
        concat("its format is ", version, ", and this release reads those up to ", format_version));
}

void ModelFile::blaming_file(const std::function<void()>& work) const {
  try {
    work();
  } catch (const UnknownName& error) {
    const std::string writer =
        release_.empty() ? "" : concat(" It was saved by release ", json_string(release_), ".");
    throw UserError(concat(name_, " needs a newer warpweld: ", error.what(), ".", writer));
  } catch (const FormatError& error) {
    throw UserError(concat(name_, " cannot be loaded as a saved model: ", error.what(), "."));
  }
}

const Entry& ModelFile::peek(std::string_view entry) const {
  blaming_file([&] { archive_.peek(entry); });
  return archive_.peek(entry);
}

const Entry& ModelFile::read(std::string_view entry) const {
  blaming_file([&] { archive_.read(entry); });
  return archive_.peek(entry);
}

void ModelFile::upload(std::span<const Upload> uploads, Executor& executor, Stream stream) const {
  blaming_file([&] { saved::upload(archive_, uploads, executor, stream); });
}

std::vector<std::shared_ptr<const TileCaller>> ModelFile::tile_callers(Runtime& runtime,
                                                                       const ProgramOptions& options) const {
  std::vector<std::shared_ptr<const TileCaller>> callers;
  std::map<std::size_t, TileDefinition> definitions;
  blaming_file([&] {
    for (const std::optional<TileUse>& use : manifest_.calls) {
      callers.emplace_back();
      if (!use) continue;
      const auto [known, is_new] = definitions.try_emplace(use->kernel);
      if (is_new) known->second = decode_tile_kernel(parse(archive_, tile_entry(use->kernel)));
      const TileDefinition& definition = known->second;
      if (use->tensors.size() + use->outputs.size() != definition.tensors.size() ||
          use->scalars.size() != definition.scalars.size())
        throw FormatError(concat("a call of the tile kernel ", definition.name, " lacks arguments"));
      callers.back() = std::make_shared<TileCaller>(runtime, *use, definition, options);
    }
  });
  return callers;
}

void ModelFile::offer_kernels(Runtime& runtime, int ordinal) const {
  blaming_file([&] {
    const Json index = parse(archive_, kernels_entry);
    if (ordinal != cpu_ordinal && runtime.driver().version().major < index["cuda"].integer()) return;
    for (const Json& kernel : index["kernels"].items()) {
      const std::string &fingerprint = kernel["fingerprint"].text(), &name = kernel["name"].text();
      const auto part = [&](std::string_view suffix) {
        return std::string(archive_.read(kernel_entry(fingerprint, suffix)).text());
      };
      const std::string log = part("log");
      runtime.adopt(fingerprint, {name, part("cubin"), part("ptx"), log, read_usage(log, name)});
    }
  });
}

}  // namespace warpweld::saved
