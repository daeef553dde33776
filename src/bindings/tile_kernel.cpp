// A TileProgram with the calling convention of a Python function.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/error.h"
#include "base/text.h"
#include "bindings/dlpack.h"
#include "bindings/executable.h"
#include "bindings/pytorch.h"
#include "program/stack_arena.h"
#include "program/tile_program.h"
#include "saved/tile_caller.h"

namespace warpweld::bindings {
namespace {

// What `warpweld.tile` does for a call.
struct Callbacks {
  nb::tuple plain_types;     // Of the tensors that PyTorch need not see being used.
  nb::object count_modes;    // () -> how many dispatch modes, such as a tracer's, must see each operator.
  nb::object admit_cpu;      // () -> whether CPU tensors may run in the emulator.
  nb::object default_place;  // () -> the ordinal for a call that has no inputs.
  nb::object warn;           // (message)
  nb::object mark_changed;   // (tensors), so that a backward pass that needs their old values refuses to run.
};

// How a call differs whose tensors are another library's. With None, it is as for PyTorch's.
struct Library {
  nb::handle stream = nb::none();    // An address.
  nb::handle allocate = nb::none();  // (sizes, strides, dtype) -> (array, its capsule).
};

std::string class_name(nb::handle object) { return nb::inst_name(object).c_str(); }

Scalar read_scalar(const TileScalar& declared, nb::handle argument) {
  const bool is_real = is_float(declared.dtype);
  if (is_real) {
    const double value = PyFloat_AsDouble(argument.ptr());
    if (value != -1 || PyErr_Occurred() == nullptr) return value;
  } else {
    const std::int64_t value = PyLong_AsLongLong(argument.ptr());
    if (value != -1 || PyErr_Occurred() == nullptr) return value;
  }
  PyErr_Clear();
  tile::fail(
      declared.location,
      concat("argument '", declared.name, "' is declared as ", declared.dtype, ", but is ",
             PyLong_Check(argument.ptr()) ? "too large for it" : "of type " + class_name(argument), "."));
}

// The arguments of one call, in the program's terms.
class Arguments {
 public:
  Arguments(const TileContract& contract, const PyTorch& pytorch) : contract_(contract), pytorch_(pytorch) {
    inputs_.reserve(contract.inputs().size());
    scalars_.reserve(contract.definition().scalars.size());
  }

  void add_scalar(nb::handle argument) {
    scalars_.push_back(read_scalar(contract_.definition().scalars[scalars_.size()], argument));
  }

  // A tensor of PyTorch's, or a DLPack capsule, which must outlive the call.
  void add_tensor(nb::handle argument) {
    const bool is_capsule = PyCapsule_CheckExact(argument.ptr());
    const std::optional<dlpack::Tensor> description =
        is_capsule ? open(argument) : pytorch_.describe(argument);
    if (!description) refuse("is a tensor without memory or strides, such as a meta or a sparse one.");
    if (!dlpack::ordinal_of(*description))
      refuse("is on a device that is neither an NVIDIA GPU nor the CPU.");
    const std::optional<TensorView> view = dlpack::view_of(*description);
    if (!view) refuse(concat("has a dtype that kernels cannot take. It is declared as ", next().dtype, "."));
    if (has_negative_extent(view->layout)) refuse("has a negative stride. Pass a contiguous copy.");
    // Only the imaginary part of a conjugate is negated lazily, and its elements never lie side by side.
    const bool is_dense = !view->layout.strides.empty() && view->layout.strides.back() == 1;
    if (!is_dense && !is_capsule && nb::cast<bool>(argument.attr("is_neg")()))
      refuse("is negated lazily. Pass the result of its `resolve_neg()`.");
    inputs_.push_back(*view);
  }

  bool has_tensors() const { return !inputs_.empty(); }
  TileCall call() const { return {has_tensors() ? inputs_.front().ordinal : cpu_ordinal, inputs_, scalars_}; }

 private:
  const tile::Buffer& next() const { return contract_.input(inputs_.size()).buffer; }

  [[noreturn]] void refuse(const std::string& reason) const {
    tile::fail(next().location, concat("argument '", next().name, "' ", reason));
  }

  dlpack::Tensor open(nb::handle capsule) {
    const std::optional<dlpack::Export> given = dlpack::look_into(capsule, arena_);
    if (!given) refuse(concat("is exported in a version of DLPack later than ", dlpack::major_version, "."));
    if (contract_.is_written(contract_.inputs()[inputs_.size()])) {
      if (given->is_read_only) refuse("is written by the kernel, but is read-only.");
      if (given->is_copy) refuse("is written by the kernel, but its library exports only a copy of it.");
    }
    return given->tensor;
  }

  const TileContract& contract_;
  const PyTorch& pytorch_;
  StackArena<1024> arena_;
  std::pmr::vector<TensorView> inputs_{&arena_};
  std::pmr::vector<Scalar> scalars_{&arena_};
};

class PythonHost final : public TileHost {
 public:
  PythonHost(const PyTorch& pytorch, const Callbacks& callbacks, Library library, std::size_t results)
      : pytorch_(pytorch), callbacks_(callbacks), library_(library), results_to_come_(results) {
    if (results > 1) result_ = nb::list();
  }

