"""Per-sample gradients as a value to compute with."""

import contextlib
import fnmatch
import functools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching.core import pickles
from batching.core.errors import describe
from batching.core.internals import dispatcher, native
from batching.core.sizes import format_bytes
from batching.gradients.factors import dots, norms, squares, stored, tiles
from batching.gradients.factors.runs import RunGradients
from batching.gradients.factors.sketches import Sketch
from batching.gradients.factors.sums import Form, ParameterGradient, example_blocks
from batching.gradients.factors.terms import Dense
from batching.kernels import precision


class HeldRun(NamedTuple):
    """Examples that ran together. A parameter that their loss does not use has no gradient."""

    rows: slice
    gradients: dict[str, ParameterGradient]


@pickles.public
class FactoredGrad:
    """Each example's gradient, held as the layers' inputs and output gradients.

    `factored_grad` makes it. It is a snapshot: changing the model or the batch does not change it.
    Results carry no autograd graph, and those with a row for each example are in float32 at least.

    Attributes:
        losses: The loss of each example.
    """

    def __init__(
        self,
        forms: dict[str, Form],
        runs: list[HeldRun],
        places: Tensor | None,
        losses: Tensor,
        max_memory: int | None,
    ) -> None:
        """The runs count their rows in the order they ran. `places` has each example's row."""
        self.losses = losses
        self._forms, self._runs, self._places, self._max_memory = forms, runs, places, max_memory
        self._dtype = precision.real_accumulator(form.dtype for form in forms.values())
        self._device = next((form.device for form in forms.values()), losses.device)

    def __len__(self) -> int:
        return len(self.losses)

    @property
    def names(self) -> list[str]:
        """The names of the parameters, in the model's order."""
        return list(self._forms)

    def norms(self) -> Tensor:
        """The L2 norm of each example's gradient, as `[examples]`."""
        with _computing():
            out = self._zeros()
            for place, gradients in self._runs:
                size, most = place.stop - place.start, len(self)
                if (room := self._room()) is not None:
                    most = room // max([1, *map(norms.scratch_each, gradients.values())])
                for rows in tiles.spans(size, most):
                    run = RunGradients(rows.stop - rows.start, self._device, keep=False)
                    for number, gradient in enumerate(gradients.values()):
                        run.add(number, gradient if run.size == size else gradient.take(rows))
                    out[place][rows] = run.norms().values[0]
            return self._in_order(out)

    def dot(self, other: "FactoredGrad | Mapping[str, Tensor]") -> Tensor:
        """The inner products of each example's gradient with others, over all the parameters.

        Args:
            other: Another factored value, for a result of `[examples, its examples]`. Or a tensor
                for each parameter by name: shaped like it for `[examples]`, or with a leading dim
                of K for `[examples, K]`.
        """
        with _computing():
            if isinstance(other, FactoredGrad):
                return self._dot_gradients(other)
            if isinstance(other, Mapping):
                return self._dot_tensors(other)
        raise TypeError(
            f"FactoredGrad.dot: got {describe(other)}. Give another result of factored_grad, or a "
            f"dict of tensors by name, such as dict(zip(g.names, tensors))."
        )

    def weighted_sum(self, weights: Tensor | Sequence[float]) -> dict[str, Tensor]:
        """The sum of `weights[i]` times example `i`'s gradient, in the parameters' dtypes."""
        if not isinstance(weights, Tensor):
            weights = torch.as_tensor(weights, dtype=self._dtype, device=self._device)
        if weights.shape != (len(self),) or weights.is_complex():
            raise ValueError(
                f"FactoredGrad.weighted_sum: weights has the shape {list(weights.shape)} and the "
                f"dtype {weights.dtype}. Give one real number for each of the {len(self)} examples."
            )
        with _computing():
            weights, sums = weights.to(self._device, self._dtype), {}
            if self._places is not None:
                weights = weights[self._places.argsort()]
            for name, form in self._forms.items():
                parts = (
                    part.weighted(weights[place][rows])
                    for place, gradient in self._pieces(name)
                    for rows, part in self._within_memory(gradient)
                )
                sums[name] = _total(parts, form)
            return sums

    def square_sum(self) -> dict[str, Tensor]:
        """The sum of the examples' elementwise squared gradients, in float32 at least."""
        with _computing():
            sums = {}
            for name, form in self._forms.items():
                parts = (squares.square_sum(x, self._room()) for _, x in self._pieces(name))
                real = form._replace(dtype=precision.accumulator(form.dtype).to_real())
                sums[name] = _total(parts, real)
            return sums

    def sketch(self, dim: int, seed: int = 0) -> Tensor:
        """A random projection of each gradient, as `[examples, dim]`.

        Inner products of sketches estimate those of the gradients without bias, and cosines with
        an error of about `1 / sqrt(dim)`. The projection depends only on `dim`, `seed`, and the
        parameters' names and shapes, so sketches from any batch or process can be compared.
        """
        if not _is_int(dim) or dim < 1:
            raise ValueError(f"FactoredGrad.sketch: dim is {dim!r}. Give a positive int.")
        if not _is_int(seed):
            raise ValueError(f"FactoredGrad.sketch: seed is {seed!r}. Give an int.")
        with _computing():
            out, room = self._zeros(int(dim)), self._room()
            most = tiles.tile_size(self._device, room) // int(dim)
            for place, gradients in self._runs:
                for rows in tiles.spans(place.stop - place.start, most):
                    size, sketches = rows.stop - rows.start, dict[torch.device, Sketch]()
                    for name, gradient in gradients.items():
                        if (device := gradient.device) not in sketches:
                            like = out.new_empty(0, device=device)
                            sketches[device] = Sketch(size, int(dim), int(seed), like, room)
                        part = gradient if size == len(gradient) else gradient.take(rows)
                        sketches[device].add(name, part)
                    for sketch in sketches.values():
                        out[place][rows].add_(sketch.result().to(out.device))
            return self._in_order(out)

    def select(self, names: str | Iterable[str]) -> "FactoredGrad":
        """The gradients of some parameters, given by name or by patterns such as `"encoder.*"`."""
        chosen: set[str] = set()
        for name in [names] if isinstance(names, str) else names:
            is_pattern = isinstance(name, str) and name not in self._forms
            found = [x for x in self._forms if is_pattern and fnmatch.fnmatchcase(x, name)]
            if not found and not (isinstance(name, str) and name in self._forms):
                raise self._unknown("select", name)
            chosen.update(found or [name])
        forms = {name: form for name, form in self._forms.items() if name in chosen}
        runs = [
            HeldRun(rows, {name: x for name, x in gradients.items() if name in chosen})
            for rows, gradients in self._runs
        ]
        return FactoredGrad(forms, runs, self._places, self.losses, self._max_memory)

    def dense(self) -> dict[str, Tensor]:
        """The gradients themselves, as `per_sample_grad` gives them."""
        with _computing():
            values = {}
            for name, form in self._forms.items():
                out = _zeros(form._replace(shape=torch.Size((len(self), *form.shape))))
                for rows, gradient in self._pieces(name):
                    gradient.write(out[rows])
                values[name] = self._in_order(out)
            return values

    def __batching_compared__(self) -> dict[str, Tensor | dict[str, Tensor]]:
        """What `check` compares."""
        return {"dense": self.dense(), "norms": self.norms(), "losses": self.losses}

    def __getstate__(self) -> tuple[Any, ...]:
        forms = {name: tuple(form) for name, form in self._forms.items()}
        runs = [
            (rows, {name: stored.dump(x) for name, x in gradients.items()})
            for rows, gradients in self._runs
        ]
        return forms, runs, self._places, self.losses, self._max_memory

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        forms = {name: Form(*form) for name, form in state[0].items()}
        runs = [
            HeldRun(rows, {name: stored.load(forms[name], x) for name, x in gradients.items()})
            for rows, gradients in state[1]
        ]
        FactoredGrad.__init__(self, forms, runs, *state[2:])

    def __repr__(self) -> str:
        held = [item for _, gradients in self._runs for item in gradients.items()]
        storages = {native.storage_id(x): x.untyped_storage() for _, g in held for x in g.tensors()}
        size = sum(storage.nbytes() for storage in storages.values())
        used = {name for name, _ in held}
        factored = {name for name, x in held if not isinstance(x.whole_term(), Dense)}
        forms = self._forms.values()
        elements = sum(form.shape.numel() for form in forms)
        dense = len(self) * sum(form.shape.numel() * form.dtype.itemsize for form in forms)
        unused = f", {len(forms) - len(used)} unused" * (len(forms) > len(used))
        return (
            f"<FactoredGrad of {len(self):,} examples and {elements:,} weights: "
            f"{format_bytes(size)} in place of {format_bytes(dense)}; {len(factored)} parameters "
            f"in factors, {len(used - factored)} dense{unused}>"
        )

    def _dot_gradients(self, other: "FactoredGrad") -> Tensor:
        self._check_names(other._forms)
        dtype = torch.promote_types(self._dtype, other._dtype)
        out = self._zeros(len(other)).to(dtype)
        for name, form in self._forms.items():
            if other._forms[name].shape != form.shape:
                raise self._misshapen(name, other._forms[name].shape, "in the other value")
        limits = [x._max_memory for x in (self, other) if x._max_memory is not None]
        room = tiles.room_for(dtype, min(limits, default=None))
        for name in self._forms:
            ours = self._pieces(name)
            dots.add_dots(out, ours, ours if other is self else other._pieces(name), room)
        out = self._in_order(out)
        return out if other._places is None else out[:, other._places]

    def _dot_tensors(self, tensors: Mapping[str, Tensor]) -> Tensor:
        self._check_names(tensors)
        leading: dict[tuple[int, ...], str] = {}
        for name, form in self._forms.items():
            if not isinstance(value := tensors[name], Tensor):
                raise ValueError(f"FactoredGrad.dot: {name!r} is {describe(value)}. Give a tensor.")
            if form.shape not in (value.shape, value.shape[1:]):
                raise self._misshapen(name, value.shape, "in the dict")
            leading.setdefault(value.shape[: value.ndim - len(form.shape)], name)
        if len(leading) > 1:
            seen = ", ".join(f"{name!r} has {x[0] if x else 'none'}" for x, name in leading.items())
            raise ValueError(
                f"FactoredGrad.dot: the tensors disagree on the leading dim: {seen}. Give all the "
                f"same one, or none."
            )
        counts = next(iter(leading), ())
        out = self._zeros(counts[0] if counts else 1)
        for name, form in self._forms.items() if out.numel() else ():
            value = tensors[name].detach().to_dense()
            value = value.to(form.device, precision.accumulator(form.dtype))
            value = value.reshape(out.shape[1], *form.shape).contiguous()
            for rows, gradient in self._pieces(name):
                dots.add_dots_with_tensors(out[rows], gradient, value, self._room())
        return self._in_order(out if counts else out[:, 0])

    def _check_names(self, given: Mapping[str, object]) -> None:
        for name in given:
            if name not in self._forms:
                raise self._unknown("dot", name)
        if missing := [name for name in self._forms if name not in given]:
            raise ValueError(
                f"FactoredGrad.dot: the other side lacks {_some(missing)}. Add what is missing, or "
                f"leave it out here with select()."
            )

    def _unknown(self, method: str, name: object) -> ValueError:
        return ValueError(
            f"FactoredGrad.{method}: these gradients have no parameter {name!r}. They have "
            f"{_some(self.names) or 'none'}. Frozen parameters are left out, and a tied one has "
            f"only its first name."
        )

    def _misshapen(self, name: str, shape: torch.Size, where: str) -> ValueError:
        return ValueError(
            f"FactoredGrad.dot: {name!r} has the shape {list(shape)} {where}, but the parameter "
            f"has {list(self._forms[name].shape)}."
        )

    def _pieces(self, name: str) -> list[dots.Portion]:
        return [dots.Portion(rows, found[name]) for rows, found in self._runs if name in found]

    def _within_memory(
        self, gradient: ParameterGradient
    ) -> Iterator[tuple[slice, ParameterGradient]]:
        if (room := self._room()) is None:
            yield slice(None), gradient
            return
        each = sum(tiles.elements_each(term) for _, term in gradient.parts)
        for rows in example_blocks(gradient.tensors()[0], each, room):
            yield rows, gradient.take(rows)

    def _room(self) -> int | None:
        return tiles.room_for(self._dtype, self._max_memory)

    def _zeros(self, *columns: int) -> Tensor:
        return torch.zeros(len(self), *columns, dtype=self._dtype, device=self._device)

    def _in_order(self, values: Tensor) -> Tensor:
        return values if self._places is None else values[self._places]


@contextlib.contextmanager
def _computing() -> Iterator[None]:
    with torch.no_grad(), dispatcher.without_autocast():
        yield


def _total(parts: Iterator[Tensor], form: Form) -> Tensor:
    first = next(parts, None)
    return (
        _zeros(form)
        if first is None
        else functools.reduce(Tensor.add_, parts, first).to(form.dtype)
    )


def _zeros(form: Form) -> Tensor:
    return torch.zeros(form.shape, dtype=form.dtype, device=form.device)


def _is_int(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:6])) + f" and {len(names) - 6} more" * (len(names) > 6)
