// How plain records are written as JSON and read back.
//
// A record's *form* gives the names that files have for it and for its members. Those names are a promise,
// while the order of members and the values of enumerators may change. A member that a file lacks keeps its
// default, so a new one needs a default that means what older files meant.
#pragma once

#include <array>
#include <bit>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "base/dtype.h"
#include "base/expr.h"
#include "base/scalar_op.h"
#include "base/text.h"
#include "saved/json.h"

namespace warpweld::saved {

template <class Record, class Type>
struct Field {
  std::string_view name;
  Type Record::* member;
};

template <class... Fields>
struct Form {
  std::string_view kind;  // Tells it from the other alternatives of a variant.
  std::tuple<Fields...> fields;
};

struct Inferred {};  // In place of a Field or a Form: only the compiler's passes make one, so no file has it.

namespace detail {

struct Anything {
  template <class T>
  operator T() const;  // NOLINT(google-explicit-constructor)
};

template <class Record, std::size_t... i>
constexpr bool takes_members(std::index_sequence<i...>) {
  return requires { Record{std::conditional_t<(i + 1 > 0), Anything, void>()...}; };
}

}  // namespace detail

template <class Record, class... Fields>
constexpr Form<Fields...> form_of(std::string_view kind, Fields... fields) {
  static_assert(detail::takes_members<Record>(std::index_sequence_for<Fields...>()) &&
                    !detail::takes_members<Record>(std::make_index_sequence<sizeof...(Fields) + 1>()),
                "saved models must hold every member of this record: add a Field to its form");
  return {kind, {fields...}};
}

// Specialized for each record.
template <class Record>
inline constexpr auto form = nullptr;

// Specialized for each enumeration. Empty for a value that is no enumerator.
template <class Enum>
std::string_view name_in_files(Enum) = delete;

template <class Row, std::size_t count, class Enum>
std::string_view name_in_table(const Row (&table)[count], Enum value) {
  return static_cast<std::size_t>(value) < count ? table[static_cast<std::size_t>(value)].name : "";
}

template <>
inline std::string_view name_in_files(DType dtype) {
  return name_in_table(dtype_table, dtype);
}

template <>
inline std::string_view name_in_files(ScalarOp op) {
  return name_in_table(scalar_op_table, op);
}

std::string encode(const Expr& e);
void decode(const Json& json, Expr& e);

template <class T>
std::string encode(const T& value);
template <class T>
void decode(const Json& json, T& value);

template <class T>
T decoded(const Json& json) {
  T value{};
  decode(json, value);
  return value;
}

namespace detail {

template <class T, template <class...> class Template>
inline constexpr bool is_a = false;
template <template <class...> class Template, class... Arguments>
inline constexpr bool is_a<Template<Arguments...>, Template> = true;

template <class T>
concept Id = std::is_enum_v<T> && sizeof(T) > 1;  // An index with a type of its own.

template <class T>
concept Nullable = is_a<T, std::optional> || is_a<T, std::shared_ptr>;

template <class T>
inline constexpr bool is_inferred = std::is_same_v<std::remove_cvref_t<T>, Inferred>;

template <class Record, class Visit>
void for_each_field(const Visit& visit) {
  static_assert(!std::is_null_pointer_v<decltype(form<Record>)>, "saved models need a form for this record");
  const auto unless_inferred = [&](const auto& field) {
    if constexpr (!is_inferred<decltype(field)>) visit(field);
  };
  std::apply([&](const auto&... fields) { (unless_inferred(fields), ...); }, form<Record>.fields);
}

template <class Record>
std::string encode_record(const Record& record, std::vector<std::string> members = {}) {
  for_each_field<Record>([&](const auto& field) {
    members.push_back(json_string(field.name) + ":" + encode(record.*field.member));
  });
  return "{" + join(members, ",", std::identity()) + "}";
}

template <class Record>
void decode_record(const Json& json, Record& record, bool has_kind = false) {
  for (const std::string_view key : json.keys()) {
    bool is_known = has_kind && key == "kind";
    for_each_field<Record>([&](const auto& field) {
      if (field.name != key) return;
      decode(json[key], record.*field.member);
      is_known = true;
    });
    if (!is_known) json.fail_as_unknown(key);
  }
}

template <class Record>
std::string encode_alternative(const Record& record) {
  if constexpr (is_inferred<decltype(form<Record>)>) {
    throw InternalError("a record that only passes make cannot be saved");
  } else {
    return encode_record(record, {"\"kind\":" + json_string(form<Record>.kind)});
  }
}

template <class... Records>
void decode_alternative(const Json& json, std::variant<Records...>& variant) {
  const std::string kind = json["kind"].text();
  const auto attempt = [&]<class Record>(std::type_identity<Record>) {
    if constexpr (is_inferred<decltype(form<Record>)>) {
      return false;
    } else {
      if (form<Record>.kind != kind) return false;
      decode_record(json, variant.template emplace<Record>(Record{}), /*has_kind=*/true);
      return true;
    }
  };
  if (!(attempt(std::type_identity<Records>()) || ...)) json.fail_as_unknown(kind);
}

template <class Enum>
Enum enumerator_named(const Json& json) {
  for (int number = 0; number < 256 && !json.text().empty(); ++number) {
    if (name_in_files(static_cast<Enum>(number)) == json.text()) return static_cast<Enum>(number);
  }
  json.fail_as_unknown(json.text());
}

}  // namespace detail

template <class T>
std::string encode(const T& value) {
  if constexpr (std::is_same_v<T, bool>) {
    return value ? "true" : "false";
  } else if constexpr (std::is_integral_v<T> || detail::Id<T>) {
    return std::to_string(static_cast<std::int64_t>(value));
  } else if constexpr (std::is_enum_v<T>) {
    return json_string(name_in_files(value));
  } else if constexpr (std::is_same_v<T, std::string>) {
    return json_string(value);
  } else if constexpr (detail::Nullable<T>) {
    return value ? encode(*value) : "null";
  } else if constexpr (requires { value.begin(); }) {
    return "[" + join(value, ",", [](const auto& item) { return encode(item); }) + "]";
  } else if constexpr (detail::is_a<T, std::variant>) {
    return std::visit([](const auto& record) { return detail::encode_alternative(record); }, value);
  } else {
    return detail::encode_record(value);
  }
}

template <class T>
void decode(const Json& json, T& value) {
  if constexpr (std::is_same_v<T, bool>) {
    value = json.boolean();
  } else if constexpr (std::is_integral_v<T>) {
    if (!std::in_range<T>(json.integer())) json.fail("is out of range");
    value = static_cast<T>(json.integer());
  } else if constexpr (detail::Id<T>) {
    value = static_cast<T>(decoded<std::underlying_type_t<T>>(json));
  } else if constexpr (std::is_enum_v<T>) {
    value = detail::enumerator_named<T>(json);
  } else if constexpr (std::is_same_v<T, std::string>) {
    value = json.text();
  } else if constexpr (detail::is_a<T, std::optional>) {
    value = json.is_null() ? T() : decoded<typename T::value_type>(json);
  } else if constexpr (detail::is_a<T, std::shared_ptr>) {
    using Pointee = std::remove_const_t<typename T::element_type>;
    value = json.is_null() ? nullptr : std::make_shared<Pointee>(decoded<Pointee>(json));
  } else if constexpr (detail::is_a<T, std::vector>) {
    value.clear();
    for (const Json& item : json.items()) value.push_back(decoded<typename T::value_type>(item));
  } else if constexpr (requires { value.begin(); }) {
    const std::vector<Json> items = json.items();
    if (items.size() != value.size()) json.fail(concat("must have ", value.size(), " items"));
    for (std::size_t i = 0; i < items.size(); ++i) decode(items[i], value[i]);
  } else if constexpr (detail::is_a<T, std::variant>) {
    detail::decode_alternative(json, value);
  } else {
    detail::decode_record(json, value);
  }
}

}  // namespace warpweld::saved
