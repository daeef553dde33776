// The guards of `warpweld.jit`: all that a trace may have depended on, as one hashable key.
#include <bit>
#include <unordered_map>

#include "bindings/pytorch.h"
#include "program/stack_arena.h"

namespace warpweld::bindings {
namespace {

class CallKey {
 public:
  CallKey(const PyTorch& pytorch, nb::handle tensor_type, nb::handle parameter_type)
      : pytorch_(pytorch), tensor_type_(tensor_type), parameter_type_(parameter_type) {
    numbers_.reserve(128);
  }

  // False if the value holds a tensor that is more than its memory.
  bool add(nb::handle value, int depth = 0) {
    PyObject* const object = value.ptr();
    if (value.type().is(tensor_type_) || value.type().is(parameter_type_)) return add_tensor(value);
    add_type(value.type());
    if (PyTuple_Check(object) || PyList_Check(object) || PyDict_Check(object))
      return add_items(value, depth + 1);
    if (PyFloat_CheckExact(object)) {
      numbers_.push_back(std::bit_cast<std::int64_t>(PyFloat_AsDouble(object)));  // -0.0 is not 0.0.
    } else if (!value.is_none()) {
      objects_.push_back(nb::borrow(value));
    }
    return PyType_IsSubtype(Py_TYPE(object), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())) == 0;
  }

  nb::tuple key_and_tensors() const {
    nb::object key = nb::bytes(numbers_.data(), numbers_.size() * sizeof(std::int64_t));
    if (objects_.empty()) return nb::make_tuple(key, tensors_);
    nb::list parts;
    parts.append(key);
    for (const nb::object& object : objects_) parts.append(object);
    return nb::make_tuple(nb::tuple(parts), tensors_);
  }

 private:
  static constexpr int deepest = 64;
  static constexpr std::int64_t tensor_mark = 0;  // No type has this address.

  // A class that can be collected is held by the key, so that no other gets its address.
  void add_type(nb::handle type) {
    numbers_.push_back(reinterpret_cast<std::int64_t>(type.ptr()));
    if (PyType_HasFeature(reinterpret_cast<PyTypeObject*>(type.ptr()), Py_TPFLAGS_HEAPTYPE) != 0)
      objects_.push_back(nb::borrow(type));
  }

  bool add_items(nb::handle container, int depth) {
    if (depth > deepest) throw nb::type_error("an argument is nested too deeply, or holds itself");
    numbers_.push_back(static_cast<std::int64_t>(nb::len(container)));
    const bool is_mapping = PyDict_Check(container.ptr());
    if (numbers_.back() == 0) return true;
    if (!is_mapping) {
      for (std::size_t i = 0, count = numbers_.back(); i < count; ++i) {
        const nb::handle item = item_of(container, i);
        if (!item.is_valid() || !add(item, depth)) return false;
      }
      return true;
    }
    for (const nb::handle item : container) {
      if (!add(item, depth) || !add(nb::object(container[item]), depth)) return false;
    }
    return true;
  }

  bool add_tensor(nb::handle tensor) {
    static PyObject* const requires_grad = PyUnicode_InternFromString("requires_grad");
    static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");
    static PyObject* const is_conj = PyUnicode_InternFromString("is_conj");
    const auto is_true = [](const nb::object& answer) { return answer.ptr() == Py_True; };

    numbers_.push_back(tensor_mark);
    const auto [known, is_new] = positions_.try_emplace(tensor.ptr(), std::ssize(positions_));
    numbers_.push_back(known->second);
    if (!is_new) return true;
    tensors_.append(tensor);

    const std::optional<nb::dlpack::dltensor> found = pytorch_.describe(tensor);
    if (!found || is_true(tensor.attr(is_neg)())) return false;
    const bool is_complex = found->dtype.code == static_cast<std::uint8_t>(nb::dlpack::dtype_code::Complex);
    if (is_complex && is_true(tensor.attr(is_conj)())) return false;
    numbers_.insert(numbers_.end(),
                    {found->dtype.code, found->dtype.bits, found->device.device_type, found->device.device_id,
                     is_true(tensor.attr(requires_grad)), found->ndim});
    numbers_.insert(numbers_.end(), found->shape, found->shape + found->ndim);
    numbers_.insert(numbers_.end(), found->strides, found->strides + found->ndim);
    return true;
  }

  const PyTorch& pytorch_;
  nb::handle tensor_type_, parameter_type_;
  StackArena<4096> arena_;
  std::pmr::vector<std::int64_t> numbers_{&arena_};
  std::pmr::unordered_map<PyObject*, std::int64_t> positions_{&arena_};
  std::pmr::vector<nb::object> objects_{&arena_};
  nb::list tensors_;  // Each once, in the order of first appearance.
};

}  // namespace

void bind_call_key(nb::module_& module) {
  module.def("call_key", [](const PyTorch& pytorch, nb::handle tensor_type, nb::handle parameter_type,
                            const nb::args& values) {
    CallKey key(pytorch, tensor_type, parameter_type);
    for (const nb::handle value : values) {
      if (!key.add(value)) return nb::object(nb::none());
    }
    return nb::object(key.key_and_tensors());
  });
}

}  // namespace warpweld::bindings
