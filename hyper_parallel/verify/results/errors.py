"""The verifier's two errors. Whatever is wrong with the code under test is a finding instead."""

import re
import traceback
from pathlib import Path, PurePath
from typing import Any

INSTALL_MINDSPORE = "pip install 'hyper-parallel-verify[mindspore]'"


class UsageError(Exception):
    """Bad usage, bad input or an unusable environment. The message names the cause; commands exit with 2."""


class RankFailure(Exception):
    """A rank raised or died (``kind`` is "crash"), or did not finish (``kind`` is "hang")."""

    def __init__(self, kind: str, summary: str, detail: str = "", step: int | None = None) -> None:
        super().__init__(kind, summary, detail, step)
        self.kind, self.summary, self.detail, self.step = kind, summary, detail, step
        #: Whether a real rank raised, rather than died; and the ranks' exceptions, the cause first, with None
        #: for each that is neither the verifier's own nor a refusal.
        self.raised = False
        self.own_errors: list[Exception | None] = []
        #: By rank, the collectives that it had entered.
        self.collectives: list[list[Any]] = []
        #: In a ``RankPool``: whose code was running, and whether a hang was given less than the whole timeout.
        self.during, self.cut_short = "", False

    def line_in(self, file: object) -> str:
        """The innermost line of the user's file on the stack, if there is one. A hang's stack has it first."""
        frames = re.findall(rf'File "[^"]*{re.escape(PurePath(str(file)).name)}", line (\d+),? in (\S+)', self.detail)
        is_reversed = "most recent call last" not in self.detail
        return "{}, line {}, in {}".format(file, *frames[0 if is_reversed else -1]) if frames else ""

    def __str__(self) -> str:
        return f"{self.summary}\n{self.detail}".rstrip()


class Refusal(Exception):
    """A kernel declined a step on purpose. It is never raised, but travels from the rank in place of that error."""

    def __init__(self, step: str, number: int, text: str, by_autograd: bool = False) -> None:
        super().__init__(step, number, text, by_autograd)
        self.step, self.number, self.text, self.by_autograd = step, number, text, by_autograd

    def attach_to(self, error: BaseException) -> None:
        vars(error)["__refusal__"] = self

    @staticmethod
    def of(error: BaseException) -> "Refusal | None":
        return vars(error).get("__refusal__")

    def __str__(self) -> str:
        return self.text


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":")


def failed_to_load(path: Path, error: BaseException) -> UsageError:
    """Name the line of a user's file at which running it failed."""
    if isinstance(error, SyntaxError):
        where = f"{error.filename or path}{f', line {error.lineno}' if error.lineno else ''}"
        return UsageError(f"{where}: syntax error: {error.msg}")
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    points = str(error).endswith("^")  # at a place in the line above
    why = str(error) if points or isinstance(error, UsageError) else f"cannot be loaded: {one_line(error)}"
    if isinstance(error, ModuleNotFoundError) and error.name == "mindspore":
        why = f"cannot be loaded: MindSpore is not installed: {INSTALL_MINDSPORE}"
    return UsageError(f"{path}{f', line {lines[-1]}' if lines else ''}: {why}")
