import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D

from batching import FallbackError, cond, explain, per_example, vmap, while_loop
from tests.oracle import assert_like_loop, assert_same

DRAWS = {
    "rand": lambda x: torch.rand(40),
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(9, (40,)),
    "randperm": lambda x: torch.randperm(40),
    "fill": lambda x: torch.empty(40).normal_(),
    "fill mapped": lambda x: x.clone().uniform_(),
    "out": lambda x: torch.rand(40, out=torch.empty(40)),
    "bernoulli": torch.bernoulli,
    "bernoulli_": lambda x: torch.empty_like(x).bernoulli_(x),
    "normal": lambda x: torch.normal(x, 2.0),
    "multinomial": lambda x: torch.multinomial(x, 20),
    "dropout": F.dropout,
    "shared dropout": lambda x: F.dropout(torch.ones(40)),
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "feature dropout": lambda x: F.dropout1d(x[:, None]),
    "alpha dropout": lambda x: F.alpha_dropout(x, training=True),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "gumbel": F.gumbel_softmax,
    "Normal": lambda x: D.Normal(x, 1.0).rsample(),
    "Exponential": lambda x: D.Exponential(x).sample(),
    "Categorical": lambda x: D.Categorical(x).sample((30,)),
    "Gamma": lambda x: D.Gamma(x, 1.0).sample(),
    "Beta": lambda x: D.Beta(x, x).sample(),
    "Poisson": lambda x: D.Poisson(x).sample(),
    "Binomial": lambda x: D.Binomial(9, x).sample(),
    "per_example": per_example(lambda x: torch.rand(40)),
    "in the loop": lambda x: torch.rand(40) + x.numpy()[0],
}
LOOPED = {"in the loop", "Beta"}
LOOPED_UNDER_SAME = {"Categorical", "Gamma", "Poisson", "Binomial"}


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("randomness", ["same", "different"])
@pytest.mark.parametrize("name", DRAWS)
def test_each_kind_of_draw(name, randomness, chunk_size):
    f, xs = DRAWS[name], torch.full((5, 40), 0.5)
    looped = name in LOOPED or (randomness == "same" and name in LOOPED_UNDER_SAME)
    mapped = vmap(
        f, 0, 0, randomness, chunk_size=chunk_size, fallback="allow" if looped else "error"
    )
    got, one = mapped(xs), f(xs[0])
    assert (got.shape, got.dtype) == ((5, *one.shape), one.dtype)
    assert len(got.unique(dim=0)) == (1 if randomness == "same" else 5)
    assert not torch.equal(got, mapped(xs))


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_refused_by_default(name):
    with pytest.raises(RuntimeError, match=r'randomness is "error".*"different"'):
        vmap(DRAWS[name], fallback="allow")(torch.full((2, 40), 0.5))


@pytest.mark.parametrize("name", sorted(set(DRAWS) - LOOPED))
def test_different_draws_have_the_loops_distribution(name):
    f, xs = DRAWS[name], torch.linspace(0.1, 0.9, 40).expand(400, 40)
    got = vmap(f, randomness="different")(xs).flatten(1).double()
    want = torch.stack([f(x) for x in xs]).flatten(1).double()
    error = ((got.var(0) + want.var(0)) / 400).sqrt()
    assert ((got.mean(0) - want.mean(0)).abs() <= 5 * error + 1e-9).all()
    assert 0.85 < got.std() / want.std() < 1.15


def test_same_holds_for_a_users_generator_across_chunks():
    generator = torch.Generator().manual_seed(3)
    f = lambda x: torch.rand(3, generator=generator) + torch.randn_like(x, generator=generator)
    got = vmap(f, randomness="same", chunk_size=2)(torch.zeros(5, 3))
    generator.manual_seed(3)
    assert_same(got, f(torch.zeros(3)).expand(5, 3))


@pytest.mark.parametrize("outer", ["same", "different"])
@pytest.mark.parametrize("inner", ["same", "different"])
def test_nested_levels_keep_their_own_randomness(outer, inner):
    row = vmap(lambda x: x + torch.rand(()), randomness=inner, chunk_size=2)
    got = vmap(row, randomness=outer, chunk_size=2)(torch.zeros(3, 4))
    assert len(got.unique()) == (1 if outer == "same" else 3) * (1 if inner == "same" else 4)


def within(rate, expected, count):
    return abs(float(rate) - expected) < 4.5 * (expected * (1 - expected) / count) ** 0.5


def test_the_acceptance_rate_of_a_metropolis_step():
    def step(x):
        proposal = x + 2 * torch.randn(())
        if torch.rand(()).log() < (x * x - proposal * proposal) / 2:
            return proposal, True
        return x, False

    mapped = vmap(step, randomness="different", fallback="error")
    for _ in range(2):
        after, accepted = mapped(torch.randn(20000))
        assert within(accepted.double().mean(), 0.5, 20000)  # 2 / pi * atan(2 / 2)
        assert abs(after.std() - 1) < 0.03


def test_small_batches_are_not_drawn_anew_until_they_agree():
    f = lambda x: x + 1 if torch.rand(()) < 0.2 else x
    hits = [vmap(f, randomness="different")(torch.zeros(2)) for _ in range(1000)]
    assert within(torch.stack(hits).mean(), 0.2, 2000)


