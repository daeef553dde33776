#include "schedule/matmul/skinny/decoding.h"

#include <algorithm>
#include <bit>
#include <set>

#include "kernel/device_names.h"
#include "schedule/emit/evaluator.h"
#include "schedule/emit/pairs.h"
#include "schedule/matmul/skinny/fields.h"

namespace warpweld::matmul::skinny {
namespace {

constexpr DeviceName element_of{"matmul/skinny_problem.cuh", "gemm::skinny::element_of"};
constexpr DeviceName narrow_pair{"types.cuh", "narrow_pair"};
constexpr DeviceName spread_fields{"pairs.cuh", "spread_fields"};
constexpr DeviceName convert_fields{"pairs.cuh", "convert_fields"};
constexpr DeviceName convert_float8s{"pairs.cuh", "convert_float8s"};
constexpr DeviceName scale_fields{"pairs.cuh", "scale_fields"};
constexpr DeviceName is_small_scale{"pairs.cuh", "is_small_scale"};

constexpr int fewest_weights_of_scale = 16;  // With fewer, preparing it costs what the shortcut saves.

std::vector<Expr> point_of_element(Emitter& emitter, const Decoder& decoder) {
  KernelBuilder& b = emitter.b;
  const Shape& extents = decoder.segment.extents;
  const auto member = [&](std::string_view name, const Expr& count) {
    return b.as_index(word(b.index_type())({word("at").member(name)}), 0, count - 1);
  };
  return {member("batch", extents[0]), member("index", extents[1]),
          member("k", extents[2] * decoder.run()) / decoder.run()};
}

Value address_of(Emitter& emitter, const Decoder::Source& source, const std::vector<Expr>& point) {
  return infix(emitter.pointer(source.buffer), "+",
               emitter.b.integer(substitute(source.offset, Role::Axis, point)));
}

bool are_alike(const Field& a, const Field& b) {
  return a.bits == b.bits && a.is_signed == b.is_signed && a.addend == b.addend;
}

// Whether it is one that `scale_fields` takes, given a partner.
bool is_scalable(const std::optional<Field>& field) {
  if (!field || !field->load || field->shift % 8 + field->bits > 8) return false;
  return field->lowest() == 0 || std::has_single_bit(static_cast<std::uint64_t>(std::abs(field->lowest())));
}

// The operands of a product of such a field.
struct Scaling {
  TermId field, scale;
};

// Which terms of a decoder can be computed in the weights' dtype, and still have eager's bits.
class PairRules {
 public:
  explicit PairRules(const Decoder& decoder)
      : decoder_(decoder),
        segment_(decoder.segment),
        dtype_(segment_.stores.front().dtype),
        fields_(find_fields(decoder)) {}

  // None unless the shortcut pays.
  std::set<TermId> scales_of_shortcut() const {
    std::set<TermId> scales;
    for (const Term& term : segment_.terms) {
      if (const std::optional<Scaling> scaling = as_scaling(term)) scales.insert(scaling->scale);
    }
    if (std::ssize(scales) * fewest_weights_of_scale > decoder_.run()) return {};
    return scales;
  }

 protected:
  const std::optional<Field>& field(TermId id) const { return fields_[index_of(id)]; }

  // Whether rounding the term gives what rounding its operand does.
  bool only_rounds(TermId id) const {
    const Term& term = segment_[id];
    return term.as<term::Cast>() != nullptr && (term.dtype == dtype_ || term.dtype == DType::Float32) &&
           !is_float8(segment_[term.operands.front()].dtype);
  }

  // The load, if the term is one of FP8 with another dtype that has all its values.
  std::optional<TermId> staged_float8(TermId id) const {
    const Term& term = segment_[id];
    if (term.as<term::Cast>() == nullptr || !is_float(term.dtype) || is_float8(term.dtype)) return {};
    const TermId load = term.operands.front();
    const DType dtype = segment_[load].dtype;
    const bool is_wanted = dtype == DType::Float8E4M3 || dtype == DType::Float8E5M2;
    return is_wanted && decoder_.staged.contains(load) ? std::optional(load) : std::nullopt;
  }

  // Whether the weights' dtype has each value of the term.
  bool is_exact(TermId id) const {
    const Term& term = segment_[id];
    if (const auto* constant = term.as<term::Constant>(); constant != nullptr && is_float(term.dtype)) {
      const Scalar value = value_of(*constant, term.dtype);
      return value_of(make_constant(value, dtype_), dtype_) == value;
    }
    if (field(id)) return holds_integers(dtype_, field(id)->lowest(), field(id)->highest());
    return term.dtype == dtype_ || staged_float8(id) || (only_rounds(id) && is_exact(term.operands.front()));
  }

