#include "schedule/matmul/epilogue.h"

#include <algorithm>
#include <utility>

#include "kernel/device_names.h"
#include "schedule/access.h"
#include "schedule/emit/evaluator.h"
#include "schedule/emit/states.h"

namespace warpweld::matmul {
namespace {

constexpr DeviceName staged{"matmul/epilogue.cuh", "gemm::staged"};
constexpr DeviceName fetched_type{"matmul/problem.cuh", "gemm::Fetched"};
constexpr DeviceName combine_apart{"matmul/epilogue.cuh", "gemm::combine_apart"};
constexpr DeviceName combine_lanes{"combine.cuh", "combine_lanes"};

constexpr int piece_rows = 16;
constexpr int most_fetched_registers = 32;

bool is_partial(const Segment& segment, const Store& store) {
  return segment[store.value].as<term::Result>() != nullptr;
}

bool touches_only_summaries(const Segment& segment) {
  return major_load_bytes(segment) == 0 &&
         std::ranges::all_of(segment.stores, [&](const Store& store) { return is_partial(segment, store); });
}

// A warp covers a piece in steps, with one vector for each thread. They go down the piece, so that accesses
// of memory are as long as its rows. Without any, a reduction of rows is cheaper if each thread stays in one
// row.
class EpilogueWriter {
 public:
  EpilogueWriter(Emitter& emitter, const Work& work, const Tiling& tiling)
      : emitter_(emitter),
        b_(emitter.b),
        segment_(work.segment),
        work_(work),
        tiling_(tiling),
        steps_go_across_(work.reduction == Reduction::OfRows && work.width > 1 &&
                         touches_only_summaries(segment_)),
        vectors_across_(tiling.piece_columns / work.width),
        threads_across_(steps_go_across_ ? warp_size / piece_rows : vectors_across_),
        pieces_across_(tiling.columns / work.parts() / tiling.piece_columns),
        step_(b_.counter("step", piece_rows * vectors_across_ / warp_size)),
        combines_(work.reduction == Reduction::None ? std::vector<TermId>()
                                                    : segment_.find<term::Combine>()) {
    for (const Store& store : segment_.stores)
      (is_partial(segment_, store) ? partials_ : each_point_).stores.push_back(store);
    for (const TermId id : combines_) each_point_.roots.push_back(segment_[id].operands.front());
    each_point_.uses_pairs = true;
  }

  EmittedEpilogue run() && {
    const Parameter piece = {"const gemm::Piece&", "piece"};
    const Value fetch = b_.lambda("fetch", {piece}, [&] { return fetch_loads(); });
    if (work_.reduction == Reduction::OfRows)
      states_ = b_.array("states", state_type(emitter_, combines_), {count_of(row_step())});
    return {fetch,
            b_.procedure("apply", {piece, {"const " + fetched_type_ + "&", "fetched"}}, [&] { apply(); })};
  }

 private:
  Expr coordinate(std::string_view name, const Expr& count) {
    return count == 1
               ? 0
               : b_.as_index(b_.constant(name, b_.index_type(), word("piece").member(name)), 0, count - 1);
  }

  void enter_piece() {
    const auto& [batch, rows, columns, split_axis] = work_.geometry;
    const int cluster_rows = tiling_.rows * tiling_.cluster;
    outer_ = Shape(segment_.extents.size());
    batch.set_point(coordinate("batch", batch.extent()), outer_);
    if (split_axis) outer_[*split_axis] = coordinate("split", tiling_.splits);
    piece_row_ = coordinate("row", ceil_div(rows.extent(), cluster_rows) * (cluster_rows / piece_rows));
    if (work_.has_groups_of_rows())
      group_begin_ = coordinate("begin", rows.extent() + 1),
      group_end_ = coordinate("end", rows.extent() + 1);
    piece_column_ =
        coordinate("column", ceil_div(columns.extent(), tiling_.columns / work_.parts()) * pieces_across_);
    const Expr thread = b_.thread_index() % warp_size;
    thread_row_ = b_.define("thread_row", steps_go_across_ ? thread % piece_rows : thread / threads_across_);
    thread_column_ =
        b_.define("thread_column", steps_go_across_ ? thread / piece_rows : thread % threads_across_);
    vector_ = piece_column_ * vectors_across_ + thread_column_;
  }

