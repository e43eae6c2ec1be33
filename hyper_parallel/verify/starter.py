"""``hp-verify scaffold``: starter files for a new operator."""

import builtins
import keyword
import os
import re
from importlib.resources import files
from pathlib import Path
from string import Template

from .errors import UsageError
from .report.files import require_writable, write_atomically

_TEMPLATES = ("rule.py.tmpl", "test.py.tmpl")


def scaffold(name: str, directory: str | os.PathLike[str] = ".") -> tuple[Path, Path]:
    """Write ``<name>_rule.py``, with operator, rule and spec, and ``test_<name>.py``. Nothing is overwritten."""
    snake = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|-", "_", name).lower()
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,62}", snake) or snake.endswith("_"):
        raise UsageError(f"{name!r} cannot name an operator; use letters, digits and inner underscores, as in my_op")
    templates = [
        files(__package__).joinpath("templates").joinpath(own).read_text(encoding="utf-8") for own in _TEMPLATES
    ]
    # The function is named apart where the plain name would clash with Python's or with the files' own.
    taken = keyword.iskeyword(snake) or hasattr(builtins, snake) or snake in re.findall(r"\w+", "".join(templates))
    fields = {"name": snake, "function": snake + "_op" * taken, "Name": snake.title().replace("_", "")}
    paths = Path(directory, f"{snake}_rule.py"), Path(directory, f"test_{snake}.py")
    for path in paths:
        if os.path.lexists(path):
            raise UsageError(f"{path} exists already; choose another name or --dir")
        require_writable(path)
    for path, template in zip(paths, templates):
        write_atomically(path, Template(template).substitute(fields))
    return paths
