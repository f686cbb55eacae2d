"""What compiles. Each program runs with and without gradients."""

import collections
import dataclasses
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import batching
from batching import vmap
from tests.compiler.checks import SIZE, assert_compiles, examples

PROGRAMS = []
TABLE = torch.linspace(-2, 2, 500, dtype=torch.float64).sin()
COEFFICIENTS = [1 / math.factorial(n) for n in range(40)]
NET = nn.Sequential(nn.Linear(4, 24), nn.Tanh(), nn.LayerNorm(24), nn.Linear(24, 4)).double()
Point = collections.namedtuple("Point", "x y")


def program(function):
    PROGRAMS.append(function)
    return function


@program
def nested_loops_with_exits(x):
    total = x[0]
    for i in range(20):
        if total > 3:
            break
        y = x[i % 4].abs() + 0.1
        while y < 5:
            y = y * 1.7
            if y.sin() > 0.99:
                return total * y, i
        if i % 3 == 1:
            continue
        total = total + y.cos().abs()
    else:
        total = -total
    return total, -1


@program
def a_float_becomes_a_tensor(x):
    t, h = 0.0, 0.3
    while t < 1.5:
        h = min(h, 1.5 - t + 1e-12)
        if (x * h).norm() < 0.5:
            t, x = t + h, x + h * x.sin()
        h = h * (0.45 / (x * h).norm()).clamp(0.2, 3.0)
    return x


@program
def recursion(x):
    def refine(a, b, depth):
        middle = (a + b) / 2
        if depth > 5 or (middle * x[0]).sin().abs() * (b - a) < 0.05:
            return (middle * x).cos() * (b - a), 1
        (left, m), (right, n) = refine(a, middle, depth + 1), refine(middle, b, depth + 1)
        return left + right, m + n

    return refine(0.0, 1.0, 0)


def _even(n, x):
    return x if n == 0 else _odd(n - 1, x.sin()) * x


def _odd(n, x):
    return 1.0 if n == 0 else _even(n - 1, x + 1) + x


@program
def mutual_recursion(x):
    return _even(int(x[0].abs() * 6), x[1])


@program
def recursion_that_counts(x):
    calls = 0

    def descend(y, depth):
        nonlocal calls
        calls += 1
        return y if depth == 4 or y.abs() < 0.2 else descend(y / 2, depth + 1) + y

    return descend(x[0], 0), calls


@program
def a_trajectory(x):
    path, energies = [x], []
    for step in range(300):
        x = x + 0.01 * x.roll(1).sin()
        if step % 10 == 0:
            path.append(x)
        energies.append(float(x.detach().square().sum()))
    return torch.stack(path, 1), torch.tensor(energies, dtype=x.dtype), len(path)


