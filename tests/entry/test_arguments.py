import collections
import copy
import dataclasses
import functools
import inspect
import logging
import pickle
import types
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _cxx_pytree, _pytree

from batching import shared, vmap
from tests.oracle import assert_like_loop, assert_same, loop


@vmap
def doubled(x, factor=2):
    """Twice an example."""
    return x * factor


class Scaler:
    factor = 3

    @vmap(in_dims=(None, 0))
    def scale(self, x):
        return x.sum() * self.factor

    @vmap
    def shift(self, x):
        return x.sum() + self.factor


def test_a_decorated_function_keeps_its_identity():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice an example.")
    assert list(inspect.signature(doubled).parameters) == ["x", "factor"]
    assert_same(doubled(torch.ones(2), factor=5), torch.full((2,), 5.0))


def test_methods_bind():
    xs = torch.randn(3, 2)
    assert_same(Scaler().scale(xs), xs.sum(1) * 3)
    assert_same(Scaler().shift(xs), xs.sum(1) + 3)


def test_a_mapped_module_can_be_an_attribute():
    class Holder:
        layer = nn.Linear(2, 3)
        mapped = vmap(layer)

    xs = torch.randn(4, 2)
    assert_same(Holder().mapped(xs), Holder.layer(xs))


@pytest.mark.parametrize("clone", [lambda f: pickle.loads(pickle.dumps(f)), copy.deepcopy])
@pytest.mark.parametrize(
    "mapped",
    [doubled, vmap(torch.sin, 1, chunk_size=2), vmap(nn.Linear(2, 2)), Scaler().scale],
    ids=["decorated", "builtin", "module", "method"],
)
def test_pickling(mapped, clone):
    xs = torch.randn(3, 2)
    want = mapped(xs)
    assert_same(clone(mapped)(xs), want)


def test_dict_dims_match_by_key():
    batch = {"a": torch.randn(3, 3), "b": torch.randn(3, 3)}
    assert_like_loop(lambda d: d["a"] * d["b"], batch, in_dims=({"b": None, "a": -1},))
    assert_like_loop(lambda d: d, batch, out_dims={"b": 1, "a": 0})


def test_dict_order_is_kept():
    assert list(vmap(lambda d: d)({"z": torch.ones(2), "a": torch.ones(2)})) == ["z", "a"]


def test_a_shared_container_is_passed_as_it_is():
    cycle = []
    cycle.append(cycle)
    assert vmap(lambda x, c: x * (c is cycle), (0, None))(torch.ones(2), cycle).tolist() == [1, 1]


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    label: str = "a"


@dataclasses.dataclass
class Normalised:
    x: torch.Tensor
    total: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self):
        self.x = self.x * 2
        self.total = self.x.sum(-1)


@dataclasses.dataclass
class RegisteredDataclass:
    x: torch.Tensor


class Box:
    def __init__(self, x):
        self.x = x


class PythonBox(Box): ...


class CxxBox(Box): ...


class ReadOnly(Mapping):
    def __init__(self, entries):
        self.entries = entries

    def __getitem__(self, key):
        return self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


class DictSubclass(dict): ...


_pytree.register_dataclass(RegisteredDataclass)
for module, kind in (_pytree, PythonBox), (_cxx_pytree, CxxBox):
    module.register_pytree_node(kind, lambda b: ([b.x], None), lambda xs, _, kind=kind: kind(*xs))


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize(
    "kind",
    [Frozen, Normalised, RegisteredDataclass, PythonBox, CxxBox, collections.namedtuple("N", "x")],
)
def test_containers_with_attributes(kind, chunk_size):
    given = kind(torch.randn(3, 2))
    total, back = vmap(lambda c: (c.x.sum(), c), chunk_size=chunk_size)(given)
    assert type(back) is kind
    assert_same((total, back.x), (given.x.sum(1), given.x))


@pytest.mark.parametrize(
    "kind",
    [ReadOnly, DictSubclass, collections.UserDict, collections.OrderedDict, types.MappingProxyType],
)
def test_mappings(kind):
    x, w = torch.randn(3, 2), torch.randn(2)
    given = kind({"x": x, "w": w})
    total, back = vmap(lambda m: (m["x"] @ m["w"], m), ({"w": None, "x": 0},))(given)
    assert type(back) is kind and given["x"] is x
    assert_same((total, back["x"]), (x @ w, x))


