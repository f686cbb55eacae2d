"""Three of the algorithms as JAX needs them: with `lax.while_loop` and `where`, for one example."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

jax.config.update("jax_enable_x64", True)


def adaptive_ode(y: Any, mu: Any) -> Any:
    def slope(y: Any) -> Any:
        return jnp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])

    def step(carry: Any) -> Any:
        t, h, y, rejected = carry
        h = jnp.minimum(h, 1.5 - t + 1e-12)
        k1 = slope(y)
        k2 = slope(y + h * k1)
        error = jnp.linalg.norm(h * (k2 - k1) / 2) / 0.02
        accept = error <= 1
        t, y = jnp.where(accept, t + h, t), jnp.where(accept, y + h * (k1 + k2) / 2, y)
        return t, h * jnp.clip(0.9 / jnp.sqrt(error), 0.2, 3.0), y, rejected + ~accept

    return lax.while_loop(lambda carry: carry[0] < 1.5, step, (0.0, 0.3, y, 0))[2:]


def bisection(a: Any) -> Any:
    def halve(ends: Any) -> Any:
        middle = (ends[0] + ends[1]) / 2
        above = middle * jnp.exp(middle) - a > 0
        return jnp.where(above, ends[0], middle), jnp.where(above, middle, ends[1])

    return lax.while_loop(lambda ends: ends[1] - ends[0] > 1e-8, halve, (0.0, a))[0]


def line_search(b: Any) -> Any:
    scale = jnp.linspace(1, 4, 8)

    def energy(x: Any) -> Any:
        return jnp.log(jnp.cosh(scale * (x - b))).sum()

    def slope(x: Any) -> Any:
        return scale * jnp.tanh(scale * (x - b))

    def descend(carry: Any) -> Any:
        count, x, g = carry
        now, square = energy(x), g @ g
        step = lax.while_loop(
            lambda step: energy(x - step * g) > now - 0.3 * step * square, lambda s: s / 2, 1.0
        )
        x = x - step * g
        return count + 1, x, slope(x)

    def goes_on(carry: Any) -> Any:
        return (carry[0] < 20) & (jnp.linalg.norm(carry[2]) >= 0.05)

    return lax.while_loop(goes_on, descend, (0, jnp.zeros(8), slope(jnp.zeros(8))))[1]


REWRITTEN = {each.__name__: each for each in (adaptive_ode, bisection, line_search)}


def compiled(name: str, args: tuple[torch.Tensor, ...]) -> Callable[[], Any]:
    """`jit(vmap(f))` on these arguments. Its first call compiles it."""
    function = jax.jit(jax.vmap(REWRITTEN[name]))
    arrays = [jnp.asarray(x.numpy()) for x in args]
    return lambda: jax.tree.map(torch.from_dlpack, jax.block_until_ready(function(*arrays)))
