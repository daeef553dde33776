#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/compiler_fault.h"
#include "bindings/bindings.h"
#include "bindings/executable.h"
#include "program/input_contract.h"
#include "program/invocation.h"

namespace warpweld::bindings {
namespace {

// The classes are written in Python, where one can also derive from a built-in exception.
void set_error(const char* name, const std::exception& error) {
  PyErr_SetString(nb::module_::import_("warpweld.errors").attr(name).ptr(), error.what());
}

void translate_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const OverlapError& error) {
    set_error("OverlapError", error);
  } catch (const AssumptionError& error) {
    set_error("AssumptionError", error);
  } catch (const StrideError& error) {
    const nb::object type = nb::module_::import_("warpweld.errors").attr("StrideError");
    PyErr_SetObject(type.ptr(), type(error.what(), error.wanted).ptr());
  } catch (const IndexError& error) {
    set_error("OutOfRangeError", error);
  } catch (const UserError& error) {
    set_error("UserError", error);
  } catch (const SystemError& error) {
    set_error("CudaError", error);
  } catch (const CompilerFault& fault) {
    const nb::object type = nb::module_::import_("warpweld.errors").attr("CompilerFault");
    const nb::tuple call = nb::make_tuple(fault.symbols, fault.phases, fault.architecture);
    PyErr_SetObject(type.ptr(), type(fault.what(), fault.origins, call).ptr());
  } catch (const InternalError& error) {
    set_error("InternalError", error);
  } catch (const Error& error) {
    set_error("Error", error);
  }
}

}  // namespace
}  // namespace warpweld::bindings

NB_MODULE(_core, module) {
  using namespace warpweld::bindings;
  nb::set_leak_warnings(false);  // PyTorch's caches hold compiled graphs past the interpreter's end.
  nb::register_exception_translator(translate_error);
  bind_runtime(module);
  bind_graph(module);
  bind_attention(module);
  bind_pytorch(module);
  bind_executable(module);
  bind_call_key(module);
  bind_tile_language(module);
  bind_tile_kernel(module);
  bind_saved(module);
}
