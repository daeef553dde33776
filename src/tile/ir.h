// The tile IR: what one block of a hand-written kernel does, as its author wrote it. Plain records.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/dtype.h"
#include "base/expr.h"
#include "base/scalar_op.h"
#include "kernel/signature.h"

namespace warpweld::tile {

struct Location {
  std::string file;
  int line = 0;
  std::string text = {};  // The line itself, if it is known.
};

// Throws a UserError that starts with "file:line: " and ends with the line's text.
[[noreturn]] void fail(const Location& location, const std::string& message);

enum class Scope : std::uint8_t {
  Global,    // An argument.
  Shared,    // One for the block, in shared memory.
  Fragment,  // One for the block, spread over its threads' registers.
  Local,     // One for each thread. A mutable scalar is one of these with no axes.
};

// A BufferId is an index into Function::buffers.
struct Buffer {
  std::string name;
  Scope scope = Scope::Global;
  DType dtype = DType::Float32;
  std::vector<Expr> shape;         // Of symbols; constants unless the scope is Global.
  std::vector<Expr> strides = {};  // Global: in elements, of symbols, and not negative.
  Expr phase = 0;                  // Global: the address's remainder by 16, in bytes. A symbol.
  Location location = {};
  bool is_declared = true;  // By the user. Any other is scratch for the line at `location`.

  // Global: it is no argument itself, but this one's memory with another shape or dtype.
  std::optional<BufferId> viewed = {};

  bool in_memory() const { return scope == Scope::Global || scope == Scope::Shared; }  // Not in registers.
};

std::string describe(const Buffer& buffer);  // For a message: "'x'", or "the scratch for line 12".

enum class VariableId : std::uint32_t {};  // An index into Function::variables.
constexpr std::size_t index_of(VariableId id) { return static_cast<std::size_t>(id); }
using warpweld::index_of;

// Bound once: by a loop, a Let, an Atomic or a Call. It is seen from there to the end of the enclosing block.
struct Variable {
  std::string name;
  DType dtype = DType::Int32;
};

// A scalar expression. Make one with the functions of tile/terms.h, which see to its types.
struct TermNode;
using Term = std::shared_ptr<const TermNode>;

enum class TermKind : std::uint8_t {
  Constant,     // `value`
  Size,         // `size`: a symbolic size or stride, or an integer argument.
  HostScalar,   // The call's host scalar number `id`.
  Variable,     // `id`
  BlockIndex,   // Along axis `id`.
  ThreadIndex,  // Along axis `id`.
  Load,         // Of buffer `id` at `operands`. Outside a Global buffer it is zero.
  Apply,        // `op` of `operands`. Where evaluates only the operand that it chooses.
  Cast,
  Reinterpret,  // The same bits as another dtype.
  Shuffle,  // The first operand as another lane has it. `id` is a Lane, and the second operand says which.
};

enum class Lane : std::uint8_t { Numbered, Xor, Down, Up };

struct TermNode {
  TermKind kind = TermKind::Constant;
  DType dtype = DType::Int32;
  std::vector<Term> operands = {};
  ScalarOp op = ScalarOp::Add;
  int id = 0;
  Scalar value = {};
  Expr size = {};
};

// `begin:end`, or the one index `begin` if `end` is null.
struct Slice {
  Term begin, end = {};
};

// A box of a buffer, with a slice for each of its axes. Axes of extent 1 do not count when two regions are
// matched. One that has single indices alone, as in `copy(a[i, j], tile)`, is the corner of a box with the
// other's extents.
struct Region {
  BufferId buffer;
  std::vector<Slice> slices;
};

enum class Combiner : std::uint8_t { Sum, Max, Min, AbsSum, AbsMax, And, Or, Xor };
enum class LoopKind : std::uint8_t { Serial, Unrolled, Vectorized, Pipelined };
enum class WarpPolicy : std::uint8_t { Square, FullRow, FullColumn };

// Neighbouring threads that work on tiles together: the whole block, or some of its warpgroups.
struct Crew {
  int first = 0, count = 0;

