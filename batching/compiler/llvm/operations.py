"""Each pure operation in LLVM's text. None of them can trap, whatever its operands."""

from collections.abc import Callable, Sequence

from batching.compiler.ir import elementary
from batching.compiler.ir.philox import philox
from batching.compiler.ir.values import BOOL, DOUBLE, EXACT, INT, Type, Value, expression
from batching.compiler.llvm.target import address_of
from batching.compiler.llvm.writer import NAMES, RARELY, Module, Writer, literal

_ON_INTS = {
    **{name: name for name in ("add", "sub", "mul", "and", "or", "xor")},
    **{"lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq", "ne": "icmp ne"},
}
_ON_FLOATS = {
    **{name: f"f{name}" for name in ("add", "sub", "mul", "div")},
    **{"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"},
}
_SHIFTS = {"shl": "shl", "shr": "ashr", "lshr": "lshr"}
_INTRINSICS = {
    **{name: name for name in ("sqrt", "floor", "ceil", "trunc", "copysign")},
    **{"abs": "fabs", "round": "rint", "fma": "fmuladd", "min": "smin", "max": "smax"},
}
# The end of Sleef's name, which is the bound on its error, unless that is one unit.
_SLEEF = {"erfc": "_u15", "hypot": "_u05", "nextafter": ""}


def is_call(value: Value) -> bool:
    op = value.op
    return op == "random" or op in elementary.FUNCTIONS


def emit(w: Writer, value: Value, args: Sequence[str], is_vector: bool) -> str:
    """Any operation but a call or a read."""
    op, source = value.op, value.args[-1].type
    kind, result = w.type(source, is_vector), w.type(value.type, is_vector)

    def number(n: int) -> str:
        return f"splat ({NAMES[source]} {n})" if is_vector else str(n)

    if (name := (_ON_FLOATS if source.is_float else _ON_INTS).get(op)) is not None:
        return w.let(f"{name} {kind} {args[0]}, {args[1]}")
    if op == "select":
        return w.let(
            f"select {w.type(BOOL, is_vector)} {args[0]}, {kind} {args[1]}, {kind} {args[2]}"
        )
    if op == "neg":
        return w.let(
            f"fneg {kind} {args[0]}" if source.is_float else f"sub {kind} {number(0)}, {args[0]}"
        )
    if op == "not":
        return w.let(f"xor {kind} {args[0]}, {number(-1)}")
    if op == "abs" and source is INT:
        return w.intrinsic("abs", [kind], kind, f"{kind} {args[0]}", "i1 false")
    if op in _INTRINSICS:
        return w.intrinsic(_INTRINSICS[op], [kind], kind, *(f"{kind} {x}" for x in args))
    if op in _SHIFTS:
        return w.let(
            f"{_SHIFTS[op]} {kind} {args[0]}, {w.let(f'and {kind} {args[1]}, {number(63)}')}"
        )
    if op == "bitcast":
        return w.let(f"bitcast {kind} {args[0]} to {result}")
    if op == "cast":
        return _cast(w, args[0], source, value.type, is_vector)
    raise AssertionError(f"{op} has no text")


def _cast(w: Writer, name: str, source: Type, type: Type, is_vector: bool) -> str:
    kind, result = w.type(source, is_vector), w.type(type, is_vector)
    if type is BOOL:
        return w.let(
            f"{'fcmp une' if source.is_float else 'icmp ne'} {kind} {name}, zeroinitializer"
        )
    if source is BOOL:
        one = literal(1, type)
        one = f"splat ({NAMES[type]} {one})" if is_vector else one
        return w.let(f"select {kind} {name}, {result} {one}, {result} zeroinitializer")
    if type is INT:
        return w.let(f"freeze {result} {w.let(f'fptosi {kind} {name} to {result}')}")
    how = "sitofp" if source is INT else "fpext" if type is DOUBLE else "fptrunc"
    return w.let(f"{how} {kind} {name} to {result}")


def divide(w: Writer, value: Value, args: Sequence[str], is_vector: bool) -> str:
    """Python's `//` and `%` on ints. A divisor of 0 counts as 1."""
    kind, flags = w.type(INT, is_vector), w.type(BOOL, is_vector)
    zero, one, two = (f"splat (i64 {n})" if is_vector else str(n) for n in range(3))
    a, b = args

    def choose(condition: str, yes: str, no: str) -> str:
        return w.let(f"select {flags} {condition}, {kind} {yes}, {kind} {no}")

    if value.args[1].bounds[0] <= 0:
        # The processor traps at 0, and at -1 for the least int.
        is_negative = w.let(f"icmp slt {kind} {b}, {zero}")
        may_trap = w.let(f"icmp ult {kind} {w.let(f'add {kind} {b}, {one}')}, {two}")
        a = choose(
            w.let(f"and {flags} {may_trap}, {is_negative}"), w.let(f"sub {kind} {zero}, {a}"), a
        )
        b = choose(may_trap, one, b)
    quotient = w.let(f"sdiv {kind} {a}, {b}")
    rest = w.let(f"sub {kind} {a}, {w.let(f'mul {kind} {quotient}, {b}')}")
    differ = w.let(f"icmp slt {kind} {w.let(f'xor {kind} {rest}, {b}')}, {zero}")
    is_above = w.let(f"and {flags} {differ}, {w.let(f'icmp ne {kind} {rest}, {zero}')}")
    if value.op == "mod":
        return choose(is_above, w.let(f"add {kind} {rest}, {b}"), rest)
    return choose(is_above, w.let(f"sub {kind} {quotient}, {one}"), quotient)


