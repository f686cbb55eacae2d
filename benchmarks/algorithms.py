"""Algorithms with `if` and `while`, beside the loop, code batched by hand, and JAX."""

import functools
import warnings

import optree
import torch

import batching
from benchmarks.algorithms_plain import ALGORITHMS
from benchmarks.harness import LOOP, OURS, Case, main

HAND, JAX = "batched by hand", "JAX jit(vmap)"
# By the number of examples.
TARGETS = {4096: {HAND: 1 / 1.5}, 64: {LOOP: 1}, 8: {LOOP: 1 / 1.2}}


def algorithm(name: str, size: int) -> Case:
    from benchmarks import algorithms_jax

    torch.set_default_dtype(torch.float64)
    plain, hand, args = ALGORITHMS[name](size)
    mapped, together = batching.vmap(plain), batching.vmap(plain, fallback="error")

    def loop() -> object:
        rows = [plain(*row) for row in zip(*args)]
        return optree.tree_map(lambda *xs: torch.stack([*map(torch.as_tensor, xs)]), *rows)

    contenders = {OURS: lambda: mapped(*args), HAND: lambda: hand(*args)}
    if size <= 64:
        contenders[f'{OURS}, fallback="error"'] = lambda: together(*args)
    if name in algorithms_jax.REWRITTEN:
        contenders[JAX] = algorithms_jax.compiled(name, args)
    return Case(loop, contenders, TARGETS[size], tol=1e-6)


def layerdrop() -> Case:
    """A clipped sum of wav2vec2, whose examples each skip their own tenth of its 12 layers."""
    import transformers

    torch.set_default_dtype(torch.float32)
    sounds = torch.randn(32, 4000)

    def clipped_sum(layerdrop: float) -> object:
        config = transformers.Wav2Vec2Config(
            hidden_size=64,
            num_attention_heads=4,
            intermediate_size=256,
            conv_dim=(32, 32, 32),
            conv_stride=(5, 4, 4),
            conv_kernel=(10, 8, 8),
            num_conv_pos_embeddings=16,
            num_conv_pos_embedding_groups=4,
            mask_time_prob=0,
            layerdrop=layerdrop,
        )
        model = transformers.Wav2Vec2Model(config).train()
        summed = batching.clipped_grad_sum(
            lambda x: model(x).last_hidden_state.sin().mean(), model, 1.0, fallback="error"
        )
        return lambda: summed(sounds) and None

    # The draws differ from call to call, so there is no result to compare.
    contenders = {OURS: clipped_sum(0.1), "layerdrop=0": clipped_sum(0.0)}
    return Case(lambda: None, contenders, {"layerdrop=0": 1 / 1.5})


if __name__ == "__main__":
    warnings.simplefilter("error", batching.FallbackWarning)
    cases = {
        f"{name}, {size}": functools.partial(algorithm, name, size)
        for size in TARGETS
        for name in ALGORITHMS
    }
    main({**cases, "layerdrop": layerdrop})
