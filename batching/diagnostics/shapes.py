"""`eval_shape`: the shapes and dtypes of a function's outputs, with nothing computed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.core.errors import name_of, user_place
from batching.core.levels import state
from batching.core.values import trees
from batching.rules.dispatch import loader


class TensorShape:
    """What is known of an output. A size that depends on the data is a `torch.SymInt`.

    `max_shape` has each size's upper bound, or None where there is none.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.shape = tensor.shape
        self.dtype = tensor.dtype
        self.device = tensor.device
        self.max_shape = tuple(map(_upper_bound, tensor.shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        sizes = [
            str(size) if isinstance(size, int) or most is None else f"{size} <= {most}"
            for size, most in zip(self.shape, self.max_shape)
        ]
        return f"{str(self.dtype).removeprefix('torch.')}[{', '.join(sizes)}]"


def _upper_bound(size: Any) -> int | None:
    if isinstance(size, int):
        return size
    upper = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(upper) if upper.is_finite and float(upper) < 2**62 else None


def eval_shape(func: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """The function's outputs, with a `TensorShape` for each tensor. Nothing is computed or changed.

    An input too large for memory can be a meta tensor, or an expanded one. A meta tensor is taken
    to be on the device of the other arguments.

    >>> import torch
    >>> from batching import eval_shape
    >>> eval_shape(lambda x: {"gram": x @ x.T}, torch.empty(10**6, 8, device="meta"))
    {'gram': float32[1000000, 1000000]}
    >>> eval_shape(lambda x: x[x > 0], torch.ones(3, 4)).max_shape
    (12,)
    """
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    from batching.core.internals.fakes import Fakes, needs_data, quietly

    if not callable(func):
        raise TypeError(f"eval_shape: expected a function, but got {type(func).__name__}.")
    loader.load()
    try:
        leaves, tree = trees.flatten((args, kwargs))
    except trees.TreeMismatch as mismatch:
        raise ValueError(f"eval_shape: an argument {mismatch.problem}. {mismatch.cure}") from None
    owner = func.parameters() if isinstance(func, torch.nn.Module) else ()
    tensors = [*(leaf for leaf in leaves if isinstance(leaf, Tensor)), *owner]
    device = next((x.device for x in tensors if not x.is_meta), torch.get_default_device())
    fakes = Fakes(device, allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    before = state.shapes_only
    try:
        state.shapes_only = True
        with quietly():
            given = [fakes.stand_in(x) if isinstance(x, Tensor) else x for x in leaves]
            args, kwargs = trees.unflatten(tree, given)
            with fakes:
                result = func(*args, **kwargs)
    except Exception as error:
        if not needs_data(error):
            raise
        raise RuntimeError(
            f"eval_shape({name_of(func)}): the code at {user_place(error.__traceback__)} needs the "
            f"values of a tensor, and there are none. Use torch.where there, or call the function "
            f"on a small input."
        ) from error
    finally:
        state.shapes_only = before
    leaves, tree = trees.flatten(result)
    return trees.unflatten(tree, [TensorShape(x) if isinstance(x, Tensor) else x for x in leaves])