  bool covers(const Crew& other) const {
    return first <= other.first && other.first + other.count <= first + count;
  }
  bool meets(const Crew& other) const {
    return first < other.first + other.count && other.first < first + count;
  }
  auto operator<=>(const Crew&) const = default;
};

// The address of an element, which is not in a fragment. A callee may go on from there to any other.
struct Pointer {
  BufferId buffer;
  std::vector<Term> indices;
  bool is_written = true;
};

enum class Callee : std::uint8_t {
  Pure,        // Its result follows from its arguments.
  Impure,      // Each thread calls it for itself.
  Collective,  // The lanes of a warp call it together.
};

struct Layout;
struct Statement;
using Block = std::vector<Statement>;

// Values are converted to the dtype of what they are stored in. Stores outside a Global buffer are dropped.
namespace statement {

struct Let {
  VariableId variable;
  Term value;
};

struct Store {
  BufferId buffer;
  std::vector<Term> indices;
  Term value;
};

struct Atomic {
  Combiner combiner;  // Sum, Max or Min.
  BufferId buffer;
  std::vector<Term> indices;
  Term value;
  std::optional<VariableId> previous = {};  // Receives what was there.
};

struct For {
  VariableId counter;
  Term begin, end, step;  // As Python's range.
  LoopKind kind = LoopKind::Serial;
  int stages = 0;  // Pipelined: how many copies of each loaded tile there are.
  Block body;
};

// Independent iterations, shared among the block's threads.
struct Parallel {
  std::vector<VariableId> counters;
  std::vector<Term> extents;
  Block body;
  std::shared_ptr<const Layout> layout = {};  // Inferred, if the iterations must run where a fragment lies.
};

struct If {
  Term condition;
  Block then, otherwise;
};

struct While {
  Term condition;
  Block body;
};

struct Break {};
struct Continue {};

struct Copy {
  Region source, destination;
  std::optional<Combiner> atomic = {};  // Combines with the destination, in place of overwriting it.
};

struct Fill {
  Region destination;
  Term value;
};

struct Reduce {
  Combiner combiner;
  Region source, destination;
  int axis = -1;           // Of the source's buffer; a negative one counts from the end.
  bool clear = true;       // Or else the destination's old value takes part.
  bool skips_nan = false;  // For extremes.
};

// Running sums along an axis. The source may be the destination.
struct CumulativeSum {
  Region source, destination;
  int axis = 0;
  bool reverse = false;
};

// c += a @ b
struct Gemm {
  Region a, b, c;
  bool transpose_a = false, transpose_b = false;
  WarpPolicy policy = WarpPolicy::Square;
  Term clear = {};  // If this is given and true, c = a @ b.
  bool allows_tf32 = false;
};

struct Print {
  std::string message;
  std::variant<std::monostate, Term, BufferId> subject = {};
  std::vector<Term> position = {};  // Printed in brackets after the message.
};

struct Assert {
  Term condition;
  std::string message;
};

struct Synchronize {
  bool publishes = false;  // Inferred: it also orders earlier accesses before TMA's and wgmma's.
};

// Of a C++ function. If one of its pointers lies outside a Global buffer, there is no call and the result is
// zero. Narrow floats are passed and returned as float32.
struct Call {
  std::string function;
  Callee kind = Callee::Impure;
  std::vector<std::variant<Term, Pointer>> arguments = {};
  std::optional<VariableId> result = {};
};

// These three work on one of Function::barriers, which are mbarriers. Each thread arrives or waits for
// itself.
struct Arrive {
  Term barrier;
  bool publishes = false;  // As for Synchronize.
};

struct Wait {
  Term barrier;
  Term parity;  // Of the phase that is to end.
};

// A copy from an argument to a shared tile, for which the barrier's current phase waits too.
struct StartCopy {
  Copy copy;
  Term barrier;
};

// Only the crew runs the body. There, tiles and Synchronize are the crew's as they otherwise are the block's.
// No barrier is inferred between crews that have no thread in common.
struct Specialised {
  Crew crew;
  Block body;
};

// The rest are made by the compiler's passes alone.

// Runs in the crew's first thread.
struct Once {
  Block body;
};

// A Gemm on the tensor cores, whose fragments have their layouts.
struct Product {
  Gemm gemm;
  bool by_warpgroups;      // By wgmma, or else by mma.sync.
  bool is_awaited = true;  // Or else an AwaitProducts follows.
};

// Waits for all Products but the last `pending`.
struct AwaitProducts {
  int pending;
  std::vector<BufferId> results = {};
};

// Combines a whole fragment along an axis, into one that lacks the axis.
struct Fold {
  Combiner combiner;
  BufferId source, result;
  int axis;
  bool skips_nan;
  std::optional<BufferId> exchange = {};  // In shared memory, if shuffles do not reach all partial results.
};

// A ring's tiles have one or more stages, which its turns take in rotation. For each turn, a Fetch starts the
// copies, an Await waits for them, and a Release gives the stage back.
struct Fetch {
  int ring;
  Term turn;
  std::vector<Copy> copies;
  Term condition = {};                     // If there is one and it is false, the turn does not exist.
  std::optional<VariableId> counter = {};  // The copies are those of the iteration in which this is...
  Term iteration = {};                     // ...this.
  bool follows_release = false;            // No barrier is needed to keep it from the stage's last readers.
  Term wanted = {};  // If there is one and it is false in that iteration, the turn copies nothing.
};

// To the end of the enclosing block, `tiles` mean this turn's stage.
struct Await {
  int ring;
  Term turn;
  std::vector<BufferId> tiles;
};

struct Release {
  int ring;
  Term turn;
  bool after_loads = false;  // Threads read the stage themselves, and not only through wgmma.
};

// A copy from shared to global memory by TMA.
struct Send {
  Copy copy;
  bool repeats;  // It stands in a loop.
};

}  // namespace statement

struct Statement {
  std::variant<statement::Let, statement::Store, statement::Atomic, statement::For, statement::Parallel,
               statement::If, statement::While, statement::Break, statement::Continue, statement::Copy,
               statement::Fill, statement::Reduce, statement::CumulativeSum, statement::Gemm,
               statement::Print, statement::Assert, statement::Synchronize, statement::Once,
               statement::Product, statement::AwaitProducts, statement::Fold, statement::Fetch,
               statement::Await, statement::Release, statement::Send, statement::Call, statement::Arrive,
               statement::Wait, statement::StartCopy, statement::Specialised>
      action;
  Location location = {};
};

// Blocks start in panels of the grid, so that those which run together share more of their loads.
struct BlockOrder {
  int panel = 0;        // Its width in blocks; 0 keeps the grid's own order.
  bool by_rows = true;  // A panel is `panel` values of the second block index; or else of the first.
};

// An argument whose elements lie elsewhere than their indices say.
struct Arrangement {
  BufferId buffer;
  std::vector<VariableId> point;  // Stand for an element's indices.
  std::vector<Term> place;        // Where it lies.
};

// Where `warpweld.tilelang` and `warpweld.tile` disagree on what a statement means.
struct Rules {
  bool wraps_negative_indices = false;  // An index that is sure to be negative counts from the end.
  bool repeats_atomics = false;         // One that depends on no thread index still happens in each thread.
  bool saturates_e5m2 = false;          // A cast gives the largest finite number in place of infinity.
};

// One kernel. The names in it are the user's text, and may be anything.
struct Function {
  std::string name;
  Location location = {};
  std::vector<Buffer> buffers = {};
  std::vector<Variable> variables = {};
  std::vector<Term> grid = {};  // One to three extents, of constants and Sizes.
  std::array<int, 3> threads = {128, 1, 1};
  BlockOrder order = {};
  Block body;
  int resident_blocks = 0;  // Unless 0, registers are limited so that a multiprocessor can hold this many.
  std::vector<Arrangement> arrangements = {};
  Rules rules = {};
  std::string prelude = {};        // C++ that defines what Calls call.
  std::vector<int> barriers = {};  // How many arrivals end a phase of each.
  bool is_specialised = false;     // By hand: see tile/crews.h.
  bool fast_math = false;  // Allows approximate exponentials and quotients, fused multiply-adds, and TF32.

  Crew whole_block() const { return {0, threads[0] * threads[1] * threads[2]}; }
  BufferId owner_of(BufferId id) const { return (*this)[id].viewed.value_or(id); }
  const Buffer& operator[](BufferId id) const { return buffers[index_of(id)]; }
  const Variable& operator[](VariableId id) const { return variables[index_of(id)]; }
  const Arrangement* arrangement_of(BufferId id) const;  // Null if it has none.
};

}  // namespace warpweld::tile