  // Integers must not wrap, and have no negative zero, which a product could give.
  bool is_like_float(const Term& term, ScalarOp op) const {
    if (is_float(term.dtype)) return term.dtype == DType::Float32;
    const std::optional<Field>&a = field(term.operands[0]), &b = field(term.operands[1]);
    if (!a || !b || op == ScalarOp::Mul) return false;
    return op == ScalarOp::Add
               ? holds_integers(term.dtype, a->lowest() + b->lowest(), a->highest() + b->highest())
               : holds_integers(term.dtype, a->lowest() - b->highest(), a->highest() - b->lowest());
  }

  bool can_pack(const Term& term, ScalarOp op) const {
    return is_like_float(term, op) &&
           std::ranges::all_of(term.operands, [&](TermId id) { return is_exact(id); });
  }

  std::optional<Scaling> as_scaling(const Term& term) const {
    const auto* elementwise = term.as<term::Elementwise>();
    if (dtype_ != DType::BFloat16 || elementwise == nullptr || elementwise->op != ScalarOp::Mul ||
        !can_pack(term, ScalarOp::Mul))
      return {};
    for (const int side : {0, 1}) {
      if (is_scalable(field(term.operands[side])))
        return Scaling{term.operands[side], term.operands[1 - side]};
    }
    return {};
  }

  const Decoder& decoder_;
  const Segment& segment_;
  const DType dtype_;
  const std::vector<std::optional<Field>> fields_;
};

// Computes two weights in each instruction as far back as that gives eager's bits, and one by one before
// that.
class PairWriter : PairRules {
 public:
  PairWriter(Emitter& emitter, const Decoder& decoder, const Value& run, bool takes_shortcut = false)
      : PairRules(decoder),
        b_(emitter.b),
        takes_shortcut_(takes_shortcut),
        place_{point_of_element(emitter, decoder), 0},
        evaluator_(emitter) {
    for (const auto& [id, staged] : decoder.staged) {
      Element element{run.member(staged.is_in_stream ? "stream" : "words")[word(concat(staged.word))], 0};
      const int bits = 8 * size_of(segment_[id].dtype);
      if (const auto position = staged.position.as_constant()) {
        element.first_bit = static_cast<int>(*position) * bits;
        element.place = {staged.is_in_stream, staged.word};
      } else {
        const Value distance = b_.integer(evaluator_.at(place_, staged.position) * bits);
        element.word = b_.constant("word", "u32", infix(element.word, ">>", distance));
      }
      evaluator_.bind(id, b_.function(element_of, type_of(segment_[id].dtype))(
                              {element.word, word(concat(element.first_bit / bits))}));
      elements_.emplace(id, element);
    }
  }

  // Both terms, rounded to the weights' dtype.
  Value rounded(TermId low, TermId high) {
    if (const auto known = pairs_.find({low, high}); known != pairs_.end()) return known->second;
    std::optional<Value> pair = from_fields(low, high);
    if (!pair) pair = from_float8(low, high);
    if (!pair && only_rounds(low) && only_rounds(high))
      return rounded(segment_[low].operands.front(), segment_[high].operands.front());
    if (!pair) pair = computed(segment_[low], segment_[high]);
    if (!pair) {
      evaluator_.hoist({low, high}, place_, {});
      pair = b_.function(narrow_pair, type_of(dtype_))(
          {word("float")({evaluator_[low]}), word("float")({evaluator_[high]})});
    }
    return pairs_.emplace(std::pair(low, high), b_.constant("pair", "u32", *pair)).first->second;
  }

 private:
  struct Element {
    Value word;
    int first_bit;
    std::optional<std::pair<bool, int>> place = {};  // Of the word in the run, unless it has been shifted.
  };

  Value spread(TermId low, int low_shift, TermId high, int high_shift) {
    const Element &first = elements_.at(low), &second = elements_.at(high);
    return b_.function(spread_fields, first.first_bit + low_shift,
                       second.first_bit + high_shift)({first.word, second.word});
  }

