"""A few lines that say what a JSON report's checks cover, for the terminal, Markdown and HTML."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import inf

from ..results.verdict import FAILED, stored_verdict
from ..results.wording import counted, listed, percent
from .outline import Json, checks_of, name_of

_FEW = 3
_RAN = ("passed", "failed")
_LAYERS = 3
_NO_CARD = "emulated, with no card"


def covered(report: Json) -> Iterator[tuple[str, str]]:
    """Each line's label, and the rest of it. Checks that ran in different places never share a line."""
    for section, (label, describe) in _SECTIONS.items():
        places: dict[str, list[Json]] = {}
        for check in report.get(section, ()):
            places.setdefault(f"{check.get('ran_on')} {check.get('host')}", []).append(check)
        yield from ((label, describe(checks)) for checks in places.values())
    if report.get("host"):
        yield "Host", report["host"]
    # The first release's reports have no account, and all its checks of rules were samples.
    sampled = [check for check in report.get("layouts", ()) if check.get("account", {}).get("sampled", True)]
    if sampled and stored_verdict(report) != FAILED:
        yield _extent(sampled)
    if only := [case for check in checks_of(report) for case in check.get("only", ())]:
        yield "Narrowed", f"by --case to {listed(only, _FEW)}"
    if shard := report.get("shard"):
        yield "Shard", f"{shard['index']} of {shard['count']}; other jobs check the rest"
    if figures := "; ".join(_code(report.get("coverage") or {})):
        yield "Coverage", figures


def _layouts(checks: Sequence[Json]) -> str:
    meshes = [mesh for check in checks for mesh in check["meshes"]]
    cases, refused = (sum(mesh[count] for mesh in meshes) for count in ("replays", "refused"))
    names = dict.fromkeys(mesh["mesh"] for mesh in meshes)
    where = f" on mesh{'es' * (len(names) > 1)} {listed(names, 12)}" * bool(names)
    gradients = _gradients(checks, lambda check: any(mesh["gradients"] for mesh in check["meshes"]))
    work = f"{counted(cases, 'case')}{where}, and {counted(refused, 'refused layout')}"
    return f"of {_subjects(checks, 'rule')}: {work}; {gradients}; {checks[0]['ran_on']}"


def _extent(checks: Sequence[Json]) -> tuple[str, str]:
    axes = Counter(inf if check.get("on_any_mesh") else check.get("complete_axes", 0) for check in checks)
    calls = counted(sum(check.get("derived_calls", 0) for check in checks), "derived call")
    if set(axes) == {0}:
        return "Sampled", f"the layouts, and {calls}: a rule's pass rests on a sample"
    words = {inf: "on any mesh", 1: "on 1 axis"}
    reach = [
        words.get(most, f"on up to {most} axes") + f" for {counted(count, 'rule')}" * (len(checks) > 1)
        for most, count in sorted(axes.items(), reverse=True)
        if most
    ]
    samples = counted(sum(check["samples"] for check in checks if check.get("complete_axes")), "call")
    rest = f"{counted(axes[0], 'other rule')}, " * bool(axes[0]) + "more axes, " * (set(axes) != {inf})
    return "Complete", f"{', '.join(reach)}, for {samples}; a pass rests on a sample of {rest}other sizes and {calls}"


def _precision(checks: Sequence[Json]) -> str:
    rows = [row for check in checks for row in check["layers"] if row["status"] in _RAN]
    # The oldest reports count calls, and name no cases.
    cases = sum(sum(each in _RAN for each in row["cases"].values()) if "cases" in row else row["calls"] for row in rows)
    layers = dict.fromkeys(row["layer"] for row in rows)
    in_mindspore = [check for check in checks if check.get("framework") == "mindspore"]
    interpreted = [check for check in checks if check.get("emulated") and check not in in_mindspore]
    return _parts(
        f"of {_subjects(checks, 'kernel')}: {_work(cases, (row['ranks'] for row in rows), _all(rows, 'dtype'))}",
        _largest(checks),
        f"only the {listed(layers)} layer{'s' * (len(layers) > 1)}" * (0 < len(layers) < _LAYERS),
        _gradients(checks, _went_backward) * all("cases" in row for row in rows),
        _judge(checks),
        checks[0]["ran_on"] + f" ({_NO_CARD})" * (checks[0].get("device", "cpu") == "cpu"),
        _how(interpreted, checks, "in Triton's interpreter, under the sanitizer"),
        _how(in_mindspore, checks, "in MindSpore, with Ascend's collectives emulated"),
    )


def _largest(checks: Sequence[Json]) -> str:
    sizes = [check.get("largest", {}) for check in checks]
    most = {name: max(own.get(name, 0) for own in sizes) for own in sizes for name in own}
    words = {"b": "a batch of {:,}", "experts": "{:,} experts", "top_k": "top-{:,}"}
    parts = [words.get(name, name + " = {:,}").format(most[name]) for name in sorted(most, key=words.__contains__)]
    return f"up to {listed(parts, len(parts))}" if parts else ""


