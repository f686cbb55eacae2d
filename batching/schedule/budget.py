"""Decides when splitting has stopped paying. Costs are counted in steps of a plain call."""

_RUN = 24  # opening a level, copying a group in and its piece out
_STEP = 5  # the code between two questions, vectorised
_FREE_RUNS = 64
_SHARE = 0.25  # how much of the loop's cost we are willing to lose


class Budget:
    """Compares what the runs of one chunk cost with the least that the loop would have cost."""

    def __init__(self) -> None:
        self.runs = 0
        self.spent = 0
        self.saved = 0

    def charge(self, size: int, questions: int, finished: bool) -> None:
        self.runs += 1
        self.spent += _run_cost(questions)
        if finished:
            self.saved += _loop_cost(size, questions)

    def too_small(self, size: int, questions: int) -> bool:
        return _loop_cost(size, questions) < _run_cost(questions)

    def verdict(self, waiting: "Waiting") -> str:
        """Which waiting groups to loop: "none", the "small" ones, or "all"."""
        if self.runs + waiting.groups <= _FREE_RUNS:
            return "none"
        allowed = (1 + _SHARE) * self.saved + _SHARE * waiting.loop_cost
        if self.runs > _FREE_RUNS and self.spent > allowed:
            return "all"
        return "small" if self.spent + waiting.loss > allowed else "none"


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


def _run_cost(questions: int) -> int:
    return _RUN + _STEP * questions


def _loop_cost(size: int, questions: int) -> int:
    return size * (questions + 1)
