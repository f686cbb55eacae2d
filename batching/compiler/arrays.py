"""One example's tensors in the kernel: a small one in values, a large one in a buffer."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching.compiler.ir.graph import Block, Buffer, Builder, Cut, Space, Unsupported
from batching.compiler.ir.values import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT,
    TRUE,
    Type,
    Value,
    constant,
    derive,
    lift,
    make,
    select,
)

# Up to so many elements stay in values, and have their loops unrolled.
SMALL = 16
_FEW = 4

_INTS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
TYPES = {torch.bool: BOOL, torch.float32: FLOAT, torch.float64: DOUBLE, **dict.fromkeys(_INTS, INT)}

Position = Value | int
Index = tuple[Position, ...]


def type_for(dtype: torch.dtype) -> Type:
    if dtype not in TYPES:
        raise Unsupported(f"a kernel has no tensors of {dtype}")
    return TYPES[dtype]


def buffer_for(space: Space, dtype: torch.dtype, size: int) -> Buffer:
    return Buffer(space, type_for(dtype), size, 8 * dtype.itemsize, dtype.is_signed)


def wrap(value: Value, dtype: torch.dtype) -> Value:
    """A value of any type as an element of that dtype. An int that is too large wraps around."""
    value = value.to(type := type_for(dtype))
    if type is INT and dtype.itemsize < 8:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        if value.bounds[0] < low or value.bounds[1] > high:
            return ((value - low) & (high - low)) + low
    return value


def dense_strides(shape: Sequence[int], like: Sequence[int] | None = None) -> tuple[int, ...]:
    """Those without gaps, with the dims in the order that they have in memory."""
    strides, size = [1] * len(shape), 1
    dims = reversed(range(len(shape)))
    for dim in dims if like is None or 0 in like else sorted(dims, key=like.__getitem__):
        strides[dim], size = size, size * max(shape[dim], 1)
    return tuple(strides)


class Again(BaseException):
    """Staging has learned something, and has to start over."""


class Ledger:
    """What all the paths of one staging share."""

    def __init__(self, written: set[Hashable]) -> None:
        self.clock = itertools.count()
        # The kinds of large constants that the function is known to write into.
        self.written = written
        self.constants: dict[Buffer, Tensor] = {}
        self.storages: list[Storage] = []
        # About how many operations have been staged.
        self.size = 0
        # Whether the function makes a tensor require a gradient.
        self.has_cuts = False
        # The storages that a write has brought a gradient, and when.
        self.tracked: list[tuple[int, Storage]] = []
        # A tensor that no example uses gets no gradient, which an optimiser tells from zeros. For
        # each that is first read after a branch, an example notes in `uses` that it has read it.
        self.has_forked = False
        self.optional: dict[Storage, int] = {}
        self.uses = Buffer(Space.SCRATCH, BOOL, 0)
        self.noted: set[tuple[Storage, Block]] = set()

    def track(self, storage: "Storage") -> None:
        if not storage.is_tracked:
            storage.is_tracked = True
            self.tracked.append((next(self.clock), storage))


class Storage:
    """It has `values` as they were at first, or else a `buffer`."""

    values: list[Value] | None = None
    buffer: Buffer | None = None
    # All its elements, if it is a large constant.
    data: Tensor | None = None
    # Whether it belongs to the caller.
    is_outside = False
    # Whether it does, needs a gradient, and is not yet known to be read by every example.
    is_watched = False
    # For an argument that the function may write into, its path.
    input: Hashable = None
    # Whether it is still being filled, so that no other path can know it.
    is_open = True
    # Whether a gradient may flow into it, and whether one can be taken with respect to it.
    is_tracked = is_leaf = False
    cut: Cut | None = None
    # From when on it shares memory in the loop with another that it does not share here.
    split_at = math.inf
    written_at = -1

    def __init__(self, ledger: Ledger, dtype: torch.dtype, size: int) -> None:
        self.dtype, self.type, self.size = dtype, type_for(dtype), size
        self.born = next(ledger.clock)
        # Those of which it is a copy, which stands in for them, and what has caused such copies.
        self.sources: list[Storage] = []
        self.causes: set[Hashable] = set()
        # Those to which autograd would pass its gradient, even one that can only be zero.
        self.parents: set[Storage] = set()
        ledger.storages.append(self)


class Array(NamedTuple):
    storage: Storage
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: Position = 0
    is_detached: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return self.storage.dtype

    @property
    def type(self) -> Type:
        return self.storage.type

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_tracked(self) -> bool:
        return self.storage.is_tracked and not self.is_detached

    def position(self, index: Index) -> Position:
        """The index may have more dims, and any entry for a dim of size 1, as in broadcasting."""
        fixed, moving = (self.offset, None) if type(self.offset) is int else (0, self.offset)
        for n, size, stride in zip(reversed(index), reversed(self.shape), reversed(self.strides)):
            if size != 1 and type(n) is int:
                fixed += n * stride
            elif size != 1:
                moving = n * stride if moving is None else moving + n * stride
        return fixed if moving is None else moving + fixed

    def with_dims(self, dims: Sequence[int]) -> "Array":
        shape, strides = (tuple([x[n] for n in dims]) for x in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)


def _residue(value: Value) -> tuple[int, int]:
    """A step and a start, such that the value is the start plus a multiple of the step."""
    if value.is_constant:
        return 0, value.detail
    if value.op not in ("add", "mul") or value.bounds == INT.limits:
        return 1, 0
    (a, m), (b, n) = map(_residue, value.args)
    return (math.gcd(a, b), m + n) if value.op == "add" else (math.gcd(a * b, a * n, b * m), m * n)


def _options(position: Value, size: int) -> list[int]:
    (low, high), (step, start) = position.bounds, _residue(position)
    found = range(max(low, 0), min(high + 1, size))
    return [n for n in found if ((n - start) % step if step else n - start) == 0] or [0]


def _is_at(position: Value, n: int) -> Value:
    """Neighbouring elements share these comparisons."""
    if position.op == "add" and position.args[1].is_constant:
        return position.args[0].eq(n - position.args[1].detail)
    return position.eq(n)


class Emitter(Builder):
    """The end of one path, and what the small storages hold there that have been written."""

    def __init__(self, ledger: Ledger, block: Block, contents: dict[Storage, list[Value]]) -> None:
        super().__init__(block)
        self.ledger = ledger
        self.contents = contents
        # Inside a loop over elements, the block before it, and what that has put in memory.
        self.before: tuple[Block, dict[Storage, Buffer]] | None = None

    def new(
        self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
    ) -> Array:
        storage = Storage(self.ledger, dtype, math.prod(shape))
        if storage.size <= SMALL:
            storage.values = [constant(0, storage.type)] * storage.size
        else:
            storage.buffer = buffer_for(Space.SCRATCH, dtype, storage.size)
        return Array(storage, tuple(shape), dense_strides(shape, strides))

    def over(
        self, buffer: Buffer, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int]
    ) -> Array:
        """The array that a buffer holds now."""
        storage = Storage(self.ledger, dtype, buffer.size)
        if buffer.size <= SMALL:
            storage.values = [self.load(buffer, n) for n in range(buffer.size)]
        else:
            storage.buffer = buffer
        storage.is_open = False
        return Array(storage, tuple(shape), tuple(strides))

    def table(self, data: Tensor) -> Buffer:
        self.ledger.constants[buffer := buffer_for(Space.SHARED, data.dtype, data.numel())] = data
        return buffer

    def constant(self, tensor: Tensor) -> Array:
        array = self.new(tensor.shape, tensor.dtype, tensor.stride())
        storage, data = array.storage, torch.empty(array.size, dtype=tensor.dtype)
        data.as_strided(array.shape, array.strides).copy_(tensor.detach())
        if storage.values is not None:
            storage.values = [constant(x, storage.type) for x in data.tolist()]
        elif (storage.size, storage.dtype) not in self.ledger.written:
            storage.buffer, storage.data = self.table(data), data
        else:
            self.copy(array, self.over(self.table(data), array.shape, array.dtype, array.strides))
        storage.is_open = False
        return array

    def known(self, array: Array) -> Tensor | None:
        """Its data, if that is the same for every example and every call."""
        data = array.storage.data
        if type(array.offset) is not int or array.storage.is_tracked:
            return None
        values = self.values(array.storage)
        if array.storage.values is not None and all(x.is_constant for x in values):
            data = torch.tensor([x.detail for x in values], dtype=array.dtype)
        return None if data is None else data.as_strided(array.shape, array.strides, array.offset)

    def values(self, storage: Storage) -> list[Value]:
        return self.contents.get(storage) or storage.values or []

    def read(self, array: Array, index: Index = ()) -> Value:
        if array.storage.is_watched and not array.is_detached:
            self.note_use(array.storage)
        value = self.read_at(array.storage, array.position(index))
        return derive(value) if array.is_detached and array.storage.is_tracked else value

    def note_use(self, storage: Storage) -> None:
        ledger, block = self.ledger, self.before[0] if self.before else self.block
        storage.is_watched = ledger.has_forked
        if ledger.has_forked and (storage, block) not in ledger.noted:
            ledger.noted.add((storage, block))
            place = ledger.optional.setdefault(storage, len(ledger.optional))
            ledger.uses.size = len(ledger.optional)
            Builder(block).store(ledger.uses, place, TRUE)

    def read_at(self, storage: Storage, position: Position) -> Value:
        if isinstance(position, Value) and position.is_constant:
            position = position.detail
        if storage.data is not None and isinstance(position, int):
            return constant(storage.data[position].item(), storage.type)
        if storage.buffer is not None:
            return self.load(storage.buffer, position)
        values = self.values(storage)
        if isinstance(position, int):
            return values[position]
        *others, last = _options(position, storage.size)
        if len(others) >= _FEW and self.before is not None:
            return self.load(self._spilled(storage, *self.before), position)
        result = values[last]
        for n in others:
            result = select(_is_at(position, n), values[n], result)
        return result

    def _spilled(self, storage: Storage, block: Block, buffers: dict[Storage, Buffer]) -> Buffer:
        if storage not in buffers:
            buffers[storage] = Buffer(Space.SCRATCH, storage.type, storage.size)
            for n, value in enumerate(self.values(storage)):
                Builder(block).store(buffers[storage], n, value)
        return buffers[storage]

    def write(self, array: Array, index: Index, value: Value) -> None:
        self.write_at(array.storage, array.position(index), value)

    def write_at(self, storage: Storage, position: Position, value: Value) -> None:
        self.ledger.size += 1
        if storage.buffer is not None:
            return self.store(storage.buffer, position, value)
        if self.before is not None:
            raise Unsupported("a long loop writes into a small tensor")
        values = self.values(storage)
        if not storage.is_open:  # other paths hold the old list
            values = self.contents[storage] = values.copy()
        if isinstance(position, int):
            values[position] = value
            return
        for n in _options(position, storage.size):
            values[n] = select(_is_at(position, n), value, values[n])

    def copy(self, target: Array, source: Array) -> None:
        target.storage.parents.update([source.storage] * source.is_tracked)
        self.fill(target, lambda index: self.read(source, index))

    def fill(self, array: Array, element: Callable[[Index], Value]) -> None:
        self.each(
            array.shape,
            lambda index: self.write(array, index, self.convert(element(index), array.dtype)),
        )

    def each(self, shape: Sequence[int], visit: Callable[[Index], Any], most: int = SMALL) -> None:
        def step(index: Index, _: Sequence[Value]) -> Sequence[Value]:
            visit(index)
            return ()

        self.fold(shape, (), step, most)

    def fold(
        self,
        shape: Sequence[int],
        carried: Sequence[Value],
        step: Callable[[Index, Sequence[Value]], Sequence[Value]],
        most: int = SMALL,
    ) -> Sequence[Value]:
        """`carried = step(index, carried)` for each index. Up to `most` steps are unrolled."""
        if math.prod(shape) <= (most if self.before is None else min(most, _FEW)):
            for index in itertools.product(*map(range, shape)):
                self.ledger.size += 1
                carried = step(index, carried)
            return carried

        def inner(n: Position, carried: Sequence[Value]) -> Sequence[Value]:
            return self.fold(shape[1:], carried, lambda rest, held: step((n, *rest), held), most)

        if shape[0] == 1:
            return inner(0, carried)
        outer, self.before = self.before, self.before or (self.block, {})
        self.ledger.size += SMALL
        try:
            return self.repeat(shape[0], carried, inner)
        finally:
            self.before = outer

    def convert(self, value: Value, dtype: torch.dtype) -> Value:
        """An example leaves where the result would depend on the processor."""
        if value.type.is_float and type_for(dtype) is INT:
            self.guard(abs(value) < 2.0 ** (63 if dtype.itemsize == 8 else 31))
        return wrap(value, dtype)

    def checked(self, index: Value, size: int, may_be_negative: bool = True) -> Position:
        """An index that is in range, since an example leaves with any other."""
        if may_be_negative:
            index = select(index < 0, index + size, index)
        self.guard((index >= 0) & (index < size))
        if index.bounds[0] < 0 or index.bounds[1] >= size:
            index = make("min", make("max", index, constant(0, INT)), lift(max(size - 1, 0), INT))
        return index.detail if index.is_constant else index
