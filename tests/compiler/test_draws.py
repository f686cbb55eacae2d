"""Random draws inside a kernel."""

import math

import pytest
import torch
import torch.distributions as D
from scipy import stats

from batching import explain, vmap
from batching.compiler.ir.philox import philox
from tests.compiler.checks import leavers

COUNT = 20_000
F64 = {"dtype": torch.float64}


def sample(function, count=COUNT, **options):
    options = {"randomness": "different", "compile": True, **options}
    return vmap(function, **options)(torch.ones(count, **F64))


# Those of Philox4x32-10 that its authors publish with Random123: the counter, the key, the result.
@pytest.mark.parametrize(
    "words",
    [
        "0 0 0 0 0 0 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
        "ffffffff " * 6 + "408f276d 41c83b0e a20bc7c6 6d5451fd",
        "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
    ],
)
def test_known_answers(words):
    words = [int(word, 16) for word in words.split()]
    count, example, seed, *want = (low | high << 32 for low, high in zip(words[::2], words[1::2]))
    assert list(philox(seed, example, count)) == want


def test_the_kernel_draws_those_numbers():
    torch.manual_seed(3)
    seed = torch.empty((), dtype=torch.int64).random_(-(2**63), None).item()
    torch.manual_seed(3)
    found = sample(lambda x: torch.stack([torch.rand(2, **F64), torch.rand(2, **F64)]), 40)
    want = [
        [(philox(seed, example, n)[0] >> 11) / 2**53 for n in range(4)] for example in range(40)
    ]
    assert found.flatten(1).tolist() == want


SIGMA = 3.0
CONTINUOUS = [
    (lambda x: torch.rand(()), stats.uniform()),
    (lambda x: torch.rand_like(x), stats.uniform()),
    (lambda x: torch.randn(20)[17], stats.norm()),
    (lambda x: torch.randn_like(x), stats.norm()),
    (lambda x: torch.normal(x, 2 * x), stats.norm(1, 2)),
    (lambda x: torch.normal(1.0, SIGMA, ()), stats.norm(1, 3)),
    (lambda x: x.clone().normal_(1, SIGMA), stats.norm(1, 3)),
    (lambda x: x.clone().uniform_(-1, SIGMA), stats.uniform(-1, 4)),
    (lambda x: x.clone().exponential_(2), stats.expon(scale=0.5)),
    (lambda x: x.clone().exponential_(SIGMA), stats.expon(scale=1 / 3)),
    (lambda x: D.Normal(x, 2.0).rsample(), stats.norm(1, 2)),
    (lambda x: D.Normal(0.0, SIGMA).sample(), stats.norm(0, 3)),
    (lambda x: D.Uniform(x, 3 * x).rsample(), stats.uniform(1, 2)),
    (lambda x: D.Exponential(2 * x).rsample(), stats.expon(scale=0.5)),
    (lambda x: D.Laplace(x, x).rsample(), stats.laplace(1)),
    (lambda x: D.Cauchy(x, x).rsample(), stats.cauchy(1)),
    (lambda x: D.LogNormal(0 * x, x).rsample(), stats.lognorm(1)),
    (lambda x: D.Gumbel(x, x).rsample(), stats.gumbel_r(1)),
    (
        lambda x: D.MultivariateNormal(x.repeat(2), torch.eye(2, **F64) + x).rsample().sum(),
        stats.norm(2, 6**0.5),
    ),
]


@pytest.mark.parametrize("function, law", CONTINUOUS)
def test_continuous_distributions(function, law):
    found = sample(function)
    assert found.dtype == function(torch.ones((), **F64)).dtype
    assert stats.kstest(found.numpy(), law.cdf).pvalue > 1e-4


WEIGHTS = torch.tensor([1.0, 0.0, 2.0, 5.0])
DISCRETE = [
    (lambda x: torch.randint(2, 5, ()), [0, 0, 1, 1, 1]),
    (lambda x: torch.randint_like(x, 3), [1, 1, 1]),
    (lambda x: torch.bernoulli(x / 4), [3, 1]),
    (lambda x: x.clone().bernoulli_(SIGMA / 4), [1, 3]),
    (lambda x: torch.nn.functional.dropout(x, 0.5), [1, 0, 1]),
    (lambda x: torch.multinomial(WEIGHTS * x, 1)[0], [1, 0, 2, 5]),
    (lambda x: torch.multinomial(WEIGHTS, 3, True)[2], [1, 0, 2, 5]),
    (
        lambda x: torch.multinomial(WEIGHTS, 2)[1],
        [1 / 3 + 5 / 3, 0, 2 / 7 + 10 / 3, 5 / 7 + 10 / 6],
    ),
    (lambda x: torch.randperm(3)[1], [1, 1, 1]),
    (lambda x: D.Categorical(logits=(WEIGHTS * x).log()).sample(), [1, 0, 2, 5]),
    (lambda x: D.Bernoulli(x / 4).sample(), [3, 1]),
]


