"""Looks through autograd's graph for what would go wrong where rows have parted.

Take `r = x.sqrt()` followed by `if x > 0: return r`. For the other examples the loop has no path
back through the root. Here they have one, with a gradient of zero, and zero times infinity is NaN.
So each node before such a parting has to be known to give zero for zero.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from batching.core import levels
from batching.core.internals import hollow, messages, native, nodes, tensors
from batching.core.internals.messages import Message
from batching.core.levels import Level
from batching.rejoin.groups.rows import Rows

POLE = (
    "a value has no finite derivative for some examples, which a branch may not use",
    "Compute it inside the branch that uses it.",
)
# All the derivatives of these are finite wherever the tensors that they have saved are.
_TAME = re.compile(
    "(Add|Sub|Rsub|Neg|Mul|Mm|Bmm|Addmm|Baddbmm|Mv|Dot|Sum|Mean|Cumsum|Sin|Cos|Tanh|Sigmoid|Exp|"
    "Relu|LeakyRelu|Gelu|Silu|Abs|Where|Clamp|ClampMin|Maximum|Minimum|Softmax|Convolution|Embedding|"
    "Index|IndexSelect|IndexPut|Gather|Cat|Stack|Select|Slice|Unbind|Split|View|UnsafeView|Expand|"
    "ReshapeAlias|Squeeze|Unsqueeze|Permute|Transpose|T|Clone|Alias|ToCopy|MaskedFill)Backward"
)


class History:
    def __init__(self, level: Level, minds_second: bool = True) -> None:
        self.minds_second = minds_second
        self.own_node = level.run.first_node
        while (outer := level.parent) is not None and outer.vectorised and outer.run.scheduled:
            level = outer
        self.outermost, self.first_node = level, level.run.first_node
        self.searched: set[int] = set()
        # Whether some rows have written into a tensor that has other rows too.
        self.has_partial_writes = False
        # The storages to which that has given a history, which the other rows lack in a loop.
        self.rewritten: set[int] = set()
        # Whether one of those had no history at all.
        self.has_new_history = False
        # By the number of a node, the rows whose backward pass would have freed it in a loop.
        self.spent: dict[int, tuple[Rows, ...]] = {}

    def note_write(self, target: Tensor, written: Tensor) -> None:
        self.has_partial_writes = True
        with native.without_modes():
            if torch.is_grad_enabled() and native.needs_grad(written):
                self.rewritten.add(native.storage_id(target))
                self.has_new_history |= not native.needs_grad(target)

    def _nodes(self, start: Any, seen: set[int], first: int) -> Iterable[Any]:
        pending = [start]
        while pending:
            if (node := pending.pop()) is None or not node.next_functions:
                continue
            if (number := nodes.number_of(node)) >= first and number not in seen:
                seen.add(number)
                pending += [after for after, _ in node.next_functions]
                yield node

    def has_pole(self, tensor: Tensor) -> bool:
        """Whether there is one in the tensor's history since the start. Call it without modes."""
        if native.level_of(tensor) <= 1 and not native.detach(tensor, 1)[0].requires_grad:
            return False
        starts = [layer.grad_fn for layer in native.layers(tensor)]
        found = [x for start in starts for x in self._nodes(start, self.searched, self.first_node)]
        # A dispatch mode would get a saved Python number in place of the tensor that holds it.
        with torch.no_grad(), hollow.undispatched():
            poles = [nodes.number_of(x) for x in found if self._is_pole(x)]
        # No way of running this map's examples would keep the rows of an outer one apart.
        if poles and min(poles) < self.own_node:
            levels.refuse(*POLE, level=self.outermost)
        return bool(poles)

    def _is_pole(self, node: Any) -> bool:
        try:
            # Reading what a checkpoint has saved would run its function again.
            saved = [] if native.saved_tensor_hooks(False) else nodes.saved_by(node)
        except RuntimeError:  # they have been freed or changed, so no backward pass gets here
            return False
        saved = [x for x in saved if x.is_floating_point() or x.is_complex()]
        # A node that is written in Python cannot be tried out, so it is told to drop such rows.
        if not callable(node):
            node.has_idle_rows = True
        if _TAME.match(node.name()) or not callable(node):
            is_safe = all(map(_is_finite, saved))
            return not (is_safe or (callable(node) and _gives_zero(node)))
        return not _gives_zero(node) or (
            self.minds_second and any(map(_has_zero, saved)) and self._is_pole_of_second(node)
        )

    def _is_pole_of_second(self, node: Any) -> bool:
        """A norm hides its pole at zero from the first derivative only."""
        first = nodes.next_number()
        with torch.enable_grad():
            results = _results(node)
        layers = [layer for result in results for layer in native.layers(result)]
        later = [x for layer in layers for x in self._nodes(layer.grad_fn, set(), first)]
        return not all(_gives_zero(x) for x in later if callable(x))

    def spend(self, outputs: Iterable[Tensor], rows: Rows, frees: bool) -> bool:
        """Note a backward pass. True if one of its rows needs what an earlier pass has freed."""
        seen: set[int] = set()
        for output in outputs if frees or self.spent else ():
            start = next((x.grad_fn for x in native.layers(output) if x.requires_grad), None)
            for node in self._nodes(start, seen, 0):
                earlier = self.spent.get(number := nodes.number_of(node), ())
                if any(map(rows.meets, earlier)) and _has_saved_values(node):
                    return True
                if frees and rows not in earlier:
                    self.spent[number] = *earlier, rows
        return False

    def is_spoilt(self, outputs: Iterable[Tensor]) -> bool:
        """Whether a tensor has been changed that a backward pass from these would need."""
        seen: set[int] = set()
        for layer in (layer for output in outputs for layer in native.layers(output)):
            for node in self._nodes(layer.grad_fn, seen, self.first_node):
                try:
                    nodes.saved_by(node)
                except RuntimeError as error:
                    if messages.identify(error) is Message.SAVED_WAS_CHANGED:
                        return True
        return False


def _has_saved_values(node: Any) -> bool:
    """A move saves only indices or a mask."""
    try:
        return any(x.is_floating_point() or x.is_complex() for x in nodes.saved_by(node))
    except RuntimeError:  # the pass itself will say so
        return False


def _results(node: Any) -> list[Tensor]:
    try:
        # A formula may write into what it makes of the gradient.
        saved = [] if native.saved_tensor_hooks(False) else nodes.saved_by(node)
        like = next((x for x in saved if x.layout is torch.strided and native.is_mapped(x)), None)
        results = node(*nodes.zero_gradients(node, like))
    except RuntimeError:
        return []
    return [x for x in (results if isinstance(results, tuple) else (results,)) if x is not None]


def _gives_zero(node: Any) -> bool:
    results = _results(node)
    return all(map(_is_finite, results)) if results else not nodes.is_in_backward_pass()


def _is_finite(tensor: Tensor) -> bool:
    with native.without_transforms():
        data = native.plain(tensor)
        # A sum that overflows only costs a closer look.
        is_unknown = data.layout is not torch.strided or data.is_meta or tensors.is_fake(data)
        return is_unknown or bool(data.sum().isfinite() or data.isfinite().all())


def _has_zero(tensor: Tensor) -> bool:
    with native.without_transforms():
        data = native.plain(tensor)
        return data.layout is torch.strided and not data.all()
