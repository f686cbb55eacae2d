"""Every change that we make to the code of PyTorch or another library, or to its private state.

docs/architecture.md lists them. Outside our maps and Jacobians, each defers to the original.
"""

import contextlib
import functools
import inspect
import random
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._functorch import autograd_function
from torch.autograd import Function
from torch.autograd import function as function_module
from torch.nn.parallel import DistributedDataParallel

from batching.core.internals import modes, native

_C: Any = torch._C
_VMAP = _C._functorch.TransformType.Vmap
_APPLY = vars(Function)["apply"]


def _divert(
    function: Any, other: Callable[..., Any], when: Callable[[], bool]
) -> Callable[..., Any]:
    """Send the calls of a Python function to `other` while `when()`. Returns the old function.

    Its code is swapped, so a reference that was taken before we were imported is diverted too.
    """
    if "undiverted" not in vars(function):
        function.undiverted = types.FunctionType(
            function.__code__,
            function.__globals__,
            function.__name__,
            function.__defaults__,
            function.__closure__,
        )
        function.undiverted.__kwdefaults__ = function.__kwdefaults__
        function.__signature__ = inspect.signature(function)
    plain: Callable[..., Any] = function.undiverted
    code = plain.__code__

    @native.never_compiled
    def choose() -> Callable[..., Any]:
        return other if when() else plain

    def entry(*args: Any, _choose: Any, **kwargs: Any) -> Any:
        return _choose()(*args, **kwargs)

    def entry_with_closure(*args: Any, _choose: Any, **kwargs: Any) -> Any:
        if False:  # new code must have as many free variables as the old
            return plain
        return _choose()(*args, **kwargs)

    function.__kwdefaults__ = {"_choose": choose}
    # torch.compile goes by the file name to leave PyTorch's own frames alone.
    function.__code__ = (entry_with_closure if code.co_freevars else entry).__code__.replace(
        co_filename=code.co_filename, co_name=code.co_name, co_firstlineno=code.co_firstlineno
    )
    return plain


def divert_backward(other: Callable[..., Any], when: Callable[[], bool]) -> None:
    _divert(torch.autograd.backward, other, when)


def divert_checkpoint(other: Callable[..., Any], when: Callable[[], bool]) -> Callable[..., Any]:
    return _divert(inspect.unwrap(torch.utils.checkpoint.checkpoint), other, when)


def divert_vmap_rules(other: Callable[..., Any], when: Callable[[], bool]) -> Callable[..., Any]:
    """The helper through which PyTorch calls a Function's `vmap`, or a rule from `register_vmap`.

    It takes the level's interpreter, which it asks for the size, then the rule and its operands.
    """
    return _divert(autograd_function.custom_function_call_vmap_helper, other, when)