@pytest.mark.parametrize("function, weights", DISCRETE)
def test_discrete_distributions(function, weights):
    found, weights = sample(function), torch.tensor(weights, **F64)
    assert found.dtype == function(torch.ones((), **F64)).dtype
    counts = found.long().bincount(minlength=len(weights))
    assert not counts[weights == 0].any()
    expected = weights[weights > 0] / weights.sum() * COUNT
    assert stats.chisquare(counts[weights > 0], expected).pvalue > 1e-4


def walk(x):
    steps = 0
    while x.abs() < 4:
        x, steps = x + torch.randint(2, ()) * 2 - 1, steps + 1
    return steps, x


def test_a_walk_to_a_barrier():
    steps, ends = sample(walk)
    assert abs(steps.double().mean() - 15) < 0.4 and abs((ends > 0).double().mean() - 5 / 8) < 0.015
    assert abs(torch.corrcoef(torch.stack([ends[1:], ends[:-1]]))[0, 1]) < 0.03


def test_seeds_chunks_and_threads():
    def run(threads=1, **options):
        try:
            torch.set_num_threads(threads)
            torch.manual_seed(5)
            return sample(walk, **options)[0]
        finally:
            torch.set_num_threads(1)

    first = run()
    assert not torch.equal(first, sample(walk)[0])
    assert all(
        torch.equal(first, x) for x in (run(), run(3), run(chunk_size=777), run(compile="auto"))
    )


def test_a_generator():
    generator, state = torch.Generator(), torch.get_rng_state()
    draw = lambda x: torch.randn((), generator=generator)
    found = [(generator.manual_seed(seed), sample(draw, 50))[1] for seed in (1, 1, 2)]
    assert torch.equal(found[0], found[1]) and not torch.equal(found[0], found[2])
    assert torch.equal(state, torch.get_rng_state())


def test_each_randomness():
    draw = lambda x: torch.randn(2) if x > 0 else torch.zeros(2)
    same = sample(draw, 50, randomness="same")
    assert (same == same[0]).all() and same[0, 0] != same[0, 1]
    assert not torch.equal(same, sample(draw, 50, randomness="same"))
    torch.manual_seed(1)
    by_default = sample(draw, 1000, randomness="same", compile="auto")[0]
    torch.manual_seed(1)
    assert torch.equal(by_default, torch.randn(2))
    with pytest.raises(RuntimeError, match="randomness"):
        sample(draw, 50, randomness="error")
    assert explain(vmap(draw, compile=True), -torch.ones(3)).step == "compiled"


def test_a_function_that_seeds_is_not_compiled():
    def f(x):
        torch.manual_seed(0)
        return torch.rand(()) if x > 0 else x

    with pytest.raises(Exception, match="compile=True"):
        sample(f, 5)


@pytest.mark.parametrize("randomness", ["different", "same"])
def test_an_example_that_leaves_keeps_its_draws(randomness):
    def f(x, base):
        first, many = torch.rand((), **F64), torch.randn(40, **F64)
        big = base ** int(first * 40 + 30)
        return first + big % 1, many, torch.multinomial(WEIGHTS, 1), x.clone().exponential_()

    found = []
    for base in 1, 3:
        torch.manual_seed(1)
        found.append(vmap(f, (0, None), 0, randomness, compile=True)(torch.ones(60), base))
    torch.manual_seed(1)
    assert leavers(f, torch.ones(60), 3, in_dims=(0, None), randomness=randomness) > 20
    torch.testing.assert_close(*found)


def test_gradients_through_draws():
    scale = torch.tensor(2.0, **F64, requires_grad=True)

    def f(x):
        y = D.Normal(0 * x, scale).rsample()
        return y * y if y > 0 else 0 * y

    found = sample(f, 300).sum()
    (slope,) = torch.autograd.grad(found, scale, retain_graph=True)
    assert math.isclose(slope, found.item(), rel_tol=1e-9)
    (again,) = torch.autograd.grad(found, scale, create_graph=True)
    assert math.isclose(again.item(), slope, rel_tol=1e-9)
    assert math.isclose(torch.autograd.grad(again, scale)[0], found.item() / 2, rel_tol=1e-9)
