"""A whole step of DP-SGD: clipping, noise and the optimizer, beside Opacus and opake.

Each contender trains its own copy of the model. It is checked against the loop with the noise off,
and timed with the noise on. The learning rate is 0, so that every step does the same work.
"""

import copy
import functools
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import batching
from benchmarks import gradient_peers as peers
from benchmarks import harness, workloads
from benchmarks.harness import OURS, Case
from benchmarks.workloads import Workload

NOISE = 1.0

Step = Callable[[], list[Tensor]]
MakeStep = Callable[[nn.Module, Tensor, Tensor, float], Step]


class LoraBert(nn.Module):
    """The shape of MiniLM-L6, with adapters on every linear layer. Token 0 is padding."""

    def __init__(self) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import BertConfig, BertForSequenceClassification

        super().__init__()
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
        drops = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        bert = BertForSequenceClassification(BertConfig(**sizes, **drops, num_labels=10))
        lora = LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
        self.bert = get_peft_model(bert, lora)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.bert(tokens, attention_mask=tokens != 0).logits


def lora() -> Workload:
    padding = torch.arange(32) >= torch.linspace(8, 32, 32).round()[:, None]
    tokens = torch.randint(1, 30000, (32, 32)).masked_fill(padding, 0)
    return LoraBert(), tokens, torch.randint(10, (32,))


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def stepping(parameters: dict[str, nn.Parameter], backward: Callable[[], object]) -> Step:
    optimizer = torch.optim.SGD(parameters.values(), lr=0)

    def step() -> list[Tensor]:
        optimizer.zero_grad()
        backward()
        optimizer.step()
        return [parameter.grad for parameter in parameters.values()]

    return step


def ordinary(model: nn.Module, x: Tensor, y: Tensor, noise: float) -> Step:
    return stepping(trainable(model), lambda: F.cross_entropy(model(x), y).backward())


def loop(model: nn.Module, x: Tensor, y: Tensor, noise: float) -> Step:
    parameters = list(trainable(model).values())

    def backward() -> None:
        totals = [noise * peers.MAX_NORM * torch.randn_like(p) for p in parameters]
        for one, label in zip(x.split(1), y.split(1)):
            grads = torch.autograd.grad(F.cross_entropy(model(one), label), parameters)
            norm = torch.stack([grad.norm() for grad in grads]).norm()
            torch._foreach_add_(totals, grads, alpha=min(1, peers.MAX_NORM / float(norm)))
        for parameter, total in zip(parameters, totals):
            parameter.grad = total / len(x)

    return stepping(trainable(model), backward)


def ours(model: nn.Module, x: Tensor, y: Tensor, noise: float) -> Step:
    def loss(x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(model(x), y)

    backward = batching.private_backward(
        loss, model, peers.MAX_NORM, noise, len(x), fallback="error"
    )
    return stepping(trainable(model), lambda: backward(x, y))


def opacus(mode: str, model: nn.Module, x: Tensor, y: Tensor, noise: float) -> Step:
    from opacus import PrivacyEngine
    from torch.utils.data import DataLoader, TensorDataset

    twin, parameters = peers.for_opacus(model)
    parameters = [parameter for parameter in parameters.values() if parameter.requires_grad]
    criterion = nn.CrossEntropyLoss()
    wrapped, optimizer, *others = PrivacyEngine().make_private(
        module=twin,
        optimizer=torch.optim.SGD(parameters, lr=0),
        criterion=criterion,
        data_loader=DataLoader(TensorDataset(x, y), batch_size=len(x)),
        noise_multiplier=noise,
        max_grad_norm=peers.MAX_NORM,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    criterion = others[0] if mode == "ghost" else criterion

    def step() -> list[Tensor]:
        criterion(wrapped(x), y).backward()
        optimizer.step()
        grads = [parameter.grad for parameter in parameters]
        optimizer.zero_grad(set_to_none=True)
        return grads

    return step


def opake(model: nn.Module, x: Tensor, y: Tensor, noise: float) -> Step:
    from opake.dpsgd.clipping import clipped_grad
    from opake.dpsgd.noise import gaussian_noise
    from opake.random import key

    recurrent = peers.for_torch_vmap(model)
    parameters = trainable(model)
    values = {name: parameter.detach() for name, parameter in parameters.items()}

    def loss(values: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(torch.func.functional_call(model, values, x[None]), y[None])

    clip, clip_state = clipped_grad(
        loss, clipping_norm=peers.MAX_NORM, normalize_by=len(x), batch_argnums=(1, 2)
    )
    add_noise, noise_state = gaussian_noise(noise_multiplier=noise, key=key(0))

    def backward() -> None:
        nonlocal clip_state, noise_state
        with torch.backends.mkldnn.flags(enabled=not recurrent, allow_tf32=None):
            clipped, clip_state = clip(values, x, y, state=clip_state)
        noised, noise_state = add_noise(clipped, noise_state)
        for name, grad in noised.pytree.items():
            parameters[name].grad = grad

    return stepping(parameters, backward)


# The harness runs a contender with "torch.func" in its name in a process of its own.
CONTENDERS: dict[str, MakeStep] = {
    "step without privacy": ordinary,
    OURS: ours,
    "Opacus hooks": functools.partial(opacus, "hooks"),
    "Opacus ghost": functools.partial(opacus, "ghost"),
    "opake (torch.func)": opake,
}


def checked_then_noisy(make: MakeStep, model: nn.Module, x: Tensor, y: Tensor) -> Step:
    """The harness checks the first call, which alone has no noise, and does not time it."""
    steps: list[Step] = []

    def step() -> list[Tensor]:
        if not steps:
            steps.append(make(copy.deepcopy(model), x, y, NOISE))
            return [len(x) * grad for grad in make(copy.deepcopy(model), x, y, 0)()]
        return steps[0]()

    return step


def case(make_workload: Callable[[], Workload]) -> Case:
    workload = make_workload()
    contenders = {name: checked_then_noisy(make, *workload) for name, make in CONTENDERS.items()}
    targets = {name: 1.0 for name in contenders if name.startswith(("Opacus", "opake"))}
    reference = checked_then_noisy(loop, *workload)
    return Case(reference, contenders, targets, tol=1e-3, unchecked=("step without privacy",))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    all_workloads = {**workloads.WORKLOADS, "lora": lora}
    harness.main({name: functools.partial(case, make) for name, make in all_workloads.items()})
