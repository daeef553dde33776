// What files call each record of the tile IR. See forms.h before changing a name or a default.
#include "saved/tile_forms.h"

#include <algorithm>

#include "saved/forms.h"
#include "tile/verify.h"

#pragma GCC diagnostic error "-Wswitch"

namespace warpweld::saved {

using namespace tile;
using namespace tile::statement;

// A shuffle has its Lane as a number.
static_assert(Lane::Numbered == Lane{0} && Lane::Xor == Lane{1} && Lane::Down == Lane{2} &&
              Lane::Up == Lane{3});

// clang-format off
template <> constexpr auto form<Location> = form_of<Location>("",
    Field{"file", &Location::file}, Field{"line", &Location::line}, Field{"text", &Location::text});
template <> constexpr auto form<tile::Buffer> = form_of<tile::Buffer>("",
    Field{"name", &tile::Buffer::name}, Field{"scope", &tile::Buffer::scope}, Field{"dtype", &tile::Buffer::dtype},
    Field{"shape", &tile::Buffer::shape}, Field{"strides", &tile::Buffer::strides}, Field{"phase", &tile::Buffer::phase},
    Field{"location", &tile::Buffer::location}, Field{"is_declared", &tile::Buffer::is_declared},
    Field{"viewed", &tile::Buffer::viewed});
template <> constexpr auto form<tile::Variable> = form_of<tile::Variable>("",
    Field{"name", &tile::Variable::name}, Field{"dtype", &tile::Variable::dtype});
template <> constexpr auto form<TermNode> = form_of<TermNode>("",
    Field{"term", &TermNode::kind}, Field{"dtype", &TermNode::dtype}, Field{"operands", &TermNode::operands},
    Field{"operator", &TermNode::op}, Field{"id", &TermNode::id}, Field{"value", &TermNode::value},
    Field{"size", &TermNode::size});
template <> constexpr auto form<Slice> = form_of<Slice>("", Field{"begin", &Slice::begin}, Field{"end", &Slice::end});
template <> constexpr auto form<Region> = form_of<Region>("",
    Field{"buffer", &Region::buffer}, Field{"slices", &Region::slices});
template <> constexpr auto form<Let> = form_of<Let>("let", Field{"variable", &Let::variable}, Field{"value", &Let::value});
template <> constexpr auto form<statement::Store> = form_of<statement::Store>("store",
    Field{"buffer", &statement::Store::buffer}, Field{"indices", &statement::Store::indices},
    Field{"value", &statement::Store::value});
template <> constexpr auto form<Atomic> = form_of<Atomic>("atomic",
    Field{"combiner", &Atomic::combiner}, Field{"buffer", &Atomic::buffer}, Field{"indices", &Atomic::indices},
    Field{"value", &Atomic::value}, Field{"previous", &Atomic::previous});
template <> constexpr auto form<For> = form_of<For>("for",
    Field{"counter", &For::counter}, Field{"begin", &For::begin}, Field{"end", &For::end}, Field{"step", &For::step},
    Field{"loop", &For::kind}, Field{"stages", &For::stages}, Field{"body", &For::body});
template <> constexpr auto form<Parallel> = form_of<Parallel>("parallel",
    Field{"counters", &Parallel::counters}, Field{"extents", &Parallel::extents}, Field{"body", &Parallel::body},
    Inferred{});
template <> constexpr auto form<If> = form_of<If>("if",
    Field{"condition", &If::condition}, Field{"then", &If::then}, Field{"otherwise", &If::otherwise});
template <> constexpr auto form<While> = form_of<While>("while",
    Field{"condition", &While::condition}, Field{"body", &While::body});
template <> constexpr auto form<Break> = form_of<Break>("break");
template <> constexpr auto form<Continue> = form_of<Continue>("continue");
template <> constexpr auto form<Copy> = form_of<Copy>("copy",
    Field{"source", &Copy::source}, Field{"destination", &Copy::destination}, Field{"atomic", &Copy::atomic});
template <> constexpr auto form<Fill> = form_of<Fill>("fill",
    Field{"destination", &Fill::destination}, Field{"value", &Fill::value});
template <> constexpr auto form<Reduce> = form_of<Reduce>("reduce",
    Field{"combiner", &Reduce::combiner}, Field{"source", &Reduce::source}, Field{"destination", &Reduce::destination},
    Field{"axis", &Reduce::axis}, Field{"clear", &Reduce::clear}, Field{"skips_nan", &Reduce::skips_nan});
template <> constexpr auto form<CumulativeSum> = form_of<CumulativeSum>("cumulative_sum",
    Field{"source", &CumulativeSum::source}, Field{"destination", &CumulativeSum::destination},
    Field{"axis", &CumulativeSum::axis}, Field{"reverse", &CumulativeSum::reverse});
template <> constexpr auto form<Gemm> = form_of<Gemm>("gemm",
    Field{"a", &Gemm::a}, Field{"b", &Gemm::b}, Field{"c", &Gemm::c}, Field{"transpose_a", &Gemm::transpose_a},
    Field{"transpose_b", &Gemm::transpose_b}, Field{"policy", &Gemm::policy}, Field{"clear", &Gemm::clear},
    Field{"allows_tf32", &Gemm::allows_tf32});
template <> constexpr auto form<Print> = form_of<Print>("print",
    Field{"message", &Print::message}, Field{"subject", &Print::subject}, Field{"position", &Print::position});
template <> constexpr auto form<Assert> = form_of<Assert>("assert",
    Field{"condition", &Assert::condition}, Field{"message", &Assert::message});
template <> constexpr auto form<Synchronize> = form_of<Synchronize>("synchronize", Inferred{});
template <> constexpr auto form<Pointer> = form_of<Pointer>("",
    Field{"buffer", &Pointer::buffer}, Field{"indices", &Pointer::indices}, Field{"is_written", &Pointer::is_written});
template <> constexpr auto form<Call> = form_of<Call>("call",
    Field{"function", &Call::function}, Field{"callee", &Call::kind}, Field{"arguments", &Call::arguments},
    Field{"result", &Call::result});
template <> constexpr auto form<Arrive> = form_of<Arrive>("arrive", Field{"barrier", &Arrive::barrier}, Inferred{});
template <> constexpr auto form<Wait> = form_of<Wait>("wait", Field{"barrier", &Wait::barrier}, Field{"parity", &Wait::parity});
template <> constexpr auto form<StartCopy> = form_of<StartCopy>("start_copy",
    Field{"copy", &StartCopy::copy}, Field{"barrier", &StartCopy::barrier});
template <> constexpr auto form<Crew> = form_of<Crew>("", Field{"first", &Crew::first}, Field{"count", &Crew::count});
template <> constexpr auto form<Specialised> = form_of<Specialised>("specialised",
    Field{"crew", &Specialised::crew}, Field{"body", &Specialised::body});

template <> constexpr auto form<Once> = Inferred{};
template <> constexpr auto form<Product> = Inferred{};
template <> constexpr auto form<AwaitProducts> = Inferred{};
template <> constexpr auto form<Fold> = Inferred{};
template <> constexpr auto form<Fetch> = Inferred{};
template <> constexpr auto form<Await> = Inferred{};
template <> constexpr auto form<Release> = Inferred{};
template <> constexpr auto form<Send> = Inferred{};

template <> constexpr auto form<Statement> = form_of<Statement>("",
    Field{"action", &Statement::action}, Field{"location", &Statement::location});
template <> constexpr auto form<BlockOrder> = form_of<BlockOrder>("",
    Field{"panel", &BlockOrder::panel}, Field{"by_rows", &BlockOrder::by_rows});
template <> constexpr auto form<Arrangement> = form_of<Arrangement>("",
    Field{"buffer", &Arrangement::buffer}, Field{"point", &Arrangement::point}, Field{"place", &Arrangement::place});
template <> constexpr auto form<Rules> = form_of<Rules>("",
    Field{"wraps_negative_indices", &Rules::wraps_negative_indices}, Field{"repeats_atomics", &Rules::repeats_atomics},
    Field{"saturates_e5m2", &Rules::saturates_e5m2});
template <> constexpr auto form<Function> = form_of<Function>("",
    Field{"name", &Function::name}, Field{"location", &Function::location}, Field{"buffers", &Function::buffers},
    Field{"variables", &Function::variables}, Field{"grid", &Function::grid}, Field{"threads", &Function::threads},
    Field{"order", &Function::order}, Field{"body", &Function::body}, Field{"resident_blocks", &Function::resident_blocks},
    Field{"arrangements", &Function::arrangements}, Field{"rules", &Function::rules}, Field{"prelude", &Function::prelude},
    Field{"barriers", &Function::barriers}, Field{"is_specialised", &Function::is_specialised},
    Field{"fast_math", &Function::fast_math});
template <> constexpr auto form<TileTensor> = form_of<TileTensor>("",
    Field{"buffer", &TileTensor::buffer}, Field{"shape_text", &TileTensor::shape_text},
    Field{"aliasing", &TileTensor::aliasing});
template <> constexpr auto form<TileScalar> = form_of<TileScalar>("",
    Field{"name", &TileScalar::name}, Field{"dtype", &TileScalar::dtype}, Field{"symbol", &TileScalar::symbol},
    Field{"location", &TileScalar::location});
template <> constexpr auto form<TileSymbol> = form_of<TileSymbol>("",
    Field{"name", &TileSymbol::name}, Field{"dtype", &TileSymbol::dtype});
template <> constexpr auto form<TileRequirement> = form_of<TileRequirement>("",
    Field{"condition", &TileRequirement::condition}, Field{"message", &TileRequirement::message},
    Field{"location", &TileRequirement::location});
template <> constexpr auto form<TileDefinition> = form_of<TileDefinition>("",
    Field{"name", &TileDefinition::name}, Field{"location", &TileDefinition::location},
    Field{"tensors", &TileDefinition::tensors}, Field{"scalars", &TileDefinition::scalars},
    Field{"symbols", &TileDefinition::symbols}, Field{"requirements", &TileDefinition::requirements},
    Field{"kernels", &TileDefinition::kernels});
// clang-format on

template <>
std::string_view name_in_files(Scope scope) {
  switch (scope) {
    case Scope::Global: return "global";
    case Scope::Shared: return "shared";
    case Scope::Fragment: return "fragment";
    case Scope::Local: return "local";
  }
  return "";
}

template <>
std::string_view name_in_files(TermKind kind) {
  switch (kind) {
    case TermKind::Constant: return "constant";
    case TermKind::Size: return "size";
    case TermKind::HostScalar: return "host_scalar";
    case TermKind::Variable: return "variable";
    case TermKind::BlockIndex: return "block_index";
    case TermKind::ThreadIndex: return "thread_index";
    case TermKind::Load: return "load";
    case TermKind::Apply: return "apply";
    case TermKind::Cast: return "cast";
    case TermKind::Reinterpret: return "reinterpret";
    case TermKind::Shuffle: return "shuffle";
  }
  return "";
}

template <>
std::string_view name_in_files(Combiner combiner) {
  switch (combiner) {
    case Combiner::Sum: return "sum";
    case Combiner::Max: return "max";
    case Combiner::Min: return "min";
    case Combiner::AbsSum: return "abs_sum";
    case Combiner::AbsMax: return "abs_max";
    case Combiner::And: return "and";
    case Combiner::Or: return "or";
    case Combiner::Xor: return "xor";
  }
  return "";
}

template <>
std::string_view name_in_files(LoopKind kind) {
  switch (kind) {
    case LoopKind::Serial: return "serial";
    case LoopKind::Unrolled: return "unrolled";
    case LoopKind::Vectorized: return "vectorized";
    case LoopKind::Pipelined: return "pipelined";
  }
  return "";
}

template <>
std::string_view name_in_files(WarpPolicy policy) {
  switch (policy) {
    case WarpPolicy::Square: return "square";
    case WarpPolicy::FullRow: return "full_row";
    case WarpPolicy::FullColumn: return "full_column";
  }
  return "";
}

template <>
std::string_view name_in_files(Callee callee) {
  switch (callee) {
    case Callee::Pure: return "pure";
    case Callee::Impure: return "impure";
    case Callee::Collective: return "collective";
  }
  return "";
}

template <>
std::string_view name_in_files(Aliasing aliasing) {
  switch (aliasing) {
    case Aliasing::Checked: return "checked";
    case Aliasing::Expected: return "expected";
    case Aliasing::Excluded: return "excluded";
  }
  return "";
}

// The folders of the machine that saved a model are nobody else's business.
template <>
std::string encode(const Location& location) {
  return detail::encode_record(
      Location{location.file.substr(location.file.rfind('/') + 1), location.line, location.text});
}

template <>
std::string encode(const Scalar& number) {
  if (const auto* integer = std::get_if<std::int64_t>(&number))
    return concat(R"({"integer":)", *integer, "}");
  return concat(R"({"real_bits":)", std::bit_cast<std::int64_t>(std::get<double>(number)), "}");
}

template <>
void decode(const Json& json, Scalar& number) {
  const std::optional<Json> integer = json.find("integer");
  number = integer ? Scalar(integer->integer()) : Scalar(std::bit_cast<double>(json["real_bits"].integer()));
}

using Subject = decltype(Print::subject);

template <>
std::string encode(const Subject& subject) {
  if (const auto* term = std::get_if<Term>(&subject)) return concat(R"({"term":)", encode(*term), "}");
  if (const auto* buffer = std::get_if<BufferId>(&subject))
    return concat(R"({"buffer":)", encode(*buffer), "}");
  return "{}";
}

template <>
void decode(const Json& json, Subject& subject) {
  if (const auto term = json.find("term")) subject = decoded<Term>(*term);
  if (const auto buffer = json.find("buffer")) subject = decoded<BufferId>(*buffer);
}

using CallArgument = std::variant<Term, Pointer>;

template <>
std::string encode(const CallArgument& argument) {
  if (const auto* term = std::get_if<Term>(&argument)) return concat(R"({"term":)", encode(*term), "}");
  return concat(R"({"pointer":)", encode(std::get<Pointer>(argument)), "}");
}

template <>
void decode(const Json& json, CallArgument& argument) {
  const std::optional<Json> term = json.find("term");
  argument = term ? CallArgument(decoded<Term>(*term)) : CallArgument(decoded<Pointer>(json["pointer"]));
}

std::string encode_tile_kernel(const TileDefinition& definition) { return encode(definition); }

TileDefinition decode_tile_kernel(const Json& json) {
  auto definition = decoded<TileDefinition>(json);
  std::ranges::for_each(definition.kernels, tile::verify);
  return definition;
}

}  // namespace warpweld::saved
