"""The pickles of both releases load, and new ones hold only public names."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import batching
from tests.oracle import assert_same
from tests.processes import run_python

xs = torch.tensor([[3.0, 4.0, 0.0], [0.0, 0.0, 0.25]])


def path_of(version):
    return Path(__file__).with_name(f"version{version}.pickle")


def released(version):
    return pickle.loads(path_of(version).read_bytes())


class OnlyPublic(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("batching"):
            assert module == "batching" and name.partition(".")[0] in batching.__all__
        return super().find_class(module, name)


def stored_again(value, protocol=None):
    return OnlyPublic(io.BytesIO(pickle.dumps(value, protocol))).load()


def test_what_the_first_release_pickled_still_loads():
    saved = released(1)
    assert_same([saved["vmap"](xs), saved["nested"](xs)], [xs.sin()] * 2)
    grads, losses = saved["per_sample_grad"](xs)
    assert_same((grads["weight"], losses), (xs[:, None], saved["model"](xs).detach()[:, 0]))
    assert_same(saved["per_sample_grad_norm"](xs)["weight"], xs.norm(dim=1))
    sums, norms = saved["clipped_grad_sum"](xs)
    assert_same(norms, (xs.square().sum(1) + 1).sqrt())
    assert_same(sums["weight"][0], 0.5 / norms @ xs)
    report, finding = saved["explain"], saved["explain"].findings[0]
    assert (report.function, report.step, report.runs) == ("vmap(<lambda>)", "split", [2, 1, 1])
    assert finding.kind == "split" and finding.cause in repr(report) and finding.place.line > 0
    shape = saved["eval_shape"]
    assert (shape.shape, shape.max_shape, shape.ndim, shape.dtype) == ((3,), (3,), 1, torch.float32)


@pytest.mark.parametrize("protocol", [None, 2, 5])
def test_what_the_second_release_pickled_loads_and_is_stored_again(protocol):
    saved = released(2)
    assert (saved.pop("explain").step, saved.pop("eval_shape").shape) == ("direct", (3,))
    saved = stored_again(saved, protocol) if protocol else saved
    model = saved["model"]
    assert_same([saved["vmap"](xs), saved["nested"](xs)], [xs.sin(), xs.sin().sum(0)])
    assert_same([saved["custom_vmap"](xs), saved["shared"].value], [xs.sin(), torch.ones(3)])
    assert_same(saved["per_sample_grad"](xs), {"0.weight": xs[:, None]})
    norms = (xs.square().sum(1) + 1).sqrt()
    assert_same(saved["per_sample_grad_norm"](xs), (norms, model(xs).detach()[:, 0]))
    assert_same(saved["factored_grad"](xs).norms(), norms)
    sums, by_group = saved["clipped_grad_sum"](xs)
    assert_same(sums, {"0.weight": torch.tensor([[0.3, 0.4, 0.25]]), "0.bias": torch.tensor([0.5])})
    assert_same(by_group, {"*.weight": xs.norm(dim=1), "*": torch.ones(2)})
    saved["private_backward"](xs)
    noise = torch.randn(1, 3, generator=torch.Generator().manual_seed(7))
    assert_same(model[0].weight.grad, (0.5 / norms @ xs + noise) / 4)
    factored, factored_norms, sketch = saved["factored"]
    assert type(factored) is batching.FactoredGrad
    assert_same([factored.norms(), factored.sketch(8, 1)], [factored_norms, sketch])


def test_a_pickle_is_the_first_to_import_the_package():
    program = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))['vmap'])"
    printed = run_python("-c", program, path_of(1)).stdout
    assert printed == "<vmap(sin)>\n"


def rule(info, in_dims, x):
    return x.cos(), in_dims[0]


def test_a_rule_and_an_error_are_stored_too():
    function = batching.custom_vmap(torch.sin)
    function.register_vmap(rule)
    for twin in stored_again(function, 2), copy.deepcopy(function):
        assert_same(batching.vmap(twin)(xs), xs.cos())
    assert type(stored_again(batching.FallbackError("why"))) is batching.FallbackError


class Learner(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.step = batching.private_backward(self.forward, self, 10.0, 0, 1, parameters=iter("*"))


@pytest.mark.parametrize("clone", [stored_again, copy.deepcopy])
def test_a_model_that_holds_its_own_gradient_function(clone):
    model = Learner()
    twin = clone(model)
    twin.step(xs)
    assert_same(twin.weight.grad[0], xs.sum(0))
    assert model.weight.grad is None
