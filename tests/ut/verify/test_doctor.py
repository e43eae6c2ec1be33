"""Upstream has our import name. Each test lays out the files that pip leaves when both are in one environment."""

import importlib
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from hyper_parallel.verify import UsageError
from hyper_parallel.verify.commands import doctor as machine
from tests.helpers import ROOT

SEPARATE = "in a separate environment, and check upstream from there with `hp-verify layouts --host CHECKOUT`"


def upstream(folder):
    """Like the real one, it cannot be imported without its framework."""
    (folder / "hyper_parallel").mkdir(parents=True, exist_ok=True)
    (folder / "hyper_parallel" / "__init__.py").write_text("import a_framework_that_is_absent\n")
    return folder


def distribution(folder, name, version="1", **files):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir(parents=True)
    for file, text in {"METADATA": f"Name: {name}\nVersion: {version}\n", **files}.items():
        (info / file).write_text(text)
    return folder


@pytest.fixture
def site(tmp_path):
    """Our entry points, and as much of our package as they look at."""
    folder = tmp_path / "site"
    shutil.copytree(ROOT / "_hp_verify", folder / "_hp_verify")
    (folder / "hyper_parallel" / "verify" / "commands" / "cli").mkdir(parents=True)
    shutil.copy(ROOT / "hyper_parallel" / "__init__.py", folder / "hyper_parallel")
    return folder


def refusal(*path, python_path=""):
    """What the script says, in a Python that has only these folders."""
    program = "import sys; sys.path += sys.argv[1:]; from _hp_verify.command import main; main()"
    command, environment = [sys.executable, "-S", "-c", program, *path], {"PYTHONPATH": str(python_path)}
    done = subprocess.run(command, env=environment, cwd=os.sep, capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.startswith("hp-verify: error: ") and done.stderr.count("\n") == 1
    return done.stderr


def test_upstream_installed_after_us(site):
    said = refusal(upstream(site))
    assert f"has overwritten files of ours in {site}" in said and SEPARATE in said


def test_upstream_installed_beside_our_editable_install(tmp_path):
    said = refusal(upstream(tmp_path), ROOT)
    assert f"{tmp_path / 'hyper_parallel'}, is imported in place of ours" in said and SEPARATE in said


def test_upstream_uninstalled_with_the_files_that_both_had(site):
    (site / "hyper_parallel" / "__init__.py").unlink()
    assert "--force-reinstall" in refusal(site)


def test_a_checkout_on_pythonpath(site, tmp_path):
    said = refusal(site, python_path=upstream(tmp_path / "checkout"))
    assert "Take that folder off PYTHONPATH" in said and "--host" in said


def test_a_missing_dependency_is_named():
    assert "unusable: No module named 'typer'" in refusal(ROOT)


def test_pytest_runs_other_tests_and_fails_ours_with_the_cause(site, write, tmp_path):
    write("def test_theirs(): pass", "test_theirs.py")
    write("HP_SPECS = ['matmul']", "test_ours.py")
    words = ["-m", "pytest", "-p", "_hp_verify.pytest_plugin", "--continue-on-collection-errors"]
    environment = {"PYTHONPATH": str(upstream(site)), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run([sys.executable, *words], env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed, 1 error" in done.stdout and "HP_SPECS cannot be checked: another hyper_parallel" in done.stdout


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("hyper_parallel", {}),
        ("Hyper.Parallel", {}),
        ("a_fork", {"top_level.txt": "other\nhyper_parallel\n"}),
        ("a_fork", {"RECORD": "hyper_parallel/core/hsdp.py,,\n"}),
        ("cut_short", {"METADATA": "", "RECORD": "hyper_parallel/core/hsdp.py,,\n"}),
    ],
)
def test_doctor_finds_a_distribution_that_ours_has_overwritten_or_hides(name, files, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(distribution(tmp_path, name, **files))])
    found = machine._own_name()
    assert found.required and not found.available and SEPARATE in found.detail


