#include "bindings/dlpack.h"

namespace warpweld::bindings::dlpack {
namespace {

// DLManagedTensorVersioned. The unversioned record begins with its Tensor.
struct Versioned {
  std::uint32_t major_version, minor_version;
  void* owner;
  void (*deleter)(Versioned*);
  std::uint64_t flags;
  Tensor tensor;
};

constexpr std::uint64_t read_only_flag = 1, copied_flag = 2;

using Code = nb::dlpack::dtype_code;

constexpr Code code_of(DType dtype) {
  switch (dtype) {
    case DType::Bool: return Code::Bool;
    case DType::BFloat16: return Code::Bfloat;
    case DType::Float8E4M3: return Code::Float8_E4M3FN;
    case DType::Float8E5M2: return Code::Float8_E5M2;
    case DType::Float8E8M0: return Code::Float8_E8M0FNU;
    default: return is_float(dtype) ? Code::Float : is_unsigned(dtype) ? Code::UInt : Code::Int;
  }
}

template <class Record>
const Record* record_in(nb::handle capsule, const char* name) {
  if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return nullptr;
  return static_cast<const Record*>(PyCapsule_GetPointer(capsule.ptr(), name));
}

// Before DLPack 1.2, a contiguous tensor could come without strides.
Tensor with_strides(Tensor tensor, std::pmr::memory_resource& arena) {
  if (tensor.strides != nullptr) return tensor;
  tensor.strides =
      std::pmr::polymorphic_allocator<std::int64_t>(&arena).allocate(static_cast<std::size_t>(tensor.ndim));
  std::int64_t stride = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    tensor.strides[axis] = stride;
    stride *= tensor.shape[axis];
  }
  return tensor;
}

}  // namespace

std::optional<Export> look_into(nb::handle capsule, std::pmr::memory_resource& arena) {
  if (const auto* tensor = record_in<Tensor>(capsule, "dltensor"))
    return Export{with_strides(*tensor, arena)};
  const auto* record = record_in<Versioned>(capsule, "dltensor_versioned");
  if (record == nullptr || record->major_version != major_version) return std::nullopt;
  return Export{.tensor = with_strides(record->tensor, arena),
                .is_read_only = (record->flags & read_only_flag) != 0,
                .is_copy = (record->flags & copied_flag) != 0};
}

std::optional<int> ordinal_of(const Tensor& tensor) {
  switch (tensor.device.device_type) {
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value: return tensor.device.device_id;
    case nb::device::cpu::value:
    case nb::device::cuda_host::value: return cpu_ordinal;
    default: return std::nullopt;
  }
}

std::optional<TensorView> view_of(const Tensor& tensor) {
  const std::optional<int> ordinal = ordinal_of(tensor);
  if (!ordinal || tensor.dtype.lanes != 1) return std::nullopt;
  const auto rank = static_cast<std::size_t>(tensor.ndim);
  for (const DTypeTraits& row : dtype_table) {
    if (static_cast<Code>(tensor.dtype.code) == code_of(row.dtype) && tensor.dtype.bits == 8 * row.bytes)
      return TensorView{
          first_element(tensor), {row.dtype, {tensor.shape, rank}, {tensor.strides, rank}}, *ordinal};
  }
  return std::nullopt;
}

}  // namespace warpweld::bindings::dlpack
