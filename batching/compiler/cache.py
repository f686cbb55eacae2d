"""The kernels that have been compiled, and the functions that have none."""

import contextlib
import functools
import math
import os
import threading
import types
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from batching.compiler.arrays import dense_strides
from batching.compiler.ir.graph import EXAMPLE, Space, Unsupported
from batching.compiler.ir.values import INT, constant
from batching.compiler.program import Program
from batching.compiler.reads import Reads
from batching.compiler.staging import budget, whole
from batching.compiler.staging.state import NO_NEED, Declined, is_laid_out
from batching.core.options import Options
from batching.core.values.inputs import Batch
from batching.schedule.plan import COMPILED_FROM

_MOST_FUNCTIONS, _MOST_VARIANTS = 256, 8
# After so many stagings in a row that have given no kernel, "auto" asks only for `explain`.
_MOST_FAILURES = 8
# In a loop with no branch, autograd is faster than a kernel's tape for larger operators.
_LARGEST_TAPED = 256
_EXAMPLES = {"error": None, "same": constant(0, INT), "different": EXAMPLE}


# Values of the IR are shared between graphs, so one thread compiles at a time.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child must not inherit it, or one of LLVM's, from a thread that the child does not have.
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


class Variant(NamedTuple):
    reads: Reads
    paths: list[Hashable]
    outcome: Program | Declined


class Entry:
    """Those of one function on one kind of examples, the latest first."""

    def __init__(self, code: object) -> None:
        self.code = code
        self.variants: list[Variant] = []
        # The paths of the ints that have changed, and are no constants since.
        self.moving: set[Hashable] = set()
        self.failures = 0


_entries: OrderedDict[Hashable, Entry] = OrderedDict()


def _code_of(func: Any) -> object:
    """What a function that is made anew for each call has in common with the one before."""
    while type(func) in (functools.partial, types.MethodType):
        func = func.func if type(func) is functools.partial else func.__func__
    if (plan := getattr(func, "__dict__", {}).get("__batching_plan__")) is not None:
        return _code_of(plan.options.func)
    return func.__code__ if type(func) is types.FunctionType else type(func)


def _example(leaf: torch.Tensor, dim: int) -> Hashable:
    if not dim and leaf.is_contiguous():
        return leaf.dtype, leaf.shape[1:], leaf.requires_grad
    shape, strides = (x[:dim] + x[dim + 1 :] for x in (leaf.shape, leaf.stride()))
    dense = dense_strides(shape, strides)
    return leaf.dtype, shape, leaf.requires_grad, dense, is_laid_out(shape, strides, dense)


def find(options: Options, batch: Batch, is_thorough: bool) -> tuple[Program | Declined, list[Any]]:
    """With a program come the values that it reads."""
    code = _code_of(options.func)
    examples = [
        dim if dim is None else _example(x, dim) for x, dim in zip(batch.leaves, batch.dims)
    ]
    placing = options.out_dims if type(options.out_dims) is int else repr(options.out_dims)
    key = (
        *(id(code), options.compile, options.randomness, placing, options.reduce is None),
        needed := math.ceil(COMPILED_FROM[options.compile] / batch.size),
        *(torch.is_grad_enabled(), torch.get_default_dtype(), *examples),
    )
    call = options.func, *batch.call(_as_given, batch.leaves)
    entry, changed = _entries.get(key), list[Hashable]()
    for variant in entry.variants if entry else ():
        values = variant.reads.again(call, batch.leaves)
        if not isinstance(values, int):
            with contextlib.suppress(KeyError):  # another thread has dropped it
                _entries.move_to_end(key)
            return variant.outcome, values
        if values > 0 and variant.reads.steps[values - 1].is_of_int:
            changed.append(variant.paths[values])
    if entry and entry.failures >= _MOST_FAILURES and not (is_thorough or options.compile is True):
        return entry.variants[0].outcome, []
    with lock:
        entry = _entries[key] = entry or Entry(code)
        _entries.move_to_end(key)
        if len(_entries) > _MOST_FUNCTIONS:
            _entries.popitem(last=False)
        entry.moving.update(changed)
        try:
            variant = _compile(options, batch, needed, entry.moving)
        except Exception as error:  # as where LLVM cannot be loaded, or may not write code
            if options.compile is True:
                raise
            cause = f"the compiler fails with {type(error).__name__}: {error}"
            variant = Variant(Reads(), [], Declined(cause))
        entry.variants = [variant, *entry.variants[: _MOST_VARIANTS - 1]]
        entry.failures = entry.failures + 1 if isinstance(variant.outcome, Declined) else 0
    values = variant.reads.again(call, batch.leaves)
    if type(values) is not list and isinstance(variant.outcome, Program):
        return Declined("what the function reads keeps changing"), []
    return variant.outcome, values if type(values) is list else []


def _objection(staged: whole.Function, options: Options, allowed: budget.Budget) -> Declined | None:
    """Why "auto" makes no kernel of a function that could have one."""
    if not (allowed.has_examples and (staged.has_branch or staged.has_loop)):
        return NO_NEED
    if staged.generators and options.randomness == "same":
        return Declined("its draws are to be those of one plain call")
    is_large = not staged.has_loop and staged.largest > allowed.limits.in_loop
    if any(x.is_tracked for ending in staged.endings for x in ending.outputs):
        summed = [
            x.buffer for x in staged.inputs if x.is_tracked and x.buffer.space is Space.SHARED
        ]
        is_large |= not staged.has_loop and sum(x.size for x in summed) > allowed.limits.work
        is_large |= not staged.has_branch and staged.largest > _LARGEST_TAPED
    if is_large:
        return Declined("its tensors are of a size for which PyTorch's own kernels are better")
    return None


def _as_given(*args: Any, **kwargs: Any) -> Any:
    return args, kwargs


def _compile(options: Options, batch: Batch, needed: int, moving: set[Hashable]) -> Variant:
    # Staging leaves cycles behind, which must not keep the examples' memory.
    leaves, mapped = list(batch.leaves), {}
    for n, (x, dim) in enumerate(zip(batch.leaves, batch.dims)):
        if dim is not None:
            leaves[n] = torch.empty(0, dtype=x.dtype, requires_grad=x.requires_grad)
            like = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
            mapped[id(leaves[n])] = n, like.select(dim, 0)
    call = options.func, *batch.call(_as_given, leaves)
    is_forced = options.compile is True
    allowed = budget.Budget(budget.FORCED if is_forced else budget.AUTOMATIC, needed)
    found, paths, staged = whole.stage(
        options, call, mapped, allowed, _EXAMPLES[options.randomness], moving
    )
    if isinstance(staged, Declined):
        return Variant(found, paths, staged)
    if not is_forced and (reason := _objection(staged, options, allowed)) is not None:
        return Variant(found, paths, reason)
    try:
        return Variant(found, paths, Program(staged, found))
    except Unsupported as reason:
        return Variant(found, paths, Declined(str(reason)))