def test_doctor_finds_a_checkout_later_on_the_path(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(upstream(tmp_path))])
    found = machine._own_name()
    assert not found.available and str(tmp_path) in found.detail and SEPARATE in found.detail


def test_doctor_lets_be_our_own_copies_a_like_name_and_a_checkout_to_work_in(site, tmp_path, monkeypatch):
    distribution(site, "hyper_parallel_verify", **{"top_level.txt": "hyper_parallel\n"})
    distribution(site, "hyper_parallel_tools", RECORD="hyper_parallel_tools/__init__.py,,\nmy/hyper_parallel/a.py,,\n")
    monkeypatch.setattr(sys, "path", [*filter(os.path.isabs, sys.path), str(site)])
    assert machine._own_name().available and "--host" not in machine._own_name().detail
    monkeypatch.chdir(upstream(tmp_path / "checkout"))
    assert machine._own_name().available and "--host ." in machine._own_name().detail


@pytest.mark.parametrize(
    ("installed", "usable", "detail"),
    [
        ({"triton": "3.9.1", "greenlet": "3"}, True, "3.9.1"),
        ({"triton": "3.7.1", "greenlet": "3"}, True, "3.7.1"),
        ({"triton": "3.3.1", "greenlet": "3"}, False, "with 3.6 to 3.9; run `hp-verify doctor --install-triton`"),
        ({"triton": "3.6.0", "triton_ascend": "3.2", "greenlet": "3"}, False, "cards only"),
    ],
)
def test_doctor_calls_only_a_triton_that_can_run_usable(installed, usable, detail, tmp_path, monkeypatch):
    for name, version in installed.items():
        distribution(tmp_path, name, version)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    found = machine._triton()
    assert found.available == usable and detail in found.detail


@pytest.mark.parametrize(
    ("adapter", "cuda", "commands"),
    [
        ("2.7.1.post2", None, []),
        ("2.7.1", "12.6", ["torch==2.7.1+cpu"]),
        ("2.9.0", None, ["'torch_npu==2.7.1.*'"]),
        ("2.10.0", "12.6", ["torch==2.7.1+cpu", "'torch_npu==2.7.1.*'"]),
    ],
)
def test_doctor_names_each_fault_of_an_ascend_stack_with_its_command(adapter, cuda, commands, tmp_path, monkeypatch):
    distribution(tmp_path, "torch", "2.7.1+local")
    distribution(tmp_path, "torch_npu", adapter)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    faults = list(machine._ascend_faults(cuda))
    assert len(faults) == len(commands) and all(map(str.__contains__, faults, commands))
    (tmp_path / "torch_npu").mkdir()
    (tmp_path / "torch_npu" / "__init__.py").touch()
    importlib.invalidate_caches()
    assert "set_env.sh" in list(machine._ascend_faults(cuda))[-1]


def test_doctor_knows_which_torch_is_too_old_and_which_untried():
    assert not machine._torch("2.6.0").available and machine._torch("2.10.0+cpu").detail == "2.10.0+cpu"
    assert machine._torch("2.15.0").available and "newest" in machine._torch("2.15.0").detail


def test_doctor_installs_a_triton_of_its_own_whole_or_not_at_all(tmp_path, monkeypatch):
    monkeypatch.setenv("HP_VERIFY_TRITON", str(tmp_path / "own"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheels := tmp_path / "wheels"))
    wheels.mkdir()
    with pytest.raises(UsageError, match="pip could not"):
        machine._install_triton()
    assert os.listdir(tmp_path) == ["wheels"]
    for name in ("triton", "greenlet"):
        with zipfile.ZipFile(wheels / f"{name}-3.8.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}-3.8.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 3.8.0")
            wheel.writestr(f"{name}-3.8.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            wheel.writestr(f"{name}-3.8.0.dist-info/RECORD", "")
    machine._install_triton()
    machine._install_triton()
    assert machine._triton().detail == f"3.8.0, in {tmp_path / 'own'}"
    monkeypatch.setenv("HP_VERIFY_TRITON", str(wheels))
    with pytest.raises(UsageError, match="holds other files"):
        machine._install_triton()
