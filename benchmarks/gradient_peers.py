"""Per-sample gradients, norms and clipped sums by a loop, `torch.vmap`, Opacus and JAX.

Each function takes a kind ("gradients", "norms" or "clipped") and a workload, and returns a call.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import workloads

Call = Callable[[], Any]

MAX_NORM = 1.0


def summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum")


def _norms(grads: dict[str, Tensor]) -> Tensor:
    return torch.stack([rows.flatten(1).norm(dim=1) for rows in grads.values()]).norm(dim=0)


def finish(kind: str, grads: dict[str, Tensor]) -> Any:
    if kind != "clipped":
        return grads if kind == "gradients" else _norms(grads)
    factors = (MAX_NORM / _norms(grads)).clamp(max=1)
    return {name: torch.tensordot(factors, rows, 1) for name, rows in grads.items()}


def loop(kind: str, model: nn.Module, x: Tensor, y: Tensor) -> Call:
    names, parameters = zip(*model.named_parameters())

    def call() -> Any:
        rows, total = [], {name: torch.zeros_like(p) for name, p in zip(names, parameters)}
        for one, label in zip(x.split(1), y.split(1)):
            grads = torch.autograd.grad(summed_loss(model(one), label), parameters)
            found = finish(kind, {name: grad[None] for name, grad in zip(names, grads)})
            if kind == "clipped":
                torch._foreach_add_(list(total.values()), list(found.values()))
            else:
                rows.append(found)
        if kind == "gradients":
            return {name: torch.cat([row[name] for row in rows]) for name in names}
        return torch.cat(rows) if kind == "norms" else total

    return call


def _with_mapped_state(layer: nn.RNNBase, args: tuple[Tensor]) -> tuple[Tensor, Any]:
    """torch.vmap fails on the shared zeros that a recurrent layer would start from."""
    zeros = args[0].new_zeros(layer.num_layers, 1, layer.hidden_size)
    return args[0], (zeros, zeros) if isinstance(layer, nn.LSTM) else zeros


def for_torch_vmap(model: nn.Module) -> bool:
    """Give the model's recurrent layers a mapped state, and say whether it has any."""
    recurrent = [layer for layer in model.modules() if isinstance(layer, nn.RNNBase)]
    for layer in recurrent:
        layer.register_forward_pre_hook(_with_mapped_state)
    return bool(recurrent)


