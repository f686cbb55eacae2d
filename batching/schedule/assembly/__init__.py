"""Joining the pieces of a call into its result."""
