"""The machine code that all kernels share. It hands out the examples, and looks for Ctrl-C."""

import ctypes
import functools
from typing import Any

from batching.compiler.llvm.target import Code, Target, address_of
from batching.compiler.llvm.writer import Module, Writer

# A job is an array of int64 that all its threads share. A task is a run of consecutive examples.
(
    GROUP,  # the address of the kernel's function
    LANES,
    SCRATCH_BYTES,
    TAPE_COUNT,
    COUNT,
    FIRST_EXAMPLE,
    TASK_SIZE,
    ENDINGS,  # the address of a byte for each example, which is 0 if it has left
    NEXT_TASK,
    STOP,
    SEEN,  # a bit for each ending that an example has come to, and FAILED
    BUFFERS,  # from here on, the address of each and the bytes from one of its rows to the next
) = range(12)
# Each thread's own state. A tape has its address, its size, and the address of its allocation.
THREAD, FUEL, TAPES = range(3)

# What a group returns in place of its endings.
STOPPED, NO_MEMORY = -1, -2
FAILED = 1 << 62
# About so many operations run between two looks for a signal.
TANK = 20_000_000
_LONGEST_TAPE = 1 << 32


def _python(name: str) -> str:
    return address_of(getattr(ctypes.pythonapi, name))


def _field(w: Writer, number: int, type: str = "i64", of: str = "%job") -> str:
    return w.load(type, w.offset(of, number, "i64"))


def _aligned(w: Writer, pointer: str) -> str:
    negated = w.let(f"sub i64 0, {w.let(f'ptrtoint ptr {pointer} to i64')}")
    return w.offset(pointer, w.let(f"and i64 {negated}, 63"))


def _transpose(module: Module, bits: int) -> None:
    """Each side is an address, the bytes from row to row, and the number of rows."""
    w, element, four = Writer(module), f"i{bits}", f"<4 x i{bits}>"

    def place(side: str, row: str, column: str, down: int = 0) -> str:
        start = w.let(f"mul i64 {w.let(f'add i64 {row}, {down}')}, %{side}.step")
        return w.offset(w.offset(f"%{side}", start), column, element)

    def copy(row: str, column: str) -> None:
        w.store(element, w.load(element, place("from", row, column)), place("to", column, row))

    rows, columns = (w.let(f"and i64 %{side}.rows, -4") for side in ("from", "to"))
    with w.count(0, rows, 4) as row, w.count(0, columns, 4) as column:
        lines = [
            w.let(f"load {four}, ptr {place('from', row, column, n)}, align 1") for n in range(4)
        ]
        halves = [w.shuffle(four, lines[n], lines[n + 1], [*range(8)]) for n in (0, 2)]
        for n in range(4):
            line = w.shuffle(f"<8 x {element}>", halves[0], halves[1], [*range(n, 16, 4)])
            w.do(f"store {four} {line}, ptr {place('to', column, row, n)}, align 1")
    with w.count(columns, "%to.rows") as column, w.count(0, rows) as row:
        copy(row, column)
    with w.count(rows, "%from.rows") as row, w.count(0, "%to.rows") as column:
        copy(row, column)
    w.do("ret void")
    sides = (f"ptr %{x}, i64 %{x}.step, i64 %{x}.rows" for x in ("from", "to"))
    w.define(f"transpose{bits}", "void", ", ".join(sides))


def _grow(module: Module) -> None:
    """Make room for so many bytes on a tape. The result is whether that has failed."""
    w = Writer(module)
    w.return_if(w.let(f"icmp ugt i64 %needed, {_LONGEST_TAPE}"), "i1 true")
    old, used, block = (
        _field(w, 0, "ptr", "%tape"),
        _field(w, 1, of="%tape"),
        _field(w, 2, "ptr", "%tape"),
    )
    size = w.let(f"add i64 {w.let('shl i64 %needed, 1')}, {1 << 20}")
    fresh = w.call("ptr", _python("PyMem_RawMalloc"), f"i64 {w.let(f'add i64 {size}, 64')}")
    w.return_if(w.let(f"icmp eq ptr {fresh}, null"), "i1 true")
    start = _aligned(w, fresh)
    w.intrinsic(
        "memcpy",
        ["ptr", "ptr", "i64"],
        "void",
        f"ptr {start}",
        f"ptr {old}",
        f"i64 {used}",
        "i1 false",
    )
    w.call("void", _python("PyMem_RawFree"), f"ptr {block}")
    for n, (kind, value) in enumerate([("ptr", start), ("i64", size), ("ptr", fresh)]):
        w.store(kind, value, w.offset("%tape", n, "i64"))
    w.do("ret i1 false")
    w.define("grow", "i1", "ptr %tape, i64 %needed")