@program
def a_list_of_unknown_length(x):
    history = [(0, x[0].abs() + 0.1)]
    while history[-1][1] < 50:
        history.append((len(history), history[-1][1] * 1.5 + x[1].abs()))
    return sum(n * y for n, y in history) / len(history), history[len(history) // 2][1]


@program
def a_stack(x):
    pending, total = [Point(x[0].abs(), 0)], 0.0
    while pending:
        size, depth = pending.pop()
        if size > 0.1 and depth < 6:
            pending += [Point(size / 3, depth + 1), Point(size / 2, depth + 1)]
        total = total + size
    return total


@program
def a_padded_list(x):
    digits = [1]
    while len(digits) < 6 and digits[-1] != 0:
        digits.append(int(x[len(digits) % 4].abs() * 3))
    return torch.tensor(digits + [0] * (6 - len(digits))), x * 2


@program
def a_list_of_one_tensor_that_changes(x):
    y, kept = x.clone(), []
    for _ in range(40):
        y += 1
        kept.append(y)
    return torch.stack(kept)


@dataclasses.dataclass
class Particle:
    place: torch.Tensor
    speed: torch.Tensor
    bounces: int = 0

    def step(self, dt=0.1):
        self.place = self.place + dt * self.speed
        if self.is_outside:
            self.speed, self.bounces = -self.speed, self.bounces + 1

    @property
    def is_outside(self):
        return self.place.abs() > 1


@program
def objects(x):
    particle, seen = Particle(x[0].tanh(), x[1]), {"most": x[0]}
    for _ in range(50):
        particle.step()
        seen["most"] = max(seen["most"], particle.place)
    return {"place": particle.place, "bounces": particle.bounces, **seen}


@program
def generators(x):
    def halves(y):
        while y > 0.01:
            yield y
            y = y / 2

    pairs = zip(halves(x[0].abs() + 0.1), (x[n % 4] for n in range(100)))
    return sum(a * b for a, b in pairs), any(y > 1 for y in x)


@program
def exceptions(x):
    def checked(y):
        if y < 0:
            raise ValueError("negative")
        return y.sqrt()

    try:
        found = checked(x[0])
    except ValueError:
        found = x[1]
    finally:
        x = x + 1
    return found * x


@program
def two_names_for_one_tensor(x):
    a, b = x.clone(), x * 2
    chosen = a if x[0] > 0 else b
    chosen += 1
    for _ in range(int(x[1].abs() * 4)):
        a, b = b, a
        a[1:3] *= 1.5
    return a, b, chosen


@program
def views_at_mapped_indices(x):
    grid, k = torch.outer(x, x), x.argmax()
    row = grid[k]
    row += 1
    grid[:, (k + 1) % 4].mul_(2)
    grid[k, k - 1] = x[k]
    return grid, row, x[: k + 1].sum(), x[k % 3 : k % 3 + 2], x[x > 0].sum()


@program
def large_tensors(x):
    field, other = (x[:, None] * TABLE[:10]).flatten(), torch.zeros(40, dtype=x.dtype)
    while field.abs().max() > 0.3:
        field, other = other * 0.1 + field.roll(1) * 0.7, field
        field[field.argmax()] = 0
    return field, other.view(5, 8).t() @ other[:5]


@program
def a_buffer_that_is_filled(x):
    track = torch.zeros(60, 4, dtype=x.dtype)
    for t in range(60):
        track[t] = x if t == 0 else track[t - 1].clone().sin() + x
        if track[t].sum() > 4:
            break
    return track


@program
def shared_tables(x):
    place = int(x[0].abs() * 100)
    value = sum(c * x[1] ** 2 for c in COEFFICIENTS)
    return TABLE[place] * value + TABLE[place : place + 20].sum(), torch.searchsorted(
        TABLE[100:400], x
    )


@program
def modules(x):
    for _ in range(20):
        if (step := NET(x)).norm() > 1.3:
            break
        x = x + 0.1 * F.softmax(step, 0)
    return x


@program
def small_matrices(x):
    a = torch.outer(x, x.flip(0)) + 3 * torch.eye(4, dtype=x.dtype).roll(1, 0)
    root = torch.linalg.cholesky(a @ a.T + torch.eye(4, dtype=x.dtype))
    return torch.linalg.solve(a, x), a.inverse(), a.det(), root, x.sort().values


@program
def inner_maps(x):
    bend = lambda y, scale: {"y": y * scale if y > 0 else y.sin(), "sign": int(y > 0)}
    found = vmap(bend, (0, None))(torch.outer(TABLE[:10], x).flatten(), x[0])
    return found, vmap(torch.exp, reduce="sum")(x)


@program
def structured_control(x):
    y = batching.cond(x[0] > 0, torch.sin, torch.cos, (x,))
    return batching.while_loop(lambda z: z.abs().sum() < 20, lambda z: (z * 2,), (y,))


@program
def numbers_as_arguments(x):
    h, n = x[0].item(), int(x[1] * 3)
    mixed = [h * x, x / h, h / x, h - x, x.abs() ** h, x.clamp(max=h), torch.where(x > 0, x, h)]
    made = [torch.full_like(x, h), torch.tensor([h, n, 1, x[2].item()], dtype=x.dtype)]
    others = [x.add(x, alpha=h), x.masked_fill(x > 0, n), torch.linspace(h, 1, 4, dtype=x.dtype)]
    return (
        torch.stack(mixed + made + others),
        torch.arange(4) * n,
        torch.arange(4) + h,
        x.float() * h,
    )


@program
def results_of_several_dtypes(x):
    if x[0] > 0.5:
        return 1, x
    return (x[1].float() if x[0] > 0 else 2.5), x


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_program(function, grad):
    wrt = list(NET.parameters()) if function is modules and grad else ()
    with torch.set_grad_enabled(grad):
        assert_compiles(function, examples(4, grad=grad), wrt=wrt)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool]
)
def test_dtypes(dtype):
    def f(x):
        y = x * 100 + x if x[0] else x.flip(0) * 100
        return y, y > x, y.sum(), x // 3 if dtype is not torch.bool else ~x

    assert_compiles(f, (examples(3) * 2).abs().floor().to(dtype))


