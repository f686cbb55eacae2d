"""Taps for `einsum`, and for the products that are an einsum by another name.

Each dim has a letter, as in an equation. Everything comes down to contractions of two operands, of
which one is a parameter.
"""

import itertools
import math
import string
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from batching.gradients.capture import linear
from batching.gradients.capture.forward import ForwardPass, Output, are_shared
from batching.gradients.capture.taps import Found, Slot
from batching.gradients.factors.sums import Region
from batching.gradients.factors.terms import Dense, Outer

_LETTERS = string.ascii_letters


class _Operand(NamedTuple):
    tensor: Tensor
    letters: str


def einsum(run: ForwardPass, equation: str, *tensors: Tensor | Sequence[Tensor]) -> Output:
    """Takes the operands in pairs, so that a chain of small weights is never multiplied out."""
    listed = tensors[0] if len(tensors) == 1 and not isinstance(tensors[0], Tensor) else tensors
    parsed = _parse(equation, listed)  # type: ignore[arg-type]
    if parsed is None:
        return NotImplemented
    waiting, wanted = parsed
    first = next((n for n, x in enumerate(waiting) if id(x.tensor) not in run.slots), None)
    if first is None or len(waiting) < 2:
        return NotImplemented
    done = waiting.pop(first)
    while waiting:
        meets = [bool(set(x.letters) & set(done.letters)) for x in waiting]
        other = waiting.pop(meets.index(any(meets)))
        needed = wanted + "".join(x.letters for x in waiting)
        kept = "".join(x for x in dict.fromkeys(done.letters + other.letters) if x in needed)
        done = _einsum_of_two(run, done, other, kept if waiting else wanted)
    return done.tensor


def _einsum_of_two(run: ForwardPass, x: _Operand, other: _Operand, wanted: str) -> _Operand:
    def product(weight: Tensor) -> Tensor:
        return torch.einsum(f"{x.letters},{other.letters}->{wanted}", x.tensor, weight)

    result = _contract(run, product, x, other, wanted)
    return _Operand(
        product(run.mapped(other.tensor)) if result is NotImplemented else result, wanted
    )


def _parse(equation: str, tensors: Sequence[Tensor]) -> tuple[list[_Operand], str] | None:
    """The operands and the result's letters. None for what PyTorch should reject in its words."""
    if not isinstance(equation, str) or not all(isinstance(x, Tensor) for x in tensors):
        return None
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    spare, operands, widest = "".join(x for x in _LETTERS if x not in equation), [], ""
    if given.count(",") + 1 != len(tensors):
        return None
    for letters, tensor in zip(given.split(","), tensors):
        # Broadcasting aligns the last dims.
        dots = spare[: max(0, tensor.ndim - len(letters) + 3)][::-1] if "..." in letters else ""
        widest = max(widest, dots, key=len)
        operands.append(_Operand(tensor, letters.replace("...", dots, 1)))
    if not arrow:
        wanted = "..." + "".join(x for x in sorted(_LETTERS) if given.count(x) == 1)
    wanted, used = wanted.replace("...", widest, 1), "".join(x.letters for x in operands)
    fits = all(len(x.letters) == x.tensor.ndim for x in operands) and set(used) <= set(_LETTERS)
    if not fits or len(set(wanted) & set(used)) != len(wanted):
        return None
    return operands, wanted


def matmul(run: ForwardPass, input: Tensor, other: Tensor) -> Output:
    weight = other if id(other) in run.slots else input
    if weight.ndim <= 2:
        return linear.matmul(run, input, other)
    if min(input.ndim, other.ndim) < 2:
        return NotImplemented
    left, right = (_LETTERS[3 : x.ndim + 1][::-1] for x in (input, other))
    pair = _Operand(input, left + "ab"), _Operand(other, right + "bc")
    return _either_way(run, torch.matmul, *pair, max(left, right, key=len) + "ac")


def bmm(run: ForwardPass, input: Tensor, mat2: Tensor) -> Output:
    if not input.ndim == mat2.ndim == 3:
        return NotImplemented
    return _either_way(run, torch.bmm, _Operand(input, "gab"), _Operand(mat2, "gbc"), "gac")


def tensordot(
    run: ForwardPass,
    a: Tensor,
    b: Tensor,
    dims: int | Sequence[Sequence[int]] = 2,
    out: None = None,
) -> Output:
    pairs = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    if out is not None or not isinstance(pairs, (tuple, list)) or len(pairs) != 2:
        return NotImplemented
    left, right = _LETTERS[: a.ndim], list(_LETTERS[a.ndim : a.ndim + b.ndim])
    for ours, theirs in zip(*pairs):
        if not (-a.ndim <= ours < a.ndim and -b.ndim <= theirs < b.ndim):
            return NotImplemented
        right[theirs] = left[ours]
    both = left + "".join(right)
    wanted = "".join(x for x in both if both.count(x) == 1)
    pair = _Operand(a, left), _Operand(b, "".join(right))
    return _either_way(run, lambda a, b: torch.tensordot(a, b, dims), *pair, wanted)


