"""Exceptions, tracebacks, and what `explain` says."""

import linecache
import traceback
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from batching import FallbackError, cond, explain, per_example, vmap, while_loop
from tests.oracle import assert_like_loop
from tests.rejoin.checks import assert_rejoins, examples


def helper(x):
    while x.sum() < 3:
        x = x + 0.5
    if x[0] > 2:
        raise LookupError("mine")
    return x


def outer(x, n):
    y = x if n > 2 else -x
    return helper(y) * 2


def lines_of(error):
    frames = traceback.extract_tb(error.__traceback__)
    return [(each.name, each.line) for each in frames if each.filename == __file__][1:]


def test_a_traceback_has_the_users_lines():
    with pytest.raises(LookupError, match="mine") as caught:
        vmap(outer, fallback="error")(*examples())
    expected = [("outer", "return helper(y) * 2"), ("helper", 'raise LookupError("mine")')]
    assert lines_of(caught.value) == expected
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert not any("rejoin/interpreter" in frame.filename for frame in frames)


def test_so_has_an_error_of_pytorch():
    def f(x, n):
        if n > 2:
            x = x + torch.ones(5)
        return x

    with pytest.raises(RuntimeError, match="must match") as caught:
        vmap(f, fallback="error")(*examples())
    assert lines_of(caught.value) == [("f", "x = x + torch.ones(5)")]


def test_the_first_example_that_fails_gives_the_error():
    def f(n):
        if n == 5:
            raise KeyError(5)
        if n > 2:
            raise ValueError(f"got {n}")
        return n

    with pytest.raises(ValueError, match="got 4"):
        vmap(f, fallback="error")(torch.tensor([0, 4, 5, 3]))


def test_an_error_carries_real_numbers():
    def f(x, n):
        count = 0
        for value in x:
            count += 1 if value > 0 else 0
        if count > 3:
            raise ValueError(count)
        return x

    x, n = examples()
    with pytest.raises(ValueError) as caught:
        vmap(f, fallback="error")(x, n)
    counts = (x > 0).sum(1)
    assert caught.value.args == (counts[counts > 3][0].item(),)


def test_causes_are_chained():
    def f(x, n):
        try:
            return helper(x)
        except LookupError as error:
            raise RuntimeError("wrapped") from error

    with pytest.raises(RuntimeError, match="wrapped") as caught:
        vmap(f, fallback="error")(*examples())
    assert type(caught.value.__cause__) is type(caught.value.__context__) is LookupError


def test_a_variable_that_only_a_branch_binds():
    def f(x, n):
        if n > 2:
            y = x
        return y

    with pytest.raises(UnboundLocalError, match="'y'"):
        vmap(f, fallback="error")(*examples())


def test_a_warning_has_the_users_line():
    def f(x, n):
        if n > 2:
            warnings.warn("mine", stacklevel=1)
        return x

    with pytest.warns(UserWarning, match="mine") as seen:
        vmap(f, fallback="error")(*examples())
    assert "warnings.warn(" in linecache.getline(seen[0].filename, seen[0].lineno)


def test_an_untaken_branch_never_runs():
    def f(x, n):
        for value in x:
            matrix = torch.eye(2, dtype=x.dtype) * value
            x = x + (torch.linalg.cholesky(matrix).sum() if value > 0 else 0)
            if value > 100:
                raise AssertionError
        return x

    assert_rejoins(f, *examples(grad=True))


def test_an_error_of_a_kernel_is_caught_for_its_examples_only():
    def f(x, n):
        x = x if x[0] > 0 else -x
        try:
            return x[n + 2]
        except IndexError:
            return x.sum()

    assert_like_loop(f, *examples(grad=True), fallback="allow")


def fails(x):
    raise ValueError("mine")


RAISERS = {
    "cond": lambda x: cond(x[0] > 0, fails, torch.sin, (x,)),
    "nested cond": lambda x: cond(x[1] > 0, lambda: RAISERS["cond"](x), lambda: x),
    "while_loop": lambda x: while_loop(
        lambda y: y[0] < 1, lambda y: cond(y[1] > 1, fails, lambda y: y + 1, (y,)), x
    ),
    "per_example": per_example(helper),
}


@pytest.mark.parametrize("after_a_branch", [False, True])
@pytest.mark.parametrize("way", RAISERS)
def test_an_error_of_some_examples_is_caught_for_those_only(way, after_a_branch):
    def f(x, n):
        x = -x if after_a_branch and n > 2 else x
        try:
            return RAISERS[way](x)
        except (ValueError, LookupError):
            return x * 7

    fallback = "allow" if way == "per_example" else "error"
    assert_like_loop(f, *examples(grad=True, size=40), fallback=fallback)


@pytest.mark.parametrize("way", RAISERS)
def test_uncaught_it_surfaces_after_one_run(way):
    runs = []
    with pytest.raises((ValueError, LookupError), match="mine"):
        vmap(lambda x, n: runs.append(0) or RAISERS[way](x), fallback="error")(*examples())
    assert len(runs) == 1


def test_explain_names_each_line_where_examples_part():
    report = explain(vmap(lambda x, n: outer(x.clamp(-1, 1) / 2, n)), *examples())
    assert report.step == "rejoined" and set(report.runs) == {100}
    lines = {finding.place.source() for finding in report.findings}
    assert lines == {"y = x if n > 2 else -x", "while x.sum() < 3:"}


def with_a_class(x, n):
    if n > 2:

        class Local:
            by = 2

        return x * Local.by
    return x


def looks_at_its_frame(x, n):
    y = x if n > 2 else -x
    return y * len(locals())


def in_a_checkpoint(x, n):
    def block():
        x.clone().zero_()  # after a write, the call cannot be made again
        return x if n > 2 else -x

    return checkpoint(block, use_reentrant=False)


@pytest.mark.parametrize(
    ("f", "reason", "line"),
    [
        (eval("lambda x, n: x if n > 2 else -x"), "has no source", "<string>:1"),
        (with_a_class, "a branch calls __build_class__", "class Local:"),
        (looks_at_its_frame, "with locals", "return y * len(locals())"),
        (in_a_checkpoint, "library code", "x if n > 2 else -x"),
    ],
)
def test_what_is_not_supported_splits_and_explain_says_why(f, reason, line):
    assert_like_loop(f, *examples())
    report = explain(vmap(f), *examples())
    assert report.step == "split" and reason in str(report) and line in str(report), report


def test_the_fallback_says_why_the_examples_cannot_rejoin():
    f = eval("lambda x: sum(2**i for i, value in enumerate(x) if value > 0)")
    with pytest.raises(FallbackError, match="has no source"):
        vmap(f, fallback="error")(torch.randn(300, 12))


def test_source_that_has_changed_since_the_import_is_not_used(tmp_path):
    path, text = tmp_path / "edited.py", "def f(x, n):\n    return x * 2 if n > 2 else x\n"
    exec(compile(text, str(path), "exec"), namespace := {})
    path.write_text(text.replace("x * 2", "x * 3"))
    assert_like_loop(namespace["f"], *examples())


def test_a_function_that_never_branches_is_never_read(monkeypatch):
    monkeypatch.setattr("batching.python.syntax.sources.find", fails)
    assert_like_loop(lambda x, n: x * n if x.ndim else x, *examples())
