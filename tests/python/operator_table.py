"""Writes docs/operators.md from the tables in `warpweld.lowering`."""

from collections import defaultdict
from pathlib import Path

import warpweld.backend  # noqa: F401  Attention enters its operators too.
from warpweld.lowering import table

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"

INTRODUCTION = """# Operators

These are ATen's names. An operator that PyTorch decomposes into them is covered too, such as `roll`, `softplus` or
`cross_entropy`. `warpweld.explain` tells what becomes of any call, and why.
[Using warpweld from PyTorch](pytorch.md#operators) has the dtypes.

`python tests/python/operator_table.py` writes this page from the tables in `python/warpweld/lowering`.
"""

SECTIONS = {
    "Lowered to kernels": (table.LOWERINGS, table.VIEWED_VALUES),
    "Split into those while PyTorch traces": (table.DECOMPOSITIONS, table.COMPOSITES),
    "Matrix products and convolutions": (table.FEEDERS,),
}


def rows(tables):
    names = defaultdict(set)
    for target, rule in (entry for each in tables for entry in each.items()):
        namespace, _, overload = str(target).partition(".")
        if namespace == "aten":
            names[getattr(rule, "func", rule).__module__.rpartition(".")[2]].add(overload.partition(".")[0])
    for module, listed in sorted(names.items()):
        yield f"| {module.replace('_', ' ')} | {', '.join(f'`{name}`' for name in sorted(listed))} |\n"


def page():
    head = "| kind | operators |\n| --- | --- |\n"
    return INTRODUCTION + "".join(
        f"\n## {title}\n\n{head}{''.join(rows(each))}" for title, each in SECTIONS.items()
    )


if __name__ == "__main__":
    PAGE.write_text(page())
