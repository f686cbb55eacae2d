"""The gradient functions: their arguments, and the course of a call."""
