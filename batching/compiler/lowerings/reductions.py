"""Operators that run along dims."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from batching.compiler.arrays import SMALL, Array, Emitter, Index
from batching.compiler.ir.values import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT,
    TRUE,
    Value,
    constant,
    derive,
    is_nan,
    lift,
    make,
    select,
)
from batching.compiler.lowerings.kinds import Table

TABLE = Table()

Dims = int | Sequence[int] | None


def _along(
    e: Emitter,
    outs: Sequence[Array],
    x: Array,
    dim: Dims,
    reduce: Callable[[Array], Sequence[Value]],
) -> None:
    """`reduce` gets the part of `x` that makes one element of each result."""
    every = range(len(x.shape))
    dims = [dim] if isinstance(dim, int) else dim or every
    dims = sorted(n % len(every) for n in dims) if every else []
    kept = [n for n in every if n not in dims]
    outer, inner = x.with_dims(kept), x.with_dims(dims)
    outs = [out.with_dims(kept) if len(out.shape) > len(kept) else out for out in outs]

    def visit(index: Index) -> None:
        for out, value in zip(outs, reduce(inner._replace(offset=outer.position(index)))):
            e.write(out, index, e.convert(value, out.dtype))

    e.each(outer.shape, visit)


def _combined(
    e: Emitter,
    x: Array,
    term: Callable[[Value], Value],
    start: Value,
    combine: Callable[..., Value],
) -> Value:
    """A long run of float32 is combined in float64, to be as exact as PyTorch's own."""
    wide = DOUBLE if start.type is FLOAT and x.size > SMALL else start.type

    def step(index: Index, held: Sequence[Value]) -> Sequence[Value]:
        value = term(e.read(x, index)).to(wide)
        is_first = all(type(n) is int and n == 0 for n in index)
        return [value if is_first else combine(held[0], value)]

    return e.fold(x.shape, [start.to(wide)], step)[0].to(start.type)


def _sum(
    e: Emitter, x: Array, dtype: torch.dtype, term: Callable[[Value], Value] = lambda x: x
) -> Value:
    kind = INT if not dtype.is_floating_point else FLOAT if dtype is torch.float32 else DOUBLE
    return _combined(
        e, x, lambda value: term(e.convert(value, dtype)), constant(0, kind), operator.add
    )


@TABLE.lowering("sum")
def _total(e: Emitter, out: Array, /, self: Array, dim: Dims = None, **options: Any) -> None:
    _along(e, [out], self, dim, lambda x: [_sum(e, x, out.dtype)])


@TABLE.lowering("mean")
def _mean(e: Emitter, out: Array, /, self: Array, dim: Dims = None, **options: Any) -> None:
    _along(e, [out], self, dim, lambda x: [_sum(e, x, out.dtype) / x.size])


@TABLE.lowering("prod")
def _product(e: Emitter, out: Array, /, self: Array, dim: Dims = None, **options: Any) -> None:
    one = constant(1, INT if out.type is BOOL else out.type)
    _along(
        e,
        [out],
        self,
        dim,
        lambda x: [_combined(e, x, lambda y: e.convert(y, out.dtype), one, operator.mul)],
    )


def _logical(start: bool, combine: Any) -> Any:
    def emit(e: Emitter, out: Array, /, self: Array, dim: Dims = None, **options: Any) -> None:
        if dim is not None and not isinstance(dim, int) and not dim:
            return e.fill(out, lambda index: e.read(self, index).to(BOOL))
        _along(
            e,
            [out],
            self,
            dim,
            lambda x: [_combined(e, x, lambda y: y.to(BOOL), lift(start, BOOL), combine)],
        )

    return emit


TABLE.lowering("any")(_logical(False, operator.or_))
TABLE.lowering("all")(_logical(True, operator.and_))


def _best(e: Emitter, x: Array, beats: Any, term: Any = lambda x: x) -> Sequence[Value]:
    """The first extreme or NaN, and its place."""

    def read(index: Index) -> Value:
        value: Value = term(e.read(x, index))
        return value.to(INT) if value.type is BOOL else value

    def step(index: Index, held: Sequence[Value]) -> Sequence[Value]:
        (best, place), value, here = held, read(index), 0
        for n, size in zip(index, x.shape):
            here = here * size + n  # type: ignore[assignment]
        if type(here) is int and here == 0:
            return held
        wins = beats(value, best) | (is_nan(value) & best.eq(best))
        return select(wins, value, best), select(wins, here, place)

    return e.fold(x.shape, [read((0,) * len(x.shape)), constant(0, INT)], step)


