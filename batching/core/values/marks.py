"""`shared` and `each`, for values that no `in_dims` can describe."""

from collections.abc import Iterable, Mapping, Set

from batching.core import pickles
from batching.core.errors import describe


class Shared:
    """A value in a batch that every example gets whole."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __reduce__(self) -> tuple[object, ...]:
        return shared, (self.value,)

    def __repr__(self) -> str:
        return f"shared({self.value!r})"


@pickles.public
def shared(value: object) -> Shared:
    """Mark a value that would be mapped, such as an entry of a batch, as the same for all.

    The function receives `value` itself, uncut.

    Example:
        >>> import torch
        >>> from batching import per_sample_grad_norm, shared
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> def loss(batch):
        ...     return model(batch["x"]).sum() / batch["count"]
        >>> batch = {"x": torch.tensor([[6.0, 8], [0, 2]]), "count": shared(torch.tensor(2))}
        >>> per_sample_grad_norm(loss, model)(batch)
        tensor([5., 1.])
    """
    return value if isinstance(value, Shared) else Shared(value)


class Each:
    """Values of which every example gets its own."""

    def __init__(self, items: tuple[object, ...]) -> None:
        self.items = items

    def __reduce__(self) -> tuple[object, ...]:
        return each, (self.items,)

    def __repr__(self) -> str:
        return f"each(<{len(self.items)} items>)"


@pickles.public
def each(items: Iterable[object]) -> Each:
    """Map over a Python list: example `i` gets `items[i]`.

    The items may be modules, numbers, strings, tensors of any shapes, or containers of those. Those
    of one form run together. Gradients, and changes made by the function, reach the items.

    Example:
        >>> import torch
        >>> from batching import each, vmap
        >>> models = [torch.nn.Linear(3, 2) for _ in range(8)]
        >>> vmap(lambda model, x: model(x), (0, None))(each(models), torch.ones(3)).shape
        torch.Size([8, 2])
    """
    if isinstance(items, Each):
        return items
    if isinstance(items, (str, bytes, Mapping, Set)) or not isinstance(items, Iterable):
        raise TypeError(
            f"each: expected a list with an item for every example, but got {describe(items)}. "
            f"Put the items in a list, in the order of the examples."
        )
    return Each(tuple(items))
