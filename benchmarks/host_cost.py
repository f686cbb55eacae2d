"""What an accelerator would wait for, measured without one.

The models are deep and very narrow, so their time is nearly all Python and dispatch. A launch is an
operator that computes something, and a wait is one that needs a value on the host.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import batching
from batching.kernels import precision
from benchmarks import harness

BASE = "ordinary"
NARROW = {"hidden_size": 16, "num_hidden_layers": 12, "num_attention_heads": 2, "vocab_size": 64}
MODELS = {
    "gpt2": ("CausalLM", {}),
    "bert": ("MaskedLM", {"intermediate_size": 32}),
    "llama": ("CausalLM", {"intermediate_size": 32, "num_key_value_heads": 1}),
}
# The most time and launches, as multiples of the ordinary gradient's.
CEILINGS = {"norms": (2.5, 1.6), "clipped sum": (2.5, 1.9)}
_WAITS = "_local_scalar_dense", "nonzero", "unique", "masked_select", "equal"

Call = Callable[[], object]


class Count(TorchDispatchMode):
    launches = waits = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.name()
        self.launches += not (func.is_view or "empty" in name or "_unsafe_view" in name)
        self.waits += any(part in name for part in _WAITS)
        return func(*args, **(kwargs or {}))


class Reads(TorchFunctionMode):
    """These wait too, and call no operator."""

    def __init__(self, count: Count) -> None:
        self.count = count

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count.waits += func in (Tensor.tolist, Tensor.numpy, Tensor.__array__)
        return func(*args, **(kwargs or {}))


def workload(kind: str) -> tuple[nn.Module, Callable[..., Tensor], tuple[Tensor, Tensor]]:
    """A model in training mode, so with dropout, its loss, and a padded batch."""
    import transformers

    transformers.logging.set_verbosity_error()
    head, sizes = MODELS[kind]
    config = transformers.AutoConfig.for_model(kind, **NARROW, **sizes)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).train()
    ids = torch.randint(64, (4, 8))
    mask = (torch.arange(8) < torch.tensor([[8], [7], [5], [8]])).long()

    def loss(ids: Tensor, mask: Tensor) -> Tensor:
        return model(ids, attention_mask=mask, labels=ids).loss

    return model, loss, (ids, mask)


def calls_of(kind: str) -> dict[str, Call]:
    model, loss, (ids, mask) = workload(kind)
    norms = batching.per_sample_grad_norm(loss, model, fallback="error")
    clipped = batching.clipped_grad_sum(loss, model, 1.0, fallback="error")
    return {
        BASE: lambda: torch.autograd.grad(loss(ids, mask), [*model.parameters()]),
        "norms": lambda: norms(ids, mask),
        "clipped sum": lambda: clipped(ids, mask),
    }


def counted(call: Call) -> Count:
    """Of a warm call, without the checks of rounding that only a CPU makes."""
    with mock.patch.object(precision, "is_readable", lambda tensor: False):
        call()
        with Count() as count:
            call()
        with Reads(count):
            call()
    return count


def seconds(call: Call) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=41, help="timings of each call")
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    ratio = f"× {BASE}"
    harness.print_header("model", "call", "time", ratio, "launches", ratio, "waits", "target")
    for kind in MODELS:
        calls = calls_of(kind)
        counts = {name: counted(call) for name, call in calls.items()}
        times = [{name: seconds(call) for name, call in calls.items()} for _ in range(rounds)]
        for name, count in counts.items():
            slower = statistics.median(each[name] / each[BASE] for each in times)
            more, verdict = count.launches / counts[BASE].launches, ""
            if name != BASE:
                most_time, most_launches = CEILINGS[name]
                met = slower <= most_time and more <= most_launches
                met = met and count.waits <= counts[BASE].waits
                verdict = f"{most_time}, {most_launches}, no more waits: "
                verdict += "met" if met else "MISSED"
            duration = harness.duration(statistics.median(each[name] for each in times))
            cells = duration, f"{slower:.2f}", str(count.launches), f"{more:.2f}", str(count.waits)
            harness.print_row([kind, name, *cells, verdict])


if __name__ == "__main__":
    main()
