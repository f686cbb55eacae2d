"""Which examples run together: chunks, splits, the loop, memory and random state."""
