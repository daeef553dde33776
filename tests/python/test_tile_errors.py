"""A mistake in a tile kernel is reported at the user's line, which each test marks."""

import inspect
import math
import re

import pytest
import torch

import warpweld
from warpweld import tile as T

n = T.dynamic("n")
Row = T.Tensor((64,), "float32")
IN_THE_BODY, AROUND_THE_BODY = {}, {}
INTERNALS = r"warpweld\.tile\.|_core|<locals>|object at 0x|Computed|Element|Argument|'scratch'|'sums' takes"


def mistake(message, cases=IN_THE_BODY):
    return lambda body: cases.setdefault(body.__name__, (body, message))


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return next((first + i, line.strip()) for i, line in enumerate(lines) if line.rstrip().endswith("# here"))


def raises_at(function, message):
    line, text = marked_line(function)
    pattern = f"(?s)^{re.escape(__file__)}:{line}: .*{re.escape(message)}.*\n    {re.escape(text)}"
    return pytest.raises(warpweld.UserError, match=pattern)


@mistake("`try` is not supported")
def exceptions(x):
    try:  # here
        x[0] = 1
    finally:
        pass


@mistake("`import` is not supported")
def imports(x):
    import math  # noqa: F401  # here


@mistake("`with` is not supported")
def other_contexts(x):
    with pytest.warns():  # here
        pass


@mistake("`else` after a loop")
def loop_with_else(x):
    for i in T.serial(4):  # here
        x[i] = 0
    else:
        x[0] = 1


@mistake("has no 'alloc_tmem'")
def unknown_name(x):
    T.alloc_tmem((128, 128), "float32")  # here


@mistake("has no argument 'transpose'")
def unknown_keyword(x):
    T.copy(x, x, transpose=True)  # here


@mistake("no dtype 'float8'")
def unknown_dtype(x):
    T.alloc_shared((8,), "float8")  # here


@mistake("n is symbolic")
def symbolic_tile(x):
    T.alloc_shared((n,), "float32")  # here


@mistake("'x' has 1 axes, but is given 2 indices")
def too_many_indices(x):
    x[0, 0] = 1  # here


@mistake("must be an integer, not float32")
def real_index(x):
    x[x[0]] = 1  # here


@mistake("cannot have a step")
def slice_with_step(x):
    T.clear(x[::2])  # here


@mistake("'x' is a buffer")
def arithmetic_on_a_buffer(x):
    x[0] = x + 1  # here


@mistake("Python needs an integer")
def list_with_a_kernels_index(x):
    for i in range(2):
        x[i] = [3, 4][i]  # here


@mistake("a Python dict cannot change")
def dict_changed_in_a_branch(x):
    scales = {"x": 1}
    if x[0] > 0:
        scales["x"] = 2  # here


@mistake("a Python list cannot change")
def list_grown_in_a_loop(x):
    items = []
    for _ in range(4):
        items.append(3)  # here


@mistake("Python needs a number")
def python_function_of_a_value(x):
    x[0] = math.exp(x[1])  # here


@mistake("'last' is used outside the loop")
def value_after_its_loop(x):
    for i in T.serial(4):
        last = x[i]
    x[0] = last  # here


@mistake("those of T.Parallel are independent")
def sum_over_parallel(x):
    total = 0.0
    for i in T.Parallel(64):  # here
        total += x[i]


@mistake("'total' is int32 before this loop, and cannot become float32")
def sum_that_starts_as_an_integer(x):
    total = 0
    for i in T.serial(64):
        total += x[i]  # here


@mistake("only a scalar can")
def buffers_swapped_in_a_loop(x):
    a, b = T.alloc_shared((8,), "float32"), T.alloc_shared((8,), "float32")
    for _ in T.serial(4):  # here
        a, b = b, a


@mistake("'chosen' depends on the condition")
def buffer_chosen_by_the_kernel(x):
    chosen = x
    if x[0] > 0:
        chosen = T.alloc_shared((64,), "float32")
    T.clear(chosen)  # here


@mistake("`break` cannot end T.Parallel")
def break_in_parallel(x):
    for i in T.Parallel(64):
        if x[i] > 0:  # here
            break