def torch_vmap(kind: str, model: nn.Module, x: Tensor, y: Tensor) -> Call:
    model = copy.deepcopy(model)
    recurrent = for_torch_vmap(model)
    values = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def loss(values: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return summed_loss(torch.func.functional_call(model, values, x[None]), y[None])

    grads = torch.vmap(torch.func.grad(loss), (None, 0, 0))

    def call() -> Any:
        # The fused recurrent kernel has no batching rule; its decomposition has.
        with torch.backends.mkldnn.flags(enabled=not recurrent, allow_tf32=None):
            return finish(kind, grads(values, x, y))

    return call


def for_opacus(model: nn.Module) -> tuple[nn.Module, dict[str, Any]]:
    """A copy with Opacus's own recurrent layers, and its parameters under the original names."""
    from opacus.layers import DPGRU, DPLSTM

    twin = copy.deepcopy(model)
    for name, layer in list(twin.named_children()):
        if isinstance(layer, nn.RNNBase):
            kind = DPLSTM if isinstance(layer, nn.LSTM) else DPGRU
            ours = kind(layer.input_size, layer.hidden_size, layer.num_layers, batch_first=True)
            ours.load_state_dict(layer.state_dict())
            setattr(twin, name, ours)
    return twin, {name: twin.get_parameter(name) for name, _ in model.named_parameters()}


def opacus_hooks(kind: str, model: nn.Module, x: Tensor, y: Tensor) -> Call:
    from opacus import GradSampleModule

    twin, parameters = for_opacus(model)
    wrapped = GradSampleModule(twin, loss_reduction="sum")

    def call() -> Any:
        summed_loss(wrapped(x), y).backward()
        grads = {name: parameter.grad_sample for name, parameter in parameters.items()}
        wrapped.zero_grad(set_to_none=True)
        return finish(kind, grads)

    return call


def opacus_ghost(kind: str, model: nn.Module, x: Tensor, y: Tensor) -> Call:
    from opacus.grad_sample import GradSampleModuleFastGradientClipping

    twin, parameters = for_opacus(model)
    wrapped = GradSampleModuleFastGradientClipping(
        twin, loss_reduction="sum", max_grad_norm=MAX_NORM
    )

    def call() -> Any:
        losses = F.cross_entropy(wrapped(x).flatten(0, -2), y.flatten(), reduction="none")
        losses = losses.view(len(x), -1).sum(1)
        losses.sum().backward(retain_graph=kind == "clipped")
        result = wrapped.get_norm_sample()
        if kind == "clipped":
            factors = wrapped.get_clipping_coef()
            wrapped.zero_grad(set_to_none=True)
            wrapped.disable_hooks()
            (factors * losses).sum().backward()
            wrapped.enable_hooks()
            result = {name: parameter.grad for name, parameter in parameters.items()}
        wrapped.zero_grad(set_to_none=True)
        return result

    return call


def jax_jit(kind: str, model: nn.Module, x: Tensor, y: Tensor) -> Call:
    import jax
    import jax.numpy as jnp

    def loss(values: Any, x: Any, y: Any) -> Any:
        return -jax.nn.log_softmax(_in_jax(model, values, x))[y]

    def work(values: Any, x: Any, y: Any) -> Any:
        grads = jax.vmap(jax.grad(loss), (None, 0, 0))(values, x, y)
        if kind == "gradients":
            return grads
        norms = jnp.sqrt(sum((g.reshape(len(g), -1) ** 2).sum(1) for g in grads.values()))
        factors = jnp.minimum(1, MAX_NORM / norms)
        sums = {name: jnp.tensordot(factors, g, 1) for name, g in grads.items()}
        return norms if kind == "norms" else sums

    return _jitted(work, dict(model.named_parameters()), x, y)


def jax_forward(model: nn.Module, x: Tensor) -> Call:
    import jax

    mapped = jax.vmap(functools.partial(_in_jax, model), (None, 0))
    return _jitted(mapped, dict(model.named_parameters()), x)


def _jitted(function: Callable[..., Any], *tensors: Any) -> Call:
    import jax

    given = jax.tree.map(lambda tensor: jax.numpy.asarray(tensor.detach().numpy()), tensors)
    compiled = jax.jit(function).lower(*given).compile()

    def call() -> Any:
        return jax.block_until_ready(compiled(*given))

    memory = compiled.memory_analysis()
    call.peak = memory.temp_size_in_bytes + memory.output_size_in_bytes
    return call


def _in_jax(module: nn.Module, values: dict[str, Any], x: Any) -> Any:
    """What a module of the workloads does to one example."""
    import jax
    import jax.numpy as jnp

    def child(name: str, x: Any) -> Any:
        own = {k.partition(".")[2]: v for k, v in values.items() if k.startswith(name + ".")}
        return _in_jax(module._modules[name], own, x)

    def normalised(x: Any) -> Any:
        return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)

    weight, bias = values.get("weight"), values.get("bias")
    match module:
        case nn.Sequential():
            for name in module._modules:
                x = child(name, x)
            return x
        case workloads.Block():
            q, k, v = child("attend", x).reshape(len(x), 3, module.heads, -1).swapaxes(0, 1)
            attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            x = x + child("mix", attended.reshape(x.shape))
            return x + child("feed", x)
        case nn.Linear():
            return x @ weight.T + bias
        case nn.Conv2d():
            margins = [(n, n) for n in module.padding]
            y = jax.lax.conv_general_dilated(x[None], weight, module.stride, margins)
            return y[0] + bias[:, None, None]
        case nn.LSTM() | nn.GRU():
            for layer in range(module.num_layers):
                x = _recurrent_in_jax(module, values, layer, x)
            return x
        case nn.LayerNorm():
            return normalised(x) * weight + bias
        case nn.GroupNorm():
            x = normalised(x.reshape(module.num_groups, -1)).reshape(x.shape)
            return x * weight[:, None, None] + bias[:, None, None]
    simple = {
        nn.Embedding: lambda: weight[x],
        nn.ReLU: lambda: jax.nn.relu(x),
        nn.GELU: lambda: jax.nn.gelu(x, approximate=False),
        nn.AvgPool2d: lambda: x.reshape(len(x), -1, 2, x.shape[2] // 2, 2).mean((2, 4)),
        nn.AdaptiveAvgPool2d: lambda: x.mean((1, 2)),
        nn.Flatten: lambda: jnp.ravel(x),
        workloads.MeanOverTime: lambda: x.mean(0),
        workloads.LastStep: lambda: x[-1],
    }
    return simple[type(module)]()


def _recurrent_in_jax(module: nn.RNNBase, values: dict[str, Any], layer: int, x: Any) -> Any:
    import jax
    import jax.numpy as jnp
    from jax.nn import sigmoid

    names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
    w_in, w_hidden, b_in, b_hidden = (values[f"{name}_l{layer}"] for name in names)

    def step(state: Any, given: Any) -> Any:
        h, c = state
        hidden = h @ w_hidden.T + b_hidden
        if isinstance(module, nn.LSTM):
            i, f, g, o = jnp.split(given + hidden, 4)
            c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
            h = sigmoid(o) * jnp.tanh(c)
        else:
            r, z = jnp.split(sigmoid(given + hidden), 3)[:2]
            h = z * h + (1 - z) * jnp.tanh(given[-len(h) :] + r * hidden[-len(h) :])
        return (h, c), h

    zeros = jnp.zeros(module.hidden_size)
    return jax.lax.scan(step, (zeros, zeros), x @ w_in.T + b_in)[1]
