"""The last way to run an operator: once for each example."""

from typing import Any

import torch
from torch import Tensor

from batching.core import fallbacks, levels, loops, questions
from batching.core.annotations import Args, Kwargs
from batching.core.internals import dispatcher, native
from batching.core.internals.dispatcher import Op
from batching.core.levels import Level, state
from batching.core.options import Options
from batching.rules import arguments
from batching.rules.registry import Info

_CURE = "Give it a rule with batching.extend.register_rule, or use other operators."


def run(op: Op, args: Args, kwargs: Kwargs, cause: str | None = None) -> Any:
    """From a kernel or a decomposition, loop over the examples and report that as a fallback."""
    number = native.depth()
    cause = cause or f"{op.name()} has no batching rule"
    info = arguments.info_for(op, (*args, *kwargs.values()), number)
    returns = [value.alias_info for value in dispatcher.schema(op).returns]
    is_view = any(alias and not alias.is_write for alias in returns)
    if info.batch_size == 0 or is_view or torch.Tag.inplace_view in op.tags:
        levels.refuse(cause, _CURE)
    owner = info.level or state.top
    assert owner is not None
    fallbacks.fall_back("operator", owner, cause, _CURE)
    values, dims = arguments.detach_all((*args, *kwargs.values()), number)
    results = dispatcher.lowered(_call_each, info, values, dims, list(kwargs))
    if len(returns) == 0:
        return None
    columns = [results] if len(returns) == 1 else list(zip(*results))
    outputs = [
        _written(op, alias, args, kwargs) if alias else _join(info, list(column), number)
        for alias, column in zip(returns, columns)
    ]
    return outputs[0] if len(returns) == 1 else tuple(outputs)


def _call_each(info: Info, values: list[Any], dims: list[Any], keywords: list[str]) -> list[Any]:
    split = len(values) - len(keywords)
    writes = dispatcher.is_mutable(info.op)
    rows = _examples(values, dims, info.batch_size, writes)
    shapes = [x.shape for x in arguments.tensors_of(rows[0])]
    # A level of torch.vmap has no record of ours, so one stands in for it.
    options = Options(info.op, randomness=info.randomness)
    level = info.level or Level(native.depth() + 1, info.batch_size, options, None)

    def call(row: int) -> Any:
        return info.op(*rows[row][:split], **dict(zip(keywords, rows[row][split:])))

    results = loops.each_example(level, native.depth(), call, info.batch_size)
    if writes and shapes != [x.shape for x in arguments.tensors_of(rows[0])]:
        levels.refuse(f"{info.op.name()} resizes an argument", _CURE, level=info.level)
    return results


def _examples(value: Any, dim: Any, size: int, writes: bool) -> Any:
    if isinstance(value, list) and value:
        return [list(x) for x in zip(*(_examples(*pair, size, writes) for pair in zip(value, dim)))]
    if not isinstance(dim, int):
        return [value] * size
    return [value.select(dim, n) for n in range(size)] if writes else value.unbind(dim)


def _written(op: Op, alias: Any, args: Args, kwargs: Kwargs) -> Any:
    for n, argument in enumerate(dispatcher.schema(op).arguments):
        if argument.alias_info and argument.alias_info.before_set == alias.before_set:
            return kwargs[argument.name] if argument.kwarg_only else args[n]
    raise AssertionError(f"{op.name()} returns an alias of no argument")


def _join(info: Info, column: list[Any], number: int) -> Any:
    """One result for the level out of each example's, or a split where they cannot be stacked."""
    first = column[0]
    if isinstance(first, (list, tuple)):
        _agree(info, [len(x) for x in column], number)
        return [_join(info, list(inner), number) for inner in zip(*column)]
    if not isinstance(first, Tensor):
        _agree(info, column, number)
        return first
    if first.layout != torch.strided or first.is_nested or first.is_quantized:
        levels.refuse(f"{info.op.name()} makes a tensor that is not dense", "Use dense tensors.")
    _agree(info, [x.shape for x in column], number)
    return native.attach(dispatcher.lowered(torch.stack, column), 0, number)


def _agree(info: Info, answers: list[Any], number: int) -> None:
    if any(answer != answers[0] for answer in answers):
        questions.agree(
            native.attach(questions.labels_of(answers), 0, number),
            f"the size or the answer that {info.op.name()} gives depends on the example",
            _CURE,
        )
