"""`shared`, for values that no `in_dims` can reach."""

from batching.core import pickles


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
