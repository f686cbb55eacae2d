"""Forces the interpreter through the language tests of the installed Python.

python -m tests.python.language [MODULE ...]

Each test that passes natively has to pass again or step down, in three ways: with all examples
together, where code without a model may still run, in a branch, where none may, and in a kernel.
"""

import contextlib
import importlib
import io
import re
import sys
import unittest
import warnings
from collections import Counter

import torch

from batching import vmap
from batching.compiler import entry
from batching.core.levels import state
from batching.core.values import inputs

MODULES = """
    scope generators with exceptions augassign class unpack named_expressions patma dictcomps
    keywordonlyarg positional_only_arg decorators raise exception_variations yield_from iter
    enumerate super property richcmp compare binop contains bool index isinstance list tuple dict
    set deque defaultdict ordered_dict dictviews range slice sort call grammar dataclasses
    contextlib operator heapq bisect copy
"""
WAYS = "together", "apart", "compiled"
# They look at frames, bytecode, counts of references, memory or the text of Python's own messages,
# or they take long.
LEFT_OUT = re.compile(
    "tracing|traceback|lineno|frame|settingexception|suggestions|vectorcall|refcount|leak|cycle|"
    "gc_|_gc|tuple_reuse|undetected_mutation|memory|cleanup_|finaliz|free_after|track|sizeof|"
    "recursi|overflow|huge|long_|trashcan|thread|pickl|deep|nested_iter"
)


def cases(module):
    def flat(suite):
        return (
            [y for x in suite for y in flat(x)]
            if isinstance(suite, unittest.TestSuite)
            else [suite]
        )

    found = flat(
        unittest.defaultTestLoader.loadTestsFromModule(
            importlib.import_module(f"test.test_{module}")
        )
    )
    return [
        x
        for x in found
        if type(x).__module__ != "doctest" and not LEFT_OUT.search(x.id().lower().split(".", 2)[-1])
    ]


def _passes(case, call):
    """Run the case with `call(method)` in place of its method. Returns None or the failure."""
    fresh, result = type(case)(name := case.id().rpartition(".")[2]), unittest.TestResult()
    method = getattr(fresh, name)
    if hasattr(method, "__unittest_skip__") or hasattr(method, "__unittest_expecting_failure__"):
        return "skipped"
    setattr(fresh, name, lambda: call(method))
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        unittest.TestSuite([fresh]).run(result)
    return next((text for _, text in result.failures + result.errors + result.skipped), None)


def _interpret(method, way):
    def together(x):
        method()
        return x

    def apart(x):
        if x > 0:
            method()
        return x

    if way == "compiled":
        options = vmap(together, compile=True).__batching_plan__.options
        outcome, _ = entry.find(options, inputs.read(options, (torch.ones(2),), {}))
        if isinstance(outcome, BaseException):
            assert not (outcome.is_failure and outcome.cause.startswith("it raises")), outcome.cause
            raise SteppedDown(outcome.cause)
        return
    mapped = vmap(together if way == "together" else apart, fallback="error")
    plan = mapped.__batching_plan__
    plan.start_rejoining()
    plan.rejoined.hints.is_thorough = True
    interpret = plan.rejoined._interpret

    def only_interpreted(*args):
        if plan.rejoined.hints.pause:
            raise SteppedDown(plan.rejoined.hints.pause_reason)
        return interpret(*args)

    plan.rejoined._interpret = only_interpreted
    mapped(torch.tensor([1, -1, 1, -1]))


class SteppedDown(BaseException):
    pass


def verdict(case, way):
    """ "passed", "stepped down", "skipped" or "failed", and the details."""
    if _passes(case, lambda method: method()) is not None:
        return "skipped", ""
    reasons = []

    def call(method):
        try:
            state.events = events = []
            _interpret(method, way)
        except SteppedDown as reason:
            reasons.append(str(reason))
        except KeyboardInterrupt as error:
            raise AssertionError from error
        finally:
            state.events = None
            reasons.extend(x.cause for x in events if x.kind in ("loop", "split", "watched"))

    failure = _passes(case, call)
    if reasons:
        return "stepped down", reasons[0]
    return ("passed", "") if failure is None else ("failed", failure)


def main(*modules):
    tally = Counter()
    for module in modules or MODULES.split():
        for case in cases(module):
            for way in WAYS:
                outcome, details = verdict(case, way)
                tally[way, outcome] += 1
                print(case.id(), way, outcome, details, flush=True)
    print(sorted(tally.items()))
    return any(outcome == "failed" for _, outcome in tally)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
