"""Seeded random functions of one example, as source text.

"$X" stands for a random entry of a grammar's "X", and deep in an expression one of its first four.
"""

import random
import re

# Branches, views and writes in place.
TENSORS = {
    "C": "0.31 | -0.73 | 1.17 | -0.19 | 0.57",  # a constant
    "J": "0 | 1 | 2 | -1",  # a fixed index
    "I": "k | $J | k | n % 4 | (k + 1) % 4 | k - 4 | int(k) | x.argmax() | ($S > $C).long()",
    "T": "a | b | v | m[$J] | m[$I] | m[:, $I] | m.diagonal() | m.t()[$J] | d['t']"
    " | m.view(-1)[::4]",
    "V": "x | a | v | w | b | $T | ($V + $V) | ($V * $S) | ($V - $C) | $V.tanh() | $V.flip(0)"
    " | $V.cumsum(0) | $V.softmax(0) | (m @ $V) | m.sum(0) | torch.where($V > $C, $V, $V)"
    " | $V.roll(1) | $V.clamp(-0.9, 0.8) | ($V / (n + 1)) | bend($V, $S) | torch.full_like(x, $C)",
    "S": "s | x[$J] | a[k] | w[k] | $V[$I] | $V.sum() | $V.mean() | $V.amax() | ($S * $S)"
    " | $S.sin() | ($S + n) | m[$I, $I] | ($V @ $V) | items[-1] | items[k % len(items)]"
    " | d.get('p', s) | $V[: k + 1].sum() | $V[x > $C].sum() | max($S, x[$J] * $C + 0.01)"
    " | first($V) | (k * $S)",
    "B": "x[$J] > $C | k % 2 == 0 | s < $C | k > 1 | $S > $C | $S < $C | ($V > $C).any() | n > 1"
    " | not ($B) | ($B and $B) | ($B or $B) | 'p' in d | len(items) > 1 | k",
    "W": "a = $V * 1 | b = $V.clone() | s = $S | v = $T | a, b = b, a | s = $S if $B else $S"
    " | $T[$I] = $S.clone() | $T[$I] += $S.clone() | v += $V.tanh() | $T.mul_($C) | b -= x"
    " | $T[1:3] = $V[:2].clone() | $T.copy_($V.clone()) | $T[x > $C] = $C | $T[$I].zero_()"
    " | m[$I] = $V.clone() | m[$I, $I] = $C | $T.view(2, 2)[k % 2].add_(x[:2]) | $T[k:] = $C"
    " | $T.clamp_(min=$C) | bump($T, $I, $S.clone()) | n += 1 | n += int($B) | n = n + k"
    " | items.append($S) | items[0] = $S | items.reverse() | d['p'] = $S | d['t'] = $T"
    " | d.pop('p', None) | d['n'] += 1 | m = m.t() | m = m + torch.outer(x, $V)",
    "L": "range(3) | range(k) | x[:3] | list(items)",  # what a loop runs over
    "R": "return $V, $S, n + d['n'], a + b + v + m.sum(1) + sum(items), m, $S > $C",
}
# More writes through views, from sources that may share memory with their targets. A source that
# overlaps part of its target is left out: the loop reads there what it has just overwritten.
VIEWS = {
    **TENSORS,
    "W": "m[$I] = m[$I] | m[:, $I] = m[:, $I] | $T[$I] = $S | $T[$I] += $S | m[$I, $I] *= $S"
    " | v = $T | v = v[:] | d['t'] = $T | a, v = v, a | s = $T[$I] | s = $S | items.append($T[$I])"
    " | a[:] = b | b.copy_(m[$I]) | m[$I] += x | m[:, $I] -= w | $T[$I].add_($C) | v *= $C"
    " | $T[::2] = x[1::2] | $T.unsqueeze(0)[0, $I] = $S | m[$I][$I] = $S | m.t()[$I].neg_()"
    " | bump($T, $I, $S) | torch.add(x, $C, out=b) | torch.relu_($T) | m = m.t() | a = a + x"
    " | v = a if $B else $T | n += int(v is a) | $T.masked_fill_(x > $C, $C) | n += 1",
}
# Python's own numbers, containers, objects, closures, generators and exceptions.
PYTHON = {
    **TENSORS,
    "I": "k | $J | n % 4 | $N % 4 | int(k) | x.argmax().item() | -1 - n % 3",
    "T": "a | b | v | m[$J] | m[$I] | box.t",
    "N": "n | 3 | int(k) | box.count | ($N + $N) | ($N - 5) | ($N * $N) | ($N // -2) | ($N % 3)"
    " | -$N | abs($N) | (7 // $N) | int($F) | round($F) | math.floor($F) | len(items) | ($N << 2)"
    " | ($N & 5) | (2 ** (n % 70)) % 11 | max($N, $N) | ($B) + 0 | (3, 1, 4, 1)[$I] | depth($I % 4)"
    " | sum(1 for e in x if e > $C) | divmod($N, 3)[1] | ks.tolist()[$J] | tick() | next(counter)",
    "F": "h | 0.7 | x[$J].item() | float(s) | ($F + $F) | ($F * $N) | ($F / $N) | ($F % 0.3)"
    " | ($F // 0.25) | ($F ** 2) | math.sin($F) | math.sqrt($F) | math.log($F) | math.tanh($S)"
    " | min($F, $F) | abs($F) | ($N / 3) | ($F if $B else $F) | round($F, 1) | math.atan2($F, $N)",
    "V": "x | a | v | w | $T | ($V + $V) | ($V * $F) | ($F - $V) | ($N * $V) | $V.tanh()"
    " | bend($V, $S) | $V.clamp(max=$F) | ($V.float() * $F).double()"
    " | torch.where($V > $F, $V, $F) | $V.roll($N % 4)"
    " | torch.stack([e * $C if e > $C else -e for e in $V]) | net($V) | twice(bend, $V)"
    " | torch.tensor([$F, $N, 1, h], dtype=x.dtype) | torch.full_like(x, $F) | box.scaled($F)",
    "S": "s | x[$J] | a[k] | w[$I] | $V[$I] | $V.sum() | ($S * $F) | $S.sin() | items[-1]"
    " | first($V) | max($V) | min(items) | sum(evens($V), s) | sorted(items)[0]"
    " | (lambda e, g=s: e * g)($S) | max(x, key=abs) | {j: e for j, e in enumerate($V)}[n % 4]"
    " | box.total | guarded($S)",
    "B": "x[$J] > $C | k % 2 == 0 | h < $C | n > 1 | $S > $C | $F < $F | $N == $N | not ($B)"
    " | ($B and $B) | ($B or $B) | $C < $F < 1 | any(e > 1 for e in $V) | all($V > -1)"
    " | $N in (0, 2) | isinstance(n, int) | type(h) is float | (n := n + 1) > 2"
    " | box.label == 'up' | 'p' in d | $N",
    "W": "a = $V * 1 | s = $S | n = $N % 50 | n += 1 | h = $F | h *= 0.5 | h = $N % 9 | v = $T"
    " | $T[$I] = $F | $T[$I] += $S.clone() | b -= x * $F | items.append($S)"
    " | items = items[-2:] + [$S] | items.sort() | d['p'] = $S | d['n'] += $N % 5 | box.add($S)"
    " | box.count += 1 | box.t = $T | box.label = 'up' if $B else 'down' | box = Box($T)"
    " | other = box | other.add($S) | tick() | s, *items = $S, $S, *items[:2]"
    " | assert $B or $B or $B, 'no' | h, n = h + 1, n + int($B)"
    " | items.extend(e for e in $V[:2] if e > $C) | seen.add($N % 3) | n += len(seen)",
    "L": "range(3) | range(k) | range(1, $N % 4) | x[:3] | list(items) | evens(x)"
    " | reversed(range(n % 3)) | (p * q for p, q in zip(items[:], x)) | map(abs, x[:2])"
    " | itertools.islice(itertools.count(), 2)",
    "X": "ArithmeticError | (ValueError, ZeroDivisionError) | Exception | AssertionError",
    "M": "torch.no_grad() | contextlib.suppress(ValueError, ZeroDivisionError) | box | scope(box)",
    "R": ""
    "return $V, $S, n + d['n'] + box.count, a + b + v + m.sum(1) + sum(items) + other.total, h, $B",
}
GRAMMARS = {"tensors": TENSORS, "views": VIEWS, "python": PYTHON}