  Expr first_row() const { return group_begin_ + piece_row_ * piece_rows; }
  Expr row_step() const { return steps_go_across_ ? 0 : step_; }
  Expr row_in_piece() const { return row_step() * (warp_size / threads_across_) + thread_row_; }
  Expr vectors_skipped() const { return steps_go_across_ ? step_ * threads_across_ : 0; }

  // Asked of a whole piece where possible.
  static Expr exists(const Side& side, const Expr& index, int in_piece) {
    return side.extent() % in_piece == 0 ? less(index / in_piece, side.extent() / in_piece)
                                         : less(index, side.extent());
  }

  Place place_at(const Expr& row, const Expr& first_column, const Expr& lane) {
    const auto& [batch, rows, columns, split_axis] = work_.geometry;
    const Expr has_row = work_.has_groups_of_rows() ? less(row, group_end_) : exists(rows, row, piece_rows);
    Place place{outer_, lane, has_row * exists(columns, first_column, tiling_.piece_columns)};
    rows.set_point(row, place.coordinates);
    columns.set_point(first_column + lane, place.coordinates);
    if (lane != 0 && !emitter_.facts.is_multiple(columns.extent(), work_.width)) {
      place.mask = b_.function(cuh::lanes_between, work_.width,
                               b_.index_type())({word("0"), b_.integer(columns.extent() - first_column)});
    }
    return place;
  }

  Place own_place() {
    return place_at(first_row() + row_in_piece(), (vector_ + vectors_skipped()) * work_.width, emitter_.lane);
  }

  bool is_vector_load(Evaluator& evaluator, TermId id, const Place& place) const {
    return segment_[id].axes.meets(place.lane_axes()) && evaluator.can_stash(id, place);
  }

  // Operands that change with the row as well as the column come from far, so they are loaded a piece ahead.
  Value fetch_loads() {
    enter_piece();
    const Place place = own_place();
    Evaluator evaluator(emitter_);
    std::vector<Type> fields;
    int registers = 0;
    for (const TermId id : needed_for(segment_, each_point_.all_roots(), {})) {
      const Term& term = segment_[id];
      if (!is_vector_load(evaluator, id, place) || !term.axes.meets(work_.geometry.rows.set())) continue;
      registers += count_of(step_) * work_.width * size_of(term.dtype) / 4;
      if (registers > most_fetched_registers) break;
      fetched_.push_back(id);
      fields.push_back(
          concat(b_.use(cuh::pack_type, type_of(term.dtype), work_.width), "[", count_of(step_), "]"));
    }
    fetched_type_ = b_.use(fetched_type, join(fields, ", "));
    Value result = b_.variable("fetched", fetched_type_);
    const std::vector<Value> packs = evaluator.fetch(fetched_, place, step_);
    b_.unroll(step_, [&] {
      for (std::size_t k = 0; k < packs.size(); ++k)
        b_.assign(fetched_field(result, k)[b_.integer(step_)], packs[k][b_.integer(step_)]);
    });
    return result;
  }

  void bind_products(Evaluator& evaluator) {
    int offset = 0;
    for (const Pass& pass : work_.passes) {
      for (const TermId id : pass.products) {
        const DType dtype = segment_[id].dtype;
        const Value values = b_.function(staged, type_of(dtype), work_.width, tiling_.piece_columns)(
            {infix(word("piece").member("staging"), "+", word(concat(offset))), b_.integer(row_in_piece()),
             b_.integer((thread_column_ + vectors_skipped()) * work_.width)});
        evaluator.bind_pack(id, b_.constant("product", "auto", values), emitter_.lane);
        offset += piece_rows * tiling_.piece_columns * size_of(dtype);
      }
    }
  }

