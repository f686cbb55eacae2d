"""The machine that stages a function."""

import math
import operator
import types
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from batching.compiler import reads
from batching.compiler.ir.graph import Unsupported
from batching.compiler.ir.values import BOOL, INT, Value
from batching.compiler.lowerings.kinds import names
from batching.compiler.staging import (
    aliases,
    arithmetic,
    gradients,
    nested,
    scalars,
    series,
    subscripts,
)
from batching.compiler.staging.budget import Budget
from batching.compiler.staging.functions import Functions
from batching.compiler.staging.operators import Operators
from batching.compiler.staging.procedures import Procedures
from batching.compiler.staging.series import Rows, Series
from batching.compiler.staging.state import (
    Declined,
    Lessons,
    Parted,
    Staged,
    World,
    learn,
)
from batching.compiler.staging.streams import Streams
from batching.core import settings
from batching.core.annotations import Args, Kwargs
from batching.core.errors import name_of
from batching.core.internals import callers, hollow
from batching.core.values.outputs import Piece
from batching.python import attributes, calls, classes, prelude, protocols
from batching.python.machine import Fork
from batching.python.models import library
from batching.python.operations import OPERATIONS
from batching.python.syntax.program import At
from batching.python.values import TENSORS, Number, kind_of

_MODELS: dict[Any, Any] = {
    **gradients.MODELS,
    **series.MODELS,
    **nested.MODELS,
    **arithmetic.MODELS,
}
_INSTEAD = {
    hollow.grad: gradients.functional_grad,
    hollow.grad_and_value: gradients.functional_grad_and_value,
}
_NEVER = library.UNREPEATABLE
_GETTERS = {
    *(x for x in attributes.MODELS if getattr(x, "__name__", "") == "__getattribute__"),
    *(getattr, hasattr, torch.nn.Module.__getattr__),
}
# They want a real list, and do not change it.
_TAKE_COPIES = {list, tuple, sorted, set, math.fsum}
_BOUND = types.BuiltinFunctionType, types.MethodWrapperType
_OURS = [vars(x) for x in (prelude, protocols, series, gradients, nested, arithmetic)]


def _is_known(function: object, table: Any) -> bool:
    return type(function) in (*classes.NATIVE, types.FunctionType, type) and function in table