def after_branch(x):
    return cond(x > 0, lambda: torch.rand(()), lambda: torch.rand(()) * 1)


def after_trips(x):
    return while_loop(lambda n, u: n < x, lambda n, u: (n + 1, torch.rand(())), (x * 0 - 1, x))[1]


FIRST = {
    "plain": lambda x: torch.rand(()),
    "in place": lambda x: torch.empty(()).uniform_(),
    "generator": lambda x, g=torch.Generator(): torch.rand((), generator=g),  # noqa: B008
    "per_example": per_example(lambda x: torch.rand(())),
    "cond": after_branch,
    "while_loop": after_trips,
    "inner map": lambda x: vmap(torch.rand_like, randomness="different")(x.expand(3))[1],
}


@pytest.mark.parametrize("ending", ["split", "loop"])
@pytest.mark.parametrize("name", FIRST)
def test_an_example_keeps_its_draws_up_to_the_split(name, ending):
    def f(x):
        first = FIRST[name](x)
        if first < 0.3:
            if ending == "loop":
                float(first)
            return first, torch.rand(()), True
        return first, torch.rand(()), False

    fallback = "allow" if ending == "loop" else "error"
    first, second, low = vmap(f, 0, 0, "different", fallback=fallback)(torch.arange(900.0) % 3)
    assert torch.equal(first < 0.3, low) and within(low.double().mean(), 0.3, 900)
    assert len(torch.cat([first, second]).unique()) >= 1798


def test_dropout_keeps_its_mask_and_its_gradient_through_a_split():
    def f(x):
        y = F.dropout(x)
        return (y * 2, 2) if y[0] > 0 else (y * 3, 3)

    xs = (torch.rand(200, 4) + 1).requires_grad_()
    got, factor = vmap(f, randomness="different", fallback="error")(xs)
    assert torch.equal(got[:, 0] > 0, factor == 2) and within(
        (factor == 2).double().mean(), 0.5, 200
    )
    assert_same(torch.autograd.grad(got.sum(), xs)[0], (got / xs).detach())


def test_same_holds_across_branches_and_later_draws_are_new():
    f = lambda x: torch.rand(2) + torch.rand(2) * 0 if x > 0 else torch.rand(2)
    got = vmap(f, randomness="same", fallback="error")(torch.tensor([1.0, -1.0, 1.0]))
    later = torch.rand(2)
    torch.manual_seed(0)
    assert_same(got, torch.rand(2).expand(3, 2))
    assert not torch.equal(later, torch.rand(2))


def seeds_the_default(x, seed):
    torch.manual_seed(seed)
    return x + torch.randn(3) + torch.randperm(3)


def seeds_its_own(x, seed):
    return x + torch.randperm(3, generator=torch.Generator().manual_seed(int(seed)))


def seeds_in_a_branch(x, seed):
    generator = torch.Generator().manual_seed(7)
    draw = lambda: torch.rand(3, generator=generator)
    return x + cond(seed == 1, draw, draw)


def puts_the_state_back(x, seed):
    with torch.random.fork_rng():
        return x + torch.randn(3)


@pytest.mark.parametrize(
    "func", [seeds_the_default, seeds_its_own, seeds_in_a_branch, puts_the_state_back]
)
@pytest.mark.parametrize("seeds", [[4, 4, 4, 4], [1, 2, 3, 4], [2, 1, 2, 3]])
def test_a_function_that_sets_the_random_state_draws_as_in_the_loop(func, seeds):
    args = torch.randn(4, 3), torch.tensor(seeds)
    assert_like_loop(func, *args, randomness="different", fallback="allow")


def test_a_seed_that_is_not_set_costs_no_fallback():
    def func(x, seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        return x + torch.rand(())

    mapped, xs = vmap(func, randomness="different", fallback="error"), 0 * torch.rand(8)
    assert len(mapped(xs).unique()) == 8
    with pytest.raises(FallbackError, match="sets the random state"):
        mapped(xs, seed=3)


def test_a_draw_from_python_is_not_different_for_each_example():
    def f(x):
        return x * random.random()

    with pytest.warns(UserWarning, match="draws from Python's random"):
        vmap(f, randomness="different")(torch.ones(3))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(vmap(f, randomness="different", chunk_size=1)(torch.ones(3)).unique()) == 3


def test_a_split_keeps_each_examples_draw_when_the_function_has_no_source():
    toss = vmap(eval("lambda x: x + (1 if torch.rand(()) < 0.3 else 0)"), randomness="different")
    assert len(explain(toss, torch.zeros(4000)).runs) <= 5
    assert abs(toss(torch.zeros(4000)).mean() - 0.3) < 0.03


@pytest.mark.parametrize("counts", [[3, 1], [1, 3]])
def test_the_same_draws_are_not_repeated_after_the_call(counts):
    f = lambda n: torch.stack([torch.rand(()) for _ in range(n)]).sum()
    torch.manual_seed(1)
    fourth = [torch.rand(()) for _ in range(4)][-1]
    torch.manual_seed(1)
    vmap(f, randomness="same", chunk_size=1)(torch.tensor(counts))
    assert torch.rand(()) == fourth