  void apply() {
    enter_piece();
    Evaluator evaluator(emitter_);
    for (std::size_t k = 0; k < fetched_.size(); ++k)
      evaluator.bind_pack(fetched_[k], fetched_field(word("fetched"), k)[b_.integer(step_)], emitter_.lane);
    if (work_.reduction == Reduction::OfColumns)
      states_ = b_.array("states", state_type(emitter_, combines_), {work_.width});
    if (work_.reduction == Reduction::OfRows) {
      b_.when(at_most(piece_column_ % pieces_across_, 0),
              [&] { b_.unroll(row_step(), [&] { b_.assign(state_at(row_step()), braces()); }); });
    }
    if (!steps_go_across_)
      evaluator.fetch(loads_of_columns(evaluator), place_at(0, vector_ * work_.width, emitter_.lane), 0,
                      true);
    if (steps_go_across_) {
      declare_operands(count_of(step_) * work_.width);
      mask_ = b_.variable("mask", "u32", word("0"));
    }
    // Without branches between them, the steps hide each other's latency.
    Place place = own_place();
    const bool is_same_in_all_steps =
        step_ == 0 || !mentions(place.exists, Role::Local, step_.as_atom()->variable.id);
    b_.when(is_same_in_all_steps ? std::exchange(place.exists, 1) : 1, [&] {
      b_.unroll(step_, [&] {
        Evaluator inner = evaluator;
        bind_products(inner);
        inner.run(place, accumulating(each_point_));
      });
      if (steps_go_across_) add_operands(0, *mask_);
    });
    if (work_.reduction == Reduction::OfRows) store_partial_rows();
    if (work_.reduction == Reduction::OfColumns) store_partial_columns();
  }

  // These serve all steps.
  std::vector<TermId> loads_of_columns(Evaluator& evaluator) {
    const Place place = own_place();
    std::vector<TermId> loads = needed_for(segment_, each_point_.all_roots(), {});
    std::erase_if(loads, [&](TermId id) {
      return !is_vector_load(evaluator, id, place) || evaluator.knows(id) ||
             segment_[id].axes.meets(work_.geometry.rows.set());
    });
    return loads;
  }

  Value state_at(const Expr& index) const { return (*states_)[b_.integer(index)]; }

  void declare_operands(int count) {
    operands_.clear();
    for (const TermId id : combines_)
      operands_.push_back(b_.array("operands", type_of(segment_[id].dtype), {count}, braces()));
  }

  void add_operands(const Expr& state, const Value& mask) {
    for (std::size_t k = 0; k < operands_.size(); ++k)
      b_.evaluate(state_part(state_at(state), k, operands_.size()).member("add")({operands_[k], mask}));
  }

  // The same work, which also collects the reductions' operands. All that a thread has of a row are added at
  // once.
  Evaluator::Work accumulating(Evaluator::Work work) {
    if (combines_.empty()) return work;
    const bool is_of_rows = work_.reduction == Reduction::OfRows;
    const Expr first = steps_go_across_ ? step_ * work_.width : 0;
    if (!steps_go_across_) declare_operands(is_of_rows ? work_.width : 1);
    work.visit = [=, this](Evaluator& lane, const Place& place) {
      for (std::size_t k = 0; k < operands_.size(); ++k)
        b_.assign(operands_[k][b_.integer(is_of_rows ? first + place.lane : 0)],
                  lane[segment_[combines_[k]].operands.front()]);
      if (!is_of_rows) add_operands(place.lane, word("1u"));
    };
    if (!is_of_rows) return work;
    work.after = [=, this](Evaluator& inner, const Place& place) {
      if (!steps_go_across_) return add_operands(row_step(), inner.mask_of(place));
      b_.assign(*mask_, infix(*mask_, "|", infix(inner.mask_of(place), "<<", b_.integer(first))));
    };
    return work;
  }

