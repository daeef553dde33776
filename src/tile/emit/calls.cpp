// Calls of C++ functions.
#include "kernel/device_names.h"
#include "tile/emit/emitter.h"

namespace warpweld::tile {
namespace {

constexpr DeviceName writable{"tile/intrinsics.cuh", "writable"};
constexpr DeviceName intrinsics{"tile/intrinsics.cuh", ""};

// A thread's own array holds its narrow floats as float32, and has no alignment. So a callee gets a copy.
class LocalCopies {
 public:
  explicit LocalCopies(Emitter& e) : e_(e) {}

  Value address(const Pointer& pointer) {
    const BufferId id = pointer.buffer;
    if (!copies_.contains(id)) {
      const Type type = type_of(e_.draft[id].dtype);
      const Value copy = e_.b.array(identifier(e_.draft[id].name) + "stored", "alignas(16) " + type,
                                    {static_cast<int>(e_.draft.elements(id))});
      copies_.emplace(id, copy);
      for_each_element(id, [&](const Value& held, const Value& stored) {
        e_.b.assign(stored, e_.b.function(cuh::narrow, type)({held}));
      });
    }
    if (pointer.is_written) written_.insert(id);
    return infix(copies_.at(id), "+", e_.offset(id, e_.in_kernel(e_.indices.of(pointer.indices))));
  }

  void write_back() {
    for (const BufferId id : written_) {
      for_each_element(id, [&](const Value& held, const Value& stored) {
        e_.b.assign(held, e_.b.function(cuh::widen)({stored}));
      });
    }
  }

 private:
  void for_each_element(BufferId id, const std::function<void(const Value&, const Value&)>& action) {
    const Expr element = e_.b.counter("element", static_cast<int>(e_.draft.elements(id)));
    e_.b.unroll(element, [&] {
      const Value &array = e_.buffers.at(id), index = e_.b.integer(element);
      action(e_.draft[id].shape.empty() ? array : array[index], copies_.at(id)[index]);
    });
  }

  Emitter& e_;
  std::map<BufferId, Value> copies_;
  std::set<BufferId> written_;
};

Value address_in_memory(Emitter& e, const Pointer& pointer) {
  const Value address = e.address(pointer.buffer, e.in_kernel(e.indices.of(pointer.indices)));
  return e.b.function(writable)({address});  // C code seldom says what it only reads.
}

}  // namespace

void emit(Emitter& e, const statement::Call& call) {
  e.b.use(intrinsics);
  std::optional<Value> result;
  if (call.result) {
    const Variable& variable = e.draft.function[*call.result];
    result = e.b.variable(identifier(variable.name), type_of(computed_as(variable.dtype)), braces());
    e.variables.insert_or_assign(*call.result, *result);
  }
  Expr happens = 1;
  for (const Pointer& pointer : pointers_of({call}))
    happens *= e.is_inside(pointer.buffer, e.indices.of(pointer.indices));
  e.b.when(happens, [&] {
    LocalCopies locals(e);
    std::vector<Value> arguments;
    for (const auto& argument : call.arguments) {
      const auto* pointer = std::get_if<Pointer>(&argument);
      arguments.push_back(pointer == nullptr                   ? e.value(std::get<Term>(argument))
                          : e.draft.in_memory(pointer->buffer) ? address_in_memory(e, *pointer)
                                                               : locals.address(*pointer));
    }
    const Value value = word("::" + call.function)(std::move(arguments));  // Our own names must not hide it.
    if (result) {
      e.b.assign(*result, e.convert(value, e.draft.function[*call.result].dtype));
    } else {
      e.b.evaluate(value);
    }
    locals.write_back();
  });
}

}  // namespace warpweld::tile
