#include "schedule/matmul/skinny/fields.h"

#include <bit>
#include <cmath>

namespace warpweld::matmul::skinny {
namespace {

constexpr int widest_field = 32;
constexpr double largest_constant = 1 << 16;

int bits_of(DType dtype) { return 8 * size_of(dtype); }
bool is_integer(DType dtype) { return !is_float(dtype) && dtype != DType::Bool; }

std::optional<int> log2_of(std::int64_t value) {
  const auto bits = static_cast<std::uint64_t>(value);
  return value > 0 && std::has_single_bit(bits) ? std::optional(std::countr_zero(bits)) : std::nullopt;
}

class FieldFinder {
 public:
  explicit FieldFinder(const Decoder& decoder) : decoder_(decoder), segment_(decoder.segment) {}

  std::vector<std::optional<Field>> run() && {
    for (const Term& term : segment_.terms) {
      const std::optional<std::int64_t> constant = as_constant(term);
      constants_.push_back(constant && holds_integers(term.dtype, *constant, *constant) ? constant
                                                                                        : std::nullopt);
      const std::optional<Field> field = as_field(term, static_cast<TermId>(fields_.size()));
      const bool fits = field && holds_integers(term.dtype, field->lowest(), field->highest());
      fields_.push_back(fits ? field : any_value_of(term.dtype, {}));
    }
    return std::move(fields_);
  }

 private:
  static std::optional<Field> any_value_of(DType dtype, std::optional<TermId> load) {
    if (!is_integer(dtype) || bits_of(dtype) > widest_field) return {};
    return Field{load, 0, bits_of(dtype), !is_unsigned(dtype)};
  }

  std::optional<std::int64_t> constant(const Term& term, std::size_t operand) const {
    return operand < term.operands.size() ? constants_[index_of(term.operands[operand])] : std::nullopt;
  }

  // Shifts are often written as a multiple of an `arange`.
  std::optional<std::int64_t> as_constant(const Term& term) const {
    std::optional<double> value;
    const std::optional<std::int64_t> a = constant(term, 0), b = constant(term, 1);
    if (const auto* given = term.as<term::Constant>()) {
      value = std::visit([](auto x) { return static_cast<double>(x); }, value_of(*given, term.dtype));
    } else if (const auto* index = term.as<term::Index>()) {
      value = index->value.as_constant();
    } else if (term.as<term::Cast>() != nullptr) {
      value = a;
    } else if (const auto* elementwise = term.as<term::Elementwise>(); elementwise != nullptr && a && b) {
      if (elementwise->op == ScalarOp::Add) value = *a + *b;
      if (elementwise->op == ScalarOp::Sub) value = *a - *b;
      if (elementwise->op == ScalarOp::Mul) value = *a * *b;
    }
    if (!value || std::trunc(*value) != *value || std::abs(*value) > largest_constant) return {};
    return static_cast<std::int64_t>(*value);
  }

  std::optional<Field> as_field(const Term& term, TermId id) const {
    if (decoder_.staged.contains(id)) return any_value_of(term.dtype, id);
    if (term.operands.empty()) return {};
    std::optional<Field> field = fields_[index_of(term.operands.front())];
    if (term.as<term::Cast>() != nullptr) {
      if (field && is_integer(term.dtype) && field->addend == 0 && field->bits >= bits_of(term.dtype))
        return Field{field->load, field->shift, bits_of(term.dtype), !is_unsigned(term.dtype)};
      return field;
    }
    const auto* elementwise = term.as<term::Elementwise>();
    const std::optional<std::int64_t> number = constant(term, 1);
    if (elementwise == nullptr || !number) return {};
    if (field && (elementwise->op == ScalarOp::Add || elementwise->op == ScalarOp::Sub)) {
      field->addend += elementwise->op == ScalarOp::Add ? *number : -*number;
      return field;
    }
    if (!is_integer(term.dtype)) return {};
    switch (elementwise->op) {
      case ScalarOp::And: return low_bits(field, log2_of(*number + 1));
      case ScalarOp::Remainder: return low_bits(field, log2_of(*number));
      case ScalarOp::FloorDiv: return high_bits(field, log2_of(*number));
      case ScalarOp::ShiftRight: return shifted_right(term, *number);
      default: return {};
    }
  }

  static std::optional<Field> low_bits(const std::optional<Field>& field, std::optional<int> count) {
    if (!count || count == 0) return {};
    if (!field || field->addend != 0 || (field->is_signed && count > field->bits))
      return Field{{}, 0, *count, false};
    return Field{field->load, field->shift, std::min(*count, field->bits), false};
  }

  static std::optional<Field> high_bits(const std::optional<Field>& field,
                                        std::optional<std::int64_t> dropped) {
    if (!field || !dropped || field->addend != 0 || dropped < 0 || dropped >= field->bits) return {};
    const int count = static_cast<int>(*dropped);
    return Field{field->load, field->shift + count, field->bits - count, field->is_signed};
  }

  // After a shift to the left, it extends the sign of some low bits.
  std::optional<Field> shifted_right(const Term& term, std::int64_t distance) const {
    const Term& source = segment_[term.operands.front()];
    const auto* earlier = source.as<term::Elementwise>();
    if (earlier == nullptr || earlier->op != ScalarOp::ShiftLeft)
      return high_bits(fields_[index_of(term.operands.front())], distance);
    std::optional<Field> field = fields_[index_of(source.operands.front())];
    const std::optional<std::int64_t> lost = constant(source, 1);
    if (!field || !lost || lost < 0 || lost > distance || field->bits != bits_of(term.dtype)) return {};
    field->bits -= static_cast<int>(*lost);
    return high_bits(field, distance - *lost);
  }

  const Decoder& decoder_;
  const Segment& segment_;
  std::vector<std::optional<std::int64_t>> constants_;
  std::vector<std::optional<Field>> fields_;
};

}  // namespace

std::vector<std::optional<Field>> find_fields(const Decoder& decoder) { return FieldFinder(decoder).run(); }

bool holds_integers(DType dtype, std::int64_t lowest, std::int64_t highest) {
  const auto is_within = [&](std::int64_t least, std::int64_t most) {
    return least <= lowest && highest <= most;
  };
  if (is_integer(dtype)) {
    const std::int64_t count = std::int64_t{1} << std::min(bits_of(dtype), 62);
    return is_unsigned(dtype) ? is_within(0, count - 1) : is_within(-count / 2, count / 2 - 1);
  }
  switch (dtype) {
    case DType::BFloat16: return is_within(-256, 256);
    case DType::Float16: return is_within(-2048, 2048);
    case DType::Float32:
    case DType::Float64: return is_within(-(1 << 24), 1 << 24);
    default: return false;
  }
}

}  // namespace warpweld::matmul::skinny