  bool enter(int ordinal) override {
    ordinal_ = ordinal;
    return ordinal != cpu_ordinal || nb::cast<bool>(callbacks_.admit_cpu());
  }

  std::byte* allocate_output(const TensorLayout& layout) override {
    if (library_.allocate.is_none()) {
      const PyTorch::DeviceScope scope(pytorch_, ordinal_);
      const nb::object tensor = pytorch_.allocate(layout, ordinal_);
      add_result(tensor);
      return pytorch_.view(tensor).data;
    }
    const nb::object made =
        library_.allocate(std::vector(layout.sizes.begin(), layout.sizes.end()),
                          std::vector(layout.strides.begin(), layout.strides.end()), layout.dtype);
    add_result(made[0]);
    StackArena<64> arena;
    return dlpack::first_element(dlpack::look_into(nb::object(made[1]), arena).value().tensor);
  }

  Stream stream() override {
    return library_.stream.is_none() ? pytorch_.current_stream(ordinal_)
                                     : PyLong_AsVoidPtr(library_.stream.ptr());
  }

  void warn(const std::string& message) override { callbacks_.warn(message); }
  void wait_for(const std::function<void()>& work) override { pytorch_.without_gil(work); }

  // None, the one output, or a list of several.
  const nb::object& result() const { return result_; }

 private:
  void add_result(const nb::object& output) {
    if (results_to_come_ == 0) return workspaces_.push_back(output);
    --results_to_come_;
    if (result_.is_none()) {
      result_ = output;
    } else {
      nb::borrow<nb::list>(result_).append(output);
    }
  }

  const PyTorch& pytorch_;
  const Callbacks& callbacks_;
  Library library_;
  std::size_t results_to_come_;
  std::vector<nb::object> workspaces_;
  int ordinal_ = cpu_ordinal;
  nb::object result_ = nb::none();
};

class TileKernel {
 public:
  // A call returns the first `results` of the outputs; the others are workspaces. `is_tensor` has an entry
  // for each argument of a call.
  TileKernel(Runtime& runtime, const PyTorch& pytorch, const Callbacks& callbacks, TileDefinition definition,
             std::vector<std::size_t> outputs, std::size_t results, std::vector<bool> is_tensor, bool debug,
             const std::optional<std::string>& emulated)
      : runtime_(runtime),
        pytorch_(pytorch),
        callbacks_(callbacks),
        program_(std::make_shared<TileProgram>(
            runtime, TileContract(std::move(definition), std::move(outputs)),
            ProgramOptions{.debug = debug,
                           .device = emulated ? std::optional(device_named(*emulated)) : std::nullopt})),
        results_(results),
        is_tensor_(std::move(is_tensor)),
        flavor_(debug ? Flavor::Debug : Flavor::Release) {}

  const TileProgram& program() const { return *program_; }

  // A step of a graph, which enters no Python frame. `use` is a TileUse in JSON.
  ExternalCall as_external_call(const std::string& use) const {
    return {.tile = std::make_shared<saved::TileCaller>(
                runtime_, saved::decode_tile_use(saved::Json::parse(use, "a call of a tile kernel")),
                program_,
                [&callbacks = callbacks_](const std::string& message) { callbacks.warn(message); })};
  }

  // NotImplemented if the arguments are too many or too few, or if PyTorch must see the call.
  nb::object try_run(const nb::tuple& given) const {
    if (given.size() != is_tensor_.size() || nb::bool_(callbacks_.count_modes()))
      return nb::not_implemented();
    for (std::size_t i = 0; i < is_tensor_.size(); ++i) {
      if (is_tensor_[i] && !is_plain(given[i])) return nb::not_implemented();
    }
    return run(given, {});
  }

  nb::object run(const nb::tuple& given, Library library) const {
    Arguments arguments(program_->contract(), pytorch_);
    read(given, arguments);
    TileCall call = arguments.call();
    if (!arguments.has_tensors()) call.ordinal = nb::cast<int>(callbacks_.default_place());
    PythonHost host(pytorch_, callbacks_, library, results_);
    program_->run(call, host);
    mark_written(given);
    return host.result();
  }

  std::vector<std::string> sources(const std::optional<nb::tuple>& given, nb::handle place) const {
    std::vector<std::string> texts;
    for (KernelSource& kernel : lower(given, device_at(runtime_, place)))
      texts.push_back(std::move(kernel.source));
    return texts;
  }

  std::vector<const Binary*> binaries(const std::optional<nb::tuple>& given, nb::handle place) const {
    const Device device = device_at(runtime_, place);
    const std::vector<KernelSource> kernels = lower(given, device);
    const nb::gil_scoped_release unlocked;
    std::vector<const Binary*> compiled;
    for (const tile::Function& function : program_->contract().definition().kernels)
      compiled.push_back(&compile_tile_kernel(runtime_, function, kernels[compiled.size()], device, flavor_));
    return compiled;
  }

