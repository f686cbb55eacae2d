"""One level of the containers that optree does not open, or opens without their batch size."""

import copy
import dataclasses
import sys
import weakref
from collections import UserDict
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, cast

import torch

from batching.core.internals import native, pytrees

# By id, the TensorDicts that are examples of a lazy stack.
_from_lazy: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class TreeMismatch(Exception):
    """A value cannot be flattened as asked. The caller adds what the value is to the user."""

    def __init__(self, problem: str, cure: str) -> None:
        self.problem = problem
        self.cure = cure
        self.steps: list[str] = []


class Tree:
    """The structure of a nested value. A single leaf has the structure None."""

    def __init__(self, node: Any, children: "list[Tree | None] | None" = None) -> None:
        # An optree spec or a Container. Without `children`, each of its slots holds a leaf.
        self.node = node
        self.children = children


class Container:
    """What is left of a container when its children are taken out."""

    def __init__(self, value: Any, keys: list[Any]) -> None:
        self.kind = type(value)
        self.keys = keys

    def unflatten(self, children: list[Any]) -> Any:
        raise NotImplementedError

    def steps(self) -> list[str]:
        return [f"[{key!r}]" for key in self.keys]

    def outline(self) -> tuple[type, list[Any], object]:
        """The type, the keys, and whatever else two containers must share to be joined."""
        return self.kind, self.keys, None

    def child_dim(self, dim: int) -> int:
        """The dim of each child that a dim of the container stands for."""
        return dim


class Builtin(Container):
    """A tuple, a list or a dict, and while compiling a named tuple."""

    @property
    def num_leaves(self) -> int:
        return len(self.keys)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Builtin) and (self.kind, self.keys) == (other.kind, other.keys)

    def unflatten(self, children: list[Any]) -> Any:
        if self.kind is dict:
            return dict(zip(self.keys, children))
        takes_one = self.kind in (tuple, list) or self.kind.__module__ == "torch.return_types"
        return self.kind(children) if takes_one else self.kind(*children)


class Registered(Container):
    """A type that only torch's Python pytree module knows."""

    def __init__(self, value: Any, keys: list[Any], context: Any, is_keyed: bool = False) -> None:
        super().__init__(value, keys)
        self.context = context
        # Whether the keys are a mapping's own, which then say all that the context does.
        self.is_keyed = is_keyed

    def outline(self) -> tuple[type, list[Any], object]:
        return self.kind, self.keys, None if self.is_keyed else self.context

    def unflatten(self, children: list[Any]) -> Any:
        return pytrees.NODES[self.kind].unflatten_fn(children, self.context)

    def steps(self) -> list[str]:
        if self.is_keyed:
            return super().steps()
        return [f".{key}" if isinstance(key, str) else f"[{key}]" for key in self.keys]


class Dataclass(Container):
    def __init__(self, value: Any, keys: list[str]) -> None:
        super().__init__(value, keys)
        self.extras = {k: v for k, v in getattr(value, "__dict__", {}).items() if k not in keys}

    def unflatten(self, children: list[Any]) -> Any:
        # The fields have been through __post_init__ once, and must not go through it again.
        value = object.__new__(self.kind)
        for key, child in (*self.extras.items(), *zip(self.keys, children)):
            object.__setattr__(value, key, child)
        return value

    def steps(self) -> list[str]:
        return [f".{key}" for key in self.keys]


class AnyMapping(Container):
    def __init__(self, value: Any, keys: list[Any]) -> None:
        super().__init__(value, keys)
        self.template = value

    def unflatten(self, children: list[Any]) -> Any:
        entries = dict(zip(self.keys, children))
        # A copy keeps other attributes, but only these two bases promise it a store of its own.
        if isinstance(self.template, (dict, UserDict)):
            value: MutableMapping[Any, Any] = copy.copy(self.template)
            for key, child in entries.items():
                value[key] = child
            return value
        for build in (lambda: self.kind(entries), lambda: self.kind(**entries)):
            try:
                value = build()
            except TypeError:
                continue
            if list(value) == self.keys:
                return value
        return entries