def _went_backward(check: Json) -> bool:
    cases = (case for row in check["layers"] for case in row.get("cases", {}).items())
    return any(name.startswith("backward") and status in _RAN for name, status in cases)


def _operators(checks: Sequence[Json]) -> str:
    ran = [check for check in checks for case in check["cases"] if case["status"] in _RAN]
    interpreted = [check for check in checks if check.get("interpreted")]
    return _parts(
        f"of {_subjects(checks, 'operator')}: {_work(len(ran), (each['ranks'] for each in ran), _all(ran, 'dtype'))}",
        _gradients(checks, lambda check: check.get("gradients", False)),
        _judge(checks),
        checks[0]["ran_on"],
        _how(interpreted, checks, "in Triton's interpreter, under the sanitizer"),
    )


def _documents(checks: Sequence[Json]) -> str:
    cases = [case for check in checks for case in check["cases"] if case["status"] in _RAN]
    return _parts(
        f"of {_subjects(checks, 'document')}: {_work(len(cases), (), _all(cases, 'dtype'))}",
        "no gradients ran",
        _judge(checks),
        f"one process, {listed(checks[0]['ran_on'])}" * bool(checks[0]["ran_on"]),
    )


def _comparisons(checks: Sequence[Json]) -> str:
    judged = [check for check in checks if check.get("metrics")]
    elements = sum(count for check in judged if isinstance(count := check["metrics"].get("elements"), int))
    formats = f", in {listed(_all(judged, 'format'))}" * bool(judged)
    return _parts(f"{counted(len(judged), 'tensor')}: {counted(elements, 'element')}{formats}", _judge(judged))


def _limits(checks: Sequence[Json]) -> str:
    return f"of {_subjects(checks, 'operator')} on {listed(_all(checks, 'chip'))}: {listed(_all(checks, 'step'))}"


def _code(coverage: Json) -> Iterator[str]:
    for key, of in (("total", ""), ("changed", "changed ")):
        shares = {name: (coverage.get(key) or {}).get(name) for name in ("lines", "branches")}
        yield from (f"{percent(own[0] / own[1])} of {of}{name}" for name, own in shares.items() if own and own[1])
    scores = [own["mutants"]["score"] for own in coverage.get("operators", ()) if own["mutants"]]
    if count := sum(score[1] for score in scores):
        yield f"{sum(score[0] for score in scores):,} of {count:,} mutants caught"


def _subjects(checks: Iterable[Json], thing: str) -> str:
    names = dict.fromkeys(map(name_of, checks))
    return counted(len(names), thing) + f" ({listed(names)})" * (len(names) <= _FEW)


def _work(cases: int, ranks: Iterable[int], dtypes: Sequence[str]) -> str:
    sizes = sorted(set(ranks))
    where = f" on {listed(sizes)} rank{'s' * (sizes != [1])}" * bool(sizes)
    return counted(cases, "case") + where + f", in {listed(dtypes)}" * bool(dtypes)


def _gradients(checks: Sequence[Json], went_backward: Callable[[Json], bool]) -> str:
    names, every = {name_of(check) for check in checks if went_backward(check)}, set(map(name_of, checks))
    return "gradients ran" + f" for {len(names):,}" * (names != every) if names else "no gradients ran"


def _programs(checks: Sequence[Json]) -> str:
    steps, tensors = (sum(check[name] for check in checks) for name in ("steps", "tensors"))
    ranks = listed(dict.fromkeys(str(check["ranks"]) for check in checks), _FEW)
    return _parts(
        f"of {_subjects(checks, 'script')}: {counted(steps, 'step')} on {ranks} ranks as on one",
        f"{counted(tensors, 'tensor')} compared",
        _gradients(checks, lambda check: check["gradients"]),
        "in fp64" if all(check["is_widened"] for check in checks) else "with a measured allowance for rounding",
        checks[0]["ran_on"],
    )


def _judge(checks: Iterable[Json]) -> str:
    standards = _all(checks, "standard")
    return f"judged by {listed(standards, _FEW)}" * bool(standards)


def _how(some: Sequence[Json], checks: Sequence[Json], how: str) -> str:
    return (f"{listed(map(name_of, some), _FEW)} " * (len(some) < len(checks)) + how) * bool(some)


def _all(rows: Iterable[Json], field: str) -> list[str]:
    return [row[field] for row in rows if row.get(field)]


def _parts(*parts: str) -> str:
    return "; ".join(filter(None, parts))


_SECTIONS = {
    "layouts": ("Layouts", _layouts),
    "precision": ("Precision", _precision),
    "operators": ("Outputs", _operators),
    "documents": ("Cases", _documents),
    "comparisons": ("Compared", _comparisons),
    "limits": ("Limits", _limits),
    "programs": ("Programs", _programs),
}
