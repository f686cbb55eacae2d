"""Our error types, and the wording that errors share."""

import functools
import linecache
import os
import sys
from collections.abc import Callable, Iterable
from concurrent import futures
from types import FrameType, TracebackType
from typing import Any, NamedTuple

import torch

from batching.core import pickles

_LIBRARY_FOLDERS = tuple(
    folder + os.sep
    for folder in map(
        os.path.dirname, (os.path.dirname(__file__), torch.__file__, futures.__file__)
    )
)


@pickles.public
class FallbackWarning(UserWarning):
    """A mapped function, or one operator in it, runs one example at a time."""


@pickles.public
class FallbackError(RuntimeError):
    """Under `fallback="error"`, something would have run one example at a time."""


class DrawRefused(RuntimeError):
    """A function draws random numbers under `randomness="error"`."""


class BadRule(ValueError):
    """A rule of the user's has returned what no example can be blamed for."""


class CannotRunAgain(NotImplementedError):
    """Nothing can start the run that a level needs. At this type, torch.compile breaks a graph."""


class Place(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


def user_place(traceback: TracebackType | None = None) -> Place:
    """The innermost line outside PyTorch and this package, on the stack or in a traceback.

    It is for messages only. No result may depend on it.
    """
    lines = []
    while traceback is not None:
        lines.append(Place(traceback.tb_frame.f_code.co_filename, traceback.tb_lineno))
        traceback = traceback.tb_next
    for place in reversed(lines):
        if is_users(place.file):
            return place
    frame = _user_frame()
    return Place(frame.f_code.co_filename, frame.f_lineno) if frame else Place("<unknown>", 0)


def _user_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def is_users(file: str) -> bool:
    return not file.startswith(_LIBRARY_FOLDERS) and not file.endswith("contextlib.py")


def name_of(func: Callable[..., Any]) -> str:
    while isinstance(func, functools.partial):
        func = func.func
    return str(getattr(func, "__name__", type(func).__name__))


def describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {list(value.shape)}"
    if value is None or isinstance(value, (bool, int, float, complex, str)):
        return repr(value)
    name = type(value).__name__
    return f"{'an' if name[0].lower() in 'aeio' else 'a'} {name}"


def table(rows: Iterable[tuple[str, ...]]) -> str:
    """Indented rows with aligned columns."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join(
        "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip()
        for row in rows
    )


def add_note(error: BaseException, note: str) -> None:
    # BaseException.add_note needs Python 3.11.
    error.__notes__ = [*getattr(error, "__notes__", ()), note]  # type: ignore[attr-defined]
