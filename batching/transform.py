"""Where pickles of the first release look for the class of a mapped function."""

from batching.entry.transform import Mapped

__all__ = ["Mapped"]
