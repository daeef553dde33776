// JSON, by nlohmann/json. Its header takes seconds to compile, so json.cpp alone includes it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace warpweld::saved {

// What is wrong with a file's contents. Whoever opened the file adds its name.
class FormatError : public UserError {
 public:
  using UserError::UserError;
};

// It holds a name that a later release may know.
class UnknownName : public FormatError {
 public:
  using FormatError::FormatError;
};

// A value in a parsed text. Asking for what it is not throws a FormatError that says where it stands.
class Json {
 public:
  static Json parse(std::string_view text, std::string_view title);

  bool is_null() const;
  bool is_array() const;

  bool boolean() const;
  std::int64_t integer() const;
  const std::string& text() const;
  std::vector<Json> items() const;

  std::vector<std::string_view> keys() const;
  std::optional<Json> find(std::string_view key) const;
  Json operator[](std::string_view key) const;

  [[noreturn]] void fail(std::string_view complaint) const;
  [[noreturn]] void fail_as_unknown(std::string_view name) const;

 private:
  struct Document;
  Json(std::shared_ptr<const Document> document, const void* value)
      : document_(std::move(document)), value_(value) {}
  std::string place() const;

  std::shared_ptr<const Document> document_;
  const void* value_;
};

std::string json_string(std::string_view text);

}  // namespace warpweld::saved
