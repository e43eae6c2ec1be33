"""The wheel and the git+file install, each in a new environment that sees only the required dependencies.

Those are links into the present environment, so nothing is downloaded. ``make install-check`` installs them too.
"""

import json
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.installing import SMALL, call, repository, run_and_gate

#: torch may bring Triton along, and the project must do without it all the same.
OPTIONAL = {"mindspore", "pytest", "torch-npu", "triton"}
PIP = (sys.executable, "-m", "pip")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")


def required_by(distribution, extras=(), seen=None):
    seen = {} if seen is None else seen
    for each in map(Requirement, distribution.requires or ()):
        key = canonicalize_name(each.name), frozenset(each.extras)
        applies = not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if applies and key not in seen and key[0] not in OPTIONAL:
            seen[key] = metadata.distribution(each.name)
            required_by(seen[key], each.extras, seen)
    return list(seen.values())


def install(wanted, wheel, folder):
    """Returns the new environment's folder of packages. It links to what the wheel's metadata requires."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (ours,) = metadata.distributions(path=[str(wheel)])
    for distribution in required_by(ours):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    call(*PIP, "--python", folder / "bin" / "python", "install", *OFFLINE, "--no-compile", wanted, cwd=folder)
    return packages


def files_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return repository(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def wheel(source):
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir", "dist", ".", cwd=source)
    (built,) = source.glob("dist/*.whl")
    return built


IMPORT_ALL = """
import importlib, json, pathlib, hyper_parallel
root, lacking = pathlib.Path(hyper_parallel.__file__).parent, {}
for file in sorted(root.rglob("*.py")):
    name = ".".join(file.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
    try:
        name.endswith("__main__") or importlib.import_module(name)
    except ImportError as error:
        lacking[name] = error.name
print(json.dumps(lacking))
"""
#: Loaded only once their extra has been asked for.
BEHIND_AN_EXTRA = (
    "core.mindspore",
    "mc2.triton_backend.",
    "platform.mindspore",
    "verify.pytest_plugin",
    "verify.sanitizer.",
)


def test_the_wheel_has_every_file_of_the_package_and_runs_with_no_extra(source, wheel, tmp_path):
    tracked = call("git", "ls-files", "hyper_parallel", "_hp_verify", "operator_api.py", cwd=source).stdout
    assert files_of(wheel) == set(tracked.splitlines())
    install(wheel, wheel, tmp_path / "environment")
    python, command = (tmp_path / "environment" / "bin" / name for name in ("python", "hp-verify"))

    lacking = json.loads(call(python, "-c", IMPORT_ALL, cwd=tmp_path).stdout)
    assert set(lacking.values()) == {"mindspore", "pytest", "triton"}
    assert [name for name in lacking if not name.removeprefix("hyper_parallel.").startswith(BEHIND_AN_EXTRA)] == []

    call(command, "scaffold", "my_op", cwd=tmp_path)
    report = run_and_gate(command, tmp_path, ["my_op_rule.py", *SMALL])
    assert [check["op"] for check in report["layouts"]] == ["my_op", "AllGatherMatmul"]


def test_an_install_from_git_has_the_same_files_and_starts(source, wheel, tmp_path):
    packages = install(f"git+{source.as_uri()}", wheel, tmp_path / "environment")
    assert [name for name in files_of(wheel) if (packages / name).read_bytes() != (source / name).read_bytes()] == []
    call(tmp_path / "environment" / "bin" / "hp-verify", "doctor", "--json", "doctor.json", cwd=tmp_path)
    rows = {row["name"]: row for row in json.loads((tmp_path / "doctor.json").read_text())["capabilities"]}
    assert rows["real ranks"]["available"] and rows["hyper_parallel"]["available"]
    for extra, command in (
        ("triton", "--install-triton"),
        ("mindspore", "pip install 'hyper-parallel-verify[mindspore]'"),
    ):
        assert not rows[extra]["available"] and command in rows[extra]["detail"]