def divert_scripts(other: Callable[..., Any], when: Callable[[], bool]) -> None:
    """Send the calls of TorchScript's functions and methods to `other` while `when()`."""

    def diverted(plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def call(script: object, /, *args: object, **kwargs: object) -> Any:
            return (other if when() else plain)(script, *args, **kwargs)

        return call

    for kind in filter(None, map(vars(_C).get, ("ScriptFunction", "ScriptMethod"))):
        kind.__call__ = diverted(kind.__call__)


def is_apply(function: object) -> bool:
    """Whether this is PyTorch's `apply`, bound to an autograd.Function."""
    owner = getattr(function, "__self__", None)
    return isinstance(owner, function_module.FunctionMeta) and function == _APPLY.__get__(
        None, owner
    )


def divert_apply(other: Callable[..., Any], when: Callable[[], bool]) -> Callable[..., Any]:
    """`_divert` for `Function.apply`, which `other` gets with the class as its first argument.

    `when()` must imply that a transform is open. The result is for classes with `setup_context`.
    """
    if isinstance(_APPLY, classmethod):
        return _divert(_APPLY.__func__, other, when)

    # From release 2.14 it is in C++, and calls two helpers for a class that has a `setup_context`.
    @native.never_compiled
    def unbound(forward: object, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return args, kwargs or {}

    @native.never_compiled
    def to_other(function: type[Function], args: Any, kwargs: Any) -> Any:
        return other(function, *args, **(kwargs or {}))

    helpers: Any = function_module
    bind = _divert(helpers._bind_default_args, unbound, when)
    call = _divert(helpers._call_custom_function_call, to_other, when)
    Function.setup_context = _SeemsDefined(when)  # type: ignore[method-assign, assignment]

    def plain(function: type[Function], /, *args: object, **kwargs: object) -> Any:
        return call(function, *bind(function.forward, args, kwargs))

    return plain


class _SeemsDefined:
    """What a Function inherits as its `setup_context`. While `when()`, it passes for its own."""

    def __init__(self, when: Callable[[], bool]) -> None:
        self.when = when
        self.undefined = Function.__base__.setup_context  # type: ignore[union-attr]
        self.defined = functools.partial(self.undefined)

    @native.never_compiled
    def __get__(self, instance: object, owner: type) -> Any:
        return self.defined if self.when() and not torch.compiler.is_compiling() else self.undefined


def is_diverted(function: object) -> bool:
    return type(function) is types.FunctionType and "undiverted" in vars(function)


def is_entry(code: types.CodeType) -> bool:
    """Whether this is the code that a diverted function has been given."""
    return "_choose" in code.co_varnames


def notice_entropy(note: Callable[[], None]) -> None:
    """Call `note` when a generator of Python's or NumPy's is seeded by the operating system."""
    module: Any = random
    read, seed = module._urandom, random.Random.seed

    @functools.wraps(read)
    def urandom(size: int, /) -> Any:
        note()
        return read(size)

    @functools.wraps(seed)
    def seeded(self: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None:
            note()
        seed(self, a, version)

    module._urandom, module.Random.seed = urandom, seeded


def install_kernel(name: str, key: str, kernel: Callable[..., Any]) -> Callable[[], None]:
    """Put a kernel on top of the one in place. Returns the function that takes it off again."""
    # torch.library would note the slot as taken, and then refuse a user's own register_vmap.
    own = _C._dispatch_library("IMPL", name.partition("::")[0], "", __file__, 0)
    own.impl(name, key, kernel, True)
    remove: Callable[[], None] = own.reset
    return remove


def let_vmap_mode_through() -> None:
    """Our loops switch this dispatch key on, and operators like `torch.cond` would reject it."""
    key = _C.DispatchKey.FuncTorchVmapMode
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for operator in list(torch._ops._higher_order_ops.values()):
        operator.fallthrough(key)


def replace_vmap_rule(operator: Any, rule: Callable[..., Any]) -> None:
    """Put `rule(previous, *args)` in charge of a higher-order operator at vmap levels."""
    table = operator.functorch_table
    previous = getattr(table.get(_VMAP), "previous", table.get(_VMAP))

    def gate(interpreter: object, *args: object, **kwargs: object) -> Any:
        def defer() -> Any:
            if previous is None:
                raise KeyError(_VMAP)
            return previous(interpreter, *args, **kwargs)

        return rule(defer, *args, **kwargs)

    gate.previous = previous  # type: ignore[attr-defined]
    table[_VMAP] = gate


class _Overrides(types.ModuleType):
    """`torch.overrides`, with a `has_torch_function` that overlooks our modes while one is open.

    PyTorch's attention layers ask it before their fused path, whose results differ from the other
    path's at masked positions. Anywhere else the attribute is PyTorch's own function, which is what
    TorchScript and the compiler expect to find.
    """

    @property
    def has_torch_function(self) -> Callable[[Sequence[object]], bool]:
        is_ours = (
            isinstance(_C._get_function_stack_at(n), modes.Mode) for n in range(modes.count())
        )
        hides = modes.count() and all(is_ours) and not torch.compiler.is_compiling()
        return _has_overrides if hides else vars(self)["has_torch_function"]

    @has_torch_function.setter
    def has_torch_function(self, function: Callable[[Sequence[object]], bool]) -> None:
        vars(self)["has_torch_function"] = function


def _has_overrides(values: Sequence[object]) -> bool:
    # A higher-order operator asks too, about arguments that include its function. We must see it.
    if not all(value is None or isinstance(value, Tensor) for value in values):
        return bool(_C._has_torch_function(values))
    stack = [modes.pop_mode() for _ in range(modes.count())]
    try:
        return bool(_C._has_torch_function(values))
    finally:
        for mode in reversed(stack):
            modes.push_mode(mode)


def hide_modes_from_layers() -> None:
    torch.overrides.__class__ = _Overrides


def keep_wrapped_weights_apart(applies: Callable[[], bool]) -> None:
    """While `applies()`, recurrent modules do not move a transform's tensors into one buffer.

    On CUDA they do so for cuDNN whenever their weights are swapped, and need addresses for it.
    """
    original = nn.RNNBase.flatten_parameters

    @functools.wraps(original)
    def flatten_parameters(module: nn.RNNBase) -> None:
        weights = (x for x in module._flat_weights if isinstance(x, Tensor))
        if not (applies() and any(map(native.is_wrapped, weights))):
            original(module)

    nn.RNNBase.flatten_parameters = flatten_parameters  # type: ignore[method-assign, assignment]


def guard_scalers(
    before_scaling: Callable[..., None], before_unscaling: Callable[..., None]
) -> None:
    """Have each enabled GradScaler call these first, with the arguments of its method."""

    def guard(name: str, before: Callable[..., None]) -> None:
        plain = getattr(torch.amp.GradScaler, name)

        @functools.wraps(plain)
        def guarded(scaler: torch.amp.GradScaler, /, *args: object, **kwargs: object) -> Any:
            if scaler.is_enabled():
                before(*args, **kwargs)
            return plain(scaler, *args, **kwargs)

        setattr(torch.amp.GradScaler, name, guarded)

    guard("scale", before_scaling)
    guard("unscale_", before_unscaling)
    guard("step", before_unscaling)


def _hides_gradient(variable: Any) -> bool:
    value = variable.as_proxy().node.meta.get("example_value")
    return isinstance(value, Tensor) and not value.requires_grad and native.needs_grad(value)


def show_gradients_to_compiler(break_graph: Callable[[str], NoReturn]) -> contextlib.ExitStack:
    """A mapped tensor says that it needs no gradient, and the compiler would believe it.

    It would then take the wrong side of `if x.requires_grad`, and drop a Function's `backward`.
    """
    from torch._dynamo import variables

    tensor: Any = variables.TensorVariable
    function: Any = variables.misc.AutogradFunctionVariable
    read, apply = tensor.method_attr_requires_grad, function.call_apply
    read_node = tensor.method_attr_grad_fn
    undo = contextlib.ExitStack()
    if read.__module__ == __name__:  # for an earlier level of this trace
        return undo

    def requires_grad(self: Any, translator: object) -> Any:
        if _hides_gradient(self):
            return variables.ConstantVariable.create(True)
        return read(self, translator)

    def grad_fn(self: Any, translator: object) -> Any:
        if _hides_gradient(self):
            break_graph(
                "The grad_fn of a mapped tensor cannot be traced. Let the graph break there, or "
                "ask for requires_grad."
            )
        return read_node(self, translator)

    def call_apply(self: Any, translator: object, args: Any, kwargs: Any) -> Any:
        given: list[Any] = []
        variables.VariableTracker.visit(given.append, (args, kwargs))
        if torch.is_grad_enabled() and any(
            isinstance(each, tensor) and _hides_gradient(each) for each in given
        ):
            break_graph(
                f"The backward of {self.fn_cls.__name__} cannot be traced inside a map. Let the "
                f"graph break there, or write the function in differentiable operators."
            )
        return apply(self, translator, args, kwargs)

    undo.callback(setattr, tensor, "method_attr_requires_grad", read)
    undo.callback(setattr, tensor, "method_attr_grad_fn", read_node)
    undo.callback(setattr, function, "call_apply", apply)
    tensor.method_attr_grad_fn = grad_fn
    tensor.method_attr_requires_grad, function.call_apply = requires_grad, call_apply
    return undo


class _Uncompiled:
    """While any thread is inside, functions from `torch.compile` run as they were written."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.before: Any = None

    def __enter__(self) -> None:
        # `torch.compiler.set_stance` refuses a caller that is itself compiled.
        from torch._dynamo import eval_frame

        with self.lock:
            if not self.users:
                self.before = eval_frame._stance
                eval_frame._stance = eval_frame.DynamoStance("force_eager")
            self.users += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                torch._dynamo.eval_frame._stance = self.before


uncompiled = _Uncompiled()


@contextlib.contextmanager
def quiet_replica(wrapper: DistributedDataParallel) -> Iterator[None]:
    """With this flag, the wrapper only calls its module."""
    with _replaced(wrapper, "_use_python_reducer", True):
        yield


@contextlib.contextmanager
def quiet_shards(module: Any) -> Iterator[None]:
    """In this state, meant for recomputation, the hooks of `fully_shard` do not communicate."""
    state = module._get_fsdp_state()
    with _replaced(state, "_training_state", type(state._training_state).PRE_BACKWARD):
        yield


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, before)
