"""Random programs of views and writes, where a copy in place of a view would show."""

import random

import pytest
import torch

from batching import FallbackError, vmap
from tests.oracle import assert_like_loop, assert_same, loop

W = torch.arange(9.0).double().view(3, 3).sin()
# By the rank that they need and the rank that they give. Every dim has size 3.
READS = [
    *[(rank, rank - 1, text) for rank in (1, 2, 3) for text in ("{}[i]", "{}[..., j]", "{}[1]")],
    *[(rank, rank, text) for rank in (0, 1, 2, 3) for text in ("{} * 2", "{}.contiguous()")],
    *[(rank, rank, "{0}.flatten().view({0}.shape)") for rank in (2, 3)],
    (2, 2, "{}.T"),
    (2, 1, "{}[:, i].contiguous()"),
    (3, 1, "{}[:, i].flatten()[:3]"),
    (2, 2, "W @ {}"),
    (2, 0, "{}[i, j]"),
    (2, 1, "{}.reshape(-1)[::4]"),
    (3, 1, "{}[i, :, j]"),
    (3, 2, "{}.flatten(0, 1)[::3]"),
]
WRITES = ["{}.mul_(1.5)", "{0}.add_({1}.sum())", "{0}.copy_({1}.mean())"]
ASSIGNMENTS = ["{}[i] += 1", "{0}[j] = {1}.sum()", "{0}[i] = {0}[j]", "{}[0] *= 2"]


def program(seed, second="W + 1"):
    rng = random.Random(seed)
    ranks, lines = [3, 2], ["v0 = x * 1", f"v1 = {second}", "i = i.clone()"]
    for _ in range(rng.randint(3, 9)):
        n, other, kind = rng.randrange(len(ranks)), rng.randrange(len(ranks)), rng.random()
        if kind < 0.6:
            _, rank, text = rng.choice([read for read in READS if read[0] == ranks[n]])
            lines.append(f"v{len(ranks)} = {text.format(f'v{n}')}")
            ranks.append(rank)
        elif kind < 0.95:
            text = rng.choice(WRITES + ASSIGNMENTS * (ranks[n] > 0))
            lines.append(text.format(f"v{n}", f"v{other}"))
        else:
            lines.append("i.sub_(1).remainder_(3)")
    chosen = rng.sample(range(len(ranks)), 2)
    lines.append(f"return {', '.join(f'v{n}' for n in chosen)}, x.sum()")
    text = "def func(x, i, j):\n" + "".join(f"    {line}\n" for line in lines)
    exec(text, scope := {"W": W})
    return scope["func"], text


def compare(seed, way):
    # In inference mode, a write into a shared tensor leaves no trace.
    func, text = program(seed, "W + x[0] + i" if way == "inference" else "W + 1")
    print(text)
    dim = 0 if way == "shortcut" else seed % 4
    x = torch.randn(*[3] * dim, 4, *[3] * (3 - dim), dtype=torch.float64)
    args, dims = (x, torch.randint(3, (4,)), torch.randint(3, (4,))), (dim, 0, 0)
    if way == "shortcut":
        return assert_like_loop(func, *args, fallback="allow")
    if way == "nested":
        inner, outer = [(dim, None, 0), (None, 0, None)][:: 1 if seed % 8 < 4 else -1]
        want = loop(loop(func, inner), outer)(*args)
        mapped = vmap(vmap(func, inner, fallback="allow"), outer, fallback="allow")
        return assert_same(mapped(*args), want)
    x.requires_grad_(way == "backward")
    loss = torch.func.grad(lambda *args: sum(y.sin().sum() for y in func(*args)))
    with torch.inference_mode(way == "inference"):
        tested = loss if way == "grad" else func
        try:
            loop(tested, dims)(*args)
        except RuntimeError as error:
            # Autograd takes a view for a leaf if its base has only since come to require grad.
            assert "a leaf Variable" in str(error)
            return None
        assert_like_loop(tested, *args, in_dims=dims, fallback="allow")


@pytest.mark.parametrize("way", ["plain", "shortcut", "backward", "grad", "nested", "inference"])
def test_random_programs(way):
    for seed in range(150):
        compare(seed, way)


@pytest.mark.parametrize("part", [1, slice(1, 2)])
def test_assigning_part_of_a_view_to_its_base_changes_the_rest_of_it(part):
    def func(x, i):
        x = x * 1
        row = x[i]
        x[:, 0] = row[part]
        return row

    assert_like_loop(func, torch.randn(4, 3, 3), torch.tensor([0, 1, 2, 0]))


def test_a_reshape_that_is_written_once_its_source_is_gone_stays_vectorised():
    assert_like_loop(lambda x: (x * 2).flatten().relu_(), torch.randn(3, 4, 5), in_dims=1)


def test_a_reshape_that_is_written_stays_vectorised_if_its_source_is_not_read():
    def func(x):
        source = x * 2
        return source.reshape(-1).relu_()

    assert_like_loop(func, torch.randn(3, 4, 5), in_dims=1)


def test_a_reshape_of_an_argument_is_a_copy_in_the_loop_too():
    x = torch.randn(3, 4, 5)
    assert_like_loop(lambda x: (x.flatten().relu_(), x), x, in_dims=1)


def test_a_write_that_has_to_cross_a_reshape_is_reported():
    def func(x):
        x = x * 2
        x.flatten()[::4] += 1
        return x

    with pytest.raises(FallbackError, match="a reshaped tensor has to share a change in place"):
        vmap(func, 1, fallback="error")(torch.randn(3, 4, 3))


@pytest.mark.parametrize(
    "func", [lambda x: (x * 1).as_strided((3, 3), (3, 1)), lambda x: (x * 1).view(torch.int64)]
)
def test_raw_memory_is_read_as_in_the_loop(func):
    assert_like_loop(func, torch.randn(4, 4, 5), in_dims=2, fallback="allow")


def test_operators_that_take_strided_views_stay_vectorised():
    def func(x):
        return torch.stft(x * 1, 8, window=torch.ones(8), center=False, return_complex=True).abs()

    assert_like_loop(lambda x: torch.func.jvp(func, (x,), (x,)), torch.randn(32, 3), in_dims=1)
