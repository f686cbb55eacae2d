"""Philox4x32-10, from "Parallel Random Numbers: As Easy as 1, 2, 3" (Salmon et al., 2011).

It uses only operators that ints, int64 tensors and values of the IR all have, so the kernel and a
second run of an example get their numbers from one definition.
"""

from typing import Any

_WORD = 0xFFFFFFFF
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def _words(number: Any) -> tuple[Any, Any]:
    return number & _WORD, (number >> 32) & _WORD


def philox(seed: Any, example: Any, count: Any) -> tuple[Any, Any]:
    """Twice 64 random bits. The key is the seed, and the counter is the count, then the example."""
    (a, b), (c, d), key = _words(count), _words(example), _words(seed)
    for _ in range(10):
        low_a, high_a = _words(a * _MULTIPLIERS[0])
        low_c, high_c = _words(c * _MULTIPLIERS[1])
        a, b, c, d = high_c ^ b ^ key[0], low_c, high_a ^ d ^ key[1], low_a
        key = (key[0] + _KEY_STEPS[0]) & _WORD, (key[1] + _KEY_STEPS[1]) & _WORD
    return a | (b << 32), c | (d << 32)
