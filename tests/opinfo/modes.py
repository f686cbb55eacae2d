"""The modes of the sweep. Each makes cases out of one sample."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.utils import _pytree as pytree

from tests.opinfo.samples import is_inexact, weighted_sum

# Without an example, nothing says how large their results are.
_SIZED_BY_DATA = re.compile(
    r"masked_select|nonzero$|argwhere|unique|bincount|repeat_interleave|one_hot|tensor_split"
    r"|__getitem__|lstsq"
)


@dataclass
class Case:
    function: Callable
    tensors: list
    # The in_dims of each level, outermost first, and how many examples each level has.
    dims: list
    sizes: tuple = (3,)
    # What the loop runs, if not `function`.
    oracle: Callable | None = None
    # Arguments whose gradients are taken from outside the map.
    wrt: tuple = ()
    strided: bool = False
    # Whether vmap has to raise if the loop does.
    must_raise: bool = False
    # Whether to count the operators that it dispatches, too.
    counted: bool = False
    autocast: bool = False
    # Whether it has to become a kernel.
    compiled: bool = False
    note: str = ""

    @property
    def device(self):
        return self.tensors[0].device


def _needs_dense_examples(sample):
    return "as_strided" in sample.op.name or "_scaled_mm" in sample.op.name


def layouts(sample, count, rng):
    """Every tensor mapped, the first alone, and up to two of the others alone."""
    last = 0 if _needs_dense_examples(sample) else -1
    others = rng.sample(range(1, count), min(2, count - 1))
    mapped = [dict.fromkeys(range(count), 0), {0: last}, *({n: 0} for n in others)]
    return [[tuple(each.get(n) for n in range(count))] for each in mapped]


def _cases(sample, rng, function, tensors=None, **options):
    tensors = sample.tensors if tensors is None else tensors
    return [Case(function, tensors, dims, **options) for dims in layouts(sample, len(tensors), rng)]


def forward(sample, rng):
    return _cases(sample, rng, sample.forward)


def grad(sample, rng):
    def function(*tensors):
        loss = lambda *tensors: weighted_sum(sample.differentiable(*tensors))
        return list(torch.func.grad(loss, sample.wrt)(*tensors))

    def oracle(*tensors):
        function(*(x.clone() for x in tensors))  # what grad cannot do alone is not our failure
        inputs = [tensors[n].requires_grad_() for n in sample.wrt]
        loss = weighted_sum(sample.differentiable(*tensors))
        return list(torch.autograd.grad(loss, inputs, materialize_grads=True))

    return _cases(sample, rng, function, oracle=oracle)


def _in_place(sample):
    def function(*tensors):
        x, args, kwargs = sample.arguments(tensors)
        x = x.clone()
        return [sample.op.inplace_variant(x, *args, **kwargs), x]

    return function


def inplace(sample, rng):
    return _cases(sample, rng, _in_place(sample))


def out(sample, rng):
    if sample.op.name in ("fft.ihfftn", "fft.ihfft2"):
        return []  # over one dim, the plain call does not write its result
    make = rng.choice([torch.empty_like, lambda x: x.new_empty(0)])

    def function(*tensors):
        result = sample.call(*(x.clone() for x in tensors))
        targets = make(result) if torch.is_tensor(result) else tuple(map(make, result))
        sample.call(*tensors, out=targets)
        shapes = [[x.shape for x in sample.outputs(each)] for each in (targets, result)]
        assert shapes[0] == shapes[1], "out= was not resized"
        return sample.outputs(targets)

    return _cases(sample, rng, function)


def backward(sample, rng):
    if sample.op.name == "as_strided_scatter":
        return []  # given an offset, the loop reads the first example's gradient for all
    cases = _cases(sample, rng, sample.differentiable, wrt=sample.wrt)
    if sample.op.inplace_variant:
        cases += _cases(sample, rng, _in_place(sample), wrt=sample.wrt, note="in place")[:2]
    return cases


def jvp(sample, rng):
    count = len(sample.tensors)

    def function(*tensors):
        def of_primals(*primals):
            given = dict(zip(sample.wrt, primals))
            return sample.differentiable(*(given.get(n, tensors[n]) for n in range(count)))

        primals = tuple(tensors[n].clone() for n in sample.wrt)
        return pytree.tree_leaves(torch.func.jvp(of_primals, primals, tensors[count:]))

    tangents = [torch.randn_like(sample.tensors[n]) for n in sample.wrt]
    cases = _cases(sample, rng, function, sample.tensors + tangents)
    return cases[:3]


def tangent(sample, rng):
    """As in `jacfwd`: the primals are shared, and all tangents or one of them is mapped."""
    if not sample.wrt:
        return []
    case, count = jvp(sample, rng)[0], len(sample.wrt)
    alone = rng.randrange(count)
    layouts = [(0,) * count, tuple(-1 if n == alone else None for n in range(count))]
    return [replace(case, dims=[(None,) * len(sample.tensors) + dims]) for dims in layouts]


def cotangent(sample, rng):
    """As in `jacrev`: the operator ran once, before the map. Grad mode picks among formulas."""

    def of_primals(*primals):
        given = dict(zip(sample.wrt, primals))
        return sample.differentiable(*(given.get(n, x) for n, x in enumerate(sample.tensors)))

    try:
        outputs, pull = torch.func.vjp(of_primals, *(sample.tensors[n] for n in sample.wrt))
        seeds = [torch.randn_like(x) for x in outputs if x.layout == torch.strided]
    except (RuntimeError, ValueError):
        return []  # what vjp cannot do alone is not our failure
    if not outputs or len(seeds) < len(outputs):
        return []

    def function(with_graph, *cotangents):
        with torch.set_grad_enabled(with_graph):
            return list(pull(list(cotangents)))

    return [
        Case(partial(function, with_graph), seeds, [(dim,) * len(seeds)], note=f"{with_graph=}")
        for with_graph in (False, True)
        for dim in (0, -1)
    ]


def nested(sample, rng):
    count = len(sample.tensors)
    choices = (0,) if _needs_dense_examples(sample) else (0, -1)
    cases = [Case(sample.forward, sample.tensors, [(0,) * count] * 2, (2, 3))]
    for _ in range(3 if count > 1 else 1):
        dims = [[rng.choice([*choices, None, None]) for _ in range(count)] for _ in range(2)]
        for level in dims:
            level[rng.randrange(count)] = rng.choice(choices)
        cases.append(Case(sample.forward, sample.tensors, list(map(tuple, dims)), (2, 3)))
    return cases


def scalars(sample, rng):
    """Some of the tensors become 0-d, and of another dtype where there are several."""
    slots = [n for n, x in enumerate(sample.tensors) if x.numel() and x.dtype != torch.bool]
    dtypes = [torch.float64, torch.float16, torch.int64, torch.int16, torch.complex128]
    cases = []
    for chosen in [[n] for n in slots[:3]] + [slots] * (len(slots) > 1):
        for dtype in [torch.float64, rng.choice(dtypes[1:])] if len(slots) > 1 else [None]:
            tensors = list(sample.tensors)
            for n in chosen:
                tensors[n] = tensors[n].flatten()[0]
            odd = rng.choice(chosen)
            if dtype is not None:
                exact = not is_inexact(tensors[odd])
                tensors[odd] = tensors[odd].to(torch.int16 if exact else dtype)
            functions = [sample.forward] + [_in_place(sample)] * bool(sample.op.inplace_variant)
            alone = tuple(0 if n == odd else None for n in range(len(tensors)))
            for function in functions:
                note = "" if function is functions[0] else "in place"
                for dims in {
                    alone,
                    (0,) * len(tensors),
                    tuple(0 if d is None else None for d in alone),
                }:
                    if 0 in dims:
                        cases.append(Case(function, tensors, [dims], note=note))
    return cases


def indices(sample, rng):
    """Indices count from the end, or are out of range. vmap raises where the loop does."""
    if not sample.tensors[0].is_cpu:
        return []  # a device checks an index with an assertion that ends the process
    if re.search("ctc_loss|_segment_reduce", sample.op.name):
        return []  # the plain kernels check nothing, and read outside their tensors
    first, cases = sample.tensors[0], []
    slots = [n for n, x in enumerate(sample.tensors) if x.dtype == torch.int64 and x.numel()]
    sizes = sorted({size for x in sample.tensors if is_inexact(x) for size in x.shape})
    for n in slots[:2] if any(map(is_inexact, sample.tensors)) else ():
        index = sample.tensors[n]
        for shift in {-int(index.max()) - 1, *(-size for size in sizes[:3]), first.numel(), 1}:
            tensors = [index + shift if x is index else x for x in sample.tensors]
            cases += _cases(
                sample, rng, sample.forward, tensors, must_raise=True, note=f"{shift:+}"
            )
    return cases


def single(sample, rng):
    return _cases(sample, rng, sample.forward, sizes=(1,))


def empty(sample, rng):
    if _SIZED_BY_DATA.search(sample.op.name):
        return []
    return _cases(sample, rng, sample.forward, sizes=(0,))


def strided(sample, rng):
    def any_dim(tensor):
        return rng.randrange(tensor.ndim + 1)

    if _needs_dense_examples(sample):
        return []
    cases = _cases(sample, rng, sample.forward, strided=True)
    for case in cases:
        case.dims = [
            tuple(d if d is None else any_dim(x) for x, d in zip(case.tensors, case.dims[0]))
        ]
    return cases


def autocast(sample, rng):
    tensors = sample.tensors
    if "multi_head_attention" in sample.op.name:
        # With scores in the thousands, rounding would decide which key wins.
        tensors = [x / 8 if is_inexact(x) else x for x in tensors]
    lowered = [x.bfloat16() if x.dtype == torch.float32 else x for x in tensors]
    mixed = lowered[:1] + tensors[1:]
    cases = _cases(sample, rng, sample.forward, tensors, autocast=True)
    return cases + _cases(sample, rng, sample.forward, rng.choice([lowered, mixed]), autocast=True)


def scaling(sample, rng):
    return _cases(sample, rng, sample.forward, sizes=(2,), counted=True)[::2]


def kinks(sample, rng):
    """Whole numbers bring ties, zeros and the bounds of domains."""

    def rounded(x):
        return x.round().clamp(-3, 3) if x.is_floating_point() else x

    return [replace(x, tensors=list(map(rounded, x.tensors))) for x in backward(sample, rng)]


def compiled(cases):
    """Some of another mode's cases, since each takes a compilation."""

    def fewer(sample, rng):
        found = cases(sample, rng)
        return [
            replace(x, compiled=True) for x in found[:1] + rng.sample(found[1:], len(found) > 1)
        ]

    return fewer


