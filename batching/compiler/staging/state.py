"""What all parts of staging share: the paths, their ends, and the lessons for a new start."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from batching.compiler.arrays import Again, Array, Emitter, Ledger, buffer_for, dense_strides
from batching.compiler.ir.foresight import Foresight
from batching.compiler.ir.graph import Block, Buffer, Graph, Space, Unsupported
from batching.compiler.ir.values import BOOL, DOUBLE, INT, Value, constant, expression, leaves
from batching.compiler.staging.budget import Budget
from batching.compiler.staging.outside import Outside
from batching.core.errors import Place, is_users
from batching.core.internals.hollow import Staged as Staged
from batching.python import machine
from batching.python.heap import Heap, Patch, Version
from batching.python.stepper import Stepper
from batching.python.syntax.program import Program
from batching.python.values import Number

KINDS = {BOOL: bool, INT: int, DOUBLE: float}
_TYPES = {kind: type for type, kind in KINDS.items()}
# Into how many paths the examples part, when Python needs the value of an int.
_FEW, _MOST_OPTIONS = 4, 33


class Declined(BaseException):
    """The function has no kernel. Its own `except` must not see that."""

    def __init__(self, cause: str, cure: str = "", place: Place | None = None) -> None:
        self.cause, self.cure, self.place = cause, cure, place
        # Whether the function seems to raise for every example.
        self.is_failure = False


NO_NEED = Declined("it has too few examples, or no branch and no long loop")


class Gone(BaseException):
    """The examples that run have left the kernel."""


class Parted(BaseException):
    """They have parted into these worlds, each of which starts the instruction again."""


class Lessons:
    """What an earlier start has shown. A site is the position of every call that is open."""

    def __init__(self, moving: set[Hashable]) -> None:
        self.pinned: set[Hashable] = set()
        self.moving = moving
        # Large constants and inputs that the function writes into.
        self.written: set[Hashable] = set()
        # The places at which no copy may stand in for a tensor, and for another object.
        self.tensors_apart: set[Hashable] = set()
        self.objects_apart: set[Hashable] = set()
        self.unrolled: set[Hashable] = set()
        # By the site that makes a list, how many ways to hold it have failed.
        self.lists: dict[Hashable, int] = defaultdict(int)
        self.has_unrolled_lists = False
        # Whether each recursive function is called, or else inlined.
        self.procedures: dict[Program, bool] = {}


def learn(known: set[Hashable], *lessons: Hashable) -> None:
    """Start over, unless there is nothing new."""
    if not known.issuperset(lessons):
        known.update(lessons)
        raise Again


class World(machine.World):
    __slots__ = ("emitter", "known", "rebound")

    def __init__(self, version: Version, emitter: Emitter, like: "World | None" = None) -> None:
        super().__init__(version, like)
        self.emitter = emitter
        # What a branch has shown of some values.
        self.known: dict[Value, Any] = dict(like.known) if like else {}
        # By id, the tensors that have come to require a gradient, each with its new array.
        self.rebound: dict[int, tuple[Tensor, Array]] = dict(like.rebound) if like else {}


class Rolled:
    """A loop whose body is being staged."""

    def __init__(self, site: Hashable, start: int) -> None:
        self.site, self.start = site, start
        self.heads: list[Block] = []
        self.is_repeated = False
        # The parameters that would be constants if it were unrolled.
        self.counters: set[Value] = set()


class _OwnHeap(Heap):
    def _patches(self, part: object) -> list[Patch]:
        if id(part) not in self.births:
            raise Unsupported("the function changes an object from outside")
        return super()._patches(part)


class State(Stepper):
    world: World

    def __init__(
        self, call: object, mapped: dict[int, tuple[int, Tensor]], lessons: Lessons, budget: Budget
    ) -> None:
        """`mapped` has, by the id of each mapped leaf, its place in the batch and one example."""
        super().__init__()
        self.heap = _OwnHeap()
        self.unfinished = self.heap.add(self.unfinished)
        self.lessons, self.mapped = lessons, mapped
        self.budget, self.limits = budget, budget.limits
        self.graph, self.ledger = Graph(), Ledger(lessons.written)
        self.world = World(self.heap.version, Emitter(self.ledger, Block(), {}))
        # What belongs at the very start is added to the entry, whatever path asks for it.
        self.start = Emitter(self.ledger, self.graph.entry, {})
        self.first = self.world.emitter.block
        places = {key: place for key, (place, _) in mapped.items()}
        self.reader = Outside(self, call, places, lessons.pinned, lessons.moving)
        # By id, each tensor from outside with its array and its buffer.
        self.inputs: dict[int, tuple[Tensor, Array, Buffer]] = {}
        self.loops: list[Rolled] = []
        self.forks = 0
        # The floats from outside on which a branch alone has depended.
        self.deciding: set[Hashable] = set()
        # Whether a batch would have to part or to run many operators, were it not compiled.
        self.has_control_flow = self.has_loop = False
        # The conditions of the branches that depend on data.
        self.conditions: set[Value] = set()
        self.has_other_layout = False
        # Why the latest examples have left.
        self.failure: Declined | None = None

    @property
    def emitter(self) -> Emitter:
        return self.world.emitter

    @property
    def site(self) -> Hashable:
        return tuple([(each.program, each.group.position) for each in self.stack])

    @property
    def place(self) -> Place | None:
        for each in reversed(self.stack):
            if is_users(each.program.file):
                return Place(each.program.file, each.program.instructions[each.group.position].line)
        return None

    # Ending a path.

    def decline(self, cause: str, cure: str = "") -> NoReturn:
        if any(_must_raise(each.program, each.group.position) for each in self.stack):
            self.leave(cause)
        raise Declined(cause, cure, self.place)

    def leave(self, cause: str) -> NoReturn:
        self.failure = Declined(cause, "", self.place)
        raise Gone

    # Paths.

    def copies(self, world: World, blocks: Sequence[Block]) -> list[World]:
        """Worlds like this one, which is over, that go on in these blocks."""
        self.switch(world)
        return [
            World(version, Emitter(self.ledger, block, dict(world.emitter.contents)), world)
            for version, block in zip(self.heap.fork(len(blocks)), blocks)
        ]

    def part(self, value: Value, options: Sequence[Any]) -> list[World]:
        """A world for each of these values. An example that has another leaves."""
        emitter, blocks = self.emitter, []
        emitter.block.note = str(self.place or "")
        for option in options:
            if value.type is BOOL:
                blocks = list(emitter.branch(value))
                break
            taken, emitter.block = emitter.branch(value.eq(option))
            blocks.append(taken)
        worlds = self.copies(self.world, blocks)
        for world, option in zip(worlds, options):
            world.known[value] = option
        self.forks += 1
        self.ledger.has_forked = True
        (paths, has_no_data), params = self.arguments_in(value), set(leaves([value]))
        if not has_no_data or params - {x for loop in self.loops for x in loop.counters}:
            self.conditions.add(value if value.type is BOOL else value.eq(options[0]))
            self.budget.has_branch = True
        elif not params:
            self.deciding.update(paths)
        return worlds

    def arguments_in(self, value: Value) -> tuple[list[Hashable], bool]:
        """The paths of the numbers from outside that it depends on, and whether that is all."""
        sources = [x for x in expression([value]) if x.op in ("read", "example")]
        paths = [
            self.reader.paths[self.reader.arguments[x]]
            for x in sources
            if x in self.reader.arguments
        ]
        return paths, len(paths) == len(sources)

    def settle(self, value: Value) -> Any:
        """Its Python value. Getting that may take a new start, or a path for each value."""
        if value.is_constant:
            return value.detail
        if value in self.world.known:
            return self.world.known[value]
        if value in self.reader.arguments:
            return self.reader.pin(value)
        (paths, has_no_data), params = self.arguments_in(value), set(leaves([value]))
        low, high = value.bounds
        if has_no_data and not params:
            learn(self.lessons.pinned, *paths)
        if not value.type.is_float and high - low < _FEW:
            raise Parted(
                self.part(value, [True, False] if value.type is BOOL else range(low, high + 1))
            )
        if has_no_data and params <= {x for loop in self.loops for x in loop.counters}:
            learn(self.lessons.unrolled, *(x.site for x in self.loops if params & x.counters))
        options = None if value.type.is_float else self._foresee(value)
        if options is None and not value.type.is_float and high - low < _MOST_OPTIONS:
            options = list(range(low, high + 1))
        if not options:
            self.decline("Python needs a number that differs between the examples")
        if len(options) > 1:
            raise Parted(self.part(value, options))
        self.emitter.guard(value.eq(options[0]))
        self.world.known[value] = options[0]
        return options[0]

    def _foresee(self, value: Value) -> list[Any] | None:
        Emitter(self.ledger, self.start.block, {}).jump(self.first)
        reader, unsettled = self.reader, [head for loop in self.loops for head in loop.heads]
        for given in {}, {x: reader.values[n] for x, n in reader.arguments.items()}:
            foresight = Foresight(self.graph, unsettled, given, self.budget.spend)
            if (options := foresight.options(value, self.emitter.block, _MOST_OPTIONS)) is not None:
                learn(
                    self.lessons.pinned,
                    *(reader.paths[reader.arguments[x]] for x in foresight.used),
                )
                return options
        return None

    def value_of(self, number: Number) -> Any:
        return self.settle(number.data)

    # Numbers and tensors.

    def number(self, value: Value) -> Any:
        return value.detail if value.is_constant else Number(KINDS[value.type], value, self)

    def lift(self, number: Any) -> Value:
        return number.data if type(number) is Number else constant(number, _TYPES[type(number)])  # type: ignore[no-any-return]

    def tensor(self, array: Array) -> Staged:
        tensor = Staged.shaped(array.shape, array.strides, array.dtype)
        tensor._array, tensor._block = array, self.emitter.block
        array.storage.is_open = False
        return tensor

    def array(self, tensor: Tensor, world: World | None = None) -> Array:
        if (found := (world or self.world).rebound.get(id(tensor))) is not None:
            return found[1]
        if type(tensor) is Staged:
            return tensor._array
        if id(tensor) not in self.inputs:
            self._add_input(tensor)
        return self.inputs[id(tensor)][1]

    def _add_input(self, tensor: Tensor) -> None:
        if id(tensor) not in self.reader.numbers:
            raise Unsupported("a tensor comes from where a change of it would go unseen")
        if (
            not tensor.is_cpu
            or tensor.is_nested
            or tensor.layout != torch.strided
            or tensor.is_neg()
        ):
            raise Unsupported("a tensor is not a dense one on the CPU")
        is_mapped = id(tensor) in self.mapped
        like = self.mapped[id(tensor)][1] if is_mapped else tensor
        shape, strides = tuple(like.shape), dense_strides(like.shape, like.stride())
        self.has_other_layout |= not is_laid_out(shape, like.stride(), strides)
        buffer = buffer_for(Space.MAPPED if is_mapped else Space.SHARED, like.dtype, like.numel())
        array = self.start.over(buffer, shape, like.dtype, strides)
        if (path := self.reader.paths[self.reader.numbers[id(tensor)]]) in self.lessons.written:
            self.start.copy(own := self.start.new(shape, like.dtype, strides), array)
            array, own.storage.is_open = own, False
        else:
            array.storage.is_outside = True
        array.storage.born, array.storage.input = (
            -1,
            path if is_mapped and not tensor.requires_grad else None,
        )
        array.storage.is_tracked = array.storage.is_watched = tensor.requires_grad
        self.inputs[id(tensor)] = tensor, array, buffer

    def frames(self, top: Iterator[Any]) -> list[Any]:
        """These values, and those that the open calls below may still read."""
        found = [*top, self.unfinished]
        for caller in self.stack[:-1]:
            registers = caller.group.registers
            found += [registers[n] for n in caller.program.live_after(caller.group.position)]
        return found


def is_laid_out(shape: Sequence[int], strides: Sequence[int], wanted: Sequence[int]) -> bool:
    return all(size < 2 or a == b for size, a, b in zip(shape, strides, wanted))


def _must_raise(program: Program, position: int) -> bool:
    """Whether every way on from here comes to a `raise`, as in the making of its message."""
    seen, stack = set(), [position]
    while stack:
        if (position := stack.pop()) not in seen:
            seen.add(position)
            each = program.instructions[position]
            if each.operation == "end" or any(x.position <= position for x in each.targets):
                return False
            if each.operation != "throw":
                stack += [label.position for label in each.targets]
                stack += [position + 1] * (each.operation not in ("jump", "branch"))
    return True
