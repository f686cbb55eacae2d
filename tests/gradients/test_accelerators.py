"""What a CUDA graph forbids, looked for on the meta device, where an accelerator's code runs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from batching import clipped_grad_sum, factored_grad, per_sample_grad, per_sample_grad_norm
from tests.gradients.zoo import build


class Transfers(TorchDispatchMode):
    """Operators that take data between host and device. A meta tensor raises if it is read."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if torch.is_tensor(x)]
        if any(x.is_meta for x in tensors) and any(x.is_cpu and x.ndim for x in tensors):
            self.found.append(func)
        return result


@pytest.mark.parametrize("chunk_size", ["auto", 3])
@pytest.mark.parametrize("kind", ["gpt2", "bert", "mixtral", "convnext"])
def test_a_warm_call_moves_nothing_between_host_and_device(kind, chunk_size):
    model, loss, batch = build(kind, dropout=True)
    model.to("meta", torch.bfloat16)
    batch = {
        key: x.to("meta", torch.bfloat16 if x.is_floating_point() else None)
        for key, x in batch.items()
    }
    clipped = lambda *args, **options: clipped_grad_sum(*args, 1.0, nonfinite="zero", **options)
    for make in per_sample_grad, per_sample_grad_norm, clipped, factored_grad:
        function = make(loss, model, chunk_size=chunk_size, fallback="error", return_losses=True)
        function(batch)
        with Transfers() as transfers:
            assert function(batch)[1].is_meta
        assert transfers.found == []
