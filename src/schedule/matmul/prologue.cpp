#include "schedule/matmul/prologue.h"

#include <algorithm>

#include "kernel/device_names.h"
#include "schedule/access.h"
#include "schedule/emit/evaluator.h"
#include "schedule/matmul/checks.h"

namespace warpweld::matmul {
namespace {

constexpr DeviceName make_computed{"matmul/prologue.cuh", "gemm::computed"};
constexpr DeviceName await_together{"matmul/prologue.cuh", "gemm::await_together"};

constexpr int line_axis = Producer::line_axis, position_axis = Producer::position_axis;
constexpr int width = 8, step_depth = 64, threads = 128, own_vectors = 8;

// Loads of any other kind would be waited for one by one.
bool has_plain_loads(const Segment& segment) {
  return std::ranges::all_of(segment.find<term::Load>(), [&](TermId id) {
    const std::optional<Expr> stride =
        stride_of(segment[id].as<term::Load>()->offset, Role::Axis, position_axis);
    return segment[id].inputs.empty() && (stride == Expr(0) || stride == Expr(1));
  });
}

// The loop over the lines of the left factor and the positions in them.
std::optional<Segment> along_lines(const Segment& loop, const Work& work, Facts& facts) {
  const Pass& pass = work.passes.front();
  const term::Matmul& product = work.leader(pass);
  const Side& rows = work.geometry.rows;
  const Shape extents =
      pass.left_is_k_major ? Shape{rows.extent(), product.depth} : Shape{product.depth, rows.extent()};
  if (loop.points(loop.all()) != rows.extent() * product.depth) return {};
  const std::vector<Expr> own = coordinates(extents);
  std::vector<Expr> point(loop.extents.size());
  unflatten(loop, loop.all(), own[line_axis] * extents[position_axis] + own[position_axis], point);
  Segment lines = remap(loop, extents, point);

  const Expr pitch = storage_of(product.left, rows, product.depth, facts).value().pitch;
  const Expr wanted =
      at_start_of(work.segment.all(), product.left.offset) + own[line_axis] * pitch + own[position_axis];
  const Store& store = lines.stores.front();
  if (store.offset != wanted || store.domain != lines.all() || store.condition != 1) return {};
  return lines;
}

std::vector<TermId> loads_of_lines(const Segment& segment) {
  std::vector<TermId> loads = segment.find<term::Load>();
  std::erase_if(loads, [&](TermId id) { return segment[id].axes != Axes::only(line_axis); });
  return loads;
}

// Eight threads cover a cache line. With four, each has half as many lines to hold operands for.
class PrologueWriter {
 public:
  PrologueWriter(Emitter& host, const Work& work, const Tiling& tiling)
      : producer_(work.producer.value()),
        segment_(producer_.segment),
        store_(segment_.stores.front()),
        emitter_(segment_, host, width),
        b_(host.b),
        is_k_major_(work.passes.front().left_is_k_major),
        cluster_rows_(tiling.rows * tiling.cluster),
        team_(loads_of_lines(segment_).empty() ? 8 : 4),
        in_line_((is_k_major_ ? step_depth : tiling.rows) / (width * team_)),
        vector_(b_.counter("vector", own_vectors)),
        line_(b_.counter("line", own_vectors / in_line_)) {}

  Value run() && {
    const Parameter corner = {"const gemm::Corner&", "corner"};
    const Type packs = b_.use(cuh::pack_type, type_of(store_.dtype), width) + "*";
    const Value compute =
        b_.procedure("compute_left", {corner, {packs, "vectors"}}, [&] { compute_vectors(); });
    const Value store = b_.procedure("store_left", {corner, {"const " + packs, "vectors"}}, [&] {
      if (producer_.is_stored) store_vectors();
    });
    return b_.function(make_computed, team_)({compute, store});
  }

 private:
  void enter() {
    const auto coordinate = [&](std::string_view name, const Expr& count) {
      return b_.as_index(b_.constant(name, b_.index_type(), word("corner").member(name)), 0, count - 1);
    };
    const auto in_whole_steps = [&](int axis) {
      const int step = (axis == line_axis) == is_k_major_ ? cluster_rows_ : step_depth;
      return ceil_div(segment_.extents[axis], step) * step;
    };
    first_line_ = coordinate("line", in_whole_steps(line_axis) - (count_of(line_) - 1) * (threads / team_));
    first_vector_ = coordinate("vector", in_whole_steps(position_axis) / width - (in_line_ - 1) * team_);
  }

