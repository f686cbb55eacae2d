"""The machine that runs Python on groups of rows, with real tensors."""

import functools
import operator
import types
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core.annotations import AnyFunction, Args, Kwargs, TorchFunction
from batching.core.internals import native
from batching.core.levels import Level
from batching.core.needs import Need
from batching.core.outside.unread import Unread
from batching.python.heap import is_namespace
from batching.python.machine import Fork, Group, JoinLeaves
from batching.python.syntax.program import At, Program
from batching.python.values import Number, kind_of
from batching.rejoin import direct
from batching.rejoin.context import Context, World
from batching.rejoin.groups.history import POLE
from batching.rejoin.groups.narrowing import Narrowing
from batching.rejoin.groups.union import Union
from batching.rejoin.hints import Hints
from batching.rejoin.joins import Joins
from batching.rejoin.natives import Natives
from batching.rejoin.numbers import arithmetic, operands, readings, storage
from batching.rules.arguments import tensors_of
from batching.schedule.items import REACHED
from batching.watch import writes
from batching.watch.differentiation.grad_level import outside_inference

_FLAG = vars(Tensor.__base__)["requires_grad"]
# Whether each of these sets the flag, or reads it.
_ABOUT_FLAG: dict[object, bool] = {
    **{getattr(Tensor, name).__get__: False for name in ("requires_grad", "grad_fn", "is_leaf")},
    **dict.fromkeys((Tensor.requires_grad_, _FLAG.__set__), True),
}
# These ask autograd about a tensor itself, and not about its value.
_ABOUT_NODE = {Tensor.retain_grad, Tensor.register_hook, Tensor.grad.__set__}  # type: ignore[union-attr]
_ABOUT_NODE |= {getattr(Tensor, name).__get__ for name in ("grad", "grad_fn", "is_leaf")}
_MINDED = {*_ABOUT_FLAG, *_ABOUT_NODE, Tensor.backward, torch.autograd.backward}
_RUN_BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_DESCRIPTIONS = {"shape", "dtype", "device", "ndim", "layout", "is_sparse", "is_cuda"}
_DESCRIBERS = {len, Tensor.size, Tensor.dim, Tensor.numel, torch.is_complex, Tensor.is_complex}
_DESCRIBERS |= {torch.is_floating_point, Tensor.is_floating_point}
_SUBSCRIPTS = {Tensor.__getitem__, Tensor.__setitem__}
_REWRITTEN = (
    "the function takes a gradient after a branch has written into a tensor that has one",
    "Write `a = a + b` in place of `a += b`.",
)
# Python counts a mask of up to this length sooner than PyTorch does.
_SHORT_MASK = 64
# Groups that wait are joined early once their tensors have so many times the rows of the run.
_MOST_COPIES = 8
_MISSES, _MISSES_AFTER_A_JOIN = 2, 4


