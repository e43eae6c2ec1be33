"""Advice: inputs that a rule refuses, though the plain kernel's results have a layout."""

from collections.abc import Sequence

from ...numerics.geometry import Mesh
from .case import Case
from .causes import nearest
from .replay import Replayer, Subject

_VARIATIONS = 4
MAX_CASES = 2000


def missed_rules(subject: Subject, mesh: Mesh, refused: Sequence[Case]) -> list[str]:
    remaining = dict.fromkeys(sorted(refused, key=Case.complexity)[: MAX_CASES * 2 // mesh.size])
    valid: dict[Case, list] = {}
    for variation in range(_VARIATIONS):
        cases = list(remaining)
        for case, found in zip(cases, Replayer(subject, mesh, variation).valid_layouts(cases) if cases else ()):
            known = valid.get(case, found)
            valid[case] = [[layout for layout in old if layout in new] for old, new in zip(known or (), found or ())]
            if not valid[case] or not all(valid[case]):
                del remaining[case]
    advice = []
    for case in remaining:
        best = [nearest(None, layouts) for layouts in valid[case]]
        outputs = ", ".join(layout.described(mesh) for layout in best if layout)
        advice.append(f"{case.described(subject.spec)} is refused, but could return {outputs}")
    return advice
