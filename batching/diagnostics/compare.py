"""Runs a mapped function beside the loop, and describes the first difference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core.errors import describe
from batching.core.internals import modes
from batching.core.values import trees
from batching.kernels import precision

Run = Callable[[], Any]

# A gradient that is zero but for rounding is judged by this share of the largest one beside it.
_SHARE_OF_LARGEST = 0.1


class _Coarsest(modes.Mode):
    """Notes the lowest precision that a run computes in, which its results' dtypes may not show."""

    epsilon = 0.0

    def handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.proceed(func, args, kwargs)
        if isinstance(result, Tensor) and result.dtype in precision.HALVES:
            self.epsilon = max(self.epsilon, torch.finfo(result.dtype).eps)
        return result


def difference(mapped: Run, looped: Run, are_gradients: bool = False) -> str | None:
    """None if they agree. Values are left out where the loop draws random numbers."""
    before, coarsest = _random_states(), _Coarsest()
    want = modes.call_under(coarsest, looped)
    is_random = not all(map(torch.equal, before, _random_states()))
    try:
        got = mapped()
    except Exception as error:
        return f"it raises {type(error).__name__} where the loop does not: {error}"
    (got_leaves, got_tree), (want_leaves, want_tree) = map(_flatten, (got, want))
    order = trees.align(want_tree, got_tree)
    if order is None:
        return f"its outputs are {trees.paths(got_tree)}, and the loop's {trees.paths(want_tree)}"
    pairs = [(got_leaves[n], leaf) for n, leaf in zip(order, want_leaves)]
    paths, floors = trees.paths(want_tree), dict[str, float]()
    parents = [path.rpartition("[")[0] for path in paths]
    for parent, leaf in zip(parents, want_leaves) if are_gradients else ():
        floors[parent] = max(floors.get(parent, 0), _SHARE_OF_LARGEST * _largest(leaf))
    for path, parent, (ours, theirs) in zip(paths, parents, pairs):
        problem = _kinds(ours, theirs)
        if not (problem or is_random):
            problem = _values(ours, theirs, coarsest.epsilon, floors.get(parent, 0))
        if problem:
            return f"output{path} {problem}"
    tensors = [pair for pair in pairs if isinstance(pair[1], Tensor)]
    return None if is_random else _gradients(tensors, coarsest.epsilon)


def _flatten(result: object) -> tuple[list[Any], trees.Tree | None]:
    """A module is compared by its state."""
    leaves, tree = trees.flatten(result)
    states = [dict(x.state_dict()) if isinstance(x, torch.nn.Module) else x for x in leaves]
    return trees.flatten(trees.unflatten(tree, states))


def _random_states() -> list[Tensor]:
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    mps = [torch.mps.get_rng_state()] if torch.mps.is_available() else []
    return [torch.get_rng_state(), *cuda, *mps]


def _kinds(got: object, want: object) -> str | None:
    if not (isinstance(got, Tensor) and isinstance(want, Tensor)):
        plain = want is None or isinstance(want, (str, int, float))
        same = type(got) is type(want) and (not plain or got == want)
        return None if same else f"is {describe(got)}, and {describe(want)} in the loop"
    if got.shape != want.shape:
        return f"has the shape {list(got.shape)}, and {list(want.shape)} in the loop"
    if got.dtype != want.dtype:
        return f"has the dtype {got.dtype}, and {want.dtype} in the loop"
    return None


def _largest(value: object) -> float:
    if not (isinstance(value, Tensor) and value.numel() and _is_inexact(value)):
        return 0
    return float(value.detach().to_dense().abs().nan_to_num(0, 0).max())


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _values(got: object, want: object, epsilon: float, floor: float) -> str | None:
    """`epsilon` is that of the computation, and `floor` the least size to measure errors by."""
    if not (isinstance(got, Tensor) and isinstance(want, Tensor) and want.numel()):
        return None
    got, want = got.detach().to_dense(), want.detach().to_dense()
    if _is_inexact(want):
        if want.dtype.to_real() == torch.float32:
            epsilon = max(epsilon, precision.float32_epsilon(want.device))
        # Batched kernels add in another order, so errors scale with the largest values.
        tolerance = max(epsilon, torch.finfo(want.dtype).eps) ** 0.6
        scale = max(floor, _largest(want))
        wrong = ~torch.isclose(got, want, tolerance, 0.1 * tolerance * scale + tolerance**2, True)
    else:
        wrong = got != want
    if not wrong.any():
        return None
    where = tuple(wrong.nonzero()[0].tolist())
    return (
        f"has other values in {int(wrong.sum())} of {wrong.numel()} places: at {list(where)} it is "
        f"{got[where].item()}, and {want[where].item()} in the loop"
    )


def _gradients(pairs: list[tuple[Tensor, Tensor]], epsilon: float) -> str | None:
    pairs = [(got, want) for got, want in pairs if want.requires_grad]
    sources = _sources([want for _, want in pairs])
    if not sources:
        return None
    generator = torch.Generator().manual_seed(0)
    seeds = [
        torch.randn(x.shape, generator=generator, dtype=x.dtype, device="cpu").to(x.device)
        for x, _ in pairs
    ]

    def gradients(outputs: tuple[Tensor, ...]) -> Sequence[Tensor]:
        live = [(x, seed) for x, seed in zip(outputs, seeds) if x.requires_grad]
        if not live:
            return [torch.zeros_like(source) for source in sources]
        outputs, weights = zip(*live)
        return torch.autograd.grad(
            outputs, sources, weights, retain_graph=True, materialize_grads=True
        )

    ours, theirs = zip(*pairs)
    want = gradients(theirs)
    try:
        got = gradients(ours)
    except Exception as error:
        return f"its backward pass raises {type(error).__name__} where the loop's does not: {error}"
    floor = _SHARE_OF_LARGEST * max(map(_largest, want))
    for source, a, b in zip(sources, got, want):
        if problem := _kinds(a, b) or _values(a, b, epsilon, floor):
            return f"the gradient of {describe(source)} {problem}"
    return None


def _sources(outputs: list[Tensor]) -> list[Tensor]:
    """The leaves of the outputs' graph: arguments, and parameters that a closure holds."""
    pending: list[torch.autograd.graph.Node | None] = [output.grad_fn for output in outputs]
    seen, found = set(), []
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            found += [node.variable] if hasattr(node, "variable") else []
            pending += [after for after, _ in node.next_functions]
    return found