@dataclass
class Mode:
    cases: Callable
    summary: str
    # The flag that an OpInfo entry needs for this mode.
    needs: str = "op"
    differentiates: bool = False
    any_dtype: bool = False
    # The one to take if the entry has it.
    dtype: torch.dtype = torch.float32


MODES = {
    "forward": Mode(forward, "the operator"),
    "grad": Mode(grad, "`torch.func.grad` inside the map", "supports_autograd", True),
    "inplace": Mode(inplace, "the in-place form", "inplace_variant"),
    "out": Mode(out, "`out=`, also resized", "supports_out"),
    "backward": Mode(backward, "autograd from outside the map", "supports_autograd", True),
    "jvp": Mode(jvp, "`torch.func.jvp` inside the map", "supports_forward_ad", True),
    "tangent": Mode(tangent, "`jvp` with only the tangent mapped", "supports_forward_ad", True),
    "cotangent": Mode(
        cotangent,
        "`vjp` with only the cotangent mapped",
        "supports_autograd",
        True,
        dtype=torch.float64,
    ),
    "nested": Mode(nested, "two levels, each tensor mapped by either or both"),
    "scalars": Mode(scalars, "0-d examples, with mixed dtypes"),
    "indices": Mode(indices, "negative and out-of-range indices"),
    "single": Mode(single, "one example"),
    "empty": Mode(empty, "no examples"),
    "strided": Mode(strided, "non-contiguous inputs, mapped at any dim"),
    "dtypes": Mode(forward, "bool, integer, complex and float64 inputs", any_dtype=True),
    "autocast": Mode(autocast, "autocast to bfloat16"),
    "scaling": Mode(scaling, "no more operators dispatched for 16 examples than for 4"),
    "compiled": Mode(compiled(forward), "`compile=True`"),
    "compiled_dtypes": Mode(compiled(forward), "`compile=True` on other dtypes", any_dtype=True),
    "compiled_indices": Mode(compiled(indices), "`compile=True`, with bad indices"),
    "compiled_inplace": Mode(compiled(inplace), "`compile=True`, in place", "inplace_variant"),
    "compiled_kinks": Mode(
        compiled(kinks), "autograd through a kernel, at whole numbers", "supports_autograd", True
    ),
    "compiled_backward": Mode(
        compiled(backward), "autograd through a kernel", "supports_autograd", True
    ),
}
