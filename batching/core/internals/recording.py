"""Records tensor code on fake tensors, and compiles it. Importing this is slow."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext, tracing
from torch._inductor import config as inductor_config
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext

from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import dispatcher, fakes, modes, native, operators, patches, tensors

aten = torch.ops.aten

Backend = Callable[[fx.GraphModule, list[Tensor]], Callable[..., Sequence[Tensor]]]

# These take values out of a tensor without calling an operator.
_READERS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
_READERS |= {Tensor.__repr__, Tensor.__format__, Tensor.__deepcopy__, Tensor.__reduce_ex__}
_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]
_BUILDERS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


class Unrecordable(RuntimeError):
    """The code does something that its graph would not."""


def backend_of(callback: object) -> Backend:
    """The backend of the `torch.compile` that has set this callback. For True, the default one."""
    if callback is True:
        return torch._dynamo.lookup_backend("inductor")  # type: ignore[return-value]
    while (inner := getattr(callback, "_torchdynamo_orig_backend", None)) is not None or (
        inner := getattr(callback, "_torchdynamo_orig_callable", None)
    ) is not None:
        callback = inner
    return callback  # type: ignore[return-value]


class Graph:
    """What a function does to `inputs`, in which the dims `varying` may take other lengths.

    The graph takes those, and then `outside`: the other tensors that the function has used.
    """

    def __init__(
        self,
        function: Callable[..., list[Tensor]],
        inputs: Sequence[Tensor],
        varying: Sequence[Sequence[int]],
    ) -> None:
        self._sizes = symbolic_shapes.ShapeEnv(
            allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        home = torch.device("meta")
        self._mode = fakes.Fakes(home, shape_env=self._sizes, allow_non_fake_inputs=True)
        given = [self._fake(n, *pair) for n, pair in enumerate(zip(inputs, varying))]
        self._symbols: list[Any] = [x.shape[dim] for x, dims in zip(given, varying) for dim in dims]
        lifting, draws, reading = _Lifting(self._mode), _Draws(), _Reading()

        def recorded(*given: Tensor) -> list[Tensor]:
            with draws, lifting, patches.uncompiled:
                return [x.detach() for x in modes.call_under(reading, function, *given)]

        # Many of PyTorch's definitions in C++ would fix the lengths.
        in_python = enable_python_dispatcher() if self._symbols else contextlib.nullcontext()
        with fakes.quietly(), draws.numbered(), _own_casts(), self._mode, in_python:
            self.module = proxy_tensor.make_fx(recorded)(*given)
        names = [x.target for x in self.module.graph.find_nodes(op="get_attr")]
        self._constants = [getattr(self.module, name) for name in names]
        if any(type(x) is not Tensor for x in self._constants):
            raise Unrecordable("it makes a tensor of a class of its own")
        self.draws = bool(draws.made)
        self.outside = lifting.reals
        # Also those of which only the shape or the like was asked.
        self.seen = reading.seen | {id(x): x for x in self.outside}
        self._examples = [x.detach() for x in given] + lifting.finish(self.module)
        self.written = [
            x
            for x, fake in zip([*inputs, *self.outside], self._examples)
            if id(fake.untyped_storage()) in lifting.written
        ]

    def _fake(self, number: int, tensor: Tensor, dims: Sequence[int]) -> Tensor:
        # Lengths that are equal now share a symbol, as those of tokens and their mask must.
        kinds = [DimDynamic.DUCK if n in dims else DimDynamic.STATIC for n in range(tensor.ndim)]
        context: Any = StatelessSymbolicContext(dynamic_sizes=kinds)
        source = LocalSource(f"input{number}")
        return self._mode.from_tensor(tensor, source=source, symbolic_context=context)

    def conditions(self) -> Callable[[Sequence[int]], bool]:
        """A test of the varying lengths, for all that has been assumed of them so far."""
        text = self._sizes.produce_guards_expression(self._symbols, ignore_static=False) or "True"
        code = compile(text, "<conditions>", "eval")
        names = [f"t{n}" for n in range(len(self._symbols))]
        known = dict(symbolic_shapes.SYMPY_INTERP)
        return lambda lengths: bool(eval(code, known, {"L": dict(zip(names, lengths))}))

    def identity(self) -> object:
        """Equal for graphs that compile to the same code."""
        layouts = [str((x.shape, x.stride(), x.dtype, x.device)) for x in self._examples]
        constants = [(x.shape, x.dtype, x.device, str(x.tolist())) for x in self._constants]
        return self.module.code, layouts, constants

    def compiled(self, backend: Backend) -> Callable[..., Sequence[Tensor]]:
        # Skipping a cast would give a norm and a sum different values of the same factor.
        with (
            inductor_config.patch(emulate_precision_casts=True),
            tracing(TracingContext(self._mode)),
            dispatcher.without_autocast(),
            torch.no_grad(),
            warnings.catch_warnings(),
        ):
            # Inductor's own code for `diagonal` gives this one.
            warnings.filterwarnings("ignore", "`torch._prims_common.check` is deprecated")
            return backend(self.module, self._examples)


@contextlib.contextmanager
def _own_casts() -> Iterator[None]:
    """Autocast keeps its casts of parameters, and a real one must not stand for a fake."""
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()


@torch.library.custom_op("batching::grouped_mm", mutates_args=())
def _grouped_mm(left: Tensor, right: Tensor, ends: Tensor | None) -> Tensor:
    """On fake tensors, PyTorch's own takes only bfloat16."""
    return operators.grouped_mm(left, right, ends).contiguous()  # type: ignore[no-any-return]


