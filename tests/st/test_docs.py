"""The README and the manual, run as written. In shown output, a line that ends in ... is a line's beginning."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hyper_parallel import RefusalError, distribute_tensor
from hyper_parallel.mc2 import all_gather_matmul
from tests.helpers import ROOT, S0, S1, R, mesh_of, numbers

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "console")], ids=lambda page: page.name)
def test_commands_print_what_the_page_shows(page, job, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    # Outside coverage, which doubles the time that each command takes to start.
    environment = {name: value for name, value in job.env.items() if not name.startswith("COVERAGE_")}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for step in re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)[1:]:
        command, *shown = step.splitlines()
        done = subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == any(line.startswith("FAILED") for line in shown), done.stdout + done.stderr
        printed = iter(done.stdout.splitlines())
        for line in shown:
            pattern = re.escape(line.removesuffix("...")) + ".*" * line.endswith("...")
            assert any(re.fullmatch(pattern, actual) for actual in printed), f"{line!r} is not in:\n{done.stdout}"


@pytest.mark.parametrize(
    "code", [code for page in PAGES for code in blocks(page, "python")], ids=lambda code: len(code)
)
def test_python_examples_run(code):
    exec(code, {"__name__": "example"})


def test_the_refusal_shown_is_the_real_one():
    mesh = mesh_of(2, 2)
    with pytest.raises(RefusalError) as caught:
        all_gather_matmul(
            distribute_tensor(numbers(8, 4), mesh, [S0, R]), distribute_tensor(numbers(4, 6), mesh, [R, S1]), "tp"
        )
    assert f"{caught.value}\n" in blocks(ROOT / "docs" / "layer.md", "text")


def test_the_public_api_is_the_one_declared():
    rows = re.findall(
        r"^\| `(hyper_parallel[.\w]*|operator_api)` \| (.*) \|$",
        (ROOT / "docs" / "reference.md").read_text(),
        re.MULTILINE,
    )
    assert len(rows) >= 7
    for name, listed in rows:
        module = importlib.import_module(name)
        assert re.findall(r"`(\w+)`", listed) == module.__all__
        assert all(hasattr(module, each) for each in module.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
