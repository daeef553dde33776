// The records of the tile IR, as the front end makes them.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings/bindings.h"
#include "program/tile_contract.h"
#include "tile/crews.h"
#include "tile/regions.h"
#include "tile/terms.h"
#include "tile/verify.h"

namespace nanobind::detail {

template <>
struct type_caster<warpweld::BufferId> : IdCaster<warpweld::BufferId> {};
template <>
struct type_caster<warpweld::tile::VariableId> : IdCaster<warpweld::tile::VariableId> {};

}  // namespace nanobind::detail

namespace warpweld::bindings {
namespace {

using tile::Block, tile::Combiner, tile::Location, tile::Region, tile::Term, tile::VariableId;
using Terms = std::vector<Term>;
namespace statement = tile::statement;

void bind_enumerations(nb::module_& module) {
  nb::enum_<tile::Scope>(module, "Scope")
      .value("argument", tile::Scope::Global)
      .value("shared", tile::Scope::Shared)
      .value("fragment", tile::Scope::Fragment)
      .value("local", tile::Scope::Local);
  nb::enum_<Combiner>(module, "Combiner")
      .value("sum", Combiner::Sum)
      .value("max", Combiner::Max)
      .value("min", Combiner::Min)
      .value("abssum", Combiner::AbsSum)
      .value("absmax", Combiner::AbsMax)
      .value("bitand", Combiner::And)
      .value("bitor", Combiner::Or)
      .value("bitxor", Combiner::Xor);
  nb::enum_<tile::LoopKind>(module, "LoopKind")
      .value("serial", tile::LoopKind::Serial)
      .value("unrolled", tile::LoopKind::Unrolled)
      .value("vectorized", tile::LoopKind::Vectorized)
      .value("pipelined", tile::LoopKind::Pipelined);
  nb::enum_<tile::WarpPolicy>(module, "GemmWarpPolicy")
      .value("Square", tile::WarpPolicy::Square)
      .value("FullRow", tile::WarpPolicy::FullRow)
      .value("FullCol", tile::WarpPolicy::FullColumn);
  nb::enum_<tile::Lane>(module, "Lane")
      .value("numbered", tile::Lane::Numbered)
      .value("xor", tile::Lane::Xor)
      .value("down", tile::Lane::Down)
      .value("up", tile::Lane::Up);
  nb::enum_<tile::Callee>(module, "Callee")
      .value("pure", tile::Callee::Pure)
      .value("impure", tile::Callee::Impure)
      .value("collective", tile::Callee::Collective);
  nb::enum_<Aliasing>(module, "Aliasing")
      .value("checked", Aliasing::Checked)
      .value("expected", Aliasing::Expected)
      .value("excluded", Aliasing::Excluded);
}

void bind_terms(nb::module_& module) {
  module.def("symbol", symbol, nb::arg(), nb::arg().none());
  module.def("promoted", tile::promoted);
  nb::class_<tile::TermNode>(module, "Term")
      .def_ro("dtype", &tile::TermNode::dtype)
      .def("as_expr", [](const Term& term) { return tile::as_expr(term); })
      .def_static("number", [](Scalar value) { return tile::constant(value); })
      .def_static("constant", [](Scalar value, DType dtype) { return tile::constant(value, dtype); })
      .def_static("size", tile::size)
      .def_static("host_scalar", tile::host_scalar)
      .def_static("read", tile::read)
      .def_static("block_index", tile::block_index)
      .def_static("thread_index", tile::thread_index)
      .def_static("load", tile::load)
      .def_static("cast", tile::cast)
      .def_static("reinterpret", tile::reinterpret)
      .def_static("shuffle", tile::shuffle)
      .def_static("apply", tile::apply);
}

// A maker of statements, which takes the record's fields in their order.
template <class Action, class... Fields>
void define(nb::class_<tile::Statement>& type, const char* name) {
  type.def_static(name, [](Location location, Fields... fields) {
    return tile::Statement{Action{std::move(fields)...}, std::move(location)};
  });
}

void bind_statements(nb::module_& module) {
  using namespace statement;
  nb::class_<tile::Statement> type(module, "Statement");
  define<Let, VariableId, Term>(type, "let");
  define<Store, BufferId, Terms, Term>(type, "store");
  define<Atomic, Combiner, BufferId, Terms, Term>(type, "atomic");
  define<Atomic, Combiner, BufferId, Terms, Term, VariableId>(type, "atomic");
  define<For, VariableId, Term, Term, Term, tile::LoopKind, int, Block>(type, "loop");
  define<Parallel, std::vector<VariableId>, Terms, Block>(type, "parallel");
  define<If, Term, Block, Block>(type, "branch");
  define<While, Term, Block>(type, "repeat");
  define<Break>(type, "leave_loop");
  define<Continue>(type, "next_iteration");
  define<Copy, Region, Region>(type, "copy");
  define<Copy, Region, Region, Combiner>(type, "copy");
  define<Fill, Region, Term>(type, "fill");
  define<Reduce, Combiner, Region, Region, int, bool, bool>(type, "reduce");
  define<CumulativeSum, Region, Region, int, bool>(type, "cumulative_sum");
  define<Gemm, Region, Region, Region, bool, bool, tile::WarpPolicy, Term, bool>(type, "gemm");
  define<Print, std::string>(type, "print");
  define<Print, std::string, Term>(type, "print");
  define<Print, std::string, BufferId>(type, "print");
  define<Assert, Term, std::string>(type, "check");
  define<Synchronize>(type, "synchronize");
  using Arguments = decltype(Call::arguments);
  define<Call, std::string, tile::Callee, Arguments>(type, "call");
  define<Call, std::string, tile::Callee, Arguments, VariableId>(type, "call");
  define<Arrive, Term>(type, "arrive");
  define<Wait, Term, Term>(type, "wait");
  type.def_static("start_copy", [](Location location, Region source, Region destination, Term barrier) {
    return tile::Statement{StartCopy{{std::move(source), std::move(destination)}, std::move(barrier)},
                           std::move(location)};
  });
}

void bind_declarations(nb::module_& module) {
  using Sizes = std::vector<Expr>;
  using Text = std::string;
  nb::class_<Location>(module, "Location")
      .def(nb::init<Text, int, Text>())
      .def_ro("file", &Location::file)
      .def_ro("line", &Location::line)
      .def_ro("text", &Location::text);
  nb::class_<tile::Buffer>(module, "TileBuffer")
      .def(nb::init<Text, tile::Scope, DType, Sizes, Sizes, Expr, Location, bool>())
      .def(nb::init<Text, tile::Scope, DType, Sizes, Sizes, Expr, Location, bool, BufferId>());
  nb::class_<tile::Variable>(module, "TileVariable").def(nb::init<Text, DType>());
  nb::class_<tile::Slice>(module, "Slice")
      .def(nb::init<Term>())
      .def(nb::init<Term, Term>())
      .def_prop_ro("extent", tile::extent_of);
  nb::class_<tile::Pointer>(module, "Pointer").def(nb::init<BufferId, Terms, bool>());
  nb::class_<tile::Rules>(module, "Rules").def(nb::init<bool, bool, bool>());
  nb::class_<Region>(module, "Region").def(nb::init<BufferId, std::vector<tile::Slice>>());
  nb::class_<tile::BlockOrder>(module, "BlockOrder").def(nb::init<int, bool>());
  nb::class_<tile::Arrangement>(module, "Arrangement")
      .def(nb::init<BufferId, std::vector<VariableId>, Terms>());
  nb::class_<tile::Function>(module, "TileFunction")
      .def(nb::init<Text, Location, std::vector<tile::Buffer>, std::vector<tile::Variable>, Terms,
                    std::array<int, 3>, tile::BlockOrder, Block, int, std::vector<tile::Arrangement>,
                    tile::Rules, Text, std::vector<int>, bool>())
      .def("with_crews", tile::with_crews);

  nb::class_<TileTensor>(module, "TileTensor").def(nb::init<tile::Buffer, Text, Aliasing>());
  nb::class_<TileScalar>(module, "TileScalar")
      .def(nb::init<Text, DType, std::optional<int>, Location>(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg());
  nb::class_<TileSymbol>(module, "TileSymbol").def(nb::init<Text, DType>());
  nb::class_<TileRequirement>(module, "TileRequirement").def(nb::init<Expr, Text, Location>());
  nb::class_<TileDefinition>(module, "TileDefinition")
      .def(nb::init<Text, Location, std::vector<TileTensor>, std::vector<TileScalar>, std::vector<TileSymbol>,
                    std::vector<TileRequirement>, std::vector<tile::Function>>())
      .def("verify",
           [](const TileDefinition& definition) { std::ranges::for_each(definition.kernels, tile::verify); })
      .def("with_fast_math", [](TileDefinition definition) {
        for (tile::Function& kernel : definition.kernels) kernel.fast_math = true;
        return definition;
      });
}

}  // namespace

void bind_tile_language(nb::module_& module) {
  nb::module_ tile = module.def_submodule("tile");
  bind_enumerations(tile);
  bind_terms(tile);
  bind_declarations(tile);
  bind_statements(tile);
}

}  // namespace warpweld::bindings
