#include "schedule/matmul/skinny/epilogue.h"

#include "schedule/emit/evaluator.h"
#include "schedule/matmul/follow_up.h"

namespace warpweld::matmul::skinny {
namespace {

constexpr DeviceName fetched_type{"matmul/problem.cuh", "gemm::Fetched"};
constexpr std::size_t most_fetched = 8;

Place place_of_point(KernelBuilder& b, const matmul::Work& work) {
  const auto member = [&](std::string_view name, const Expr& count) {
    return count == 1 ? 0 : b.as_index(word(b.index_type())({word("point").member(name)}), 0, count - 1);
  };
  const auto& [batch, rows, columns, split_axis] = work.geometry;
  Place place{Shape(work.segment.extents.size()), 0};
  batch.set_point(member("batch", batch.extent()), place.coordinates);
  rows.set_point(member("row", rows.extent()), place.coordinates);
  columns.set_point(member("column", columns.extent()), place.coordinates);
  if (split_axis) place.coordinates[*split_axis] = member("split", work.segment.extents[*split_axis]);
  return place;
}

}  // namespace

EmittedEpilogue emit_epilogue(Emitter& host, const matmul::Work& work) {
  std::map<TermId, TermId> sums;
  const Segment segment = with_sums(work.segment, [&](SegmentBuilder& builder, TermId id) {
    return sums[id] = add_sum(builder, product_at(work.segment, id));
  });
  Emitter emitter(segment, host, 1);
  KernelBuilder& b = emitter.b;

  std::vector<TermId> loads = segment.find<term::Load>();
  std::erase_if(loads, [&](TermId id) { return !segment[id].inputs.empty(); });
  loads.resize(std::min(loads.size(), most_fetched));
  const Type type =
      concat(b.use(fetched_type), "<",
             join(loads, ", ", [&](TermId id) { return type_of(computed_as(segment[id].dtype)); }), ">");

  const Parameter point = {"const gemm::skinny::Point&", "point"};
  const Value fetch = b.lambda("fetch", {point}, [&] {
    Evaluator evaluator(emitter);
    evaluator.hoist(loads, place_of_point(b, work), {});
    Value fetched = b.variable("fetched", type);
    for (std::size_t k = 0; k < loads.size(); ++k) b.assign(fetched_field(fetched, k), evaluator[loads[k]]);
    return fetched;
  });
  return {fetch,
          b.procedure("apply", {point, {"const float*", "sums"}, {"const " + type + "&", "fetched"}}, [&] {
            Evaluator evaluator(emitter);
            for (std::size_t k = 0; k < loads.size(); ++k)
              evaluator.bind(loads[k], fetched_field(word("fetched"), k));
            for (int part = 0; part < work.parts(); ++part)
              evaluator.bind(sums.at(work.passes.front().products[part]), word("sums")[word(concat(part))]);
            evaluator.run(place_of_point(b, work), {segment.stores});
          })};
}

}  // namespace warpweld::matmul::skinny