def overflows(w: Writer, value: Value, args: Sequence[str], is_vector: bool) -> str:
    kind = w.type(INT, is_vector)
    pair = f"{{{kind}, {w.type(BOOL, is_vector)}}}"
    both = w.intrinsic(
        f"s{value.op[:3]}.with.overflow", [kind], pair, *(f"{kind} {x}" for x in args)
    )
    return w.let(f"extractvalue {pair} {both}, 1")


def compute(w: Writer, value: Value, args: Sequence[str], is_vector: bool) -> str:
    way = (
        divide
        if value.op in ("floordiv", "mod")
        else overflows
        if "overflows" in value.op
        else emit
    )
    return way(w, value, args, is_vector)


def call(w: Writer, value: Value, args: Sequence[str], mask: str) -> str:
    """A function of vectors. Only the lanes in the mask need a result."""
    kind = w.type(value.type, True)
    form = elementary.faster_form(value) if w.module.target.has_fma else None
    name, own = form or (value.op, None)
    if (name := f"{name}.{NAMES[value.type]}.{value.detail}") not in w.module.functions:
        _define(w.module, name, value, own)
    return w.call(kind, f"@{name}", *(f"{kind} {x}" for x in args), f"{w.mask} {mask}")


def random_words(w: Writer, seed: str, example: str, count: str) -> list[str]:
    kind = w.type(INT, True)
    pair = f"{{{kind}, {kind}}}"
    if "philox" not in w.module.functions:
        inner = Writer(w.module)
        params = [Value("param", INT) for _ in range(3)]
        words = _inline(inner, philox(*params), params, {params[0]})
        first = inner.let(f"insertvalue {pair} poison, {kind} {words[0]}, 0")
        inner.do(f"ret {pair} {inner.let(f'insertvalue {pair} {first}, {kind} {words[1]}, 1')}")
        inner.define("philox", f"internal fastcc {pair}", f"i64 %x0, {kind} %x1, {kind} %x2")
    both = w.call(
        f"fastcc {pair}", "@philox", f"i64 {seed}", f"{kind} {example}", f"{kind} {count}"
    )
    return [w.let(f"extractvalue {pair} {both}, {n}") for n in range(2)]


def _inline(
    w: Writer, roots: Sequence[Value], params: list[Value], scalars: set[Value]
) -> list[str]:
    names = {param: f"%x{n}" for n, param in enumerate(params)}
    for value in expression(roots):
        if scalars.issuperset(value.args):
            scalars.add(value)
        if value.is_constant:
            names[value] = literal(value.detail, value.type)
            continue
        is_vector = value not in scalars
        args = [
            w.splat(NAMES[x.type], names[x]) if is_vector and x in scalars else names[x]
            for x in value.args
        ]
        names[value] = compute(w, value, args, is_vector)
    return [names[x] for x in roots]


def _define(
    module: Module, name: str, value: Value, own: Callable[..., elementary.Form] | None
) -> None:
    w, op, type = Writer(module), value.op, value.type
    kind, args = w.type(type, True), [f"%x{n}" for n in range(len(value.args))]
    if own is not None:
        params = [Value("param", type) for _ in args]
        result, is_covered = _inline(w, own(*params), params, set())
        others = w.without("%mask", w.bits(is_covered))
        with w.when(w.any(others), RARELY):
            w.do(f"ret {kind} {_by_lane(w, op, type, args, others, result)}\n{w.label()}:")
    else:
        # Sleef's fmod gives up on large quotients.
        found = None if value.detail == EXACT or op == "fmod" else _with_sleef(w, op, type, args)
        result = found or _by_lane(w, op, type, args, "%mask", "zeroinitializer")
    w.do(f"ret {kind} {result}")
    w.define(
        name, f"internal {kind}", ", ".join([*(f"{kind} {x}" for x in args), f"{w.mask} %mask"])
    )


def _with_sleef(w: Writer, op: str, type: Type, args: list[str]) -> str | None:
    width = w.module.target.bits // type.bits
    name = f"Sleef_{op}{'d' if type is DOUBLE else 'f'}{width}{_SLEEF.get(op, '_u10')}"
    if (function := getattr(w.module.target.library, name, None)) is None:
        return None
    kind, part = w.type(type, True), f"<{width} x {NAMES[type]}>"
    # What an idle lane holds could send Sleef down a slow path.
    flags, half = w.flags("%mask"), w.splat(NAMES[type], literal(0.5, type))
    args = [w.blend(flags, kind, x, half) for x in args]
    result = "poison"
    for start in range(0, w.lanes, width):
        picks = [(start + n) % w.lanes for n in range(width)]
        given = [f"{part} {w.shuffle(kind, x, 'poison', picks)}" for x in args]
        found = w.call(part, address_of(function), *given)
        found = w.shuffle(part, found, "poison", [n % width for n in range(w.lanes)])
        result = w.shuffle(
            kind, result, found, [n + w.lanes * (n >= start) for n in range(w.lanes)]
        )
    return result


def _by_lane(w: Writer, op: str, type: Type, args: list[str], mask: str, others: str) -> str:
    """The C library's function in the lanes of the mask."""
    element, kind = NAMES[type], w.type(type, True)
    name = op if type is DOUBLE else f"{op}f"
    w.module.imports.add(name)
    w.module.functions[name] = (
        f"declare {element} @{name}({', '.join([element] * len(args))}) nobuiltin"
    )
    result, *held = places = [w.variable(kind) for _ in range(len(args) + 1)]
    for place, value in zip(places, (others, *args)):
        w.store(kind, value, place)
    with w.each_lane(mask) as lane:
        given = [f"{element} {w.load(element, w.offset(x, lane, element))}" for x in held]
        w.store(element, w.call(element, f"@{name}", *given), w.offset(result, lane, element))
    return w.load(kind, result)
