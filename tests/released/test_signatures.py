"""What a program may rely on since the first release: names, signatures and defaults."""

import inspect
import operator

import pytest
import torch

import batching


# `...` stands for a default that is not part of the interface.
class Released:
    def all_gather(x, axis_name): ...
    def axis_index(axis_name): ...
    def check(mapped_function, /, *args, **kwargs): ...
    def clipped_grad_sum(
        loss,
        model,
        max_norm,
        *,
        return_norms=False,
        chunk_size="auto",
        randomness="different",
        fallback="warn",
        max_memory=None,
        return_losses=False,
    ): ...
    def cond(pred, true_fn, false_fn, operands=()): ...
    def custom_vmap(func): ...
    def eval_shape(func, /, *args, **kwargs): ...
    def explain(mapped_function, /, *args, **kwargs): ...
    def hessian(func, argnums=0, *, has_aux=False, chunk_size=None, fallback="warn"): ...
    def jacfwd(
        func, argnums=0, has_aux=False, *, randomness="error", chunk_size=None, fallback="warn"
    ): ...
    def jacrev(func, argnums=0, *, has_aux=False, chunk_size=None, fallback="warn"): ...
    def per_example(func): ...
    def per_sample_grad(
        loss,
        model,
        *,
        chunk_size="auto",
        randomness="different",
        fallback="warn",
        max_memory=None,
        return_losses=False,
    ): ...
    def per_sample_grad_norm(
        loss,
        model,
        *,
        by_parameter=False,
        chunk_size="auto",
        randomness="different",
        fallback="warn",
        max_memory=None,
        return_losses=False,
    ): ...
    def pmax(x, axis_name): ...
    def pmean(x, axis_name): ...
    def psum(x, axis_name): ...
    def scan(step, init, xs): ...
    def vmap(
        func=...,
        in_dims=0,
        out_dims=0,
        randomness="error",
        *,
        chunk_size=None,
        kwarg_dims=None,
        batch_size=None,
        fallback="warn",
        ragged="error",
        reduce=None,
        max_memory=None,
        progress=False,
        axis_name=None,
    ): ...
    def while_loop(cond_fn, body_fn, carry): ...

    class extend:
        def default_decompositions(): ...
        def get_decompositions(ops): ...
        def level(batch_size, randomness="error", *, fallback="warn"): ...
        def register_decomposition(op): ...
        def register_rule(op, func=None): ...
        def remove_decompositions(table, ops): ...
        def restore_vmap(func, in_dims, batch_size, randomness): ...
        def unwrap(value, level): ...
        def wrap(value, in_dims, level): ...

    class distributed:
        def shard(mapped_function, group=None): ...


def functions_in(space, prefix=""):
    for name, value in vars(space).items():
        if inspect.isfunction(value) and not name.startswith("_"):
            yield prefix + name, value
        elif inspect.isclass(value):
            yield from functions_in(value, f"{name}.")


RELEASED = dict(functions_in(Released))
POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_call_still_means_the_same(name):
    old = inspect.signature(RELEASED[name]).parameters
    new = inspect.signature(operator.attrgetter(name)(batching)).parameters
    by_position = [key for key, each in old.items() if each.kind in POSITIONAL]
    assert list(new)[: len(by_position)] == by_position
    for key, parameter in old.items():
        assert new[key].kind == parameter.kind
        if parameter.default is ...:
            assert new[key].default is not parameter.empty
        else:
            assert new[key].default == parameter.default
    assert all(new[key].default is not new[key].empty for key in new.keys() - old.keys())


def test_released_types():
    assert issubclass(batching.FallbackError, RuntimeError)
    assert issubclass(batching.FallbackWarning, UserWarning)
    exported = {name.partition(".")[0] for name in RELEASED} | {"FallbackError", "FallbackWarning"}
    assert exported <= set(batching.__all__)
    assert callable(batching.custom_vmap(torch.sin).register_vmap)
