"""PyTorch's dispatcher, as far as we need it: finding, replacing and calling kernels."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode

from batching.core.internals import native

T = TypeVar("T")
Op = OpOverload
Packet = OpOverloadPacket
Kernel = Callable[..., Any]

_C: Any = torch._C
_Key = _C.DispatchKey

# The keys that an operator passes under vmap, in that order.
FRONT = "FuncTorchDynamicLayerFrontMode"  # before any transform has seen the call
MODE = "FuncTorchVmapMode"  # at a vmap level, even if no argument is mapped
BATCHED = "FuncTorchBatched"  # at a vmap level, if an argument is mapped
# An alias of BATCHED that yields to a kernel registered there, whether earlier or later.
BATCHED_DEFAULT = "FuncTorchBatchedDecomposition"
COMPOSITE = "CompositeImplicitAutograd"

_BATCHED_KEYS = _C.DispatchKeySet(_Key.FuncTorchBatched)
_FRONT_KEY = _Key.FuncTorchDynamicLayerFrontMode
_MODE_KEY = _Key.FuncTorchVmapMode

_libraries: dict[str, torch.library.Library] = {}
_pending = threading.local()

any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
if torch.backends.mps.is_built():  # PyTorch's own test leaves this device out

    def any_autocast() -> bool:  # type: ignore[no-redef]
        return bool(_C._is_any_autocast_enabled()) or torch.is_autocast_enabled("mps")


without_autocast: Callable[[], contextlib.AbstractContextManager[None]] = _C._DisableAutocast
count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack


def dispatch_modes() -> list[TorchDispatchMode]:
    return [_C._get_dispatch_stack_at(n) for n in range(count_dispatch_modes())]


def schema(op: Op) -> torch.FunctionSchema:
    return op._schema


def base_name(op: Op) -> str:
    """The name without namespace and overload, such as `add_`."""
    return op._opname


def is_mutable(op: Op) -> bool:
    """Whether the operator writes one of its arguments."""
    return bool(op._schema.is_mutable)


def overload_of(custom: torch.library.CustomOpDef) -> Op:
    return custom._opoverload


def is_dispatched(op: Op) -> bool:
    return bool(_C._dispatch_has_kernel(op.name()))


def registrations(name: str) -> str:
    """A text that changes whenever the operator gains or loses a kernel."""
    return str(_C._dispatch_dump(name))


# PyTorch announces no new operator, but each way to define one makes one of these grow.
DEFINITIONS = (
    torch.library._defs,
    torch.library._impls,
    torch._library.simple_registry.singleton._data,
    torch.ops.loaded_libraries,
)


def decompositions() -> dict[Op, Kernel]:
    from torch._decomp import decomposition_table

    return {op: function for op, function in decomposition_table.items() if isinstance(op, Op)}


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first operator imports the compiler, which takes seconds


def call_kernel(op: Op, key: str, *args: object, **kwargs: object) -> Any:
    return op._op_dk(getattr(_Key, key), *args, **kwargs)


def library(namespace: str) -> torch.library.Library:
    if namespace not in _libraries:
        kind = "FRAGMENT" if namespace == "batching" else "IMPL"
        _libraries[namespace] = torch.library.Library(namespace, kind)
    return _libraries[namespace]


def operator_names() -> list[str]:
    return list(_C._dispatch_get_all_op_names())


def names_with_kernel(key: str) -> list[str]:
    return list(_C._dispatch_get_registrations_for_dispatch_key(key))


def has_kernel(name: str, key: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(name, key))


def schema_of(name: str) -> Any:
    base, _, overload = name.partition(".")
    return _C._dispatch_find_schema_or_throw(base, overload).schema()


def find(name: str) -> Op:
    """The overload called `namespace::operator.overload`."""
    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    op: Op = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
    return op


def kernel_of(name: str, key: str) -> Kernel:
    """The kernel now in place. It takes the key set first, and outlives its replacement."""
    kernel: Kernel = torch.library.get_kernel(
        name, BATCHED if key == BATCHED_DEFAULT else key
    ).call_boxed
    return kernel


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide the notice that PyTorch gives when a kernel is first replaced."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        yield


def decompose(op: Op, *args: object, **kwargs: object) -> Any:
    """Run a composite operator's own definition, the one that a plain call uses."""
    return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def skip_level(op: Op, *args: object, **kwargs: object) -> Any:
    """From a kernel, hand a call with no argument mapped at this level to the next one."""
    with _C._ExcludeDispatchKeyGuard(_BATCHED_KEYS):
        return op(*args, **kwargs)


