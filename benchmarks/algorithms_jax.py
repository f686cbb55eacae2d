"""The programs as JAX needs them: with `lax.while_loop`, `scan` and `where`, for one example."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from benchmarks.race_programs import lorenz_field, runge_kutta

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


def metropolis(x: Any, moves: Any, coins: Any) -> Any:
    def log_density(x: Any) -> Any:
        return -jnp.square(jnp.square(x).sum() - 2)

    def step(carry: Any, noise: Any) -> Any:
        x, here, accepted = carry
        there = log_density(proposal := x + 0.5 * noise[0])
        accept = jnp.log(noise[1]) < there - here
        x = jnp.where(accept, proposal, x)
        return (x, jnp.where(accept, there, here), accepted + accept), x

    (_, _, accepted), samples = lax.scan(step, (x, log_density(x), 0), (moves, coins))
    return samples, accepted / len(samples)


def kalman_with_gaps(measurements: Any) -> Any:
    move, noise = jnp.array([[1.0, 0.1], [0.0, 1.0]]), 0.05 * jnp.eye(2)

    def step(carry: Any, z: Any) -> Any:
        mean, cov = move @ carry[0], move @ carry[1] @ move.T + noise
        use, gain = jnp.abs(z - mean[0]) <= 2, cov[:, 0] / (cov[0, 0] + 0.5)
        updated = mean + gain * (z - mean[0]), cov - jnp.outer(gain, cov[0])
        return (jnp.where(use, updated[0], mean), jnp.where(use, updated[1], cov)), mean

    return lax.scan(step, (jnp.zeros(2), jnp.eye(2)), measurements)[1]


def lorenz(rho: Any) -> Any:
    def step(_: Any, u: Any) -> Any:
        return runge_kutta(lorenz_field(jnp.stack, rho), u, 0.001)

    return lax.fori_loop(0, 1000, step, jnp.array([1.0, 0.0, 0.0]))


def escape_time(c: Any) -> Any:
    def step(s: Any) -> Any:
        return s[0] ** 2 - s[1] ** 2 + c[0], 2 * s[0] * s[1] + c[1], s[2] + 1

    def is_inside(s: Any) -> Any:
        return s[0] ** 2 + s[1] ** 2 <= 4

    end = lax.while_loop(lambda s: is_inside(s) & (s[2] < 300), step, (0.0, 0.0, 0))
    return jnp.where(is_inside(end), -1, end[2] - 1)


def walk(key: Any) -> Any:
    def step(carry: Any) -> Any:
        x, steps = carry
        return x + 0.1 * jax.random.normal(jax.random.fold_in(key, steps)), steps + 1

    return lax.while_loop(lambda carry: jnp.abs(carry[0]) < 1, step, (0.0, 0))[1]


REWRITTEN = {
    each.__name__: each
    for each in (
        adaptive_ode,
        bisection,
        line_search,
        metropolis,
        kalman_with_gaps,
        lorenz,
        escape_time,
    )
}


def _called(function: Any, *arrays: Any) -> Callable[[], Any]:
    jitted = jax.jit(jax.vmap(function))
    return lambda: jax.tree.map(torch.from_dlpack, jax.block_until_ready(jitted(*arrays)))


def compiled(
    name: str, args: tuple[torch.Tensor, ...], with_gradient: bool = False
) -> Callable[[], Any]:
    """`jit(vmap(f))` on these arguments. Its first call compiles it."""
    function = REWRITTEN[name]
    gradient = jax.value_and_grad(lambda *args: jax.tree.leaves(function(*args))[0].sum())
    return _called(gradient if with_gradient else function, *(jnp.asarray(x.numpy()) for x in args))


def walks(count: int) -> Callable[[], Any]:
    return _called(walk, jax.random.split(jax.random.key(0), count))
