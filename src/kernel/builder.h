// Builds a kernel statement by statement. Lambdas give scopes.
//
// Index arithmetic is done on Exprs, which simplify themselves, and becomes code only in `integer` and
// `condition`. Whatever the host can compute becomes a parameter there.
#pragma once

#include <functional>
#include <map>
#include <string_view>

#include "base/expr.h"
#include "base/scalar_op.h"
#include "base/text.h"
#include "kernel/ir.h"
#include "kernel/signature.h"

namespace warpweld {

// A function or type that a header of src/device defines.
struct DeviceName {
  std::string_view header;
  std::string_view name;
};

inline Type type_of(DType dtype) { return Type(traits(dtype).cuda_name); }

// How many values a KernelBuilder::counter takes.
inline int count_of(const Expr& counter) { return static_cast<int>(highest(counter)->constant_part()) + 1; }

class KernelBuilder {
 public:
  using Body = std::function<void()>;

  KernelBuilder(DType index_dtype, int threads);

  DType index_dtype() const { return index_dtype_; }
  Type index_type() const { return type_of(index_dtype_); }
  int threads() const { return kernel_.threads; }

  // The name with its template arguments. Its header gets included.
  template <class... Arguments>
  std::string use(DeviceName name, const Arguments&... arguments) {
    kernel_.headers.emplace(name.header);
    if constexpr (sizeof...(arguments) == 0) return std::string(name.name);
    return concat(name.name, "<", join(std::vector<std::string>{concat(arguments)...}, ", "), ">");
  }
  template <class... Arguments>
  Value function(DeviceName name, const Arguments&... arguments) {
    return word(use(name, arguments...));
  }

  // Parameters.
  Value parameter(std::string_view hint, Type type, Argument argument);
  Value host_scalar(int position, DType dtype);

  // Declarations. A hint is made into a name that no other has.
  Value constant(std::string_view hint, Type type, Value value);
  Value variable(std::string_view hint, Type type, std::optional<Value> initial = {});
  Value array(std::string_view hint, Type type, std::vector<int> extents, std::optional<Value> initial = {});
  Value shared(std::string_view hint, const Type& type, std::int64_t bytes);  // On a 128-byte boundary.
  Value shared_at(std::string_view hint, const Type& type, std::int64_t offset, std::int64_t bytes);

  Value lambda(std::string_view hint, std::vector<Parameter> parameters,
               const std::function<Value()>& result);
  Value pure_lambda(std::string_view hint, std::vector<Parameter> parameters,
                    const std::function<Value()>& result);
  Value procedure(std::string_view hint, std::vector<Parameter> parameters, const Body& body);

  // Statements.
  void assign(Value target, Value value);
  void evaluate(Value value);
  void comment(std::string text);
  void exit();
  void synchronize();
  void when(const Value& condition, const Body& then, const Body& otherwise = {});
  void when(const Expr& condition, const Body& then, const Body& otherwise = {});
  void loop(std::string_view hint, const Expr& begin, const Expr& end, const Expr& step,
            const std::function<void(const Expr&)>& body);

  // These two are loops however seldom they run, so that their bodies may `break` and `continue`.
  void repeat(std::string_view hint, const Expr& count, Unrolling unrolling,
              const std::function<void(const Expr&)>& body);
  void forever(const Body& body);

  // A variable in [0, count) that any number of unrolled loops run over, so that one Value can be made in one
  // of them and used in the next.
  Expr counter(std::string_view hint, int count);
  void unroll(const Expr& counter, const Body& body);

  // Operands have `dtype`, which is not a narrow float.
  Value apply(ScalarOp op, DType dtype, std::vector<Value> operands);
  Value cast(Value value, DType dtype);

  // Index arithmetic.
  Expr thread_index() const { return thread_index_; }
  Expr block_index(const Expr& blocks);
  Expr define(std::string_view hint, const Expr& value);  // A variable of which only the bounds are known.
  Expr name(std::string_view hint, const Expr& value);    // Names a quotient or remainder; returns `value`.
  Expr as_index(Value value, std::optional<Expr> lowest, std::optional<Expr> highest);
  Value integer(const Expr& e) { return integer(e, index_dtype_); }
  Value integer(const Expr& e, DType dtype);
  Value condition(const Expr& e);

  // Fills in the grid's threads and shared memory.
  KernelSource finish(std::string name, Grid grid, int resident_blocks) &&;

 private:
  struct Scope {
    Block block;
    std::map<Expr, Value> named;
  };

  std::string unique(std::string_view hint);
  void emit(Statement statement) { scopes_.back().block.push_back(std::move(statement)); }
  Block collect(const Body& body);

  Value host_integer(const Expr& e, DType dtype);
  Value divisor(const Expr& e, DType dtype);
  Value integer(const AtomPtr& atom, DType dtype);
  Value division(const Atom& atom, DType dtype);
  Value comparison(const Expr& slack, DType dtype);

  DType index_dtype_;
  Kernel kernel_;
  std::vector<Argument> arguments_;
  std::vector<Scope> scopes_;
  Block shared_declarations_;
  std::int64_t shared_bytes_ = 0;
  std::map<std::string, int, std::less<>> uses_of_hint_;
  std::vector<Value> locals_;  // By the id of a Role::Local variable.
  std::map<std::pair<Expr, DType>, Value> integers_, divisors_;
  std::map<std::pair<int, DType>, Value> host_scalars_;
  Expr thread_index_;
};

}  // namespace warpweld
