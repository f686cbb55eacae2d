"""The open levels of this thread, and the signals that ask a level's scheduler for another run."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

from torch import Tensor

from batching.core.draws import Draws
from batching.core.errors import CannotRunAgain, Place, user_place
from batching.core.internals import modes, native, threads
from batching.core.internals.modes import Mode, pop_mode, push_mode
from batching.core.internals.native import close_to, open_vmap
from batching.core.internals.threads import share, withdraw
from batching.core.options import Options
from batching.core.settings import Settings
from batching.core.values.members import Members

T = TypeVar("T")


_SHARED_STATE = "batching.state"


class Run:
    """What one run of a function has met so far."""

    # Whether a scheduler is there to start another run, and to apply updates.
    scheduled = False
    # Whether a watcher sees each PyTorch call. Only a compiled graph has none.
    watched = False
    # Those of PyTorch when the run began, if the function could change them.
    settings: Settings | None = None
    # What has ended the run, or will.
    signal: "Signal | None" = None
    # Errors that only some examples have raised, each with the number of examples that meet it,
    # and with what has to follow if it is caught.
    partial_errors: "tuple[tuple[Exception, int, Signal], ...]" = ()
    # How many examples end the run with its error, if they have parted.
    failing: int | None = None
    # How often Python has asked a mapped tensor for a value, and how often it may.
    questions = 0
    most_questions = float("inf")
    # How many of those were the conditions of `cond` and `while_loop`.
    explicit = 0
    # The arguments, where they are the caller's own tensors and not a group's copies.
    inputs: Sequence[object] = ()
    # What stands for the items of `each`, if the call has any.
    members: Members | None = None
    # While the examples may part, what keeps the `.grad` attributes of each group.
    row_grads: Any = None
    # Under a grad level, makes a call under the watcher, which autograd's engine leaves out.
    watch: Callable[..., Any] | None = None
    # What earlier runs have shown the function to need: see `Retry`.
    needs: frozenset[Hashable] = frozenset()
    # By storage, the shared tensors that the function has made, and how to know each in a new run.
    made: Mapping[int, Hashable] = MappingProxyType({})
    # How many of each kind it has made.
    made_counts: dict[Hashable, int] | None = None
    # The storages of the mapped tensors that it has written. Version counters miss a write through
    # `.data`, and one in inference mode.
    written: set[int] = cast(Any, frozenset())
    # The `Copies` that stand in for views, once there is one.
    copies: Any = None
    # Moving averages to advance once all the examples have run.
    updates: "tuple[Update, ...]" = ()
    # Other effects that wait until the run is known to count.
    when_done: tuple[Callable[[], None], ...] = ()
    # Whether the mapped arguments are used again after the run, as by a checkpoint's backward pass.
    keeps_examples = False
    # The count of batches that was advanced last, and whether Python has read it since.
    counter: tuple[Tensor, bool] | None = None
    # Gives the tensor that takes the place of one from outside, under a grad level or a tap.
    stand_in: Callable[[Tensor], Tensor] | None = None
    # Under a gradient function, calls a checkpointed part of the loss as the loss was called.
    reenter: Callable[..., Any] | None = None
    # Whether parameters that a gradient function leaves out are detached.
    omits_graph = False
    # How many PyTorch calls the watcher has seen, and the `Work` of an interpreted run.
    calls = 0
    work: Any = None
    # The `Transaction` that it is part of, and the number of its first node in autograd's graph.
    transaction: Any = None
    first_node = 0
    # If the function may read statistics that move after the run, the storages that it has read.
    reads: set[int] | None = None
    # The storages for which `cond` or `while_loop` has returned a copy, and those of the copies.
    copied: frozenset[int] = frozenset()
    # Whether the next run would be interpreted, if this one were to end at a question.
    may_rejoin = False
    # Whether it has no transaction since the function can change nothing but tensors.
    is_quiet = False
    # Whether a generator of Python's or NumPy's has been seeded by the operating system.
    has_entropy = False
    # Whether `per_example` has stepped out of the level for now.
    suspended = False
    # In a loop, whether a random draw is on its way through.
    drawing = False
    # The fallbacks of which the mapped function has warned, in this call or before.
    warned: set[tuple[Place, str]] | None = None

    def note_written(self, tensors: Iterable[Tensor]) -> None:
        self.written = self.written or set()
        self.written.update(map(native.storage_id, tensors))


class Level:
    """One open map: the examples that now run together."""

    # False in a loop of plain calls. Its number is then that of the transform around it, or 0.
    vectorised = True
    # Why these are not all the examples of the call, if they are not.
    partial: str | None = None
    # In a branch, the way to its `rows`.
    find_rows: Callable[[], Tensor | None] | None = None
    full_size = 0
    draws: Draws | None = None

    def __init__(self, number: int, size: int, options: Options, parent: "Level | None") -> None:
        self.number = number
        self.size = size
        self.options = options
        self.parent = parent
        self.run = Run()

    @functools.cached_property
    def rows(self) -> Tensor | None:
        """Those that take the current branch, out of `full_size`. Most branches never ask."""
        return None if self.find_rows is None else self.find_rows()


class Sharing(NamedTuple):
    """Whether the examples of a map share the target of an `Update`."""

    level: Level | None  # None for a level of torch.vmap
    shares: bool


class Update(NamedTuple):
    """Each example of the last of `maps` does `target = keep * target + add`, with its own row.

    The tensors are plain. `target` and `add` have a leading dim for each of the maps.
    """

    target: Tensor
    keep: Tensor
    add: Tensor
    rows: Tensor
    maps: tuple[Sharing, ...]
    # Whether the move shows in the version counter, so that the scheduler does not repeat it.
    counted: bool


def _served() -> dict[str, Any] | None:
    """The state of the thread that opened the outermost level, which may be this one."""
    return threads.shared(_SHARED_STATE) if threads.is_shared(_SHARED_STATE) else None


class _Inherited:
    """An entry of the state that a backward thread of autograd takes from the thread it serves."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, state: object, owner: type) -> Any:
        return (_served() or {}).get(self.name)


