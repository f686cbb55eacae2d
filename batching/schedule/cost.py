"""The one policy on when running together has stopped paying, against plain calls.

It counts, and reads no clock, so a call takes the same way each time. The costs are rough
microseconds on a CPU, of which only the ratios matter.
"""

from typing import Literal, NamedTuple

from batching.core.levels import Level

# A PyTorch call on small tensors, vectorised and plain, and reading one element of a weight.
_CALL, _PLAIN_CALL, _ELEMENT = 14, 1.7, 0.0003
# What it adds to a call to pass the modes.
_DETOUR = 25
# A run with its level and its result, and a round of the loop.
_RUN, _ROUND = 150, 2
# An instruction, interpreted and plain.
_STEP, _PLAIN_STEP = 1.5, 0.01
# A group that parts or meets, a tensor or number that is joined or computed, and a reference.
_GROUP, _LEAF, _REFERENCE = 25, 20, 0.06
# A launch on an accelerator takes the host so much longer than a small call on a CPU.
_LAUNCH = 3

_FREE_RUNS, _FREE_RUNS_IN_A_CHUNK = 64, 6
# How much of the loop's cost we are willing to lose, and what is too little to mind.
_SHARE, _TRIFLE = 0.2, 150
# A run gives up at so many times the loop's cost, past a fixed allowance. Under fallback="error"
# the alternative is to fail, so it goes on for longer.
_PATIENCE = {False: (3, 100_000), True: (10, 1_000_000)}
# Up to this size a batch is small, and plain calls are no fallback where they are faster.
SMALL = 64

TOO_MANY_PATHS = "the examples take too many different paths"


class Work(NamedTuple):
    """The cost of a run, and that of plain calls which do the same."""

    together: float
    alone: float


class Tally:
    """What an interpreted run has done. Those `for_rows` count each example that took part."""

    steps = steps_for_rows = calls = calls_for_rows = 0
    detours = groups = leaves = references = elements = elements_for_rows = 0

    def work(self, size: int, is_on_cpu: bool) -> Work:
        together = _STEP * self.steps + _CALL * self.calls + _ELEMENT * self.elements
        together += _GROUP * self.groups + _LEAF * self.leaves + _REFERENCE * self.references
        together += _DETOUR * self.detours
        calls = _PLAIN_CALL * self.calls_for_rows * (1 if is_on_cpu else _LAUNCH)
        alone = _PLAIN_STEP * self.steps_for_rows + calls + _ELEMENT * self.elements_for_rows
        return Work(_RUN + together, _ROUND * size + alone)


def work_of(level: Level) -> Work:
    run = level.run
    work: Work = run.work or Work(
        _RUN + _CALL * run.calls, level.size * (_ROUND + _PLAIN_CALL * run.calls)
    )
    return work


def is_hopeless(work: Work, level: Level) -> bool:
    """Whether a run that is under way should give up."""
    times, allowance = _PATIENCE[level.options.fallback == "error"]
    return work.together > times * work.alone + allowance


class Waiting:
    """Running totals over the groups that have yet to run."""

    def __init__(self) -> None:
        self.groups = 0
        self.loop_cost = self.loss = 0.0

    def count(self, size: int, calls: int, times: int) -> None:
        """`calls` are the PyTorch calls that each group is known to make."""
        self.groups += times
        self.loop_cost += times * _loop_cost(size, calls)
        self.loss += times * max(0, _run_cost(calls) - _loop_cost(size, calls))


class Budget:
    """Compares what the runs of one call cost with the least that the loop would have cost."""

    def __init__(self) -> None:
        self.free_runs = _FREE_RUNS
        # What the runs have cost that the next call would make again, and the loop's cost for the
        # examples that they have finished.
        self.spent = self.saved = 0.0
        self.has_parted = False

    def start_chunk(self, size: int, references: int) -> None:
        """Each chunk may run once, and split a few times if it has the examples for that."""
        self.free_runs += 1 + min(_FREE_RUNS_IN_A_CHUNK, size // 2)
        self.spent += _REFERENCE * references

    def charge(self, level: Level, is_finished: bool) -> None:
        work = work_of(level)
        self.free_runs -= 1
        self.spent += work.together
        self.saved += work.alone * is_finished
        self.has_parted |= level.run.work is not None or not is_finished

    def verdict(self, waiting: Waiting) -> Literal["none", "small", "all"]:
        """Which of the waiting groups to loop."""
        if waiting.groups <= self.free_runs:
            return "none"
        allowed = (1 + _SHARE) * self.saved + _SHARE * waiting.loop_cost
        if self.free_runs < 0 and self.spent > allowed:
            return "all"
        return "small" if self.spent + waiting.loss > allowed else "none"

    def has_lost(self, size: int) -> bool:
        """Whether plain calls would have been faster.

        Without a parting we do not know how heavy the operators are, so it takes a clear loss.
        """
        times = 1 if self.has_parted or size == 1 else _CALL / _PLAIN_CALL / 2
        return self.spent > times * self.saved + _TRIFLE


def is_too_small(size: int, calls: int) -> bool:
    """Whether the loop is cheaper for a group than a run."""
    return _loop_cost(size, calls) < _run_cost(calls)


def is_long_walk(references: int, size: int) -> bool:
    """Whether a snapshot alone may cost more than the loop."""
    return _REFERENCE * references > _TRIFLE + _loop_cost(size, 1)


def _run_cost(calls: int) -> float:
    return _RUN + _CALL * calls


def _loop_cost(size: int, calls: int) -> float:
    return size * (_ROUND + _PLAIN_CALL * calls)
