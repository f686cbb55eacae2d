"""The loop, errors, and writes that a second run must not repeat."""

import math
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from batching import FallbackError, FallbackWarning, vmap
from tests.oracle import assert_like_loop, assert_same, loop


def hooks(x):
    y = x * 1
    y.register_hook(lambda g: g * 2)
    return y


def on_another_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.sin, x).result()


LOOPED = {
    "item": lambda x: x * len(str(x[0].item())),
    "tolist": lambda x: x * len(repr(x.tolist())),
    "numpy": lambda x: x * torch.from_numpy(np.sort(x.detach().numpy())),
    "asarray": lambda x: x * np.asarray(x.detach()).max().item(),
    "format": lambda x: x * len(f"{x[0]:.2f}"),
    "hook": hooks,
    "thread": on_another_thread,
}


@pytest.mark.parametrize("name", LOOPED)
def test_what_cannot_be_vectorised_is_looped(name):
    f, xs = LOOPED[name], torch.randn(5, 3, requires_grad=True)
    assert_like_loop(f, xs, fallback="allow", chunk_size=3)
    with pytest.raises(FallbackError, match=r"test_loop.py:\d+|oracle.py"):
        vmap(f, fallback="error")(xs)
    nested = vmap(vmap(f, fallback="allow"), fallback="allow")
    assert_same(nested(xs.expand(2, 5, 3) * torch.tensor([1, 2]).view(2, 1, 1))[1], loop(f)(xs * 2))


def test_a_fallback_warns_once_with_the_users_line():
    mapped = vmap(LOOPED["item"])
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(3):
            mapped(torch.randn(4, 2))
    assert [(w.category, w.filename) for w in seen] == [(FallbackWarning, __file__)]
    assert "float" in str(seen[0].message) and "per_example" in str(seen[0].message)


def test_a_sparse_batch_is_looped():
    xs = torch.randn(3, 4, 4).relu()
    got = vmap(lambda a: torch.sparse.mm(a, xs[0]), fallback="allow")(xs.to_sparse())
    assert_same(got, xs @ xs[0])


def test_torchs_own_control_flow():
    def f(a, b):
        grown = torch.while_loop(lambda t: t.sum() < 9, lambda t: (t * 2,), (a.abs() + 1,))[0]
        return torch.cond(b > 0, lambda p, q: p * q.sqrt(), lambda p, q: p - q, (grown, b))

    def plain(a, b):
        a = a.abs() + 1
        while a.sum() < 9:
            a = a * 2
        return a * b.sqrt() if b > 0 else a - b

    a, b = torch.randn(2, 2) * 4, torch.tensor([1.0, -2.0, 3.0])
    got = vmap(vmap(f, (None, 0), fallback="allow"), (0, None), fallback="allow")(a, b)
    assert_same(got, loop(loop(plain, (None, 0)), (0, None))(a, b))


def test_a_users_error_surfaces_once_and_unchanged():
    calls, mine = [], RuntimeError("vmap: this only sounds like PyTorch")

    def f(x):
        calls.append(0)
        raise mine

    with pytest.raises(RuntimeError) as caught:
        vmap(f)(torch.ones(3))
    assert caught.value is mine and len(calls) == 1 and not hasattr(mine, "__notes__")


def test_an_error_in_the_loop_carries_the_examples_index():
    with pytest.raises(ValueError, match=r"math domain|nonnegative") as caught:
        vmap(lambda x: math.sqrt(x.numpy()), chunk_size=3, fallback="allow")(
            torch.tensor([1.0, 2, 3, 4, -5, 6])
        )
    assert "example 4" in caught.value.__notes__[0]


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("then", [lambda x: x if x > 0 else -x, lambda x: x * x.item()])
def test_an_argument_is_never_changed_twice(then, context):
    def f(state):
        state["x"].sub_(1)
        return then(state["x"])

    with context():
        xs = torch.tensor([0.0, 2.0])
        got = vmap(f, fallback="allow")({"x": xs})
    assert xs.tolist() == [-1, 1] and got.tolist() == [1, 1]


def test_a_change_that_autograd_has_recorded_is_not_made_twice():
    def f(state):
        state["x"].mul_(2)
        return state["x"] if state["x"] > 0 else -state["x"]

    xs = torch.tensor([-1.0, 2.0], requires_grad=True) * 1
    with pytest.raises(RuntimeError, match=r"state\['x'\] was changed in place.*[Cc]lone"):
        vmap(f)({"x": xs})
    assert xs.tolist() == [-2, 4]


def test_a_shared_argument_is_never_changed_twice():
    def f(x, *, count):
        count += 1
        return x if x > 0 else -x

    count = torch.zeros(())
    assert vmap(f)(torch.tensor([1.0, -1.0]), count=count).tolist() == [1, 1] and count == 1


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_a_write_after_a_split_reaches_the_argument(context):
    def f(x):
        if x[0] > 0:
            x.mul_(2)
        return x.add_(1).sum() if x[1] > 0 else x.sum()

    with context():
        xs = torch.randn(12, 2)
        expected = xs.clone()
        assert_same((vmap(f, fallback="error")(xs), xs), (loop(f)(expected), expected))


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("write", [torch.Tensor.add_, torch.Tensor.atan2_, torch.Tensor.copy_])
def test_a_write_into_a_tensor_outside_is_looped_whole(write, size):
    xs, total, expected = torch.randn(size, 3), torch.ones(3), torch.ones(3)
    with pytest.raises(FallbackError, match="written into a shared tensor"):
        vmap(lambda x: write(total, x).clone(), fallback="error")(xs)
    assert total.eq(1).all()
    got = vmap(lambda x: write(total, x).clone(), fallback="allow")(xs)
    assert_same((got, total), (loop(lambda x: write(expected, x).clone())(xs), expected))


class Degrees(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.sin:
            return args[0].as_subclass(torch.Tensor).deg2rad().sin()
        return super().__torch_function__(func, types, args, kwargs)


class Tagged(torch.Tensor):
    """Its results are plain tensors, its examples too."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("chunk_size", [None, 2, "auto"])
def test_a_subclass_keeps_its_own_functions(chunk_size):
    angles = torch.tensor([0.0, 30.0, 90.0])
    mapped = vmap(torch.sin, fallback="allow", chunk_size=chunk_size)
    assert_same(mapped(angles.as_subclass(Degrees)), torch.tensor([0.0, 0.5, 1.0]))
    with pytest.raises(FallbackError, match="its own __torch_function__"):
        vmap(torch.sin, fallback="error")(angles.as_subclass(Degrees))
    assert_like_loop(torch.sin, angles.as_subclass(Tagged), chunk_size=chunk_size)


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_long_loop_holds_few_examples_but_stacks_what_they_share_last(is_shared, monkeypatch):
    monkeypatch.setattr("batching.schedule.loop._BLOCK", 8)
    total, alive, most = torch.zeros(()), [], []

    def f(x):
        result = total.add_(x.item()) if is_shared else torch.tensor(x.numpy() * 2)
        alive.append(weakref.ref(result))
        most.append(sum(reference() is not None for reference in alive))
        return result

    xs = torch.arange(30.0)
    result = vmap(lambda x: f(torch.from_numpy(x.numpy())), fallback="allow")(xs)
    assert_same(result, xs.sum().expand(30) if is_shared else xs * 2)
    assert is_shared or max(most) <= 9
