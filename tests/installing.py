"""Installs the checkout as a user would, and uses it from elsewhere. It needs only the standard library.

``python -m tests.installing [WORD...]`` does so for real, with that interpreter and with every dependency from the
index. The words go to the wheel's ``hp-verify run``, which without them checks every built-in operator.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SMALL = ["all_gather_matmul", "--mesh", "2", "--effort", "0.05", "--num-cards", "2", "--dtype", "fp32"]


def call(*words, cwd, status=0):
    """Without the variables that would lead to the checkout, or measure it."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "COVERAGE_", "GIT_"))}
    done = subprocess.run([*map(str, words)], cwd=cwd, env=kept, capture_output=True, text=True)
    said = done.stdout + done.stderr
    assert done.returncode == status and "Traceback" not in said, f"{words} exited with {done.returncode}:\n{said}"
    return done


def repository(folder):
    """A new one, whose only commit is the working tree as it is now. A build there meets no stale ``build/``."""
    call("git", "init", folder, cwd=ROOT)
    # An exported tree has no repository, and the new one reads its .gitignore as well.
    listing = [] if (ROOT / ".git").exists() else ["--git-dir", folder / ".git", "--work-tree", ROOT]
    listed = call("git", *listing, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for words in (["add", "."], ["commit", "--no-verify", "--message", "The working tree"]):
        call(*git, *words, cwd=folder)
    return folder


def run_and_gate(command, folder, words):
    """The report of a run that passes, and passes the gate, in every format."""
    call(command, "run", *words, "--json", "run.json", cwd=folder)
    call(command, "gate", "run.json", "--json", "gate.json", cwd=folder)
    call(command, "report", "gate.json", "--html", "r.html", "--junit", "r.xml", "--markdown", "r.md", cwd=folder)
    report = json.loads((folder / "run.json").read_bytes())
    assert report["passed"] and report["layouts"] and report["precision"]
    assert all(report["precision"][0]["op"] in (folder / name).read_text("utf-8") for name in ("r.html", "r.xml"))
    return report


def main(words):
    for kind in ("wheel", "git"):
        with tempfile.TemporaryDirectory(prefix="hp-install-") as name:
            folder = Path(name)
            source, scripts = repository(folder / "source"), folder / "environment" / "bin"
            print(f"{kind}: installing", flush=True)
            venv.create(scripts.parent, symlinks=True, with_pip=True)
            wanted = f"git+{source.as_uri()}"
            if kind == "wheel":
                call(scripts / "pip", "wheel", "--no-deps", "--wheel-dir", folder, source, cwd=folder)
                (wanted,) = folder.glob("*.whl")
            call(scripts / "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", wanted, cwd=folder)
            shutil.rmtree(source)
            print(call(scripts / "hp-verify", "doctor", cwd=folder).stdout, flush=True)
            call(scripts / "hp-verify", "scaffold", "my_op", cwd=folder)
            targets = words if kind == "wheel" else ["my_op_rule.py", *SMALL]
            report = run_and_gate(scripts / "hp-verify", folder, targets)
            print(f"{kind}: {len(report['layouts'])} rules and {len(report['precision'])} kernels passed", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
