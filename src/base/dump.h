// Keeps a compilation's stages as files, for people to read.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace warpweld {

// Copies write to the same folder, and may do so from any thread.
class Dump {
 public:
  Dump() = default;  // Writes nothing.

  // Makes a new folder in `root`, such as "003-graph", unless `root` is empty.
  Dump(const std::string& root, std::string_view subject);

  explicit operator bool() const { return folder_ != nullptr; }

  // Files are numbered in the order of writing: "002-simplify.txt". `print` is called only if one is written.
  void write(std::string_view name, const std::function<std::string()>& print) const;

 private:
  struct Folder;
  std::shared_ptr<Folder> folder_;
};

}  // namespace warpweld
