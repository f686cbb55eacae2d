"""Branching algorithms, each written for one example and batched by hand.

Noise is passed in as an argument, so that every version gives the same answer.
"""

# ruff: noqa: E731

import dataclasses
import math

import torch

ALGORITHMS = {}


def algorithm(make):
    """`make(n)` returns the plain function, the one batched by hand, and their arguments."""
    ALGORITHMS[make.__name__] = make
    return make


@algorithm
def adaptive_ode(n):
    """Heun's method with step rejection on a Van der Pol oscillator."""

    def slope(y, mu):
        return torch.stack([y[..., 1], mu * (1 - y[..., 0] ** 2) * y[..., 1] - y[..., 0]], -1)

    def plain(y, mu):
        t, h, rejected = 0.0, 0.3, 0
        while t < 1.5:
            h = min(h, 1.5 - t + 1e-12)
            k1 = slope(y, mu)
            k2 = slope(y + h * k1, mu)
            error = (h * (k2 - k1) / 2).norm() / 0.02
            if error <= 1:
                t, y = t + h, y + h * (k1 + k2) / 2
            else:
                rejected += 1
            h = h * (0.9 / error.sqrt()).clamp(0.2, 3.0)
        return y, rejected

    def hand(y, mu):
        t, h, rejected = (
            torch.zeros_like(mu),
            torch.full_like(mu, 0.3),
            torch.zeros(n, dtype=torch.long),
        )
        while (active := t < 1.5).any():
            h = torch.minimum(h, 1.5 - t + 1e-12)
            k1 = slope(y, mu)
            k2 = slope(y + h[:, None] * k1, mu)
            error = (h[:, None] * (k2 - k1) / 2).norm(dim=1) / 0.02
            accept = active & (error <= 1)
            t, y = (
                t.where(~accept, t + h),
                y.where(~accept[:, None], y + h[:, None] * (k1 + k2) / 2),
            )
            rejected += active & ~accept
            h = h * (0.9 / error.sqrt()).clamp(0.2, 3.0)
        return y, rejected

    return plain, hand, (torch.randn(n, 2), 0.5 + 2 * torch.rand(n))


@algorithm
def bisection(n):
    residual = lambda x, a: x * x.exp() - a

    def plain(a):
        low, high = torch.zeros(()), a
        while high - low > 1e-8:
            middle = (low + high) / 2
            if residual(middle, a) > 0:
                high = middle
            else:
                low = middle
        return low

    def hand(a):
        low, high = torch.zeros_like(a), a
        while (active := high - low > 1e-8).any():
            middle = (low + high) / 2
            above = residual(middle, a) > 0
            low, high = middle.where(active & ~above, low), middle.where(active & above, high)
        return low

    return plain, hand, (0.5 + 5 * torch.rand(n),)


@algorithm
def line_search(n):
    """Gradient descent with backtracking: a loop in a loop, in a helper."""
    scale = torch.linspace(1, 4, 8)
    energy = lambda x, b: (scale * (x - b)).cosh().log().sum(-1)
    slope = lambda x, b: scale * (scale * (x - b)).tanh()

    def backtrack(x, b, g):
        step = 1.0
        while energy(x - step * g, b) > energy(x, b) - 0.3 * step * g.dot(g):
            step *= 0.5
        return step

    def plain(b):
        x = torch.zeros(8)
        for _ in range(20):
            g = slope(x, b)
            if g.norm() < 0.05:
                break
            x = x - backtrack(x, b, g) * g
        return x

    def hand(b):
        x = torch.zeros_like(b)
        for _ in range(20):
            g = slope(x, b)
            if not (active := g.norm(dim=1) >= 0.05).any():
                break
            step, now, square = torch.ones(n), energy(x, b), g.square().sum(1)
            while (
                long := active & (energy(x - step[:, None] * g, b) > now - 0.3 * step * square)
            ).any():
                step = step.where(~long, step / 2)
            x = x - (step * active)[:, None] * g
        return x

    return plain, hand, (torch.randn(n, 8),)


@algorithm
def metropolis(n):
    """A chain that keeps its samples in a list and counts in a Python int."""
    log_density = lambda x: -(x.square().sum(-1) - 2).square()

    def plain(x, moves, coins):
        samples, accepted, here = [], 0, log_density(x)
        for move, coin in zip(moves, coins):
            there = log_density(proposal := x + 0.5 * move)
            if coin.log() < there - here:
                x, here = proposal, there
                accepted += 1
            samples.append(x)
        return torch.stack(samples), accepted / len(samples)

    def hand(x, moves, coins):
        samples, accepted, here = [], torch.zeros(n), log_density(x)
        for move, coin in zip(moves.unbind(1), coins.unbind(1)):
            there = log_density(proposal := x + 0.5 * move)
            accept = coin.log() < there - here
            x, here = proposal.where(accept[:, None], x), there.where(accept, here)
            accepted += accept
            samples.append(x)
        return torch.stack(samples, 1), accepted / len(samples)

    return plain, hand, (torch.randn(n, 4), torch.randn(n, 50, 4), torch.rand(n, 50))