class _State(threading.local):
    # The innermost open level. Only this module sets it.
    top: Level | None = cast(Any, _Inherited())
    # Collects what happens, while `explain` runs.
    events: list[Any] | None = None
    # The innermost branch of `cond` or `while_loop`, or example of `per_example`.
    subset: Any = None
    # In a sharded call, gets the generator and the device of each draw, to reseed them.
    before_draw: Callable[..., None] | None = None
    # While `eval_shape` runs, the examples are taken to agree on sizes that depend on their data.
    shapes_only = False
    # While `check` runs its reference, every map is a loop, but for inner ones with a name.
    only_loops = False
    # While `check` looks for a culprit, is told of the calls that no TorchFunctionMode sees.
    observer: Callable[..., None] | None = None


state = _State()
# Called before a thread opens its outermost level, also in a backward pass or a graph.
before_first: list[Callable[[], None]] = []


def push(level: Level) -> None:
    """Put a level on top of this thread's stack. Prefer `within`, which survives Ctrl-C."""
    own = state.__dict__
    if level.parent is None:
        for prepare in before_first:
            prepare()
        share(_SHARED_STATE, own)
    own["top"] = level


def pop(level: Level) -> None:
    """Take a level and all above it off the stack. Doing so twice is harmless."""
    own = state.__dict__
    if level.parent is None:
        own.pop("top", None)
        withdraw(_SHARED_STATE)
    elif _served() is own:
        own["top"] = level.parent
    else:  # a backward thread goes back to inheriting
        own.pop("top", None)


def within(level: Level, function: Callable[..., T], *args: object) -> T:
    """Make a call with a new level on top of this thread's stack. It opens nothing in PyTorch."""
    try:
        try:
            push(level)
            return function(*args)
        finally:
            pop(level)
    except KeyboardInterrupt:  # it may have landed in `pop`
        pop(level)
        raise