def test_a_dataclass_takes_its_dims_by_field():
    given = Normalised(torch.randn(3, 3))
    got = vmap(lambda n: n.x + n.total, ({"x": 1, "total": None},))(given)
    assert_same(got, given.x.T + given.total)


def test_hugging_face_containers():
    from transformers import BatchEncoding
    from transformers.modeling_outputs import BaseModelOutput

    ids = torch.randint(9, (3, 4))
    f = lambda batch: BaseModelOutput(last_hidden_state=batch.input_ids * 2)
    got = vmap(f, out_dims={"last_hidden_state": 1})(BatchEncoding({"input_ids": ids}))
    assert type(got) is BaseModelOutput and got.attentions is None
    assert_same(got.last_hidden_state, ids.T * 2)


@pytest.mark.parametrize(("in_dim", "out_dim"), [(0, 0), (1, 0), (-1, -1), (0, 1)])
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_tensordict(in_dim, out_dim, chunk_size):
    from tensordict import TensorDict

    inner = TensorDict(b=torch.randn(3, 4, 5, 2), batch_size=[3, 4, 5])
    given = TensorDict(a=torch.randn(3, 4, 6), inner=inner, batch_size=[3, 4])
    f = lambda td: td.apply(torch.sin).set("rank", torch.full(td.shape, td.ndim))
    got = vmap(f, in_dim, out_dim, chunk_size=chunk_size)(given)
    want = torch.stack([f(td) for td in given.unbind(in_dim)], out_dim)
    assert (got.shape, got["inner"].shape) == (want.shape, want["inner"].shape)
    assert_same(got.to_dict(), want.to_dict())


@pytest.mark.parametrize("chunk_size", [None, 3])
def test_special_entries_of_a_tensordict(chunk_size):
    from tensordict import MetaData, TensorDict, UnbatchedTensor

    table = torch.randn(4, 3)
    inner = TensorDict(y=torch.randn(4), odd=UnbatchedTensor(torch.ones(7)), batch_size=[4])
    entries = {"table": UnbatchedTensor(table), "x": torch.randn(4, 3), "inner": inner}
    rows = TensorDict(entries | {"unit": "m", "note": MetaData("n", batch_size=[4])}, [4])
    f = lambda row: row["x"].sum() * row["table"].sum() + row["inner", "odd"].sum()
    assert vmap(f, chunk_size=chunk_size)(rows).tolist() == pytest.approx(
        [f(row).item() for row in rows.unbind(0)]
    )
    back = vmap(lambda row: row, chunk_size=chunk_size)(rows)
    assert back.batch_size == (4,) and list(back.keys()) == list(rows.keys())
    assert isinstance(back["table"], UnbatchedTensor) and back["table"].tolist() == table.tolist()
    assert isinstance(back.get("note"), MetaData) and (back["note"], back["unit"]) == ("n", "m")


def test_an_unbatched_output_may_not_differ():
    from tensordict import TensorDict, UnbatchedTensor

    with pytest.raises(ValueError, match="UnbatchedTensor 'u', which differs between examples"):
        vmap(lambda x: TensorDict(a=x, u=UnbatchedTensor(x * 2)))(torch.randn(4, 3))


def test_a_tensordict_entry_that_differs_but_is_no_tensor():
    from tensordict import NonTensorStack, TensorDict

    rows = TensorDict(x=torch.ones(2), name=NonTensorStack("a", "b"), batch_size=[2])
    with pytest.raises(ValueError, match=r"row .* the entry 'name', which differs.*exclude"):
        vmap(lambda row: row["x"])(rows)


def test_tensorclass():
    from tensordict import tensorclass

    @tensorclass
    class State:
        x: torch.Tensor
        unit: str

    given = State(torch.randn(3, 2), "m", batch_size=[3])
    got = vmap(lambda s: State(s.x * len(s.unit), s.unit, batch_size=s.batch_size))(given)
    assert (got.batch_size, got.unit) == ((3,), "m")
    assert_same(got.x, given.x)


