"""One case as a series of requests, so that a crash or a hang is known to be the golden's or the operator's."""

from ...sanitizer.watch import Hazard
from ...standards.tolerance import Tolerance
from .messages import Checked, Gradient
from .workers import Workers

#: In these requests none of the operator's code runs. Each has the name of what does.
GOLDEN_STEPS = {"make_inputs": "input_factory"} | dict.fromkeys(
    ("run_golden", "weigh_doubts", "judge_gradients", "time_golden"), "golden"
)


def open_case(workers: Workers, number: int) -> None:
    workers.ask("make_inputs", number)
    workers.ask("make_plan")


def check_open_case(workers: Workers, tolerance: Tolerance, launches: int) -> list[Checked]:
    """Each rank's verdict. The case is then closed."""
    workers.ask("run_golden", tolerance)
    verdicts = workers.ask("launch", tolerance, launches)
    if any(verdict.has_doubts for verdict in verdicts):
        for verdict, mismatch in zip(verdicts, workers.ask("weigh_doubts")):
            verdict.mismatch = mismatch
    for verdict, hazards in zip(verdicts, workers.ask("close")):
        verdict.hazards = hazards
    return verdicts


def check_gradients(workers: Workers, number: int, tolerance: Tolerance) -> tuple[int, list[Gradient], list[Hazard]]:
    """How many outputs carry a gradient; the verdict on each input's; and the hazards of all ranks."""
    open_case(workers, number)
    workers.ask("run_golden", Tolerance())
    outputs = max(workers.ask("differentiate", tolerance))
    gradients = workers.ask("judge_gradients")[0] if outputs else []
    return outputs, gradients, [hazard for own in workers.ask("close") for hazard in own]
