"""A parameter's gradient as tensors and built-in values, which is how pickles hold it."""

from typing import Any

from batching.gradients.factors.sums import Form, ParameterGradient, Region
from batching.gradients.factors.terms import Dense, Lookup, Outer, Patches, Routed, Term

_KINDS: dict[str, type[Term]] = {
    "dense": Dense,
    "outer": Outer,
    "routed": Routed,
    "lookup": Lookup,
    "patches": Patches,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


def dump(gradient: ParameterGradient) -> list[Any]:
    return [(region and tuple(region), _dump_term(term)) for region, term in gradient.parts]


def load(form: Form, parts: list[Any]) -> ParameterGradient:
    return ParameterGradient(
        form, [(region and Region(*region), _load_term(term)) for region, term in parts]
    )


def _dump_term(term: Term) -> dict[str, list[Any]]:
    fields = [_dump_term(x) if isinstance(x, Term) else x for x in vars(term).values()]
    return {_NAMES[type(term)]: fields}


def _load_term(stored: dict[str, list[Any]]) -> Term:
    [(name, fields)] = stored.items()
    return _KINDS[name](*(_load_term(x) if isinstance(x, dict) else x for x in fields))