def test_settings_pass_through():
    def f(batch, nothing, word):
        assert (nothing, word, batch["mode"], batch["sizes"]) == (None, "w", "sum", [1, 2])
        return batch["x"] * batch["scale"], nothing, word

    xs = torch.randn(3)
    got = vmap(f)({"x": xs, "scale": 2.0, "mode": "sum", "sizes": [1, 2]}, None, "w")
    assert_same(got, (xs * 2, None, "w"))


def test_returned_numbers_become_tensors():
    assert_like_loop(lambda x: (len(x), 0.5, True, 1j, np.float64(2)), torch.randn(3, 2))


def test_a_shared_output_is_a_copy():
    w = torch.zeros(2)
    got = vmap(lambda x: w, out_dims=-1)(torch.ones(3))
    got[:, 0] = 1
    assert w.sum() == 0 and got.tolist() == [[1, 0, 0], [1, 0, 0]]


def test_out_dims_none_lets_any_object_through():
    marker = object()
    assert vmap(lambda x: (x, marker, 3), out_dims=(0, None, None))(torch.ones(2))[1:] == (
        marker,
        3,
    )


def test_keywords():
    f = lambda x, *, w, func=1, self=1, in_dims=1: x * w * func * self * in_dims
    xs, ws = torch.randn(3, 3), torch.randn(3, 3)
    assert_same(vmap(f)(xs, w=ws, func=2, self=3, in_dims=4), xs[:, None] * ws * 24)
    assert_same(vmap(f, kwarg_dims=1)(xs, w=ws), xs * ws.T)
    assert_same(vmap(f, kwarg_dims={"w": 0, "self": 0})(xs, w=ws, func=2), xs * ws * 2)
    assert_same(vmap(f, None, kwarg_dims={"w": 0}, chunk_size=2)(xs[0], w=ws), xs[0] * ws)
    assert_same(vmap(f, kwarg_dims=0)(x=xs, w=ws), xs * ws)


def test_batch_size_needs_no_mapped_input():
    w = torch.randn(2)
    assert_same(vmap(lambda: w, batch_size=3, chunk_size=2)(), w.expand(3, 2))
    assert_same(vmap(torch.sin, None, batch_size=3)(w), w.sin().expand(3, 2))


def loss(x, batch=None):
    return x


def cyclic():
    value = {"x": torch.ones(3)}
    value["self"] = value
    return value


def cyclic_dataclass():
    value = Normalised(torch.ones(3))
    value.total = value
    return value


