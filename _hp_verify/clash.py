"""Who holds the name ``hyper_parallel``, told from files and without importing any of them."""

import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

PACKAGE = "hyper_parallel"
ADVICE = (
    "Install hyper-parallel-verify in a separate environment, and check upstream from there with "
    "`hp-verify layouts --host CHECKOUT`"
)
#: Of every release of our ``__init__.py``, a file that any other distribution of the package overwrites.
_SIGNATURE = b"keep_torch_importable"


def is_foreign(folder: str | Path) -> bool:
    """Whether this entry of ``sys.path`` holds a package of our name that is not ours."""
    with suppress(OSError):
        return _SIGNATURE not in Path(folder, PACKAGE, "__init__.py").read_bytes()
    return False


def on_python_path(folder: Path) -> bool:
    entries = os.environ.get("PYTHONPATH", "")
    return bool(entries) and folder.resolve() in (Path(entry).resolve() for entry in entries.split(os.pathsep))


def obstacle() -> str | None:
    """Why ``import hyper_parallel`` would not give our package, and what to do; or None if it would."""
    spec = find_spec(PACKAGE)
    if spec is None or spec.origin is None:
        return (
            f"files of {PACKAGE} are missing, as they are once upstream's {PACKAGE} has been uninstalled beside it. "
            "Install hyper-parallel-verify again, with pip's --force-reinstall --no-deps"
        )
    package = Path(spec.origin).parent
    if not is_foreign(package.parent):
        return None
    if (package / "verify" / "commands").is_dir():
        return f"another {PACKAGE}, such as upstream's, has overwritten files of ours in {package}. {ADVICE}"
    if on_python_path(package.parent):
        return (
            f"PYTHONPATH puts another {PACKAGE}, {package}, before ours. Take that folder off PYTHONPATH, and check it "
            "with `hp-verify layouts --host CHECKOUT`"
        )
    return f"another {PACKAGE}, {package}, is imported in place of ours. {ADVICE}"
