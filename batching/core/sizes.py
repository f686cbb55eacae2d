"""Amounts of memory, to and from text."""

import math
import re

_AMOUNT = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_bytes(amount: object) -> int | None:
    """The bytes in a number or in text such as "2 GiB". None unless that is a positive amount."""
    if isinstance(amount, str) and (match := _AMOUNT.fullmatch(amount)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        amount = float(number) * (1024 if binary else 1000) ** power
    if isinstance(amount, bool) or not isinstance(amount, (int, float)):
        return None
    return int(amount) if 1 <= amount < math.inf else None


def format_bytes(amount: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if amount < 999.5:
            return f"{amount:.3g} {unit}"
        amount /= 1000
    return f"{amount:,.1f} TB"
