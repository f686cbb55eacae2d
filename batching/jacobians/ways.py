"""The ways to take a Jacobian, tried in turn where PyTorch's transforms refuse the function."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.core import levels
from batching.core.errors import DrawRefused, FallbackError, name_of
from batching.core.internals import compiler, messages, native
from batching.core.internals.messages import Message
from batching.core.values import trees
from batching.jacobians import corrections, outside_writes
from batching.jacobians.flat import Function

# From a function, whether it has an aux, and whether it writes to copies of outside tensors.
Transform = Callable[[Function, bool, bool], Function]

# A failure may come from state that we cannot see, so the fastest way gets another chance.
_CALLS_BEFORE_RETRY = 64


def first_that_works(
    func: Function,
    has_aux: bool,
    transform: Transform,
    otherwise: Callable[[], Function],
    is_last: bool = False,
) -> Function:
    """`transform` of the function, then of one that writes into copies, then `otherwise()`.

    With `is_last`, that is plain autograd, which cannot run inside another transform.
    """
    direct = transform(func, has_aux, False)
    if torch.compiler.is_compiling():
        return direct
    made = functools.cache(otherwise)
    writes, calls_to_skip = False, 0

    def transformed(*args: object, **kwargs: object) -> Any:
        nonlocal writes
        if not writes:
            try:
                return direct(*args, **kwargs)
            except RuntimeError as error:
                if messages.identify(error) is not Message.CAPTURED_WRITE:
                    raise
            writes = True
        copies = outside_writes.WithCopies(func, has_aux)
        result, (aux, written) = transform(copies, True, True)(*args, **kwargs)
        copies.write_back(written)
        return (result, aux) if has_aux else result

    def other(*args: object, **kwargs: object) -> Any:
        had_compiler, result = compiler.is_loaded(), made()(*args, **kwargs)
        return result if had_compiler == compiler.is_loaded() else made()(*args, **kwargs)

    def jacobian(*args: object, **kwargs: object) -> Any:
        nonlocal calls_to_skip
        if torch.compiler.is_compiling():
            return transformed(*args, **kwargs)
        can_step_down = not (is_last and native.depth())
        if can_step_down and (calls_to_skip or _has_subclass(args)):
            calls_to_skip = max(0, calls_to_skip - 1)
            return other(*args, **kwargs)
        try:
            return _with_what_it_needs(transformed, args, kwargs)
        except (FallbackError, DrawRefused):
            raise
        except Exception as error:
            if not can_step_down:
                _leave_map(func, error)
                raise
        result = other(*args, **kwargs)
        calls_to_skip = _CALLS_BEFORE_RETRY
        return result

    return jacobian


def _with_what_it_needs(jacobian: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    had_compiler = compiler.is_loaded()
    try:
        return jacobian(*args, **kwargs)
    except corrections.NeedsGradMode:
        with torch.enable_grad():
            result = jacobian(*args, **kwargs)
        return trees.map_tensors(Tensor.detach, result)
    except Exception:
        if had_compiler or not compiler.is_loaded():
            raise
    # The function has brought in torch.compile, which can be turned off only from then on.
    return _with_what_it_needs(jacobian, args, kwargs)


def _has_subclass(args: tuple[object, ...]) -> bool:
    """A transform's wrapper would hide the class, with its methods and its overrides."""
    return any(map(trees.is_subclass, trees.tensors_in([x for x in args if type(x) is not Tensor])))


def _leave_map(func: Function, error: Exception) -> None:
    """Plain autograd can take over once a map around the Jacobian has gone to the loop."""
    level = levels.find(1)
    if level is not None and level.run.scheduled and level.options.owner == "vmap":
        cause = f"the Jacobian of {name_of(func)} needs plain autograd, or fails ({error})"
        levels.refuse(cause, "Take that Jacobian outside the map.", level=level)