@mistake("`return` is not supported inside a loop")
def return_in_a_loop(x):
    for i in T.serial(64):
        if x[i] > 0:  # here
            return


@mistake("never ends")
def endless_loop(x):
    while True:  # here
        x[0] = 1


@mistake("2 indices, but 3 names")
def wrong_number_of_indices(x):
    for _i, _j, _k in T.Parallel(8, 8):  # here
        pass


@mistake("an assertion fails: 64 is too short")
def python_assertion(x):
    assert len(x) > 100, f"{len(x)} is too short"  # here


@mistake("ZeroDivisionError")
def python_exception(x):
    x[0] = 1 // 0  # here


@mistake("cannot be inside another")
def nested_kernels(x):
    with T.Kernel(1):  # here
        pass


@mistake("cannot multiply")
def mismatched_product(x):
    a, c = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
    T.gemm(a, a, c)  # here


@mistake("shared memory")
def too_much_shared_memory(x):
    huge = T.alloc_shared((2000, 64), "float32")  # here
    T.copy(x, huge[7, :])
    T.copy(huge[7, :], x)


@mistake("layouts conflict")
def many_threads_update_one_element(x):
    sums = T.alloc_fragment((8,), "float32")
    for i, j in T.Parallel(8, 8):
        sums[i] += x[i * 8 + j]  # here


@mistake("has no 'alloc_shred'. Did you mean 'alloc_shared'?")
def misspelt_function(x):
    T.alloc_shred((8,), "float32")  # here


@mistake("name 'totl' is not defined. Did you mean 'total'?")
def misspelt_variable(x):
    total = x[0]  # noqa: F841
    x[1] = totl  # here


@mistake("T.gemm has no argument 'transpose_b'. Did you mean 'transpose_B'?")
def misspelt_keyword(x):
    T.gemm(x, x, x, transpose_b=True)  # here


@mistake("T.cumsum has no argument 'reversed'. Did you mean 'reverse'?")
def misspelt_keyword_of_a_function_without_hints(x):
    T.cumsum(x, reversed=True)  # here


@mistake("no dtype 'bflaot16'. Did you mean 'bfloat16'?")
def misspelt_dtype(x):
    x[0] = T.cast(x[1], "bflaot16")  # here


@mistake("the buffer 'x' has no attribute 'shap'. Did you mean 'shape'?")
def misspelt_attribute(x):
    x[0] = x.shap[0]  # here


@mistake("a scalar of float32 has no attribute 'to'")
def method_of_a_tensor(x):
    x[0] = (x[1] + 1).to("float16")  # here


@mistake("T.reduce_sum missing 1 required positional argument: 'out'")
def missing_argument(x):
    T.reduce_sum(x)  # here


@mistake("for +: 'scalar' and 'str'")
def sum_with_text(x):
    x[0] = x[1] + "1"  # here


@mistake("'scalar' object is not subscriptable")
def index_of_a_sum(x):
    x[0] = (x[1] + 1)[0]  # here


@mistake("the scratch for line")
def too_much_shared_memory_for_running_sums(x):
    tile = T.alloc_shared((500, 64), "float32")  # here
    T.copy(x, tile[7, :])
    T.cumsum(tile)
    T.copy(tile[7, :], x)


@mistake("has another number of bytes")
def reshape_to_another_size(x):
    T.reshape(T.alloc_shared((8, 8), "float32"), (60,))  # here


@mistake("threads cannot store parts of the float32 elements")
def bytes_stored_into_shared_words(x):
    T.view(T.alloc_shared((8,), "float32"), (32,), "int8")[0] = 1  # here


@mistake("cannot depend on a thread index")
def slice_of_a_view_for_each_thread(x):
    rows = T.reshape(T.alloc_shared((256,), "float32"), (128, 2))
    T.reduce_sum(rows[T.get_thread_binding(), :], x[0:1])  # here


@mistake("holds only partial results until T.finalize_reducer")
def reducer_copied_too_early(x):
    sums = T.alloc_reducer((64,), "float32")
    T.clear(sums)
    T.copy(sums, x)  # here


@mistake("is not the name of a C++ function")
def code_for_a_name(x):
    T.call_extern("handle", "f(); g")  # here


