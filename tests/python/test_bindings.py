"""The core keeps to the contracts of DLPack and of PyTorch's C interfaces."""

import ctypes
import weakref

import numpy as np
import pytest
import torch

import warpweld
from harness import check, counted
from warpweld import _core, host
from warpweld import tile as T
from warpweld.options import Overrides
from warpweld.runtime import runtime

pytestmark = pytest.mark.emulator

READ_ONLY, COPIED = 1, 2
OPENCL, MANAGED = 4, 13


class Record(ctypes.Structure):
    """A DLManagedTensorVersioned, with its nested records spelled out."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("owner", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class Foreign:
    """An array of some other library: NumPy's, with these fields of its record changed."""

    def __init__(self, array, **changes):
        self.array, self.changes = array, changes

    def __dlpack_device__(self):
        return self.changes.get("device_type", 1), 0

    def __dlpack__(self, max_version, stream=None):
        self.stream, capsule = stream, self.array.__dlpack__(max_version=max_version)
        signature = ctypes.PYFUNCTYPE(ctypes.POINTER(Record), ctypes.py_object, ctypes.c_char_p)
        record = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")[0]
        for name, value in self.changes.items():
            setattr(record, name, value)
        return capsule


class Unversioned(Foreign):
    def __dlpack__(self):
        return self.array.__dlpack__()


def copy_to(dtype="float32", **settings):
    @T.prim_func
    def kernel(x: T.Tensor((2, 3), "float32"), y: T.Tensor((2, 3), dtype)):
        with T.Kernel(2, 3, threads=32) as (i, j):
            y[i, j] = x[i, j]

    return T.compile(kernel, **settings)


def counting():
    return np.arange(12, dtype="float32").reshape(4, 3)


def test_a_capsule_may_be_old_lack_strides_or_have_an_offset():
    kernel, x = copy_to(), counting()
    for given, first_row in [
        (Unversioned(x[1:3]), 1),
        (Foreign(x[:2], strides=None, minor=0), 0),
        (Foreign(x[:2], byte_offset=24, flags=READ_ONLY | COPIED), 2),
    ]:
        y = np.zeros((2, 3), "float32")
        with counted(launches=1):
            kernel(given, y)
        assert y.tolist() == x[first_row : first_row + 2].tolist()


def test_a_call_releases_its_capsules_even_if_it_is_refused():
    kernel, x = copy_to(), counting()[:2].copy()
    alive = weakref.ref(x)
    kernel(x, np.zeros_like(x))
    with pytest.raises(warpweld.UserError, match="dtype"):
        kernel(x, np.zeros((2, 3)))
    del x
    assert alive() is None


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"flags": COPIED}, "only a copy"),
        ({"flags": READ_ONLY}, "read-only"),
        ({"major": 2}, "version of DLPack"),
        ({"lanes": 2}, "dtype that kernels cannot take"),
        ({"device_type": OPENCL}, "neither an NVIDIA GPU nor the CPU"),
    ],
)
def test_a_capsule_that_a_kernel_cannot_write_is_refused(changes, reason):
    y = np.zeros((2, 3), "float32")
    with pytest.raises(warpweld.UserError, match=f"'y' .*{reason}"):
        copy_to()(counting()[:2], Foreign(y, **changes))
    assert not y.any()


def test_managed_memory_counts_as_a_gpus_and_is_given_a_stream():
    y = Foreign(np.zeros((2, 3), "float32"), device_type=MANAGED)
    with pytest.raises(warpweld.UserError, match="'y' is on GPU 0, but 'x' is on the CPU"):
        copy_to()(counting()[:2], y)
    assert y.stream == 1


def test_an_output_needs_a_dtype_that_its_library_has():
    with pytest.raises(warpweld.UserError, match="bfloat16, which numpy lacks"):
        copy_to("bfloat16", out_idx=1)(counting()[:2])


def misaligned(count):
    return torch.frombuffer(bytearray(4 * count + 2), dtype=torch.float32, offset=2)


@torch.library.custom_op("warpweld_tests::misaligned_copy", mutates_args=())
def misaligned_copy(x: torch.Tensor) -> torch.Tensor:
    return misaligned(x.numel()).copy_(x)


misaligned_copy.register_fake(torch.empty_like)


def test_an_operator_may_return_a_tensor_that_starts_within_an_elements_place(new):
    check(lambda x: misaligned_copy(x) + 1, new.normal(64), fallbacks=1)


def test_a_call_allocates_on_its_own_gpu_and_leaves_it_without_creating_a_context():
    events = []

    def recorded(name, function):
        return lambda *args: events.append(name) or function(*args)

    pytorch = _core.PyTorch(
        exchange_table=torch.Tensor.__dlpack_c_exchange_api__,
        empty_cpu=recorded("allocate", torch._C._dynamo.guards._empty_strided_cpu),
        empty_cuda=print,
        reinterpret=print,
        exchange_device=recorded("enter", lambda ordinal: 0),
        restore_device=recorded("restore", lambda ordinal: 99),
        dtypes=tuple(host.TORCH_DTYPES.values()),
        while_waiting=None,
        has_peers=bool,
    )
    builder = _core.GraphBuilder()
    builder.input(_core.DType.float32, [5], [1])
    options = _core.ProgramOptions(debug=False, autotune=False, **vars(Overrides()))
    nothing = dict.fromkeys(
        ["scalars", "symbols", "written", "calls", "results", "tensor_results", "size_results"], ()
    )
    interface = _core.Interface(ordinal=99, tensors=[0], **nothing)
    with pytest.raises(warpweld.UserError, match="was built for"):
        _core.Executable(runtime(), pytorch, builder.finish([]), options, interface)(misaligned(4))
    assert events == ["enter", "allocate", "restore"]
