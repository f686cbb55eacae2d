"""Runs one case under vmap and in the loop, and says how they compare."""

import itertools
import math
import re
from contextlib import nullcontext
from dataclasses import replace

import torch

from batching import FallbackError, vmap
from tests.opinfo.samples import is_inexact, vary, weighted_sum
from tests.oracle import OperatorCount

# The worst is last.
STATUSES = ("skipped", "rejected", "vectorised", "declined", "looped", "error", "wrong", "crash")
_UNINITIALISED = re.compile(r"(new_)?empty|resize_")
_BAD_INDEX = re.compile(
    r"out.of.(bounds|range)|invalid max index|(outside the|valid) range|Expected idx"
    r"|offsets.* start",
    re.I,
)


def verdicts(op, case):
    """Yield (status, detail). The last one stands, even if the process then dies."""
    yield "skipped", "the loop died"
    for boldness in (2, 1, 0):
        inputs, state = _inputs(op, case, boldness), _random_state(case)
        try:
            want = _evaluate(case, _loop(case), inputs)
            break
        except Exception as error:
            expected = error
            yield "skipped", _first_line(error)
    else:
        if case.must_raise:
            yield from _expect_error(case, inputs, expected)
        return
    # rrelu draws for negative elements only.
    is_random = "rrelu" in op.name or not torch.equal(state, _random_state(case))
    # An empty draw leaves the generator alone.
    randomness = "different" if is_random or not all(x.numel() for x in inputs) else "error"
    if case.sizes == (0,):
        inputs = [x if d is None else x.narrow(d, 0, 0) for x, d in zip(inputs, case.dims[0])]
        want = [x.to_dense()[:0] for x in want]
    yield "crash", ""
    verdict = "vectorised", ""
    try:
        try:
            got = _evaluate(case, _mapped(case, randomness, "error"), inputs)
        except FallbackError as error:
            if case.compiled:
                yield "declined", re.sub(r"^.*?, but | at \S+:\d+\..*", "", str(error), flags=re.S)
                return
            verdict = "looped", re.sub(r"^[^ ]*: | at \S+:\d+, so .*", "", str(error), flags=re.S)
            got = _evaluate(case, _mapped(case, randomness, "allow"), inputs)
    except Exception as error:
        yield "error", _first_line(error)
        return
    values = not (is_random or _UNINITIALISED.match(op.name))
    if difference := _mismatch(got, want, values, case.autocast):
        yield "wrong", difference
        singles = (torch.float32, torch.complex64)
        if any(x.dtype in singles for x in case.tensors) and not _mismatch(got, want, True, True):
            # A near miss may be rounding, so double precision decides.
            wide = lambda x: x.to(torch.promote_types(x.dtype, torch.float64))
            tensors = [wide(x) if x.dtype in singles else x for x in case.tensors]
            if not case.autocast and len({x.dtype for x in case.tensors if is_inexact(x)}) == 1:
                *_, second = verdicts(op, replace(case, tensors=tensors))
                if second[0] != "skipped":
                    yield second
        return
    if case.counted and verdict[0] == "vectorised":
        verdict = _count(case, _mapped(case, randomness, "allow"), inputs) or verdict
    yield verdict


def _random_state(case):
    if case.device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(case.device).get_rng_state(case.device)


def _inputs(op, case, boldness):
    """Each tensor with a dim for each level that maps it. An empty batch has one example here."""

    def build(tensor, dims, sizes, number):
        if not dims:
            return vary(op, tensor, number, boldness)
        if dims[0] is None:
            return build(tensor, dims[1:], sizes[1:], number)
        step = math.prod(sizes[1:])
        parts = [
            build(tensor, dims[1:], sizes[1:], number + n * step) for n in range(sizes[0] or 1)
        ]
        return torch.stack(parts, dims[0])

    return [build(x, dims, case.sizes, 0) for x, dims in zip(case.tensors, zip(*case.dims))]