def _either_way(
    run: ForwardPass,
    product: Callable[[Tensor, Tensor], Tensor],
    left: _Operand,
    right: _Operand,
    wanted: str,
) -> Output:
    if id(right.tensor) in run.slots:
        x = left._replace(tensor=run.mapped(left.tensor))
        return _contract(run, lambda weight: product(x.tensor, weight), x, right, wanted)
    return _contract(run, lambda weight: product(weight, right.tensor), right, left, wanted)


def _contract(
    run: ForwardPass, product: Callable[[Tensor], Tensor], x: _Operand, w: _Operand, wanted: str
) -> Output:
    """`product(w)` with a tap. It is the einsum of `x` and `w` that has the letters `wanted`."""
    weight, slot = run.weight(w.tensor)
    if slot is None or not (are_shared(weight) and run.parameters[slot.number].is_contiguous()):
        return NotImplemented
    if not (weight.numel() and x.tensor.numel() and x.tensor.is_floating_point()):
        return NotImplemented
    # A dim of size 1 may be broadcast, so from here on it counts as absent.
    own, given = _sizes(w.letters, weight.shape), _sizes(x.letters, x.tensor.shape)
    repeats = any(len(set(letters)) < len(letters) for letters in (x.letters, w.letters))
    if repeats or any(letter not in given and letter not in wanted for letter in own):
        return NotImplemented
    output = product(weight)
    gradient = _Gradient(run, slot, weight, w.letters, given, _sizes(wanted, output.shape))
    with run.physical(output, x.tensor) as (output, inputs):
        # Where `x` is shared, the output has only been expanded.
        output = output if output.stride(0) else output.contiguous()
        output = run.tap(output, [slot], gradient.explain, inputs.to(output.dtype))
    return run.attach(output)


def _sizes(letters: str, shape: Sequence[int]) -> dict[str, int]:
    return {letter: size for letter, size in zip(letters, shape) if size != 1}


class _Gradient:
    """Sees the weight as a stack of matrices, whose rows meet the output and columns the input."""

    def __init__(
        self,
        run: ForwardPass,
        slot: Slot,
        weight: Tensor,
        letters: str,
        given: dict[str, int],
        wanted: dict[str, int],
    ) -> None:
        self.run, self.slot, self.given, self.wanted = run, slot, given, wanted
        self.own = _sizes(letters, weight.shape)
        self.strides = dict(zip(letters, weight.stride()))
        self.rows = self._longest_run([x for x in self.own if x not in given])
        self.columns = self._longest_run([x for x in self.own if x not in wanted])
        self.stack = "".join(x for x in self.own if x not in self.rows + self.columns)
        self.steps = "".join(x for x in wanted if x in given and x not in self.own)

    def _longest_run(self, letters: list[str]) -> str:
        """The most elements among these dims of the weight that one stride can step through."""
        runs = [""]
        for letter in sorted(letters, key=self.strides.__getitem__, reverse=True):
            span = self.strides[letter] * self.own[letter]
            if runs[-1] and self.strides[runs[-1][-1]] == span:
                runs[-1] += letter
            else:
                runs.append(letter)
        return max(runs, key=self._count)

    def _count(self, letters: str) -> int:
        return math.prod(self.own.get(x) or self.wanted[x] for x in letters)

    def explain(self, grad: Tensor, x: Tensor) -> Found:
        size, given, wanted = len(grad), "".join(self.given), "".join(self.wanted)
        grad, x = grad.reshape(size, *self.wanted.values()), x.reshape(size, *self.given.values())
        rows, columns, steps = map(self._count, (self.rows, self.columns, self.steps))
        if rows * columns <= steps * (rows + columns):
            equation = f"...{wanted},...{given}->...{''.join(self.own)}"
            return [(self.slot, Dense(torch.einsum(equation, grad, x)))]
        left, right = self._factor(grad, wanted, self.rows), self._factor(x, given, self.columns)
        strides = self.strides[self.rows[-1]], self.strides[self.columns[-1]]
        start, found = self.slot.region.offset if self.slot.region else 0, []
        for index in itertools.product(*(range(self.own[letter]) for letter in self.stack)):
            offset = start + sum(n * self.strides[letter] for n, letter in zip(index, self.stack))
            whole = self.run.slot_of(self.slot.number, Region((rows, columns), strides, offset))
            slot, turned = self.run.upright(whole)
            pair = left[index], right[index]
            found.append((slot, Outer(*(pair[::-1] if turned else pair))))
        return found

    def _factor(self, values: Tensor, letters: str, side: str) -> Tensor:
        """As [*stack, examples, steps, side]. It is the same along a dim of the stack it lacks."""
        stack = "".join(x for x in self.stack if x in letters)
        values = torch.einsum(f"...{letters}->{stack}...{self.steps}{side}", values)
        sizes = [self.own[x] if x in stack else 1 for x in self.stack]
        values = values.reshape(*sizes, values.shape[len(stack)], -1, self._count(side))
        return values.expand(*(self.own[x] for x in self.stack), -1, -1, -1)


TAPPED: dict[object, Callable[..., Output]] = {
    torch.einsum: einsum,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), matmul),
    **dict.fromkeys((torch.bmm, Tensor.bmm), bmm),
    torch.tensordot: tensordot,
}
