"""The types of a PyTorch call, as a mode or a kernel of ours meets it."""

from collections.abc import Callable, Sequence
from typing import Any

AnyFunction = Callable[..., Any]
# A function, a method, or the getter or setter of a tensor's attribute.
TorchFunction = Callable[..., Any]
# Their types follow from the function or the operator that is called.
Args = Sequence[Any]
Kwargs = dict[str, Any]
