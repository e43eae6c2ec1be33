"""A polling loop of any shape: let the other programs run, and notice when going round again can change nothing."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from .scheduler import running


class PolledValue(NamedTuple):
    changed: Callable[[], bool]
    describe: Callable[[], str]


class Spin:
    """Entered around the loop. A loop is stuck if its state comes round again and it has written nothing since."""

    def __enter__(self) -> "Spin":
        program = self._program = running()
        self._outermost = program.reads is None
        self._reads: list[PolledValue] = [] if program.reads is None else program.reads
        self._first = len(self._reads)
        self._states: set[Hashable] = set()
        self._moves = program.moves
        program.reads, program.retrying = self._reads, False
        return self

    def __exit__(self, *exception: object) -> None:
        self._program.retrying = False
        if self._outermost:
            self._program.reads = None

    def again(self, state: Hashable) -> None:
        """``state`` is every value that the loop's condition depends on."""
        program = self._program
        program.retrying = True
        if self._moves == program.moves and state in self._states:
            reads = self._reads[self._first :]
            what = f"spins on {reads[-1].describe()}" if reads else "loops for ever"
            program.wait(lambda: any(read.changed() for read in reads), lambda: what)
            program.moves += 1
        program.pause()
        if self._moves != program.moves:
            self._moves = program.moves
            self._states.clear()
            del self._reads[self._first :]
        self._states.add(state)