def _fresh(case, tensor):
    tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
    if not case.strided or tensor.ndim == 0:
        return tensor
    order = list(range(tensor.ndim))[::-1]
    return torch.stack([tensor.permute(order)] * 2, -1)[..., 1].permute(order)


def _loop(case):
    def over(levels, *tensors):
        if not levels:
            return (case.oracle or case.function)(*map(own, tensors))
        dims = levels[0]
        size = next(x.shape[d] for x, d in zip(tensors, dims) if d is not None)
        examples = [
            [x if d is None else x.select(d, n) for x, d in zip(tensors, dims)] for n in range(size)
        ]
        results = [over(levels[1:], *example) for example in examples]
        return [torch.stack(column) for column in zip(*results, strict=True)]

    def own(tensor):
        return tensor if case.strided else tensor.clone(memory_format=torch.contiguous_format)

    return lambda *tensors: over(case.dims, *tensors)


def _mapped(case, randomness, fallback):
    function = case.function
    for dims in reversed(case.dims):
        options = {"randomness": randomness, "fallback": fallback, "compile": case.compiled}
        function = vmap(function, dims, **options)
    return function


def _evaluate(case, function, inputs):
    inputs = [_fresh(case, x) for x in inputs]
    leaves = [inputs[n].requires_grad_() for n in case.wrt]
    with torch.autocast(case.device.type, torch.bfloat16) if case.autocast else nullcontext():
        outputs = function(*inputs)
    if not leaves:
        return outputs
    loss = weighted_sum([x for x in outputs if is_inexact(x)])
    grads = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return [x.detach() for x in itertools.chain(outputs, grads)]


def _expect_error(case, inputs, expected):
    """The loop has rejected an index. Any other error is a fault that happened to come first."""
    yield "crash", ""
    try:
        _evaluate(case, _mapped(case, "different", "allow"), inputs)
    except Exception as error:
        if case.compiled and isinstance(error, FallbackError):
            yield "declined", _first_line(error)
            return
        alike = _first_line(error) == _first_line(expected) or all(
            isinstance(each, (IndexError, RuntimeError)) and _BAD_INDEX.search(str(each))
            for each in (error, expected)
        )
        detail = f"{_first_line(error)}, but the loop raises {_first_line(expected)}"
        yield ("rejected", "") if alike else ("error", detail)
    else:
        yield "wrong", "the loop raises, and vmap does not"


def _count(case, function, inputs):
    counts = []
    for copies in (2, 8):
        dims = case.dims[0]
        tiled = [
            x.clone() if d is None else torch.cat([x] * copies, d) for x, d in zip(inputs, dims)
        ]
        with OperatorCount() as counter:
            function(*tiled)
        counts.append(counter.count)
    if counts[1] > counts[0]:
        return "looped", f"{counts[0]} operators for 4 examples, {counts[1]} for 16"


def _mismatch(got, want, values, rough):
    """The first difference, or an empty string."""
    ours, theirs = ([(tuple(x.shape), x.dtype) for x in each] for each in (got, want))
    if ours != theirs:
        return f"got {ours}, want {theirs}"
    for n, (a, b) in enumerate(zip(got, want) if values else ()):
        a, b, rtol, atol = a.to_dense(), b.to_dense(), 0.0, 0.0
        if b.numel() and is_inexact(b):
            rtol = max(1e-3, 2 * torch.finfo(b.dtype).eps)
            a, b = a.to(torch.complex128), b.to(torch.complex128)
            scale = b.abs().nan_to_num(0, 0).max().item()
            rtol, atol = (0.05, 0.01 + 0.02 * scale) if rough else (rtol, 1e-4 + 1e-5 * scale)
        bad = ~torch.isclose(a, b, rtol, atol, equal_nan=True)
        if bad.any():
            return f"output {n}: {bad.sum()} of {bad.numel()} differ, {a[bad][0]} != {b[bad][0]}"
    return ""


def _first_line(error):
    return f"{type(error).__name__}: {error}".splitlines()[0][:240]
