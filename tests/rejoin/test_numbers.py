"""Python numbers that differ between examples."""

import math

import pytest
import torch
import torch.nn.functional as F

from batching import vmap
from tests.oracle import assert_like_loop
from tests.rejoin.checks import assert_rejoins, examples

EXPRESSIONS = {
    "floor division": lambda i, h, x: (i // -2, i % -3, h // 0.3, h % -0.7, divmod(i, 4)),
    "true division": lambda i, h, x: (i / 3, 7 / (abs(i) + 1), h / 3),
    "powers": lambda i, h, x: (i**3, 2 ** abs(i), 0.5**i, abs(h) ** 0.5, pow(i, 2, 5)),
    "bits": lambda i, h, x: (i << 2, i >> 1, 1 << abs(i), i & 5, i | 2, i ^ 3, ~i),
    "beyond 64 bits": lambda i, h, x: (i * 2**62 * 8) // 2**60 + (i + 2**63) % 11,
    "bools": lambda i, h, x: ((i > 0) + (h > 0), (i > 0) & (h > 0), not i, -(h > 0), bool(h)),
    "rounding": lambda i, h, x: (int(h), round(h), round(i / 2), math.floor(h), round(h, 2)),
    "math": lambda i, h, x: (math.exp(h), math.log(i + 9, 3), math.hypot(h, i), math.isnan(h)),
    "rare math": lambda i, h, x: (math.lgamma(h + 9), math.comb(abs(i) + 2, 2), math.gcd(i, 6)),
    "math of a tensor": lambda i, h, x: math.tanh(x[0]) + math.fsum(x.tolist()),
    "extremes": lambda i, h, x: (min(h, 0.2), max(i, 0, -i), min(i, h) * 1.0, max(x.tolist())),
    "types": lambda i, h, x: isinstance(i, int) + 2 * (type(h) is float) + torch.is_tensor(h),
    "membership": lambda i, h, x: (i in (1, 2), i not in range(2), i in {0: 1}),
    "a list's index": lambda i, h, x: [3, 1, 4, 1][i] + [x, -x][i % 2] + {0: 2, 1: 5}[i % 2],
    "a tensor's index": lambda i, h, x: x[i] + x.view(2, 3)[i % 2, i % 3] + x[i % 3 : 4].sum(),
    "a shared table": lambda i, h, x: torch.eye(6)[i] + F.one_hot(torch.tensor(i % 6), 6),
    "weak beside floats": lambda i, h, x: (x.float() * h, h - x.half(), x[0].float() / (i + 9)),
    "weak beside ints": lambda i, h, x: (x.int() + i, x.long() * h, (x > 0) * i, i / (x.int() + 9)),
    "new tensors": lambda i, h, x: (
        torch.tensor([i, 1]),
        torch.tensor([h, i]),
        torch.full((2,), h),
    ),
    "arguments": lambda i, h, x: (x.clamp(max=h), x.where(x > h, h), x.masked_fill(x > 0, i)),
    "scaled sums": lambda i, h, x: (torch.add(x, x, alpha=i), x.lerp(-x, h), x.roll(i)),
    "real values": lambda i, h, x: len([0] * i) + len("ab" * i) + len(f"{i}") + i.bit_length(),
}


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_they_act_as_pythons_own(expression):
    def f(x, n):
        return EXPRESSIONS[expression](int(n) - 3, x[0].item(), x)

    assert_rejoins(f, *examples())


def test_counters_and_step_sizes():
    def f(x, n):
        step, count, total = 1.0, 0, 0
        for value in x:
            if value > 0:
                step, count = step / 3, count + 1
                total += 0.5
        return x.float() * step, count, step, total, count > 2

    assert_rejoins(f, *examples(grad=True))


def test_a_float_keeps_double_precision_beside_single_tensors():
    def f(x):
        h = 1.0 if x > 0 else 2.0
        return x * ((h + 1e-12 - h) * 1e12)

    assert_rejoins(f, torch.randn(100))


@pytest.mark.parametrize(
    ("risky", "error"),
    [
        (lambda i, h: 1 / i, ZeroDivisionError),
        (lambda i, h: h % i, ZeroDivisionError),
        (lambda i, h: math.sqrt(h), ValueError),
        (lambda i, h: math.exp(h * 900) * 0, OverflowError),
        (lambda i, h: (1.0, 2.0)[i], IndexError),
    ],
)
def test_errors_are_those_of_each_example(risky, error):
    def f(x, n):
        try:
            return risky(int(n), float(x[0]))
        except error:
            return -1.0

    assert_rejoins(f, *examples())
    with pytest.raises(error):
        vmap(lambda x, n: risky(int(n), float(x[0])), fallback="error")(*examples())


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, by):
        ctx.by = by
        return x * by[0]

    @staticmethod
    def backward(ctx, g):
        return g * ctx.by[0], None


@pytest.mark.parametrize(
    "scale",
    [
        lambda x, h: Scale.apply(x, [h]),
        lambda x, h: torch.utils.checkpoint.checkpoint(lambda: (x * h).sin(), use_reentrant=False),
    ],
)
def test_the_backward_pass_sees_each_examples_own(scale):
    def f(x, n):
        h = 2.0 if x[0] > 0 else 3.0
        return scale(x, h)

    assert_like_loop(f, *examples(grad=True))
