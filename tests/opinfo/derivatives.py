"""Compare our Jacobians, nested in every order, with finite differences and reverse mode.

    python -m tests.opinfo.derivatives --order 2

Each OpInfo sample becomes a function on a plane through its tensors. A derivative is judged where
finite differences show the function to be smooth, and is wrong if it is another number. An error
or a NaN, which singular points give, is listed but does not fail the sweep.
"""

import argparse
import itertools
import random
import sys
import warnings
from collections import Counter
from functools import partial

import torch
from torch.testing._internal import common_methods_invocations as opinfo

from batching import jacfwd, jacrev
from tests.opinfo.samples import Sample

STATUSES = ("skipped", "right", "convention", "nan", "raises", "wrong")
MODES = {"f": jacfwd, "r": jacrev}
_MOST_ELEMENTS = 300
# Their results are uninitialised or random, or their derivatives are not those of their values.
_NO_ORACLE = ("empty", "new_empty", "as_strided", "resize", "pca_lowrank", "svd_lowrank")
_NO_ORACLE += ("bfloat16", "half")

# Where the derivative that PyTorch defines is not that of the values, or there is none.
CONVENTIONS = {
    "the value moves in steps": ["nextafter"],
    "a kink that both axes of the plane miss": [
        *("copysign", "quantile", "nanquantile", "nn.functional.cosine_embedding_loss"),
        *("nn.functional.softshrink", "nn.functional.hardshrink", "to_sparse", "masked.median"),
    ],
    "some outputs have no gradient": [
        *("native_layer_norm", "native_batch_norm", "_native_batch_norm_legit"),
        *("_batch_norm_with_update", "linalg.lstsq"),
    ],
    "indices repeat": [f"nn.functional.max_unpool{n}d" for n in (1, 2, 3)],
}


def _with_zeros(x):
    return x.masked_fill(torch.rand(x.shape) < 0.3, 0)


def _like_identity(x):
    return torch.eye(*x.shape[-2:]).to(x).expand_as(x) if x.ndim > 1 else torch.ones_like(x)


# Formulas go wrong at zeros, at repeated values and over a wide range, where samples seldom are.
POINTS = {
    "given": lambda x: x,
    "zeros": _with_zeros,
    "identity": _like_identity,
    "wide": lambda x: x * 100,
}


def on_a_plane(sample, move):
    """The sample as a function from two numbers to two numbers."""
    origin = [move(x) if n in sample.wrt else x for n, x in enumerate(sample.tensors)]
    axes = {n: torch.randn(2, *origin[n].shape, dtype=origin[n].dtype) for n in sample.wrt}

    def function(t):
        moved = [x.clone() for x in origin]
        for n, axis in axes.items():
            moved[n] = origin[n] + t[0] * axis[0] + t[1] * axis[1]
        x, args, kwargs = sample.arguments(moved)
        result = sample.op.gradcheck_wrapper(sample.op.get_op(), x, *args, **kwargs)
        outputs = [y for y in sample.outputs(sample.finish(result)) if y.is_floating_point()]
        flat = torch.cat([y.flatten() for y in outputs])
        return torch.arange(2 * len(flat)).view(2, -1).to(flat).cos() @ flat

    return function


def differences(function):
    """The Jacobian at the origin, or None if the two sides or two step sizes disagree on it."""
    at = lambda t: function(t).detach()
    centre, estimates = at(torch.zeros(2).double()), []
    for step in (1e-6, -1e-6, 1e-5):
        columns = [4 * at(t) - at(2 * t) - 3 * centre for t in torch.eye(2).double() * step]
        estimates.append(torch.stack(columns, -1) / (2 * step))
    smooth = all(is_close(each, estimates[0], 1e-5) for each in estimates)
    return estimates[0] if smooth else None


def is_close(got, want, tol):
    return bool((got - want).abs().max() <= tol * (1 + want.abs().max()))


def is_as_in_reverse_mode(got, function, order):
    """Whether PyTorch's plain reverse mode gives the same."""
    for _ in range(order):
        function = partial(torch.autograd.functional.jacobian, function, create_graph=True)
    try:
        return torch.allclose(got, function(torch.zeros(2).double()), 1e-4, 1e-6)
    except RuntimeError:
        return False


def nested(function, modes):
    """The derivative by a word such as "fr", outermost mode first."""
    for mode in reversed(modes):
        function = MODES[mode](function, fallback="allow")
    return function


def verdicts(function, most_order, has_convention):
    origin, lower = torch.zeros(2).double(), function
    for order in range(1, most_order + 1):
        try:
            want = differences(lower)
        except Exception:
            return
        if want is None:
            return
        trusted = None
        for modes in map("".join, itertools.product(MODES, repeat=order)):
            try:
                got = nested(function, modes)(origin)
            except Exception as error:
                yield modes, "raises", " ".join(str(error).split())[:90]
                continue
            if is_close(got, want, 1e-4):
                trusted = modes
                yield modes, "right", ""
            elif got.isnan().any():
                yield modes, "nan", ""
            elif has_convention and is_as_in_reverse_mode(got, function, order):
                yield modes, "convention", ""
            else:
                yield modes, "wrong", f"{got.flatten()[0]:.5g} for {want.flatten()[0]:.5g}"
        if trusted is None:
            return
        lower = nested(function, trusted)


def judge(op, options):
    """For each word of modes, the worst verdict on an entry."""
    torch.manual_seed(options.seed)
    samples = [Sample(op, x) for x in op.sample_inputs("cpu", torch.float64, True, set_seed=False)]
    sizes = [sum(each.tensors[n].numel() for n in each.wrt) for each in samples]
    small = [n for n, size in enumerate(sizes) if 1 < size <= _MOST_ELEMENTS]
    small = random.Random(options.seed).sample(small, min(options.samples, len(small)))
    has_convention = any(op.name in names for names in CONVENTIONS.values())
    worst = {}
    for n, point in itertools.product(small, options.points):
        function = on_a_plane(samples[n], POINTS[point])
        for modes, status, detail in verdicts(function, options.order, has_convention):
            if STATUSES.index(status) > STATUSES.index(worst.get((modes, point), ("skipped",))[0]):
                worst[modes, point] = status, f"sample {n}: {detail}"
    return worst


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="entries, by name")
    parser.add_argument("--order", type=int, default=2, help="the highest derivative")
    parser.add_argument("--points", nargs="+", choices=POINTS, default=list(POINTS))
    parser.add_argument("--samples", type=int, default=3, help="most samples of an entry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every", type=int, default=1, help="take one entry in so many")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    # OpInfo reseeds around random operators, and would then pass them for smooth functions.
    opinfo.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    counts = Counter()
    for number, op in enumerate(opinfo.op_db):
        chosen = {op.name, op.full_name} & set(options.only or [op.name])
        usable = op.supports_autograd and torch.float64 in op.supported_backward_dtypes("cpu")
        if not chosen or not usable or (number + options.seed) % options.every:
            continue
        worst = {} if op.name.startswith(_NO_ORACLE) else judge(op, options)
        status = max((each for each, _ in worst.values()), key=STATUSES.index, default="skipped")
        counts[status] += 1
        if status in ("nan", "raises", "wrong"):
            cases = [key for key in worst if worst[key][0] == status]
            by_point = [
                f"{point}:{','.join(modes for modes, at in cases if at == point)}"
                for point in dict.fromkeys(point for _, point in cases)
            ]
            print(op.full_name, status, *by_point, worst[cases[0]][1], sep="\t", flush=True)
    print(*(f"{status}={counts[status]}" for status in STATUSES))
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
