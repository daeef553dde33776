#include "saved/json.h"

#include <limits>
#include <nlohmann/json.hpp>

#include "base/text.h"

namespace warpweld::saved {
namespace {

using Value = nlohmann::json;

constexpr int deepest_nesting = 1000;  // Readers recurse.

const Value& value_at(const void* address) { return *static_cast<const Value*>(address); }

bool is_nested_within(const Value& value, int levels) {
  if (!value.is_structured()) return true;
  return levels > 0 && std::all_of(value.begin(), value.end(),
                                   [&](const Value& part) { return is_nested_within(part, levels - 1); });
}

std::optional<std::string> path_to(const void* wanted, const Value& value) {
  if (&value == wanted) return "";
  if (!value.is_structured()) return {};
  for (const auto& part : value.items()) {
    if (const auto rest = path_to(wanted, part.value())) return concat("/", part.key(), *rest);
  }
  return {};
}

}  // namespace

struct Json::Document {
  std::string title;
  Value root;
};

Json Json::parse(std::string_view text, std::string_view title) {
  const auto document = std::make_shared<const Document>(
      Document{std::string(title), Value::parse(text, nullptr, /*allow_exceptions=*/false)});
  if (document->root.is_discarded()) throw FormatError(concat(title, " is not JSON"));
  if (!is_nested_within(document->root, deepest_nesting))
    throw FormatError(concat(title, " is nested more than ", deepest_nesting, " deep"));
  return {document, &document->root};
}

bool Json::is_null() const { return value_at(value_).is_null(); }
bool Json::is_array() const { return value_at(value_).is_array(); }

bool Json::boolean() const {
  if (!value_at(value_).is_boolean()) fail("must be true or false");
  return value_at(value_).get<bool>();
}

std::int64_t Json::integer() const {
  const Value& value = value_at(value_);
  constexpr std::uint64_t most = std::numeric_limits<std::int64_t>::max();
  if (!value.is_number_integer() || (value.is_number_unsigned() && value.get<std::uint64_t>() > most))
    fail("must be an integer of 64 bits");
  return value.get<std::int64_t>();
}

const std::string& Json::text() const {
  if (!value_at(value_).is_string()) fail("must be a string");
  return value_at(value_).get_ref<const std::string&>();
}

std::vector<Json> Json::items() const {
  if (!is_array()) fail("must be an array");
  std::vector<Json> items;
  items.reserve(value_at(value_).size());
  for (const Value& item : value_at(value_)) items.push_back({document_, &item});
  return items;
}

std::vector<std::string_view> Json::keys() const {
  if (!value_at(value_).is_object()) fail("must be an object");
  std::vector<std::string_view> keys;
  for (const auto& member : value_at(value_).get_ref<const Value::object_t&>()) keys.push_back(member.first);
  return keys;
}

std::optional<Json> Json::find(std::string_view key) const {
  const Value& value = value_at(value_);
  if (!value.is_object()) fail("must be an object");
  const auto member = value.find(std::string(key));
  return member == value.end() ? std::nullopt : std::optional(Json(document_, &*member));
}

Json Json::operator[](std::string_view key) const {
  if (std::optional<Json> member = find(key)) return *std::move(member);
  fail(concat("lacks ", json_string(key)));
}

std::string Json::place() const { return document_->title + path_to(value_, document_->root).value_or(""); }

void Json::fail(std::string_view complaint) const { throw FormatError(concat(place(), " ", complaint)); }

void Json::fail_as_unknown(std::string_view name) const {
  throw UnknownName(concat(place(), " has ", json_string(name), ", which this release does not know"));
}

std::string json_string(std::string_view text) {
  return Value(std::string(text)).dump(-1, ' ', /*ensure_ascii=*/true, Value::error_handler_t::replace);
}

}  // namespace warpweld::saved