class TensorDict(Container):
    """A TensorDict or tensorclass, whose batch size loses or gains the mapped dim."""

    def __init__(self, value: Any, entries: dict[str, Any], dim: int | None, shift: int) -> None:
        module = sys.modules["tensordict"]
        # An UnbatchedTensor has no dim for the examples, so it stays here and is no child.
        unbatched = getattr(module, "UnbatchedTensor", ()) if shift else ()
        self.shared = {key: x for key, x in entries.items() if isinstance(x, unbatched)}
        for key, entry in self.shared.items() if shift > 0 else ():
            if isinstance(entry, torch.Tensor) and _level_inside(entry) > native.depth():
                raise TreeMismatch(
                    f"has the UnbatchedTensor {key!r}, which differs between examples",
                    "Return it as an ordinary entry.",
                )
        super().__init__(value, [key for key in entries if key not in self.shared])
        self.order = list(entries)
        self.meta: dict[str, Any] = {
            k: type(x) for k, x in entries.items() if isinstance(x, getattr(module, "MetaData", ()))
        }
        self.device = value.device
        self.batch_size = list(value.batch_size)
        self.names = list(value.names)
        self.settings = getattr(value, "_non_tensordict", None)
        self.span = len(self.batch_size) + (shift > 0)
        # A lazy stack has made its entries just now, as copies of its members'.
        source = getattr(value, "_tensordict", value)
        is_lazy = shift < 0 and isinstance(source, module.LazyStackedTensorDict)
        self.source, self.copies = (source, entries) if is_lazy else (cast(Any, None), {})
        # The dim along which it goes out as a lazy stack, if it is an example of one.
        self.lazy_dim: int | None = None
        if dim is not None and -self.span <= dim < self.span:
            if shift > 0:
                self.names.insert(dim % self.span, None)
                inner = value if self.settings is None else source
                if not torch.compiler.is_compiling() and id(inner) in _from_lazy:
                    self.lazy_dim = dim % self.span
            elif shift < 0:
                del self.names[dim], self.batch_size[dim]

    def write_back(self) -> None:
        """After a call, pass on to a lazy stack what was written into the copies."""
        for key, entry in self.copies.items():
            if isinstance(entry, torch.Tensor) and not entry.is_meta:
                now, before = native.plain(entry), native.plain(self.source.get(key))
                with native.without_modes(), native.without_transforms():
                    is_same = torch.allclose(now, before, 0, 0, equal_nan=True)
                if not is_same:
                    self.source.set_(key, entry)

    def outline(self) -> tuple[type, list[Any], object]:
        return self.kind, self.keys, set(self.shared)

    def child_dim(self, dim: int) -> int:
        return dim + self.span if -self.span <= dim < 0 else dim

    def unflatten(self, children: list[Any]) -> Any:
        shapes = [child.shape for child in children if hasattr(child, "shape")]
        size = shapes[0][: len(self.names)] if shapes else self.batch_size
        names = self.names if any(self.names) else None
        entries = {**dict(zip(self.keys, children)), **self.shared}
        entries |= {key: kind(entries[key], batch_size=size) for key, kind in self.meta.items()}
        value = sys.modules["tensordict"].TensorDict(
            {key: entries[key] for key in self.order}, size, device=self.device, names=names
        )
        if self.source is not None and not torch.compiler.is_compiling():
            _from_lazy[id(value)] = value
            value = value.lock_() if self.source.is_locked else value
        elif self.lazy_dim is not None and value.ndim > self.lazy_dim and value.numel():
            value = value.lazy_stack(value.unbind(self.lazy_dim), self.lazy_dim)
        if self.settings is None:
            return value
        return self.kind._from_tensordict(value, dict(self.settings))


def _level_inside(entry: Any) -> int:
    """With a newer PyTorch, an UnbatchedTensor wraps its data and has no level itself."""
    names = entry.__tensor_flatten__()[0] if hasattr(entry, "__tensor_flatten__") else ()
    return max(map(native.level_of, [entry, *(getattr(entry, name) for name in names)]))


def is_tensordict(value: object) -> bool:
    return hasattr(type(value), "batch_dims") and bool(
        sys.modules["tensordict"].is_tensor_collection(value)
    )


def _content(key: str, entry: Any) -> Any:
    """An entry of a TensorDict, without the wrapper that a value other than a tensor has."""
    if not sys.modules["tensordict"].is_non_tensor(entry):
        return entry
    try:
        return entry.data
    except AttributeError:
        raise TreeMismatch(
            f"has the entry {key!r}, which differs between examples but is no tensor",
            f"Encode it as a tensor, or leave it out with .exclude({key!r}).",
        ) from None


def open_container(value: Any, dim: int | None, shift: int) -> tuple[Container, list[Any]] | None:
    """The container and its children, or None for a leaf.

    `shift` is -1 if the children are about to lose `dim`, and 1 if they are about to gain it.
    """
    kind = type(value)
    if "tensordict" in sys.modules and is_tensordict(value):
        entries = dict(getattr(value, "_tensordict", value).items())
        node = TensorDict(value, entries, dim, shift)
        return node, [_content(key, entries[key]) for key in node.keys]
    if kind in pytrees.NODES:
        ways = pytrees.NODES[kind]
        children, context = ways.flatten_fn(value)
        keys: list[Any] = list(range(len(children)))
        if dataclasses.is_dataclass(kind) and ways.flatten_with_keys_fn is not None:
            keyed = ways.flatten_with_keys_fn(value)[0]
            keys = [getattr(key, "name", n) for n, (key, _) in enumerate(keyed)]
        if isinstance(value, Mapping):
            named = keys_of(lambda slots: ways.unflatten_fn(slots, context), len(children))
            if named is not None:
                return Registered(value, named, context, is_keyed=True), list(children)
        return Registered(value, keys, context), list(children)
    if dataclasses.is_dataclass(kind):
        keys = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return Dataclass(value, keys), [getattr(value, key) for key in keys]
    if isinstance(value, Mapping):
        keys = list(value)
        return AnyMapping(value, keys), [value[key] for key in keys]
    return None


def keys_of(rebuild: Callable[[list[Any]], Any], count: int) -> list[Any] | None:
    """The key of each child of a registered mapping. Only its own functions know their order."""
    slots = [torch.empty(0) for _ in range(count)]
    keys = {id(slot): key for key, slot in rebuild(slots).items()}
    return [keys[id(slot)] for slot in slots] if set(map(id, slots)) <= keys.keys() else None
