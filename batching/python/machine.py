"""What the operations need of whatever runs them: the interpreter, or the compiler's staging."""

import sys
import types
import warnings
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from batching.core import settings
from batching.core.annotations import AnyFunction, Args, Kwargs
from batching.core.errors import name_of
from batching.python.heap import Heap, Version
from batching.python.syntax.program import At, Program
from batching.python.values import Number


class World:
    """All that a group has of its own, apart from its registers. Machines add to it."""

    __slots__ = ("settings", "version")

    def __init__(self, version: Version, like: "World | None" = None) -> None:
        self.version = version
        # Grad mode and autocast, once a group has changed them while there are others.
        self.settings: settings.Complete | None = like.settings if like else None


class Group:
    """Examples that are at one position of one call of a function."""

    __slots__ = ("position", "registers", "world")

    def __init__(self, world: Any, registers: list[Any], position: int) -> None:
        self.world = world
        self.registers = registers
        self.position = position


class Activation:
    """An interpreted call that is open, and the group of its examples that has run last."""

    __slots__ = ("group", "program")

    def __init__(self, program: Program, group: Group) -> None:
        self.program = program
        self.group = group


class Fork(NamedTuple):
    """The worlds of the examples for which a condition holds, and of the others."""

    yes: Any
    no: Any


# From one tensor or number of each group, and the variable or attribute that holds it, to one.
JoinLeaves = Callable[[Sequence[Any], Hashable], Any]


def sinks() -> tuple[object, ...]:
    return sys.stdout, sys.stderr, warnings.filters


class Machine:
    """`at` is always the way to make a call from the user's line.

    An error that has not come through such a call is never taken for the function's own.
    """

    world: Any
    # Whether the run has ended, and only its `finally` blocks are left.
    is_unwinding = False
    # How many values the joins have compared.
    compared = 0

    def __init__(self) -> None:
        self.heap = Heap()
        self.stack: list[Activation] = []
        # The generators that wait inside a `try` or `with`. Python would close them as they die.
        self.unfinished = self.heap.add(types.CellType(()))
        # The settings of the groups that have none of their own.
        self.settings: settings.Complete | None = None
        # The classes of the constants for which a join has put an equal one, or a rebuilt one.
        self.blurred: set[type] = set()
        # What the group that runs has set for the whole thread. It has to be put back before that
        # group parts, or another one runs.
        self.scopes: list[object] = []
        # Where printing and warnings lead. The function may put something there that it can read.
        self.sinks = sinks()

    # The stepper provides these three.

    def call(self, at: At, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """The result of any call, or the Frame that will give it."""
        raise NotImplementedError

    def call_back(self, function: AnyFunction, /, *args: Any, **kwargs: Any) -> Any:
        """Run a call to its end for native code, which can take only one outcome."""
        raise NotImplementedError

    def switch(self, world: Any) -> None:
        """Let another group's world be the one that runs."""
        raise NotImplementedError

    # What cannot be done, and code that has no model.

    def decline(self, cause: str, cure: str = "") -> NoReturn:
        """End the run, which cannot go on and be sure of the loop's answer."""
        raise NotImplementedError

    def call_unknown(self, at: At, function: Any, args: Args, kwargs: Kwargs, why: str) -> Any:
        """Call native code that may do anything. `why` says what keeps it from being modelled."""
        self.decline(why)

    def call_checked(self, at: At, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """Call native code that is meant to change nothing but tensors, and make sure of that."""
        self.decline(f"it calls {name_of(function)}, which is not interpreted")

    def runs_natively(self, function: types.FunctionType, args: Args, kwargs: Kwargs) -> bool:
        """Whether to hand a Python function to `call_unknown`, in place of interpreting it."""
        return False

    # Objects.

    def store(self, part: object, key: object, value: object) -> None:
        self.heap.put(part, key, value)

    def outside(self) -> tuple[Container[int], list[object]]:
        """The ids of objects from before the run, and what native code has since put into those."""
        return (), []

    def before_attribute(self, owner: object, part: object, given: Args) -> None:
        """The function is about to set an attribute, which this part holds, or to delete it."""

    def compare(self, one: object, other: object) -> None:
        """The function is about to ask whether two objects are the same."""

    # Tensors.

    def call_torch(self, at: At, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """A function of PyTorch, or one of Python's on a tensor, such as `operator.add` or `len`.

        Its arguments are tensors, Numbers and inert values, also in lists, tuples and slices.
        """
        raise NotImplementedError

    def items_of(self, at: At, tensor: Tensor) -> Any:
        """What a loop over the tensor reads: anything that `item_at` takes."""
        raise NotImplementedError

    def identify(self, tensor: Tensor, other: Tensor | None = None) -> None:
        """The function is about to use the identity of a tensor, or to compare that of two."""
        raise NotImplementedError

    # Numbers.

    def compute(self, at: At, function: AnyFunction, values: Args) -> Any:
        """A pure function of bools, ints and floats, one of them a Number. See `numbers`.

        It may also give a tuple of numbers, or anything else.
        """
        raise NotImplementedError

    def as_number(self, at: At, tensor: Tensor, kind: type | None) -> Any:
        """`kind(tensor)`, or for None `tensor.item()`."""
        raise NotImplementedError

    def value_of(self, number: Number) -> Any:
        """The Python value. The instruction may start again, so ask before changing anything."""
        raise NotImplementedError

    def item_at(self, at: At, items: Any, index: Any) -> Any:
        """`items[index]` for a Number or a tensor as the index, or for what `items_of` gives."""
        raise NotImplementedError

    def truth(self, at: At, value: Number | Tensor) -> bool | Fork:
        raise NotImplementedError

    # Groups that meet.

    def form_of_world(self, world: Any) -> Hashable:
        return world.settings or self.settings

    def form_of_tensor(self, tensor: Tensor, place: Hashable) -> Hashable:
        """Tensors can be joined where this is equal."""
        raise NotImplementedError

    def may_copy(self, place: Hashable) -> bool:
        """Whether a joined copy may take the place of different objects there."""
        return True

    def keep_apart(self, places: set[Hashable]) -> NoReturn:
        """End the run, since what was joined at these places should have stayed apart."""
        self.decline("a branch gives a second name to an object")

    def unite(self, worlds: Sequence[Any]) -> tuple[Any, JoinLeaves]:
        """The world of these groups together, with the version of the first."""
        raise NotImplementedError
