"""Times against those of an earlier report. A change counts only beyond the noise that the two runs show."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from ...results.errors import UsageError
from ...results.operators import OperatorCheck, Timing
from ...results.stored import read_report

MAX_BYTES = 256 << 20
_DEVIATIONS = 3
_LEAST_CHANGE = 0.05
LEAST_SAMPLES = 5
_MAD_TO_DEVIATION = 1.4826
_MOST_DRIFT = 2
INCONCLUSIVE = ("too few runs to tell", "the golden's time has changed too much")


class Baseline:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if path.stat().st_size > MAX_BYTES:
                raise UsageError(f"{path} is larger than {MAX_BYTES >> 20} MB, the limit for a baseline")
            report = read_report(path, validate=False)
            self._runs = [
                ((run["op"], run["ranks"], run["device"], run["dtype"]), dict(_timings(run["cases"])))
                for run in report["operators"]
            ]
        except OSError as error:
            raise UsageError(f"the baseline {path} cannot be read: {error.strerror}") from error
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise UsageError(f"the baseline {path} is no report of `hp-verify bench --json` ({error!r})") from error
        if not any(timings for _, timings in self._runs):
            raise UsageError(f"the baseline {path} has no times: its run failed, or was not timed")

    def match(self, check: OperatorCheck, numbers: Iterable[int]) -> dict[int, Timing]:
        """The earlier times of these cases, by their labels. Times of another operator or machine are refused."""
        now = (check.op, check.ranks, check.device, check.dtype)
        timings = next((timings for run, timings in self._runs if run == now), None)
        if timings is None:
            then, ours = ("{} on {} ranks of {} in {}".format(*run) for run in (self._runs[0][0], now))
            raise UsageError(f"the baseline {self.path} timed {then}, and this run is {ours}")
        keys = dict(
            zip((case.number for case in check.cases), _keys((case.labels, case.input_shapes) for case in check.cases))
        )
        found = {number: timings[keys[number]] for number in numbers if keys[number] in timings}
        if not found:
            raise UsageError(f"the baseline {self.path} has no case with the labels and shapes of one in this run")
        return found


def judge_change(old: Timing, new: Timing) -> dict[str, Any]:
    before, now = median(old.custom), median(new.custom)
    # The golden is the same code in both runs, so its change is the machine's.
    golden_before, golden_now = median(old.golden), median(new.golden)
    shift = max(math.copysign(1, now - before) * (golden_now - golden_before), 0)
    drift = min(shift, before * shift / (golden_before or 1))
    noise = max(
        _DEVIATIONS * math.hypot(_deviation(old.custom), _deviation(new.custom)) + drift, _LEAST_CHANGE * before
    )
    verdict = "regression" if now - before > noise else "improvement" if before - now > noise else "within noise"
    if min(len(old.custom), len(new.custom)) < LEAST_SAMPLES:
        verdict = INCONCLUSIVE[0]
    elif verdict == "within noise" and max(golden_before, golden_now) > _MOST_DRIFT * min(golden_before, golden_now):
        verdict = INCONCLUSIVE[1]
    return {"median_us": before, "ratio": now / before if before else None, "noise_us": noise, "verdict": verdict}


def _deviation(samples: list[float]) -> float:
    """From the median absolute deviation, which one slow run does not move."""
    middle = median(samples)
    return _MAD_TO_DEVIATION * median(abs(sample - middle) for sample in samples)


def _timings(cases: list[dict[str, Any]]) -> Iterator[tuple[tuple[str, int], Timing]]:
    for key, case in zip(_keys((case["labels"], case["input_shapes"]) for case in cases), cases):
        if case["timing"] is not None:
            golden, custom = ([float(sample) for sample in case["timing"][path]] for path in ("golden", "custom"))
            if not (golden and custom and all(0 <= sample < math.inf for sample in golden + custom)):
                raise ValueError("a time is missing or is no time")
            yield key, Timing(golden, custom)


def _keys(labelled: Iterable[tuple[Any, Any]]) -> Iterator[tuple[str, int]]:
    """Cases with equal labels and shapes are told apart by their order."""
    seen: Counter[str] = Counter()
    for labels in labelled:
        text = json.dumps(labels, sort_keys=True)
        seen[text] += 1
        yield text, seen[text]
