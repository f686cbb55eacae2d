"""The tensors from outside that a run writes in place, with what they held before."""

from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching.core.internals import autograd, native, tensors


class _Entry(NamedTuple):
    tensor: Tensor
    # It keeps the memory and the shape, which the tensor may lose.
    alias: Tensor
    values: Tensor
    version: int | None
    requires_grad: bool
    hooks: dict[int, Any]
    # Whether later examples could see the change.
    is_shared: bool


class Journal:
    def __init__(self) -> None:
        self.entries: dict[object, _Entry] = {}

    def note(self, tensor: Tensor, is_shared: bool) -> None:
        """Call before a write. Call all the methods without modes."""
        tensor = native.plain(tensor)
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        key = (
            id(tensor)
            if is_shared or not is_dense
            else (tensor.data_ptr(), tensor.shape, tensor.stride())
        )
        if key not in self.entries:
            with native.without_transforms():
                alias = tensor.detach()
                version = None if tensor.is_inference() else tensors.version(tensor)
                hooks = dict(autograd.gradient_hooks(tensor) or {})
                entry = tensor, alias, alias.clone(), version, tensor.requires_grad, hooks
            self.entries[key] = _Entry(*entry, is_shared)

    def changed(self, also: Container[int] = ()) -> list[Tensor]:
        """The tensors that are not as they were, of the shared ones and of these storages."""
        with native.without_transforms():
            entries = self.entries.values()
            seen = (x for x in entries if x.is_shared or native.storage_id(x.alias) in also)
            return [x.tensor for x in seen if not _is_same(x)]

    def storages(self) -> set[int]:
        return {native.storage_id(entry.alias) for entry in self.entries.values()}

    def undo(self) -> None:
        entries, self.entries = self.entries, {}
        with native.without_transforms():
            for entry in reversed(entries.values()):
                _put_back(entry)


def _has_same_memory(entry: _Entry) -> bool:
    tensor, alias = entry.tensor, entry.alias
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return True
    if tensors.is_fake(alias):
        return True
    return all(
        read(tensor) == read(alias) for read in (Tensor.data_ptr, Tensor.size, Tensor.stride)
    )


def _has_same_values(entry: _Entry) -> bool:
    now, before = entry.alias, entry.values
    if now.layout is not torch.strided or now.is_nested or now.is_meta or tensors.is_fake(now):
        return now.is_meta or tensors.is_fake(now)
    return torch.equal(now, before) or bool(
        ((now == before) | (now != now) & (before != before)).all()
    )


def _is_same(entry: _Entry) -> bool:
    hooks = autograd.gradient_hooks(entry.tensor) or {}
    is_alike = entry.tensor.requires_grad == entry.requires_grad and hooks == entry.hooks
    if is_alike and not _has_same_memory(entry):  # `.data` was set, maybe to what it held
        now, before = entry.tensor.detach(), entry.values
        is_alike = (now.shape, now.dtype, now.device) == (before.shape, before.dtype, before.device)
        return is_alike and torch.equal(now, before)
    return is_alike and _has_same_values(entry)


def _put_back(entry: _Entry) -> None:
    tensor = entry.tensor
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if not _has_same_memory(entry):
            tensor.data = entry.alias
        if not _has_same_values(entry):
            entry.alias.copy_(entry.values)
        if tensor.requires_grad != entry.requires_grad and tensor.is_leaf:
            tensor.requires_grad_(entry.requires_grad)
    if (hooks := autograd.gradient_hooks(tensor)) is not None and hooks != entry.hooks:
        hooks.clear()
        hooks.update(entry.hooks)
    if entry.version is not None:
        tensors.set_version(tensor, entry.version)
