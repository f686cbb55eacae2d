"""Python control flow on groups of examples, which part at a branch and meet again after it."""

from batching.rejoin.entry import Interpreted as interpreted
from batching.rejoin.entry import call_back

__all__ = ["call_back", "interpreted"]
