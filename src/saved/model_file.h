// A saved model's file. docs/saving.md describes the format.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "program/options.h"
#include "runtime/runtime.h"
#include "saved/archive.h"
#include "saved/manifest.h"
#include "saved/tile_caller.h"
#include "saved/upload.h"

namespace warpweld::saved {

// It rises only when a name changes its meaning. A new name needs no new format: older releases refuse it.
inline constexpr int format_version = 1;

// Whatever is wrong with the file throws a UserError that names it.
class ModelFile {
 public:
  explicit ModelFile(const std::filesystem::path& path);
  ModelFile(std::string name, const std::function<Archive()>& open);

  const Graph& graph() const { return graph_; }
  const Manifest& manifest() const { return manifest_; }
  ProgramOptions options() const {
    return {.cooperative = manifest_.cooperative, .matmul = manifest_.matmul};
  }

  // An entry lives as long as this memory does.
  const std::shared_ptr<const std::byte>& memory() const { return archive_.memory(); }
  const Entry& peek(std::string_view entry) const;
  const Entry& read(std::string_view entry) const;
  void upload(std::span<const Upload> uploads, Executor& executor, Stream stream) const;

  // By op::External::call, and null for PyTorch's.
  std::vector<std::shared_ptr<const TileCaller>> tile_callers(Runtime& runtime,
                                                              const ProgramOptions& options) const;

  // Gives the runtime the file's cubins, unless the driver of that GPU is too old for them.
  void offer_kernels(Runtime& runtime, int ordinal) const;

 private:
  void check_format() const;
  void blaming_file(const std::function<void()>& work) const;

  std::string name_;
  std::string release_;  // That saved it.
  Archive archive_;
  Graph graph_;
  Manifest manifest_;
};

}  // namespace warpweld::saved