def _shared_extreme(e: Emitter, x: Array, beats: Any, term: Any = lambda x: x) -> Value:
    """Ties share its gradient."""
    best = _best(e, x, beats, term)[0]
    if not x.is_tracked:
        return best
    best = derive(best)

    def is_tie(value: Value) -> Value:
        return (value.eq(best) | is_nan(value)).to(best.type)

    count = _combined(e, x, lambda value: is_tie(term(value)), constant(0, best.type), operator.add)

    def step(index: Index, held: Sequence[Value]) -> Sequence[Value]:
        value = term(e.read(x, index))
        return [derive(best, (held[0], 1.0), (value, is_tie(value) / count))]

    return e.fold(x.shape, [best], step)[0]


def _extremes(beats: Any, name: str) -> None:
    @TABLE.lowering(f"{name} a{name}")
    def extreme(
        e: Emitter, out: Any, /, self: Array, dim: Dims = None, keepdim: bool = False
    ) -> None:
        if isinstance(out, list):
            return _along(e, out, self, dim, lambda x: _best(e, x, beats))
        _along(e, [out], self, dim, lambda x: [_shared_extreme(e, x, beats)])

    @TABLE.lowering(f"arg{name}")
    def place(e: Emitter, out: Array, /, self: Array, dim: Dims, keepdim: bool) -> None:
        _along(e, [out], self, dim, lambda x: _best(e, x, beats)[1:])


_extremes(operator.gt, "max")
_extremes(operator.lt, "min")


@TABLE.lowering("linalg_vector_norm")
def _norm(e: Emitter, out: Array, /, self: Array, ord: float, dim: Dims, **options: Any) -> None:
    def power(x: Value, exponent: float) -> Value:
        if exponent in (1, 2, 0.5):
            return x if exponent == 1 else x * x if exponent == 2 else make("sqrt", x)
        return make("pow", x, constant(exponent, x.type))

    def term(x: Value) -> Value:
        if ord in (0, 1, 2):
            return x * x if ord == 2 else abs(x) if ord == 1 else x.ne(0).to(x.type)
        return select(x.eq(0), 0.0 if ord > 0 else math.inf, power(abs(x), ord))

    def norm(x: Array) -> Sequence[Value]:
        if math.isinf(ord):
            return [_shared_extreme(e, x, operator.gt if ord > 0 else operator.lt, abs)]
        total = _sum(e, x, out.dtype, term)
        result = power(total, 1 / ord) if ord else total
        # At zero PyTorch gives a gradient of zero.
        return [select(result.eq(0), 0.0, result) if x.is_tracked else result]

    _along(e, [out], self, dim, norm)


def _running(start: int, combine: Any) -> Any:
    def emit(e: Emitter, out: Array, /, self: Array, dim: int, **options: Any) -> None:
        if not self.shape:
            return e.copy(out, self)
        order = [n for n in range(len(self.shape)) if n != dim % len(self.shape)] + [dim]
        x, y = self.with_dims(order), out.with_dims(order)
        wide = DOUBLE if out.type.is_float else INT

        def visit(outer: Index) -> None:
            def step(inner: Index, held: Sequence[Value]) -> Sequence[Value]:
                value = combine(held[0], e.convert(e.read(x, outer + inner), out.dtype).to(wide))
                e.write(y, outer + inner, e.convert(value, out.dtype))
                return [value]

            e.fold(x.shape[-1:], [constant(start, wide)], step)

        e.each(x.shape[:-1], visit, SMALL if out.size <= SMALL else 1)

    return emit


TABLE.lowering("cumsum")(_running(0, operator.add))
TABLE.lowering("cumprod")(_running(1, operator.mul))


@TABLE.lowering("_assert_async")
def _require(e: Emitter, out: None, /, self: Array, **message: str) -> None:
    holds = e.read(self, (0,) * len(self.shape)).to(BOOL)
    if holds is not TRUE:
        e.guard(holds)


@TABLE.lowering("binary_cross_entropy")
def _cross_entropy(
    e: Emitter, out: Array, /, self: Array, target: Array, weight: Array | None, reduction: int
) -> None:
    """PyTorch bounds the logarithms and one slope, but not the other."""

    def loss(index: Index) -> Value:
        x, y = e.read(self, index), e.read(target, index)
        e.guard((x >= 0) & (x <= 1) & (y >= 0) & (y <= 1))
        yes, no, spread = make("log", x), make("log1p", -x), (1 - x) * x
        value = (y - 1) * select(no < -100, -100.0, no) - y * select(yes < -100, -100.0, yes)
        value = derive(value, (x, (x - y) / select(spread < 1e-12, 1e-12, spread)), (y, no - yes))
        return value if weight is None else value * e.read(weight, index).to(x.type)

    if reduction == 0:
        return e.fill(out, loss)
    e.fill(losses := e.new(self.shape, out.dtype), loss)
    e.write(out, (), _sum(e, losses, out.dtype) / (self.size if reduction == 1 else 1))
