"""Loads the pickles of the releases 51238ea and 6a5e11f, which name modules of their day.

The samples in tests/released show which other classes those pickles name. When one of them moves,
it gets an entry in `_FORMER`.
"""

import pkgutil
import sys
import types
from typing import Any, NamedTuple

from batching.core.options import Options
from batching.entry.transform import Mapped


def _fill_in(options: Options, stored: dict[str, Any]) -> None:
    """An option that came later gets its default."""
    vars(options).update(vars(Options(stored["func"])), **stored)


def _gradient_function(
    options: Options,
    model: Any,
    collector: None,
    settings: dict[str, Any],
    extras: dict[str, bool],
    parameters: tuple[str, ...] | None = None,
) -> Any:
    names = "chunk_size", "randomness", "fallback", "max_memory", "progress"
    arguments = {name: getattr(options, name) for name in names} | settings
    arguments.pop("deviation", None)
    for extra, is_wanted in extras.items():
        arguments["has_aux" if extra == "aux" else f"return_{extra}"] = is_wanted
    make = pkgutil.resolve_name(f"batching:{options.owner}")
    return make(options.func, model, parameters=parameters, **arguments)


class _Run(NamedTuple):
    rows: slice
    gradients: dict[str, Any]


class _FactoredGrad:
    def __setstate__(self, stored: dict[str, Any]) -> None:
        self.__class__ = kind = pkgutil.resolve_name("batching:FactoredGrad")
        names = "_forms", "_runs", "_places", "losses", "_max_memory"
        kind.__init__(self, *map(stored.get, names))


# The collectors follow from the name of the function, and so need no counterpart.
_FORMER: dict[str, dict[str, object]] = {
    "transform": {"Mapped": Mapped},
    "gradients.per_sample": {"PerSample": _gradient_function},
    "gradients.clipped_grad_sum": {"Clipped": _gradient_function},
    "gradients.factored": {"Factored": _gradient_function, "Factors": None},
    "gradients.factored_value": {"FactoredGrad": _FactoredGrad, "HeldRun": _Run},
    "gradients.collectors": dict.fromkeys(["Gradients", "Norms", "ClippedSum"]),
    "gradients.clipping": {"ClippedSum": None},
    "privacy.backward": {"PrivateBackward": _gradient_function},
}

Options.__setstate__ = _fill_in  # type: ignore[attr-defined]
for _name, _contents in _FORMER.items():
    _module = types.ModuleType(f"batching.{_name}")
    vars(_module).update(_contents)
    sys.modules[_module.__name__] = _module
