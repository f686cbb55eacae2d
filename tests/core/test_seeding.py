"""A function that sets the random state gets the loop's draws, however it sets it."""

import threading

import pytest
import torch

from batching import FallbackError, explain, vmap
from tests.oracle import assert_same, loop

XS = torch.arange(6.0)
SAVED = torch.Generator().manual_seed(3)
torch.rand(5, generator=SAVED)
STATE = SAVED.get_state()
OUTSIDE = torch.Generator()


def seeds(x):
    getattr(torch, "manual" + "_seed")(0)
    return x + torch.rand(())


def seeds_the_generator_itself(x):
    torch.default_generator.manual_seed(0)
    return x + torch.rand(())


def restores(x):
    torch.set_rng_state(STATE)
    return x + torch.rand(())


def forks(x):
    with torch.random.fork_rng(devices=[]):
        return x + torch.rand(())


def seeds_between_draws(x):
    first = torch.rand(())
    torch.manual_seed(4)
    return x + first + torch.rand(())


def seeds_last(x):
    value = x + torch.rand(())
    torch.manual_seed(4)
    return value


def seeds_by_example(x):
    return torch.rand((), generator=torch.Generator().manual_seed(int(x) // 2))


SETTERS = [seeds, seeds_the_generator_itself, restores, forks, seeds_between_draws, seeds_last]
SETTERS += [
    seeds_by_example,
    lambda x: x + torch.rand((), generator=torch.Generator()),
    lambda x: x + torch.rand((), generator=OUTSIDE.manual_seed(1)),
    lambda x: x + torch.rand((), generator=OUTSIDE.set_state(STATE)),
]


@pytest.mark.parametrize("chunk_size", [None, 1, 4])
@pytest.mark.parametrize("func", SETTERS)
def test_it_gets_the_loops_numbers(func, chunk_size):
    mapped = vmap(func, randomness="different", chunk_size=chunk_size, fallback="allow")
    for _ in range(2):
        results = []
        for call in mapped, loop(func):
            torch.manual_seed(0)
            results.append((call(XS), torch.rand(3)))
        assert_same(*results)


def test_it_is_reported():
    with pytest.raises(FallbackError, match="sets the random state"):
        vmap(seeds, randomness="different", fallback="error")(XS)


def test_in_nested_maps():
    options = {"randomness": "different", "fallback": "allow"}
    xs = XS.view(2, 3)
    assert_same(vmap(vmap(seeds, **options), **options)(xs), loop(loop(seeds))(xs))


@pytest.mark.parametrize("is_default", [False, True])
def test_a_generator_that_was_seeded_before_the_call_draws_as_a_batch_would(is_default):
    generator = torch.default_generator if is_default else torch.Generator()
    f = lambda x: torch.rand(2, generator=generator) + torch.rand(0).sum()
    mapped = vmap(f, randomness="different", fallback="error")
    for _ in range(2):
        want = torch.rand(6, 2, generator=generator.manual_seed(0)), generator.get_state()
        generator.manual_seed(0)
        assert_same((mapped(XS), generator.get_state()), want)


def test_a_function_that_draws_nothing_leaves_the_state_and_runs_once():
    before = torch.get_rng_state()
    assert explain(vmap(torch.sin, randomness="different"), XS).runs == [6]
    assert torch.equal(before, torch.get_rng_state())


def test_draws_of_another_thread_are_not_taken_for_seeding():
    inner = vmap(lambda x: x + torch.rand(()), randomness="different", fallback="error")

    def f(x):
        first = torch.rand(())
        thread = threading.Thread(target=lambda: (torch.rand(3), inner(XS)))
        thread.start()
        thread.join()
        return first + torch.rand(())

    assert len(vmap(f, randomness="different", fallback="error")(XS).unique()) == 6