X = torch.ones(3, 2)
BAD_CALLS = [
    ({}, (X, {"labels": torch.ones(4)}), ValueError, r"x +3 .*\n +batch\['labels'\] +4.*\n.*None"),
    ({"batch_size": 5}, (X,), ValueError, r"batch_size +5\n +x +3"),
    ({"in_dims": 2}, (X,), ValueError, r"dim 2 of x.*\[3, 2\].*from -2 to 1"),
    ({"in_dims": -3}, (X,), ValueError, "dim -3 of x"),
    ({}, (X, [torch.tensor(1)]), ValueError, r"dim 0 of batch\[0\].*None"),
    ({"in_dims": True}, (X,), ValueError, "in_dims is True, of type bool"),
    ({"in_dims": (0, [1.0])}, (X, [X]), ValueError, r"in_dims\[1\]\[0\] is 1.0"),
    ({"in_dims": [0]}, (X,), ValueError, "int, or a tuple"),
    ({"in_dims": None}, (X,), ValueError, "int, or a tuple"),
    ({"in_dims": (0, 0)}, (X,), ValueError, "2 entries.*1 positional"),
    ({"in_dims": (0, {"a": 0})}, (X, {"b": X}), ValueError, r"batch .*keys \['b'\].*\{'a': 0\}"),
    ({"in_dims": (0, [(0, 0)])}, (X, [X]), ValueError, r"batch\[0\].*tensor.*one int"),
    ({"in_dims": (None,)}, (X,), ValueError, "no argument is mapped.*batch_size"),
    ({}, (), ValueError, "no argument is mapped"),
    ({}, (X, 3), ValueError, "batch .*holds no tensor.*torch.tensor"),
    ({}, (X, [1, 2, 3]), ValueError, "batch .*a list and holds no tensor"),
    ({}, (X, ["a", "b", "c"]), ValueError, "batch .*a list and holds no tensor"),
    ({}, (np.ones(3),), ValueError, "x .*from_numpy"),
    ({}, (X, {"a": X, "b": np.ones(3)}), ValueError, r"batch\['b'\] is a NumPy.*from_numpy"),
    ({}, (cyclic(),), ValueError, "x .*contains itself"),
    ({}, (cyclic_dataclass(),), ValueError, "x .*contains itself"),
    ({"out_dims": None}, (X,), ValueError, "out_dims is None for output.*depends on the example"),
    ({"out_dims": 2}, (X,), IndexError, "output in dim 2.*from -2 to 1"),
    ({"out_dims": (0, 0)}, (X,), ValueError, "output with out_dims"),
    ({"out_dims": "0"}, (X,), ValueError, "out_dims is '0'"),
    ({"out_dims": False}, (X,), ValueError, "bool"),
    ({"chunk_size": 1.5}, (X,), ValueError, "chunk_size is 1.5.*whole number"),
    ({"chunk_size": 0}, (X,), ValueError, "chunk_size is 0"),
    ({"chunk_size": True}, (X,), ValueError, "chunk_size is True"),
    ({"batch_size": -1}, (X,), ValueError, "batch_size is -1"),
    ({"randomness": "yes"}, (X,), RuntimeError, "randomness is 'yes'.*'different'"),
    ({"fallback": "no"}, (X,), ValueError, "fallback is 'no'"),
    ({"kwarg_dims": {"typo": 0}}, (X,), ValueError, "names 'typo'"),
    ({"kwarg_dims": (0,)}, (X,), ValueError, "kwarg_dims is"),
    ({"max_memory": "lots"}, (X,), ValueError, "max_memory is 'lots'"),
    ({"max_memory": 100, "chunk_size": 2}, (X,), ValueError, "Drop one"),
    ({"reduce": "sum", "ragged": "pad"}, (X,), ValueError, "Drop one"),
]


@pytest.mark.parametrize(("options", "args", "error", "message"), BAD_CALLS)
def test_bad_input_names_the_function_the_cause_and_the_cure(options, args, error, message):
    with pytest.raises(error, match=r"^vmap\(loss\): [\s\S]*" + message):
        vmap(loss, **options)(*args)


def test_what_is_not_callable_is_refused():
    with pytest.raises(TypeError, match="expected a function"):
        vmap(0)


def test_an_opaque_output_is_refused():
    with pytest.raises(ValueError, match=r"vmap\(dict\): output\['box'\] is a Box"):
        vmap(functools.partial(dict, box=Box(1)), batch_size=2)()


@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.parametrize("use", [lambda x, old: old, lambda x, old: {"y": x + old}])
def test_an_example_kept_from_another_map_is_refused(size, use):
    kept = logging.LoggerAdapter(None, [])  # no snapshot looks into an object of `logging`
    vmap(lambda x: kept.extra.append(x) or x * 2)(torch.ones(3))
    with pytest.raises(ValueError, match="leaked from another map"):
        vmap(lambda x: use(x, kept.extra[0]))(torch.ones(size))


def test_what_an_inner_map_has_logged_is_the_loops():
    def f(rows):
        kept = []
        vmap(lambda x: kept.append(x + 1) or x)(rows)
        return kept[0]

    assert vmap(f)(torch.tensor([[1, 2], [3, 4]])).tolist() == [2, 4]


def test_the_oracle_itself():
    got = loop(lambda a, b: {"y": a + b}, (1, None), -1)(torch.eye(2), torch.tensor([0.0, 2.0]))
    assert got["y"].tolist() == [[1, 0], [2, 3]]


def test_a_value_can_be_marked_as_shared():
    xs, w = torch.randn(3, 2), torch.randn(3)
    mapped = vmap(lambda batch, scale: batch["x"].sum() * batch["w"] * scale, chunk_size=2)
    got = mapped({"x": xs, "w": shared(w)}, shared(2))
    assert_same(got, torch.stack([x.sum() * w * 2 for x in xs]))
