"""Python's garbage collector while Dynamo compiles."""

import gc

import pytest
import torch

from harness import compile


@pytest.fixture
def states():
    compile(lambda x: x + 1)(
        torch.ones(1, device="meta")
    )  # After a reset, the first compile registers the pause.
    yield []
    gc.enable()


def program(states, fails=False):
    @torch.compiler.assume_constant_result
    def look():
        states.append(gc.isenabled())
        return 2

    def fn(x):
        x = x * look()
        return x.view(7) if fails else x

    return fn


@pytest.mark.parametrize("was_on", [True, False])
def test_it_pauses_and_is_left_as_it_was(new, states, was_on):
    (gc.enable if was_on else gc.disable)()
    torch.compile(program(states), backend="warpweld")(new.normal(3))
    assert states == [False]
    assert gc.isenabled() == was_on


def test_it_goes_on_after_a_compile_that_fails(new, states):
    with pytest.raises(RuntimeError, match="shape"):
        torch.compile(program(states, fails=True), backend="warpweld")(new.normal(3))
    assert not states[0]
    assert gc.isenabled()


def test_it_is_left_alone_once_another_backend_is_in_use(new, states):
    torch.compile(program(states), backend="eager")(new.normal(3))
    assert states == [True]
