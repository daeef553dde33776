#include "base/dump.h"

#include <algorithm>
#include <atomic>
#include <cctype>
#include <filesystem>
#include <fstream>
#include <iomanip>

#include "base/error.h"
#include "base/text.h"

namespace warpweld {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t longest_name = 100;

// A name may be a user's text.
std::string numbered(std::size_t number, std::string_view name) {
  std::string safe(name.substr(name.size() - std::min(name.size(), longest_name)));
  std::ranges::replace_if(safe, [](unsigned char c) { return std::isalnum(c) == 0 && c != '.'; }, '_');
  return concat(std::setfill('0'), std::setw(3), number, "-", safe);
}

[[noreturn]] void refuse(const fs::path& path, const std::string& reason) {
  throw UserError(
      concat("WARPWELD_DUMP: cannot write ", path, ": ", reason, ". Name a folder that can be written."));
}

}  // namespace

struct Dump::Folder {
  fs::path path;
  std::atomic<std::size_t> files = 0;
};

Dump::Dump(const std::string& root, std::string_view subject) {
  if (root.empty()) return;
  folder_ = std::make_shared<Folder>();
  try {
    fs::create_directories(root);
    auto number = static_cast<std::size_t>(std::distance(fs::directory_iterator(root), {}));
    do {
      folder_->path = fs::absolute(root) / numbered(number++, subject);
    } while (!fs::create_directory(folder_->path));  // Another process may have been quicker.
  } catch (const fs::filesystem_error& error) {
    refuse(root, error.code().message());
  }
}

void Dump::write(std::string_view name, const std::function<std::string()>& print) const {
  if (!folder_) return;
  const fs::path path = folder_->path / numbered(folder_->files++, name);
  std::ofstream file(path);
  if (!(file << print() << std::flush)) refuse(path, std::generic_category().message(errno));
}

}  // namespace warpweld
