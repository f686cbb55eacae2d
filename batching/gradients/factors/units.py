"""Units: examples that are added up, so that they have one norm and one weight."""

from collections.abc import Hashable, Sequence
from typing import TypeVar

import torch

from batching.gradients.factors.runs import RunGradients
from batching.gradients.factors.sums import ParameterGradient

Id = TypeVar("Id", bound=Hashable)


def by_unit(
    pieces: Sequence[tuple[RunGradients, Sequence[Id]]],
) -> list[tuple[RunGradients, list[Id]]]:
    """Gradients with one row for each id: the sum of the rows that have it, in any piece."""
    members: dict[Id, dict[int, list[int]]] = {}
    for piece, (_, ids) in enumerate(pieces):
        for row, unit in enumerate(ids):
            members.setdefault(unit, {}).setdefault(piece, []).append(row)
    # Units with equally many rows in each piece have factors of equal shapes.
    alike: dict[tuple[tuple[int, int], ...], list[Id]] = {}
    for unit, rows in members.items():
        alike.setdefault(tuple((piece, len(own)) for piece, own in rows.items()), []).append(unit)
    held, joined = [run.gradients() for run, _ in pieces], []
    for counts, units in alike.items():
        sources = [
            (held[piece], torch.tensor([members[unit][piece] for unit in units], device="cpu"))
            for piece, _ in counts
        ]
        run = RunGradients(len(units), pieces[0][0].device)
        for number in dict.fromkeys(number for gradients, _ in sources for number in gradients):
            sums = [found[number].summed(index) for found, index in sources if number in found]
            run.add(number, ParameterGradient(sums[0], [part for x in sums for part in x.parts]))
        joined.append((run, units))
    return joined