@mistake("has no address")
def address_of_a_fragment(x):
    T.call_extern("handle", "f", T.alloc_fragment((64,), "float32").data)  # here


@mistake("T.ws takes threads 128 to 255")
def warpgroup_that_is_not_there(x):
    with T.ws(1):  # here
        pass


@mistake("must be declared before the first T.Kernel")
def late_workspace(x):
    T.alloc_global((8,), "float32")  # here


@pytest.mark.host
@pytest.mark.parametrize(("body", "message"), IN_THE_BODY.values(), ids=IN_THE_BODY)
def test_a_mistake_in_the_body(body, message):
    inlined = T.macro(body)
    with raises_at(body, message) as caught:

        @T.prim_func
        def kernel(x: Row):
            with T.Kernel(1):
                inlined(x)

        T.compile(kernel).get_kernel_source()
    assert not re.search(INTERNALS, str(caught.value))
    assert caught.value.__cause__ is None


@mistake("'x' needs a type", AROUND_THE_BODY)
def untyped(x):  # here
    pass


@mistake("has no `with T.Kernel", AROUND_THE_BODY)
def empty(x: Row):  # here
    pass


@mistake("belongs inside `with T.Kernel", AROUND_THE_BODY)
def store_outside_the_kernel(x: Row):
    x[0] = 1  # here


@mistake("1 to 1024 threads", AROUND_THE_BODY)
def too_many_threads(x: Row):
    with T.Kernel(1, threads=(64, 64)):  # here
        pass


@mistake("no argument of a call tells the symbolic size 'n'", AROUND_THE_BODY)
def size_of_no_tensor(x: Row):  # here
    with T.Kernel(n) as i:
        x[i] = 1


@mistake("declared with restrict=False", AROUND_THE_BODY)
def both_kinds_of_aliasing(x: T.Tensor((n,), "float", restrict=False)):
    T.annotate_restrict_buffers(x)  # here
    with T.Kernel(1):
        x[0] = 1


@mistake("'held' lies in the registers of threads 0 to 127", AROUND_THE_BODY)
def fragment_of_another_warpgroup(x: Row):
    with T.Kernel(1, threads=256):
        held = T.alloc_fragment((64,), "float32")
        with T.ws(0):
            T.copy(x, held)
        with T.ws(1):
            T.copy(held, x)  # here


@pytest.mark.host
@pytest.mark.parametrize(("function", "message"), AROUND_THE_BODY.values(), ids=AROUND_THE_BODY)
def test_a_mistake_around_the_body(function, message):
    with raises_at(function, message):
        T.compile(T.prim_func(function))


@pytest.mark.emulator
def test_the_emulator_names_the_line_of_a_stray_access():
    @T.macro
    def lookup(x):
        table = T.alloc_shared((8,), "float32")
        T.clear(table)
        for i in T.Parallel(64):
            x[i] = table[T.int32(x[i])]  # here

    @T.prim_func
    def kernel(x: Row):
        with T.Kernel(1):
            lookup(x)

    with pytest.raises(
        warpweld.Error, match=rf"out of bounds.*test_tile_errors\.py:{marked_line(lookup)[0]},"
    ):
        T.compile(kernel)(torch.full((64,), 9999.0))


@pytest.mark.host
def test_a_function_without_source_is_refused():
    scope = {"T": T}
    with pytest.raises(warpweld.UserError, match="the source of 'kernel' cannot be read"):
        exec(compile("@T.prim_func\ndef kernel(): pass", "<made up>", "exec"), scope)


@pytest.mark.host
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"out_idx": 2}, "out_idx"),
        ({"out_idx": [0, 0]}, "out_idx"),
        ({"out_idx": 1}, "only tensors"),
        ({"target": "hip"}, "target"),
        ({"fast": 1}, "unknown argument 'fast'"),
    ],
)
def test_a_wrong_setting(settings, message):
    @T.prim_func
    def kernel(x: Row, value: T.float32):
        with T.Kernel(1):
            T.fill(x, value)

    with pytest.raises(warpweld.UserError, match=message):
        T.compile(kernel, **settings)
