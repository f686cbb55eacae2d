"""Calling a part of a mapped function again, after its run, with the same operators and draws."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn, TypeVar

from torch import Tensor

from batching.core import levels
from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.draws import Draw, Draws
from batching.core.internals import autograd, dispatcher, modes, native
from batching.core.levels import Level, Run, Signal, state
from batching.core.needs import Need
from batching.core.values.selections import versions
from batching.rejoin.groups.cuts import restricted
from batching.watch.watcher import Watcher

T = TypeVar("T")


def can_replay(stack: Sequence[Level]) -> bool:
    """Whether these levels, which are all that are open, can be opened again as they are now."""
    vectorised = [level for level in stack if level.vectorised]
    in_branch = any(level.rows is not None for level in vectorised)
    return (
        [level.number for level in vectorised] == list(range(1, native.depth() + 1))
        and not any(level.run.suspended for level in vectorised)
        and not (in_branch and Need.ACTIVATIONS_IN_BRANCHES in vectorised[-1].run.needs)
        and not autograd.in_forward_mode()
    )


def _copied(tape: list[Draw]) -> list[Draw]:
    """A run adds to its tape, and to those of single examples within it."""
    return [
        draw._replace(value=list(map(_copied, draw.value))) if type(draw.value) is list else draw
        for draw in tape
    ]


class _Moment:
    """A level as it was when the part began."""

    def __init__(self, level: Level) -> None:
        level.run.keeps_examples = True
        self.original = level
        self.level = copy.copy(level)
        self.made_counts = dict(level.run.made_counts or {})
        # What an earlier run has drawn. The rest comes from the generators, which PyTorch restores.
        draws, self.level.draws = level.draws, None
        self.tape = (
            None if draws is None or draws.tape is None else _copied(draws.tape[draws.position :])
        )

    def reopened(self, call: Callable[[], T]) -> T:
        level, old = copy.copy(self.level), self.original.run
        level.parent, level.run = state.top, Run()
        if self.tape is not None:
            level.draws = Draws(_copied(self.tape))
        if not level.vectorised:
            with dispatcher.mode_included():
                return levels.within(level, call)
        run = level.run
        run.scheduled, run.needs, run.warned = True, old.needs, old.warned
        run.made_counts, run.reenter = dict(self.made_counts), old.reenter
        if old.reenter is not None:
            call = partial(self._reentered, level, call)
        try:
            result: T = levels.opened(level, Watcher(level).call, call, ())
        except Signal as signal:
            raise RuntimeError(
                f"{level.options.name}: when a checkpoint ran again for the backward pass, "
                f"{signal.cause} at {signal.place}. The first time it did not. Make the "
                f"checkpointed function do the same on every call."
            ) from None
        finally:
            if run.copies is not None:
                run.copies.close()
        return result

    def _reentered(self, level: Level, call: Callable[[], T]) -> T:
        """A gradient function still works with the level of the first time."""
        original = self.original

        def with_stand_ins() -> T:
            level.run.stand_in = original.run.stand_in
            return call()

        before = original.size, original.rows, original.full_size
        try:
            original.size, original.rows, original.full_size = (
                level.size,
                level.rows,
                level.full_size,
            )
            assert original.run.reenter is not None
            result: T = original.run.reenter(with_stand_ins)
            return result
        finally:
            original.size, original.rows, original.full_size = before


class Replay:
    """A part of a run in these levels, outermost first."""

    has_run = False

    def __init__(self, stack: Sequence[Level]) -> None:
        self.moments = [_Moment(level) for level in stack]
        self.innermost = next((x for x in reversed(stack) if x.vectorised), stack[-1])
        self.branches = [each.level for each in self.moments if each.level.rows is not None]
        # By the id of a tensor from before a branch: itself, its rows, and their version.
        self.cuts: dict[int, tuple[Tensor, Tensor, list[int]]] = {}
        self.subset = state.subset if self.branches else None

    def narrowed(self, tensor: Tensor) -> Tensor:
        """A tensor from before a branch, cut down once, so that no operator in the part does it."""
        if id(tensor) in self.cuts:
            return self.cuts[id(tensor)][1]
        sizes = ((native.mapped_size(tensor, x.number), x.size) for x in self.branches)
        if self.subset is None or all((own or 0) <= size for own, size in sizes):
            return tensor
        with autograd.recording_without_hooks():
            cut = restricted(tensor, self.subset)
        self.cuts[id(tensor)] = tensor, cut, versions([cut])
        return cut

    def first(self, call: Callable[[], T]) -> T:
        self.has_run, before = True, state.subset
        try:
            state.subset = _NoInnerBranch(self.innermost) if self.branches else before
            result = self._in_branch(call)
        finally:
            state.subset, self.subset = before, None
        if any(versions([cut]) != before for _, cut, before in self.cuts.values()):
            cause = "a checkpoint in a branch changes a tensor from before the branch in place"
            levels.refuse(cause, "Clone it first.", level=self.innermost)
        return result

    def again(self, call: Callable[[], T]) -> T:
        call = partial(self._in_branch, call)
        for moment in reversed(self.moments):
            call = partial(moment.reopened, call)
        with ExitStack() as stack:
            # The backward pass may itself run inside a map, which has no part in this.
            stack.enter_context(autograd.outside_transforms())
            stack.callback(setattr, state, "subset", state.subset)
            state.subset, level = None, state.top
            while level is not None:
                stack.callback(setattr, level.run, "drawing", level.run.drawing)
                level.run.drawing, level = True, level.parent
            return call()

    def _in_branch(self, call: Callable[[], T]) -> T:
        return modes.call_under(_Narrowed(self), call) if self.branches else call()


class _NoInnerBranch:
    """Takes the place of the open branch. One inside it would cut tensors in a way of its own."""

    def __init__(self, level: Level) -> None:
        self.owner = level

    def __getattr__(self, name: str) -> NoReturn:
        cause = "a checkpoint in a branch has a branch inside"
        cure = "Move the checkpoint out of the branch, or it keeps its activations."
        levels.retry(cause, cure, Need.ACTIVATIONS_IN_BRANCHES, level=self.owner)


class _Narrowed(modes.Mode):
    def __init__(self, replay: Replay) -> None:
        self.replay = replay

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        args, kwargs = modes.substitute(self.replay.narrowed, (args, kwargs))
        return func(*args, **kwargs)
