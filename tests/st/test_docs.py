"""The README and the manual, run as written. Shown output may leave lines out, and may cut a line short with ..."""

import os
import re
import shlex
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from docs import generate
from hyper_parallel import RefusalError, distribute_tensor
from hyper_parallel.mc2 import all_gather_matmul
from tests.helpers import ROOT, S0, S1, R, mesh_of, numbers
from tests.st.warm_python import warm_python

README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOT_PASSED = ("FAILED", "INCOMPLETE")
MODULES = {"hp-verify": "hyper_parallel.verify", "pytest": "pytest"}


def name_of(page):
    return str(page.relative_to(ROOT))


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, language):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == language]


def links(page):
    """Each relative link or picture, as a path and an anchor."""
    parts = [part for token in tokens(page) for part in (token, *(token.children or ()))]
    found = [part.attrs.get("href") or part.attrs.get("src") for part in parts]
    found += [each for part in parts if "html" in part.type for each in re.findall(r'src="(.*?)"', part.content)]
    relative = [each.partition("#") for each in found if each and "://" not in each]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in relative]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = [text.content for token, text in pairwise(tokens(page)) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def outside_coverage(environment):
    """Coverage doubles the time that each command takes to start."""
    return {name: value for name, value in environment.items() if not name.startswith("COVERAGE_")}


@pytest.fixture(scope="module")
def run_module():
    with warm_python(outside_coverage(os.environ)) as run:
        yield run


@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "console")], ids=name_of)
def test_commands_print_what_the_page_shows(page, job, run_module, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for settings in blocks(page, "toml file=pyproject.toml"):
        (tmp_path / "pyproject.toml").write_text(settings)
    environment = outside_coverage(job.env)
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for step in re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)[1:]:
        command, *shown = step.splitlines()
        program, *words = shlex.split(command)
        if program in MODULES and page != README:  # the README's start cold, from the installed script
            done = run_module([MODULES[program], *words], cwd=tmp_path, env=environment)
        else:
            done = subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == any(line.startswith(NOT_PASSED) for line in shown), done.stdout + done.stderr
        printed = map(str.rstrip, done.stdout.splitlines())
        for line in shown:
            pattern = re.escape(line.removesuffix("...")) + ".*" * line.endswith("...")
            assert any(re.fullmatch(pattern, actual) for actual in printed), f"{line!r} is not in:\n{done.stdout}"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name_of)
def test_python_examples_run(page):
    for code in blocks(page, "python"):
        exec(code, {"__name__": "example"})


def test_the_refusal_shown_is_the_real_one():
    mesh = mesh_of(2, 2)
    with pytest.raises(RefusalError) as caught:
        all_gather_matmul(
            distribute_tensor(numbers(8, 4), mesh, [S0, R]), distribute_tensor(numbers(4, 6), mesh, [R, S1]), "tp"
        )
    assert f"{caught.value}\n" in blocks(ROOT / "docs/dtensors.md", "text")


def test_the_reference_is_current():
    stored = {page: page.read_text(encoding="utf-8") for page in generate.FOLDER.iterdir()}
    assert stored == generate.pages(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    found = links(page)
    assert [path for path, _ in found if not path.exists()] == []
    assert [(path, anchor) for path, anchor in found if anchor and anchor not in anchors(path)] == []


def test_every_page_is_in_the_index():
    assert set(PAGES) - {path for path, _ in links(README)} == {README}


def test_pages_that_the_source_names_exist():
    files = [ROOT / "Jenkinsfile", *ROOT.glob("*.py")]
    for folder in ("hyper_parallel", "examples", "benchmarks"):
        files += [path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".tmpl")]
    named = {name for file in files for name in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text(encoding="utf-8"))}
    assert named and named <= set(map(name_of, PAGES))
