"""Imports and includes run one way, as docs/front-end.md and docs/architecture.md say."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import warpweld

PACKAGE = Path(warpweld.__file__).parent

# Each may import those before it, and the small modules beside them, which import none of these.
LAYERS = [
    "compat",
    "trace",
    "lowering",
    "attention",
    "frontend",
    "saved",
    "backend",
    "_explain",
    "_jit",
    "cli",
]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                root, *parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                yield from parts[:1] if root == "warpweld" else ()


@pytest.mark.host
def test_no_layer_imports_a_later_one():
    paths = [
        path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE or not path.name.startswith("__")
    ]
    assert len(paths) > len(LAYERS)
    for path in paths:
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        later = LAYERS[LAYERS.index(part) + 1 :] if part in LAYERS else LAYERS
        assert not set(imported_parts(path)) & set(later), path


@pytest.mark.host
def test_the_tile_languages_modules_import_each_other_in_no_cycle():
    imports = {
        path.stem: {
            part
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom) and f"{node.module}.".startswith("warpweld.tile.")
            for part in node.module.split(".")[2:] or [alias.name for alias in node.names]
        }
        for path in (PACKAGE / "tile").glob("*.py")
    }
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("dtypes") < order.index("values") < order.index("kernel")


@pytest.mark.host
def test_includes_follow_the_table_of_folders():
    root = Path(__file__).parents[2]
    table = (root / "docs/architecture.md").read_text().partition("\n## ")[0]
    rows = re.findall(r"^\| (.*src/.*) \| .* \|(.*)\|$", table, re.M)
    above = set()
    for folders, uses in rows:
        names = re.findall(r"`src/(\w+)`", folders)
        allowed = above if "all above" in uses else set(re.findall(r"\w+", uses))
        for name in names:
            for path in (root / "src" / name).rglob("*.[ch]*"):
                included = set(re.findall(r'#include "(\w+)/', path.read_text())) - {name, "base", "warpweld"}
                assert included <= allowed or name == "device", path
        above |= set(names)
    assert above == {path.name for path in (root / "src").iterdir()}