@_grouped_mm.register_fake
def _grouped_result(left: Tensor, right: Tensor, ends: Tensor | None) -> Tensor:
    groups = () if left.ndim != right.ndim else (left if ends is None else ends).shape[:1]
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def _outside(number: int) -> None:
    """Marks in a graph where a tensor from outside is first used."""


class _Lifting(dispatcher.DispatchMode):
    """Makes an input of each real tensor. The tracer would take it for a constant, and fold it."""

    def __init__(self, mode: fakes.Fakes) -> None:
        super().__init__()
        self.mode = mode
        self.reals: list[Tensor] = []
        self.fakes: dict[int, Tensor] = {}
        # By id, the storages that have been written.
        self.written: dict[int, object] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.lift_fresh.default:
            return func(*args)
        args, kwargs = modes.substitute(self._lifted, (args, kwargs or {}))
        if any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
            raise Unrecordable("it draws from a generator of its own")
        if isinstance(func, dispatcher.Op) and dispatcher.is_mutable(func):
            for n, each in enumerate(dispatcher.schema(func).arguments):
                if each.alias_info is not None and each.alias_info.is_write:
                    modes.substitute(
                        self._note, args[n] if n < len(args) else kwargs.get(each.name)
                    )
        if func is aten.bmm.out and torch.__version__ < "2.13":  # there it fixes the lengths
            return aten.copy_.default(kwargs["out"], aten.bmm.default(*args))
        if func is operators.grouped_mm and args[0].dtype != torch.bfloat16:
            return _grouped_mm(*args[:2], args[2] if len(args) > 2 else kwargs.get("offs"))
        return func(*args, **kwargs)

    def _note(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.written[id(storage)] = storage

    def _lifted(self, tensor: Tensor) -> Tensor:
        if tensors.is_fake(tensor):
            return tensor
        if id(tensor) not in self.fakes:
            if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
                raise Unrecordable("it uses a tensor that is sparse, or of a class of its own")
            tracer = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
            with torch.utils._python_dispatch._disable_current_modes():
                fake = self.mode.from_tensor(tensor.detach(), static_shapes=True)
            proxy = tracer.create_proxy("call_function", _outside, (len(self.reals),), {})
            proxy_tensor.track_tensor_tree(fake, proxy, constant=None, tracer=tracer)
            self.fakes[id(tensor)] = fake
            self.reals.append(tensor)
        return self.fakes[id(tensor)]

    def finish(self, module: fx.GraphModule) -> list[Tensor]:
        """Give the graph its further inputs, and return their fakes."""
        graph = module.graph
        last = graph.find_nodes(op="placeholder")[-1]
        marks = {x.args[0]: x for x in graph.find_nodes(op="call_function", target=_outside)}
        found = [self.fakes[id(x)] for x in self.reals]
        for number, fake in enumerate(found):
            with graph.inserting_after(last):
                last = graph.placeholder(f"outside{number}")
            last.meta["val"], value = fake, last
            if number not in marks:
                continue
            if id(fake.untyped_storage()) in self.written:
                with graph.inserting_before(marks[number]):
                    value = graph.call_function(aten.clone.default, (last,))
            marks[number].replace_all_uses_with(value)
            graph.erase_node(marks[number])
        # The compiler chooses its own layouts, in which a view of the old ones may not exist.
        for view in aten.view.default, aten._unsafe_view.default:
            for node in graph.find_nodes(op="call_function", target=view):
                node.target = aten.reshape.default
        graph.set_codegen(fx.graph.CodeGen())
        module.recompile()
        return found


class _Draws(dispatcher.DispatchMode):
    """Numbers the draws by the CPU's seed, which shows where the code sets the random state.

    A checkpoint does so to repeat its dropout, and gets the same masks.
    """

    FIRST = 0x5EED << 32

    def __init__(self) -> None:
        super().__init__()
        self.made: list[tuple[Any, Any]] = []

    @contextlib.contextmanager
    def numbered(self) -> Iterator[None]:
        before = torch.default_generator.get_state()
        try:
            torch.default_generator.manual_seed(self.FIRST)
            yield
            if torch.default_generator.initial_seed() != self.FIRST + len(self.made):
                raise Unrecordable("it sets the random state")
        finally:
            torch.default_generator.set_state(before)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _draws(func, args, kwargs):
            return func(*args, **kwargs)
        number = torch.default_generator.initial_seed() - self.FIRST
        if number == len(self.made):
            self.made.append((func, result := func(*args, **kwargs)))
        elif 0 <= number < len(self.made) and _is_same_dropout(func, args, *self.made[number]):
            mask = self.made[number][1][1]
            result = args[0] * mask * (1 / (1 - args[1])), mask
        else:
            raise Unrecordable("it sets the random state")
        torch.default_generator.manual_seed(self.FIRST + number + 1)
        return result


def _draws(func: Any, args: Args, kwargs: Kwargs) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
        return False
    names = dispatcher.schema(func).arguments
    given = {x.name: x.default_value for x in names} | dict(zip((x.name for x in names), args))
    return "backward" not in func.name() and {**given, **kwargs}.get("dropout_p") != 0


def _is_same_dropout(func: Any, args: Args, earlier: Any, result: Any) -> bool:
    is_dropout = func is earlier is aten.native_dropout.default and args[1] < 1
    return is_dropout and args[0].shape == result[1].shape


class _Reading(modes.Mode):
    """Notes the real tensors that Python looks at. Their values have to stay unread."""

    def __init__(self) -> None:
        self.seen: dict[int, Tensor] = {}

    def _note(self, tensor: Tensor) -> Tensor:
        if not tensors.is_fake(plain := native.plain(tensor)):
            self.seen[id(plain)] = plain
        return tensor

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        modes.substitute(self._note, (args, kwargs))
        if args and isinstance(args[0], Tensor) and not tensors.is_fake(native.plain(args[0])):
            if func in _READERS:
                raise Unrecordable("Python reads the values of a tensor")
            if func == _GRAD:
                raise Unrecordable("it reads a .grad")
        if func in _BUILDERS:
            data = args[func is Tensor.new_tensor :][:1] or kwargs.get("data")
            if not (data and isinstance(data[0], Tensor)):
                modes.substitute(_refuse_real, data)
        return func(*args, **kwargs)


def _refuse_real(tensor: Tensor) -> None:
    if not tensors.is_fake(native.plain(tensor)):
        raise Unrecordable("Python reads the values of a tensor")