_START = """import contextlib, itertools, math
import torch
from tests.generated.helpers import *

def f(x, k, w):
    a, b, m = x.clone(), torch.zeros(4, dtype=x.dtype), {matrix}
    v, s, n = {alias}, x.mean(), 0
    items, d = [x[0]], dict(t=b, n=0)
"""
_MORE_STATE = """    h, ticks, seen, ks = 0.5, 0, set(), (x * 2).long()
    box = other = Box(a)
    counter = iter(range(1000))
    def tick():
        nonlocal ticks
        ticks += 1
        return ticks
"""


def _expand(rng, grammar, text, depth=0):
    def pick(match):
        options = grammar[match[1]].split(" | ")
        return _expand(rng, grammar, rng.choice(options[:4] if depth > 1 else options), depth + 1)

    return re.sub(r"\$([A-Z])", pick, text)


def _block(rng, grammar, depth, in_loop):
    def inner(in_loop=in_loop):
        return _block(rng, grammar, depth + 1, in_loop)

    lines = []
    for _ in range(rng.randint(1, 3) if depth else rng.randint(3, 7)):
        kind, i = rng.random() if depth < 2 else rng.uniform(0.3, 0.85), f"i{depth}"
        if kind < 0.16:
            lines += ["if $B:", *inner()]
            for head in rng.choice([[], ["else:"], ["elif $B:", "else:"]]):
                lines += [head, *inner()]
        elif kind < 0.24:
            lines += [f"for {i} in $L:", f"    s = s + {i}", *inner(True)]
            lines += ["else:", *inner()] if "X" in grammar and rng.random() < 0.2 else []
        elif kind < 0.3:
            lines += [f"{i} = 0", f"while {i} < 3 and $B:", f"    {i} += 1", *inner(True)]
        elif kind < (0.5 if in_loop else 0.35):
            lines += ["if $B:", "    " + rng.choice(["$R", *["break", "continue"] * 2 * in_loop])]
        elif kind > 0.95 and "M" in grammar:
            lines += ["with $M:", *inner()]
        elif kind > 0.85 and "X" in grammar:
            lines += ["try:", *inner(), "    if $B:", "        raise ValueError('odd')"]
            lines += ["except ValueError:", *inner()]
            for head in rng.choice([[], ["except $X:"], ["else:"], ["finally:"]]):
                lines += [head, *inner()]
        else:
            lines.append("$W")
    return ["    " + line for line in lines]


def program(family, seed):
    """A module whose `f` takes a vector, an int below 4, and a vector that all examples share."""
    rng, grammar = random.Random(seed), GRAMMARS[family]
    matrix = rng.choice(["torch.eye(4, dtype=x.dtype)", "torch.outer(x, w)", "w.repeat(4, 1)"])
    start = _START.format(matrix=matrix, alias=rng.choice(["a", "b[:]", "m[1]", "m[k]"]))
    body = "\n".join([*_block(rng, grammar, 0, False), "    $R\n"])
    return start + _MORE_STATE * (family == "python") + _expand(rng, grammar, body)
