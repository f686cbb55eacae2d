"""The open levels of this thread, and the signals that ask a level's scheduler for another run."""

import threading
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from torch import Tensor

from batching.core.errors import Place, user_place
from batching.core.internals import native
from batching.core.options import Options

if TYPE_CHECKING:
    from batching.core.draws import Draws
    from batching.core.updates import Update


T = TypeVar("T")


class Run:
    """What one run of a function has met so far."""

    # Whether a scheduler is there to start another run, and to apply updates.
    scheduled = False
    # In a run with a grad level, gives the wrapper that stands in for an outside tensor.
    stand_in: Callable[[Tensor], Tensor] | None = None
    questions = 0
    most_questions = float("inf")
    signal: "Signal | None" = None
    drawing = False
    updates: "tuple[Update, ...]" = ()
    # Storages written in inference mode, where tensors have no version counter.
    written: frozenset[int] = frozenset()
    # The arguments as the caller holds them, whose shapes the function must not change.
    inputs: Any = ()
    # The `Copies` that stand in for views, once there is one.
    copies: Any = None
    # Whether `per_example` has stepped out of the level for now.
    suspended = False
    watched = False
    sites: frozenset[Any] = frozenset()
    made: Mapping[int | None, Any] = MappingProxyType({})
    # The places where this mapped function has already warned.
    warned: set[Any] | None = None


class Level:
    """One open map: the examples that now run together."""

    # False in a loop of plain calls. Its number is then that of the transform around it, or 0.
    vectorised = True
    # Why these are not all the examples of the call, if they are not.
    partial: str | None = None
    # The rows that take the current branch, out of `full_size`.
    rows: Tensor | None = None
    full_size = 0
    draws: "Draws | None" = None

    def __init__(self, number: int, size: int, options: Options, parent: "Level | None") -> None:
        self.number = number
        self.size = size
        self.options = options
        self.parent = parent
        self.run = Run()


class _State(threading.local):
    top: Level | None = None
    # The innermost branch of `cond` or `while_loop`, or example of `per_example`.
    subset: Any = None
    # In a sharded call, gets the generator and the device of each draw, to reseed them.
    before_draw: Callable[..., None] | None = None
    # Collects what happens, while `explain` runs.
    events: list[Any] | None = None
    # While `eval_shape` runs, the examples are taken to agree on sizes that depend on their data.
    shapes_only = False
    # While `check` runs its reference, every map is a loop, but for inner ones with a name.
    only_loops = False
    # While `check` looks for a culprit, is told of the calls that no TorchFunctionMode sees.
    observer: Callable[..., None] | None = None


state = _State()


def within(level: Level, function: Callable[..., T], *args: Any) -> T:
    """Make a call with the level on top of this thread's stack. It opens nothing in PyTorch."""
    before = state.top
    try:
        state.top = level
        return function(*args)
    finally:
        state.top = before


def find(number: int) -> Level | None:
    """Our level with this number. None if that is a level of torch.vmap, or no vmap at all."""
    level = state.top
    while level is not None and not (level.number == number and level.vectorised):
        level = level.parent
    return level


def current() -> Level | None:
    """From a kernel, the level that handles the operator."""
    return find(native.depth())


class Signal(BaseException):
    """Ends a run so that its examples can run another way.

    It is no Exception, so that a user's `except Exception` lets it through.
    """

    def __init__(self, level: Level, cause: str, cure: str, place: Place | None = None) -> None:
        super().__init__(cause)
        self.level = level
        self.cause = cause
        self.cure = cure
        self.place = place or user_place()


class Split(Signal):
    """The examples disagree. Those with equal labels can go on together."""

    labels: Tensor
    # Whether the line may be `torch.tensor([...])` or `x[i]`, which a watched run does not split.
    avoidable = False


class Refusal(Signal):
    """The code cannot run vectorised as it is."""

    # What may cure it: "watch", "grad" (watch, with a grad level), or None for the loop.
    remedy: str | None = None
    # The storage of the shared tensor that an example was about to be written into.
    target: int | None = None


def send(signal: Signal) -> NoReturn:
    level = signal.level
    if not level.run.scheduled:
        # At this kind of RuntimeError, torch.compile breaks the graph.
        raise NotImplementedError(
            f"{level.options.name}: {signal.cause} at {signal.place}. That needs another run of "
            f"the function, which only batching.vmap can start, outside torch.compile and "
            f"torch.export. {signal.cure}"
        )
    # The note survives a bare `except:`, and C++ code that turns the signal into another error.
    level.run.signal = level.run.signal or signal
    raise signal


def refuse(
    cause: str,
    cure: str,
    *,
    level: Level | None = None,
    remedy: str | None = None,
    target: Tensor | None = None,
) -> NoReturn:
    """Give up the vectorised run of a level: by default, the one that handles this operator."""
    level = level or current()
    if level is None:
        raise RuntimeError(
            f"Under torch.vmap, {cause} at {user_place()}. Use batching.vmap for that map too."
        )
    refusal = Refusal(level, cause, cure)
    refusal.remedy = remedy
    refusal.target = None if target is None else native.storage_id(target)
    send(refusal)


def refuse_write(target: Tensor, level: Level | None = None) -> NoReturn:
    refuse(
        "an example is written into a shared tensor",
        "Make that tensor inside the function, or pass one for each example and map it.",
        level=level,
        remedy="watch",
        target=target,
    )
