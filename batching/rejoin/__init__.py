"""Python control flow on groups of examples, which part at a branch and meet again after it."""

from batching.rejoin.entry import Interpreted as interpreted

__all__ = ["interpreted"]
