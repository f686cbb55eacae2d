"""PyTorch still says each thing that we recognise by its text."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from batching import vmap
from batching.core.internals import messages
from batching.core.internals.messages import Message


class Old(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


class New(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * 2

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


def under_vmap(func, shape=(2, 2), dim=0):
    return lambda: torch.vmap(func, dim)(torch.ones(3, *shape).movedim(0, dim).contiguous())


def use_after_the_map():
    kept = []
    torch.vmap(lambda x: kept.append(x) or x)(torch.ones(2))
    return kept[0] * 2


def numpy_of_a_fake():
    with FakeTensorMode():
        torch.ones(2).numpy()


TRIGGERS = {
    Message.NO_MEMORY: under_vmap(lambda x: x.data_ptr()),
    Message.DATA_ATTRIBUTE: under_vmap(lambda x: setattr(x, "data", x * 2)),
    Message.MEMORY_FORMAT: under_vmap(
        lambda x: x.is_contiguous(memory_format=torch.channels_last), (2, 2, 2, 2)
    ),
    Message.VIEW_STRIDES: under_vmap(lambda x: x.view(4), dim=1),
    Message.VIEW_DTYPE: lambda: torch.ones(2, 2).T.view(torch.float64),
    Message.SQUEEZED_SCALAR: under_vmap(lambda x: x.squeeze(-1), ()),
    Message.REQUIRES_GRAD: under_vmap(lambda x: x.requires_grad_()),
    Message.NO_GRAPH: lambda: torch.autograd.grad(torch.ones(()), torch.ones(())),
    Message.BACKWARD: under_vmap(lambda x: x.sum().backward()),
    Message.GRADIENT_HOOK: under_vmap(lambda x: x.register_hook(print)),
    Message.NO_VMAP_RULE: under_vmap(New.apply),
    Message.NO_SETUP_CONTEXT: under_vmap(Old.apply),
    Message.COMPILED: lambda: compiled_backward(),
    Message.ESCAPED: use_after_the_map,
    Message.CANNOT_BATCH: under_vmap(lambda x: x.sum().item()),
    Message.CAPTURED_WRITE: lambda: torch.func.grad(torch.ones(()).add_)(torch.ones(())),
    Message.OUT_OF_MEMORY: lambda: torch.empty(2**60, dtype=torch.uint8),
    Message.FAKE_HAS_NO_DATA: numpy_of_a_fake,
    Message.META_HAS_NO_DATA: lambda: torch.ones((), device="meta").item(),
}


def compiled_backward():
    x = torch.ones(2, requires_grad=True)
    y = torch.compile(torch.sin, backend="aot_eager")(x)
    torch.vmap(lambda seed: torch.autograd.grad(y, x, seed))(torch.eye(2))


@pytest.mark.parametrize("message", Message, ids=lambda message: message.name)
def test_pytorch_says_it(message):
    with pytest.raises((RuntimeError, KeyError)) as caught:
        TRIGGERS[message]()
    assert messages.identify(caught.value) is message, caught.value


def test_an_error_of_the_users_that_sounds_like_one_is_theirs():
    def f(x):
        raise RuntimeError("vmap: my own complaint")

    with pytest.raises(RuntimeError, match="my own complaint"):
        vmap(f, fallback="error")(torch.ones(2))