@algorithm
def rollout(n):
    """An episode: a policy network, an environment object with state, and an early end."""
    policy = torch.nn.Sequential(
        torch.nn.Linear(2, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2)
    ).requires_grad_(False)

    class Pole:
        def __init__(self, state):
            self.angle, self.speed = state

        def step(self, action):
            push = 0.5 if action == 1 else -0.5
            self.speed = self.speed + 0.05 * (9.8 * self.angle.sin() + push)
            self.angle = self.angle + 0.05 * self.speed
            return self.angle.cos(), self.angle.abs() > 0.8

    def plain(state):
        pole, total = Pole(state), 0.0
        for _ in range(60):
            reward, done = pole.step(
                policy(torch.stack([pole.angle, pole.speed]) * 30).argmax().item()
            )
            total += reward
            if done:
                return total
        return total + 10

    def hand(state):
        (angle, speed), total, alive = (
            state.unbind(1),
            torch.zeros(n),
            torch.ones(n, dtype=torch.bool),
        )
        for _ in range(60):
            push = policy(torch.stack([angle, speed], 1) * 30).argmax(1) - 0.5
            speed = speed + 0.05 * (9.8 * angle.sin() + push)
            angle = angle + 0.05 * speed
            total = total + angle.cos() * alive
            if not (alive := alive & (angle.abs() <= 0.8)).any():
                break
        return total + 10 * alive

    return plain, hand, (0.05 * torch.randn(n, 2),)


@algorithm
def kalman_with_gaps(n):
    """Skips missing measurements and outliers, and writes each estimate into a buffer."""
    move, noise = torch.tensor([[1.0, 0.1], [0.0, 1.0]]), 0.05 * torch.eye(2)

    def plain(measurements):
        mean, cov, track = torch.zeros(2), torch.eye(2), torch.zeros(len(measurements), 2)
        for t, z in enumerate(measurements):
            mean, cov = move @ mean, move @ cov @ move.T + noise
            track[t] = mean
            if z.isnan() or (z - mean[0]).abs() > 2:
                continue
            gain = cov[:, 0] / (cov[0, 0] + 0.5)
            mean, cov = mean + gain * (z - mean[0]), cov - gain.outer(cov[0])
        return track

    def hand(measurements):
        mean, cov, track = torch.zeros(n, 2), torch.eye(2).expand(n, 2, 2), torch.zeros(n, 40, 2)
        for t, z in enumerate(measurements.unbind(1)):
            mean, cov = mean @ move.T, move @ cov @ move.T + noise
            track[:, t] = mean
            use = ((z - mean[:, 0]).abs() <= 2)[:, None]
            gain = (cov[:, :, 0] / (cov[:, :1, 0] + 0.5)) * use
            mean, cov = (
                mean + gain * (z.nan_to_num() - mean[:, 0])[:, None],
                cov - gain[:, :, None] * cov[:, :1],
            )
        return track

    return plain, hand, (torch.randn(n, 40).masked_fill(torch.rand(n, 40) < 0.3, torch.nan),)


@algorithm
def adaptive_quadrature(n):
    """Recursion whose depth depends on the example."""
    bump = lambda x, centre: 1 / (1 + 30 * (x - centre) ** 2)

    def plain(centre):
        def refine(a, b, fa, fb, depth):
            fm = bump((a + b) / 2, centre)
            if depth >= 7 or (depth >= 2 and (fa + fb - 2 * fm).abs() * (b - a) < 2e-3):
                return (b - a) * (fa + 4 * fm + fb) / 6
            return refine(a, (a + b) / 2, fa, fm, depth + 1) + refine(
                (a + b) / 2, b, fm, fb, depth + 1
            )

        return refine(0.0, 1.0, bump(0.0, centre), bump(1.0, centre), 0)

    def hand(centre):
        total = torch.zeros(n)

        def refine(rows, a, b, fa, fb, depth):
            fm = bump((a + b) / 2, centre[rows])
            done = ((fa + fb - 2 * fm).abs() * (b - a) < 2e-3) & (depth >= 2) | (depth >= 7)
            total.index_add_(0, rows, (b - a) * (fa + 4 * fm + fb) / 6 * done)
            if len(rest := (~done).nonzero()[:, 0]):
                rows, fa, fm, fb = rows[rest], fa[rest], fm[rest], fb[rest]
                refine(rows, a, (a + b) / 2, fa, fm, depth + 1)
                refine(rows, (a + b) / 2, b, fm, fb, depth + 1)

        refine(torch.arange(n), 0.0, 1.0, bump(0.0, centre), bump(1.0, centre), 0)
        return total

    return plain, hand, (torch.rand(n),)


