"""`warpweld.explain`, of a call or of a saved model."""

import functools
import os
from typing import Any

from warpweld.errors import UserError
from warpweld.frontend import explain as traced
from warpweld.report import Report
from warpweld.saved import explain as saved


@functools.wraps(traced.explain)
def explain(fn: Any, *args: Any, **kwargs: Any) -> Report:
    if not isinstance(fn, str | os.PathLike):
        return traced.explain(fn, *args, **kwargs)
    if args or kwargs.keys() - {"arch"}:
        raise UserError("a saved model is explained as it was saved: only `arch` can be given.")
    return saved.explain(fn, kwargs.get("arch"))
