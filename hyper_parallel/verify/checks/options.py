"""The one options object, of every command and check. Nothing here imports torch unless a card is asked for."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ..ranks.group_sizes import group_sizes
from ..results.errors import UsageError
from ..standards import canonical_standard
from ..standards.tolerance import Tolerance

PathLike = str | os.PathLike[str]
Meshes = Sequence[str | Sequence[int]]
#: By operator, the cases of its known findings.
Recheck = Mapping[str, Sequence[str]]

#: Any other host is a folder.
NAMED_HOSTS = ("torch", "auto")

_MAX_EFFORT, _MAX_RUNS = 1000, 1_000_000
_REPEATABLE = {"meshes": "mesh", "cases": "case", "dtypes": "dtype", "shapes": "shape", "num_cards": "num-cards"}
_FLAGS = {"operator": "as", "language": "lang", **_REPEATABLE}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The fields have the names of the Python functions' keywords. Those that can be repeated are made lists."""

    #: run, layouts, precision, bench or program.
    command: str = "precision"
    #: Whether no target was named, so that all built-in ones are checked, each with less effort.
    survey: bool = False
    operator: str | None = None
    cases: Sequence[str] = ()
    shard: str | None = None
    changed_since: str | None = None
    seed: int = 0
    #: Seconds for one case.
    timeout: float = 60
    #: Given when there are known findings. No failure then ends a check, and one that samples runs these cases too.
    recheck: Recheck | None = None

    # Layout replay
    host: PathLike | None = None
    meshes: Meshes = ()
    effort: float | None = None
    mutants: bool = False
    missed: bool = False
    #: Processes to fork; 0 stays in this one.
    jobs: int = 0

    # Real ranks
    device: str = "cpu"
    num_cards: Sequence[int] = ()
    dtypes: Sequence[str] = ()
    backend: str | None = None
    save: PathLike | None = None
    standard: str | None = None
    rtol: float | None = None
    atol: float | None = None
    threshold: float | None = None
    reason: str | None = None

    # Case documents
    call: str | None = None
    reference: str | None = None
    adapter: PathLike | None = None
    input_range: str | Sequence[float] | None = None
    language: str = "en"

    # program
    steps: int | None = None
    own_dtypes: bool = False

    # bench
    correctness_only: bool = False
    warmup: int = 5
    repeats: int = 50
    baseline: PathLike | None = None
    fail_on_regression: bool = False
    shapes: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in _REPEATABLE:
            value = getattr(self, name)
            vars(self)[name] = (value,) if isinstance(value, str | int) else tuple(value)
        vars(self)["standard"] = None if self.standard is None else canonical_standard(self.standard)
        vars(self)["reason"] = (self.reason or "").strip() or None
        if not 0 <= self.seed < 1 << 32:
            raise UsageError(f"the seed must be from 0 to {(1 << 32) - 1}, not {self.seed}")
        if not (self.timeout > 0 and math.isfinite(self.timeout)):
            raise UsageError(f"the timeout must be a positive number of seconds, not {self.timeout}")
        if self.effort is not None and not 0 < self.effort <= _MAX_EFFORT:
            raise UsageError(f"the effort must be above 0 and at most {_MAX_EFFORT}, not {self.effort}")
        if self.jobs < 0:
            raise UsageError(f"--jobs must be 0 or more, not {self.jobs}")
        if self.mutants and self.command == "layouts" and (self.cases or self.host is not None):
            raise UsageError("--mutants is for a whole rule on this project's layer, without --case and --host")
        for name in ("rtol", "atol", "threshold"):
            if (value := getattr(self, name)) is not None and not (value >= 0 and math.isfinite(value)):
                raise UsageError(f"{name} must be a finite number, 0 or more, not {value}")
        if not (0 <= self.warmup <= _MAX_RUNS and 1 <= self.repeats <= _MAX_RUNS):
            given = f"{self.warmup} and {self.repeats}"
            raise UsageError(f"--warmup must be from 0, and --repeats from 1, to {_MAX_RUNS:,}; not {given}")
        if self.fail_on_regression and self.baseline is None:
            raise UsageError("--fail-on-regression needs --baseline OLD.json")

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.standard, self.rtol, self.atol, self.threshold, self.reason)

    @property
    def keep_going(self) -> bool:
        """Run every case, however many crash or hang. A failure may be a known one, which must hide no other."""
        return self.recheck is not None

    @property
    def is_timed(self) -> bool:
        return self.command == "bench" and not self.correctness_only

    @property
    def describes_an_operator(self) -> bool:
        return any(each is not None for each in (self.call, self.reference, self.adapter))

    def group_sizes(self) -> list[int]:
        """The numbers of ranks to run on. Raises ``UsageError`` if the machine lacks the cards."""
        return group_sizes(self.num_cards, self.device)

    def changed(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name)) != each.default}

    def flags(self, *names: str) -> list[str]:
        """Those of these that differ from their defaults, as ``--name=value``: a value may begin with a minus."""
        words, changed = [], self.changed()
        for name in (name for name in names if name in changed):
            flag = "--" + _FLAGS.get(name, name.replace("_", "-"))
            for value in changed[name] if name in _REPEATABLE else [changed[name]]:
                separator = "x" if name == "meshes" else ","
                text = separator.join(map(str, value)) if isinstance(value, tuple | list) else value
                words.append(flag if value is True else f"{flag}={text}")
        return words

    def command_for(self, subcommand: str, words: Sequence[str]) -> list[str]:
        """A command that checks a target again, less any options that choose cases."""
        command = ["hp-verify", subcommand, *words]
        if self.host is not None:
            is_ambiguous = str(self.host).startswith("-") or (
                self.host not in NAMED_HOSTS and str(self.host) in NAMED_HOSTS
            )
            command += ["--host", os.path.join(os.curdir, self.host) if is_ambiguous else os.fspath(self.host)]
        on_ranks = subcommand != "layouts"
        command += ["--device", self.device] * (on_ranks and self.device != "cpu")
        command += ["--seed", str(self.seed)] * (self.seed != 0)
        command += ["--timeout", f"{self.timeout:g}"] * (self.timeout != Options.timeout)
        return command + self.tolerance.words() * on_ranks
