"""The three things to make of per-sample gradients, a parameter and some examples at a time."""

import functools

import torch
from torch import Tensor

from batching.core.values import buffers
from batching.gradients.factors.runs import RunGradients
from batching.gradients.factors.sums import ParameterGradient
from batching.gradients.models import ModelSnapshot
from batching.kernels import precision

# Examples, counted in the whole batch.
Rows = slice | Tensor

_HUGE_PAGE = 2 << 20


class Collector:
    """For each run: `open`, `take` for each parameter with a gradient, `close`.

    A chunk may be started again, so what adds up across chunks waits for `commit`.
    """

    # Whether it keeps each parameter's factors until the run is closed.
    holds_factors = False
    # Whether its result counts towards `max_memory`.
    limits_results = True

    def __init__(self, model: ModelSnapshot, size: int) -> None:
        self.model = model
        self.size = size

    def home(self) -> torch.device:
        """Where results with a value for each example go."""
        parameters = self.model.parameters
        return parameters[0].device if parameters else torch.get_default_device()

    def real_dtype(self) -> torch.dtype:
        """The dtype of those results."""
        return precision.real_accumulator(x.dtype for x in self.model.parameters)

    def start_over(self) -> bool:
        """Forget all chunks so far. False if that is no longer possible."""
        return True

    def start_chunk(self) -> None: ...

    def open(self, rows: Rows) -> None:
        self.rows = rows

    def take(self, number: int, gradient: ParameterGradient) -> None:
        raise NotImplementedError

    def take_several(self, numbers: list[int], gradient: ParameterGradient) -> None:
        """Parameters of one form. The gradient has the examples of each in turn."""
        for number, own in zip(numbers, gradient.split(len(numbers))):
            self.take(number, own)

    def measure(self, number: int, gradient: ParameterGradient) -> None:
        """With `holds_factors`: in place of `take`, in the first of two backward passes."""
        raise NotImplementedError

    def add(self, number: int, gradient: ParameterGradient) -> None:
        """In the second pass."""
        raise NotImplementedError

    def close(self) -> None: ...

    def commit(self) -> None: ...

    def result(self) -> object:
        raise NotImplementedError


class Gradients(Collector):
    @functools.cached_property
    def values(self) -> list[Tensor]:
        """Made within the first chunk, where chunk_size="auto" measures what the call keeps."""
        return [empty(self.size, parameter) for parameter in self.model.parameters]

    def open(self, rows: Rows) -> None:
        super().open(rows)
        self.missing = set(range(len(self.values)))

    def take(self, number: int, gradient: ParameterGradient) -> None:
        self.missing.remove(number)
        if isinstance(self.rows, slice):
            return gradient.write(self.values[number][self.rows])
        gradient.write(part := empty(len(self.rows), self.model.parameters[number]))
        self.values[number][self.rows] = part

    def close(self) -> None:
        for number in self.missing:
            self.values[number][self.rows] = 0

    def result(self) -> dict[str, Tensor]:
        return dict(zip(self.model.names, self.values))


def empty(size: int, parameter: Tensor) -> Tensor:
    like = parameter if parameter.layout == torch.strided else parameter.detach().values()
    elements, spare = size * parameter.numel(), _HUGE_PAGE // like.element_size()
    if elements < 16 * spare or not like.is_cpu:
        return buffers.empty((size, *parameter.shape), like)
    # With slack at both ends, no part of the result lies on small pages.
    memory = buffers.empty((elements + 2 * spare,), like)
    start = -memory.data_ptr() % _HUGE_PAGE // like.element_size()
    return memory[start : start + elements].view(size, *parameter.shape)


class Norms(Collector):
    def __init__(self, model: ModelSnapshot, size: int, by_parameter: bool = False) -> None:
        super().__init__(model, size)
        self.groups = [[n] for n in range(len(model.parameters))] if by_parameter else None
        shape = 1 if self.groups is None else len(self.groups), size
        self.norms = torch.zeros(shape, dtype=self.real_dtype(), device=self.home())

    def open(self, rows: Rows) -> None:
        super().open(rows)
        self.run = RunGradients(count(rows), self.norms.device, keep=False)

    def take(self, number: int, gradient: ParameterGradient) -> None:
        self.run.add(number, gradient)

    def take_several(self, numbers: list[int], gradient: ParameterGradient) -> None:
        self.run.add_several(numbers, gradient)

    def close(self) -> None:
        if len(self.norms):
            self.norms[:, self.rows] = self.run.norms(self.groups).values.to(self.norms.dtype)

    def result(self) -> Tensor | dict[str, Tensor]:
        if self.groups is None:
            return self.norms[0]
        return {name: row.clone() for name, row in zip(self.model.names, self.norms)}


def count(rows: Rows) -> int:
    return rows.stop - rows.start if isinstance(rows, slice) else len(rows)