class Interpreter(Context):
    def __init__(self, level: Level, hints: Hints) -> None:
        super().__init__(level, hints)
        self.joins = Joins(self)
        self.natives = Natives(self, self.joins.equals)
        self.grads.may_wait = True
        # By position, how often groups have been there together since any last joined there.
        self.misses: dict[tuple[Program, int], int] = {}

    # Code that has no model.

    def runs_natively(self, function: types.FunctionType, args: Args, kwargs: Kwargs) -> bool:
        return self.natives.is_wanted(function, args, kwargs)

    def call_unknown(self, at: At, function: Any, args: Args, kwargs: Kwargs, why: str) -> Any:
        return self.natives.unknown(at, function, args, kwargs, why)

    def call_checked(self, at: At, function: Any, args: Args, kwargs: Kwargs) -> Any:
        return self.natives.checked(at, function, args, kwargs)

    def call_back(self, function: AnyFunction, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_over or self.rows is not self.world.rows:  # as in a backward pass, or in `cond`
            return function(*args, **kwargs)
        self.natives.stored = None
        self.note_settings()
        result = super().call_back(function, *args, **kwargs)
        if type(result) is Tensor:
            return result
        try:
            return self.natives.settle(result, "it returns to code that is not interpreted")
        finally:
            self.passing = self.level.run.signal

    def outside(self) -> tuple[Container[int], list[object]]:
        return self.natives.outside()

    def store(self, part: object, key: object, value: object) -> None:
        if is_namespace(part):
            self.natives.check_store(part, value)
        hiding = self.level.run.transaction.hiding if type(value) is Unread else None
        if hiding is None or not hiding.absorb(part, key, value):
            self.heap.put(part, key, value)

    def before_attribute(self, owner: object, part: object, given: Args) -> None:
        known = self.natives.known
        if part is owner or (id(owner) in known and id(part) not in known):
            self.natives.check_store(part, given[0] if given else None)

    def compare(self, one: object, other: object) -> None:
        if one is other and type(one) is Tensor and one in self.joins.equals:
            self.keep_apart({self.joins.equals[one]})
        members = self.level.run.members
        if members and (members.stands_for(one, other) or members.stands_for(other, one)):
            self.decline(*REACHED)

    # Tensors.

    def call_torch(self, at: At, function: Any, args: Args, kwargs: Kwargs) -> Any:
        result: Any = None
        if function in direct.OPERATORS or function in direct.PURE:
            result = direct.call(self, at, function, args, kwargs)
        elif function is operator.getitem:
            result = direct.view(self, at, *args)
        elif (function in _DESCRIBERS and len(args) == 1 and not kwargs) or (
            function is getattr and args[1] in _DESCRIPTIONS
        ):
            with native.without_modes():
                return at(function, *args)
        elif function is Tensor.tolist and (result := readings.read_list(self, *args)) is not None:
            return result if type(result) is Number else _added(self, result)
        if result is not None:
            return result
        if self.has_numbers and (
            storage.holds_number(args) or (kwargs and storage.holds_number(kwargs))
        ):
            function, args, kwargs = operands.lowered(self, function, args, kwargs)
        drawn = self.level.draws
        before = self.writes, drawn and drawn.count
        try:
            result = at(function, *args, **kwargs)
        except BaseException:
            if before != (self.writes, drawn and drawn.count):
                self.passing = self.level.run.signal
            raise
        return self.heap.add(result) if type(result) is list else result

    def handle(self, func: TorchFunction, args: Args, kwargs: dict[str, Any]) -> Any:
        if native.depth() > self.number and torch.is_inference_mode_enabled():
            return outside_inference(self.handle, func, args, kwargs)
        with native.without_modes():
            self.count_call(args)
        # A subscript that comes this way has a tensor in its key, and takes a rule in Python.
        self.tally.detours += 4 if func in _SUBSCRIPTS else 1
        if func in _MINDED:
            self._mind_autograd(func, args, kwargs)
        if func not in _RUN_BACKWARD:
            return Narrowing.handle(self, func, args, kwargs)
        self.grads.check_frozen()
        self.note_settings()  # the backward of a Function may call back
        try:
            return Narrowing.handle(self, func, args, kwargs)
        finally:
            self.note_settings()

    def _mind_autograd(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> None:
        joins = self.joins
        if func in _ABOUT_NODE or func not in _ABOUT_FLAG:
            asked = args[:1] if func in _ABOUT_NODE else tensors_of([kwargs.get("inputs")])
            asked = [x for x in asked if x in joins.parts]
            if func in _ABOUT_FLAG:  # whether it is a leaf, which the copy is not
                with native.without_modes():
                    asked = [x for x in asked if any(map(_is_leaf, joins.originals(x)))]
            if places := {joins.parts[x].place for x in asked}:
                self.keep_apart(places, only_under_grad=True)
        if func not in _ABOUT_FLAG:
            if self.history.rewritten and func not in _ABOUT_NODE:
                self.grads.doubt = lambda: self.decline(*_REWRITTEN)
            elif joins.places and func not in _ABOUT_NODE:
                self.grads.doubt = lambda: self.keep_apart(set(joins.places), only_under_grad=True)
            return
        # One flag serves all the rows of a tensor, which is wrong only once it is read.
        if _ABOUT_FLAG[func]:
            self._mind_flag(
                args[0], args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
            )
        elif self.history.has_new_history:
            self.decline(*_REWRITTEN)
        elif joins.has_mixed_grad:
            cause = "the function asks if a tensor requires grad, and only some examples' does"
            if self.hints.minds_grad:
                self.decline(cause, "Ask before the branch.")
            self.hints.minds_grad = True
            self.retry(cause)

    def _mind_flag(self, tensor: Tensor, is_wanted: bool) -> None:
        """Call before `requires_grad` is set."""
        self.joins.has_mixed_grad |= self.home(tensor, self.rows) not in (None, self.rows)
        with native.without_modes():
            if native.needs_grad(tensor) == is_wanted:
                return
            transaction = self.level.run.transaction
            is_outside = self.heap.is_apart and transaction and transaction.is_shared(tensor)
        if is_outside:
            self.decline("a branch freezes or unfreezes a tensor that all share", "Detach it.")
        if id(tensor) in self.joins.copies:
            self.identify(tensor)

    def differentiate(self, args: Args, kwargs: dict[str, Any]) -> Any:
        # A transform of `torch.func` asks only about its own arguments, and takes None for zeros.
        is_own = native.depth() == self.number + 1 and Need.GRAD_LEVEL in self.level.run.needs
        if is_own and (rewritten := self.history.rewritten):
            with native.without_modes():
                is_asked = not rewritten.isdisjoint(map(native.storage_id, tensors_of([args[1]])))
            if is_asked:
                self.decline(*_REWRITTEN)
        grads = self._gradients(args, kwargs)
        # A row of zeros may be one for which the loop has no gradient at all.
        if is_own and kwargs.get("allow_unused") and not kwargs.get("materialize_grads"):
            for grad in grads if self.joins.places or self.history.rewritten else ():
                if grad is not None and grad.numel() and not self._fills_all_rows(grad):
                    if self.history.rewritten:
                        self.decline(*_REWRITTEN)
                    self.keep_apart(set(self.joins.places), only_under_grad=True)
        return grads

    def _fills_all_rows(self, grad: Tensor) -> bool:
        return self.truth(self.at, self.handle(Tensor.any, (grad,), {}), may_part=False) is True

    def _gradients(self, args: Args, kwargs: dict[str, Any]) -> Any:
        joins, inputs = self.joins, args[1]
        if not (joins.places and all(isinstance(x, Tensor) for x in inputs)):
            return super().differentiate(args, kwargs)
        originals = list({id(x): x for each in inputs for x in joins.originals(each)}.values())
        options = {**kwargs, "allow_unused": True, "materialize_grads": False}
        found = super().differentiate((args[0], tuple(originals), *args[2:]), options)
        with native.without_modes():
            known = dict(zip(map(id, originals), found))
            grads = [joins.gradient(x, known) for x in inputs]
        if kwargs.get("materialize_grads"):
            blank = functools.partial(
                torch.zeros_like, requires_grad=bool(kwargs.get("create_graph"))
            )
            return tuple(blank(x) if grad is None else grad for x, grad in zip(inputs, grads))
        if not kwargs.get("allow_unused") and any(grad is None for grad in grads):
            self.decline("a gradient is taken with respect to a tensor that was not used")
        return tuple(grads)

    def check_history(self, outputs: Iterable[Tensor]) -> None:
        """A constant's rows have a history once it is joined, which higher derivatives follow."""
        super().check_history(outputs := list(outputs))
        if self.heap.is_torn:
            cause = "a branch changes an object that a log or the backward pass holds"
            self.decline(cause, "Log it last, or pass its value to the checkpoint or Function.")
        if self.joins.has_mixed_grad and not self.hints.minds_grad:
            with native.without_modes():
                self.hints.minds_grad = any(map(self.history.has_pole, outputs))
            if self.hints.minds_grad:
                self.retry(POLE[0])

    def before_write(self, target: Tensor) -> None:
        is_mapped = native.is_mapped_at(target, self.number)
        if is_mapped and native.needs_grad(target) and writes.is_argument(self.level, target):
            # No undoing takes it out of the history. Smaller groups get copies of their rows.
            with native.without_modes(), native.without_transforms():
                half = self.all.part(torch.arange(self.all.size // 2, self.all.size, device="cpu"))
            self.end_in_groups([half], "an argument is changed in place", "Clone it first.")
        super().before_write(target)

    def items_of(self, at: At, tensor: Tensor) -> Any:
        return at(Tensor.unbind, tensor) if tensor.ndim else at(iter, tensor)

    def identify(self, tensor: Tensor, other: Tensor | None = None) -> None:
        places = self.aliases.places_of(tensor) if self.aliases.families else None
        if places and (other is None or places is self.aliases.places_of(other)):
            self.keep_apart(places)

    # Numbers.

    def compute(self, at: At, function: AnyFunction, values: Args) -> Any:
        return arithmetic.compute(self, at, function, values)

    def as_number(self, at: At, tensor: Tensor, kind: type | None) -> Any:
        if (number := readings.read(self, tensor, kind is bool)) is None:
            return at(kind or Tensor.item, tensor)
        self.tally.leaves += 1
        return number if kind in (None, number.kind) else self.compute(at, kind, (number,))

    def value_of(self, number: Number) -> Any:
        return storage.value_of(self, number)

    def item_at(self, at: At, items: Any, index: Any) -> Any:
        if (
            type(index) is Number
            and index.kind is not float
            and len(kinds := set(map(kind_of, items))) == 1
            and None not in kinds
            and (found := readings.look_up(self, items, index)) is not None
        ):
            return found
        return at(operator.getitem, items, self.value_of(index) if type(index) is Number else index)

    def truth(self, at: At, value: Number | Tensor, may_part: bool = True) -> bool | Fork:
        with native.without_modes():
            mask, size = readings.truth(self, value), self.rows.size
            if mask is not None:
                with native.without_transforms():
                    count = sum(mask.tolist()) if size <= _SHORT_MASK else int(mask.count_nonzero())
                    if count in (0, size) or not may_part:
                        return count == size
                    # The function may yet write into the tensor that it has tested.
                    mask = mask if type(value) is Number else mask.clone()
        if mask is None:
            return bool(at(bool, value))
        return Fork(
            *self.part(self.rows.sides(mask, count), "the examples take both sides of a branch")
        )

    # Groups that meet.

    def meet(self, program: Program, groups: list[Group]) -> list[Group]:
        self.save()
        place, count = (program, groups[0].position), len(groups)
        # Where groups have never joined, they are compared less and less often.
        misses = self.misses[place] = self.misses.get(place, 0) + 1
        if misses > _MISSES and misses.bit_count() > 1 and place[1] < len(program.instructions) - 1:
            self.stack[-1].group = groups[0]
            return groups
        self.tally.groups += count
        with native.without_modes():
            groups = super().meet(program, groups)
        if len(groups) < count:
            self.misses[place] = -_MISSES_AFTER_A_JOIN
        return groups

    def wait(self, program: Program, group: Group, others: list[Group]) -> None:
        """A group keeps the tensors of all the rows that ran with it, until it is joined."""
        others.append(group)
        if len(others) % _MOST_COPIES == 0:
            worlds = [x.world for x in others if not x.world.is_compact]
            if (
                sum((x.rows.parent or x.rows).size for x in worlds)
                > _MOST_COPIES // 2 * self.all.size
            ):
                others[:] = self.meet(program, others.copy())
                for each in others:
                    each.world.is_compact = True

    def form_of_world(self, world: World) -> Hashable:
        if not world.random:
            return world.settings or self.settings
        with native.without_transforms():
            states = [(key, bytes(state.tolist())) for key, (_, state) in world.random.items()]
        return world.settings or self.settings, *states

    def form_of_tensor(self, tensor: Tensor, place: Hashable) -> Hashable:
        return self.joins.form_of(tensor, place)

    def may_copy(self, place: Hashable) -> bool:
        return place not in self.hints.apart

    def unite(self, worlds: Sequence[World]) -> tuple[World, JoinLeaves]:
        union = Union(self, [world.rows for world in worlds])
        return World(union.rows, worlds[0].version, worlds[0]), functools.partial(
            self.joins.leaf, union
        )


def _is_leaf(tensor: Tensor) -> bool:
    return next((x.is_leaf for x in native.layers(tensor) if x.requires_grad), True)


def _added(interpreter: Interpreter, items: list[Any]) -> list[Any]:
    for item in items:
        if type(item) is list:
            _added(interpreter, item)
    return interpreter.heap.add(items)
