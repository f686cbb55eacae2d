"""Checks of `group=` against one process, which sharded_program.py runs on two ranks."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from batching import clipped_grad_sum, per_sample_grad_norm, private_backward, shared
from batching.distributed import shard
from batching.gradients.collect.clipping import ClippedSum
from tests.privacy.reference import Tagger, clipped_by_loop, examples, flat, grads_of, loss_of


def replicated(model):
    return DistributedDataParallel(model, find_unused_parameters=True)


def sharded(model, shape=(2,), **options):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    fully_shard(model.encoder, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def each_wrapping(*others):
    for wrap in (lambda model: model), replicated, sharded, *others:
        plain = Tagger()
        yield plain, wrap(copy.deepcopy(plain))


def mine(batch, cut):
    return [each[cut:] if dist.get_rank() else each[:cut] for each in batch]


def whole(tensors):
    return {
        name.removeprefix("module."): x.full_tensor() if isinstance(x, DTensor) else x
        for name, x in tensors.items()
    }


def from_all(value):
    found = [None, None]
    dist.all_gather_object(found, value)
    return found


def sums_over_ranks_that_run_differently():
    groups, batch = {"encoder.*": 0.1, "*": 0.5}, examples(9)
    batch[2][5] = math.nan
    for plain, model in each_wrapping(lambda model: sharded(model, (2, 1))):

        def loss(x, y, w, loops, model=model):
            x = torch.from_numpy(x.numpy()) if loops else x
            return loss_of(model)(x, y, w) * [1, 1][int(y) % 2]

        want, norms = clipped_by_loop(loss_of(plain), plain, batch, groups)
        for cut, chunk_size in (0, "auto"), (9, None), (3, 2 + dist.get_rank()), (4, None):
            options = {"chunk_size": chunk_size, "fallback": "allow", "return_norms": True}
            sums, got = clipped_grad_sum(
                loss, model, groups, nonfinite="zero", group=dist.group.WORLD, **options
            )(*mine(batch, cut), loops=cut == 4 and dist.get_rank() == 1)
            assert_close(whole(sums), want)
            assert_close(list(got.values()), mine(norms.values(), cut), equal_nan=True)
            for name, parameter in model.named_parameters():
                placements = getattr(parameter, "placements", None)
                assert getattr(sums[name], "placements", None) == placements


def clips_units_across_ranks():
    batch, ids = examples(10), torch.tensor([1, 2, 1, 3, 5, 2, 4, 1, 4, 5])
    batch[2][9] = math.nan
    for plain, model in each_wrapping():
        options = {"unit": lambda *batch: batch[3], "nonfinite": "zero", "return_norms": True}
        sums, norms = clipped_grad_sum(
            loss_of(model), model, 0.5, group=dist.group.WORLD, chunk_size=2, **options
        )(*mine([*batch, ids], 5))
        want, all_norms = clipped_by_loop(loss_of(plain), plain, batch, 0.5, ids.tolist())
        assert_close((whole(sums), [norms]), (want, mine([all_norms], 5)), equal_nan=True)


def trains_like_one_process():
    for plain, model in each_wrapping():
        # Wrappers bring their own ranks, and only the first rank's generator counts.
        group = dist.group.WORLD if type(model) is Tagger else None
        steps = [
            (
                private_backward(loss_of(net), net, 0.5, 1.0, 6, generator=generator, group=ranks),
                torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9),
            )
            for net, generator, ranks in (
                (plain, torch.Generator().manual_seed(0), None),
                (model, torch.Generator().manual_seed(dist.get_rank()), group),
            )
        ]
        for size, cut in (7, 3), (0, 0), (4, 0), (4, 4):
            batch = examples(size)
            for (backward, optimizer), given in zip(steps, (batch, mine(batch, cut))):
                backward(*given if len(given[0]) else ())
                optimizer.step()
            with torch.no_grad():
                x = examples(2)[0]
                assert_close(model(x), plain(x))
        if hasattr(model, "reshard"):
            model.reshard()
        got = whole(dict(model.named_parameters()))
        assert_close(got, dict(plain.named_parameters()))
        assert torch.equal(*from_all(flat(got).detach()))


def accumulates_however_many_micro_batches_each_rank_has():
    batch, ids = examples(10), torch.tensor([0, 0, 1, 2, 3, 4, 0, 5, 6, 3])
    early, last = [([[0, 1], [2], [3]], [4]), ([[5, 6]], [7, 8, 9])][dist.get_rank()]
    for (plain, model), unit in zip(each_wrapping(sharded), [None, lambda *batch: batch[3]] * 2):
        options = {"unit": unit, "group": dist.group.WORLD, "return_losses": True}
        backward = private_backward(loss_of(model), model, 0.5, 0, 1, **options)
        for rows in early:
            backward.accumulate(*(x[rows] for x in (*batch, ids)))
        losses = backward(*(x[last] for x in (*batch, ids)))
        want = clipped_by_loop(loss_of(plain), plain, batch, 0.5, unit and ids.tolist())[0]
        assert_close(whole(grads_of(model)), want)
        assert len(losses) == len(last)
        with pytest.raises(RuntimeError, match="no update has used"):
            backward()
    backward.accumulate(*mine([x[:1] for x in (*batch, ids)], 1))
    with pytest.raises(ValueError, match="unit 0 was clipped"):
        backward.accumulate(*mine([x[:1] for x in (*batch, ids)], 0))


def finds_the_wrapper_of_the_module_that_it_is_given():
    plain, batch = Tagger(), examples(6)
    want = clipped_by_loop(loss_of(plain), plain, batch, 0.5)[0]
    inner = copy.deepcopy(plain)
    early = private_backward(loss_of(inner), inner, 0.5, 0, 1)
    early(*batch)
    wrapper = replicated(inner)
    for backward in early, private_backward(loss_of(wrapper), inner, 0.5, 0, 1):
        inner.zero_grad()
        backward(*mine(batch, 2))
        assert_close(grads_of(inner), want)


def compiles_once():
    graphs, batch = [], examples(7)
    policy = MixedPrecisionPolicy(param_dtype=torch.float32, output_dtype=torch.float32)
    for plain, model in each_wrapping(lambda model: sharded(model, mp_policy=policy)):
        backward = private_backward(
            loss_of(model), model, 0.5, 0, 1, group=dist.group.WORLD, chunk_size=None
        )
        compiled = torch.compile(backward, backend=lambda graph, _: graphs.append(graph) or graph)
        for _ in range(6):
            model.zero_grad()
            compiled(*mine(batch, 3))
            assert_close(
                whole(grads_of(model)), clipped_by_loop(loss_of(plain), plain, batch, 0.5)[0]
            )
        assert len(backward.recorder.situations) <= 2 and backward.recorder.situations[0].programs
    assert len(graphs) == 4


def gives_no_two_shards_or_examples_the_same_draw():
    model = fully_shard(nn.Linear(40, 4), mesh=init_device_mesh("cpu", (2,)))
    loss = lambda x: (0 * model(x).sum(), F.dropout(x))
    masks = private_backward(loss, model, 1.0, 1.0, 1, has_aux=True)(torch.ones(1, 40))
    noise = flat(whole(grads_of(model)))
    assert len(noise.unique()) == len(noise) and not torch.equal(*from_all(masks))
    torch.manual_seed(dist.get_rank())
    same = private_backward(loss, model, 1.0, 1.0, 1, has_aux=True, randomness="same")
    assert torch.equal(*from_all(same(torch.ones(1, 40))))


def leaves_ordinary_training_working():
    batch = examples(6)
    for plain, model in list(each_wrapping())[1:]:
        # For DistributedDataParallel, the loss calls the wrapper and we are given what it wraps.
        inner = getattr(model, "module", model)
        clipped = clipped_grad_sum(loss_of(model), inner, 0.5, group=dist.group.WORLD, chunk_size=2)
        for _ in range(2):
            for net in model, plain:
                net.zero_grad()
                loss_of(net)(*batch).backward()
            assert_close(whole({"": inner.head.bias.grad})[""], plain.head.bias.grad)
            want, norms = clipped_by_loop(loss_of(plain), plain, batch, 0.5)
            assert_close(whole(clipped(*mine(batch, 0))), want)
        assert_close(per_sample_grad_norm(loss_of(model), model)(*batch), norms)


def follows_a_policy_of_mixed_precision():
    plain, x = nn.Linear(8, 4), torch.randn(6, 8)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, output_dtype=torch.float32)
    model = fully_shard(copy.deepcopy(plain), mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    loss = lambda x: model(x) @ torch.ones(4)
    private_backward(loss, model, 0.5, 0, 1)(*mine([x], 2))
    want = clipped_by_loop(lambda x: plain(x).sum(), plain, [x], 0.5)[0]
    assert_close(whole(grads_of(model)), want, atol=0.02, rtol=0.02)


def raises_on_all_ranks():
    rank, batch = dist.get_rank(), examples(4)
    for _, model in each_wrapping():

        def step(loss, *batch, max_norm=1.0, model=model):
            private_backward(loss, model, max_norm, 1.0, 4, group=dist.group.WORLD, chunk_size=1)(
                *batch
            )

        def failing(x, y, w, divisor, model=model):
            return loss_of(model)(x, y, w) * (1 / int(divisor))

        with pytest.raises(ZeroDivisionError if rank else RuntimeError, match="division by zero"):
            step(failing, *batch, torch.tensor([1, 1, 1 - rank, 1]))
        with pytest.raises(ValueError if rank else RuntimeError, match="disagree"):
            step(loss_of(model), *batch[:2], batch[2][rank:])
        with pytest.raises(ValueError, match="ranks 0 and 1 differ in max_norm"):
            step(loss_of(model), *batch, max_norm=1.0 + rank)
        with pytest.raises(RuntimeError, match="reaches no parameter"):
            step(loss_of(Tagger()), *mine(batch, 0))
        assert all(grad is None for grad in grads_of(model).values())
        step(loss_of(model), *batch)
        assert flat(whole(grads_of(model))).all()


def warns_of_replicas_that_differ():
    batch = examples(2)
    torch.manual_seed(dist.get_rank())
    model = Tagger()
    with pytest.warns(UserWarning, match=r"embed\.weight differs between ranks 0 and 1"):
        private_backward(loss_of(model), model, 1.0, 1.0, 4, group=dist.group.WORLD)(*batch)


def never_sends_a_chunk_twice():
    model, close = sharded(Tagger()), ClippedSum.close

    def close_and_fail(self):
        close(self)
        if dist.get_rank() and self.count > 1:
            raise torch.OutOfMemoryError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ClippedSum, "close", close_and_fail)
        with pytest.raises(RuntimeError, match="cannot run again"):
            clipped_grad_sum(loss_of(model), model, 1.0)(*examples(6))


def shard_takes_the_options_or_refuses():
    model, batch = Tagger(), examples(5)
    loss = lambda x, y, w, scale: (loss_of(model)(x, y, w) * scale, {"y": y, "unit": "m"})
    options = {"has_aux": True, "return_norms": True, "parameters": ["e*"], "nonfinite": "zero"}
    clipped = clipped_grad_sum(loss, model, {"encoder.*": 0.1, "*": 0.5}, **options)
    got, want = (f(*batch, shared(torch.tensor(2.0))) for f in (shard(clipped), clipped))
    assert got[2].pop("unit") == want[2].pop("unit")
    assert_close(got, want)
    for function in (
        clipped_grad_sum(loss, model, 1.0, unit=lambda *batch: batch[1]),
        clipped_grad_sum(loss, model, 1.0, group=dist.group.WORLD),
        private_backward(loss, model, 1.0, 1.0, 4),
    ):
        with pytest.raises(ValueError, match="Give it group="):
            shard(function)


CHECKS = [
    sums_over_ranks_that_run_differently,
    clips_units_across_ranks,
    trains_like_one_process,
    accumulates_however_many_micro_batches_each_rank_has,
    finds_the_wrapper_of_the_module_that_it_is_given,
    compiles_once,
    gives_no_two_shards_or_examples_the_same_draw,
    leaves_ordinary_training_working,
    follows_a_policy_of_mixed_precision,
    raises_on_all_ranks,
    warns_of_replicas_that_differ,
    never_sends_a_chunk_twice,
    shard_takes_the_options_or_refuses,
]