def _poll(module: Module) -> None:
    """Let Python's signal handlers run. The result is whether the job has to stop."""
    w = Writer(module)
    stop = w.offset("%job", STOP, "i64")
    w.return_if(w.let(f"icmp ne i64 {w.let(f'load volatile i64, ptr {stop}')}, 0"), "i1 true")
    w.call("void", _python("PyEval_RestoreThread"), f"ptr {_field(w, THREAD, 'ptr', '%state')}")
    has_raised = w.let(f"icmp ne i32 {w.call('i32', _python('PyErr_CheckSignals'))}, 0")
    w.call("ptr", _python("PyEval_SaveThread"))
    with w.when(has_raised):
        w.do(f"store volatile i64 1, ptr {stop}")
    w.do(f"ret i1 {has_raised}")
    w.define("poll", "i1", "ptr %job, ptr %state")


def _work(module: Module) -> None:
    """Run tasks until none is left. The result has the bits of SEEN."""
    w = Writer(module)
    count, size, lanes = _field(w, COUNT), _field(w, TASK_SIZE), _field(w, LANES)
    seen = w.variable("i64", "0")
    w.enter(again := w.label())
    task = w.let(f"atomicrmw add ptr {w.offset('%job', NEXT_TASK, 'i64')}, i64 1 monotonic")
    first = w.let(f"mul i64 {task}, {size}")
    w.return_if(w.let(f"icmp sge i64 {first}, {count}"), f"i64 {w.load('i64', seen)}")
    end = w.intrinsic(
        "smin", ["i64"], "i64", f"i64 {w.let(f'add i64 {first}, {size}')}", f"i64 {count}"
    )
    with w.count(first, end, lanes) as start:
        left = w.intrinsic(
            "smin", ["i64"], "i64", f"i64 {w.let(f'sub i64 {end}, {start}')}", f"i64 {lanes}"
        )
        given = (
            "ptr %job",
            "ptr %state",
            "ptr %scratch",
            f"i64 {task}",
            f"i64 {start}",
            f"i64 {left}",
        )
        found = w.call("i64", _field(w, GROUP, "ptr"), *given)
        w.return_if(w.let(f"icmp slt i64 {found}, 0"), f"i64 {FAILED}")
        w.store("i64", w.let(f"or i64 {w.load('i64', seen)}, {found}"), seen)
    w.do(f"br label %{again}")
    w.define("work", "i64", "ptr %job, ptr %state, ptr %scratch")


def _run(module: Module) -> None:
    """One thread's share of a job. It is called with the GIL, and gives it up while it works."""
    w = Writer(module)
    words = w.let(f"add i64 {w.let(f'mul i64 {_field(w, TAPE_COUNT)}, 3')}, {TAPES}")
    header = w.let(f"shl i64 {words}, 3")
    size = w.let(f"add i64 {w.let(f'add i64 {header}, 64')}, {_field(w, SCRATCH_BYTES)}")
    state = w.call("ptr", _python("PyMem_RawCalloc"), f"i64 {size}", "i64 1")
    seen = w.offset("%job", SEEN, "i64")
    with w.when(w.let(f"icmp eq ptr {state}, null")):
        w.let(f"atomicrmw or ptr {seen}, i64 {FAILED} monotonic")
        w.do(f"ret void\n{w.label()}:")
    thread = w.call("ptr", _python("PyEval_SaveThread"))
    w.store("ptr", thread, state)
    w.store("i64", TANK, w.offset(state, FUEL, "i64"))
    found = w.call(
        "i64", "@work", "ptr %job", f"ptr {state}", f"ptr {_aligned(w, w.offset(state, header))}"
    )
    w.let(f"atomicrmw or ptr {seen}, i64 {found} monotonic")
    with w.count(TAPES + 2, words, 3) as n:
        w.call("void", _python("PyMem_RawFree"), f"ptr {w.load('ptr', w.offset(state, n, 'i64'))}")
    w.call("void", _python("PyMem_RawFree"), f"ptr {state}")
    w.call("void", _python("PyEval_RestoreThread"), f"ptr {thread}")
    w.do("ret void")
    w.define("run", "void", "ptr %job")


@functools.cache
def _code(target: Target, name: str) -> Code:
    module = Module(target, 8)
    if name.startswith("transpose"):
        _transpose(module, int(name.removeprefix("transpose")))
    else:
        for define in _grow, _poll, _work, _run:
            define(module)
    return module.compile()


def helper(target: Target, name: str) -> str:
    return address_of(_code(target, name if name.startswith("transpose") else "run").address(name))


@functools.cache
def runner(target: Target) -> Any:
    """It takes the address of a job, and raises what a signal handler has raised."""
    return ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(_code(target, "run").address("run"))