@algorithm
def greedy_decoding(n):
    """A recurrent decoder that stops at token 0, and pads the list that it grew."""
    embed, cell, head = (
        torch.randn(24, 32),
        torch.nn.GRUCell(32, 32).requires_grad_(False),
        torch.randn(32, 24),
    )

    def plain(state):
        tokens = [1]
        while len(tokens) < 30 and tokens[-1] != 0:
            state = cell(embed[tokens[-1]], state) * 1.5
            tokens.append(int((state @ head).argmax()))
        return torch.tensor(tokens + [0] * (30 - len(tokens)))

    def hand(state):
        tokens = torch.zeros(n, 30, dtype=torch.long)
        tokens[:, 0] = 1
        for t in range(1, 30):
            state = cell(embed[tokens[:, t - 1]], state) * 1.5
            tokens[:, t] = (state @ head).argmax(1) * (tokens[:, t - 1] != 0)
        return tokens

    return plain, hand, (torch.randn(n, 32),)


@algorithm
def conjugate_gradients(n):
    """Updates its vectors in place, and stops at a tolerance."""

    def plain(matrix, b):
        x, r, p, square = torch.zeros_like(b), b.clone(), b.clone(), b @ b
        for _ in range(30):
            image = matrix @ p
            step = square / (p @ image)
            x += step * p
            r -= step * image
            if (new := r @ r).sqrt() < 1e-3:
                break
            p, square = r + new / square * p, new
        return x

    def hand(matrix, b):
        x, r, p, square = torch.zeros_like(b), b.clone(), b.clone(), (b * b).sum(1)
        active = torch.ones(n, dtype=torch.bool)
        for _ in range(30):
            image = (matrix @ p[..., None])[..., 0]
            step = (square / (p * image).sum(1)).where(active, 0)[:, None]
            x += step * p
            r -= step * image
            new = (r * r).sum(1)
            if not (active := active & (new.sqrt() >= 1e-3)).any():
                break
            p, square = r + (new / square)[:, None] * p, new
        return x

    roots = torch.randn(n, 16, 16)
    matrices = roots @ roots.mT * torch.rand(n, 1, 1) / 5 + torch.eye(16)
    return plain, hand, (matrices, torch.randn(n, 16))


@algorithm
def epidemic(n):
    """Gillespie's method, with its state in a dataclass of Python numbers."""

    @dataclasses.dataclass
    class Town:
        healthy: int
        ill: int
        time: float = 0.0

    def plain(draws):
        town = Town(30, 3)
        for wait, coin in draws:
            infection, recovery = 0.05 * town.healthy * town.ill, 0.5 * town.ill
            if town.ill == 0 or town.time > 3:
                break
            town.time -= math.log(wait) / (infection + recovery)
            if coin < infection / (infection + recovery):
                town.healthy -= 1
                town.ill += 1
            else:
                town.ill -= 1
        return town.healthy, town.time

    def hand(draws):
        healthy, ill, time = torch.full((n,), 30), torch.full((n,), 3), torch.zeros(n)
        for wait, coin in draws.permute(1, 2, 0):
            infection, recovery = 0.05 * healthy * ill, 0.5 * ill
            active = (ill != 0) & (time <= 3)
            time = time.where(~active, time - wait.log() / (infection + recovery))
            spreads = coin < infection / (infection + recovery)
            healthy, ill = healthy - (active & spreads).long(), ill + active * (2 * spreads - 1)
        return healthy, time

    return plain, hand, (torch.rand(n, 60, 2),)


@algorithm
def collatz(n):
    """Nothing but Python ints, on which the loop itself is fast."""

    def plain(start):
        value, steps = int(start), 0
        while value != 1:
            value = value // 2 if value % 2 == 0 else 3 * value + 1
            steps += 1
        return steps

    def hand(value):
        steps = torch.zeros_like(value)
        while (active := value != 1).any():
            value = value.where(~active, torch.where(value % 2 == 0, value // 2, 3 * value + 1))
            steps = steps + active
        return steps

    return plain, hand, (torch.randint(1, 1000, (n,)),)
