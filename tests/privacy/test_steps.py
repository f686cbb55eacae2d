"""`private_backward` in a training loop: micro-batches, and what is left in `.grad`."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from batching import explain, private_backward
from tests.privacy.reference import clipped_by_loop, flat, grads_of, loss_of


def cut(batch, *edges):
    return [[each[a:b] for each in batch] for a, b in zip((0, *edges), (*edges, None))]


@pytest.mark.parametrize("max_norm", [0.5, {"encoder.*": 0.1, "*": 0.5}])
def test_micro_batches_make_the_step_of_their_union(model, batch, max_norm):
    whole, parts = (
        private_backward(
            loss_of(model), model, max_norm, 2.0, 9, generator=generator, return_losses=True
        )
        for generator in (torch.Generator(), torch.Generator())
    )
    for edges in (3, 3, 9), (14,):
        losses = whole(*batch)
        want = grads_of(model)
        *early, last = cut(batch, *edges)
        found = [parts.accumulate(*part) for part in early]
        assert all(grad is want[name] for name, grad in grads_of(model).items())
        found.append(parts(*last))
        assert_close((grads_of(model), torch.cat(found)), (want, losses))
        model.zero_grad()


def test_a_call_that_raises_keeps_what_was_accumulated(model, batch):
    backward = private_backward(loss_of(model), model, 0.5, 0, 1, chunk_size=2)
    first, second = cut(batch, 6)
    backward.accumulate(*first)
    bad = [torch.cat([second[0][:-1], torch.full((1, 3), 99)]), *second[1:]]
    for call in backward.accumulate, backward:
        with pytest.raises(IndexError):
            call(*bad)
    backward(*second)
    assert_close(grads_of(model), clipped_by_loop(loss_of(model), model, batch, 0.5)[0])


def test_no_unit_is_clipped_twice(model, batch):
    ids = torch.arange(14) // 2
    backward = private_backward(loss_of(model), model, 0.5, 0, 1, unit=lambda *batch: batch[3])
    want = clipped_by_loop(loss_of(model), model, batch, 0.5, ids.tolist())[0]
    first, second = cut([*batch, ids], 6)
    for _ in range(2):
        backward.accumulate(*first)
        for call in backward.accumulate, backward:
            with pytest.raises(ValueError, match="unit 2 was clipped"):
                call(*cut([*batch, ids], 5)[1])
        backward(*second)
        assert_close(grads_of(model), want)
        model.zero_grad()


def by_hand(change):
    return lambda model: [change(p) for p in model.parameters()]


def step_of(kind, **options):
    return lambda model: kind(model.parameters(), **options).step()


@pytest.mark.parametrize("width", [3, 5000])
@pytest.mark.parametrize(
    "use",
    [
        step_of(torch.optim.SGD, lr=0.0),
        step_of(torch.optim.Adam, lr=0.0, fused=True),
        by_hand(torch.no_grad()(lambda p: p.sub_(0 * p.grad))),
        by_hand(lambda p: p.data.sub_(p.grad, alpha=1e-6)),
        by_hand(lambda p: setattr(p, "data", p.data - p.grad)),
        by_hand(lambda p: p.grad.data.zero_()),
        nn.Module.zero_grad,
        lambda model: model.zero_grad(set_to_none=False),
    ],
)
def test_a_gradient_is_overwritten_only_once_it_is_used(use, width):
    model, x = nn.Linear(width, 1, bias=False), torch.randn(4, width)
    backward = private_backward(model, model, 1.0, 1.0, 4)
    for _ in range(2):
        backward(x)
        grad = model.weight.grad
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        torch.optim.SGD(nn.Linear(1, 1).parameters()).step()
        with pytest.raises(RuntimeError, match=r"accumulate.*zero_grad"):
            backward(x)
        assert model.weight.grad is grad
        use(model)


def test_explain_leaves_no_gradient_to_protect(model, batch):
    backward = private_backward(loss_of(model), model, 0.5, 0, 1)
    assert explain(backward, *batch).step == "direct"
    backward(*batch)


def test_a_layer_that_is_frozen_between_steps_stays(model, batch):
    backward = private_backward(loss_of(model), model, 0.5, 1.0, 1)
    optimizer = torch.optim.SGD(model.parameters())
    backward(*batch)
    optimizer.step()
    model.encoder.requires_grad_(False)
    backward(*batch)
    assert all(p.grad is None for p in model.encoder.parameters())


def test_of_earlier_gradients_only_private_ones_stay(model, batch):
    def step(pattern):
        private_backward(loss_of(model), model, 0.5, 1.0, 1, parameters=pattern)(*batch)
        return {name.split(".")[0] for name, grad in grads_of(model).items() if grad is not None}

    loss_of(model)(*batch).backward()
    assert step("embed.*") == {"embed"}
    assert step("encoder.*") == {"embed", "encoder"}
    loss_of(model)(*batch).backward(inputs=[model.embed.weight])
    assert step("head.bias") == {"encoder", "head"}
    torch.optim.SGD(model.parameters()).step()
    assert step("embed.*") == {"embed"}


def test_a_grad_scaler_is_refused(model, batch):
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters())
    before = flat(model.state_dict())
    with pytest.raises(RuntimeError, match=r"private_backward.*GradScaler.*bfloat16"):
        private_backward(lambda *x: scaler.scale(loss_of(model)(*x)), model, 0.5, 1.0, 1)(*batch)
    scaler.scale(torch.ones(()))
    private_backward(loss_of(model), model, 0.5, 1.0, 1)(*batch)
    for method in scaler.unscale_, scaler.step:
        with pytest.raises(RuntimeError, match=r"GradScaler.*private_backward"):
            method(optimizer)
    assert torch.equal(flat(model.state_dict()), before)
    torch.amp.GradScaler("cpu", enabled=False).step(optimizer)
    optimizer.zero_grad()
    scaler.scale(loss_of(model)(*batch)).backward()
    scaler.step(optimizer)


def test_float16_autocast_needs_no_scaler(model, batch):
    with torch.autocast("cpu", torch.float16):
        private_backward(loss_of(model), model, 0.5, 0, 1)(*batch)
    want = clipped_by_loop(loss_of(model), model, batch, 0.5)[0]
    assert_close(grads_of(model), want, atol=3e-3, rtol=3e-3)
