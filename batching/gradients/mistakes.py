"""Mistakes that would give plausible numbers, and the words for them."""

import sys
import warnings

from torch import nn

from batching.core.errors import user_place

BATCH_NORM = (
    "the model has batch norm in training mode. Each example is normalised alone, and the running "
    "statistics do not move. Call model.eval(), or use GroupNorm."
)
ALL_FROZEN = (
    "the loss reaches no parameter, since the model has none that requires grad. Unfreeze those to "
    "train, with requires_grad_(True)."
)
NOT_REACHED = (
    "the loss reaches no parameter of the model, so every gradient is zero. The likely causes: the "
    "loss calls a copy of the model, runs it under torch.no_grad(), applies detach() or item() to "
    "its output, or uses only parameters that are frozen or that `parameters` leaves out."
)


def unmapped_list(name: str, size: int) -> str:
    return (
        f"{name} has {size} entries, one for each example, but only tensors are mapped, so every "
        f"example would get all of it. To map it, pass batching.each({name}) or "
        f"torch.tensor({name}). If it is meant for all the examples, pass batching.shared({name})."
    )


def replicas_differ(name: str, rank: int) -> str:
    return (
        f"{name} differs between ranks 0 and {rank}, so the sum mixes gradients of different "
        f"models. Build the model from one seed on every rank, or wrap it in "
        f"DistributedDataParallel, which copies the first rank's weights."
    )


def refuse_opacus(owner: str, modules: list[nn.Module]) -> None:
    # Opacus leaves this list on the module that it hooks, whether or not it also wraps it.
    if "opacus" in sys.modules and any(
        isinstance(module, sys.modules["opacus"].grad_sample.AbstractGradSampleModule)
        or vars(module).get("autograd_grad_sample_hooks")
        for module in modules
    ):
        raise TypeError(
            f"{owner}: Opacus has wrapped or hooked the model, to compute per-sample gradients of "
            f"its own. Skip make_private and GradSampleModule, and use the plain model and a plain "
            f"optimizer; wrapped.to_standard_module() gives the model back. Take only "
            f"DPDataLoader and an accountant from Opacus."
        )


class Warner:
    """Gives each kind of warning once for a gradient function, at the user's line."""

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self.given: set[str] = set()

    def warn(self, kind: str, text: str) -> None:
        if kind not in self.given:
            warnings.warn_explicit(f"{self.owner}: {text}", UserWarning, *user_place())
            self.given.add(kind)