  Place line_at(const Expr& own) const {
    const Expr line = first_line_ + own * (threads / team_);
    return {{line, 0}, 0, less(line, segment_.extents[line_axis])};
  }

  Place own_vector() {
    const Place line = line_at(vector_ / in_line_);
    const Expr first = (first_vector_ + vector_ % in_line_ * team_) * width,
               length = segment_.extents[position_axis];
    Place place{{line.coordinates[line_axis], first + emitter_.lane},
                emitter_.lane,
                line.exists * less(first, length)};
    if (!emitter_.facts.is_multiple(length, width))
      place.mask =
          b_.function(cuh::lanes_between, width, b_.index_type())({word("0"), b_.integer(length - first)});
    return place;
  }

  void fetch_for_lines(Evaluator& evaluator) {
    const std::vector<TermId> loads = loads_of_lines(segment_);
    const std::vector<Value> packs = evaluator.fetch(loads, line_at(line_), line_, true);
    for (std::size_t k = 0; k < loads.size(); ++k)
      evaluator.bind(loads[k], packs[k][b_.integer(vector_ / in_line_)][word("0")]);
  }

  void compute_vectors() {
    enter();
    const Place place = own_vector();
    Evaluator evaluator(emitter_);
    const TermId root = evaluator.before_rounding(store_.value, store_.dtype);
    evaluator.hoist({root}, {{0, 0}, 0}, segment_.all());
    fetch_for_lines(evaluator);
    const std::vector<Value> packs = evaluator.fetch(evaluator.fetchable({root}, place), place, vector_);
    if (!packs.empty()) b_.evaluate(b_.function(await_together)(packs));
    b_.unroll(vector_, [&] {
      const Value values = b_.array("values", "float", {width}, braces());
      const auto keep = [&](Evaluator& lane, const Place& own) {
        b_.assign(values[b_.integer(own.lane)],
                  own.mask ? select(lane.lane_is_live(own, 1), lane[root], literal(0.0, DType::Float32))
                           : lane[root]);
      };
      evaluator.run(place, {.stores = {}, .roots = {root}, .visit = keep});
      b_.assign(word("vectors")[b_.integer(vector_)],
                b_.function(cuh::pack, type_of(store_.dtype))({values}));
    });
  }

  void store_vectors() {
    enter();
    const Place place = own_vector();
    Evaluator evaluator(emitter_);
    const Expr first = place.at_lane(evaluator.at(place, store_.offset), 0);
    b_.unroll(vector_, [&] {
      b_.evaluate(b_.function(cuh::store)({emitter_.pointer(store_.buffer), b_.integer(first),
                                           word("vectors")[b_.integer(vector_)], evaluator.mask_of(place)}));
    });
  }

  const Producer& producer_;
  const Segment& segment_;
  const Store& store_;
  Emitter emitter_;
  KernelBuilder& b_;
  const bool is_k_major_;
  const int cluster_rows_, team_;
  const int in_line_;               // A thread's vectors.
  const Expr vector_, line_;        // Count a thread's own.
  Expr first_line_, first_vector_;  // In the function that is being written.
};

}  // namespace

std::optional<Work> with_producer(const Segment& gemm, const Segment& loop, bool is_stored, Facts& facts) {
  const Store& store = loop.stores.front();
  if (loop.reduces_or_scans() || loop.scatters() || !is_narrow_float(store.dtype) ||
      gemm.find<term::Matmul>().size() > 1)
    return {};
  std::variant<Work, Refusal> found = find_work(gemm, facts, store.buffer);
  auto* work = std::get_if<Work>(&found);
  if (work == nullptr || work->groups() || !work->geometry.batch.axes.empty()) return {};
  std::optional<Segment> lines = along_lines(loop, *work, facts);
  if (!lines || !has_plain_loads(*lines)) return {};
  if (const std::vector<TermId> checks = lines->find<term::Checked>(); !checks.empty()) {
    std::optional<Segment> taken = take_checks(*lines, checks);
    if (!taken) return {};
    work->checks.push_back(*std::move(taken));
  }
  work->producer = {*std::move(lines), is_stored};
  return std::move(*work);
}

Value emit_prologue(Emitter& host, const Work& work, const Tiling& tiling) {
  return PrologueWriter(host, work, tiling).run();
}

}  // namespace warpweld::matmul
