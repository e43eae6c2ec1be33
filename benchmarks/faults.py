"""Seeded faults and correct variants, through this verifier, the usual allclose test and PyTorch's rule validator.

The verifier was tuned to these faults, so this is a regression test and no estimate for new ones. The exit status is 1
unless every fault is caught, with no false alarm, and 90% are rightly blamed. With no arguments a fixed sample of each
kind runs, and ``--all`` runs the whole catalogue.
``ratio`` is the allclose tests' CPU time over the verifier's, and ``caught_ratio`` the verifier's catches over theirs.
"""

import argparse
import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # for the corpus, which the tests share

from benchmarks.fault_judges.running import JUDGES, verdicts
from benchmarks.fault_judges.score import Score, Verdict, outcome
from tests.corpus import Case, Kind, catalogue, sample

Results = list[tuple[Case, dict[str, Verdict]]]

_EXPECTED = ("passed", "rightly blamed", "not applicable")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="every case, and not a sample")
    parser.add_argument(
        "--kind", action="append", choices=[kind.value for kind in Kind], help="every case of this kind"
    )
    parser.add_argument("--name", action="append", help="every case whose name, as --list shows it, has this text")
    parser.add_argument("--judge", action="append", choices=JUDGES[1:], help="only this peer; may be repeated")
    parser.add_argument("--alone", action="store_true", help="no peer")
    parser.add_argument("--every-dtype", action="store_true", help="let no kernel file declare a single dtype")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="cases at a time")
    parser.add_argument("--list", action="store_true", help="name the chosen cases, and run nothing")
    parser.add_argument("--verbose", action="store_true", help="print each case's outcomes as they come")
    return parser.parse_args()


def chosen(cases: list[Case], options: argparse.Namespace) -> list[Case]:
    if not (options.all or options.kind or options.name):
        return sample(cases)
    of_kind = [case for case in cases if not options.kind or case.kind.value in options.kind]
    return [case for case in of_kind if not options.name or any(text in case.id for text in options.name)]


def run(cases: list[Case], judges: list[str], options: argparse.Namespace) -> Results:
    results = []
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        for case, said in zip(
            cases, pool.map(partial(verdicts, judges=judges, every_dtype=options.every_dtype), cases)
        ):
            results.append((case, said))
            if options.verbose:
                told = (f"{name}: {outcome(case, own)} in {own.cpu_seconds:.1f} s" for name, own in said.items())
                print(case.id, *told, sep=" | ", flush=True)
    return results


def scores(results: Results, judges: list[str], kind: Kind | None = None) -> dict[str, Score]:
    own = [(case, said) for case, said in results if kind in (None, case.kind)]
    return {name: Score.of((case, said[name]) for case, said in own) for name in judges}


def row(title: str, by_judge: dict[str, Score]) -> str:
    def cells(score: Score) -> str:
        shares = [
            (score.caught, score.faults),
            (score.false_alarms, score.correct),
            (score.rightly_blamed, score.faults),
        ]
        return "".join(f"{f'{count}/{of}' if of else '-':>8}" for count, of in shares) + f"{score.not_applicable:>5}"

    return f"{title:<30}" + " |".join(map(cells, by_judge.values()))


def remarks(results: Results) -> list[str]:
    """Whatever the verifier got wrong, and every judge's errors."""
    lines = []
    for case, said in results:
        for name, verdict in said.items():
            result = outcome(case, verdict)
            if result == "error" or (name == JUDGES[0] and result not in _EXPECTED):
                told = [f"{alarm.kind}, blame {alarm.blame}: {alarm.text}" for alarm in verdict.alarms]
                why = verdict.error or "\n".join(told) * (result in ("error", "false alarm", "wrongly blamed"))
                expected = f" (the fault lies in the {case.blame})" if "blamed" in result else ""
                lines += [f"{name}, {result}: {case.id}{expected}", *(f"    {line}" for line in why.splitlines()[:8])]
    return lines


def main() -> int:
    options, every = arguments(), catalogue()
    cases = chosen(every, options)
    if not cases or options.jobs < 1:
        print(
            "no case has that kind and name; see --list" if options.jobs > 0 else "--jobs must be 1 or more",
            file=sys.stderr,
        )
        return 2
    if options.list:
        print("\n".join(f"{case.kind.value:<30}{case.blame or 'correct':<15}{case.id}" for case in cases))
        return 0
    judges = [JUDGES[0], *(() if options.alone else dict.fromkeys(options.judge or JUDGES[1:]))]
    results = run(cases, judges, options)
    overall = scores(results, judges)
    by_kind = {kind.value: scores(results, judges, kind) for kind in Kind if any(case.kind is kind for case in cases)}
    seconds = {name: round(sum(said[name].cpu_seconds for _, said in results), 1) for name in judges}

    print(*remarks(results), sep="\n")
    print(f"{len(cases)} of {len(every)} cases. Their kinds and blames are model-labelled. n/a: not applicable.")
    print(" " * 30 + " |".join(f"{name:>29}" for name in judges))
    print(" " * 30 + " |".join([f"{'caught':>8}{'false':>8}{'blame':>8}{'n/a':>5}"] * len(judges)))
    print(*(row(title, own) for title, own in [*by_kind.items(), ("all", overall)]), sep="\n")
    print(f"{'CPU seconds':<30}" + " |".join(f"{seconds[name]:>29}" for name in judges))
    ours, usual = overall[JUDGES[0]], overall.get("allclose")
    is_met = ours.meets_target and not any(score.errors for score in overall.values())
    print(f"All caught, no false alarm, 90% rightly blamed, and no judge in error: {'met' if is_met else 'MISSED'}")
    summary = {
        "ratio": round(seconds["allclose"] / seconds[JUDGES[0]], 2) if usual else None,
        "caught_ratio": round(ours.caught / usual.caught, 2) if usual and usual.caught else None,
        "met": is_met,
        "labels": "model-labelled",
        "cpu_seconds": seconds,
        "overall": {name: asdict(score) for name, score in overall.items()},
        "by_kind": {kind: {name: asdict(score) for name, score in own.items()} for kind, own in by_kind.items()},
    }
    print(json.dumps(summary))
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
