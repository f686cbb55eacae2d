"""Runs a mapped function beside the loop, and describes the first difference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.core.errors import describe
from batching.core.values import trees

Run = Callable[[], Any]


def difference(mapped: Run, looped: Run) -> str | None:
    """None if they agree. Values are left out where the loop draws random numbers."""
    before = _random_states()
    want = looped()
    is_random = not all(map(torch.equal, before, _random_states()))
    try:
        got = mapped()
    except Exception as error:
        return f"it raises {type(error).__name__} where the loop does not: {error}"
    (got_leaves, got_tree), (want_leaves, want_tree) = trees.flatten(got), trees.flatten(want)
    order = trees.align(want_tree, got_tree)
    if order is None:
        return f"its outputs are {trees.paths(got_tree)}, and the loop's {trees.paths(want_tree)}"
    pairs = [(got_leaves[n], leaf) for n, leaf in zip(order, want_leaves)]
    for path, (ours, theirs) in zip(trees.paths(want_tree), pairs):
        if problem := _leaves(ours, theirs, not is_random):
            return f"output{path} {problem}"
    return None if is_random else _gradients([p for p in pairs if isinstance(p[1], Tensor)])


def _random_states() -> list[Tensor]:
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *cuda]


def _leaves(got: Any, want: Any, values: bool) -> str | None:
    if not (isinstance(got, Tensor) and isinstance(want, Tensor)):
        plain = want is None or isinstance(want, (str, int, float))
        same = type(got) is type(want) and (not plain or got == want)
        return None if same else f"is {describe(got)}, and {describe(want)} in the loop"
    if got.shape != want.shape:
        return f"has the shape {list(got.shape)}, and {list(want.shape)} in the loop"
    if got.dtype != want.dtype:
        return f"has the dtype {got.dtype}, and {want.dtype} in the loop"
    if not values or want.numel() == 0:
        return None
    got, want = got.detach().to_dense(), want.detach().to_dense()
    if want.is_floating_point() or want.is_complex():
        # Batched kernels add in another order, so errors scale with the largest values.
        tolerance = torch.finfo(want.dtype).eps ** 0.6
        scale = float(want.abs().nan_to_num(0, 0).max())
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


def _gradients(pairs: list[tuple[Tensor, Tensor]]) -> str | None:
    pairs = [(got, want) for got, want in pairs if want.requires_grad]
    sources = _sources([want for _, want in pairs])
    if not sources:
        return None
    generator = torch.Generator().manual_seed(0)
    seeds = [
        torch.randn(x.shape, generator=generator, dtype=x.dtype).to(x.device) for x, _ in pairs
    ]

    def gradients(outputs: tuple[Tensor, ...]) -> Any:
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
    for source, a, b in zip(sources, got, want):
        if problem := _leaves(a, b, True):
            return f"the gradient of {describe(source)} {problem}"
    return None


def _sources(outputs: list[Tensor]) -> list[Tensor]:
    """The leaves of the outputs' graph: arguments, and parameters that a closure holds."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen, found = set(), []
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            found += [node.variable] if hasattr(node, "variable") else []
            pending += [after for after, _ in node.next_functions]
    return found
