"""The state that a function can reach, and that outlives a run of it."""
