"""The table of lowerings from PyTorch's operators to the IR. Others are decomposed into these."""

from batching.compiler.lowerings import (
    composites,
    indexing,
    matrices,
    movement,
    pointwise,
    reductions,
)
from batching.compiler.lowerings.kinds import Composite, Lowering

# By the name of the operator, for all its overloads. The parameters have the schema's names.
LOWERINGS: dict[str, Lowering | Composite] = {
    **pointwise.TABLE,
    **reductions.TABLE,
    **movement.TABLE,
    **indexing.TABLE,
    **matrices.TABLE,
    **composites.TABLE,
}
