// What the files of this folder share, as they turn a finished draft into kernel IR.
#pragma once

#include <map>
#include <set>

#include "kernel/builder.h"
#include "tile/indices.h"
#include "tile/regions.h"

namespace warpweld::tile {

// The builder, and the meaning that names have at this point.
struct Emitter {
  explicit Emitter(const Draft& draft);

  const Draft& draft;
  Indices indices;
  KernelBuilder b;

  std::map<int, Expr> axes = {};  // What the Role::Axis variables of `indices` are in the kernel.
  // Parallel counters as the first thread has them. A slot is the same in all, and so a constant once
  // unrolled.
  std::map<int, Expr> first_thread_axes = {};
  std::map<VariableId, Value> variables = {};
  std::map<BufferId, Value> buffers = {};
  std::map<BufferId, Expr> stages = {};  // The one that a tile stands for, unless it is the first.
  std::map<int, Value> rings = {};       // Those that have barriers.
  std::map<std::tuple<BufferId, BufferId, std::vector<int>>, Value> maps = {};  // By argument, tile and axes.
  std::optional<Value> barriers = {};                                           // The function's own.

  // Those who run this point, and a thread's and a warp's number among them.
  Crew crew;
  Expr thread;
  std::optional<Expr> warp = {};  // Known to ptxas to be the same in all lanes.
  std::map<Crew, int> named_barriers = {};

  std::vector<const Block*> loops = {};  // The bodies around this point, innermost last.

  // A narrow fragment holds floats. These may hold more digits than they should, and are rounded when read.
  std::set<BufferId> unrounded_fragments = {};

  // Inside a loop's body: what was loaded before it, and where to put what is stored after it.
  std::map<std::pair<BufferId, std::vector<Expr>>, Value> loaded = {};
  std::map<const statement::Store*, std::function<void(const Value&)>> deferred = {};
  Expr changes_memory = 1;  // False in a thread that only repeats another's iteration.

  // An Expr of `indices` in the kernel's variables.
  Expr in_kernel(const Expr& e);
  std::vector<Expr> in_kernel(std::span<const Expr> all);
  Expr in_first_thread(const Expr& e);
  Expr index(const Term& term) { return in_kernel(indices.of(term)); }

  Value value(const Term& term);
  Value condition(const Term& term);
  Value unrounded(const Term& term, DType dtype);  // For a store that rounds to `dtype` itself.

  Value convert(const Value& value, DType dtype);
  void synchronize();  // The crew.

  // A null condition holds.
  void when(const Term& holds, const KernelBuilder::Body& then, const KernelBuilder::Body& otherwise = {});

  // These take Exprs of `indices`.
  Expr is_inside(BufferId buffer, std::span<const Expr> point);
  Value element(BufferId buffer, std::span<const Expr> point);

  // These take Exprs of the kernel. Offsets count elements.
  Value offset(BufferId buffer, std::span<const Expr> point);
  Expr unswizzled_offset(BufferId tile, std::span<const Expr> point) const;
  Value address(BufferId buffer, std::span<const Expr> point);
  Value int32(const Expr& e) { return b.integer(e, DType::Int32); }
};

std::string identifier(std::string_view name);  // From the user's name, which may be anything.

void emit_block(Emitter& e, const Block& block);
void emit(Emitter& e, const statement::Parallel& loop);
bool emit_as_vectors(Emitter& e, const statement::For& loop);  // False if its body does not allow that.
void emit(Emitter& e, const statement::Fold& fold);
void emit(Emitter& e, const statement::Product& product);
void emit(Emitter& e, const statement::AwaitProducts& await);
void emit_rings(Emitter& e);
void emit(Emitter& e, const statement::Fetch& fetch);
void emit(Emitter& e, const statement::Await& await);
void emit(Emitter& e, const statement::Release& release);
void emit(Emitter& e, const statement::Send& send);
void emit(Emitter& e, const statement::StartCopy& start);
void emit(Emitter& e, const statement::Arrive& arrival);
void emit(Emitter& e, const statement::Wait& wait);
void emit(Emitter& e, const statement::Specialised& specialised);
void emit(Emitter& e, const statement::Call& call);

}  // namespace warpweld::tile
