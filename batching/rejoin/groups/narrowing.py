"""Running code on some of a level's examples, without running the function again.

The mapped tensors that such code makes are simply shorter. A mode cuts down the longer ones as they
reach an operator, by whatever road, and passes a write into one of them on to its rows.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from batching.core import levels
from batching.core.annotations import Args, TorchFunction
from batching.core.internals import autograd, dispatcher, modes, native
from batching.core.levels import Level, Split, state
from batching.rejoin.groups import moves
from batching.rejoin.groups.cuts import Cuts, stand_in
from batching.rejoin.groups.rows import Rows
from batching.rules import counters
from batching.rules.arguments import tensors_of
from batching.watch import effects, writes
from batching.watch.effects import Effect

_SHARED_WRITE = (
    "a branch changes in place a tensor that all the examples share",
    "Make that tensor inside the function.",
)
_RETAIN = "Pass retain_graph=True to the first."
_SET_GRAD = Tensor.grad.__set__  # type: ignore[union-attr]
_ABOUT_GRADS = {_SET_GRAD, Tensor.backward, torch.autograd.backward, *effects.SETS_FLAG}


class Narrowing(Cuts):
    """What each PyTorch call does where only some rows run."""

    def handle(self, func: TorchFunction, args: Args, kwargs: dict[str, Any]) -> Any:
        effect = effects.effect_of(func)
        if self.has_step:
            self.check_step(effect is Effect.NORMALISES)
        if (
            self.compacted
            and func in effects.MINDS_LAYOUT
            and (storage := native.storage_id(args[0])) in self.compacted
        ):
            self.keep_apart({self.compacted[storage][0]})
        if func in _ABOUT_GRADS and native.depth() <= self.number + 1 and not self._is_bystander():
            return self._fill_grads(func, args, kwargs)
        if kwargs or (effect is not Effect.PURE and effect is not Effect.COMPUTES):
            if effect is Effect.VIEWS and args and isinstance(args[0], Tensor):
                if self.rows is self.all or len(args) + len(kwargs) == 1:
                    return self.proceed(func, args, kwargs)
                rest, kwargs = modes.substitute(self.cut, (args[1:], kwargs))
                return self.proceed(func, (args[0], *rest), kwargs)
            if targets := effects.written(func, effect, args, kwargs):
                return self._write(func, effect, targets, args, kwargs)
        if effect is Effect.DIFFERENTIATES and not self._is_bystander():
            return self.differentiate(args, kwargs)
        if self.rows is self.all:
            return self.proceed(func, args, kwargs)
        if effect is Effect.PURE and not kwargs and not self._is_bystander():
            return self.proceed(func, modes.substitute(self.cut, args), kwargs)
        if effect is Effect.SUBSCRIPTS and (view := self._view(*args)) is not None:
            return view
        return self._compute(func, args, kwargs)

    def differentiate(self, args: Args, kwargs: dict[str, Any]) -> Any:
        """The gradients have the rows of the inputs, which are therefore left as they are."""
        self.check_history(tensors_of(args[:1]))
        outputs, rest, kwargs = modes.substitute(self.cut, (args[0], args[2:], kwargs))
        kwargs = self._retaining(outputs, kwargs)
        return self.proceed(torch.autograd.grad, (outputs, args[1], *rest), kwargs)

    def _fill_grads(self, func: TorchFunction, args: Args, kwargs: dict[str, Any]) -> Any:
        if func in effects.SETS_FLAG and self.rows is not self.all:
            wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
            with native.without_modes():
                self.grads.note_flag(stand_in(args[0]), bool(wanted))
        if func == _SET_GRAD or func in effects.SETS_FLAG:
            return self.proceed(func, args, kwargs)
        self.check_history(tensors_of(args[:1]))
        inputs = kwargs.get("inputs")
        args, kwargs = modes.substitute(self.cut, (args, {**kwargs, "inputs": None}))
        spent = self.history.spent.copy()
        try:
            return self.proceed(func, args, {**self._retaining(args[0], kwargs), "inputs": inputs})
        except Split:  # the groups come here again
            self.history.spent = spent
            raise

    def _retaining(self, outputs: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Other rows may yet need the graph, and so may a later pass, where it only moves rows."""
        if not self.has_parted:
            return kwargs
        retain = kwargs.get("retain_graph")
        is_last = not (kwargs.get("create_graph") if retain is None else retain)
        with native.without_modes():
            is_spent = self.history.spend(tensors_of([outputs]), self.rows, is_last)
        if is_spent:
            self.decline("a backward pass may go through a graph that another has freed", _RETAIN)
        return {**kwargs, "retain_graph": True}

    def check_history(self, outputs: Iterable[Tensor]) -> None:
        """Call before a backward pass from these tensors can begin."""
        if self.history.has_partial_writes:
            with native.without_modes():
                is_spoilt = self.history.is_spoilt(outputs)
            if is_spoilt:
                cause = "a branch changes in place a tensor that a gradient of other examples needs"
                self.decline(cause, "Clone it first.")

    def check_step(self, is_taken_back: bool = False) -> None:
        had_step, self.has_step = self.has_step, False
        if had_step and not is_taken_back:
            self.decline(*_SHARED_WRITE)

    def _is_bystander(self) -> bool:
        return self.is_over or native.depth() < self.number or dispatcher.inside_kernel()

    def _compute(self, func: TorchFunction, args: Args, kwargs: dict[str, Any]) -> Any:
        pairs = []

        def cut(tensor: Tensor) -> Tensor:
            if (short := self.cut(tensor)) is not tensor:
                pairs.append((tensor, short))
            return short

        short_args = modes.substitute(cut, args)
        short_kwargs = kwargs and modes.substitute(cut, kwargs)
        if not pairs or self._is_bystander():
            return self.proceed(func, args, kwargs)
        result = self.proceed(func, short_args, short_kwargs)
        # A call that was not known to give a view may still have given one.
        for output in tensors_of([result]):
            storage = native.storage_id(output)
            for tensor, short in pairs:
                if result is short:
                    return tensor
                if storage == native.storage_id(short):
                    self.cuts.pop(id(tensor), None)
                    with native.without_modes():
                        self.aliases.note((tensor, short), None)
        return result

    def _view(self, tensor: Tensor, key: object) -> Tensor | None:
        """`tensor[key]` with all the rows that the tensor has, if the loop would get a view."""
        if (picks := effects.picks_of(key)) is None:
            return None
        rows, home = self.rows, self.home(tensor, self.rows) if picks else None

        def fit(entry: object) -> Any:
            entry = modes.substitute(self.cut, entry)
            if home in (None, rows) or not isinstance(entry, Tensor) or not self.home(entry, rows):
                return entry
            assert home is not None
            return self._put(None, home, entry)

        key = tuple(map(fit, key)) if isinstance(key, tuple) else fit(key)
        view: Tensor = self.proceed(Tensor.__getitem__, (tensor, key), {})
        return view

    def _put(self, tensor: Tensor | None, home: Rows, short: Tensor) -> Tensor:
        """A copy of the tensor, or zeros, with other values in the rows that run now."""
        with native.without_modes():
            with native.without_transforms():
                index = self.rows.index_in(home)
            short = self.from_outside(short)
            if tensor is None:
                return moves.Join(self.number, home.size, [index])(short)
            self.prepare_move(tensor)
            self.note_moved(tensor)
            return moves.put(self.from_outside(tensor), self.number, home.size, [index], [short])

    def _overwrite(self, target: Tensor, home: Rows, short: Tensor) -> bool:
        """The short way, for a write of which the watcher need not hear."""
        run = self.level.run
        with native.without_modes():
            if run.copies is not None or self.outer or writes.is_argument(self.level, target):
                return False
            with native.without_transforms():
                index = self.rows.index_in(home)
            run.note_written([target])
            return moves.overwrite(stand_in(target), self.number, index, short)

    def _write(
        self,
        func: TorchFunction,
        effect: Effect,
        targets: list[Tensor],
        args: Args,
        kwargs: dict[str, Any],
    ) -> Any:
        if self._is_bystander():
            return self.proceed(func, args, kwargs)
        if effect is Effect.NORMALISES:
            # Shared statistics are moved once all the examples have run.
            targets = [x for x in targets if native.is_mapped(x) and not native.needs_grad(x)]
        for target in targets:
            self.before_write(target)
        try:
            if self.rows is self.all or self.level.run.suspended:
                return self.proceed(func, *modes.substitute(self.cut, (args, kwargs)))
            return self._write_rows(func, effect, targets, args, kwargs)
        finally:
            self.writes += bool(targets)

    def _write_rows(
        self,
        func: TorchFunction,
        effect: Effect,
        targets: list[Tensor],
        args: Args,
        kwargs: dict[str, Any],
    ) -> Any:
        """Make the call on copies of the targets' rows, and then put those back."""
        for target in targets:
            if native.mapped_size(target, self.number) is not None:
                continue
            if native.storage_id(target) in self.level.run.made:
                levels.refuse_write(target, self.level)
            if func is Tensor.add_ and counters.is_step(args, kwargs):
                self.has_step = True
                return self.proceed(func, args, kwargs)
            if "max_norm" in kwargs:  # a second time, it changes nothing
                return self._compute(func, args, kwargs)
            self.decline(*_SHARED_WRITE)
        if func is Tensor.__setitem__ and effects.picks_of(args[1]) == []:
            view = self._view(*args[:2])
            assert view is not None
            targets, args = [view], (view, ..., args[2])
        homes = [(target, self.home(target, self.rows)) for target in targets]
        wide = {id(x): (x, home) for x, home in homes if home and home is not self.rows}
        if wide and effect is Effect.ALTERS:
            cause = "a branch changes the shape or the hooks of a tensor from before it"
            self.decline(cause, "Use the call that is not in place, or move it out of the branch.")
        if len(wide) > 1 and _overlap([x for x, _ in wide.values()]):
            self.decline("a branch writes into two views of one tensor at once", "Clone one.")
        copies = {key: self._take(x, home, self.rows) for key, (x, home) in wide.items()}
        args, kwargs = modes.substitute(
            lambda x: copies[id(x)] if id(x) in copies else self.cut(x), (args, kwargs)
        )
        result = self.proceed(func, args, kwargs)
        for key, (target, home) in wide.items():
            self.history.note_write(target, copies[key])
            if autograd.in_forward_mode():
                with native.without_modes():
                    is_new = autograd.has_tangent(copies[key]) and not autograd.has_tangent(target)
                if is_new:
                    self.decline("a branch gives a tangent to a constant", "Write `a = a + b`.")
            if not self._overwrite(target, home, copies[key]):
                self.proceed(Tensor.copy_, (target, self._put(target, home, copies[key])), {})
        originals = {id(copies[key]): target for key, (target, _) in wide.items()}
        return modes.substitute(lambda x: originals.get(id(x), x), result)


def _overlap(tensors: list[Tensor]) -> bool:
    with native.without_modes():
        return len(set(map(native.storage_id, tensors))) < len(tensors)


def narrowing_of(level: Level) -> Narrowing | None:
    subset = state.subset
    while subset is not None and not (isinstance(subset, Narrowing) and subset.level is level):
        subset = subset.outer
    found: Narrowing | None = subset
    return found
