"""How long staging may take. It is counted in steps, so that no clock decides what compiles."""

from collections.abc import Hashable
from typing import NamedTuple

from batching.compiler.arrays import Again

# A step is one instruction of the interpreter, and takes about 10 microseconds. These are the costs
# of an operator, of an operation that it adds to the graph, and of a group at a join.
OPERATOR, OPERATION, GROUP = 12, 2, 12


class Limits(NamedTuple):
    # On about the number of operations in the graph.
    size: int
    # On the work of one operator: a product of matrices, another one in a loop, and any at all.
    product: int
    in_loop: int
    work: int
    # On the steps of all starts together: until inner maps have brought enough examples, until
    # there is a branch or a long loop, and in all.
    steps: tuple[int, int, int]


FORCED = Limits(30_000, 1 << 22, 1 << 18, 1 << 18, (1_500_000,) * 3)
AUTOMATIC = Limits(4_000, 4_000, 1 << 9, 1 << 15, (1_000, 10_000, 80_000))


class Spent(BaseException):
    """The budget is used up."""


class Budget:
    """`needed` is how many examples inner maps must have, for each of the outer one."""

    def __init__(self, limits: Limits, needed: int) -> None:
        self.limits, self.needed = limits, needed
        self.spent = 0.0
        self.has_examples = needed <= 1
        # Whether there is a branch on data, and the sites of the long loops.
        self.has_branch = False
        self.loops: set[Hashable] = set()
        self.has_skipped = False

    @property
    def is_promising(self) -> bool:
        return self.has_examples and (self.has_branch or bool(self.loops))

    def may_skip(self) -> bool:
        """Whether to leave out what is dear to stage, as the function may never need a kernel."""
        self.has_skipped |= (skips := self.limits is AUTOMATIC and not self.is_promising)
        return skips

    def spend(self, steps: float) -> None:
        if self.has_skipped and self.is_promising:
            self.has_skipped = False
            raise Again
        self.spent += steps
        if self.spent > self.limits.steps[self.has_examples + self.is_promising]:
            raise Spent
