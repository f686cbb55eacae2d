"""Run on every rank by test_distributed.py. Prints one line for each check that passed."""

import datetime

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import batching
from batching import clipped_grad_sum, per_sample_grad, per_sample_grad_norm, psum, vmap
from batching.distributed import shard
from tests.oracle import assert_same, loop
from tests.privacy import group_program


def branching(x, w):
    y = {"y": x @ w, "sign": True, "unit": "m"}
    return y if x[0] > 0 else {"unit": "m", "sign": False, "y": -y["y"].cos()}


def ordered(x, w):
    return dict(sorted(branching(x, w).items()))


def gathers_uneven_and_empty_shares():
    for size in 5, 2, 1:
        xs, w = torch.randn(3, size), torch.randn(3, 2)
        got = shard(vmap(branching, (1, None), -1, chunk_size=2, fallback="error"))(xs, w)
        assert_same(dict(sorted(got.items())), loop(ordered, (1, None), -1)(xs, w))
    assert shard(vmap(torch.sin))(torch.empty(0, 2)).shape == (0, 2)
    shared = shard(vmap(lambda x: (x * 1j, w + 1), out_dims=(0, None)))(xs)
    assert_same(shared, (xs * 1j, w + 1))


def computes_only_its_share():
    seen = []
    shard(vmap(lambda x: seen.append(x.item()) or x, fallback="allow"))(torch.arange(5.0))
    assert seen == [[0, 1, 2], [3, 4]][dist.get_rank()]


def reduces():
    folds = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
    for name, fold in folds.items():
        for xs in torch.randn(5, 3), torch.randn(1, 3), torch.randn(7, 3).bfloat16():
            assert_same(shard(vmap(torch.sin, reduce=name))(xs), fold(xs.sin(), 0))


def joins_ragged_outputs():
    f, ns = lambda n: torch.ones(4)[:n] * n, torch.tensor([1, 2, 4])
    for ragged in "pad", "list":
        assert_same(shard(vmap(f, ragged=ragged))(ns), vmap(f, ragged=ragged)(ns))
    with pytest.raises(ValueError, match="differs between examples"):
        shard(vmap(f))(torch.tensor([1, 2]))


def takes_the_gradient_functions():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    loss = lambda x, y: F.cross_entropy(model(x), y)
    for function in (
        per_sample_grad(loss, model),
        per_sample_grad_norm(loss, model, return_losses=True),
        clipped_grad_sum(loss, model, 0.5),
        clipped_grad_sum(loss, model, 0.5, return_norms=True),
    ):
        for size in 5, 1:
            x, y = torch.randn(size, 3), torch.randint(2, (size,))
            assert_same(shard(function)(x, y=y), function(x, y=y))


def shares_no_draw_and_stays_in_step():
    generator = torch.Generator().manual_seed(1)
    f = lambda x: torch.cat([torch.rand(3), torch.rand(3, generator=generator)]).double()
    mapped = shard(vmap(f, randomness="different"))
    draws = torch.cat([mapped(torch.zeros(size)) for size in (4, 1, 4)])
    assert len(draws.unique()) == draws.numel()
    nexts = [None, None]
    dist.all_gather_object(nexts, torch.rand(()).item())
    assert nexts[0] == nexts[1]


def shares_every_draw_under_same():
    torch.manual_seed(dist.get_rank())
    mapped = shard(vmap(lambda x: torch.rand(3), randomness="same"))
    first, second = mapped(torch.zeros(4)), mapped(torch.zeros(4))
    assert len(first.unique(dim=0)) == 1 and not torch.equal(first, second)


def refuses_gradients_by_name():
    w = torch.ones(2, requires_grad=True)
    got = shard(vmap(lambda x: x @ w))(torch.ones(3, 2))
    for backward in got.sum().backward, lambda: torch.autograd.grad(got.sum(), w):
        with pytest.raises(RuntimeError, match=r"shard\(vmap.*gradients do not flow"):
            backward()


def raises_everywhere():
    def f(x):
        if x > 2:
            raise KeyError("too large")
        return x

    with pytest.raises(KeyError if dist.get_rank() else RuntimeError, match="too large"):
        shard(vmap(f))(torch.arange(4.0))
    with pytest.raises(ValueError, match=r"given \[2, 3\] examples"):
        shard(vmap(f))(torch.zeros(2 + dist.get_rank()))
    with pytest.raises(RuntimeError, match="sharded over several ranks"):
        shard(vmap(lambda x: psum(x, "b"), axis_name="b"))(torch.zeros(4))
    assert_same(shard(vmap(f))(torch.ones(3)), torch.ones(3))


def works_in_a_subgroup():
    group = dist.new_group([1])
    mapped = batching.distributed.shard(vmap(torch.neg), group)
    if dist.get_rank() == 1:
        assert_same(mapped(torch.ones(3)), -torch.ones(3))
    else:
        with pytest.raises(RuntimeError, match="not in `group`"):
            mapped(torch.ones(3))


CHECKS = [
    gathers_uneven_and_empty_shares,
    computes_only_its_share,
    reduces,
    joins_ragged_outputs,
    takes_the_gradient_functions,
    shares_no_draw_and_stays_in_step,
    shares_every_draw_under_same,
    refuses_gradients_by_name,
    raises_everywhere,
    works_in_a_subgroup,
    *group_program.CHECKS,
]

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    for check in CHECKS:
        torch.manual_seed(0)
        check()
        print(f"passed {check.__name__}\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()
