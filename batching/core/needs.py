"""What a run can ask for, so that the next one has it from the start."""

import enum


class Need(enum.Enum):
    # A grad level inside the map, for a function that differentiates.
    GRAD_LEVEL = enum.auto()
    # Views of the arguments, for a function that changes their shape in place.
    OWN_VIEWS = enum.auto()
    # Zeros in place of an empty `.grad`, which in a loop only the first example would find empty.
    FILLED_GRADS = enum.auto()
    # Checkpoints inside a branch that keep their activations, like plain calls.
    ACTIVATIONS_IN_BRANCHES = enum.auto()
    # Functions from torch.compile that run as they were written, since it rejects mapped tensors.
    UNCOMPILED = enum.auto()
    # Items of `each` in groups with equal numbers, for a function that cannot be interpreted.
    EQUAL_NUMBERS = enum.auto()
    # A transaction, for a function that seemed to need none.
    TRANSACTION = enum.auto()
    # A note of the storages that the function reads.
    READS = enum.auto()
    # A graph for parameters that are left out, for code that asks whether its input has one.
    WHOLE_GRAPH = enum.auto()
