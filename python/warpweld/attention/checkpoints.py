"""The policy of a selective checkpoint names PyTorch's operators, and has never heard of warpweld's."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from warpweld import compat
from warpweld.lowering.own_operators import ops

Call = tuple[Any, Sequence[Any]]  # An operator and its arguments.


def standing_for(calls: Callable[..., Iterable[Call]]) -> AbstractContextManager[None]:
    """Treats fused attention as the policy would the calls that eager might make instead: as the first of them that
    it singles out. `calls` takes the queries, the keys, the values and the scores."""

    def informed(policy: Callable[..., Any]) -> Callable[..., Any]:
        def decide(context: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
            usual = policy(context, op, *args, **kwargs)
            if op is not ops.attention.default:
                return usual
            verdicts = (policy(context, eagers, *operands) for eagers, operands in calls(*args[:4]))
            return next((verdict for verdict in verdicts if verdict != usual), usual)

        return decide

    return compat.wrapping_checkpoint_policies(informed)