INTS = [0, 1, -1, 2, 7, -7, 62, 64, 2**31, 2**53 + 1, -(2**62), 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.5, -2.5, 3.0, 0.1, 1e300, -1e-300, math.inf, math.nan]
ARITHMETIC = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a / b,
    lambda a, b: divmod(a, b),
    lambda a, b: a ** (b % 70),
    lambda a, b: a << (b % 70),
    lambda a, b: (-a, abs(b), a < b, a == b, min(a, b)),
    lambda a, b: (round(a), math.floor(b), int(a)),
    lambda a, b: (math.exp(a), math.atan2(a, b), math.sqrt(b), a**2),
]


@pytest.mark.parametrize("kinds", ["ints", "floats", "both"])
@pytest.mark.parametrize("operation", ARITHMETIC)
def test_numbers_keep_pythons_rules_to_the_bit(operation, kinds):
    def f(a, b):
        try:
            found = operation(a.item(), b.item())
        except (ArithmeticError, TypeError, ValueError):
            return torch.full((5,), -12.0, dtype=torch.float64)
        found = found if type(found) is tuple else (found,)
        if any(type(x) is complex for x in found):
            return torch.full((5,), -13.0, dtype=torch.float64)
        found = [x % 1000003 if type(x) is int else x for x in found]
        return torch.tensor(found + [0] * (5 - len(found)), dtype=torch.float64)

    ints, floats = torch.tensor(INTS), torch.tensor(FLOATS, dtype=torch.float64)
    a, b = {"ints": (ints, ints), "floats": (floats, floats), "both": (ints, floats)}[kinds]
    a, b = a.repeat_interleave(len(b)), b.repeat(len(a))
    want = torch.stack([f(*pair) for pair in zip(a, b)])
    try:
        got = vmap(f, compile=True, fallback="allow")(a, b)
    except batching.FallbackError:
        assert operation is ARITHMETIC[5] and kinds != "ints"
        return
    assert list(map(repr, got.flatten().tolist())) == list(map(repr, want.flatten().tolist()))


def test_partial_and_keywords():
    def f(x, scale, *, shift):
        return x * scale if x.sum() > shift else x

    assert_compiles(functools.partial(f, scale=2.0, shift=0.1), examples(3))
    x = examples(3)
    got = vmap(f, (0, None), kwarg_dims={"shift": 0}, compile=True)(x, 3.0, shift=x[:, 0])
    torch.testing.assert_close(got, torch.stack([f(y, 3.0, shift=y[0]) for y in x]))


def test_an_argument_that_is_written():
    def f(x, v):
        while x.norm() < 3:
            x += v
        return x.sum()

    x, v = examples(2), examples(2)
    ours, theirs = x.clone(), x.clone()
    got = vmap(f, compile=True)(ours, v)
    torch.testing.assert_close(got, torch.stack([f(*pair) for pair in zip(theirs, v)]))
    torch.testing.assert_close(ours, theirs)
    with pytest.raises(batching.FallbackError, match="shares memory"):
        vmap(f, compile=True)(x[:1].expand(SIZE, 2), v)