  void store_partials(const Expr& index, Place place, const Expr& leads) {
    Evaluator evaluator(emitter_);
    for (std::size_t k = 0; k < combines_.size(); ++k)
      evaluator.bind(combines_[k], state_part(state_at(index), k, combines_.size()));
    place.exists *= leads;
    evaluator.run(place, partials_);
  }

  void store_partial_rows() {
    const Expr first_column = piece_column_ / pieces_across_ * pieces_across_ * tiling_.piece_columns;
    b_.when(at_most(pieces_across_ - 1, piece_column_ % pieces_across_), [&] {
      b_.unroll(row_step(), [&] {
        const Value combine = steps_go_across_ ? b_.function(combine_apart, piece_rows)
                                               : b_.function(combine_lanes, threads_across_);
        b_.evaluate(combine({state_at(row_step())}));
        store_partials(row_step(), place_at(first_row() + row_in_piece(), first_column, 0),
                       at_most(thread_column_, 0));
      });
    });
  }

  void store_partial_columns() {
    b_.unroll(emitter_.lane,
              [&] { b_.evaluate(b_.function(combine_apart, threads_across_)({state_at(emitter_.lane)})); });
    store_partials(emitter_.lane, place_at(first_row(), vector_ * work_.width, emitter_.lane),
                   at_most(thread_row_, 0));
  }

  Emitter& emitter_;
  KernelBuilder& b_;
  const Segment& segment_;
  const Work& work_;
  const Tiling& tiling_;
  const bool steps_go_across_;
  const int vectors_across_, threads_across_, pieces_across_;
  const Expr step_;
  const std::vector<TermId> combines_;
  Evaluator::Work each_point_, partials_;
  std::vector<TermId> fetched_;
  Type fetched_type_;
  std::optional<Value> states_;  // Of reductions: for each step along rows, and for each lane down columns.

  // Of the function that is being written.
  std::vector<Expr> outer_;
  Expr piece_row_, piece_column_, thread_row_, thread_column_, vector_;
  Expr group_begin_, group_end_;
  std::vector<Value> operands_;  // Of each reduction.
  std::optional<Value> mask_;    // Of those that exist, if they come from several steps.
};

// Both sweeps go over the same staged piece.
EmittedEpilogue in_two_sweeps(Emitter& emitter, const Work& work, const Tiling& tiling) {
  Work storing = work, reducing = work;
  storing.reduction = Reduction::None;
  storing.width = 1;
  std::erase_if(storing.segment.stores, [&](const Store& store) { return is_partial(work.segment, store); });
  std::erase_if(reducing.segment.stores,
                [&](const Store& store) { return !is_partial(work.segment, store); });
  const auto write = [&](const Work& sweep) {
    Emitter own(sweep.segment, emitter, sweep.width);
    return EpilogueWriter(own, sweep, tiling).run();
  };
  const EmittedEpilogue stores = write(storing), reductions = write(reducing);
  const auto both = [&] {
    emitter.b.evaluate(stores.apply({word("piece"), braces()}));
    emitter.b.evaluate(reductions.apply({word("piece"), word("fetched")}));
  };
  return {reductions.fetch,
          emitter.b.procedure("apply", {{"const gemm::Piece&", "piece"}, {"const auto&", "fetched"}}, both)};
}

}  // namespace

Value fetched_field(Value fetched, std::size_t position) {
  for (std::size_t skipped = 0; skipped < position; ++skipped) fetched = fetched.member("rest");
  return fetched.member("first");
}

EmittedEpilogue emit_epilogue(Emitter& emitter, const Work& work, const Tiling& tiling) {
  return work.stores_singly ? in_two_sweeps(emitter, work, tiling)
                            : EpilogueWriter(emitter, work, tiling).run();
}

}  // namespace warpweld::matmul
