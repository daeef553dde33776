#include "bindings/pytorch.h"

#include "base/error.h"
#include "base/text.h"

namespace warpweld::bindings {

// DLPackExchangeAPI, of DLPack 1.3. Its functions return 0, or set a Python error.
struct ExchangeTable {
  std::uint32_t major_version, minor_version;
  void* older_table;
  void* owning_conversions[3];
  int (*describe)(void* object, nb::dlpack::dltensor* tensor);
  int (*current_stream)(std::int32_t device_type, std::int32_t ordinal, void** stream);
};

namespace {

using Code = nb::dlpack::dtype_code;

constexpr Code code_of(DType dtype) {
  switch (dtype) {
    case DType::Bool: return Code::Bool;
    case DType::UInt8: return Code::UInt;
    case DType::BFloat16: return Code::Bfloat;
    default: return is_float(dtype) ? Code::Float : Code::Int;
  }
}

TensorView view_as(const nb::dlpack::dltensor& tensor, DType dtype) {
  const auto rank = static_cast<std::size_t>(tensor.ndim);
  return {.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
          .layout = {dtype, {tensor.shape, rank}, {tensor.strides, rank}},
          .ordinal =
              tensor.device.device_type == nb::device::cuda::value ? tensor.device.device_id : cpu_ordinal};
}

nb::object tuple_of(std::span<const std::int64_t> numbers) {
  nb::object tuple = nb::steal(PyTuple_New(std::ssize(numbers)));
  if (!tuple.is_valid()) throw nb::python_error();
  for (Py_ssize_t i = 0; i < std::ssize(numbers); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, nb::int_(numbers[i]).release().ptr());
  }
  return tuple;
}

}  // namespace

std::optional<TensorView> view_of(const nb::dlpack::dltensor& tensor) {
  for (const DTypeTraits& row : dtype_table) {
    if (static_cast<Code>(tensor.dtype.code) == code_of(row.dtype) && tensor.dtype.bits == 8 * row.bytes)
      return view_as(tensor, row.dtype);
  }
  return std::nullopt;
}

PyTorch::PyTorch(Functions functions)
    : functions_(std::move(functions)),
      table_(static_cast<const ExchangeTable*>(functions_.exchange_table.data("dlpack_exchange_api"))) {
  if (table_->major_version != 1) {
    throw SystemError(
        concat("this PyTorch speaks DLPack ", table_->major_version, ", and warpweld speaks 1"));
  }
}

std::optional<nb::dlpack::dltensor> PyTorch::describe(nb::handle tensor) const {
  nb::dlpack::dltensor description;
  if (table_->describe(tensor.ptr(), &description) == 0) return description;
  PyErr_Clear();
  return {};
}

TensorView PyTorch::view(nb::handle tensor) const {
  nb::dlpack::dltensor description;
  if (table_->describe(tensor.ptr(), &description) != 0) throw nb::python_error();
  if (const auto view = view_of(description)) return *view;
  throw UserError(concat("kernels cannot take a tensor of ", nb::str(tensor.attr("dtype")).c_str()));
}

nb::object PyTorch::allocate(const TensorLayout& layout, int ordinal) const {
  const nb::object& empty = ordinal == cpu_ordinal ? functions_.empty_cpu : functions_.empty_cuda;
  const nb::handle dtype = PyTuple_GET_ITEM(functions_.dtypes.ptr(), static_cast<int>(layout.dtype));
  return empty(tuple_of(layout.sizes), tuple_of(layout.strides), dtype);
}

nb::object PyTorch::reinterpret(nb::handle base, const TensorLayout& layout, std::int64_t offset) const {
  return functions_.reinterpret(base, tuple_of(layout.sizes), tuple_of(layout.strides), offset);
}

Stream PyTorch::current_stream(int ordinal) const {
  Stream stream = nullptr;
  if (table_->current_stream(nb::device::cuda::value, ordinal, &stream) != 0) throw nb::python_error();
  return stream;
}

void PyTorch::without_gil(const std::function<void()>& work) const {
  const nb::object display = functions_.while_waiting.is_none() ? nb::object() : functions_.while_waiting();
  if (display.is_valid()) display.attr("__enter__")();
  std::exception_ptr failure;
  try {
    const nb::gil_scoped_release unlocked;
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  if (display.is_valid()) display.attr("__exit__")(nb::none(), nb::none(), nb::none());
  if (failure) std::rethrow_exception(failure);
}

PyTorch::DeviceScope::DeviceScope(const PyTorch& pytorch, int ordinal)
    : exchange_(pytorch.functions_.exchange_device) {
  if (ordinal == cpu_ordinal || exchange_.is_none()) return;
  nb::object previous = exchange_(ordinal);
  if (nb::cast<int>(previous) != ordinal) previous_ = std::move(previous);
}

PyTorch::DeviceScope::~DeviceScope() {
  if (!previous_.is_valid()) return;
  const nb::object result = nb::steal(PyObject_CallOneArg(exchange_.ptr(), previous_.ptr()));
  if (!result.is_valid()) PyErr_WriteUnraisable(exchange_.ptr());
}

}  // namespace warpweld::bindings
