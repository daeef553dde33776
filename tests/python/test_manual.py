"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch

from harness import counted
from warpweld.cli import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def programs(page):
    """A Python block that starts with an import is a whole program. The others are fragments."""
    return [block for block in blocks(page, "python") if block.startswith(("import ", "from "))]


def commands(page):
    return [
        line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("warpweld ")
    ]


def pages(having):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if having(page)], ids=lambda page: page.name
    )


@pytest.fixture
def scratch(monkeypatch, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pages(programs)
def test_programs_run(page, scratch):
    for i, program in enumerate(programs(page)):
        torch.compiler.reset()
        (scratch / f"example_{i}.py").write_text(program)
        # Dynamo remembers a module by its name, so no two may share one.
        runpy.run_path(f"example_{i}.py", run_name=f"example_{i}_of_{page.stem}")


@pytest.mark.host
@pages(commands)
def test_commands_succeed(page, scratch):
    for line in commands(page):
        command, may_fail, _ = line.partition("||")
        arguments = shlex.split(command, comments=True)[1:]
        # Clearing would take the cache from under the other tests, and timing needs a GPU. Both have tests of their own.
        if "--clear" in arguments or arguments[0] == "bench":
            continue
        torch.compiler.reset()
        with pytest.raises(SystemExit) as exit:
            app.main(arguments)
        assert exit.value.code == int(bool(may_fail)), line


def test_the_quickstart_agrees_with_eager():
    torch.compiler.reset()
    with counted(), pytest.raises(SystemExit) as exit:
        runpy.run_path(str(ROOT / "examples" / "quickstart.py"), run_name="__main__")
    assert exit.value.code == 0


@pytest.mark.host
@pages(bool)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                f"{path}#{anchor}"
            )