 private:
  bool is_plain(nb::handle tensor) const {
    for (const nb::handle type : callbacks_.plain_types) {
      if (tensor.type().is(type)) return true;
    }
    return false;
  }

  void mark_written(const nb::tuple& given) const {
    const TileContract& contract = program_->contract();
    for (std::size_t i = 0, input = 0; i < is_tensor_.size(); ++i) {
      if (is_tensor_[i] && contract.is_written(contract.inputs()[input++]) &&
          !PyCapsule_CheckExact(given[i].ptr()))
        callbacks_.mark_changed(nb::make_tuple(given[i]));
    }
  }

  void read(const nb::tuple& given, Arguments& arguments) const {
    if (given.size() != is_tensor_.size()) throw InternalError("a tile kernel's arguments were not counted");
    for (std::size_t i = 0; i < is_tensor_.size(); ++i) {
      if (is_tensor_[i]) {
        arguments.add_tensor(given[i]);
      } else {
        arguments.add_scalar(given[i]);
      }
    }
  }

  std::vector<KernelSource> lower(const std::optional<nb::tuple>& given, const Device& device) const {
    if (!given) return program_->sources(nullptr, device);
    Arguments arguments(program_->contract(), pytorch_);
    read(*given, arguments);
    const TileCall call = arguments.call();
    return program_->sources(&call, device);
  }

  Runtime& runtime_;
  const PyTorch& pytorch_;
  const Callbacks& callbacks_;
  std::shared_ptr<const TileProgram> program_;
  std::size_t results_;
  std::vector<bool> is_tensor_;
  Flavor flavor_;
};

// Dynamo can only trace a `__call__` that is written in Python, but entering one costs a tenth of a launch.
// So the class keeps it, and the interpreter's own calls try the instance's `_try_run` first. The limited
// API has no way to do that.
void call_try_run_first([[maybe_unused]] nb::type_object type) {
#ifndef Py_LIMITED_API
  auto* const slots = reinterpret_cast<PyTypeObject*>(type.ptr());
  static PyObject* const name = PyUnicode_InternFromString("_try_run");
  static const ternaryfunc call_in_python = slots->tp_call;  // The same for every class that Python defines.
  slots->tp_call = [](PyObject* self, PyObject* arguments, PyObject* keywords) {
    if (keywords == nullptr || PyDict_GET_SIZE(keywords) == 0) {
      PyObject* const result = PyObject_CallMethodOneArg(self, name, arguments);
      if (result != Py_NotImplemented) return result;
      Py_DECREF(result);
    }
    return call_in_python(self, arguments, keywords);
  };
#endif
}

std::vector<bool> written_tensors(const TileKernel& kernel) {
  const TileContract& contract = kernel.program().contract();
  std::vector<bool> written(contract.definition().tensors.size());
  for (std::size_t i = 0; i < written.size(); ++i) written[i] = contract.is_written(i);
  return written;
}

auto symbol_sources(const TileKernel& kernel) {
  std::vector<std::tuple<int, std::size_t, std::size_t, bool, std::int64_t>> sources;
  for (const auto& source : kernel.program().contract().symbol_sources())
    sources.emplace_back(source.symbol, source.input, source.axis, source.is_stride, source.factor);
  return sources;
}

}  // namespace

void bind_tile_kernel(nb::module_& module) {
  auto tile = nb::borrow<nb::module_>(module.attr("tile"));
  tile.def("call_try_run_first", call_try_run_first);
  nb::class_<Callbacks>(tile, "Callbacks")
      .def(nb::init<nb::tuple, nb::object, nb::object, nb::object, nb::object, nb::object>());

  nb::class_<Binary>(tile, "Binary")
      .def_ro("ptx", &Binary::ptx)
      .def_prop_ro("cubin",
                   [](const Binary& binary) { return nb::bytes(binary.cubin.data(), binary.cubin.size()); })
      .def_prop_ro("registers", [](const Binary& binary) { return binary.usage.registers; })
      .def_prop_ro("spill_bytes", [](const Binary& binary) { return binary.usage.spill_bytes; });

  nb::class_<TileKernel>(tile, "TileKernel")
      .def(nb::init<Runtime&, const PyTorch&, const Callbacks&, TileDefinition, std::vector<std::size_t>,
                    std::size_t, std::vector<bool>, bool, const std::optional<std::string>&>(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>())
      .def("as_external_call", &TileKernel::as_external_call)
      .def("try_run", &TileKernel::try_run)
      .def(
          "run",
          [](const TileKernel& kernel, const nb::tuple& given, nb::handle stream, nb::handle allocate) {
            return kernel.run(given, {stream, allocate});
          },
          nb::arg(), nb::arg().none(), nb::arg().none())
      .def("sources", &TileKernel::sources, nb::arg().none(), nb::arg())
      .def("binaries", &TileKernel::binaries, nb::arg().none(), nb::arg(), nb::rv_policy::copy)
      .def_prop_ro("written", written_tensors)
      .def_prop_ro("symbol_sources", symbol_sources);
}

}  // namespace warpweld::bindings
