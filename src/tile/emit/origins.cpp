#include "tile/emit/origins.h"

#include <algorithm>
#include <sstream>
#include <string_view>

#include "base/text.h"

namespace warpweld::tile {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool is_harmless(char c) {
  return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '.' || c == '-' || c == '_';
}

// Empty unless the line is such a comment.
std::string directive_for(std::string_view line) {
  line.remove_prefix(std::min(line.find_first_not_of(' '), line.size()));
  const std::size_t colon = line.find(':');
  if (!line.starts_with("// ") || colon == std::string_view::npos) return "";
  const std::string_view file = line.substr(3, colon - 3), number = line.substr(colon + 1);
  if (number.empty() || !std::ranges::all_of(file, is_harmless) || !std::ranges::all_of(number, is_digit))
    return "";
  return concat("#line ", number, " \"", file, "\"\n");
}

}  // namespace

std::string origin_text(const Location& location) {
  std::string name = location.file.substr(location.file.rfind('/') + 1);
  std::ranges::replace_if(name, [](char c) { return !is_harmless(c); }, '_');
  return concat(name, ":", location.line);
}

std::string with_users_lines(const std::string& source) {
  std::istringstream lines(source);
  std::string result, directive;
  for (std::string line; std::getline(lines, line);) {
    if (std::string next = directive_for(line); !next.empty()) directive = std::move(next);
    result += directive + line + '\n';
  }
  return result;
}

}  // namespace warpweld::tile