  std::optional<Value> from_float8(TermId low, TermId high) {
    const std::optional<TermId> a = staged_float8(low), b = staged_float8(high);
    if (!a || !b || segment_[*a].dtype != segment_[*b].dtype) return {};
    return b_.function(convert_float8s, type_of(dtype_), type_of(segment_[*a].dtype))({spread(*a, 0, *b, 0)});
  }

  std::optional<Value> from_fields(TermId low, TermId high) {
    const std::optional<Field>&a = field(low), &b = field(high);
    if (!a || !b || !a->load || !b->load || a->bits > 8 || a->lowest() < -128 || a->highest() > 255 ||
        !are_alike(*a, *b))
      return {};
    return b_.function(convert_fields, type_of(dtype_), a->bits, a->is_signed ? "true" : "false",
                       a->lowest())({spread(*a->load, a->shift, *b->load, b->shift)});
  }

  std::optional<Value> by_shortcut(const Term& low, const Term& high) {
    const std::optional<Scaling> first = as_scaling(low), second = as_scaling(high);
    if (!takes_shortcut_ || !first || !second || first->scale != second->scale) return {};
    const Field &a = field(first->field).value(), &b = field(second->field).value();
    const Element &of_a = elements_.at(a.load.value()), &of_b = elements_.at(b.load.value());
    const auto reaches_top = [](const Field& each) { return each.shift % 8 + each.bits == 8; };
    if (!are_alike(a, b) || (reaches_top(a) && reaches_top(b) && (!of_a.place || of_a.place != of_b.place)))
      return {};
    return b_.function(scale_fields, of_a.first_bit + a.shift, of_b.first_bit + b.shift, a.bits,
                       a.is_signed ? "true" : "false",
                       a.lowest())({of_a.word, of_b.word, rounded(first->scale, first->scale)});
  }

  std::optional<Value> computed(const Term& low, const Term& high) {
    const auto *first = low.as<term::Elementwise>(), *second = high.as<term::Elementwise>();
    if (first == nullptr || second == nullptr || first->op != second->op) return {};
    const std::optional<DeviceName> function = pair_function(first->op);
    if (!function || !can_pack(low, first->op) || !can_pack(high, first->op)) return {};
    if (const std::optional<Value> pair = by_shortcut(low, high)) return pair;
    return b_.function(*function, type_of(dtype_))(
        {rounded(low.operands[0], high.operands[0]), rounded(low.operands[1], high.operands[1])});
  }

  KernelBuilder& b_;
  const bool takes_shortcut_;
  const Place place_;
  Evaluator evaluator_;
  std::map<TermId, Element> elements_;  // Of staged loads.
  std::map<std::pair<TermId, TermId>, Value> pairs_;
};

}  // namespace

Value stream_address(Emitter& emitter, const Decoder& decoder) {
  return address_of(emitter, decoder.stream.value(), point_of_element(emitter, decoder));
}

void copy_words(Emitter& emitter, const Decoder& decoder, const Value& copier) {
  const std::vector<Expr> point = point_of_element(emitter, decoder);
  for (std::size_t i = 0; i < decoder.words.size(); ++i) {
    const Decoder::Source& source = decoder.words[i];
    emitter.b.evaluate(copier({word(concat(i)), address_of(emitter, source, point),
                               emitter.b.condition(substitute(source.condition, Role::Axis, point))}));
  }
}

void decode(Emitter& emitter, const Decoder& decoder, const Value& run, const Value& pairs,
            const Value& takes_shortcut) {
  const auto write = [&](bool by_shortcut) {
    PairWriter writer(emitter, decoder, run, by_shortcut);
    const std::vector<Store>& weights = decoder.segment.stores;
    for (std::size_t i = 0; i < weights.size(); i += 2)
      emitter.b.assign(pairs[word(concat(i / 2))], writer.rounded(weights[i].value, weights[i + 1].value));
  };
  if (!has_shortcut(decoder)) return write(false);
  emitter.b.when(takes_shortcut, [&] { write(true); }, [&] { write(false); });
}

bool has_shortcut(const Decoder& decoder) { return !PairRules(decoder).scales_of_shortcut().empty(); }

void check_shortcut(Emitter& emitter, const Decoder& decoder, const Value& run, const Value& is_allowed) {
  PairWriter writer(emitter, decoder, run);
  for (const TermId scale : PairRules(decoder).scales_of_shortcut()) {
    emitter.b.assign(is_allowed, infix(is_allowed, "&",
                                       emitter.b.function(is_small_scale)({writer.rounded(scale, scale)})));
  }
}

}  // namespace warpweld::matmul::skinny