def opened(level: Level, function: Callable[..., T], *args: object) -> T:
    """Open a new level, in PyTorch too, make a call, and close the level whatever happens."""
    # Ctrl-C can land after any call, also one that closes. So closing comes twice.
    try:
        try:
            push(level)
            open_vmap(level.size, level.options.randomness)
            return function(*args)
        finally:
            pop(level)
            close_to(level.number - 1)
    except BaseException as error:
        _close_again(level, error)
        raise


def opened_first(
    level: Level, mode: Mode | None, function: Callable[..., T], args: Sequence[Any]
) -> T:
    """`opened` under a mode, where no other level or mode is open, and without calls of Python's.

    Each of those would add a fiftieth to the time of a tiny map.
    """
    own = state.__dict__
    try:
        try:
            own["top"] = level
            share(_SHARED_STATE, own)
            open_vmap(level.size, "error")
            if mode is None:
                result = function(*args)
            else:
                push_mode(mode)
                result = function(*args)
                pop_mode()
            if level.run.copies is not None:
                level.run.copies.finish(args, result)
            del own["top"]
            withdraw(_SHARED_STATE)
            close_to(0)
            return result
        except BaseException as error:
            modes.remove(mode)
            _close_again(level, error)
            raise
    except KeyboardInterrupt as interrupt:
        modes.recover(interrupt, mode, enable=True)
        _close_again(level, interrupt)
        raise


def _close_again(level: Level, error: BaseException) -> None:
    pop(level)
    # Closing fails if Ctrl-C caught a rule that had stepped out of several levels.
    if native.depth() < level.number - 1 and isinstance(error.__context__, KeyboardInterrupt):
        raise error.__context__ from None
    close_to(min(level.number - 1, native.depth()))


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
    """Ends a run so that its examples can run another way. The run returns it as its outcome.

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


class Retry(Signal):
    """The same examples can run together, if the next run has what this one lacked."""

    # A `Need`, or an entry of `Run.made`. None where a second look is all that it takes.
    need: Hashable = None
    # How `explain` lists it.
    step = "watched"


class Refusal(Signal):
    """The examples have to run one at a time."""

    # Whether that is only because it is faster, which it may not be for a larger batch.
    is_for_speed = False


class Failure(Refusal):
    """A kernel has raised for all the examples. Plain calls tell which one is at fault."""


class OutsideWrite(Refusal):
    """An example was about to be written into a tensor that outlives the run."""


def send(signal: Signal) -> NoReturn:
    level = signal.level
    if not level.run.scheduled:
        raise CannotRunAgain(
            f"{level.options.name}: {signal.cause} at {signal.place}. That needs another run of "
            f"the function, which only batching.vmap can start, outside torch.compile and "
            f"torch.export. {signal.cure}"
        )
    # The note survives a bare `except:`, and C++ code that turns the signal into another error.
    level.run.signal = level.run.signal or signal
    raise signal


def refuse(cause: str, cure: str, *, level: Level | None = None) -> NoReturn:
    """Give up the vectorised run of a level: by default, the one that handles this operator."""
    send(Refusal(level or _ours(cause), cause, cure))


def retry(cause: str, cure: str, need: Hashable, *, level: Level | None = None) -> NoReturn:
    signal = Retry(level or _ours(cause), cause, cure)
    signal.need = need
    send(signal)


def refuse_write(target: Tensor, level: Level | None = None) -> NoReturn:
    """End a run before it writes an example into a shared tensor.

    If the function made that tensor, the next run makes one for each example.
    """
    cause = "an example is written into a shared tensor"
    level = level or _ours(cause)
    if (site := level.run.made.get(native.storage_id(target))) is not None:
        cure = "Make that tensor from a mapped one, as x.new_zeros does, to save a run."
        retry(cause, cure, site, level=level)
    cure = "Make that tensor inside the function, or pass one for each example and map it."
    send(OutsideWrite(level, cause, cure))


def _ours(cause: str) -> Level:
    if (level := current()) is None:
        raise CannotRunAgain(
            f"Under torch.vmap, {cause} at {user_place()}. Use batching.vmap for that map too."
        )
    return level
