// What the parts of the Python module `warpweld._core` share. Wheels are built with Python's limited API.
#pragma once

#include <nanobind/nanobind.h>

#include "base/device.h"
#include "base/expr.h"
#include "graph/graph.h"

namespace warpweld {
class Runtime;
}  // namespace warpweld

namespace warpweld::bindings {

namespace nb = nanobind;

// Python sees a constant Expr as an int, and any other as one of these. So static shapes are plain tuples.
struct SymbolicExpr {
  Expr expr;
};

// `place` is a GPU's ordinal, or the name of an architecture.
Device device_at(Runtime& runtime, nb::handle place);

// Borrows it from a list or a tuple. Invalid past the end.
inline nb::handle item_of(nb::handle sequence, std::size_t place) {
  const auto get = PyList_Check(sequence.ptr()) ? PyList_GetItem : PyTuple_GetItem;
  PyObject* const item = get(sequence.ptr(), static_cast<Py_ssize_t>(place));
  if (item == nullptr) PyErr_Clear();
  return item;
}

void bind_runtime(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_pytorch(nb::module_& module);
void bind_executable(nb::module_& module);
void bind_saved(nb::module_& module);
void bind_call_key(nb::module_& module);
void bind_tile_language(nb::module_& module);
void bind_tile_kernel(nb::module_& module);

}  // namespace warpweld::bindings

namespace nanobind::detail {

template <>
struct type_caster<warpweld::Expr> {
  NB_TYPE_CASTER(warpweld::Expr, const_name("int | Expr"))

  bool from_python(handle source, std::uint32_t, cleanup_list*) noexcept {
    std::int64_t number = 0;
    if (isinstance<warpweld::bindings::SymbolicExpr>(source)) {
      value = inst_ptr<warpweld::bindings::SymbolicExpr>(source)->expr;
      return true;
    }
    if (!PyLong_Check(source.ptr()) || !try_cast(source, number)) return false;
    value = number;
    return true;
  }

  static handle from_cpp(const warpweld::Expr& expr, rv_policy, cleanup_list* cleanup) noexcept {
    if (const auto number = expr.as_constant()) return PyLong_FromLongLong(*number);
    using Symbolic = warpweld::bindings::SymbolicExpr;
    return make_caster<Symbolic>::from_cpp(Symbolic{expr}, rv_policy::move, cleanup);
  }
};

// Python sees an id as an int.
template <class Id>
struct IdCaster {
  NB_TYPE_CASTER(Id, const_name("int"))

  bool from_python(handle source, std::uint32_t, cleanup_list*) noexcept {
    std::uint32_t index = 0;
    if (!try_cast(source, index)) return false;
    value = static_cast<Id>(index);
    return true;
  }

  static handle from_cpp(Id id, rv_policy, cleanup_list*) noexcept {
    return PyLong_FromSize_t(static_cast<std::size_t>(id));
  }
};

template <>
struct type_caster<warpweld::NodeId> : IdCaster<warpweld::NodeId> {};

}  // namespace nanobind::detail