def skip_mode(op: Op, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """From a kernel at MODE, go on as if there were none."""
    return op.redispatch(keys.remove(_MODE_KEY), *args, **kwargs)


def mode_included() -> Any:
    """A context in which kernels at MODE run although no vmap is open."""
    return _C._IncludeDispatchKeyGuard(_MODE_KEY)


def mode_excluded() -> Any:
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_MODE_KEY))


# Whether a transform is now handling an operator, or transforms are switched off.
inside_kernel: Callable[[], bool] = partial(_C._dispatch_tls_is_dispatch_key_excluded, _FRONT_KEY)


def is_tracing() -> bool:
    """Whether make_fx records the operators, or fake tensors stand in for all tensors."""
    keys = _C._TorchDispatchModeKey
    return bool(_C._len_torch_dispatch_stack()) and any(
        _C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE)
    )


def is_faking() -> bool:
    return bool(_C._len_torch_dispatch_stack()) and (
        _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None
    )


def records_graph() -> bool:
    return bool(_C._len_torch_dispatch_stack()) and (
        _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None
    )


def at_vmap_level() -> bool:
    """From a kernel at MODE, whether a vmap level sent the operator here, and not a loop."""
    return inside_kernel() and native.innermost_is_vmap()


def lowered(function: Callable[..., T], *args: object, **kwargs: object) -> T:
    """From a vmap kernel, call a function as the code outside that level would.

    Only PyTorch knows the dispatch state of the level below, and it restores that state for any
    operator that passes through. So the function travels down inside an operator of our own.
    """
    if not inside_kernel():
        with native.innermost_lifted():
            return function(*args, **kwargs)
    _pending.call = call = [function, args, kwargs]
    _lower()()
    result: T = call[-1]  # type: ignore[assignment]
    return result


def _run_pending() -> None:
    call, _pending.call = _pending.call, None
    function, args, kwargs = call
    call.append(function(*args, **kwargs))


@cache
def _lower() -> Kernel:
    if not hasattr(torch.ops.batching, "lower"):
        library("batching").define("lower() -> ()")
    for key in (FRONT, "Python", "CompositeExplicitAutograd"):
        library("batching").impl("lower", _run_pending, key, allow_override=True)
    for key in ("PreDispatch", "PythonTLSSnapshot", "Functionalize"):
        library("batching").impl(
            "lower", torch.library.fallthrough_kernel, key, allow_override=True
        )
    kernel: Kernel = torch.ops.batching.lower.default._op
    return kernel


def prepare() -> None:
    """Define the operator behind `lowered`. The caller holds the lock for loading."""
    _lower()


def is_prepared() -> bool:
    return _lower.cache_info().currsize > 0


@cache
def has_autocast(name: str, key: str) -> bool:
    """Whether autocast has a policy for the operator, and does not just let it through."""
    return has_kernel(name, key) and not _C._dispatch_kernel_for_dispatch_key_is_fallthrough(
        name, getattr(_Key, key)
    )


def promoted(dtype: torch.dtype, number: bool | int | float | complex) -> torch.dtype:
    """The dtype of an operation on a tensor and a Python number."""
    if isinstance(number, bool):
        return dtype
    if isinstance(number, int):
        return torch.int64 if dtype == torch.bool else dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.get_default_dtype()
    return dtype if isinstance(number, float) else torch.promote_types(dtype, torch.complex32)