class Staging(Procedures):
    def __init__(
        self,
        call: object,
        mapped: dict[int, tuple[int, Tensor]],
        lessons: Lessons,
        budget: Budget,
        example: Value | None,
    ) -> None:
        super().__init__(call, mapped, lessons, budget)
        self.sites, self.open, self.forks_before = {}, [], []
        self.streams = Streams(self, example)
        self.mode = Operators(self, self.streams)
        self.functions = Functions(self, self.mode, scalars.MODELS | subscripts.MODELS)
        # The sizes of the inner maps that are open.
        self.inner_sizes: list[int] = []
        self.rows: list[Rows] = []
        self.operations = {
            **OPERATIONS,
            **{name: getattr(Staging, f"_{name}") for name in _WRAPPED},
        }
        self.operations["call"] = Staging._call_named
        # What the function returns on each path that has come to its end.
        self.ends: list[tuple[Piece, World]] = []

    # Reads from outside.

    def _load_global(self, at: At, namespace: dict[str, Any], name: str) -> Any:
        value = OPERATIONS["load_global"](self, at, namespace, name)
        if any(namespace is x for x in _OURS):
            return value
        found = self.reader.namespace(namespace, name)
        if name in namespace:
            return found
        builtins = namespace.get("__builtins__", __builtins__)
        return self.reader.namespace(builtins if type(builtins) is dict else vars(builtins), name)

    def _load_cell(self, at: At, cell: types.CellType, *rest: Any) -> Any:
        value = OPERATIONS["load_cell"](self, at, cell, *rest)
        if id(cell) in self.heap.made or value is Series:
            return value
        return self.reader.take(self.reader.number_of(cell), reads.slot, None)

    def _load_attribute(self, at: At, owner: Any, name: str) -> Any:
        return self._noting(owner, name, OPERATIONS["load_attribute"], self, at, owner, name)

    def _load_import(self, at: At, module: Any, name: str) -> Any:
        return self._noting(module, name, OPERATIONS["load_import"], self, at, module, name)

    def _noting(self, owner: Any, name: str, load: Any, /, *args: Any) -> Any:
        if type(owner) in TENSORS:
            self.reader.of_tensors(name)
        pairs = [] if type(owner) in (Staged, Number) else self.reader.attribute(owner, name)
        value = load(*args)
        return next((new for old, new in pairs if old is value), value)

    def runs_natively(self, function: types.FunctionType, args: Args, kwargs: Kwargs) -> bool:
        """Never, but a method that was found in a class has come by no read."""
        if id(function) not in self.heap.made and not any(function.__globals__ is x for x in _OURS):
            self.reader.fix(function)
        return False

    # Calls.

    def _call_named(self, at: At, function: Any, keys: Any, *values: Any) -> Any:
        count = len(values) - len(keys)
        return self.call(at, function, values[:count], dict(zip(keys, values[count:])))

    def _call_spread(self, at: At, function: Any, args: Any, kwargs: Any) -> Any:
        if not {str}.issuperset(map(type, kwargs)):
            self.decline("a keyword is no string")
        return self.call(at, function, args, kwargs.copy())

    def _call_bare(self, at: At, function: Any, *rest: Any) -> Any:
        if function is not super:
            return self.call(at, function, (), {})
        return OPERATIONS["call_bare"](self, at, function, *rest)

    def call(self, at: At, function: Any, args: Args, kwargs: Kwargs) -> Any:
        while type(function) is types.MethodType:
            function, args = function.__func__, (function.__self__, *args)
        if type(function) in _BOUND and (method := calls.unbound(function)) is not None:
            function, args = method, (function.__self__, *args)
        if type(function) is types.FunctionType and nested.MAKES_MAPS in vars(function):
            return nested.make(self, at, function, *args, **kwargs)
        if nested.is_map(function):
            return nested.call(self, at, function, args, kwargs)
        if isinstance(function, torch.nn.Module) and id(function) in self.reader.numbers:
            self.reader.take(self.reader.numbers[id(function)], reads.forwards, None)
            self.reader.attribute(function, "forward")
        found = (
            self._combined(at, function, args)
            if function is operator.add or function is operator.mul
            else NotImplemented
        )
        if found is NotImplemented and Series in map(type, (*args, *kwargs.values())):
            found = self._with_series(at, function, args, kwargs)
        if found is NotImplemented and _is_known(function, _SPECIAL):
            return self._special(at, function, args, kwargs)
        return calls.call(self, at, function, args, kwargs) if found is NotImplemented else found

    def _special(self, at: At, function: Any, args: Args, kwargs: Kwargs) -> Any:
        model = _MODELS.get(function)
        if model is not None and (found := model(self, at, *args, **kwargs)) is not NotImplemented:
            return found
        if function is str.format or function is str.format_map:
            aliases.forbid_outside_objects(self, (args, kwargs))
        if function in _INSTEAD:
            return self.call(at, _INSTEAD[function], args, kwargs)
        if function in _NEVER or (
            function in settings.SETTERS and function is not callers.set_grad_enabled
        ):
            self.decline(f"it calls {name_of(function)}")
        if function in _GETTERS and len(args) > 1 and type(args[1]) is str:
            return self._noting(args[0], args[1], calls.call, self, at, function, args, kwargs)
        if function is type and len(args) == 1 and type(args[0]) in TENSORS:
            return self.functions.class_of(args[0])
        if function is object.__reduce_ex__ and args:
            self.reader.whole(args[0])
        if (
            function is types.MemberDescriptorType.__get__
            and args[1:]
            and id(args[1]) in self.reader.numbers
        ):
            return self._noting(
                args[1], args[0].__name__, calls.call, self, at, function, args, kwargs
            )
        is_question = function in callers.QUESTIONS and function is not torch.is_grad_enabled
        if is_question and not kwargs and all(type(x) in (str, int, bool) for x in args):
            self.reader.take(0, reads.asked, (function, *args), True)
        return calls.call(self, at, function, args, kwargs)

    # Lists that grow in a loop.

    def _make_list(self, at: At, items: tuple[Any, ...]) -> Any:
        way = self.lessons.lists.get(site := self.site, series.PLAIN)
        if way in (series.PLAIN, series.UNROLLED):
            made = self.heap.add(list(items))
            self.sites[id(made)] = made, site
            return made
        self.rows.append(rows := Rows(self, site))
        found = self.heap.add(Series(rows, items if way == series.REST_IN_ROWS else ()))
        for item in items[len(found._first) :]:
            rows.put(found._count, item)
            found._count += 1
        return found

    def _combined(self, at: At, function: Any, args: Args) -> Any:
        """`a + b` and `a * n`, where a length is not known."""
        kinds = list(map(type, args))
        if function is operator.add and Series in kinds and {*kinds} <= {list, Series}:
            definition: Any = series.joined
        elif function is operator.mul and kinds == [list, Number] and args[1].kind is int:
            definition = series.repeated
        else:
            return NotImplemented
        if self.lessons.lists[site := self.site] > series.ALL_IN_ROWS:
            return NotImplemented
        self.rows.append(rows := Rows(self, site))
        return self.call(at, definition, (self.heap.add(Series(rows, ())), *args), {})

    def _append(self, at: At, items: Any, item: Any) -> Any:
        if type(items) is Series:
            return self.call(at, Series.append, (items, item), {})
        return OPERATIONS["append"](self, at, items, item)

    def _with_series(self, at: At, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if function is type or function is isinstance:
            return calls.call(self, at, function, ([], *args[1:]), kwargs)
        if (
            function in (torch.stack, torch.cat, torch.tensor, torch.as_tensor)
            and args
            and type(args[0]) is Series
        ) and (
            found := self._stack(at, function, args[0], *args[1:], **kwargs)
        ) is not NotImplemented:
            return found
        if not (_is_known(function, _TAKE_COPIES) or _is_known(function, callers.operators())):
            return NotImplemented

        def listed(value: Any) -> Any:
            return series.as_list(self, at, value) if type(value) is Series else value

        return self.call(
            at, function, tuple(map(listed, args)), {key: listed(x) for key, x in kwargs.items()}
        )

    def _stack(self, at: At, function: Any, items: Series, /, *args: Any, **kwargs: Any) -> Any:
        """Without making a tensor of each row."""
        if (rows := series.stacked(self, items)) is None or "out" in kwargs:
            return NotImplemented
        body, first, is_numbers = self.tensor(rows), list(items._first), items._rows.layout[1]

        def run(function: Any, *args: Any, **kwargs: Any) -> Any:
            return self.call_torch(at, function, args, kwargs)

        if function is torch.tensor or function is torch.as_tensor:
            if len(rows.shape) > 1:
                return NotImplemented
            start = run(torch.tensor, [*first, items._rows.get(0)], *args, **kwargs)
            body = run(Tensor.to, run(Tensor.detach, body), start.dtype)
            return run(torch.cat, [run(operator.getitem, start, slice(-1)), body])
        dim = args[0] if args else kwargs.get("dim", 0)
        if (
            is_numbers
            or type(dim) is not int
            or (function is torch.cat and (dim or len(rows.shape) < 2))
        ):
            return NotImplemented
        if function is torch.cat:
            return run(torch.cat, [*first, run(torch.flatten, body, 0, 1)])
        body = run(torch.movedim, body, 0, dim)
        if first:
            return run(torch.cat, [run(torch.stack, first, dim), body], dim)
        return run(torch.clone, body, memory_format=torch.contiguous_format)

    # Tensors.

    def call_torch(self, at: At, function: Any, args: Args, kwargs: Kwargs) -> Any:
        try:
            return self.heap.adopt([self.functions.call(function, *args, **kwargs)])
        except (Unsupported, RecursionError):
            raise
        except Exception as error:
            # It may come from the trial's data, so only the loop can tell.
            self.leave(f"{name_of(function)} raises {type(error).__name__}: {error}")

    def items_of(self, at: At, tensor: Tensor) -> Any:
        if not (shape := self.array(tensor).shape):
            self.leave("a loop goes through a tensor without dims")
        return self.call_torch(at, Tensor.unbind, (tensor,), {}) if shape[0] <= 4 else tensor

    def identify(self, tensor: Tensor, other: Tensor | None = None) -> None:
        arrays = [self.array(x) for x in (tensor, other) if x is not None]
        if other is not None and arrays[0].storage is arrays[1].storage and self.forks:
            self.decline("`is` compares views of one tensor after a branch")
        for array in arrays:
            if array.storage.sources or array.storage.causes:
                array.storage.written_at = next(self.ledger.clock)

    # Numbers.

    def compute(self, at: At, function: Any, values: Args) -> Any:
        return arithmetic.compute(self, at, function, values)

    def as_number(self, at: At, tensor: Tensor, kind: type | None) -> Any:
        if self.array(tensor).size != 1:
            self.leave("a tensor with several elements is asked for one number")
        item = self.functions.item(tensor)
        if kind is None or kind_of(item) is kind:
            return item
        return self.compute(at, kind, (item,)) if type(item) is Number else at(kind, item)

    def item_at(self, at: At, items: Any, index: Any) -> Any:
        if type(index) is not Number:
            return at(operator.getitem, items, index)
        if index.kind is float or not items:
            self.leave("a list has no such index")
        e, place = self.emitter, self.emitter.checked(index.data.to(INT), len(items))
        kinds = set(map(kind_of, items))
        if isinstance(place, int) or len(kinds) > 1 or None in kinds:
            return items[place if isinstance(place, int) else self.settle(place)]
        values = list(map(self.lift, items))
        dtype = {bool: torch.bool, int: torch.int64, float: torch.float64}[kinds.pop()]  # type: ignore[index]
        if all(x.is_constant for x in values):
            return self.number(e.read(e.constant(torch.tensor(items, dtype=dtype)), (place,)))
        if all(x in self.reader.arguments for x in values):
            start, table = values[0].args[0].detail, values[0].detail
            if [x.args[0].detail for x in values] == list(range(start, start + len(values))):
                return self.number(e.load(table, place + start))
        array = e.new((len(values),), dtype)
        for n, value in enumerate(values):
            e.write(array, (n,), value)
        return self.number(e.read(array, (place,)))

    def truth(self, at: At, value: Any) -> bool | Fork:
        number = value if type(value) is Number else self.as_number(at, value, None)
        condition = self.lift(number).to(BOOL)
        if condition.is_constant or condition in self.world.known:
            return bool(self.settle(condition))
        return Fork(*self.part(condition, [True, False]))

    # Groups and errors.

    def may_copy(self, place: Hashable) -> bool:
        return place not in self.lessons.objects_apart

    def keep_apart(self, places: set[Hashable]) -> NoReturn:
        learn(self.lessons.objects_apart, *places)
        super().keep_apart(places)

    def examine(self, error: BaseException) -> Sequence[Any] | None:
        if type(error) is Parted:
            return error.args[0]  # type: ignore[no-any-return]
        if type(error) is Unsupported:
            self.decline(str(error))
        if not isinstance(error, Exception):
            try:
                raise error
            finally:
                del error  # or this frame and its traceback would keep the callers' tensors
        self.failure = Declined(f"it raises {type(error).__name__}", "", self.place)
        return None


_WRAPPED = names(
    "load_global load_cell load_attribute load_import call_spread call_bare make_list append"
)
_SPECIAL = {
    *(*_MODELS, *_INSTEAD, *_NEVER, *_GETTERS, *settings.SETTERS, *callers.QUESTIONS),
    *(type, object.__reduce_ex__, types.MemberDescriptorType.__get__, str.format, str.format_map),
}
