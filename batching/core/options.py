"""The options of one mapped function, checked once when it is made."""

from collections.abc import Callable, Mapping
from typing import Any

from batching.core.errors import describe, name_of
from batching.core.sizes import parse_bytes
from batching.core.values import trees

_CHOICES: dict[str, tuple[str | None, ...]] = {
    "randomness": ("error", "same", "different"),
    "fallback": ("warn", "error", "allow"),
    "ragged": ("error", "pad", "list"),
    "reduce": (None, "sum", "mean", "max", "min"),
}


class Options:
    """See `vmap` for what each one means. `owner` is the transform that errors name."""

    # A method's `self` is shared, unless it is a container of tensors.
    is_method = False

    def __init__(
        self,
        func: Callable[..., Any],
        in_dims: Any = 0,
        out_dims: Any = 0,
        randomness: str = "error",
        chunk_size: int | str | None = None,
        kwarg_dims: Any = None,
        batch_size: int | None = None,
        fallback: str = "warn",
        ragged: str = "error",
        reduce: str | None = None,
        max_memory: int | str | None = None,
        progress: bool = False,
        axis_name: str | None = None,
        owner: str = "vmap",
        compile: bool | str = "auto",
    ) -> None:
        self.func = func
        self.in_dims = in_dims
        self.out_dims = out_dims
        self.randomness = randomness
        self.chunk_size = chunk_size
        self.kwarg_dims = kwarg_dims
        self.batch_size = batch_size
        self.fallback = fallback
        self.ragged = ragged
        self.reduce = reduce
        self.max_memory = max_memory
        self.progress = progress
        self.axis_name = axis_name
        self.owner = owner
        self.compile = compile

    @property
    def name(self) -> str:
        return f"{self.owner}({name_of(self.func)})"

    def check(self) -> None:
        if not callable(self.func):
            raise TypeError(
                f"{self.owner}: expected a function or a module, but got {describe(self.func)}. "
                f"To set options in a decorator, name them, as in @vmap(in_dims=1)."
            )
        self._check_choice("randomness", self.randomness, RuntimeError)
        self._check_choice("fallback", self.fallback, ValueError)
        self._check_choice("ragged", self.ragged, ValueError)
        self._check_choice("reduce", self.reduce, ValueError)
        if not isinstance(self.in_dims, (int, tuple)) and (
            self.in_dims is not None or (self.batch_size is None and self.kwarg_dims is None)
        ):
            raise ValueError(
                f"{self.name}: in_dims is {self.in_dims!r}, but must be an int, or a tuple with "
                f"one entry for each positional argument. For a single argument, write "
                f"in_dims=(entry,)."
            )
        if not (self.kwarg_dims is None or isinstance(self.kwarg_dims, (int, Mapping))):
            raise ValueError(
                f"{self.name}: kwarg_dims is {self.kwarg_dims!r}. Give one int for all keyword "
                f"arguments, or a dict of dims by name."
            )
        self._check_dims("in_dims", self.in_dims)
        self._check_dims("out_dims", self.out_dims)
        self._check_dims("kwarg_dims", self.kwarg_dims)
        if self.chunk_size is not None and self.chunk_size != "auto":
            self.chunk_size = self._whole("chunk_size", self.chunk_size, 1, ', "auto" or None')
        if self.batch_size is not None:
            self.batch_size = self._whole("batch_size", self.batch_size, 0, " or None")
        if self.max_memory is not None:
            self._check_memory(self.max_memory)
        if self.reduce is not None and self.ragged != "error":
            raise ValueError(
                f"{self.name}: reduce={self.reduce!r} needs outputs of one shape, so it cannot "
                f"go with ragged={self.ragged!r}. Drop one of the two."
            )
        if not (self.axis_name is None or isinstance(self.axis_name, str)):
            raise ValueError(f"{self.name}: axis_name is {self.axis_name!r}. Give a string.")
        if not (
            isinstance(self.compile, bool) or (type(self.compile), self.compile) == (str, "auto")
        ):
            raise ValueError(
                f'{self.name}: compile is {self.compile!r}. Give "auto", True or False.'
            )
        if not isinstance(self.progress, bool):
            raise ValueError(f"{self.name}: progress is {self.progress!r}. Give True or False.")

    def _check_choice(self, option: str, value: object, error: type[Exception]) -> None:
        if value not in _CHOICES[option]:
            choices = ", ".join(map(repr, _CHOICES[option]))
            raise error(f"{self.name}: {option} is {value!r}. Choose one of {choices}.")

    def _check_dims(self, option: str, dims: object) -> None:
        if dims is None or type(dims) is int:
            return
        try:
            leaves, tree = trees.flatten(dims)
        except trees.TreeMismatch as mismatch:
            raise ValueError(
                f"{self.name}: {option} {mismatch.problem}. Remove the cycle."
            ) from None
        for n, leaf in enumerate(leaves):
            if leaf is not None and (isinstance(leaf, bool) or not isinstance(leaf, int)):
                raise ValueError(
                    f"{self.name}: {option}{trees.paths(tree)[n]} is {describe(leaf)}, of type "
                    f"{type(leaf).__name__}. A dim is an int, or None for a shared value."
                )

    def _whole(self, option: str, value: object, least: int, others: str) -> Any:
        if not isinstance(value, bool):
            if type(value).__name__ == "SymInt":
                return value
            number = value if isinstance(value, int) else getattr(value, "__index__", lambda: -1)()
            if number >= least:
                return number
        raise ValueError(
            f"{self.name}: {option} is {value!r}. Give a whole number of at least {least}{others}."
        )

    def _check_memory(self, limit: int | str) -> None:
        self.max_memory = parse_bytes(limit)
        if self.max_memory is None:
            raise ValueError(
                f"{self.name}: max_memory is {limit!r}. Give a positive number of bytes, or text "
                f'such as "200MB" or "2 GiB".'
            )
        if self.chunk_size is None:
            self.chunk_size = "auto"
        elif self.chunk_size != "auto":
            raise ValueError(
                f"{self.name}: max_memory chooses the size of chunks, but chunk_size is already "
                f'{self.chunk_size}. Drop one of the two, or set chunk_size="auto".'
            )
