"""Decides when running again has stopped paying. Costs are counted in steps of a plain call."""

from typing import Literal

_RUN = 24  # opening a level, copying a group in and its piece out
_STEP = 5  # the code between two questions, vectorised
_FREE_RUNS = 64
_FREE_RUNS_IN_A_CHUNK = 6
_SHARE = 0.25  # how much of the loop's cost we are willing to lose


class Waiting:
    """Running totals over the groups that have yet to run."""

    def __init__(self) -> None:
        self.groups = 0
        self.loop_cost = 0
        self.loss = 0

    def count(self, size: int, questions: int, times: int) -> None:
        self.groups += times
        self.loop_cost += times * _loop_cost(size, questions)
        self.loss += times * max(0, _run_cost(questions) - _loop_cost(size, questions))


class Budget:
    """Compares what the runs of one call cost with the least that the loop would have cost."""

    def __init__(self) -> None:
        self.free_runs = _FREE_RUNS
        self.spent = 0
        self.saved = 0

    def start_chunk(self, size: int) -> None:
        """Each chunk may run once, and split a few times if it has the examples for that."""
        self.free_runs += 1 + min(_FREE_RUNS_IN_A_CHUNK, size // 2)

    def charge(self, size: int, questions: int, finished: bool) -> None:
        self.free_runs -= 1
        self.spent += _run_cost(questions)
        if finished:
            self.saved += _loop_cost(size, questions)

    def verdict(self, waiting: Waiting) -> Literal["none", "small", "all"]:
        """Which of the waiting groups to loop."""
        if waiting.groups <= self.free_runs:
            return "none"
        allowed = (1 + _SHARE) * self.saved + _SHARE * waiting.loop_cost
        if self.free_runs < 0 and self.spent > allowed:
            return "all"
        return "small" if self.spent + waiting.loss > allowed else "none"


def is_too_small(size: int, questions: int) -> bool:
    """Whether the loop is cheaper for a group than a run."""
    return _loop_cost(size, questions) < _run_cost(questions)


def _run_cost(questions: int) -> int:
    return _RUN + _STEP * questions


def _loop_cost(size: int, questions: int) -> int:
    return size * (questions + 1)
