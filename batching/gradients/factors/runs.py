"""The gradients of all the parameters for the examples of one run: norms and weighted sums.

Small gradients are formed, those of equal shape by one product, and are then held in stacks. So a
deep model costs a few kernels for each shape, and not for each layer.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from batching.core.internals import symbols
from batching.gradients.factors import gram, norms, terms
from batching.gradients.factors.norms import Measure, Rounding, Unfinished
from batching.gradients.factors.sums import Form, ParameterGradient
from batching.gradients.factors.terms import Dense, Outer
from batching.kernels import precision

# In elements. Copying a tensor below this size takes no longer than starting a kernel.
_SMALL_ON_CPU = 1 << 14
_SMALL_ELSEWHERE = 1 << 20
# How many times that may wait to be stacked.
_WAITING = 16
# Below this, a weight times a factor can underflow in float32.
LEAST_WEIGHT = 2.0**-63
_DOUBLES = torch.float64, torch.complex128

# For each group, the numbers of its parameters. None is one group of them all.
Groups = Sequence[Sequence[int]] | None


class GroupNorms(NamedTuple):
    """`[groups, examples]`. At weight `w`, an example adds no more than `w * bounds` to a sum."""

    values: Tensor
    bounds: Tensor


class _Stack(NamedTuple):
    """The gradients `[parameters, examples, elements]` of parameters with equal shapes."""

    numbers: list[int]
    form: Form
    values: Tensor


class RunGradients:
    """Call `add` for each parameter, then `norms`, then `weighted`.

    Without `keep`, each gradient is measured and dropped, and the bounds are only the norms.
    """

    def __init__(self, size: int, device: torch.device | None, keep: bool = True) -> None:
        self.size, self.keep = size, keep
        self.device = torch.get_default_device() if device is None else device
        self._small = _SMALL_ON_CPU if self.device.type == "cpu" else _SMALL_ELSEWHERE
        self._waiting: dict[Hashable, dict[int, ParameterGradient]] = {}
        self._waiting_elements = self._elements = 0
        self._stacks: list[_Stack] = []
        self._others: dict[int, ParameterGradient] = {}
        self._measures: list[tuple[list[int], Measure]] = []
        self._unfinished: dict[Rounding, dict[int, gram.Squares]] = {}
        self._has_float64 = False
        self._measured: set[int] = set()
        self._delicate: set[int] = set()

    def add(self, number: int, gradient: ParameterGradient) -> None:
        term, shape = gradient.whole_term(), gradient.shape
        dense_size = self.size * shape.numel()
        self._elements += dense_size
        self._has_float64 = self._has_float64 or gradient.dtype in _DOUBLES
        is_small = dense_size <= self._small
        if type(term) is Dense:
            if is_small:
                return self._wait(
                    number, gradient, dense_size, symbols.key(term.values.shape), term.values.dtype
                )
        elif (
            is_small
            and type(term) is Outer
            and (held := symbols.guess(term.left.numel() + term.right.numel())) <= self._small
        ):
            kind = symbols.key(term.left.shape), term.left.dtype, term.right.dtype
            return self._wait(number, gradient, dense_size + held, *kind)
        elif is_small or (self.keep and gradient.is_smaller_dense()):
            with precision.full_float32():
                return self.add(number, gradient.formed())
        if self.keep:
            self._others[number] = gradient
        else:
            self._measure(number, gradient)

    def add_several(self, numbers: list[int], gradient: ParameterGradient) -> None:
        """Parameters of one form. The gradient has the examples of each in turn."""
        dense_size = self.size * gradient.shape.numel()
        if dense_size > self._small:
            for number, own in zip(numbers, gradient.split(len(numbers))):
                self.add(number, own)
            return
        self._elements += len(numbers) * dense_size
        self._has_float64 = self._has_float64 or gradient.dtype in _DOUBLES
        self._stack(numbers, gradient)

    def _wait(
        self, number: int, gradient: ParameterGradient, elements: int, *kind: Hashable
    ) -> None:
        key = gradient.shape, gradient.dtype, gradient.device, kind
        self._waiting.setdefault(key, {})[number] = gradient
        self._waiting_elements += elements
        if self._waiting_elements > _WAITING * self._small:
            self._stack_waiting()

    def gradients(self) -> dict[int, ParameterGradient]:
        self._stack_waiting()
        found = dict(self._others)
        for numbers, form, values in self._stacks:
            for number, own in zip(numbers, values.unbind()):
                found[number] = ParameterGradient(form, [(None, Dense(own))])
        return found

    def take(self, rows: Sequence[int]) -> "RunGradients":
        """A copy of some of the examples."""
        part = RunGradients(len(rows), self.device)
        index = torch.tensor(rows, dtype=torch.long, device="cpu")
        for number, gradient in self.gradients().items() if rows else ():
            part.add(number, gradient.take(index.to(gradient.device, non_blocking=True)))
        return part

    def norms(self, groups: Groups = None) -> GroupNorms:
        numbers, table = self._table()
        if groups is None or (len(groups) == 1 and set(numbers) <= set(groups[0])):
            found = self._combined(table)[None]
        else:
            rows, zeros = dict(zip(numbers, table.unbind())), table.new_zeros(table.shape[1])
            members = ([rows[n] for n in group if n in rows] or [zeros] for group in groups)
            found = torch.stack(
                [x[0] if len(x) == 1 else self._combined(torch.stack(x)) for x in members]
            )
        values, bounds = found[:, : self.size], found[:, -self.size :]
        if self.keep and not precision.can_repair(bounds):
            bounds = bounds + norms.unseen(self._elements)
        return GroupNorms(values, bounds)

    def weighted(
        self, weights: Tensor, groups: Groups = None, skip: Tensor | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        """Each parameter's sum with its group's row of `weights`. It uses the gradients up.

        The examples that the mask `skip` marks add nothing, whatever they or their weights hold.
        """
        self._stack_waiting()
        weights, skip = _prepared(weights, skip)
        rows, is_delicate = weights.unbind(), _has_tiny(weights)
        homes = {n: home for home, group in enumerate(groups or ()) for n in group}
        while self._stacks:
            numbers, form, values = self._stacks.pop()
            own = weights if len(rows) == 1 else torch.stack([rows[homes[n]] for n in numbers])
            dtype = torch.promote_types(form.dtype, weights.dtype) if is_delicate else form.dtype
            if skip is not None:
                values = values.masked_fill(skip.to(form.device)[:, None], 0)
            own = own.to(form.device, dtype)[:, None].expand(len(numbers), -1, -1)
            with precision.full_float32():
                totals = torch.bmm(own, values.to(dtype)).to(form.dtype)
            yield from zip(numbers, totals.view(len(numbers), *form.shape).unbind())
        while self._others:
            number, gradient = self._others.popitem()
            own, dtype = rows[homes.get(number, 0)], gradient.dtype
            if skip is not None:
                gradient = gradient.without(skip)
            if is_delicate or number in self._delicate:
                gradient = gradient.widened()
            with precision.full_float32():
                total = gradient.weighted(own).to(dtype)
            yield number, total

    def _stack_waiting(self) -> None:
        if not self._waiting:
            return
        waiting, self._waiting, self._waiting_elements = self._waiting, {}, 0
        for members in waiting.values():
            numbers, found = list(members), [x.parts[0][1] for x in members.values()]
            first = members[numbers[0]]
            term = terms.concatenated(found, 0) if len(found) > 1 else found[0]
            self._stack(numbers, ParameterGradient(first, [(None, term)]))

    def _stack(self, numbers: list[int], gradient: ParameterGradient) -> None:
        if isinstance(term := gradient.whole_term(), Dense):
            values = term.values
        else:
            with precision.full_float32():
                values = gradient.dense()
        values = values.reshape(len(numbers), self.size, gradient.shape.numel())
        stack = _Stack(numbers, Form(gradient.shape, gradient.dtype, gradient.device), values)
        if self.keep:
            self._stacks.append(stack)
        else:
            self._measure_stack(stack)

    def _measure_stack(self, stack: _Stack) -> None:
        self._measured.add(stack.numbers[0])
        found = norms.row_norms(stack.values.flatten(0, 1))
        self._measures.append((stack.numbers, Measure(found, found)))

    def _measure(self, number: int, gradient: ParameterGradient) -> None:
        self._measured.add(number)
        found = norms.measure(gradient, self.keep)
        if isinstance(found, Unfinished):
            if found.squares.total.device == self.device:
                self._unfinished.setdefault(found.rounding, {})[number] = found.squares
                return
            found = found.rounding.measure(found.squares)
        self._measures.append(([number], found))
        if found.is_delicate:
            self._delicate.add(number)

    def _combined(self, rows: Tensor) -> Tensor:
        if self._has_float64 or rows.dtype != torch.float64:
            return norms.row_norms(rows.T)
        # The squares of float32 norms fit.
        total: Tensor = torch.linalg.vector_norm(rows, dim=0)
        return total

    def _table(self) -> tuple[list[int], Tensor]:
        """A row for each parameter: the norms, followed by the bounds if any of them differ."""
        self._stack_waiting()
        for stack in self._stacks:
            if stack.numbers[0] not in self._measured:
                self._measure_stack(stack)
        for number, gradient in self._others.items():
            if number not in self._measured:
                self._measure(number, gradient)
        while self._unfinished:
            rounding, members = self._unfinished.popitem()
            self._measures.append(
                (list(members), rounding.measure(gram.joined([*members.values()])))
            )
        if not self._measures:
            dtype = precision.widest(self.device)
            return [], torch.zeros(0, self.size, dtype=dtype, device=self.device)
        found = [measure for _, measure in self._measures]
        columns = [[x.norms for x in found]]
        wants_bounds = self.keep or precision.is_checked_later(found[0].norms)
        if wants_bounds and any(x.bounds is not x.norms for x in found):
            columns.append([x.bounds for x in found])
        tables = [torch.cat([x.to(self.device) for x in xs]).view(-1, self.size) for xs in columns]
        numbers = [number for own, _ in self._measures for number in own]
        return numbers, torch.cat(tables, 1) if len(tables) > 1 else tables[0]


def clip_weights(bounds: Tensor, limits: Sequence[float]) -> Tensor:
    """`min(1, limit / bound)` for each group, and NaN where a bound is not finite."""
    if len(set(limits)) == 1:
        weights = limits[0] / bounds
    else:
        weights = torch.stack([limit / row for limit, row in zip(limits, bounds)])
    # The weight 0 of an infinite bound would pass for clipping.
    return weights.clamp_max_(1).add_(bounds - bounds)


def are_loose(found: GroupNorms) -> Tensor:
    """Where a second measurement would pay, or a value is not finite."""
    return ~(found.bounds - found.values <= norms.TOLERATED * found.values)


def _prepared(weights: Tensor, skip: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if not precision.is_readable(weights):
        # Dropping an example this far above its limit keeps the bound, and rounding may not.
        weights = weights.masked_fill(weights.abs() < LEAST_WEIGHT, 0)
    elif skip is not None and not any(skip.tolist()):
        skip = None
    return weights if skip is None else weights.masked_fill(skip, 0), skip


def _has_tiny(weights: Tensor) -> bool:
    if not precision.is_readable(weights):
        return False
    return (
        min(filter(None, weights.abs().flatten().nan_to_num_().tolist()), default=1) < LEAST_WEIGHT
    )
