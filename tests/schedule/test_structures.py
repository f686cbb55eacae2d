"""The results of different runs are joined by their keys, and refused where they differ."""

import collections
import dataclasses

import pytest
import torch
from torch.utils import _cxx_pytree, _pytree

from batching import cond, scan, vmap

XS = torch.tensor([1.0, -2.0, 3.0, -4.0])


def registered(register, order=list):
    class Bag(dict):
        pass

    def flatten(bag):
        return [bag[key] for key in order(bag)], order(bag)

    register(Bag, flatten, lambda values, keys: Bag(zip(keys, values)))
    return Bag


MAPPINGS = {
    "dict": dict,
    "ordered": collections.OrderedDict,
    "user": collections.UserDict,
    "registered": registered(_pytree.register_pytree_node),
    "registered in C++": registered(_cxx_pytree.register_pytree_node),
    "registered in Python": registered(_pytree._private_register_pytree_node),
    "flattened backwards": registered(_pytree.register_pytree_node, lambda bag: [*bag][::-1]),
}
WAYS = {
    "whole": vmap,
    "chunks": lambda f: vmap(f, chunk_size=1),
    "loop": lambda f: vmap(lambda x: f(torch.from_numpy(x.numpy())), fallback="allow"),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", MAPPINGS)
def test_keys_in_another_order(name, way):
    kind = MAPPINGS[name]
    result = WAYS[way](lambda x: [kind(a=x, b=-x) if x > 0 else kind(b=-x, a=x)])(XS)[0]
    assert type(result) is kind and result["a"].equal(XS) and result["b"].equal(-XS)


@pytest.mark.parametrize("name", MAPPINGS)
def test_cond_and_scan_join_by_keys_too(name):
    kind = MAPPINGS[name]
    one, other = lambda x: kind(a=x, b=-x), lambda x: kind(b=-x, a=x)
    assert vmap(lambda x: cond(x > 0, one, other, (x,)))(XS)["a"].equal(XS)
    assert scan(lambda _, x: (None, one(x) if x > 0 else other(x)), None, XS)[1]["a"].equal(XS)


@pytest.mark.parametrize("name", MAPPINGS)
def test_dims_go_by_keys(name):
    given = MAPPINGS[name](a=XS, b=XS * 10)
    result = vmap(lambda bag: bag["a"] + bag["b"].sum(), ({"b": None, "a": 0},))(given)
    assert result.equal(XS - 20)


@dataclasses.dataclass
class Scaled:
    value: torch.Tensor
    unit: str


_pytree.register_pytree_node(
    Scaled, lambda x: ([x.value], x.unit), lambda values, unit: Scaled(*values, unit)
)
Pair, Other = collections.namedtuple("Pair", "a b"), collections.namedtuple("Other", "a b")
Bag = MAPPINGS["registered"]
UNLIKE = {
    "keys": (lambda x: {"a": x}, lambda x: {"b": x}),
    "registered keys": (lambda x: Bag(a=x), lambda x: Bag(b=x)),
    "keys that print alike": (lambda x: {0: x}, lambda x: [x]),
    "inner type": (lambda x: {"a": (x, x)}, lambda x: {"a": [x, x]}),
    "named tuples": (lambda x: [Pair(x, x)], lambda x: [Other(x, x)]),
    "empty container": (lambda x: {"a": x, "b": []}, lambda x: {"a": x}),
    "context": (lambda x: Scaled(x, "m"), lambda x: Scaled(x, "km")),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", UNLIKE)
def test_structures_that_differ_are_refused(name, way):
    one, other = UNLIKE[name]
    with pytest.raises(ValueError, match="different structures"):
        WAYS[way](lambda x: one(x) if x > 0 else other(x))(XS)
